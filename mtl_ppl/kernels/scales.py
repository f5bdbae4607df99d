"""Closed-form maximisers for a positive scale."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def positive_root(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
    """Return the larger root of a x² + b x = c, for a, c ≥ 0, without cancellation."""
    a, b, c = jnp.asarray(a), jnp.asarray(b), jnp.asarray(c)
    root_discriminant = jnp.sqrt(b**2 + 4 * a * c)
    return jnp.where(b > 0, 2 * c / (root_discriminant + b), (root_discriminant - b) / (2 * a))


def scale_mode(sum_of_squares: Array, count: ArrayLike, hyperprior: bool) -> Array:
    """Return the best scale s for `count` zero-mean normal values with this sum of squares.

    The hyperprior is HalfNormal(1), and the mode is taken in log s, which adds a factor s.
    """
    if hyperprior:
        return jnp.sqrt(positive_root(1.0, jnp.asarray(count) - 1, sum_of_squares))
    return jnp.sqrt(sum_of_squares / count)
