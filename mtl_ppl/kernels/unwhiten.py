"""Standard normal values as draws from many small Gaussians, with a fast gradient."""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from mtl_ppl.kernels.linalg import LARGEST_UNROLLED, diagonal, inverse_root, transform, upper_half


def unwhiten_gaussian(
    precision: Float[Array, "tasks n n"], shift: Float[Array, "tasks n"], standard_normal: Array
) -> tuple[Array, Array]:
    """Return draws from Gaussians in information form, and the log Jacobian of each."""
    if not 0 < precision.shape[-1] <= LARGEST_UNROLLED:
        root = inverse_root(precision)
        draws = transform(root, standard_normal + transform(root.mT, shift))
        return draws, jnp.log(diagonal(root)).sum(axis=1)
    shift, standard_normal = jnp.broadcast_arrays(shift, standard_normal)
    both = _unwhiten(
        jnp.broadcast_to(precision, (*shift.shape, shift.shape[1])), shift, standard_normal
    )
    return both[:-1].T, both[-1]


@jax.custom_vjp
def _unwhiten(precision: Array, shift: Array, standard_normal: Array) -> Array:
    """A sampler's inner loop. With tasks on the last axis, its gradient is five times as fast.

    The log Jacobian is the last row, not a second result. If `vmap` maps one result and not
    another, a `custom_vjp` counts the cotangent of the unmapped one once per index.
    """
    return _unwhiten_forward(precision, shift, standard_normal)[0]


def _unwhiten_forward(precision: Array, shift: Array, standard_normal: Array) -> tuple[Any, Any]:
    R = jnp.moveaxis(inverse_root(precision), 0, -1)
    centre = _apply(R.swapaxes(0, 1), shift.T)
    log_jacobian = jnp.log(jnp.diagonal(R)).sum(axis=1)
    return jnp.vstack([_apply(R, centre + standard_normal.T), log_jacobian]), (
        R,
        centre,
        standard_normal.T,
    )


def _unwhiten_backward(kept: Any, cotangents: Array) -> tuple[Array, Array, Array]:
    (R, centre, standard_normal), size = kept, len(kept[0])
    pulled, identity = _apply(R.swapaxes(0, 1), cotangents[:-1]), np.eye(size)[:, :, None]
    inner = pulled[:, None] * (upper_half(size)[:, :, None] * standard_normal + centre)
    inner += identity * cotangents[-1] / 2
    slope = _apply(_apply(R[:, :, None], inner)[:, :, None], R.swapaxes(0, 1))
    return -jnp.moveaxis(slope, -1, 0), _apply(R, pulled).T, pulled.T


_unwhiten.defvjp(_unwhiten_forward, _unwhiten_backward)


def _apply(matrices: Array, vectors: Array) -> Array:
    return reduce(jnp.add, (matrices[:, i] * vectors[i] for i in range(len(vectors))))
