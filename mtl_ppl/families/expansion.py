"""Parameter-expanded EM (PX-EM) for a matrix L that maps standard normal u to deviations d = L u.

Plain EM sets the covariance to the mean of E[d dᵀ]. That is very slow when a variance is small,
because tasks that were shrunk together cannot show how much they differ. The steps here first
keep the posterior of u fixed and refit L to the data, as in a regression. Both kinds of step
raise the same bound, so taking one after the other keeps EM monotone.

Symbols: for task k, Cₖ = E[u uᵀ], Jₖ is the potential's curvature, and bₖ its slope at d = 0.
While EM integrates the linear block out, every expectation is over that too.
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
_RIDGE = 1e-9
_TINY = 1e-200
# The weight of a pseudo-task at the current estimate, so that an empty component does not move.
_PSEUDO_COUNT = 1e-12


class ComponentPosterior(NamedTuple):
    """The result of the E-step for a component. An M-step gets one for each stack of components."""

    family: Structure
    posterior: TaskPosterior
    inputs: EStepInputs

    def weigh(self, values: Array) -> Array:
        """Multiply each task's values by its responsibility."""
        return self.inputs.component_state.weigh(values)

    def total(self, values: Array) -> Array:
        """Sum the tasks' values, weighted by their responsibilities."""
        return self.inputs.component_state.total(values)

    @property
    def count(self) -> Any:
        """The expected number of tasks in the component."""
        return self.total(jnp.ones_like(self.posterior.divergence))

    def score_moment(self) -> tuple[Array, Any]:
        """Return the sum of `SourcePosterior.score_moment`, and its number of independent draws."""
        assert self.posterior.sources is not None
        score_moment = self.posterior.sources.score_moment
        if len(score_moment) == 1:
            return score_moment[0], 1.0
        return self.total(score_moment), self.count

    def with_sources(
        self, derivative: Float[Array, "tasks features coordinates"]
    ) -> Float[Array, "features sources"]:
        """Sum the covariances with the sources of a vector with this derivative in the block."""
        assert self.posterior.sources is not None
        variation = self.posterior.sources.block
        assert variation is not None
        return self.inputs.component_state.total_cov(derivative, variation)


class Loadings(NamedTuple):
    """The sufficient statistics for refitting L.

    Up to a constant, the expected log-likelihood is tr(Lᵀ target) - ½ Σₖ tr(Lᵀ Jₖ L Cₖ). Every Cₖ,
    and every sum over tasks, is weighted by the responsibilities.

    What the linear block adds to the noise's Cₖ is found only in total, as `from_block`, because
    that takes far less time. Every task is taken to have an equal share of it, and `target` is set
    so that the slope at the current L is exact all the same.
    """

    factor: Float[Array, "features features"]  # the current L
    target: Float[Array, "features features"]  # Σₖ bₖ E[u]ᵀ, net of any sources
    square: Float[Array, "*components tasks features features"]  # Jₖ / scale
    second: Float[Array, "*components tasks features features"]  # Cₖ
    scale: Array  # the potential's
    total_square: Float[Array, "features features"]  # Σₖ Jₖ
    curvature: Float[Array, "features features"]  # Σₖ Jₖ ∘ E[d dᵀ]
    scatter: Float[Array, "features features"]  # the sum of E[u uᵀ] over `count` independent draws
    count: Any
    from_block: Float[Array, "features features"]  # the part of `scatter` that `second` lacks

    @classmethod
    def of_noise(cls, component: ComponentPosterior) -> "Loadings":
        """Return the statistics for the factor of a structure's noise."""
        family, posterior, inputs = component.family, component.posterior, component.inputs
        noise, component_state = posterior.noise, inputs.component_state
        assert noise is not None
        unscaled = Potential(inputs.potential.gram)
        if posterior.sources is None:
            target = component_state.moment(unscaled.slope(family.mean, inputs.common), noise.mean)
            deviation_cov = posterior.moments.cov
        else:
            assert noise.with_sources is not None
            centre = family.given(posterior.sources.mean).mean
            square_basis = multiply(unscaled.gram.tasks.square, family.basis)
            target = component_state.moment(unscaled.slope(centre, inputs.common), noise.mean)
            target -= component_state.contract(square_basis.mT, noise.with_sources.mT)
            deviation_cov = congruence(noise.cov, family.factor.T)
        loadings = cls._of_tasks(
            component,
            factor=family.factor,
            unscaled_target=target,
            u_mean=noise.mean,
            u_cov=noise.cov,
            deviation_cov=deviation_cov,
            scatter=component.total(noise.cov) + component_state.moment(noise.mean, noise.mean),
            count=component.count,
        )
        if noise.block is None:
            return loadings
        slope, total_cov = noise.block.slope, noise.block.total_cov
        if total_cov is None:
            total_cov = component_state.total_cov(slope.derivative, slope)
        to_noise = noise.block.scale * family.factor
        with_noise = total_cov @ to_noise
        from_block = to_noise.T @ with_noise
        loadings = loadings._replace(scatter=loadings.scatter + from_block, from_block=from_block)
        target = loadings.target + loadings.scale * with_noise + loadings._of_block(family.factor)
        return loadings._replace(target=target)

    @classmethod
    def of_sources(cls, component: ComponentPosterior) -> "Loadings":
        """Return the statistics for a square basis, in a structure without noise."""
        family, posterior, inputs = component.family, component.posterior, component.inputs
        sources = posterior.sources
        assert sources is not None
        gram, scale = inputs.potential.gram, inputs.potential.scale
        slope = Potential(gram).slope(family.mean, inputs.common)
        target = inputs.component_state.moment(slope, sources.mean)
        deviation_cov = posterior.moments.cov
        if (block := inputs.component_state.block) is not None:
            target -= component.with_sources(block.columns(gram.tasks))
            deviation_cov = congruence(sources.marginal_cov, family.basis.T)
        if len(sources.cov) > 1:
            scatter, count = component.score_moment()
            return cls._of_tasks(
                component,
                factor=family.basis,
                unscaled_target=target,
                u_mean=sources.mean,
                u_cov=sources.marginal_cov,
                deviation_cov=deviation_cov,
                scatter=scatter,
                count=count,
            )
        # All the tasks share one atom, so each Cₖ is that atom's second moment.
        square = gram.tasks.square
        total_square = scale * component.total(square)
        second, count = component.score_moment()
        return cls(
            factor=family.basis,
            curvature=total_square * (family.basis @ second @ family.basis.T),
            square=square,
            second=component.weigh(jnp.broadcast_to(second, square.shape)),
            target=scale * target,
            scale=scale,
            total_square=total_square,
            scatter=second,
            count=count,
            from_block=jnp.zeros_like(second),
        )

    @classmethod
    def _of_tasks(
        cls,
        component: ComponentPosterior,
        *,
        factor: Array,
        unscaled_target: Array,
        u_mean: Array,
        u_cov: Array,
        deviation_cov: Array,
        scatter: Array,
        count: Array | float,
    ) -> "Loadings":
        """Return the statistics when each task has a u of its own."""
        square = component.inputs.potential.gram.tasks.square
        d = u_mean @ factor.T
        second = component.weigh(u_cov + outer(u_mean, u_mean))
        weighted_square = square * (deviation_cov + outer(d, d))
        # The scale comes from the likelihood's M-step. Multiplying it in after summing lets the
        # sums be taken in the same pass over the tasks as that step's.
        scale = component.inputs.potential.scale
        return cls(
            factor=factor,
            target=scale * unscaled_target,
            square=square,
            second=second,
            scale=scale,
            total_square=scale * component.total(square),
            curvature=scale * component.total(weighted_square),
            scatter=scatter,
            count=count,
            from_block=jnp.zeros_like(scatter),
        )

    @property
    def _block_share(self) -> Float[Array, "features features"]:
        """What the linear block adds to the average task's Cₖ."""
        return self.from_block / (self.count + _PSEUDO_COUNT)

    def _of_block(self, L: Array) -> Float[Array, "features features"]:
        """Return the linear block's term of `curvature_map`."""
        return self.total_square @ L @ self._block_share

    def curvature_map(self) -> Callable[[Array], Array]:
        """Return the function L ↦ Σₖ Jₖ L Cₖ. The slope at L is `target` less that."""
        of_tasks = sum_of_sandwiches(self.square, self.second, self.scale)
        return lambda L: of_tasks(L) + self._of_block(L)

    def mean_second(self) -> Float[Array, "features features"]:
        """Return the average of the Cₖ, with each task's information as its weight."""
        information = diagonal(self.square).sum(axis=-1)
        total = self.scale * over_all(jnp.tensordot(information, self.second, information.ndim))
        total += _PSEUDO_COUNT * jnp.eye(len(total))
        return total / (diagonal(self.total_square).sum() + _PSEUDO_COUNT) + self._block_share

    def pooled(self) -> "Loadings":
        """Combine the statistics of a stack of components that share one L."""
        totals = jax.tree.map(lambda leaf: leaf.sum(axis=0), self)
        pooled = totals._replace(
            factor=self.factor[0], scale=self.scale[0], square=self.square, second=self.second
        )
        # The linear block's equal shares are now those of all the components' tasks.
        separately = jax.vmap(Loadings._of_block)(self, self.factor).sum(axis=0)
        return pooled._replace(target=pooled.target + pooled._of_block(pooled.factor) - separately)

    def stretch(self) -> "Stretch":
        """Return the statistics for rescaling each row of L."""
        L = self.factor
        return Stretch(
            slope=(self.target * L).sum(axis=1),
            curvature=self.curvature + self.total_square * (L @ self._block_share @ L.T),
            scatter=((L @ self.scatter) * L).sum(axis=1) + _PSEUDO_COUNT * (L**2).sum(axis=1),
            count=self.count + _PSEUDO_COUNT,
        )


class Stretch(NamedTuple):
    """The sufficient statistics for multiplying each feature's deviations by a factor aᵢ.

    Up to a constant, the expected log-likelihood is a · slope - ½ aᵀ curvature a.
    """

    slope: Float[Array, " features"]
    curvature: Float[Array, "features features"]
    scatter: Float[Array, " features"]  # the sum of E[d²] over `count` draws, before rescaling
    count: Any

    def best(self) -> Float[Array, " features"]:
        """Return the factors that maximise it. A feature that the data say nothing of gets 1."""
        root = covariance_root(self.curvature + _PSEUDO_COUNT * jnp.eye(len(self.slope)))
        return 1 + root @ (root.T @ (self.slope - self.curvature.sum(axis=1)))


def refit_factor(loadings: Loadings) -> Float[Array, "features features"]:
    """Refit a full factor L, and return the Cholesky factor of the resulting mean of E[d dᵀ].

    The normal equations are Σₖ Jₖ L Cₖ = Σₖ bₖ E[uₖ]ᵀ. With F features, solving them costs F⁶. But
    the average J and C precondition them so well that two conjugate-gradient steps serve EM just
    as well. Every such step raises the bound.
    """
    L = loadings.factor
    identity = jnp.eye(len(L))
    total_J, mean_C = loadings.total_square, loadings.mean_second()
    sandwich = loadings.curvature_map()
    slope = loadings.target - sandwich(L)

    # The ridge penalises only the change, so L stays as it is along collinear features.
    damping = jnp.diag(_RIDGE * diagonal(total_J) + _PSEUDO_COUNT)
    root_J, root_C = covariance_root(total_J + damping), covariance_root(mean_C)
    change = _conjugate_gradient(
        lambda change: sandwich(change) + damping @ change @ mean_C,
        slope,
        lambda residual: root_J @ (root_J.T @ residual @ root_C) @ root_C.T,
    )
    scatter = (loadings.scatter + _PSEUDO_COUNT * identity) / (loadings.count + _PSEUDO_COUNT)
    return triangulate((L + change) @ lapack.cholesky(scatter))


def _conjugate_gradient(
    apply: Callable[[Array], Array], residual: Array, precondition: Callable[[Array], Array]
) -> Array:
    """Take a few preconditioned conjugate-gradient steps from zero.

    JAX's `cg` would put the sums over tasks inside a loop, where `runtime` cannot split at them.
    """
    solution = direction = jnp.zeros_like(residual)
    previous_norm = jnp.ones(())
    for _ in range(_CONJUGATE_STEPS):
        preconditioned = precondition(residual)
        norm = (residual * preconditioned).sum()
        direction = preconditioned + norm / (previous_norm + _TINY) * direction
        image = apply(direction)
        step = norm / ((direction * image).sum() + _TINY)
        solution = solution + step * direction
        residual = residual - step * image
        previous_norm = norm
    return solution
