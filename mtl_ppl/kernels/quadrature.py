"""A row's expected log-likelihood under a normal predictor, and its Gaussian site.

Symbols: g(η) = log p(y | η), which acts on each row alone, and f(m, v) = E[g(η)] for
η ~ Normal(m, v).
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtl_ppl.kernels.rows import RowSites

LogDensity = Callable[[Array], Array]

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(20)
WEIGHTS = WEIGHTS / WEIGHTS.sum()
# Added to each variance to avoid 0/0. See `without_least_variance`.
LEAST_VARIANCE = 1e-10

_SIDE_NODES, _SIDE_WEIGHTS = np.polynomial.legendre.leggauss(16)
_REACH = 6.0  # in standard deviations
_SMOOTHING = 0.01


def with_sites(
    value: Callable[[Array, Array], Array], mean: Array, variance: Array
) -> tuple[Array, RowSites]:
    """Return f, and the Gaussian site with precision -2 ∂f/∂v and shift ∂f/∂m + m·precision.

    These are derivatives of the quadrature sum itself, so the sites' fixed point is exactly the
    maximum of what is reported. The precision is negative only if f grows with v.
    """
    values, pull_back = jax.vjp(value, mean, variance + LEAST_VARIANCE)
    by_mean, by_variance = pull_back(jnp.ones_like(values))
    precision = -2 * by_variance
    return without_least_variance(values, precision), RowSites(
        precision, by_mean + precision * mean
    )


def without_least_variance(values: Array, precision: Array) -> Array:
    """Undo what adding `LEAST_VARIANCE` did to f, which shows in a row of millions of trials."""
    return values + jax.lax.stop_gradient(precision) * (LEAST_VARIANCE / 2)


def gauss_hermite(log_density: LogDensity, mean: Array, variance: Array) -> Array:
    """Return f for a smooth g."""
    sd = jnp.sqrt(variance)
    return jax.vmap(lambda z: log_density(mean + sd * z), out_axes=-1)(NODES) @ WEIGHTS


def split_legendre(log_density: LogDensity, mean: Array, variance: Array, peak: Array) -> Array:
    """Return f for a g that may have a corner or a narrow peak, with a rule on either side of it.

    Nodes that crossed the corner of a Laplace density would make the sites jump, and EM stall.
    """
    sd = jnp.sqrt(variance)
    cut = jnp.clip((peak - mean) / sd, -_REACH, _REACH)[..., None]
    below, above = (_REACH + cut) / 2, (_REACH - cut) / 2
    z = cut + jnp.concatenate([below * (_SIDE_NODES - 1), above * (_SIDE_NODES + 1)], axis=-1)
    weights = jnp.concatenate([below * _SIDE_WEIGHTS, above * _SIDE_WEIGHTS], axis=-1)
    weights *= jnp.exp(-(z**2) / 2)
    weights /= weights.sum(axis=-1, keepdims=True)
    # Matching the first two moments makes the rule exact for a quadratic, however small v is.
    z -= (weights * z).sum(axis=-1, keepdims=True)
    z /= jnp.sqrt((weights * z**2).sum(axis=-1, keepdims=True))
    values = jax.vmap(lambda z: log_density(mean + sd * z), in_axes=-1, out_axes=-1)(z)
    return (weights * values).sum(axis=-1)


def without_convexity(
    expected: Array, log_density: LogDensity, mean: Array, variance: Array
) -> Array:
    """Return a smooth lower bound on f, close to min(f, g(m)), that hardly ever grows with v.

    Under heavy tails, an outlier's f grows with v, which gives its site a negative precision. If
    we only clipped that precision, the sites would no longer raise the reported objective. So we
    change the objective itself, and the sites remain its derivatives. A small negative precision
    can remain where g has a step, as under zero inflation. Clipping that would stall EM.
    """
    at_mean, slope = jax.jvp(log_density, (mean,), (jnp.ones_like(mean),))
    gain = expected - at_mean
    margin = _SMOOTHING * variance * slope**2
    near = jnp.abs(gain) < margin
    rounded = -((margin - gain) ** 2) / (4 * jnp.where(near, margin, 1.0))
    return at_mean + jnp.where(near, rounded, jnp.minimum(gain, 0.0))
