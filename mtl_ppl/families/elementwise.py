"""Independent sources with any distribution on the real line, and a Gaussian variational posterior.

Each source's prior is approximated by a Gaussian site, exp(shift · s - ½ precision · s²). Its
parameters are derivatives of E[log p(s)], so their fixed point is the Gaussian with the highest
bound, among those with any covariance. The thesis uses a scale-mixture bound, which has closed
forms but overestimates the scale of the sources.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float

from mtl_ppl.families.block_uncertainty import Variation
from mtl_ppl.families.expected_density import expected_log_density
from mtl_ppl.families.sources import SourcePosterior, Sources
from mtl_ppl.kernels.linalg import diagonal, from_diagonal, invert, outer, transform
from mtl_ppl.kernels.unwhiten import unwhiten_gaussian

_LEAST_PRECISION = 0.02
_STEP_SIZES = (1.0, 0.3)
_FALLBACK_STEP_SIZE = 0.05  # taken if each of those lowers the bound


class SourceSites(NamedTuple):
    """The Gaussian sites that approximate the sources' prior."""

    precision: Float[Array, "tasks sources"]
    shift: Float[Array, "tasks sources"]


class FlooredSites(SourceSites):
    """Gaussian sites whose precisions are all positive, so that they suit any potential."""


class _Factors(NamedTuple):
    """The potential's curvature combined with the Gaussian sites."""

    cov: Float[Array, "tasks sources sources"]
    log_det: Float[Array, " tasks"]  # of the precision
    shift: Float[Array, "tasks sources"]  # of the Gaussian sites

    @classmethod
    def of(cls, A: Array, sites: SourceSites) -> "_Factors":
        cov, log_det = invert(A + from_diagonal(sites.precision))
        return cls(cov, log_det, sites.shift)


def _proper(A: Array, sites: SourceSites) -> SourceSites:
    """Return Gaussian sites that give every task a proper posterior.

    In a heavy tail a site's precision is negative. That is kept if the task's rows make up for it.
    """
    _, log_det = invert(jax.lax.stop_gradient(A + from_diagonal(sites.precision)))
    positive = jnp.maximum(sites.precision, _LEAST_PRECISION)
    is_proper = jnp.isfinite(log_det)[:, None]
    return sites._replace(precision=jnp.where(is_proper, sites.precision, positive))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Elementwise(Sources):
    """Sources that each have this distribution."""

    distribution: dist.Distribution
    symmetric: bool = field(default=True, metadata={"static": True})  # about zero

    exact = False

    @property
    def centred(self) -> bool:
        return self.symmetric

    def start(self, num_tasks: int, rank: int) -> SourceSites:
        return SourceSites(jnp.ones((num_tasks, rank)), jnp.zeros((num_tasks, rank)))

    def _divergence(self, mean: Array, factors: _Factors, block: Variation | None) -> Array:
        cov = factors.cov if block is None else factors.cov + block.cov
        entropy = (mean.shape[1] * np.log(2 * np.pi * np.e) - factors.log_det) / 2
        return -entropy - expected_log_density(self.distribution, mean, diagonal(cov)).sum(axis=1)

    def _expected_derivatives(self, mean: Array, cov: Array) -> tuple[Array, Array]:
        """Return the expected first and second derivatives of -log p(s)."""

        def total(mean: Array, variance: Array) -> Array:
            return expected_log_density(self.distribution, mean, variance).sum()

        in_mean, in_variance = jax.grad(total, (0, 1))(mean, diagonal(cov))
        return -in_mean, -2 * in_variance

    def factorise(self, A: Array, state: SourceSites) -> _Factors:
        return _Factors.of(A, _proper(A, state))

    def mean(self, factors: _Factors, h: Array) -> Array:
        return transform(factors.cov, h + factors.shift)

    def source_posterior(self, factors: _Factors, h: Array) -> SourcePosterior:
        return self._posterior(factors, h, None)

    def averaged_posterior(
        self, factors: _Factors, h: Array, block: Variation, of_slope: Array
    ) -> SourcePosterior:
        return self._posterior(factors, h, block)

    def _posterior(self, factors: _Factors, h: Array, block: Variation | None) -> SourcePosterior:
        mean = self.mean(factors, h)
        cov = factors.cov if block is None else factors.cov + block.cov
        slope, curvature = self._expected_derivatives(mean, cov)
        return SourcePosterior(
            mean=mean,
            cov=factors.cov,
            score_moment=outer(slope, mean) + curvature[:, :, None] * cov,
            divergence=self._divergence(mean, factors, block),
            prior_curvature=jnp.abs(curvature),
            block=block,
        )

    def improve(
        self, A: Array, h: Array, state: SourceSites, posterior: SourcePosterior
    ) -> SourceSites:
        """Take the longest natural-gradient step that does not lower a task's bound."""
        slope, curvature = self._expected_derivatives(posterior.mean, posterior.marginal_cov)
        state = _proper(A, state)
        change = SourceSites(
            precision=curvature - state.precision,
            shift=curvature * posterior.mean - slope - state.shift,
        )

        def stepped(step: Array) -> SourceSites:
            return jax.tree.map(lambda old, delta: old + step * delta, state, change)

        def expected_log_potential(mean: Array, cov: Array) -> Array:
            return (h * mean).sum(axis=1) - (A * (cov + outer(mean, mean))).sum(axis=(1, 2)) / 2

        def bound_after(step: Array) -> Array:
            factors = _Factors.of(A, stepped(step))
            mean = self.mean(factors, h)
            divergence = self._divergence(mean, factors, posterior.block)
            return expected_log_potential(mean, factors.cov) - divergence

        current = expected_log_potential(posterior.mean, posterior.cov) - posterior.divergence
        steps = jnp.array(_STEP_SIZES)
        accepted = jax.lax.map(bound_after, steps) >= current - 1e-10 * (1 + jnp.abs(current))
        longest = jnp.where(accepted, steps[:, None], _FALLBACK_STEP_SIZE).max(axis=0)
        return stepped(longest[:, None])

    def state_for_draws(self, A: Array, h: Array, state: SourceSites) -> FlooredSites:
        """Raise every site's precision to a floor, around the posterior mean, which stays put."""
        if isinstance(state, FlooredSites):
            return state
        extra = jnp.maximum(_LEAST_PRECISION - state.precision, 0.0)
        mean = self.mean(self.factorise(A, state), h)
        return FlooredSites(state.precision + extra, state.shift + extra * mean)

    def unwhiten(
        self, A: Array, h: Array, state: SourceSites, standard_normal: Array
    ) -> tuple[Array, Array]:
        sites = self.state_for_draws(A, h, state)
        precision = A + from_diagonal(sites.precision)
        sources, log_jacobian = unwhiten_gaussian(precision, h + sites.shift, standard_normal)
        return sources, self.distribution.log_prob(sources).sum(axis=1) + log_jacobian

    def innovation(self, rank: int) -> dist.Distribution:
        return self.distribution.expand((*self.distribution.batch_shape[:-1], rank)).to_event(1)
