"""The quantiles of many mixtures of normals in JAX. The components lie along the first axis."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.scipy import special, stats

_HALVINGS = 40  # which resolve a component that is a millionth as wide as another


def log_components(values: Array, log_weights: Array, means: Array, sds: Array) -> Array:
    """Return the log of each component's weight times its density."""
    return log_weights + stats.norm.logpdf(values, means, sds)


def _below(values: Array) -> Array:
    return special.erfc(-values * 0.5**0.5) / 2  # `ndtr` takes much longer


def mixture_quantile(levels: Array, log_weights: Array, means: Array, sds: Array) -> Array:
    """Return the quantiles at which a standard normal distribution has the quantiles `levels`."""
    side = jnp.where(levels > 0, -1.0, 1.0)  # the nearer tail keeps its precision

    def excess(values: Array, levels: Array, log_weights: Array, means: Array, sds: Array) -> Array:
        tail = (jnp.exp(log_weights) * _below(side * (values - means) / sds)).sum(axis=0)
        return side * (tail - _below(side * levels))

    given = levels, log_weights, means, sds
    held, ends = stop_gradient((given, means + sds * levels))

    def halve(_: int, interval: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = interval
        middle = (low + high) / 2
        is_above = excess(middle, *held) > 0
        return jnp.where(is_above, low, middle), jnp.where(is_above, middle, high)

    values, _ = jax.lax.fori_loop(0, _HALVINGS, halve, (ends.min(axis=0), ends.max(axis=0)))
    # A Newton step that goes nowhere gives the solution its derivatives.
    density = jnp.exp(log_components(values, *held[1:])).sum(axis=0) + 1e-150
    step = excess(values, *given) / density
    return values - (step - stop_gradient(step))
