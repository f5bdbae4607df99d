"""Remove from a sampler's coordinates the rotations that leave the model unchanged.

A basis times an orthogonal matrix often gives the same model, so the posterior is a ring, around
which a sampler moves slowly and which no normal guide fits.

Any n × H matrix is U T Vᵀ Q for fixed orthogonal U and V, a lower triangular T and an orthogonal
Q, with the Jacobian ∏ᵢ |Tᵢᵢ|^(H - 1 - i). If the density does not depend on Q, it is enough to
fix Q = I and sample T with that Jacobian. U and V are the singular vectors at EM's mode.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from mtl_ppl.core.analysis import FreeSite, size_of, unflatten
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.posteriors.sampled.symmetries import Symmetry, SymmetryKind, gather, site_of
from mtl_ppl.support.types import AnyArray


class RotationJacobian(NamedTuple):
    """The Jacobian that makes up for every fixed rotation."""

    diagonal: Float[np.ndarray, "entries shared"]  # each Tᵢᵢ, as a linear function of the sites
    powers: Float[np.ndarray, " entries"]  # H - 1 - i

    def log_jacobian(self, point: AnyArray) -> Array:
        return self.powers @ jnp.log(jnp.abs(self.diagonal @ point))

    def shift_mode(self, mode: Floats, root: Floats) -> Floats:
        """Return roughly where the mode moves once the density is multiplied by the Jacobian.

        `root` is a square root of the covariance around the mode. The shift matters where a source
        is unused: there Tᵢᵢ is zero at EM's mode, and so is the Jacobian.
        """
        entries = self.diagonal @ mode
        variance = ((self.diagonal @ root) ** 2).sum(axis=1)
        return mode + (np.sqrt(entries**2 + self.powers * variance) - entries) @ self.diagonal


def rotated_matrices(symmetries: list[Symmetry], sites: tuple[FreeSite, ...]) -> list[Indices]:
    """Choose a matrix to make triangular for each rotation among the symmetries.

    Each is returned as the positions of its entries in the vector of these sites.
    """
    positions = unflatten(np.arange(size_of(sites), dtype=float), sites)
    matrices = []
    for symmetry in symmetries:
        groups = [group for group in symmetry.groups if site_of(group) in positions]
        if symmetry.kind is SymmetryKind.ROTATION and groups:
            candidates = [gather(positions, group).reshape(-1, len(group)) for group in groups]
            matrices.append(max(candidates, key=len).astype(int))
    entries = np.concatenate([np.zeros(0, int), *map(np.ravel, matrices)])
    # The decomposition does not hold for a matrix that is rotated from both sides.
    disjoint = len(np.unique(entries)) == len(entries)
    return [matrix for matrix in matrices if disjoint and len(matrix) >= matrix.shape[1]]


def fix_rotations(matrices: list[Indices], mode: Floats) -> tuple[Floats, RotationJacobian]:
    """Return orthonormal axes for the directions that stay free, and the Jacobian."""
    axes = np.eye(len(mode))
    free = np.ones(len(mode), bool)
    powers = np.zeros(len(mode))
    for positions in matrices:
        U, _, Vt = np.linalg.svd(mode[positions])
        axes[np.ix_(positions.ravel(), positions.ravel())] = np.kron(U, Vt.T)
        free[positions[np.triu_indices(len(Vt), 1)]] = False
        powers[np.diagonal(positions)] = np.arange(len(Vt))[::-1]
    return axes[:, free], RotationJacobian(axes[:, powers > 0].T, powers[powers > 0])
