"""Sources with any covariance between tasks: s = R w, with standard normal innovations w.

A matrix normal prior is fitted this way. The posterior precision is one matrix over all the tasks
and sources, so the time grows with the cube of tasks × sources.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from mtl_ppl.families.sources import Inverse, SourcePosterior, Sources, standard_log_density
from mtl_ppl.kernels.linalg import diagonal, invert, outer
from mtl_ppl.kernels.unwhiten import unwhiten_gaussian
from mtl_ppl.support.limits import require_memory

# About how many arrays of the size of that matrix are in memory at once.
_COPIES = 24


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense(Sources):
    """Sources whose covariance between tasks is R Rᵀ."""

    root: Float[Array, "tasks tasks"]  # R

    coupled = True
    paddable = False

    @property
    def centred(self) -> bool:
        return True

    def _precision(self, A: Array) -> Array:
        """Return the posterior precision of all the innovations, as a batch of one matrix."""
        size = A.shape[0] * A.shape[1]
        require_memory(
            _COPIES * size**2,
            f"A MatrixNormal prior over {size:,} coefficients",
            "Use fewer tasks or varying terms, or give the tasks a mean that follows covariates.",
        )
        A_times_R = A[:, :, None] * self.root[:, None, :, None]
        curvature = jnp.einsum("ki,krjs->irjs", self.root, A_times_R)
        return (jnp.eye(size) + curvature.reshape(size, size))[None]

    def factorise(self, A: Array, state: None) -> Inverse:
        cov, log_det = invert(self._precision(A))
        return Inverse(cov.reshape(A.shape[:2] * 2), log_det)

    def _solve_innovations(self, factors: Inverse, columns: Array) -> Array:
        return jnp.tensordot(factors.cov, jnp.tensordot(self.root.T, columns, 1), 2)

    def solve(self, factors: Inverse, columns: Array) -> Array:
        return jnp.tensordot(self.root, self._solve_innovations(factors, columns), 1)

    def mean_innovations(self, factors: Inverse, h: Array) -> Array:
        return self._solve_innovations(factors, h)

    def source_posterior(self, factors: Inverse, h: Array) -> SourcePosterior:
        w = self._solve_innovations(factors, h)
        w_cov = jnp.einsum("iris->irs", factors.cov)
        cov = jnp.einsum("krjs,kj->krs", jnp.tensordot(self.root, factors.cov, 1), self.root)
        score_moment = w_cov + outer(w, w)
        divergence = (
            diagonal(score_moment).sum(axis=1) - h.shape[1] + factors.log_det / len(h)
        ) / 2
        return SourcePosterior(self.root @ w, cov, divergence, score_moment)

    def unwhiten(
        self, A: Array, h: Array, state: None, standard_normal: Array
    ) -> tuple[Array, Array]:
        shift = (self.root.T @ h).reshape(1, -1)
        w, log_jacobian = unwhiten_gaussian(
            self._precision(A), shift, standard_normal.reshape(1, -1)
        )
        w = w.reshape(h.shape)
        return self.root @ w, standard_log_density(w) + log_jacobian / len(h)

    def from_innovations(self, innovations: Array) -> Array:
        return self.root @ innovations
