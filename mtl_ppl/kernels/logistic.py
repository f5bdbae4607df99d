"""Two lower bounds on a logistic row's share of the evidence, and the sites that raise them.

Both take the label y in {0, 1} and the mean m and variance v of the row's linear predictor η.
They return a value f(m, v), and the site whose precision is -2 ∂f/∂v and whose shift is
∂f/∂m + m·precision. Absorbing those sites is a natural-gradient step of length one.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from mtl_ppl.kernels.rows import RowSites

_NUM_NODES = 20
# Keeps the formulas below clear of 0/0, at a cost of under 1e-11 per row.
_LEAST_VARIANCE = 1e-10


def jaakkola_jordan(y: Array, mean: Array, variance: Array) -> tuple[Array, RowSites]:
    """Return the quadratic bound of Jaakkola and Jordan (thesis 4.27) at its best ξ² = E[η²]."""
    xi = jnp.sqrt(mean**2 + variance + _LEAST_VARIANCE)
    value = (y - 0.5) * mean - xi / 2 - jnp.log1p(jnp.exp(-xi))
    return value, RowSites(jnp.tanh(xi / 2) / (2 * xi), y - 0.5)


def quadrature(y: Array, mean: Array, variance: Array) -> tuple[Array, RowSites]:
    """Return E[log p(y | η)] by Gauss-Hermite quadrature.

    The precision is the derivative of the quadrature sum itself, not the quadrature of the
    second derivative, so the sites' fixed point is exactly the maximum of what is reported.
    """
    nodes, weights = np.polynomial.hermite_e.hermegauss(_NUM_NODES)
    weights = weights / weights.sum()
    sd = jnp.sqrt(variance + _LEAST_VARIANCE)
    eta = mean[..., None] + sd[..., None] * nodes
    tail = jnp.exp(-jnp.abs(eta))
    probability = jnp.where(eta > 0, 1.0, tail) / (1 + tail)
    softplus = jnp.maximum(eta, 0.0) + jnp.log1p(tail)
    precision = probability @ (weights * nodes) / sd
    slope = y - probability @ weights
    return y * mean - softplus @ weights, RowSites(precision, slope + precision * mean)


BOUNDS = {"quadrature": quadrature, "jaakkola_jordan": jaakkola_jordan}
