"""Coordinates in which a Dirichlet distribution is nearly standard normal."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln
from jaxtyping import Float

# The logistic function with this slope is close to the normal distribution function.
_SLOPE = 1.7


def unwhiten_simplex(white: Float[Array, "... size"], shape: Array) -> tuple[Array, Array]:
    """Return the log of a point on the simplex, and the log volume that goes with it.

    A Dirichlet point is g / Σg for independent g ~ Gamma(shape). For the small shapes of topic
    models, log g has a left tail of scale 1 / shape and a wall on the right, and no step size suits
    both. But g is Gamma(shape + 1) times U^(1 / shape), and one value can drive a smooth likeness
    of each factor. Σg is an extra unknown, given its law under this Dirichlet; the volume includes
    that and the Jacobian, so the shape changes the coordinates and never the distribution.
    """
    spread = 2 * jnp.sqrt(shape + 1)
    log_uniform = jax.nn.log_sigmoid(_SLOPE * white)
    log_gamma = jnp.log(shape + 0.5) + 2 * jnp.arcsinh(white / spread) + log_uniform / shape
    slope = 2 / jnp.hypot(white, spread) - _SLOPE * jnp.expm1(log_uniform) / shape
    log_total, total_shape = jax.nn.logsumexp(log_gamma, axis=-1), shape.sum(axis=-1)
    log_point = log_gamma - log_total[..., None]
    of_total = total_shape * log_total - jnp.exp(log_total) - gammaln(total_shape)
    return log_point, of_total + (log_point + jnp.log(slope)).sum(axis=-1)


def dirichlet_log_density(log_point: Array, concentration: Array) -> Array:
    """Work from the logarithms, since the point's own entries can underflow."""
    normaliser = gammaln(concentration.sum(axis=-1)) - gammaln(concentration).sum(axis=-1)
    return normaliser + ((concentration - 1) * log_point).sum(axis=-1)
