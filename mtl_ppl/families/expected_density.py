"""The expected log density of a source's prior, under a normal posterior of the source."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import erf
from jaxtyping import Float

from mtl_ppl.families.side_by_side import SideBySide

_NODES, _WEIGHTS = (x[:, None, None] for x in np.polynomial.legendre.leggauss(24))
_REACH = 7.0  # how many standard deviations the quadrature covers on each side of the mean


def expected_log_density(
    distribution: dist.Distribution,
    mean: Float[Array, "tasks sources"],
    variance: Float[Array, "tasks sources"],
) -> Float[Array, "tasks sources"]:
    """Return E[log p(s)] for each normal s, in closed form where there is one."""
    if type(distribution) is SideBySide:
        runs = zip(distribution.runs, *map(distribution.split, (mean, variance)), strict=True)
        return jnp.hstack([expected_log_density(*run) for run in runs])
    if type(distribution) is dist.Laplace:
        offset, width = mean - distribution.loc, jnp.sqrt(2 * variance)
        distance = offset * erf(offset / width)
        distance += width * jnp.exp(-((offset / width) ** 2)) / np.sqrt(np.pi)
        return -distance / distribution.scale - jnp.log(2 * distribution.scale)
    return _by_quadrature(distribution, mean, jnp.sqrt(variance))


def _by_quadrature(distribution: dist.Distribution, mean: Array, sd: Array) -> Array:
    """The two sides of the density's peak are integrated apart, because it may be a kink."""
    total = jnp.zeros(())
    peak = jnp.clip((getattr(distribution, "loc", 0.0) - mean) / sd, -_REACH + 1, _REACH - 1)
    for end in (-_REACH, _REACH):
        z = peak + (end - peak) * (_NODES + 1) / 2
        weights = _WEIGHTS * jnp.abs(end - peak) * jnp.exp(-(z**2) / 2) / np.sqrt(8 * np.pi)
        total += (weights * distribution.log_prob(mean + sd * z)).sum(axis=0)
    return total
