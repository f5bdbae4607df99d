"""Two lower bounds on a logistic row's term of the log evidence, and their Gaussian sites.

Both take the label y in [0, 1] and the mean m and variance v of the row's linear predictor η.
They return a value f(m, v), and the Gaussian site whose precision is -2 ∂f/∂v and whose shift is
∂f/∂m + m·precision. Updating the posterior with those sites is a natural-gradient step of length 1.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from mtl_ppl.kernels.quadrature import LEAST_VARIANCE, NODES, WEIGHTS, without_least_variance
from mtl_ppl.kernels.rows import RowSites

# The series in `_twice_artanh` stops here, since its next term is below float64's rounding.
_LAST_POWER = 31
_POSITIVE_NODES, _PAIR_WEIGHTS = NODES[NODES > 0], WEIGHTS[NODES > 0]


def jaakkola_jordan(y: Array, mean: Array, variance: Array) -> tuple[Array, RowSites]:
    """Return the quadratic bound of Jaakkola and Jordan (thesis 4.27) at its best ξ² = E[η²]."""
    xi = jnp.sqrt(mean**2 + variance + LEAST_VARIANCE)
    value = (y - 0.5) * mean - xi / 2 - jnp.log1p(jnp.exp(-xi))
    return value, RowSites(jnp.tanh(xi / 2) / (2 * xi), y - 0.5)


def quadrature(y: Array, mean: Array, variance: Array) -> tuple[Array, RowSites]:
    """Return E[log p(y | η)] by Gauss-Hermite quadrature.

    The labels are swapped where m > 0, so that the centre c = -|m| is never positive. The nodes
    c - d and c + d then share one exponential and one logarithm.
    """
    sd = jnp.sqrt(variance + LEAST_VARIANCE)
    is_swapped = mean > 0
    centre = jnp.where(is_swapped, -mean, mean)[..., None]
    upper = centre + sd[..., None] * _POSITIVE_NODES
    is_above = upper > 0

    # The tail of a node η is exp(-|η|). Under the floor, both of a pair's are negligible.
    upper_tail = jnp.exp(jnp.where(is_above, -upper, upper))
    floor = jnp.finfo(upper.dtype).tiny ** 0.25
    ratio = jnp.where(is_above, upper_tail, 1 / jnp.maximum(upper_tail, floor))
    lower_tail = jnp.exp(2 * centre) * ratio
    both_tails = lower_tail + upper_tail + lower_tail * upper_tail

    share = 1 / (1 + both_tails)
    lower_probability = lower_tail * (1 + upper_tail) * share
    upper_probability = jnp.where(is_above, 1.0, upper_tail) * (1 + lower_tail) * share
    at_nodes = jnp.where(is_above, upper, 0.0) + _log1p_to_three(both_tails)

    precision = (upper_probability - lower_probability) @ (_PAIR_WEIGHTS * _POSITIVE_NODES) / sd
    probability = (upper_probability + lower_probability) @ _PAIR_WEIGHTS
    label = jnp.where(is_swapped, 1 - y, y)
    slope = jnp.where(is_swapped, probability - label, label - probability)
    value = without_least_variance(label * centre[..., 0] - at_nodes @ _PAIR_WEIGHTS, precision)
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
    """Return log(1 + x) on [0, 1]. XLA does not vectorise its own."""
    return _twice_artanh(value / (2 + value))


def _log1p_to_three(value: Array) -> Array:
    """Return log(1 + x) on [0, 3]. Above 1, that is log 2 + log((1 + x) / 2)."""
    is_halved = value > 1
    ratio = jnp.where(is_halved, value - 1, value) / jnp.where(is_halved, value + 3, value + 2)
    return _twice_artanh(ratio) + jnp.where(is_halved, math.log(2), 0.0)


def _twice_artanh(ratio: Array) -> Array:
    """Return log((1 + r) / (1 - r)) on [0, 1/3], by its series."""
    total = jnp.zeros_like(ratio)
    for power in range(_LAST_POWER, 0, -2):
        total = 2 / power + ratio**2 * total
    return ratio * total


BOUNDS = {"quadrature": quadrature, "jaakkola_jordan": jaakkola_jordan}
