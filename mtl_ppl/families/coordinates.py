"""The coordinates in which a law's mode is sought.

A value is its location plus its scale times a standard variable, whose density is the one that
counts. So a Laplace law's kink lies at exactly zero, and shrinking a scale gains nothing. Other
laws are in unconstrained space with the Jacobian, as under EM.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import biject_to

from mtl_ppl.families.distributions import GeneralisedNormal, core_of
from mtl_ppl.families.opaque import is_real

_SHIFTED_AND_SCALED = (
    *(dist.Cauchy, dist.Gumbel, dist.Logistic),
    *(dist.Normal, dist.SoftLaplace, dist.StudentT),
)
# A power of |s| has no finite derivatives at zero, so it is judged from this far away.
_BRINK = 1e-8


class Placed(NamedTuple):
    """A law at some coordinates z. Its log density is `smooth` less Σ rates · |z|."""

    value: Array
    smooth: Array  # its axes are the first few of z's
    rates: Array  # shaped like z


def place(distribution: dist.Distribution, z: Array) -> Placed:
    """Return the value that these coordinates stand for, and their density."""
    core, no_rates = core_of(distribution), jnp.zeros_like(z)
    if type(core) is dist.Laplace:
        return Placed(core.loc + core.scale * z, no_rates - np.log(2), no_rates + 1)
    if type(core) is GeneralisedNormal:
        rates = jax.lax.stop_gradient(_linear_part(core, z))
        return Placed(z, core.log_prob(z) + rates * jnp.sign(z) * z, rates)
    if type(core) in _SHIFTED_AND_SCALED:
        shape = {name: getattr(core, name) for name in core.arg_constraints}
        standard = type(core)(**shape | {"loc": 0.0, "scale": 1.0})
        return Placed(core.loc + core.scale * z, standard.log_prob(z), no_rates)
    if type(core) is dist.MultivariateNormal:
        value = core.loc + (core.scale_tril @ z[..., None])[..., 0]
        return Placed(value, dist.Normal().log_prob(z), no_rates)
    if _is_transformed(core, z.shape):
        value, smooth, rates = place(core.base_dist, z)
        for step in core.transforms:
            value = step(value)
        return Placed(value, smooth, rates)
    bijection = biject_to(distribution.support)
    terms, jacobian = (
        distribution.log_prob(bijection(z)),
        bijection.log_abs_det_jacobian(z, bijection(z)),
    )
    jacobian = jnp.sum(jacobian, axis=tuple(range(jnp.ndim(terms), jnp.ndim(jacobian))))
    return Placed(bijection(z), terms + jacobian, no_rates)


def is_standardised(distribution: dist.Distribution, shape: tuple[int, ...]) -> bool:
    """Whether the coordinates, of this shape, are free of the law's units."""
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
    """Undo `place` for a Laplace law."""
    core = core_of(distribution)
    if type(core) is dist.Laplace:
        return (value - core.loc) / core.scale
    for step in reversed(core.transforms):
        value = step.inv(value)
    return laplace_coordinates(core.base_dist, value)


def _is_transformed(distribution: Any, shape: tuple[int, ...]) -> bool:
    # A subclass may have another density.
    if type(distribution).log_prob is not dist.TransformedDistribution.log_prob:
        return False
    base = distribution.base_dist
    event = tuple(biject_to(base.support).inverse_shape(base.event_shape))
    return base.event_dim == distribution.event_dim and event == shape[len(shape) - len(event) :]


def _linear_part(distribution: GeneralisedNormal, z: Array) -> Array:
    """Return the rate that, with a quadratic, matches -log p to second order in |z|."""
    size = jnp.maximum(jnp.abs(z), _BRINK)
    slope = jax.jvp(distribution.log_prob, (size,), (jnp.ones_like(size),))[1]
    return -slope * jnp.clip(2 - distribution.exponent, 0, 1)
