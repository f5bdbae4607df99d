"""Parameter expansion for the Gaussian family (Liu, Rubin and Wu's PX-EM).

Plain EM sets the covariance to the tasks' scatter about the mean, and crawls when a variance is
small: tasks that were shrunk together cannot show how much they differ. These steps first hold
the sources u still and refit the map from u to θ against the data, as a regression. Both
kinds of step raise the same bound, so taking one after the other keeps EM monotone.

Symbols: d = θ - μ = L u; b and J are the potential's slope at μ and its curvature.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.sparse.linalg import cg
from jaxtyping import Float

from mtl_ppl.families.gaussian import TaskPosterior
from mtl_ppl.kernels.linalg import covariance_root, triangulate
from mtl_ppl.kernels.potential import Gram

_CONJUGATE_STEPS = 2
_RIDGE = 1e-9


class Stretch(NamedTuple):
    """Multiplying each d by a, feature by feature, is worth a·slope - ½ aᵀ curvature a."""

    slope: Float[Array, " features"]
    curvature: Float[Array, "features features"]
    scatter: Float[Array, "features features"]  # Σₖ E[d dᵀ] before the stretch

    @classmethod
    def of(cls, posterior: TaskPosterior, potential: Gram) -> "Stretch":
        d = posterior.source_mean @ posterior.prior.factor.T
        second = posterior.moments.cov + d[:, :, None] * d[:, None, :]
        b = potential.slope(posterior.prior.mean, posterior.moments.common)
        return cls((b * d).sum(axis=0), (potential.precision * second).sum(axis=0), second.sum(0))

    def best(self) -> Float[Array, " features"]:
        """Return the best free stretch; a feature that the data say nothing of stays put."""
        root = covariance_root(self.curvature)
        return 1 + root @ (root.T @ (self.slope - self.curvature.sum(axis=1)))

    def scatter_after(self, stretch: Float[Array, " features"]) -> Array:
        return self.scatter * stretch * stretch[:, None]


def refit_factor(posterior: TaskPosterior, potential: Gram) -> Float[Array, "features features"]:
    """Return the maximum-likelihood update of a full Cholesky factor.

    The regression is Σₖ Jₖ L Cₖ = Σₖ bₖ E[uₖ]ᵀ with Cₖ = E[uₖ uₖᵀ]. Solving it outright costs
    F⁶, but the average J and C precondition it so well that a few conjugate-gradient steps, at
    K F³ each, do as much for EM. Every such step raises the bound.
    """
    u, J, L = posterior.source_mean, potential.precision, posterior.prior.factor
    C = posterior.source_cov + u[:, :, None] * u[:, None, :]
    b = potential.slope(posterior.prior.mean, posterior.moments.common)
    mean_C, total_J = C.mean(axis=0), J.sum(axis=0)
    # The ridge acts on the change alone. It holds L still along duplicated columns.
    ridge = _RIDGE * jnp.diagonal(total_J)
    root_J, root_C = covariance_root(total_J + jnp.diag(ridge)), covariance_root(mean_C)

    def curvature(change: Array) -> Array:
        return jnp.einsum("kgf,kgs->fs", J, jnp.einsum("krs,gr->kgs", C, change))

    change, _ = cg(
        lambda change: curvature(change) + ridge[:, None] * change @ mean_C,
        b.T @ u - curvature(L),
        M=lambda residual: root_J @ (root_J.T @ residual @ root_C) @ root_C.T,
        maxiter=_CONJUGATE_STEPS,
    )
    return triangulate((L + change) @ jnp.linalg.cholesky(mean_C))
