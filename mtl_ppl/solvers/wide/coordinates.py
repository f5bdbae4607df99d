"""Coordinates in which the entries of the mean column are independent, with mean zero.

The prior of the common coefficients is correlated, and with few terms so is that of the mean. It
adds T z to them, with z standard normal. The solver's terms are the varying ones, followed by z.
"""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float
from scipy import sparse

from mtl_ppl.data.columns import Design, Floats, as_dense
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.sparse_rows import SparseRows


@dataclass(frozen=True, eq=False)
class Coordinates:
    """The affine map from the solver's coefficients to those in standard units."""

    num_varying: int
    location: Float[np.ndarray, " terms"]  # the prior mean
    places: Indices  # the terms that z moves
    root: Float[np.ndarray, "places z"]  # T

    @property
    def size(self) -> int:
        return self.num_varying + self.root.shape[1]

    def design(self, design: Design) -> Design:
        """Return the columns that the solver's coefficients multiply."""
        if design.shape[1] == self.num_varying == self.size:
            return design
        varying, whitened = (
            design[:, : self.num_varying],
            as_dense(design[:, self.places] @ self.root),
        )
        if sparse.issparse(design):
            return sparse.hstack([varying, sparse.csr_array(whitened)], format="csr")
        return np.hstack([varying, whitened])

    def observations(self, rows: SparseRows) -> SparseRows:
        """Return the observations with those columns, and with the prior mean in the offset."""
        offset = rows.offset + (rows.design @ self.location)[rows.row]
        return replace(rows, design=self.design(rows.design), offset=offset)

    def to_standard(self, coefficients: Floats) -> Floats:
        """Convert coefficients along the last axis."""
        result = np.zeros((*coefficients.shape[:-1], len(self.location))) + self.location
        result[..., : self.num_varying] += coefficients[..., : self.num_varying]
        result[..., self.places] += coefficients[..., self.num_varying :] @ self.root.T
        return result


def coordinates_of(
    num_varying: int, location: Floats, places: Indices, root: Floats
) -> tuple[Coordinates, Floats]:
    """Return the coordinates, and a variance to add to that of each varying term's mean.

    An entry of z that moves one varying term alone needs no column of its own.
    """
    is_alone = ((root != 0).sum(axis=0) == 1) & ~root[places >= num_varying].any(axis=0)
    variance = np.zeros(len(location))
    variance[places] = (root[:, is_alone] ** 2).sum(axis=1)
    is_moved = root[:, ~is_alone].any(axis=1)
    coordinates = Coordinates(num_varying, location, places[is_moved], root[is_moved][:, ~is_alone])
    return coordinates, variance[:num_varying]
