"""Turn standard normal values into draws from many small Gaussians, with a fast gradient."""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from mtl_ppl.kernels.linalg import LARGEST_UNROLLED, diagonal, inverse_root, transform, upper_half


class _Residuals(NamedTuple):
    """What the backward pass needs, with the tasks on the last axis."""

    root: Float[Array, "n n tasks"]  # R, with R Rᵀ the covariance
    centre: Float[Array, "n tasks"]  # Rᵀ shift
    standard_normal: Float[Array, "n tasks"]


def unwhiten_gaussian(
    precision: Float[Array, "tasks n n"], shift: Float[Array, "tasks n"], standard_normal: Array
) -> tuple[Array, Array]:
    """Return draws from Gaussians in information form, and the log Jacobian of each."""
    if not 0 < precision.shape[-1] <= LARGEST_UNROLLED:
        root = inverse_root(precision)
        draws = transform(root, standard_normal + transform(root.mT, shift))
        return draws, jnp.log(diagonal(root)).sum(axis=1)
    shift, standard_normal = jnp.broadcast_arrays(shift, standard_normal)
    precision = jnp.broadcast_to(precision, (*shift.shape, shift.shape[1]))
    stacked = _unwhiten(precision, shift, standard_normal)
    return stacked[:-1].T, stacked[-1]


@jax.custom_vjp
def _unwhiten(precision: Array, shift: Array, standard_normal: Array) -> Array:
    """Return the draws with the tasks on the last axis, and their log Jacobians below them.

    This is a sampler's inner loop, and that layout makes its gradient five times as fast.

    The log Jacobian is the last row, not a second result. If `vmap` maps one result and not
    another, a `custom_vjp` counts the cotangent of the unmapped one once per index.
    """
    stacked, _ = _unwhiten_forward(precision, shift, standard_normal)
    return stacked


def _unwhiten_forward(
    precision: Array, shift: Array, standard_normal: Array
) -> tuple[Array, _Residuals]:
    R = jnp.moveaxis(inverse_root(precision), 0, -1)
    centre = _apply(R.swapaxes(0, 1), shift.T)
    log_jacobian = jnp.log(jnp.diagonal(R)).sum(axis=1)
    draws = _apply(R, centre + standard_normal.T)
    return jnp.vstack([draws, log_jacobian]), _Residuals(R, centre, standard_normal.T)


def _unwhiten_backward(residuals: _Residuals, cotangents: Array) -> tuple[Array, Array, Array]:
    R = residuals.root
    size = len(R)
    by_standard_normal = _apply(R.swapaxes(0, 1), cotangents[:-1])
    upper = upper_half(size)[:, :, None]
    inner = by_standard_normal[:, None] * (upper * residuals.standard_normal + residuals.centre)
    inner += np.eye(size)[:, :, None] * cotangents[-1] / 2
    by_precision = _apply(_apply(R[:, :, None], inner)[:, :, None], R.swapaxes(0, 1))
    return -jnp.moveaxis(by_precision, -1, 0), _apply(R, by_standard_normal).T, by_standard_normal.T


_unwhiten.defvjp(_unwhiten_forward, _unwhiten_backward)


def _apply(matrices: Array, vectors: Array) -> Array:
    """Return each task's product of a matrix and a vector, with the tasks on the last axis."""
    return reduce(jnp.add, (matrices[:, i] * vectors[i] for i in range(len(vectors))))
