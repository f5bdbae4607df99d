"""Parameter expansion (PX-EM) for a matrix L that maps standard normal values u to d = L u.

Plain EM sets the covariance to the scatter of d, and crawls when a variance is small: tasks that
were shrunk together cannot show how much they differ. These steps first hold u still and refit
L against the data, as a regression. Both kinds of step raise the same bound, so taking one
after the other keeps EM monotone.

Symbols: C = E[u uᵀ]; J is the potential's curvature, and b its slope where d = 0.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.sparse.linalg import cg
from jaxtyping import Float

from mtl_ppl.families.base import Situation, TaskPosterior
from mtl_ppl.families.structure import Structure
from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.linalg import (
    congruence,
    covariance_root,
    multiply,
    outer,
    sum_of_sandwiches,
    triangulate,
)

_CONJUGATE_STEPS = 2
_RIDGE = 1e-9
# So many imaginary tasks keep an empty component where it is.
_FEW = 1e-12


class Part(NamedTuple):
    """What the E-step found for a component. An M-step gets them stacked, block by block."""

    family: Structure
    posterior: TaskPosterior
    at: Situation

    def weigh(self, values: Array) -> Array:
        return self.at.setting.weigh(values)

    def total(self, values: Array) -> Array:
        return self.at.setting.total(values)

    @property
    def count(self) -> Any:
        shares = self.at.setting.shares
        return len(self.posterior.divergence) if shares is None else shares.sum()

    def strain(self) -> tuple[Array, Any]:
        """Return the sources' total strain, and the number of independent draws in it."""
        assert self.posterior.sources is not None
        strain = self.posterior.sources.strain
        if len(strain) == 1:
            return strain[0], 1.0
        return self.total(strain), self.count


class Loadings(NamedTuple):
    """L is worth tr(Lᵀ target) - ½ Σₖ tr(Lᵀ Jₖ L Cₖ), and `count` draws of u have `scatter`."""

    factor: Float[Array, "features features"]
    target: Float[Array, "features features"]
    square: Float[Array, "tasks features features"]  # J, but for a factor that is in `second`
    second: Float[Array, "tasks features features"]  # C, weighted
    total_square: Float[Array, "features features"]  # Σₖ Jₖ, weighted
    curvature: Float[Array, "features features"]  # Σₖ Jₖ ∘ E[d dᵀ], weighted
    scatter: Float[Array, "features features"]
    count: Any

    @classmethod
    def of_noise(cls, part: Part) -> "Loadings":
        family, posterior, (potential, common, _) = part
        assert posterior.noise is not None
        u, cov, with_sources = posterior.noise
        if posterior.sources is None:
            target = potential.slope(family.mean, common).T @ part.weigh(u)
            spread = posterior.moments.cov
        else:
            assert with_sources is not None
            centre = family.given(posterior.sources.mean).mean
            pulled = multiply(potential.gram.tasks.square, potential.scale * family.basis)
            target = potential.slope(centre, common).T @ part.weigh(u)
            target -= part.at.setting.contract(pulled.mT, with_sources.mT)
            spread = congruence(cov, family.factor.T)
        scatter = part.total(cov) + u.T @ part.weigh(u)
        return cls._of(part, family.factor, target, u, cov, spread, scatter, part.count)

    @classmethod
    def of_sources(cls, part: Part) -> "Loadings":
        """Return the loadings of a square basis, in a structure without noise."""
        family, posterior, (potential, common, _) = part
        assert posterior.sources is not None
        s, cov, *_ = posterior.sources
        target = potential.slope(family.mean, common).T @ part.weigh(s)
        if len(cov) > 1:
            spread = posterior.moments.cov
            return cls._of(part, family.basis, target, s, cov, spread, *part.strain())
        # The tasks have one value of the sources, so they act as one task.
        J = potential.scale * part.total(potential.gram.tasks.square)
        second = cov + outer(s[:1], s[:1])
        curvature = J * (family.basis @ second[0] @ family.basis.T)
        return cls(family.basis, target, J[None], second, J, curvature, *part.strain())

    @classmethod
    def _of(
        cls, part: Part, L: Array, target: Array, u: Array, cov: Array, spread: Array, *draws: Any
    ) -> "Loadings":
        (gram, scale, _), d = part.at.potential, u @ L.T
        square = gram.tasks.square
        second = scale * part.weigh(cov + outer(u, u))
        curvature = scale * part.total(square * (spread + outer(d, d)))
        return cls(L, target, square, second, scale * part.total(square), curvature, *draws)

    def pooled(self) -> "Loadings":
        """Combine the stacked loadings of components that have one L."""
        square, second = (x.reshape(-1, *x.shape[2:]) for x in (self.square, self.second))
        totals = jax.tree.map(lambda leaf: leaf.sum(axis=0), self)
        return totals._replace(factor=self.factor[0], square=square, second=second)

    def stretch(self) -> "Stretch":
        L = self.factor
        slope, scatter = (self.target * L).sum(axis=1), ((L @ self.scatter) * L).sum(axis=1)
        return Stretch(
            slope, self.curvature, scatter + _FEW * (L**2).sum(axis=1), self.count + _FEW
        )


class Stretch(NamedTuple):
    """Multiplying each d by a, feature by feature, is worth a·slope - ½ aᵀ curvature a."""

    slope: Float[Array, " features"]
    curvature: Float[Array, "features features"]
    scatter: Float[Array, " features"]  # Σ E[d²] before the stretch
    count: Any

    def best(self) -> Float[Array, " features"]:
        """Return the best free stretch; a feature that the data say nothing of stays put."""
        root = covariance_root(self.curvature + _FEW * jnp.eye(len(self.slope)))
        return 1 + root @ (root.T @ (self.slope - self.curvature.sum(axis=1)))


class Penalty(NamedTuple):
    """A log prior on L, and a matrix P such that its curvature is about tr(ΔLᵀ P ΔL)."""

    log_density: Callable[[Array], Array]
    curvature: Float[Array, "features features"]


def refit_factor(
    loadings: Loadings, L: Array, penalty: Penalty | None = None
) -> Float[Array, "features features"]:
    """Improve on a full factor L, and return the Cholesky factor of the mean of E[d dᵀ] then.

    The regression is Σₖ Jₖ L Cₖ = Σₖ bₖ E[uₖ]ᵀ. Solving it outright costs F⁶, but the average J
    and C precondition it so well that two conjugate-gradient steps do as much for EM. Without a
    penalty every such step raises the bound; with one, the best fraction of the step is taken.
    """
    identity, total_J = jnp.eye(len(L)), loadings.total_square
    sandwich = sum_of_sandwiches(loadings.square, loadings.second)
    slope = loadings.target - sandwich(L)
    # C averaged with each task's information as its weight.
    information = jnp.trace(loadings.square, axis1=1, axis2=2)
    mean_C = jnp.tensordot(information, loadings.second, 1) + _FEW * identity
    mean_C /= jnp.trace(total_J) + _FEW

    # The ridge acts on the change alone. It holds L still along duplicated columns.
    stiffness = jnp.diag(_RIDGE * jnp.diagonal(total_J) + _FEW)
    stiffness += penalty.curvature if penalty else 0
    root_J, root_C = covariance_root(total_J + stiffness), covariance_root(mean_C)
    change, _ = cg(
        lambda change: sandwich(change) + stiffness @ change @ mean_C,
        slope + jax.grad(penalty.log_density)(L) if penalty else slope,
        M=lambda residual: root_J @ (root_J.T @ residual @ root_C) @ root_C.T,
        maxiter=_CONJUGATE_STEPS,
    )
    if penalty:
        t = jnp.array([0.0, 0.1, 0.3, 0.6, 1.0])
        gain = t * jnp.vdot(change, slope) - t**2 / 2 * jnp.vdot(change, sandwich(change))
        gain += jax.vmap(penalty.log_density)(L + t[:, None, None] * change)
        change *= t[jnp.nanargmax(gain)]
    scatter = (loadings.scatter + _FEW * identity) / (loadings.count + _FEW)
    return triangulate((L + change) @ lapack.cholesky(scatter))
