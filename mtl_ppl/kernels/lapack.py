"""Matrix factorisations that avoid a deadlock in jaxlib on a CPU.

jaxlib splits a large batch of LAPACK calls over XLA's thread pool, and waits for the parts on a
thread of that pool. With as many such batches at once as there are cores, no thread is left to do
the work, and the program hangs. These functions go through a batch in pieces too small to split.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import linalg
from jaxtyping import PyTree

# jaxlib keeps a batch whole below 200,000 operations, and counts up to 5 n³ for a matrix.
_LARGEST_PIECE = 200_000 // 5


def _in_pieces(function: Callable[..., PyTree]) -> jax.custom_jvp[PyTree]:
    """Return the function of matrices, applied to batches of them a piece at a time.

    The batch is made of the arguments' leading axes, which must agree, and of any enclosing `vmap`.
    """

    def of_one(matrices: list[Array]) -> PyTree:
        return function(*matrices)

    def looped(*arrays: Array) -> PyTree:
        *batch, size, _ = arrays[0].shape
        if not batch:
            return function(*arrays)
        count = math.prod(batch)
        work_per_matrix = size**2 * max(array.shape[-1] for array in arrays)
        piece = max(1, _LARGEST_PIECE // max(1, work_per_matrix))
        flat = [array.reshape(count, *array.shape[-2:]) for array in arrays]
        if count <= piece:
            results = jax.vmap(of_one)(flat)
        else:
            in_turn = partial(lax.map, of_one, batch_size=piece)
            results = lax.platform_dependent(flat, cpu=in_turn, default=jax.vmap(of_one))
        return jax.tree.map(lambda result: result.reshape(*batch, *result.shape[1:]), results)

    mapped = jax.custom_batching.custom_vmap(looped)

    @mapped.def_vmap
    def join_batches(size: int, batched: list[bool], *arrays: Array) -> tuple[PyTree, PyTree]:
        full = (
            array if is_batched else lax.broadcast(array, (size,))
            for array, is_batched in zip(arrays, batched, strict=True)
        )
        results = mapped(*full)
        return results, jax.tree.map(lambda _: True, results)

    # `custom_vmap` has no reverse mode, so derivatives are taken of `looped` instead. A `vmap`
    # over them is then not cut into pieces, unless the function has its own rule, as two do below.
    differentiable = jax.custom_jvp(lambda *arrays: mapped(*arrays))
    differentiable.defjvp(partial(jax.jvp, looped))
    return differentiable


@_in_pieces
def inverse_cholesky(matrix: Array) -> Array:
    """Return the inverse of the lower Cholesky factor."""
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    return linalg.solve_triangular(lower, jnp.eye(len(matrix)), lower=True)


@_in_pieces
def inverse_lower(lower: Array) -> Array:
    """Return the inverse of a lower triangular matrix."""
    return linalg.solve_triangular(lower, np.eye(len(lower)), lower=True)


cholesky = _in_pieces(jnp.linalg.cholesky)
eigh = _in_pieces(jnp.linalg.eigh)
inverse = _in_pieces(jnp.linalg.inv)
solve = _in_pieces(jnp.linalg.solve)
solve_definite = _in_pieces(partial(linalg.solve, assume_a="pos"))
log_determinant = _in_pieces(lambda matrix: jnp.linalg.slogdet(matrix).logabsdet)
upper_triangle = _in_pieces(partial(jnp.linalg.qr, mode="r"))
svd = _in_pieces(jnp.linalg.svd)


@inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    result = inverse(*primals)
    return result, -result @ tangents[0] @ result


@log_determinant.defjvp
def _log_determinant_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return log_determinant(*primals), (inverse(*primals).mT * tangents[0]).sum(axis=(-2, -1))
