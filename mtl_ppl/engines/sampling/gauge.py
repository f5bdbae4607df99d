"""Hold still the rotations that leave a model unchanged, so that no sampler circles them.

Any n × H matrix is U T Vᵀ Q for fixed orthogonal U and V, a lower triangular T and an orthogonal
Q, with the Jacobian ∏ᵢ |Tᵢᵢ|^(H - 1 - i). Where the density does not depend on Q, it is enough to
sample T with that Jacobian. U and V are the singular vectors at EM's mode.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from mtl_ppl.core.analysis import FreeSite, size_of, unflatten
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.posteriors.sampled.symmetries import Symmetry, SymmetryKind, gather


class Gauge(NamedTuple):
    """The Jacobian of every held rotation."""

    pivots: Float[Any, "pivots shared"]  # each Tᵢᵢ, as a linear function of the shared sites
    powers: Float[Any, " pivots"]

    def log_jacobian(self, point: Array | Floats) -> Array:
        return self.powers @ jnp.log(jnp.abs(self.pivots @ point))

    def cleared(self, point: Floats, root: Floats) -> Floats:
        """Move a mode to where the Jacobian puts it: off zero, if a source is idle there."""
        now, variance = self.pivots @ point, ((self.pivots @ root) ** 2).sum(axis=1)
        return point + (np.sqrt(now**2 + self.powers * variance) - now) @ self.pivots


def turning_matrices(symmetries: list[Symmetry], sites: tuple[FreeSite, ...]) -> list[Indices]:
    """Return, for each rotation, where one matrix that it turns lies in the vector of sites."""
    places, found = unflatten(np.arange(size_of(sites), dtype=float), sites), []
    for symmetry in symmetries:
        own = [strand for strand in symmetry.strands if strand[0][0] in places]
        if symmetry.kind is SymmetryKind.ROTATION and own:
            matrices = [gather(places, strand).reshape(-1, len(strand)) for strand in own]
            found.append(max(matrices, key=len).astype(int))
    every = np.concatenate([np.zeros(0, int), *map(np.ravel, found)])
    # A matrix that turns from both sides has no such form.
    apart = len(np.unique(every)) == len(every)
    return [matrix for matrix in found if apart and len(matrix) >= matrix.shape[1]]


def hold(matrices: list[Indices], point: Floats) -> tuple[Floats, Gauge]:
    """Return orthonormal axes of what stays free around this point, and the Jacobian."""
    axes, free = np.eye(len(point)), np.ones(len(point), bool)
    powers = np.zeros(len(point))
    for places in matrices:
        U, _, Vt = np.linalg.svd(point[places])
        axes[np.ix_(places.ravel(), places.ravel())] = np.kron(U, Vt.T)
        free[places[np.triu_indices(len(Vt), 1)]] = False
        powers[np.diagonal(places)] = np.arange(len(Vt))[::-1]
    return axes[:, free], Gauge(axes[:, powers > 0].T, powers[powers > 0])
