"""Laws of no known family, and how any law becomes a Gaussian given some values per task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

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
    """θ = matrix · x + mean, where x has a law that is known only by its density."""

    distribution: dist.Distribution
    matrix: Array
    mean: Array

    def mapped(self, matrix: Array, mean: Array) -> "Opaque":
        return Opaque(self.distribution, matrix @ self.matrix, mean)

    def value_at(self, coef: Array) -> Array:
        """Return the x that gives these coefficients."""
        return transform(lapack.inverse(self.matrix), coef - self.mean)

    def given(self, value: Array) -> Structure:
        coef = self.mean + transform(self.matrix, value)
        return Structure(coef, jnp.zeros((coef.shape[-1], 0)))


class Explicit(NamedTuple):
    """A family's non-Gaussian part, as `size` unconstrained values per task."""

    size: int
    coupled: bool
    at_value: Callable[[Array], Conditioned]


def is_real(support: constraints.Constraint) -> bool:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support is constraints.real or support == constraints.real


def has_kernel(family: Structure | Opaque) -> bool:
    """Whether the family can absorb a potential itself."""
    if isinstance(family, Opaque):
        return False
    return not isinstance(family.sources, Elementwise) or is_real(
        family.sources.distribution.support
    )


def explicit(family: Structure | Opaque) -> Explicit:
    if isinstance(family, Structure) and family.traits.exact:
        return Explicit(0, family.traits.coupled, lambda z: Conditioned(family, 0 * z.sum(1), {}))
    if isinstance(family, Opaque):
        distribution = family.distribution
    else:
        assert family.sources is not None
        distribution = family.sources.innovation(family.basis.shape[-1])
    bijection = biject_to(distribution.support)

    def at_value(z: Array) -> Conditioned:
        log_jacobian: Any
        if isinstance(family, Opaque) and is_real(distribution.support):
            # Standard units suit a first guess, whatever units the law is written in.
            value = family.value_at(z)
            log_jacobian = -lapack.log_determinant(family.matrix)
        else:
            value = bijection(z)
            log_jacobian = _per_task(bijection.log_abs_det_jacobian(z, value), len(z))
        local = family.shown(value) if isinstance(family, Structure) else {}
        log_density = _per_task(distribution.log_prob(value), len(z)) + log_jacobian
        return Conditioned(family.given(value), log_density, local)

    return Explicit(
        bijection.inverse_shape(distribution.event_shape)[-1], distribution.event_dim == 2, at_value
    )


def _per_task(values: Array, num_tasks: int) -> Array:
    """Share a joint density out evenly, and leave one per task as it is."""
    return values if values.ndim else jnp.full(num_tasks, values / num_tasks)
