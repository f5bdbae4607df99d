"""The law of a covariance's shape, Σ₀."""

from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import LowerCholeskyTransform, biject_to


class _RowScaledCholesky(constraints.Constraint):
    event_dim = 2

    def __call__(self, value: Array) -> Array:
        return constraints.lower_cholesky(value)

    def feasible_like(self, prototype: Array) -> Array:
        return constraints.lower_cholesky.feasible_like(prototype)

    def tree_flatten(self) -> Any:
        return (), ((), {})


class _RowScaledCholeskyTransform(LowerCholeskyTransform):
    """Builds diag(exp(s)) · U, with U unit lower triangular."""

    codomain = _RowScaledCholesky()

    def __call__(self, x: Array) -> Array:
        plain = super().__call__(x)
        return plain * _row_scales(plain)

    def _inverse(self, y: Array) -> Array:
        return super()._inverse(y / _row_scales(y))

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: Any = None) -> Array:
        size = y.shape[-1]
        return x[..., -size:] @ jnp.arange(1.0, size + 1)


def _row_scales(factor: Array) -> Array:
    diagonal = jnp.diagonal(factor, axis1=-2, axis2=-1)
    return jnp.where(jnp.eye(factor.shape[-1]), 1.0, diagonal[..., None])


biject_to.register(_RowScaledCholesky, lambda _: _RowScaledCholeskyTransform())


class ShapeCholesky(dist.InverseWishartCholesky):
    """The Cholesky factor of an inverse Wishart matrix, in coordinates that treat features alike.

    EM finds a mode in unconstrained space, Jacobian included. With NumPyro's usual coordinates
    that Jacobian weighs each row differently, so the fit would depend on the order of the
    features. With each row scaled by its diagonal entry it is a power of the determinant, and
    the density becomes |Σ₀|^(-ν/2) exp(-½ tr Ψ Σ₀⁻¹).
    """

    support = _RowScaledCholesky()
