"""The family that most priors belong to: θ = μ + Λ s + e, with Gaussian noise e = L u.

The noise is written in terms of the standard normal u, whose posterior precision I + Lᵀ J L is
well conditioned even when L is singular or has no columns. It is integrated out first, which
leaves a Gaussian potential on the sources s to be combined with their own distribution.

Symbols: μ = mean, Λ = basis, L = factor; J is the potential's curvature, and β the common
coefficients.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from mtl_ppl.families.base import (
    Draw,
    EStepInputs,
    Family,
    FamilyTraits,
    NoisePosterior,
    TaskPosterior,
    Widths,
)
from mtl_ppl.families.block_average import averaged_over_block
from mtl_ppl.families.sources import (
    AtomSites,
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


class NoiseGivenSources(NamedTuple):
    """The posterior covariance of the noise, given the sources."""

    noise: Inverse  # of u
    cov: Float[Array, "#tasks features features"]  # of e


class _SourceTerms(NamedTuple):
    """What remains of the potential for the sources, once the noise is integrated out."""

    sensitivity: Float[Array, "*tasks features sources"]  # ∂E[θ | s] / ∂s
    curvature: Float[Array, "tasks sources sources"]  # A in `families.sources`


class Absorbed(NamedTuple):
    """The result of `Structure.absorb`. The last two fields are None if there are no sources."""

    collapsed: NoiseGivenSources
    sources: _SourceTerms | None = None
    factors: PyTree = None  # from `Sources.factorise`


class AffineMap(NamedTuple):
    """A local site as a function of the sources."""

    offset: Float[Array, "#tasks *site"]
    slopes: Float[Array, "#tasks *site sources"]

    def __call__(self, sources: Float[Array, "tasks sources"]) -> Array:
        sources = jnp.expand_dims(sources, range(1, self.offset.ndim))
        return self.offset + (self.slopes * sources).sum(axis=-1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Structure(Family):
    """θ = μ + Λ s + L u, which is a Gaussian if there are no sources.

    Each array is either one for all the tasks, or has a leading axis of tasks.
    """

    mean: Float[Array, "*tasks features"]
    factor: Float[Array, "*tasks features noise"]
    basis: Any = None  # an array of shape (*tasks, features, sources), or None with `sources`
    sources: Sources | None = None
    shown_as: str | None = field(default=None, metadata={"static": True})  # the name in `fit.local`
    local: dict[str, AffineMap] = field(default_factory=dict)  # if the sources are local sites

    @property
    def traits(self) -> FamilyTraits:
        sources = self.sources or Standard()
        basis_by_task = self.sources is not None and jnp.ndim(self.basis) > 2
        return FamilyTraits(
            exact=sources.exact,
            coupled=sources.coupled,
            centred=sources.centred,
            paddable=sources.paddable,
            by_task=self.mean.ndim > 1 or self.factor.ndim > 2 or basis_by_task,
            copies=sources.copies,
        )

    def mapped(self, matrix: Array, mean: Array) -> "Structure":
        """Return the structure after an affine map with this matrix, given the new mean."""
        basis = None if self.sources is None else matrix @ self.basis
        return replace(self, mean=mean, factor=matrix @ self.factor, basis=basis)

    def given(self, sources: Array) -> "Structure":
        """Return the Gaussian that remains once the sources are known."""
        return Structure(self.mean + transform(self.basis, sources), self.factor)

    def shown(self, sources: Array) -> dict[str, Array]:
        """Return the sources as `fit.local` has them, or nothing if they have no name."""
        if self.sources is None or not self.shown_as:
            return {name: site(sources) for name, site in self.local.items()}
        return {self.shown_as: self.sources.reported(sources)}

    def start(self, num_tasks: int) -> PyTree:
        return self.sources and self.sources.start(num_tasks, self.basis.shape[-1])

    def _resolved(self, inputs: EStepInputs) -> Sources:
        """Return the distribution of the sources to use with these inputs."""
        assert self.sources is not None
        return self.sources.resolve(inputs.component_state, self._linear(inputs))

    def _linear(self, inputs: EStepInputs) -> Array:
        """Return [μ, β, -1], in which the slopes are linear. A μ per task counts as zero."""
        mean = self.mean if self.mean.ndim == 1 else jnp.zeros(self.mean.shape[-1])
        return jnp.concatenate([mean, inputs.common, -jnp.ones(1)])

    def _noise_curvature(self, potential: Potential) -> Array:
        """Return Lᵀ J L."""
        return congruence(potential.gram.tasks.square, jnp.sqrt(potential.scale) * self.factor)

    def _noise_slope(self, inputs: EStepInputs, centre: Array) -> Array:
        """Return the slope of the log potential in u, at θ = centre."""
        return transform(self.factor.mT, inputs.potential.slope(centre, inputs.common))

    def collapse(self, potential: Potential) -> NoiseGivenSources:
        """Return the posterior covariance of the noise given the sources, whatever their value."""
        noise = Standard().factorise(self._noise_curvature(potential), None)
        cov = noise.cov if self.factor.size else noise.cov[:1]
        return NoiseGivenSources(noise, congruence(cov, self.factor.mT))

    def _curvature_times_basis(self, potential: Potential) -> Array:
        """Return J Λ."""
        return multiply(potential.gram.tasks.square, potential.scale * self.basis)

    def _source_terms(self, potential: Potential, collapsed: NoiseGivenSources) -> _SourceTerms:
        J_basis = self._curvature_times_basis(potential)
        sensitivity = self.basis
        if self.factor.size:
            sensitivity = sensitivity - multiply(collapsed.cov, J_basis)
        curvature = multiply(sensitivity.mT, J_basis)
        return _SourceTerms(sensitivity, (curvature + curvature.mT) / 2)

    def _source_slope(self, terms: _SourceTerms, inputs: EStepInputs) -> Array:
        """Return h in `families.sources`: the slope at s = 0, with the noise integrated out."""
        return transform(terms.sensitivity.mT, inputs.potential.slope(self.mean, inputs.common))

    def source_potential(self, inputs: EStepInputs) -> tuple[Array, Array]:
        """Return the curvature and slope in each task's sources, with its noise integrated out."""
        potential = inputs.potential
        if self.factor.size:
            terms = self._source_terms(potential, self.collapse(potential))
        else:
            basis = jnp.sqrt(potential.scale) * self.basis
            terms = _SourceTerms(self.basis, congruence(potential.gram.tasks.square, basis))
        return terms.curvature, self._source_slope(terms, inputs)

    def absorb(self, inputs: EStepInputs) -> Absorbed:
        collapsed = self.collapse(inputs.potential)
        if self.sources is None:
            return Absorbed(collapsed)
        terms = self._source_terms(inputs.potential, collapsed)
        factors = self._resolved(inputs).factorise(terms.curvature, inputs.component_state.state)
        return Absorbed(collapsed, terms, factors)

    def covary(self, absorbed: Absorbed, inputs: EStepInputs, columns: Array) -> Array:
        of_noise = multiply(absorbed.collapsed.cov, columns) if self.factor.size else 0 * columns
        if absorbed.sources is None:
            return of_noise
        sensitivity = absorbed.sources.sensitivity
        solved = self._resolved(inputs).solve(absorbed.factors, multiply(sensitivity.mT, columns))
        return of_noise + multiply(sensitivity, solved)

    def explained(self, absorbed: Absorbed, inputs: EStepInputs, columns: Array) -> Array:
        if absorbed.sources is None and self.factor.size and columns.shape[1] == columns.shape[2]:
            # `averaged_over_block` needs these same products, and the runtime finds them once.
            products = multiply(columns.mT, self.covary(absorbed, inputs, columns))
            return inputs.component_state.total(products)
        if absorbed.sources is None or columns.shape[2] > 2 * columns.shape[1]:
            return super().explained(absorbed, inputs, columns)
        # The noise's term is kept apart, so that components with the same noise compute it once.
        # That takes a matrix of columns by columns per task, which is worth it only if it is small.
        projected = multiply(absorbed.sources.sensitivity.mT, columns)
        solved = self._resolved(inputs).solve(absorbed.factors, projected)
        total = inputs.component_state.contract(projected, solved)
        if self.factor.size:
            total += inputs.component_state.total(congruence(absorbed.collapsed.cov, columns))
        return total

    def posterior_mean(self, absorbed: Absorbed, inputs: EStepInputs) -> Array:
        slope = inputs.potential.slope(self.mean, inputs.common)
        mean = self.mean + transform(absorbed.collapsed.cov, slope)
        if (terms := absorbed.sources) is None:
            return mean
        sources = self._resolved(inputs).mean(absorbed.factors, self._source_slope(terms, inputs))
        return mean + transform(terms.sensitivity, sources)

    def posterior(self, absorbed: Absorbed, inputs: EStepInputs) -> TaskPosterior:
        sources = None
        if absorbed.sources is not None:
            sources = self._source_posterior(absorbed.sources, absorbed.factors, inputs)
        return self.complete(absorbed.collapsed, inputs, sources)

    def _source_posterior(
        self, terms: _SourceTerms, factors: PyTree, inputs: EStepInputs
    ) -> SourcePosterior:
        sources, h = self._resolved(inputs), self._source_slope(terms, inputs)
        if (block := inputs.component_state.block) is None:
            return sources.source_posterior(factors, h)
        columns = block.columns(inputs.potential.gram.tasks)
        of_h = -inputs.potential.scale * multiply(terms.sensitivity.mT, columns)
        return sources.posterior_under_block(factors, terms.curvature, h, of_h, block)

    def responding(self, absorbed: Absorbed, inputs: EStepInputs) -> Absorbed:
        if absorbed.sources is None:
            return absorbed
        h = self._source_slope(absorbed.sources, inputs)
        return absorbed._replace(factors=self._resolved(inputs).responding(absorbed.factors, h))

    def mode(self, inputs: EStepInputs) -> tuple[Array, Array]:
        """Return the posterior mode of θ, and of [the sources' innovations, u].

        The sources must be Gaussian, so that the mode is the mean.
        """
        absorbed = self.absorb(inputs)
        posterior = self.posterior(absorbed, inputs)
        assert posterior.noise is not None
        values = [posterior.noise.mean]
        if absorbed.sources is not None:
            h = self._source_slope(absorbed.sources, inputs)
            values.insert(0, self._resolved(inputs).mean_innovations(absorbed.factors, h))
        return posterior.moments.mean, jnp.hstack(values)

    def complete(
        self, collapsed: NoiseGivenSources, inputs: EStepInputs, sources: SourcePosterior | None
    ) -> TaskPosterior:
        """Join a posterior of the sources to the exact posterior of the noise given them."""
        u_cov, cov = collapsed.noise.cov, collapsed.cov
        centre = self.mean if sources is None else self.given(sources.mean).mean
        u = transform(u_cov, self._noise_slope(inputs, centre))
        mean = centre + transform(self.factor, u)
        with_sources = None
        if sources is not None:
            J_basis = self._curvature_times_basis(inputs.potential)
            feedback = multiply(u_cov, multiply(self.factor.mT, J_basis))  # -∂E[u | s] / ∂s
            sensitivity = self.basis
            if self.factor.size:
                sensitivity = sensitivity - multiply(self.factor, feedback)
            with_sources = -multiply(feedback, sources.cov)
            u_cov = u_cov - multiply(with_sources, feedback.mT)
            cov = cov + congruence(sources.cov, sensitivity.mT)
        moments = Moments(mean, jnp.broadcast_to(cov, (len(mean), *cov.shape[1:])), inputs.common)
        divergence = standard_divergence(u, u_cov, collapsed.noise.log_det)
        noise = NoisePosterior(u, u_cov, with_sources)
        posterior = TaskPosterior(moments, divergence, local={}, noise=noise)
        if sources is not None:
            posterior = posterior._replace(
                divergence=divergence + sources.divergence,
                local=self.shown(sources.mean) | (sources.local or {}),
                shared_divergence=sources.shared_divergence,
                sources=sources,
            )
        return averaged_over_block(posterior, inputs, self.basis, self.factor, collapsed.cov)

    def improve(
        self, absorbed: Absorbed, inputs: EStepInputs, posterior: TaskPosterior, tangent: Potential
    ) -> PyTree:
        if absorbed.sources is None or posterior.sources is None:
            return None
        sources = self._resolved(inputs)
        A, h = absorbed.sources.curvature, self._source_slope(absorbed.sources, inputs)
        if sources.restates_rows:
            A, h = self.source_potential(inputs._replace(potential=tangent))
        return sources.improve(A, h, inputs.component_state.state, posterior.sources)

    def atom_sites(
        self, absorbed: Absorbed, inputs: EStepInputs
    ) -> tuple[AtomSites | None, AtomSites | None]:
        if (terms := absorbed.sources) is None:
            return None, None
        # Find H such that h = -H [μ, β, -1]: first its columns for μ and β, and then the last.
        gram = inputs.potential.gram.tasks
        columns = [gram.square * (self.mean.ndim == 1), gram.cross[:, :, :-1]]
        H = multiply(terms.sensitivity.mT, jnp.concatenate(columns, axis=2))
        H = inputs.potential.scale * H
        last = self._source_slope(terms, inputs) + H @ self._linear(inputs)[:-1]
        return self._resolved(inputs).atom_sites(terms.curvature, jnp.dstack([H, last]))

    def atom_sensitivity(self, absorbed: Absorbed, inputs: EStepInputs) -> Array | None:
        if absorbed.sources is None or inputs.component_state.atom_sites is None:
            return None
        _, H = inputs.component_state.atom_sites
        of_sources = self._resolved(inputs).solve(absorbed.factors, H[:, :, :-1])
        return multiply(absorbed.sources.sensitivity, of_sources)

    def given_other_tasks(self, inputs: EStepInputs, since: Potential | None) -> "Structure":
        if self.sources is None:
            return self
        later = None if since is None else self.source_potential(inputs._replace(potential=since))
        sources = self._resolved(inputs)
        A, h = self.source_potential(inputs)
        if (moments := sources.given_other_tasks(A, h, later)) is None:
            return self
        mean, cov = moments
        # At the start of a chain the covariance is zero, and has no Cholesky factor.
        jitter = 1e-14 + 1e-10 * jnp.trace(cov, axis1=1, axis2=2)[:, None, None]
        of_sources = multiply(self.basis, lapack.cholesky(cov + jitter * jnp.eye(cov.shape[1])))
        of_noise = jnp.broadcast_to(self.factor, (*of_sources.shape[:2], self.factor.shape[-1]))
        return Structure(self.given(mean).mean, jnp.concatenate([of_sources, of_noise], axis=2))

    def state_for_draws(self, inputs: EStepInputs) -> PyTree:
        state = inputs.component_state.state
        return self.sources and self.sources.state_for_draws(*self.source_potential(inputs), state)

    def _sources_width(self, component_state: ComponentState) -> int:
        return (
            0 if self.sources is None else self.sources.width(self.basis.shape[-1], component_state)
        )

    def widths(self, component_state: ComponentState) -> Widths:
        of_sources = self._sources_width(component_state)
        return Widths(
            total=of_sources + self.factor.shape[-1],
            non_gaussian=self.sources.non_gaussian_width(self.basis.shape[-1])
            if self.sources
            else 0,
        )

    def draw(self, inputs: EStepInputs, standard_normal: Array) -> Draw:
        if self.sources is None:
            slope = self._noise_slope(inputs, self.mean)
            curvature = self._noise_curvature(inputs.potential)
            u, log_density = Standard().unwhiten(curvature, slope, None, standard_normal)
            return Draw(self.mean + transform(self.factor, u), log_density, {})
        width = self._sources_width(inputs.component_state)
        for_sources, for_noise = jnp.split(standard_normal, [width], axis=1)
        A, h = self.source_potential(inputs)
        drawn = self._resolved(inputs).draw(A, h, inputs.component_state.state, for_sources)
        rest = self.given(drawn.sources).draw(inputs, for_noise)
        local = self.shown(drawn.sources) | drawn.local
        return Draw(rest.coef, drawn.log_density + rest.log_density, local)

    def log_normaliser(self, inputs: EStepInputs, standard_normal: Array) -> Array:
        if self.sources is None:
            slope = self._noise_slope(inputs, self.mean)
            precision = jnp.eye(slope.shape[1]) + self._noise_curvature(inputs.potential)
            return inputs.potential.gain(self.mean, inputs.common) + log_integral(precision, slope)
        if type(self.sources) is Standard and self.basis.ndim == self.factor.ndim:
            # Standard normal sources are only more columns of noise.
            factor = jnp.concatenate([self.basis, self.factor], axis=-1)
            return Structure(self.mean, factor).log_normaliser(inputs, standard_normal)
        A, h = self.source_potential(inputs)
        at_zero = Structure(self.mean, self.factor).log_normaliser(inputs, standard_normal)
        sources = self._resolved(inputs)
        return at_zero + sources.log_normaliser(A, h, inputs.component_state.state, standard_normal)
