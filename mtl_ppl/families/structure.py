"""The one latent structure, θ = μ + Λ s + e, with Gaussian noise e = L u.

The noise is written in terms of the standard normal u, whose posterior precision I + Lᵀ J L is
well conditioned even when L is singular or has no columns. It is integrated out first, which
leaves a Gaussian potential on the sources s for their own law to absorb.

Symbols: μ = mean, Λ = basis, L = factor; b and J are the potential's slope at μ and curvature.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from mtl_ppl.families.base import (
    Draw,
    EStepInputs,
    Family,
    FamilyTraits,
    NoisePosterior,
    TaskPosterior,
)
from mtl_ppl.families.sources import (
    ComponentState,
    Inverse,
    SourcePosterior,
    Sources,
    Standard,
    standard_divergence,
)
from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.linalg import congruence, log_integral, multiply, transform
from mtl_ppl.kernels.potential import Moments, Potential


class Collapsed(NamedTuple):
    """The noise given the sources."""

    noise: Inverse  # of u
    cov: Float[Array, "#tasks features features"]  # of e


class Absorbed(NamedTuple):
    collapsed: Collapsed
    reach: Float[Array, "*tasks features sources"] | None = None  # ∂E[θ | s] / ∂s
    curvature: Any = None  # in s, per task
    factors: Any = None  # the sources' own


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Structure(Family):
    """Each matrix is one for all tasks, or one per task. With no sources this is a Gaussian."""

    mean: Float[Array, "*tasks features"]
    factor: Float[Array, "*tasks features noise"]
    basis: Any = None
    sources: Sources | None = None
    shown_as: str | None = field(default=None, metadata={"static": True})  # the sources' name

    @property
    def traits(self) -> FamilyTraits:
        distribution = self.sources or Standard()
        centred = distribution.centred and self.mean.ndim == 1
        by_task = (
            self.mean.ndim > 1
            or max(self.factor.ndim, jnp.ndim(self.basis) if self.sources else 0) > 2
        )
        return FamilyTraits(
            distribution.exact, distribution.coupled, centred, distribution.paddable, by_task
        )

    def mapped(self, matrix: Array, mean: Array) -> "Structure":
        """Return the structure after an affine map with this matrix, given the new mean."""
        basis = None if self.sources is None else matrix @ self.basis
        return replace(self, mean=mean, factor=matrix @ self.factor, basis=basis)

    def given(self, sources: Array) -> "Structure":
        """Return the Gaussian that remains once the sources are known."""
        return Structure(self.mean + transform(self.basis, sources), self.factor)

    def shown(self, sources: Array) -> dict[str, Array]:
        if self.sources is None or not self.shown_as:
            return {}
        return {self.shown_as: self.sources.reported(sources)}

    def start(self, num_tasks: int) -> Any:
        return self.sources and self.sources.start(num_tasks, self.basis.shape[-1])

    def _distribution(self, at: EStepInputs) -> Sources:
        assert self.sources is not None
        return self.sources.resolve(at.setting, self._linear(at))

    def _linear(self, at: EStepInputs) -> Array:
        """Return [μ, β, -1], in which slopes are linear. A mean per task is left out."""
        mean = self.mean if self.mean.ndim == 1 else jnp.zeros(self.mean.shape[-1])
        return jnp.concatenate([mean, at.common, -jnp.ones(1)])

    def _noise_curvature(self, potential: Potential) -> Array:
        return congruence(potential.gram.tasks.square, jnp.sqrt(potential.scale) * self.factor)

    def collapse(self, potential: Potential) -> Collapsed:
        noise = Standard().factorise(self._noise_curvature(potential), None)
        cov = noise.cov if self.factor.size else noise.cov[:1]
        return Collapsed(noise, congruence(cov, self.factor.mT))

    def _pulled(self, potential: Potential) -> Array:
        """Return J Λ."""
        return multiply(potential.gram.tasks.square, potential.scale * self.basis)

    def _on_sources(self, potential: Potential) -> Absorbed:
        collapsed, pulled, reach = self.collapse(potential), self._pulled(potential), self.basis
        if self.factor.size:
            reach = reach - multiply(collapsed.cov, pulled)
        curvature = multiply(reach.mT, pulled)
        return Absorbed(collapsed, reach, (curvature + curvature.mT) / 2)

    def _source_slope(self, absorbed: Absorbed, at: EStepInputs) -> Array:
        assert absorbed.reach is not None
        return transform(absorbed.reach.mT, at.potential.slope(self.mean, at.common))

    def absorb(self, at: EStepInputs) -> Absorbed:
        if self.sources is None:
            return Absorbed(self.collapse(at.potential))
        absorbed = self._on_sources(at.potential)
        factors = self._distribution(at).factorise(absorbed.curvature, at.setting.state)
        return absorbed._replace(factors=factors)

    def covary(self, absorbed: Absorbed, at: EStepInputs, columns: Array) -> Array:
        own = multiply(absorbed.collapsed.cov, columns) if self.factor.size else 0 * columns
        if absorbed.reach is None:
            return own
        solved = self._distribution(at).solve(
            absorbed.factors, multiply(absorbed.reach.mT, columns)
        )
        return own + multiply(absorbed.reach, solved)

    def explained(self, absorbed: Absorbed, at: EStepInputs, columns: Array) -> Array:
        # Components that share their noise share a product per task, if that is small.
        if absorbed.reach is None or columns.shape[2] > 2 * columns.shape[1]:
            return super().explained(absorbed, at, columns)
        reached = multiply(absorbed.reach.mT, columns)
        total = at.setting.contract(
            reached, self._distribution(at).solve(absorbed.factors, reached)
        )
        if self.factor.size:
            total += at.setting.total(congruence(absorbed.collapsed.cov, columns))
        return total

    def posterior_mean(self, absorbed: Absorbed, at: EStepInputs) -> Array:
        slope = at.potential.slope(self.mean, at.common)
        mean = self.mean + transform(absorbed.collapsed.cov, slope)
        if absorbed.reach is None:
            return mean
        sources = self._distribution(at).mean(absorbed.factors, self._source_slope(absorbed, at))
        return mean + transform(absorbed.reach, sources)

    def posterior(self, absorbed: Absorbed, at: EStepInputs) -> TaskPosterior:
        source_posterior = None
        if self.sources is not None:
            slope = self._source_slope(absorbed, at)
            source_posterior = self._distribution(at).source_posterior(absorbed.factors, slope)
        return self.complete(absorbed.collapsed, at, source_posterior)

    def mode(self, at: EStepInputs) -> tuple[Array, Array]:
        """Return the mode if the sources are Gaussian: θ, and [the sources' innovations, u]."""
        absorbed = self.absorb(at)
        posterior = self.posterior(absorbed, at)
        assert posterior.noise is not None
        values = [posterior.noise.mean]
        if self.sources is not None:
            slope = self._source_slope(absorbed, at)
            values.insert(0, self._distribution(at).mean_innovations(absorbed.factors, slope))
        return posterior.moments.mean, jnp.hstack(values)

    def complete(
        self, collapsed: Collapsed, at: EStepInputs, source_posterior: SourcePosterior | None
    ) -> TaskPosterior:
        """Return the best posterior that has this belief about the sources."""
        (u_cov, log_det), cov = collapsed
        centre = self.mean if source_posterior is None else self.given(source_posterior.mean).mean
        u = transform(u_cov, transform(self.factor.mT, at.potential.slope(centre, at.common)))
        mean, with_sources = centre + transform(self.factor, u), None
        if source_posterior is not None:
            recoil = multiply(u_cov, multiply(self.factor.mT, self._pulled(at.potential)))
            reach = self.basis - multiply(self.factor, recoil) if self.factor.size else self.basis
            with_sources = -multiply(recoil, source_posterior.cov)
            u_cov = u_cov - multiply(with_sources, recoil.mT)
            cov = cov + congruence(source_posterior.cov, reach.mT)
        moments = Moments(mean, jnp.broadcast_to(cov, (len(mean), *cov.shape[1:])), at.common)
        divergence, noise = (
            standard_divergence(u, u_cov, log_det),
            NoisePosterior(u, u_cov, with_sources),
        )
        if source_posterior is None:
            return TaskPosterior(moments, divergence, {}, noise=noise)
        divergence, local = (
            divergence + source_posterior.divergence,
            self.shown(source_posterior.mean),
        )
        return TaskPosterior(
            moments, divergence, local, source_posterior.shared_divergence, noise, source_posterior
        )

    def improve(
        self, absorbed: Absorbed, at: EStepInputs, posterior: TaskPosterior, tangent: Potential
    ) -> Any:
        if posterior.sources is None:
            return None
        potential = absorbed.curvature, self._source_slope(absorbed, at)
        return self._distribution(at).improve(*potential, at.setting.state, posterior.sources)

    def settle(self, absorbed: Absorbed, at: EStepInputs) -> Any:
        if absorbed.reach is None:
            return None, None
        square, cross = at.potential.gram.tasks
        columns = jnp.concatenate([square * (self.mean.ndim == 1), cross[:, :, :-1]], axis=2)
        H = at.potential.scale * multiply(absorbed.reach.mT, columns)
        last = self._source_slope(absorbed, at) + H @ self._linear(at)[:-1]
        return self._distribution(at).settle(absorbed.curvature, jnp.dstack([H, last]))

    def recoil(self, absorbed: Absorbed, at: EStepInputs) -> Array | None:
        if absorbed.reach is None or at.setting.frozen_sites is None:
            return None
        moved = self._distribution(at).solve(
            absorbed.factors, at.setting.frozen_sites[1][:, :, :-1]
        )
        return multiply(absorbed.reach, moved)

    def _own_width(self, setting: ComponentState) -> int:
        return 0 if self.sources is None else self.sources.width(self.basis.shape[-1], setting)

    def source_potential(self, at: EStepInputs) -> tuple[Array, Array]:
        """Return the curvature and slope in each task's sources, with its noise integrated out."""
        absorbed = self._on_sources(at.potential)
        return absorbed.curvature, self._source_slope(absorbed, at)

    def alone(self, at: EStepInputs, since: Potential | None) -> "Structure":
        if self.sources is None:
            return self
        later = since and self.source_potential(at._replace(potential=since))
        if (found := self._distribution(at).alone(*self.source_potential(at), later)) is None:
            return self
        mean, cov = found
        # At a chain's start the covariance is zero.
        jitter = 1e-14 + 1e-10 * jnp.trace(cov, axis1=1, axis2=2)[:, None, None]
        spread = multiply(self.basis, lapack.cholesky(cov + jitter * jnp.eye(cov.shape[1])))
        noise = jnp.broadcast_to(self.factor, (*spread.shape[:2], self.factor.shape[-1]))
        return Structure(self.given(mean).mean, jnp.concatenate([spread, noise], axis=2))

    def _draw_sources(self, at: EStepInputs, standard_normal: Array) -> tuple[Array, Array]:
        return self._distribution(at).unwhiten(
            *self.source_potential(at), at.setting.state, standard_normal
        )

    def widths(self, setting: ComponentState) -> tuple[int, int]:
        own = self._own_width(setting)
        return own + self.factor.shape[-1], 0 if self.traits.exact else own

    def draw(self, at: EStepInputs, standard_normal: Array) -> Draw:
        if self.sources is None:
            slope = transform(self.factor.mT, at.potential.slope(self.mean, at.common))
            curvature = self._noise_curvature(at.potential)
            u, log_density = Standard().unwhiten(curvature, slope, None, standard_normal)
            return Draw(self.mean + transform(self.factor, u), log_density, {})
        own, rest = jnp.split(standard_normal, [self._own_width(at.setting)], axis=1)
        sources, log_density = self._draw_sources(at, own)
        coef, of_noise, _ = self.given(sources).draw(at, rest)
        return Draw(coef, log_density + of_noise, self.shown(sources))

    def log_normaliser(self, at: EStepInputs, standard_normal: Array) -> Array:
        if self.sources is None:
            slope = transform(self.factor.mT, at.potential.slope(self.mean, at.common))
            precision = jnp.eye(slope.shape[1]) + self._noise_curvature(at.potential)
            return at.potential.gain(self.mean, at.common) + log_integral(precision, slope)
        if type(self.sources) is Standard and self.basis.ndim == self.factor.ndim:
            wider = jnp.concatenate([self.basis, self.factor], axis=-1)
            return Structure(self.mean, wider).log_normaliser(at, standard_normal)
        A, h = self.source_potential(at)
        at_zero = Structure(self.mean, self.factor).log_normaliser(at, standard_normal)
        return at_zero + self._distribution(at).log_normaliser(
            A, h, at.setting.state, standard_normal
        )
