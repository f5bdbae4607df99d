"""Linear algebra on many small matrices, and on small matrices that may be singular."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from mtl_ppl.kernels import lapack
from mtl_ppl.runtime.layout import will_be_rewritten
from mtl_ppl.runtime.marks import over_all

# Up to this size, a library call per task costs more than its arithmetic.
LARGEST_UNROLLED = 8
# Up to this size, it costs more than a loop whose every step works on all the tasks.
_LARGEST_ELIMINATED = 32
# A product with more columns than this is not unrolled, or its gradient would copy it for each row.
_WIDEST_UNROLLED = 16
# Above this size OpenBLAS shares a triangular solve among its threads. If a sampler's chains keep
# the cores busy, those wait for one another, and a solve takes tens of times as long.
_LARGEST_SERIAL = 31
# Up to this size, a sum over all pairs of entries beats a few matrix products per task.
LARGEST_PAIRED = 28
# Directions with less relative curvature than this are lost in a Gram matrix's rounding.
_NEGLIGIBLE = 1e-12
# Up to this size, eigenvectors take less time than compiling a quicker way would.
_LARGEST_DIAGONALISED = 100
# A larger identity matrix is traced, so that a program that does not use it never makes it.
_LARGEST_CONSTANT = 300


class _Inverses(NamedTuple):
    inverse: Float[Array, "tasks n n"]
    log_det: Float[Array, " tasks"]  # of the matrices that were inverted
    root: Float[Array, "tasks n n"]  # upper triangular, with root @ root.T the inverse


@jax.custom_jvp
def invert(
    matrices: Float[Array, "tasks n n"],
) -> tuple[Float[Array, "tasks n n"], Float[Array, " tasks"]]:
    """Return the inverses and log determinants of positive definite matrices."""
    if matrices.shape[-1] <= LARGEST_UNROLLED:
        bordered = _invert_by_bordering(matrices)
        return bordered.inverse, bordered.log_det
    if will_be_rewritten() and matrices.shape[-1] <= _LARGEST_ELIMINATED:
        return _invert_by_elimination(matrices)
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


def _invert_by_bordering(matrices: Array) -> _Inverses:
    """Invert each leading submatrix from the one before it, by adding a row and a column."""
    # With tasks on the last axis, each operation runs along contiguous memory.
    A = jnp.moveaxis(matrices, 0, -1)
    num_tasks = len(matrices)
    inverse = jnp.zeros((0, 0, num_tasks))
    root_det = jnp.ones(num_tasks)
    columns = []
    for i in range(len(A)):
        w = sum((inverse[:, j] * A[j, i] for j in range(i)), jnp.zeros((i, num_tasks)))
        pivot = A[i, i] - sum(w[j] * A[j, i] for j in range(i))
        w = jnp.concatenate([w, -jnp.ones((1, num_tasks))])
        inverse = jnp.pad(inverse, ((0, 1), (0, 1), (0, 0))) + w[:, None] * (w / pivot)
        root_det *= jnp.sqrt(pivot)
        columns.append(jnp.pad(-w * lax.rsqrt(pivot), ((0, len(A) - i - 1), (0, 0))))
    root = jnp.stack(columns).T if columns else matrices
    return _Inverses(jnp.moveaxis(inverse, -1, 0), 2 * jnp.log(root_det), root)


def _invert_by_elimination(matrices: Array) -> tuple[Array, Array]:
    """Invert by Gauss-Jordan elimination. As a loop, it compiles much faster than unrolled."""
    size = matrices.shape[-1]

    def eliminate(A: Array, i: Array) -> tuple[Array, Array]:
        row = lax.dynamic_index_in_dim(A, i, keepdims=False)
        is_pivot = (np.arange(size) == i)[:, None]
        pivot = lax.dynamic_index_in_dim(row, i, keepdims=False)
        row = jnp.where(is_pivot, -1.0, row)
        return jnp.where(is_pivot[:, None] | is_pivot, 0.0, A) - row[:, None] * (row / pivot), pivot

    eliminated, pivots = lax.scan(eliminate, jnp.moveaxis(matrices, 0, -1), jnp.arange(size))
    return -jnp.moveaxis(eliminated, -1, 0), jnp.log(pivots).sum(axis=0)


@jax.custom_jvp
def log_integral(
    precision: Float[Array, "tasks n n"], shift: Float[Array, "tasks n"]
) -> Float[Array, " tasks"]:
    """Return log ∫ exp(shiftᵀu - ½ uᵀ precision u) du, without the constant (n/2) log 2π."""
    cov, log_det = invert(precision)
    return ((shift * transform(cov, shift)).sum(axis=1) - log_det) / 2


@log_integral.defjvp
def _log_integral_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # The derivatives are the Gaussian's own moments, so they need no further matrix product.
    precision, shift = primals
    precision_change, shift_change = tangents
    cov, log_det = invert(precision)
    mean = transform(cov, shift)
    quadratic_change = ((cov + outer(mean, mean)) * precision_change).sum(axis=(1, 2))
    value = ((shift * mean).sum(axis=1) - log_det) / 2
    return value, (mean * shift_change).sum(axis=1) - quadratic_change / 2


def multiply(
    left: Float[Array, "*tasks l n"], right: Float[Array, "*tasks n m"]
) -> Float[Array, "tasks l m"]:
    """Return each task's matrix product."""
    size = left.shape[-1]
    is_small = 0 < size <= LARGEST_UNROLLED and right.shape[-1] <= _WIDEST_UNROLLED
    if will_be_rewritten() or not is_small:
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
    return jnp.expand_dims(factors, range(max(jnp.ndim(factors), 1), values.ndim)) * values


def diagonal(matrices: Array) -> Array:
    """Return each matrix's diagonal as a slice, which compiles faster than `jnp.diagonal`."""
    *batch, size, _ = matrices.shape
    return lax.slice_in_dim(matrices.reshape(*batch, size**2), 0, size**2, size + 1, axis=-1)


def from_diagonal(vectors: Array) -> Array:
    """Return a diagonal matrix for each vector."""
    size = vectors.shape[-1]
    return vectors[..., None] * (np.eye(size) if size <= _LARGEST_CONSTANT else jnp.eye(size))


def sum_of_sandwiches(
    left: Float[Array, "*tasks n n"], right: Float[Array, "*tasks n n"], scale: Array | float = 1.0
) -> Callable[[Array], Array]:
    """Return the function X ↦ scale · Σₖ Aₖ X Bₖ over all tasks, for symmetric A and B."""
    *batch, size, _ = left.shape
    tasks = tuple(range(len(batch)))
    if size > LARGEST_PAIRED:
        axes = ((*tasks, len(tasks)), (*tasks, len(tasks) + 1))
        return lambda X: scale * over_all(jnp.tensordot(left, right @ X.T, axes))
    places = packed_places(size).ravel()
    pairs = _rows(_rows(paired_sums(left, right).T, places).T, places).reshape(size, size**2, size)
    return lambda X: scale * (pairs * X.reshape(-1, 1)).sum(axis=1)


def paired_sums(
    left: Float[Array, "*tasks n n"], right: Float[Array, "*tasks n n"]
) -> Float[Array, "entries entries"]:
    """Return every Σₖ A[f, g] B[r, s] over all tasks, with the entries at their `packed_places`.

    It is one product over the tasks, of which symmetry saves three quarters.
    """
    *batch, size, _ = left.shape
    i, j = np.tril_indices(size)
    left, right = (
        _rows(jnp.moveaxis(factor.reshape(*batch, size**2), -1, 0), i * size + j)
        for factor in (left, right)
    )
    return over_all(jnp.tensordot(left, right, [tuple(range(1, left.ndim))] * 2))


def packed_places(size: int) -> np.ndarray:
    """Return where each entry of a symmetric matrix is in a list of its lower triangle."""
    index = np.arange(size)
    row, column = np.maximum(index, index[:, None]), np.minimum(index, index[:, None])
    return row * (row + 1) // 2 + column


def _rows(array: Array, chosen: np.ndarray) -> Array:
    return array.take(chosen, axis=0, mode="clip")


@jax.custom_jvp
def inverse_root(matrices: Float[Array, "tasks n n"]) -> Float[Array, "tasks n n"]:
    """Return upper triangular R with R Rᵀ the inverse of each positive definite matrix."""
    if matrices.shape[-1] <= LARGEST_UNROLLED:
        return _invert_by_bordering(matrices).root
    if len(matrices) == 1 and matrices.shape[-1] <= 8 * _LARGEST_SERIAL:
        return _inverse_root_by_halves(matrices[0])[None]
    return lapack.inverse_cholesky(matrices).mT


def _inverse_root_by_halves(matrix: Float[Array, "n n"]) -> Array:
    if len(matrix) <= _LARGEST_SERIAL:
        return lapack.inverse_cholesky(matrix).T
    half = len(matrix) // 2
    first = _inverse_root_by_halves(matrix[:half, :half])
    cross = first.T @ matrix[:half, half:]
    second = _inverse_root_by_halves(matrix[half:, half:] - cross.T @ cross)
    return jnp.block([[first, -first @ cross @ second], [jnp.zeros_like(cross.T), second]])


@inverse_root.defjvp
def _inverse_root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    root = inverse_root(*primals)
    change = multiply(multiply(root.mT, tangents[0]), root)
    return root, -multiply(root, change * upper_half(root.shape[-1]))


def upper_half(size: int) -> np.ndarray:
    """Return the mask that splits a symmetric matrix into a triangle and its transpose."""
    return np.triu(np.ones((size, size))) - np.eye(size) / 2


def congruence(
    matrices: Float[Array, "tasks n n"], basis: Float[Array, "*tasks n m"]
) -> Float[Array, "tasks m m"]:
    """Return Bᵀ S B for each symmetric S, by products that run over all tasks at once."""
    num_tasks = len(matrices)
    n, m = basis.shape[-2:]
    if basis.ndim == 3:
        return multiply(multiply(basis.mT, matrices), basis)
    if max(n, m) <= LARGEST_UNROLLED and not will_be_rewritten():
        flat = matrices.reshape(num_tasks, n * n) @ jnp.kron(basis, basis)
        return flat.reshape(num_tasks, m, m)
    return (matrices @ basis).mT @ basis


def covariance_root(precision: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Return R with R Rᵀ the inverse of a precision, kept finite where that is singular."""
    return root_and_log_det(precision)[0]


def root_and_log_det(precision: Float[Array, "n n"]) -> tuple[Float[Array, "n n"], Array]:
    """Return `covariance_root`, and the log of its absolute determinant."""
    if precision.size == 0:
        return precision, jnp.zeros(())
    scale = lax.rsqrt(jnp.where(diagonal(precision) > 0, diagonal(precision), 1.0))

    def from_eigenvectors() -> tuple[Array, Array]:
        curvatures, directions = lapack.eigh(precision * scale * scale[:, None])
        sds = lax.rsqrt(jnp.maximum(curvatures, _NEGLIGIBLE))
        return scale[:, None] * directions * sds, jnp.log(scale * sds).sum()

    if len(precision) <= _LARGEST_DIAGONALISED:
        return from_eigenvectors()
    root = lapack.inverse_cholesky(precision * scale * scale[:, None]).T
    # The trace of the inverse bounds its largest eigenvalue, and is NaN if there is no inverse.
    is_definite = (root**2).sum() < 1 / _NEGLIGIBLE
    log_det = jnp.log(scale * diagonal(root)).sum()
    return lax.cond(is_definite, lambda: (scale[:, None] * root, log_det), from_eigenvectors)


def log_volume(columns: Float[Array, "m n"]) -> Array:
    """Return the log of the volume that the columns span, leaving out any that are all zero."""
    stand_ins = from_diagonal((~columns.any(axis=0)).astype(columns.dtype))
    triangle = lapack.upper_triangle(jnp.vstack([columns, stand_ins]))
    return jnp.log(jnp.abs(diagonal(triangle))).sum()


def semidefinite_cholesky(covariance: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Return the Cholesky factor of a covariance that may be singular."""
    jitter = _NEGLIGIBLE * diagonal(covariance) + jnp.finfo(covariance.dtype).tiny ** 0.5
    return lapack.cholesky(covariance + from_diagonal(jitter))


def triangulate(factor: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Return the Cholesky factor of F Fᵀ without forming it, so small variances survive."""
    lower = lapack.upper_triangle(factor.T).T
    return lower * jnp.where(diagonal(lower) < 0, -1.0, 1.0)
