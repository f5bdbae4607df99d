"""Two lower bounds on a logistic row's term of the log evidence, and their Gaussian sites.

Both take the label y in [0, 1] and the mean m and variance v of the row's linear predictor η.
They return a value f(m, v), and the Gaussian site whose precision is -2 ∂f/∂v and whose shift is
∂f/∂m + m·precision. Updating the posterior with those sites is a natural-gradient step of length 1.
"""

import jax
import jax.numpy as jnp
from jax import Array

from mtl_ppl.kernels.quadrature import LEAST_VARIANCE, NODES, WEIGHTS, without_least_variance
from mtl_ppl.kernels.rows import RowSites

# The series in `_log1p` stops here, since its next term is below float64's rounding.
_LAST_POWER = 31


def jaakkola_jordan(y: Array, mean: Array, variance: Array) -> tuple[Array, RowSites]:
    """Return the quadratic bound of Jaakkola and Jordan (thesis 4.27) at its best ξ² = E[η²]."""
    xi = jnp.sqrt(mean**2 + variance + LEAST_VARIANCE)
    value = (y - 0.5) * mean - xi / 2 - jnp.log1p(jnp.exp(-xi))
    return value, RowSites(jnp.tanh(xi / 2) / (2 * xi), y - 0.5)


def quadrature(y: Array, mean: Array, variance: Array) -> tuple[Array, RowSites]:
    """Return E[log p(y | η)] by Gauss-Hermite quadrature, with one exponential per node.

    The labels are swapped where m > 0, or a well predicted row's value would be lost in rounding.
    """
    sd = jnp.sqrt(variance + LEAST_VARIANCE)
    sign = jnp.where(mean > 0, -1.0, 1.0)
    centre, label = sign * mean, jnp.where(mean > 0, 1 - y, y)
    eta = centre[..., None] + sd[..., None] * NODES
    tail = jnp.exp(-jnp.abs(eta))
    probability = jnp.where(eta > 0, 1.0, tail) / (1 + tail)
    at_nodes = jnp.maximum(eta, 0.0) + _log1p(tail)
    precision = probability @ (WEIGHTS * NODES) / sd
    slope = sign * (label - probability @ WEIGHTS)
    value = without_least_variance(label * centre - at_nodes @ WEIGHTS, precision)
    return value, RowSites(precision, slope + precision * mean)


@jax.custom_jvp
def softplus(eta: Array) -> Array:
    """Return log(1 + exp η). It shares one exponential with its derivative."""
    return jnp.maximum(eta, 0.0) + _log1p(jnp.exp(-jnp.abs(eta)))


@softplus.defjvp
def _softplus_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (eta,), (change,) = primals, tangents
    tail = jnp.exp(-jnp.abs(eta))
    return softplus(eta), change * (jnp.where(eta >= 0, 1.0, tail) / (1 + tail))


def _log1p(value: Array) -> Array:
    """Return log(1 + x) on [0, 1] as a series of artanh. XLA does not vectorise its own."""
    ratio = value / (2 + value)
    total = jnp.zeros_like(value)
    for power in range(_LAST_POWER, 0, -2):
        total = 2 / power + ratio**2 * total
    return ratio * total


BOUNDS = {"quadrature": quadrature, "jaakkola_jordan": jaakkola_jordan}
