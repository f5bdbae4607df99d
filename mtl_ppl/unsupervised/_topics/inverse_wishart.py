"""The prior of the covariance between topics."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import LowerCholeskyTransform, biject_to
from scipy import special

from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.linalg import diagonal
from mtl_ppl.priors.parts.covariance_shape import CholeskyFactors


class _RowScaledCholesky(CholeskyFactors):
    pass


class _RowScaledCholeskyTransform(LowerCholeskyTransform):
    """Builds diag(exp(s)) · U, with U unit lower triangular."""

    codomain = _RowScaledCholesky()

    def __call__(self, x: Array) -> Array:
        size = self.forward_shape(x.shape)[-1]
        count = x.shape[-1] - size
        # Each entry's place among the values below the diagonal, a zero and a one.
        places = np.eye(size, dtype=int) + count
        places[np.tril_indices(size, -1)] = np.arange(count)
        ends = np.broadcast_to([0.0, 1.0], (*x.shape[:-1], 2))
        unit = jnp.concatenate([x[..., :-size], ends], axis=-1).take(places, axis=-1, mode="clip")
        return jnp.exp(x[..., -size:, None]) * unit

    def _inverse(self, y: Array) -> Array:
        size, scales = y.shape[-1], diagonal(y)
        below = np.flatnonzero(np.tri(size, k=-1))
        unit = (y / scales[..., None]).reshape(*y.shape[:-2], size**2)
        return jnp.concatenate([unit.take(below, axis=-1, mode="clip"), jnp.log(scales)], axis=-1)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        size = y.shape[-1]
        return x[..., -size:] @ np.arange(1.0, size + 1)


biject_to.register(_RowScaledCholesky, lambda _: _RowScaledCholeskyTransform())


class InverseWishartCholesky(dist.Distribution):
    """The Cholesky factor of an inverse Wishart matrix, in coordinates that treat topics alike.

    EM finds a mode in unconstrained space, Jacobian included. With NumPyro's usual coordinates
    that Jacobian weighs each row differently, so the fit would depend on the order of the
    topics. With each row scaled by its diagonal entry it is a power of the determinant, and
    the density becomes |Σ|^(-ν/2) exp(-½ s tr Σ⁻¹), for `strength` ν and the scale matrix s I.

    NumPyro's own class would compile a dozen programs just to check that matrix.
    """

    support = _RowScaledCholesky()
    pytree_aux_fields = ("strength", "scale")

    def __init__(self, strength: float, scale: float, size: int) -> None:
        self.strength, self.scale = strength, scale
        super().__init__(event_shape=(size, size), validate_args=False)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        scale = np.sqrt(self.scale) * np.eye(self.event_shape[0])
        distribution = dist.InverseWishartCholesky(
            self.strength, scale_tril=scale, validate_args=False
        )
        return distribution.sample(key, sample_shape)

    def log_prob(self, value: Array) -> Array:
        nu, size = self.strength, self.event_shape[0]
        constant = size * (nu / 2 * np.log(self.scale / 2) + np.log(2)) - special.multigammaln(
            nu / 2, size
        )
        powers = jnp.log(diagonal(value)) @ (nu + 1 + np.arange(size))
        trace = (lapack.inverse_lower(value) ** 2).sum(axis=(-2, -1))
        return constant - powers - self.scale / 2 * trace
