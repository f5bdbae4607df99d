"""The coordinates in which MAP looks for the mode of a distribution.

For a location-scale distribution, the coordinate z is the standardised value, (value - loc) /
scale, and the density of z is the one that is maximised. So the kink of a Laplace distribution
is at exactly zero, and the density cannot be made infinite by shrinking a scale. For any other
distribution z is the unconstrained value, and its density includes the Jacobian, as under EM.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import biject_to

from mtl_ppl.families.distributions import GeneralisedNormal, core_of
from mtl_ppl.families.opaque import is_real

_SHIFTED_AND_SCALED = (
    dist.Cauchy,
    dist.Gumbel,
    dist.Logistic,
    dist.Normal,
    dist.SoftLaplace,
    dist.StudentT,
)
# A power of |s| has no finite derivatives at zero, so they are taken at least this far from it.
_LEAST_DISTANCE = 1e-8


class Placed(NamedTuple):
    """A distribution at coordinates z, where the log density is `smooth` - Σ `rates` · |z|."""

    value: Array  # what z stands for
    smooth: Array  # the differentiable term; its axes are the leading axes of z
    rates: Array  # the weights of the l1 term, with the shape of z


def place(distribution: dist.Distribution, z: Array) -> Placed:
    """Return the value that these coordinates stand for, and their density."""
    core = core_of(distribution)
    no_rates = jnp.zeros_like(z)
    if type(core) is dist.Laplace:
        return Placed(core.loc + core.scale * z, no_rates - np.log(2), no_rates + 1)
    if type(core) is GeneralisedNormal:
        rates = jax.lax.stop_gradient(_l1_rate(core, z))
        return Placed(z, core.log_prob(z) + rates * jnp.sign(z) * z, rates)
    if type(core) in _SHIFTED_AND_SCALED:
        parameters = {name: getattr(core, name) for name in core.arg_constraints}
        standard = type(core)(**parameters | {"loc": 0.0, "scale": 1.0})
        return Placed(core.loc + core.scale * z, standard.log_prob(z), no_rates)
    if type(core) is dist.MultivariateNormal:
        value = core.loc + (core.scale_tril @ z[..., None])[..., 0]
        return Placed(value, dist.Normal().log_prob(z), no_rates)
    if _is_transformed(core, z.shape):
        base = place(core.base_dist, z)
        value = base.value
        for step in core.transforms:
            value = step(value)
        return base._replace(value=value)
    bijection = biject_to(distribution.support)
    terms = distribution.log_prob(bijection(z))
    jacobian = bijection.log_abs_det_jacobian(z, bijection(z))
    jacobian = jnp.sum(jacobian, axis=tuple(range(jnp.ndim(terms), jnp.ndim(jacobian))))
    return Placed(bijection(z), terms + jacobian, no_rates)


def is_standardised(distribution: dist.Distribution, shape: tuple[int, ...]) -> bool:
    """Whether the coordinates, of this shape, are independent of the distribution's units."""
    core = core_of(distribution)
    if _is_transformed(core, shape):
        return is_standardised(core.base_dist, shape)
    known = (dist.Laplace, dist.MultivariateNormal, *_SHIFTED_AND_SCALED)
    return type(core) in known or not is_real(distribution.support)


def is_laplace(distribution: dist.Distribution, shape: tuple[int, ...]) -> bool:
    """Whether the coordinates, of this shape, are standard Laplace variables."""
    core = core_of(distribution)
    if _is_transformed(core, shape):
        return is_real(core.support) and is_laplace(core.base_dist, shape)
    return type(core) is dist.Laplace


def laplace_coordinates(distribution: dist.Distribution, value: Array) -> Array:
    """Return the coordinates of a value of a Laplace distribution, which undoes `place`."""
    core = core_of(distribution)
    if type(core) is dist.Laplace:
        return (value - core.loc) / core.scale
    for step in reversed(core.transforms):
        value = step.inv(value)
    return laplace_coordinates(core.base_dist, value)


def _is_transformed(distribution: dist.Distribution, shape: tuple[int, ...]) -> bool:
    """Whether it transforms a base distribution whose coordinates have this shape."""
    # A subclass that overrides `log_prob` may have another density.
    if type(distribution).log_prob is not dist.TransformedDistribution.log_prob:
        return False
    base = distribution.base_dist
    event = tuple(biject_to(base.support).inverse_shape(base.event_shape))
    return base.event_dim == distribution.event_dim and event == shape[len(shape) - len(event) :]


def _l1_rate(distribution: GeneralisedNormal, z: Array) -> Array:
    """Return the r for which r |z| plus a multiple of z² matches -log p to second order at z."""
    size = jnp.maximum(jnp.abs(z), _LEAST_DISTANCE)
    _, slope = jax.jvp(distribution.log_prob, (size,), (jnp.ones_like(size),))
    return -slope * jnp.clip(2 - distribution.exponent, 0, 1)
