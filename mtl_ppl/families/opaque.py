"""Distributions of no recognised kind, and how to write any prior as a Gaussian given some values.

`Conditional` fits a prior in that form.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from mtl_ppl.families.conditional import Conditioned
from mtl_ppl.families.elementwise import Elementwise
from mtl_ppl.families.structure import Structure
from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.linalg import transform


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Opaque:
    """θ = matrix · x + mean, where all that is known of the distribution of x is its density."""

    distribution: dist.Distribution
    matrix: Array
    mean: Array

    def mapped(self, matrix: Array, mean: Array) -> "Opaque":
        """Return the distribution after an affine map with this matrix, given the new mean."""
        return Opaque(self.distribution, matrix @ self.matrix, mean)

    def value_at(self, coef: Array) -> Array:
        """Return the x that gives these coefficients."""
        return transform(lapack.inverse(self.matrix), coef - self.mean)

    def given(self, value: Array) -> Structure:
        """Return the point mass that remains once x is known."""
        coef = self.mean + transform(self.matrix, value)
        return Structure(coef, jnp.zeros((coef.shape[-1], 0)))


class Explicit(NamedTuple):
    """A family as a Gaussian given `size` unconstrained values per task."""

    size: int
    coupled: bool
    at_value: Callable[[Array], Conditioned]


def is_real(support: constraints.Constraint) -> bool:
    """Whether each value may be anywhere on the real line."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support is constraints.real or support == constraints.real


def is_positive(support: constraints.Constraint) -> bool:
    """Whether each value is bounded below, and not above."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return isinstance(support, constraints.greater_than)


def has_kernel(family: Structure | Opaque) -> bool:
    """Whether the family has an E-step of its own, and so needs no `Conditional`."""
    if isinstance(family, Opaque):
        return False
    if isinstance(family.sources, Elementwise):
        return is_real(family.sources.distribution.support)
    return True


def explicit(family: Structure | Opaque) -> Explicit:
    """Separate the family's non-Gaussian values from the Gaussian that remains given them."""
    if isinstance(family, Structure) and family.traits.exact:
        return Explicit(0, family.traits.coupled, lambda z: Conditioned(family, 0 * z.sum(1), {}))
    if isinstance(family, Opaque):
        distribution = family.distribution
    else:
        assert family.sources is not None
        distribution = family.sources.innovation(family.basis.shape[-1])
    bijection = biject_to(distribution.support)

    def at_value(z: Array) -> Conditioned:
        if isinstance(family, Opaque) and is_real(distribution.support):
            # z is the coefficients in standard units, where the first variational state is of the
            # right size whatever units the distribution is written in.
            value = family.value_at(z)
            log_jacobian = -lapack.log_determinant(family.matrix)
        else:
            value = bijection(z)
            log_jacobian = _per_task(bijection.log_abs_det_jacobian(z, value), len(z))
        local = family.shown(value) if isinstance(family, Structure) else {}
        log_density = _per_task(distribution.log_prob(value), len(z)) + log_jacobian
        return Conditioned(family.given(value), log_density, local)

    return Explicit(
        size=bijection.inverse_shape(distribution.event_shape)[-1],
        coupled=distribution.event_dim == 2,
        at_value=at_value,
    )


def _per_task(values: Array, num_tasks: int) -> Array:
    """Return a log density per task. A joint one is divided equally among the tasks."""
    return values if values.ndim else jnp.full(num_tasks, values / num_tasks)
