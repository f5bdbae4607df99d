"""The linear map that NUTS learns during warm-up, to make the posterior nearer a standard normal.

For a normal posterior, the covariance of the draws and the inverse covariance of their gradients
both estimate its covariance, with errors that cancel in their geometric mean. So a few dozen draws
do what the usual estimate needs hundreds for.
"""

from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mtl_ppl.data.columns import Floats
from mtl_ppl.support.types import AnyArray

# With more shared coordinates than this, their correlations are left as EM found them.
_MOST_CORRELATED = 200
# The present map counts as this many draws.
_PRIOR_DRAWS = 3.0
# Steeper gradients, far from the posterior's bulk, would leave the other directions to rounding.
_STEEPEST = 1e6


class Metric(NamedTuple):
    """A matrix for the first coordinates, and a scale for each of the others."""

    root: Float[AnyArray, "first first"]
    scales: Float[AnyArray, " others"]

    @classmethod
    def identity(cls, size: int, num_shared: int) -> "Metric":
        first = num_shared if num_shared <= _MOST_CORRELATED else 0
        return cls(np.eye(first), np.ones(size - first))

    def unwhiten(self, values: AnyArray, xp: ModuleType = jnp) -> AnyArray:
        first = len(self.root)
        if not len(self.scales):  # On one core, jaxlib 0.10 can miscompile an empty slice here.
            return self.root @ values
        return xp.concatenate([self.root @ values[:first], self.scales * values[first:]])

    def carried(self, offset: Floats, other: "Metric") -> tuple[Floats, float]:
        """Whiten the leading coordinates, and unwhiten them by another. Add the log Jacobian."""
        first = len(self.root)
        matrix = np.linalg.solve(self.root.T, other.root.T).T
        ratios = (other.scales / self.scales)[: len(offset) - first]
        log_jacobian = np.linalg.slogdet(matrix).logabsdet + np.log(ratios).sum()
        return np.concatenate([matrix @ offset[:first], ratios * offset[first:]]), log_jacobian

    def adapted(self, positions: Floats, gradients: Floats) -> "Metric":
        """Return a better map, given draws, and their gradients in this map's coordinates."""
        first = len(self.root)
        gradients = gradients.clip(-_STEEPEST, _STEEPEST)
        positions, gradients = (x - x.mean(axis=0) for x in (positions, gradients))
        of_draws = _scatter(np.linalg.solve(self.root, positions[:, :first].T))
        of_gradients = _scatter(gradients[:, :first].T)
        inner = _power(_power(of_gradients, 0.5) @ of_draws @ _power(of_gradients, 0.5), 0.25)
        ratios = (_PRIOR_DRAWS + ((positions[:, first:] / self.scales) ** 2).sum(axis=0)) / (
            _PRIOR_DRAWS + (gradients[:, first:] ** 2).sum(axis=0)
        )
        return Metric(self.root @ _power(of_gradients, -0.5) @ inner, self.scales * ratios**0.25)


def _scatter(columns: Floats) -> Floats:
    return _PRIOR_DRAWS * np.eye(len(columns)) + columns @ columns.T


def _power(matrix: Floats, exponent: float) -> Floats:
    """Return a power of a matrix whose eigenvalues, but for rounding, are at least the prior's."""
    values, axes = np.linalg.eigh(matrix)
    return axes * np.maximum(values, _PRIOR_DRAWS) ** exponent @ axes.T
