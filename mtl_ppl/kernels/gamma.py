"""Gamma variates that compile quickly. Each call of `jax.random.gamma` takes seconds to compile."""

import jax
import jax.numpy as jnp
from jax import Array

# Each is accepted with a probability of over 0.95, so all fail less than once in 10¹⁰ draws.
_TRIALS = 8


def log_gamma_draws(key: Array, shapes: Array) -> Array:
    """Return the logarithm of a Gamma(shape, 1) draw for each shape (Marsaglia and Tsang 2000)."""
    radius, angle, threshold, shrink = 1 - jax.random.uniform(key, (4, _TRIALS, *shapes.shape))
    normal = jnp.sqrt(-2 * jnp.log(radius)) * jnp.cos(2 * jnp.pi * angle)
    # The method needs a shape of at least 1, so it draws at shape + 1, and `shrink` undoes that.
    d = shapes + 2 / 3
    log_v = 3 * jnp.log1p(normal / jnp.sqrt(9 * d))
    accepted = jnp.log(threshold) < normal**2 / 2 + d * (log_v - jnp.expm1(log_v))
    is_first = accepted & (accepted.cumsum(axis=0) == 1)
    return jnp.log(d) + jnp.where(is_first, log_v, 0.0).sum(axis=0) + jnp.log(shrink[0]) / shapes
