"""Stick breaking with the order of the pieces averaged out.

The order of a mixture's components means nothing, yet the sticks' prior depends on it. So every
order is a mode of a slightly different shape, and no chain moves between them. Averaging the prior
over the orders makes them all one posterior, and changes nothing that does not depend on labels.
SVI's guide covers one order, where the plain prior is smoother, so only NUTS uses the average.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float


def unordered_log_density(logits: Float[Array, " sticks"], concentration: Array) -> Array:
    """Return the log density of Beta(1, α) sticks' logits, averaged over the K weights' orders.

    In one order it is α^(K-1) · w_last^α · ∏ sticks, and that product is the chance that K
    exponential variables, with the weights as their rates, come in that order. The sum over orders
    is thus an integral over the largest of them, t, which is taken here on a grid of log t.
    """
    size = len(logits) + 1
    log_remaining = jnp.append(0.0, jnp.cumsum(jax.nn.log_sigmoid(-logits)))
    log_weights = log_remaining + jnp.append(jax.nn.log_sigmoid(logits), 0.0)
    first = -20 / size
    last = jax.lax.stop_gradient(4 - log_weights.min())
    nodes = 64 + 2 * size
    step = (last - first) / nodes
    log_rates = jnp.minimum(log_weights + (first + step * jnp.arange(nodes))[:, None], 10.0)
    rates = jnp.exp(log_rates)
    log_cdf = jnp.log(-jnp.expm1(-rates))
    others_log_cdf = log_cdf.sum(axis=1, keepdims=True) - log_cdf
    terms = concentration * log_weights + log_rates - rates + others_log_cdf
    constant = len(logits) * jnp.log(concentration) - math.lgamma(size + 1)
    return constant + jnp.log(step) + jax.nn.logsumexp(terms)
