"""Sources that are each normal given a local value of their own, as under a horseshoe or a spike.

The combinations are too many to sum, so the variational posterior makes the local values z
independent. Given them, source f has a mean m and an sd d that depend on its own z alone, and the
sources have a correlation matrix R that depends on none. With R = I that is the bound of Carbonetto
and Stephens (2012). Unlike theirs, it is exact wherever the rows leave no doubt of z.

Symbols: a is the diagonal of A, and δ and σ are a source's prior location and scale at a node.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from mtl_ppl.families.block_uncertainty import BlockUncertainty
from mtl_ppl.families.normal_mixture import NormalMixture
from mtl_ppl.families.sources import SourceDraw, SourcePosterior, standard_log_density
from mtl_ppl.kernels.linalg import (
    diagonal,
    from_diagonal,
    inverse_root,
    invert,
    multiply,
    outer,
    transform,
)
from mtl_ppl.kernels.mixture_quantile import log_components, mixture_quantile


class Fields(NamedTuple):
    """The variational state: what each source's rows and its neighbours say of it."""

    shift: Float[Array, "tasks sources"]  # b, the slope at zero with the others at their means
    shift_variance: Float[Array, "tasks sources"]  # of b, over the linear block
    coupling: Float[Array, "tasks sources"]  # c = Σ A[f, g] R[f, g] E[d_g] over the others


class _Neighbours(NamedTuple):
    """What the next `Fields` need of a posterior, besides its mean."""

    sds: Float[Array, "tasks sources sources"]  # R[f, g] E[d_g]
    shift_variance: Float[Array, "tasks sources"]


class _Marginals(NamedTuple):
    """Each source's posterior at the nodes. Its mean there is δ + `response` · (b - a δ)."""

    log_weights: Float[Array, "nodes tasks sources"]
    response: Float[Array, "nodes tasks sources"]
    shrinkage: Float[Array, "nodes tasks sources"]  # d / σ

    def average(self, values: Array) -> Array:
        return (jnp.exp(self.log_weights) * values).sum(axis=0)


class _Factors(NamedTuple):
    marginals: _Marginals
    own: Float[Array, "tasks sources"]  # a
    between: Float[Array, "tasks sources sources"]  # A without its diagonal
    cov: Float[Array, "tasks sources sources"]  # the derivative of the mean in h
    precision: Float[Array, "tasks sources sources"]  # whose inverse has the correlations R


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Termwise(NormalMixture):
    """s = location(z) + scale(z) · u, with a z for each source of each task."""

    restates_rows = True

    def start(self, num_tasks: int, rank: int) -> Fields:
        zeros = jnp.zeros((num_tasks, rank))
        return Fields(shift=zeros, shift_variance=zeros, coupling=zeros)

    def _marginals(self, a: Array, state: Fields) -> _Marginals:
        """Return the weights and the sds that are best, if the state is up to date."""
        location, scale = self.nodes.location, self.nodes.scale
        gain, pull = 1 + a * scale**2, state.coupling * scale
        # The positive root of gain · x² + pull · x = 1, in a form that never cancels.
        size = jnp.abs(pull) + jnp.sqrt(pull**2 + 4 * gain)
        shrinkage = jnp.where(pull > 0, 2 / size, size / (2 * gain))
        slope, response = state.shift - a * location, scale**2 / gain
        of_mean = (slope + state.shift) * location + response * slope**2
        of_mean += response * jnp.maximum(state.shift_variance, 0.0)
        log_odds = self.nodes.log_density + jnp.log(shrinkage) + (of_mean - pull * shrinkage) / 2
        return _Marginals(jax.nn.log_softmax(log_odds, axis=0), response, shrinkage)

    def node_weights(self, A: Array, state: Fields) -> Array:
        return jnp.exp(self._marginals(diagonal(A), state).log_weights)

    def factorise(self, A: Array, state: Fields) -> _Factors:
        a, identity = diagonal(A), jnp.eye(A.shape[-1])
        marginals, between = self._marginals(a, state), A * (1 - identity)
        root = jnp.sqrt(marginals.average(marginals.response))
        inverse, _ = invert(identity + between * outer(root, root))
        sd = marginals.average(self.nodes.scale * marginals.shrinkage)
        # This is 1 - c E[d], as a sum of positive terms.
        own = marginals.average((1 + a * self.nodes.scale**2) * marginals.shrinkage**2)
        precision = between * outer(sd, sd) + from_diagonal(own)
        return _Factors(marginals, a, between, inverse * outer(root, root), precision)

    def mean(self, factors: _Factors, h: Array) -> Array:
        marginals = factors.marginals
        at_zero = marginals.average(self.nodes.location * (1 - factors.own * marginals.response))
        return at_zero + transform(factors.cov, h - transform(factors.between, at_zero))

    def _means_at_nodes(self, factors: _Factors, h: Array) -> tuple[Array, Array]:
        """Return b, and each node's m less δ."""
        shift = h - transform(factors.between, self.mean(factors, h))
        return shift, factors.marginals.response * (shift - factors.own * self.nodes.location)

    def posterior_given(
        self, factors: _Factors, h: Array, of_h: Array | None, block: BlockUncertainty | None
    ) -> SourcePosterior:
        nodes, marginals = self.nodes, factors.marginals
        average, response = marginals.average, marginals.response
        mean, (_, moved) = self.mean(factors, h), self._means_at_nodes(factors, h)
        variation, shift_variance = None, jnp.zeros_like(h)
        if block is not None and of_h is not None:
            variation = block.variation(multiply(factors.cov, of_h))
            of_shift = block.variation(of_h - multiply(factors.between, variation.derivative))
            shift_variance = (of_shift.derivative * of_shift.with_block).sum(axis=2)

        inverse, log_det = invert(factors.precision)
        correlation = inverse * jax.lax.rsqrt(outer(diagonal(inverse), diagonal(inverse)))
        sds = nodes.scale * marginals.shrinkage
        sd, spread = average(sds), (response - average(response)) ** 2 * shift_variance
        variance = average(sds**2 + (nodes.location + moved - mean) ** 2 + spread)
        variance = self.tempered(variance, factors.own)
        cov = correlation * outer(sd, sd) + from_diagonal(variance - sd**2)

        distance = (moved**2 + response**2 * shift_variance) / nodes.scale**2
        at_nodes = (distance + marginals.shrinkage**2 - 1) / 2 - jnp.log(marginals.shrinkage)
        each = average(at_nodes + marginals.log_weights - nodes.log_density)
        return SourcePosterior(
            mean=mean,
            cov=cov,
            divergence=(each + jnp.log(diagonal(inverse)) / 2).sum(axis=1) + log_det / 2,
            block=variation,
            local=self.local_means(jnp.exp(marginals.log_weights)),
            proposal=_Neighbours(correlation * sd[:, None], shift_variance),
        )

    def improve(self, A: Array, h: Array, state: Fields, posterior: SourcePosterior) -> Fields:
        between, neighbours = A * (1 - jnp.eye(A.shape[-1])), posterior.proposal
        return Fields(
            shift=h - transform(between, posterior.mean),
            shift_variance=neighbours.shift_variance,
            coupling=(between * neighbours.sds).sum(axis=2),
        )

    def responding(self, factors: _Factors, h: Array) -> _Factors:
        """Add what the weights' following b adds to the means' response, to first order."""
        _, moved = self._means_at_nodes(factors, h)
        deviations = self.nodes.location + moved - self.mean(factors, h)
        of_shift = jnp.eye(h.shape[1]) - multiply(factors.between, factors.cov)
        extra = factors.marginals.average(deviations**2)[:, :, None] * of_shift
        return factors._replace(cov=factors.cov + multiply(of_shift.mT, extra))

    def _tilted(self, factors: _Factors, h: Array) -> tuple[Array, Array, Array]:
        """Return the log weights, means and sds of each source's prior times a normal likelihood.

        That likelihood has the other sources integrated out. Since the prior divides out of such a
        mixture exactly, a sampler meets no step where a spike ends and a slab begins.
        """
        location, scale = self.nodes.location, self.nodes.scale
        explained = -(factors.between * factors.cov).sum(axis=2) / diagonal(factors.cov)
        precision = jnp.maximum(factors.own - explained, 0.0)
        shift = self._means_at_nodes(factors, h)[0] - explained * self.mean(factors, h)
        gain, slope = 1 + precision * scale**2, shift - precision * location
        variance = scale**2 / gain
        log_odds = (slope + shift) * location + variance * slope**2 - jnp.log(gain)
        log_weights = jax.nn.log_softmax(self.nodes.log_density + log_odds / 2, axis=0)
        return log_weights, location + variance * slope, jnp.sqrt(variance)

    def draw(self, A: Array, h: Array, state: Fields, standard_normal: Array) -> SourceDraw:
        """Draw a discrete z by way of the sources, whose density is continuous.

        Correlated normal values pass through the quantile functions of the sources' marginals.
        """
        if self.between is not None:
            return super().draw(A, h, state, standard_normal)
        nodes, factors = self.nodes, self.factorise(A, state)
        for_sources, for_labels = jnp.split(standard_normal, 2, axis=1)
        root = inverse_root(factors.precision)
        root /= jnp.linalg.norm(root, axis=2, keepdims=True)
        levels = transform(root, for_sources)
        marginals = self._tilted(factors, h)
        sources = mixture_quantile(levels, *marginals)
        of_prior = log_components(sources, nodes.log_density, nodes.location, nodes.scale)
        terms = jax.nn.logsumexp(of_prior, axis=0) + jnp.log(diagonal(root))
        terms -= jax.nn.logsumexp(log_components(sources, *marginals), axis=0)
        log_density = standard_log_density(levels) + standard_log_density(for_labels)

        below = jnp.cumsum(jax.nn.softmax(of_prior, axis=0), axis=0)[:-1]
        labels = (below < jax.scipy.special.ndtr(for_labels)).sum(axis=0)
        chosen = jax.nn.one_hot(labels, len(of_prior), axis=0)
        return SourceDraw(sources, log_density + terms.sum(axis=1), self.local_means(chosen))
