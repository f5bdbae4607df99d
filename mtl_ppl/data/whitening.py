"""Coordinates in which some columns of the design are uncorrelated and of size 1.

Everything here depends on the columns' span alone, so it is the same however the span is written.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg

from mtl_ppl.data.columns import Design, Floats, as_dense
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.scales import centre_and_scale
from mtl_ppl.data.table import Mask
from mtl_ppl.runtime.processes import ProcessGroup

# Coefficients of the columns, each of which combines them into one new column.
Directions = Float[np.ndarray, "columns directions"]

# A direction whose mean square is below this, among those of 1, is null. Rounding grows with the
# number of columns, and beyond `_FEW_COLUMNS` so does this.
_NULL, _FEW_COLUMNS = 1e-12, 30
# With r directions, a row lies outside the bulk if its squared length is over 2r plus this. It is
# not a round number, so that no balanced design has rows exactly on the edge.
_MARGIN = 10.37
# A row is far if its squared length is this many times more than that.
_FAR = 10.0
# A value is extreme if it is this many times its column's scale from the centre.
_EXTREME = _NULL**-0.5
# The bulk is found when trimming it leaves every direction this share of its mean square.
_SETTLED, _MOST_TRIMMINGS = 0.5, 10
_ROWS_PER_DIRECTION = 20
# Beyond this many multiplications BLAS wakes its threads, which then spin while EM needs the cores.
# Batches stay below it, unless they would be too short to be worth a call.
_SERIAL_PRODUCT = 1 << 18
_FEWEST_ROWS_AT_ONCE, _ROWS_IF_THREADED = 200, 1024


class Whitening(NamedTuple):
    """The coefficients of some columns, split into those that move the predictor and the rest."""

    directions: Directions  # their new columns are uncorrelated, with mean squares of 1
    null: Directions  # orthonormal, and orthogonal to the others

    @classmethod
    def of(cls, gram: Floats, sizes: Floats) -> "Whitening":
        """Factorise a Gram matrix. A direction is null if it is tiny beside the columns' sizes."""
        size, sizes = len(gram), np.where(sizes > 0, sizes, 1.0)
        scaled, least = gram / sizes / sizes[:, None], _least(size)
        upper, pivots, rank, _ = linalg.lapack.dpstrf(scaled, tol=least)
        # LAPACK does not hold the first pivot to the tolerance.
        rank *= bool(np.diagonal(scaled).max() > least)
        basis, _ = linalg.lapack.dtrtri(np.vstack([np.triu(upper[:rank]), np.eye(size)[rank:]]))
        basis = basis[np.argsort(pivots)] / sizes[:, None]
        directions, null = basis[:, :rank], np.linalg.qr(basis[:, rank:]).Q
        return cls(directions - null @ (null.T @ directions), null)


@dataclass(frozen=True, eq=False)
class StandardColumns:
    """Some columns of a design in standard units, which are made a batch of rows at a time."""

    design: Design
    places: Indices
    centre: Floats  # of each of those columns
    scale: Floats
    processes: ProcessGroup

    def gram(self, weights: Floats, directions: Directions | None = None) -> Floats:
        """Return the weighted mean products of the columns, or of their combinations."""
        size = len(self.places) if directions is None else directions.shape[1]
        products, is_plain = np.zeros((size, size)), (weights == 1).all()
        for rows, batch in self._batches(directions):
            if not is_plain:
                batch *= np.sqrt(weights[rows])
            products += batch @ batch.T
        products, total = self.processes.sum((products, weights.sum()))
        return products / (total or 1.0)

    def squared_lengths(self, directions: Directions) -> Floats:
        """Return each row's sum of squares over these combinations."""
        return np.concatenate([np.einsum("dn,dn->n", x, x) for _, x in self._batches(directions)])

    def fitted(self, weighted_response: Floats, total: float, whitening: Whitening) -> Floats:
        """Return each row's least-squares fit, under the whitening's weights and their total."""
        products = sum(batch @ weighted_response[rows] for rows, batch in self._batches(None))
        directions = whitening.directions
        coefficients = directions @ (directions.T @ self.processes.sum(products)) / total
        return np.concatenate([coefficients @ batch for _, batch in self._batches(None)])

    def unseen(self, directions: Directions, chosen: Mask) -> Floats:
        """Return orthonormal combinations of the directions that are zero in the chosen rows."""
        size, rows = directions.shape[1], np.flatnonzero(chosen)
        unseen = np.eye(size)
        # A few of the rows usually show that there are none.
        for some in (rows[:: 1 + len(rows) // (_ROWS_PER_DIRECTION * size + 1)], rows):
            if not unseen.size:
                break
            columns = replace(self, design=self.design[some])
            gram = columns.gram(np.ones(len(some)), directions @ unseen)
            sizes = np.full(len(gram), np.sqrt(gram.max(initial=1.0)))
            unseen = unseen @ Whitening.of(gram, sizes).null
        return unseen

    def moderate_rows(self, weights: Floats, gram: Floats) -> Mask:
        """Mark the rows that have no extreme value.

        Beside one, the column's other values are lost to rounding, and `near_rows` would take it
        for a dummy.
        """
        moderate = np.ones(len(weights), dtype=bool)
        for place in self.places[np.diagonal(gram) > _EXTREME**0.5]:
            column = as_dense(self.design[:, [place]])
            centre, scale = centre_and_scale(column, weights, True, self.processes)
            moderate &= np.abs(column[:, 0] - centre) < _EXTREME * scale
        return moderate

    def near_rows(self, weights: Floats, whitening: Whitening) -> Mask:
        """Mark the rows that are not far outside the bulk of the rows.

        The bulk is found by trimming the longest rows, and whitening the rest, until that changes
        little. A direction in which the bulk does not vary at all is that of a rare dummy. It is
        dropped, so that a rare level's rows are not far.
        """
        directions, bulk, has_shrunk = whitening.directions, weights, False
        for _ in range(_MOST_TRIMMINGS):
            lengths, edge = self.squared_lengths(directions), 2 * directions.shape[1] + _MARGIN
            long = np.flatnonzero(lengths > edge)
            # No direction can lose more of its mean square than all of them together do.
            lost, total = self.processes.sum(np.array([bulk[long] @ lengths[long], bulk.sum()]))
            if lost < (1 - _SETTLED) * total:
                break
            bulk = bulk * (lengths <= edge)
            squares, vectors = np.linalg.eigh(self.gram(bulk, directions))
            varies = squares > _least(len(squares))
            directions = directions @ (vectors[:, varies] / np.sqrt(squares[varies]))
            if (squares[varies] > _SETTLED).all():
                break
            has_shrunk = True
        if not has_shrunk:
            return np.ones(len(weights), dtype=bool)
        return self.squared_lengths(directions) <= _FAR * (2 * directions.shape[1] + _MARGIN)

    def _batches(
        self, directions: Directions | None
    ) -> Iterator[tuple[slice, Float[np.ndarray, "columns rows"]]]:
        step = _SERIAL_PRODUCT // max(len(self.places), 2) ** 2
        step = step if step >= _FEWEST_ROWS_AT_ONCE else _ROWS_IF_THREADED
        for start in range(0, self.design.shape[0], step):
            rows = slice(start, start + step)
            batch = as_dense(self.design[rows].T[self.places])
            batch -= self.centre[:, None]
            batch *= 1 / self.scale[:, None]
            yield rows, batch if directions is None else directions.T @ batch


def _least(size: int) -> float:
    return _NULL * max(1.0, size / _FEW_COLUMNS)
