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
from jaxtyping import Float

from mtl_ppl.families.base import EStepInputs, TaskPosterior
from mtl_ppl.families.structure import Structure
from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.linalg import (
    congruence,
    covariance_root,
    diagonal,
    multiply,
    outer,
    sum_of_sandwiches,
    triangulate,
)
from mtl_ppl.kernels.potential import Potential
from mtl_ppl.runtime.marks import over_all

_CONJUGATE_STEPS = 2
_RIDGE, _TINY = 1e-9, 1e-200
# So many imaginary tasks keep an empty component where it is.
_FEW = 1e-12


class ComponentPosterior(NamedTuple):
    """What the E-step found for a component. An M-step gets them stacked, block by block."""

    family: Structure
    posterior: TaskPosterior
    at: EStepInputs

    def weigh(self, values: Array) -> Array:
        return self.at.setting.weigh(values)

    def total(self, values: Array) -> Array:
        return self.at.setting.total(values)

    @property
    def count(self) -> Any:
        return self.total(jnp.ones_like(self.posterior.divergence))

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
    square: Float[Array, "*components tasks features features"]  # J, but for `scale`
    second: Float[Array, "*components tasks features features"]  # C, weighted
    scale: Any
    total_square: Float[Array, "features features"]  # Σₖ Jₖ, weighted
    curvature: Float[Array, "features features"]  # Σₖ Jₖ ∘ E[d dᵀ], weighted
    scatter: Float[Array, "features features"]
    count: Any

    @classmethod
    def of_noise(cls, part: ComponentPosterior) -> "Loadings":
        family, posterior, (potential, common, setting) = part
        assert posterior.noise is not None
        (u, cov, with_sources), unscaled = posterior.noise, Potential(potential.gram)
        if posterior.sources is None:
            target = setting.moment(unscaled.slope(family.mean, common), u)
            spread = posterior.moments.cov
        else:
            assert with_sources is not None
            centre = family.given(posterior.sources.mean).mean
            pulled = multiply(potential.gram.tasks.square, family.basis)
            target = setting.moment(unscaled.slope(centre, common), u)
            target -= setting.contract(pulled.mT, with_sources.mT)
            spread = congruence(cov, family.factor.T)
        scatter = part.total(cov) + setting.moment(u, u)
        return cls._of(part, family.factor, target, u, cov, spread, scatter, part.count)

    @classmethod
    def of_sources(cls, part: ComponentPosterior) -> "Loadings":
        """Return the loadings of a square basis, in a structure without noise."""
        family, posterior, ((gram, scale, _), common, setting) = part
        assert posterior.sources is not None
        s, cov, *_ = posterior.sources
        target = setting.moment(Potential(gram).slope(family.mean, common), s)
        if len(cov) > 1:
            spread = posterior.moments.cov
            return cls._of(part, family.basis, target, s, cov, spread, *part.strain())
        # The tasks have one value of the sources, whose second moment is their strain.
        J, (second, count) = scale * part.total(gram.tasks.square), part.strain()
        curvature = J * (family.basis @ second @ family.basis.T)
        each = gram.tasks.square, part.weigh(jnp.broadcast_to(second, gram.tasks.square.shape))
        return cls(family.basis, scale * target, *each, scale, J, curvature, second, count)

    @classmethod
    def _of(
        cls,
        part: ComponentPosterior,
        L: Array,
        target: Array,
        u: Array,
        cov: Array,
        spread: Array,
        *draws: Any,
    ) -> "Loadings":
        """The scale joins the totals, which can then be taken before the likelihood's M-step."""
        (gram, scale, _), d = part.at.potential, u @ L.T
        square, second = gram.tasks.square, part.weigh(cov + outer(u, u))
        totals = (scale * part.total(x) for x in (square, square * (spread + outer(d, d))))
        return cls(L, scale * target, square, second, scale, *totals, *draws)

    def pooled(self) -> "Loadings":
        """Combine the stacked loadings of components that have one L."""
        each = {"square": self.square, "second": self.second}
        totals = jax.tree.map(lambda leaf: leaf.sum(axis=0), self)
        return totals._replace(factor=self.factor[0], scale=self.scale[0], **each)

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


class FactorPrior(NamedTuple):
    """A log prior on L, and a matrix P such that its curvature is about tr(ΔLᵀ P ΔL)."""

    log_density: Callable[[Array], Array]
    curvature: Float[Array, "features features"]


def refit_factor(
    loadings: Loadings, L: Array, penalty: FactorPrior | None = None
) -> Float[Array, "features features"]:
    """Improve on a full factor L, and return the Cholesky factor of the mean of E[d dᵀ] then.

    The regression is Σₖ Jₖ L Cₖ = Σₖ bₖ E[uₖ]ᵀ. Solving it outright costs F⁶, but the average J
    and C precondition it so well that two conjugate-gradient steps do as much for EM. Without a
    penalty every such step raises the bound; with one, the best fraction of the step is taken.
    """
    identity, total_J, scale = jnp.eye(len(L)), loadings.total_square, loadings.scale
    square, second = loadings.square, loadings.second
    sandwich = sum_of_sandwiches(square, second, scale)
    slope = loadings.target - sandwich(L)
    # C averaged with each task's information as its weight.
    information = diagonal(square).sum(axis=-1)
    mean_C = scale * over_all(jnp.tensordot(information, second, information.ndim))
    mean_C = (mean_C + _FEW * identity) / (diagonal(total_J).sum() + _FEW)

    # The ridge acts on the change alone. It holds L still along duplicated columns.
    stiffness = jnp.diag(_RIDGE * diagonal(total_J) + _FEW)
    stiffness += penalty.curvature if penalty else 0
    root_J, root_C = covariance_root(total_J + stiffness), covariance_root(mean_C)
    change = _conjugate_steps(
        lambda change: sandwich(change) + stiffness @ change @ mean_C,
        slope + jax.grad(penalty.log_density)(L) if penalty else slope,
        lambda residual: root_J @ (root_J.T @ residual @ root_C) @ root_C.T,
    )
    if penalty:
        t = jnp.array([0.0, 0.1, 0.3, 0.6, 1.0])
        gain = t * jnp.vdot(change, slope) - t**2 / 2 * jnp.vdot(change, sandwich(change))
        gain += jax.vmap(penalty.log_density)(L + t[:, None, None] * change)
        change *= t[jnp.nanargmax(gain)]
    scatter = (loadings.scatter + _FEW * identity) / (loadings.count + _FEW)
    return triangulate((L + change) @ lapack.cholesky(scatter))


def _conjugate_steps(
    apply: Callable[[Array], Array], residual: Array, precondition: Callable[[Array], Array]
) -> Array:
    """Approach the solution of a linear system. JAX's `cg` would put the totals in a loop."""
    solution = direction = jnp.zeros_like(residual)
    earlier = jnp.ones(())
    for _ in range(_CONJUGATE_STEPS):
        slope = precondition(residual)
        size = (residual * slope).sum()
        direction = slope + size / (earlier + _TINY) * direction
        pushed = apply(direction)
        step, earlier = size / ((direction * pushed).sum() + _TINY), size
        solution, residual = solution + step * direction, residual - step * pushed
    return solution
