"""Linear algebra on many small matrices, and on small matrices that may be singular."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from mtl_ppl.kernels import lapack
from mtl_ppl.runtime.lanes import MOST_IN_LANES, is_for_lanes
from mtl_ppl.runtime.marks import over_all

# Up to this size, a library call per task costs more than its arithmetic.
LARGEST_UNROLLED = 8
# Up to this size, a sum over all pairs of entries beats a few matrix products per task.
_LARGEST_PAIRED = 28
# Directions with less relative curvature than this are lost in a Gram matrix's rounding.
_FLAT = 1e-12


@jax.custom_jvp
def invert(
    matrices: Float[Array, "tasks n n"],
) -> tuple[Float[Array, "tasks n n"], Float[Array, " tasks"]]:
    """Return the inverses and log determinants of positive definite matrices."""
    if matrices.shape[-1] <= LARGEST_UNROLLED:
        return _invert_by_bordering(matrices)[:2]
    if is_for_lanes() and matrices.shape[-1] <= MOST_IN_LANES:
        return _invert_by_sweeps(matrices)
    root = inverse_root(matrices)
    return root @ root.mT, -2 * jnp.log(diagonal(root)).sum(axis=1)


@invert.defjvp
def _invert_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    inverse, log_det = invert(*primals)
    (change,) = tangents
    tangent = -multiply(multiply(inverse, change), inverse), (inverse * change).sum(axis=(1, 2))
    return (inverse, log_det), tangent


def _invert_by_bordering(matrices: Array) -> tuple[Array, Array, Array]:
    """Grow all the inverses, log determinants and inverse roots, a row and a column at a time."""
    # With tasks on the last axis, each operation runs along contiguous memory.
    A, num_tasks = jnp.moveaxis(matrices, 0, -1), len(matrices)
    inverse, root_det, columns = jnp.zeros((0, 0, num_tasks)), jnp.ones(num_tasks), []
    for i in range(len(A)):
        w = sum((inverse[:, j] * A[j, i] for j in range(i)), jnp.zeros((i, num_tasks)))
        pivot = A[i, i] - sum(w[j] * A[j, i] for j in range(i))
        w = jnp.concatenate([w, -jnp.ones((1, num_tasks))])
        inverse = jnp.pad(inverse, ((0, 1), (0, 1), (0, 0))) + w[:, None] * (w / pivot)
        root_det *= jnp.sqrt(pivot)
        columns.append(jnp.pad(-w * lax.rsqrt(pivot), ((0, len(A) - i - 1), (0, 0))))
    root = jnp.stack(columns).T if columns else matrices
    return jnp.moveaxis(inverse, -1, 0), 2 * jnp.log(root_det), root


def _invert_by_sweeps(matrices: Array) -> tuple[Array, Array]:
    """Gauss-Jordan elimination of all tasks at once, as a loop, which compiles in a moment."""
    size = matrices.shape[-1]

    def sweep(A: Array, i: Array) -> tuple[Array, Array]:
        row, here = lax.dynamic_index_in_dim(A, i, keepdims=False), (np.arange(size) == i)[:, None]
        pivot, row = lax.dynamic_index_in_dim(row, i, keepdims=False), jnp.where(here, -1.0, row)
        return jnp.where(here[:, None] | here, 0.0, A) - row[:, None] * (row / pivot), pivot

    swept, pivots = lax.scan(sweep, jnp.moveaxis(matrices, 0, -1), jnp.arange(size))
    return -jnp.moveaxis(swept, -1, 0), jnp.log(pivots).sum(axis=0)


@jax.custom_jvp
def log_integral(
    precision: Float[Array, "tasks n n"], shift: Float[Array, "tasks n"]
) -> Float[Array, " tasks"]:
    """Return log ∫ exp(shiftᵀu - ½ uᵀ precision u) du, less that of a standard normal's shape."""
    cov, log_det = invert(precision)
    return ((shift * transform(cov, shift)).sum(axis=1) - log_det) / 2


@log_integral.defjvp
def _log_integral_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # The derivatives are the Gaussian's own moments, so they need no further matrix product.
    cov, log_det = invert(primals[0])
    mean = transform(cov, primals[1])
    spread = ((cov + outer(mean, mean)) * tangents[0]).sum(axis=(1, 2))
    value = ((primals[1] * mean).sum(axis=1) - log_det) / 2
    return value, (mean * tangents[1]).sum(axis=1) - spread / 2


def multiply(
    left: Float[Array, "*tasks l n"], right: Float[Array, "*tasks n m"]
) -> Float[Array, "tasks l m"]:
    """Return each task's matrix product."""
    size = left.shape[-1]
    if is_for_lanes() or not 0 < size <= LARGEST_UNROLLED:
        return left @ right
    return reduce(jnp.add, (left[..., i, None] * right[..., None, i, :] for i in range(size)))


def transform(
    matrix: Float[Array, "*tasks m n"], vectors: Float[Array, "tasks n"]
) -> Float[Array, "tasks m"]:
    """Return each task's vector multiplied by one matrix, or by its own."""
    if matrix.ndim == 2:
        return vectors @ matrix.T
    return (matrix * vectors[..., None, :]).sum(axis=-1)


def outer(left: Array, right: Array) -> Array:
    """Return each task's outer product."""
    return left[..., :, None] * right[..., None, :]


def scaled(factors: Array, values: Array) -> Array:
    """Return each task's values multiplied by its factor."""
    return jnp.expand_dims(factors, range(1, values.ndim)) * values


def diagonal(matrices: Array) -> Array:
    """`jnp.diagonal` traces a branch per platform, and gathers."""
    *batch, size, _ = matrices.shape
    return lax.slice_in_dim(matrices.reshape(*batch, size**2), 0, size**2, size + 1, axis=-1)


def from_diagonal(vectors: Array) -> Array:
    return vectors[..., None] * np.eye(vectors.shape[-1])


def sum_of_sandwiches(
    left: Float[Array, "*tasks n n"], right: Float[Array, "*tasks n n"], scale: Any = 1.0
) -> Callable[[Array], Array]:
    """Return the function X ↦ scale · Σₖ Aₖ X Bₖ over all tasks, for symmetric A and B."""
    *batch, size, _ = left.shape
    tasks = tuple(range(len(batch)))
    if size > _LARGEST_PAIRED:
        axes = ((*tasks, len(tasks)), (*tasks, len(tasks) + 1))
        return lambda X: scale * over_all(jnp.tensordot(left, right @ X.T, axes))
    # One product over all tasks gives every Σₖ A[f, g] B[r, s]; symmetry saves three quarters.
    i, j = np.tril_indices(size)
    packed = np.zeros((size, size), dtype=int)
    packed[i, j] = packed[j, i] = np.arange(len(i))
    left, right = (
        _rows(jnp.moveaxis(part.reshape(*batch, size**2), -1, 0), i * size + j)
        for part in (left, right)
    )
    pairs = over_all(jnp.tensordot(left, right, [tuple(range(1, left.ndim))] * 2))
    pairs = _rows(_rows(pairs.T, packed.ravel()).T, packed.ravel()).reshape(size, size**2, size)
    return lambda X: scale * (pairs * X.reshape(-1, 1)).sum(axis=1)


def _rows(array: Array, chosen: np.ndarray) -> Array:
    return array.take(chosen, axis=0, mode="clip")


@jax.custom_jvp
def inverse_root(matrices: Float[Array, "tasks n n"]) -> Float[Array, "tasks n n"]:
    """Return upper triangular R with R Rᵀ the inverse of each positive definite matrix."""
    if matrices.shape[-1] <= LARGEST_UNROLLED:
        return _invert_by_bordering(matrices)[2]
    return lapack.inverse_cholesky(matrices).mT


@inverse_root.defjvp
def _inverse_root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    root = inverse_root(*primals)
    change = multiply(multiply(root.mT, tangents[0]), root)
    return root, -multiply(root, change * upper_half(root.shape[-1]))


def upper_half(size: int) -> Any:
    """Return the mask that splits a symmetric matrix into a triangle and its transpose."""
    return np.triu(np.ones((size, size))) - np.eye(size) / 2


def congruence(
    matrices: Float[Array, "tasks n n"], basis: Float[Array, "*tasks n m"]
) -> Float[Array, "tasks m m"]:
    """Return Bᵀ S B for each symmetric S, by products that run over all tasks at once."""
    num_tasks, (n, m) = len(matrices), basis.shape[-2:]
    if basis.ndim == 3:
        return multiply(multiply(basis.mT, matrices), basis)
    if max(n, m) <= LARGEST_UNROLLED and not is_for_lanes():
        flat = matrices.reshape(num_tasks, n * n) @ jnp.kron(basis, basis)
        return flat.reshape(num_tasks, m, m)
    return (matrices @ basis).mT @ basis


def covariance_root(precision: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Return R with R Rᵀ the inverse of a precision, huge but finite where that is flat."""
    if precision.size == 0:
        return precision
    scale = lax.rsqrt(jnp.where(diagonal(precision) > 0, diagonal(precision), 1.0))
    curvatures, directions = lapack.eigh(precision * scale * scale[:, None])
    return scale[:, None] * directions * lax.rsqrt(jnp.maximum(curvatures, _FLAT))


def semidefinite_cholesky(covariance: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Return the Cholesky factor of a covariance that may be singular."""
    jitter = _FLAT * diagonal(covariance) + jnp.finfo(covariance.dtype).tiny ** 0.5
    return lapack.cholesky(covariance + from_diagonal(jitter))


def triangulate(factor: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Return the Cholesky factor of F Fᵀ without forming it, so small variances survive."""
    lower = lapack.upper_triangle(factor.T).T
    return lower * jnp.where(diagonal(lower) < 0, -1.0, 1.0)
