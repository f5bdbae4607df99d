"""Sources that are normal given one scale for each task, as those of a multivariate t are.

In the eigenvectors U of a task's curvature A, the sources are independent given the scale. So one
decomposition serves all the nodes, and the posterior is exact up to the error of the quadrature.

Symbols: a holds the eigenvalues, r = Uᵀh, and g the posterior variances along U at each node.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from mtl_ppl.families.block_uncertainty import BlockUncertainty
from mtl_ppl.families.normal_mixture import NormalMixture
from mtl_ppl.families.sources import SourcePosterior
from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.linalg import congruence, diagonal, from_diagonal, multiply, outer, transform


class ScaleWeights(NamedTuple):
    """The variational state. Only the linear block's step reads it."""

    weights: Float[Array, "tasks nodes"]


class _Factors(NamedTuple):
    axes: Float[Array, "tasks sources sources"]  # U, which is constant under differentiation
    # UᵀAU. Its entries off the diagonal are zero, and are kept for their derivatives, which unlike
    # those of U are finite where eigenvalues are equal.
    curvature: Float[Array, "tasks sources sources"]
    variances: Float[Array, "nodes tasks sources"]  # g
    log_det: Float[Array, "nodes tasks"]  # of the posterior precision, over the prior's
    cov: Float[Array, "tasks sources sources"]  # given the scale, averaged under the state

    @property
    def zeros(self) -> Float[Array, "tasks sources sources"]:
        """The curvature's entries off the diagonal, with their derivatives."""
        return (self.curvature - stop_gradient(self.curvature)) * (1 - jnp.eye(self.axes.shape[1]))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScaleMixture(NormalMixture):
    """s = scale(z) · u, with one z for each task."""

    def start(self, num_tasks: int, rank: int) -> ScaleWeights:
        weights = jnp.exp(self.nodes.log_density[:, :, 0]).T
        return ScaleWeights(jnp.broadcast_to(weights, (num_tasks, weights.shape[1])))

    def node_weights(self, A: Array, state: ScaleWeights) -> Array:
        weights = jnp.maximum(state.weights, 0.0) + 1e-300  # it may have been extrapolated
        return (weights / weights.sum(axis=1, keepdims=True)).T[:, :, None]

    def weights_of_draws(self, A: Array, h: Array, state: ScaleWeights) -> Array:
        """Return the exact ones, or a sampler could move the shared sites only with every scale."""
        factors = self.factorise(A, state)
        r = transform(factors.axes.mT, h)
        means = factors.variances * r
        log_odds = self._log_odds(factors, means * (r - transform(factors.zeros, means)))
        return jax.nn.softmax(log_odds, axis=0)[:, :, None]

    def _log_odds(
        self, factors: _Factors, explained: Float[Array, "nodes tasks sources"]
    ) -> Float[Array, "nodes tasks"]:
        """Return the nodes' log posterior odds, given each source's mean times r."""
        return self.nodes.log_density[:, :, 0] + (explained.sum(axis=2) - factors.log_det) / 2

    def factorise(self, A: Array, state: ScaleWeights) -> _Factors:
        _, axes = lapack.eigh(stop_gradient(A))
        curvature = congruence(A, axes)
        eigenvalues = diagonal(curvature)
        eigenvalues -= stop_gradient(jnp.minimum(eigenvalues, 0.0))
        gains = 1 + self.nodes.scale**2 * eigenvalues
        variances = self.nodes.scale**2 / gains
        average = (self.node_weights(A, state) * variances).sum(axis=0)
        cov = multiply(axes * average[:, None], axes.mT)
        return _Factors(axes, curvature, variances, jnp.log(gains).sum(axis=2), cov)

    def posterior_given(
        self, factors: _Factors, h: Array, of_h: Array | None, block: BlockUncertainty | None
    ) -> SourcePosterior:
        U, A, g = factors.axes, factors.curvature, factors.variances
        r = transform(U.mT, h)
        second = outer(r, r)
        if block is not None and of_h is not None:
            of_r = block.variation(multiply(U.mT, of_h))
            second += of_r.cov
        log_odds = self._log_odds(factors, g * diagonal(second))
        weights = jax.nn.softmax(log_odds, axis=0)[:, :, None]

        average = (weights * g).sum(axis=0)
        between = jnp.einsum("nkf,nkg->kfg", weights * (g - average), g - average)
        change = factors.zeros * stop_gradient(between + outer(average, average))
        response = from_diagonal(average) - change  # of the mean to r
        mean, cov = transform(response, r), response + between * second
        log_normaliser = jax.nn.logsumexp(log_odds, axis=0)
        log_normaliser -= (change * stop_gradient(second)).sum(axis=(1, 2)) / 2

        # The divergence is the expected log potential, less the log of its integral.
        expected = (r * mean).sum(axis=1) - (A * (cov + outer(mean, mean))).sum(axis=(1, 2)) / 2
        variation = None
        if block is not None:
            of_mean = multiply(response, of_r.derivative)
            in_axes = block.variation(of_mean)
            expected += in_axes.trace_with(of_r.derivative - multiply(A, of_mean) / 2)
            variation = block.variation(multiply(U, of_mean))
        largest = diagonal(A).max(axis=1, keepdims=True)
        cov += from_diagonal(self.tempered(diagonal(cov), largest) - diagonal(cov))
        return SourcePosterior(
            mean=transform(U, mean),
            cov=congruence(cov, U.mT),
            divergence=expected - log_normaliser,
            block=variation,
            local=self.local_means(weights),
            proposal=ScaleWeights(weights[:, :, 0].T),
        )

    def responding(self, factors: _Factors, h: Array) -> _Factors:
        return factors._replace(cov=self.source_posterior(factors, h).cov)
