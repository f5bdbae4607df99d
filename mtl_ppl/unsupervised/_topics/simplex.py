"""Coordinates in which a posterior on the simplex is nearly standard normal."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln
from jaxtyping import Float

from mtl_ppl.support.types import AnyArray

# The logistic function with this slope is close to the normal distribution function.
_SLOPE = 1.7


def unwhiten_simplex(
    standard_normal: Float[Array, "... size"], prior: Array | float, assigned: AnyArray
) -> tuple[Array, Array]:
    """Return the log of a point on the simplex, and the log volume that goes with it.

    The posterior is near Dirichlet(prior + assigned), which is g / Σg for independent gamma
    variables g. Each is about (√shape + z / 2)², with z standard normal. But other topics can take
    over the assigned words, so below one count the density of log g is nearly flat over a length
    of 1 / prior, which no step size that suits the rest could cross. The map is steeper there.

    Σg is an extra unknown, with a gamma distribution. The volume includes its density and the
    Jacobian, so the arguments change the coordinates and never the distribution.
    """
    shape = prior + assigned
    spread = 2 * jnp.sqrt(shape + 1)
    plateau = jax.nn.log_sigmoid(_SLOPE * (standard_normal + 2 * jnp.sqrt(assigned)))
    log_gamma = jnp.log(shape + 0.5) + 2 * jnp.arcsinh(standard_normal / spread) + plateau / prior
    slope = 2 / jnp.hypot(standard_normal, spread) - _SLOPE * jnp.expm1(plateau) / prior
    log_total = jax.nn.logsumexp(log_gamma, axis=-1)
    total_shape = shape.sum(axis=-1)
    log_point = log_gamma - log_total[..., None]
    of_total = total_shape * log_total - jnp.exp(log_total) - gammaln(total_shape)
    return log_point, of_total + (log_point + jnp.log(slope)).sum(axis=-1)


def dirichlet_log_density(log_point: Array, concentration: Array) -> Array:
    """Return the Dirichlet log density from the logarithm of a point, which could underflow."""
    normaliser = gammaln(concentration.sum(axis=-1)) - gammaln(concentration).sum(axis=-1)
    return normaliser + ((concentration - 1) * log_point).sum(axis=-1)
