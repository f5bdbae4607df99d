"""Independent sources with any law on the real line, by a Gaussian variational posterior.

Each source's prior is stood in for by a site, exp(shift·s - ½ precision·s²). The sites are the
derivatives of E[log p(s)], so their fixed point is the best Gaussian, with its covariance free.
The thesis's scale-mixture bound has closed forms, but overestimates the sources' scale.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float

from mtl_ppl.families.sources import SourcePosterior, Sources
from mtl_ppl.kernels.linalg import diagonal, from_diagonal, invert, outer, transform
from mtl_ppl.kernels.unwhiten import unwhiten_gaussian

_NODES, _WEIGHTS = (x[:, None, None] for x in np.polynomial.legendre.leggauss(24))
_REACH = 7.0  # in standard deviations
_LEAST_PRECISION = 0.02
_STEPS = (1.0, 0.3)
_LAST_STEP = 0.05


class SourceSites(NamedTuple):
    precision: Float[Any, "tasks sources"]
    shift: Float[Any, "tasks sources"]


class _Factors(NamedTuple):
    cov: Float[Array, "tasks sources sources"]
    log_det: Float[Array, " tasks"]
    shift: Float[Array, "tasks sources"]


def _proper(A: Array, sites: SourceSites) -> SourceSites:
    """Raise the negative precisions of a heavy tail, for each task whose rows are outweighed."""
    _, log_det = invert(jax.lax.stop_gradient(A + from_diagonal(sites.precision)))
    safe = jnp.maximum(sites.precision, _LEAST_PRECISION)
    return SourceSites(
        jnp.where(jnp.isfinite(log_det)[:, None], sites.precision, safe), sites.shift
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Elementwise(Sources):
    distribution: dist.Distribution
    symmetric: bool = field(default=True, metadata={"static": True})  # about zero

    exact = False

    @property
    def centred(self) -> bool:
        return self.symmetric

    def start(self, num_tasks: int, rank: int) -> SourceSites:
        return SourceSites(jnp.ones((num_tasks, rank)), jnp.zeros((num_tasks, rank)))

    def _expected(self, mean: Array, variance: Array) -> Array:
        """Return E[log p(s)] by Gauss-Legendre on each side of the peak, where a kink may be."""
        sd, total = jnp.sqrt(variance), jnp.zeros(())
        peak = jnp.clip(
            (getattr(self.distribution, "loc", 0.0) - mean) / sd, -_REACH + 1, _REACH - 1
        )
        for end in (-_REACH, _REACH):
            z = peak + (end - peak) * (_NODES + 1) / 2
            weights = _WEIGHTS * jnp.abs(end - peak) * jnp.exp(-(z**2) / 2) / np.sqrt(8 * np.pi)
            total += (weights * self.distribution.log_prob(mean + sd * z)).sum(axis=0)
        return total

    def _divergence(self, mean: Array, factors: _Factors) -> Array:
        entropy = (mean.shape[1] * np.log(2 * np.pi * np.e) - factors.log_det) / 2
        return -entropy - self._expected(mean, diagonal(factors.cov)).sum(axis=1)

    def _slopes(self, mean: Array, cov: Array) -> tuple[Array, Array]:
        """Return the expected slope and curvature of -log p(s)."""
        by_mean, by_variance = jax.grad(lambda *at: self._expected(*at).sum(), (0, 1))(
            mean, diagonal(cov)
        )
        return -by_mean, -2 * by_variance

    def factorise(self, A: Array, state: SourceSites) -> _Factors:
        return _Factors(*invert(A + from_diagonal(_proper(A, state).precision)), state.shift)

    def mean(self, factors: _Factors, h: Array) -> Array:
        return transform(factors.cov, h + factors.shift)

    def source_posterior(self, factors: _Factors, h: Array) -> SourcePosterior:
        mean, cov = self.mean(factors, h), factors.cov
        slope, curvature = self._slopes(mean, cov)
        strain = outer(slope, mean) + curvature[:, :, None] * cov
        return SourcePosterior(
            mean, cov, self._divergence(mean, factors), strain, jnp.abs(curvature)
        )

    def improve(
        self, A: Array, h: Array, state: SourceSites, source_posterior: SourcePosterior
    ) -> SourceSites:
        """Move each task's sites by the longest natural-gradient step that does not lose."""
        (slope, curvature), state = (
            self._slopes(source_posterior.mean, source_posterior.cov),
            _proper(A, state),
        )
        change = SourceSites(
            curvature - state.precision, curvature * source_posterior.mean - slope - state.shift
        )

        def moved(step: Any) -> SourceSites:
            return jax.tree.map(lambda old, by: old + step * by, state, change)

        def worth(mean: Array, cov: Array) -> Array:
            return (h * mean).sum(axis=1) - (A * (cov + outer(mean, mean))).sum(axis=(1, 2)) / 2

        def bound_at(step: Array) -> Array:
            sites = moved(step)
            factors = _Factors(*invert(A + from_diagonal(sites.precision)), sites.shift)
            mean = self.mean(factors, h)
            return worth(mean, factors.cov) - self._divergence(mean, factors)

        now = worth(source_posterior.mean, source_posterior.cov) - source_posterior.divergence
        steps = jnp.array(_STEPS)
        holds = jax.lax.map(bound_at, steps) >= now - 1e-10 * (1 + jnp.abs(now))
        return moved(jnp.where(holds, steps[:, None], _LAST_STEP).max(axis=0)[:, None])

    def unwhiten(
        self, A: Array, h: Array, state: SourceSites, standard_normal: Array
    ) -> tuple[Array, Array]:
        # Raising a site's precision about the posterior mean leaves that mean where it was.
        extra = jnp.maximum(_LEAST_PRECISION - state.precision, 0.0)
        own = A + from_diagonal(_proper(A, state).precision)
        shift = (
            h
            + state.shift
            + extra * unwhiten_gaussian(own, h + state.shift, 0 * standard_normal)[0]
        )
        precision = A + from_diagonal(state.precision + extra)
        sources, log_jacobian = unwhiten_gaussian(precision, shift, standard_normal)
        return sources, self.distribution.log_prob(sources).sum(axis=1) + log_jacobian

    def innovation(self, rank: int) -> dist.Distribution:
        return self.distribution.expand((*self.distribution.batch_shape[:-1], rank)).to_event(1)
