"""Parameter expansion for the Gaussian family (PX-EM).

Plain EM sets the covariance to the tasks' scatter about the mean, and crawls when a variance is
small: tasks that were shrunk together cannot show how much they differ. These steps first hold
the sources u still and refit the map from u to θ against the data, as a regression. Both
kinds of step raise the same bound, so taking one after the other keeps EM monotone.

Symbols: d = θ - μ = L u and C = E[u uᵀ]; b and J are the potential's slope at μ and curvature.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.sparse.linalg import cg
from jaxtyping import Float

from mtl_ppl.families.gaussian import TaskPosterior
from mtl_ppl.kernels.linalg import covariance_root, sum_of_sandwiches, triangulate
from mtl_ppl.kernels.potential import Potential

_CONJUGATE_STEPS = 2
_RIDGE = 1e-9


class Stretch(NamedTuple):
    """Multiplying each d by a, feature by feature, is worth a·slope - ½ aᵀ curvature a."""

    slope: Float[Array, " features"]
    curvature: Float[Array, "features features"]
    scatter: Float[Array, " features"]  # Σₖ E[d²] before the stretch

    @classmethod
    def of(cls, posterior: TaskPosterior, potential: Potential) -> "Stretch":
        d = posterior.source_mean @ posterior.prior.factor.T
        second = posterior.moments.cov + d[:, :, None] * d[:, None, :]
        b = potential.slope(posterior.prior.mean, posterior.moments.common)
        curvature = potential.scale * (potential.gram.tasks.square * second).sum(axis=0)
        return cls((b * d).sum(axis=0), curvature, jnp.diagonal(second.sum(axis=0)))

    def best(self) -> Float[Array, " features"]:
        """Return the best free stretch; a feature that the data say nothing of stays put."""
        root = covariance_root(self.curvature)
        return 1 + root @ (root.T @ (self.slope - self.curvature.sum(axis=1)))


class Penalty(NamedTuple):
    """A log prior on L, and a matrix P such that its curvature is about tr(ΔLᵀ P ΔL)."""

    log_density: Callable[[Array], Array]
    curvature: Float[Array, "features features"]


def refit_factor(
    posterior: TaskPosterior, potential: Potential, L: Array, penalty: Penalty | None = None
) -> Float[Array, "features features"]:
    """Improve on a full factor L, and return the Cholesky factor of the mean of E[d dᵀ] then.

    The regression is Σₖ Jₖ L Cₖ = Σₖ bₖ E[uₖ]ᵀ. Solving it outright costs F⁶, but the average J
    and C precondition it so well that two conjugate-gradient steps do as much for EM. Without a
    penalty every such step raises the bound; with one, the best fraction of the step is taken.
    """
    u = posterior.source_mean
    C = posterior.source_cov + u[:, :, None] * u[:, None, :]
    b = potential.slope(posterior.prior.mean, posterior.moments.common)
    mean_C = (posterior.source_cov.sum(axis=0) + u.T @ u) / len(u)
    total_J = potential.scale * potential.gram.total[: len(L), : len(L)]
    sandwich = sum_of_sandwiches(potential.gram.tasks.square, C)
    slope = b.T @ u - potential.scale * sandwich(L)

    # The ridge acts on the change alone. It holds L still along duplicated columns.
    stiffness = jnp.diag(_RIDGE * jnp.diagonal(total_J)) + (penalty.curvature if penalty else 0)
    root_J, root_C = covariance_root(total_J + stiffness), covariance_root(mean_C)
    change, _ = cg(
        lambda change: potential.scale * sandwich(change) + stiffness @ change @ mean_C,
        slope + jax.grad(penalty.log_density)(L) if penalty else slope,
        M=lambda residual: root_J @ (root_J.T @ residual @ root_C) @ root_C.T,
        maxiter=_CONJUGATE_STEPS,
    )
    if penalty:
        t = jnp.array([0.0, 0.1, 0.3, 0.6, 1.0])
        bend = potential.scale * jnp.vdot(change, sandwich(change))
        gain = t * jnp.vdot(change, slope) - t**2 / 2 * bend
        gain += jax.vmap(penalty.log_density)(L + t[:, None, None] * change)
        change *= t[jnp.nanargmax(gain)]
    return triangulate((L + change) @ jnp.linalg.cholesky(mean_C))
