"""A row's expected log-likelihood under a normal predictor, and the site that raises it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtl_ppl.kernels.rows import RowSites

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(20)
WEIGHTS = WEIGHTS / WEIGHTS.sum()
# Keeps the sites clear of 0/0, at a cost of this times half the curvature per row.
LEAST_VARIANCE = 1e-10


def gauss_hermite(
    log_density: Callable[[Array], Array], mean: Array, variance: Array
) -> tuple[Array, RowSites]:
    """Return f(m, v) = E[log p(y | η)] for η ~ Normal(m, v), and its site.

    `log_density` acts on each row's η alone. The site's precision is -2 ∂f/∂v and its shift is
    ∂f/∂m + m·precision. Both are derivatives of the quadrature sum itself, so the sites' fixed
    point is exactly the maximum of what is reported. Where log p is convex, the precision is
    negative.
    """
    sd = jnp.sqrt(variance + LEAST_VARIANCE)

    def at(node: Array) -> tuple[Array, Array]:
        eta = mean + sd * node
        return jax.jvp(log_density, (eta,), (jnp.ones_like(eta),))

    values, slopes = jax.vmap(at, out_axes=-1)(jnp.asarray(NODES))
    precision = -(slopes @ (WEIGHTS * NODES)) / sd
    return values @ WEIGHTS, RowSites(precision, slopes @ WEIGHTS + precision * mean)
