"""Linear algebra on many small matrices, and on small matrices that may be singular."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

# Up to this size, LAPACK's cost per call outweighs its arithmetic.
_LARGEST_SWEPT = 8
# Directions with less relative curvature than this are lost in a Gram matrix's rounding.
_FLAT = 1e-12


@jax.custom_jvp
def invert(
    matrices: Float[Array, "tasks n n"],
) -> tuple[Float[Array, "tasks n n"], Float[Array, " tasks"]]:
    """Return the inverses and log determinants of positive definite matrices."""
    if matrices.shape[-1] <= _LARGEST_SWEPT:
        return _sweep(matrices)
    root = inverse_root(matrices)
    return root @ root.mT, -2 * jnp.log(jnp.diagonal(root, axis1=1, axis2=2)).sum(axis=1)


@invert.defjvp
def _invert_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    inverse, log_det = invert(*primals)
    (change,) = tangents
    return (inverse, log_det), (-inverse @ change @ inverse, (inverse * change).sum(axis=(1, 2)))


def _sweep(matrices: Array) -> tuple[Array, Array]:
    """Gauss-Jordan elimination of all matrices at once. Definiteness makes pivoting needless."""
    num_tasks, size, _ = matrices.shape
    if size == 0:
        return matrices, jnp.zeros(num_tasks)

    def eliminate(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        swept, log_det = state
        pivot, here = swept[index, index], (jnp.arange(size) == index)[:, None]
        row = jnp.where(here, -1.0, swept[index])
        rest = jnp.where(here[:, None] | here, 0.0, swept)
        return rest - row[:, None] * (row / pivot), log_det + jnp.log(pivot)

    # With tasks on the last axis, each operation runs along contiguous memory.
    start = jnp.moveaxis(matrices, 0, -1), jnp.zeros(num_tasks)
    swept, log_det = lax.fori_loop(0, size, eliminate, start)
    return -jnp.moveaxis(swept, -1, 0), log_det


def inverse_root(matrices: Float[Array, "tasks n n"]) -> Float[Array, "tasks n n"]:
    """Return upper triangular R with R Rᵀ the inverse of each positive definite matrix."""
    identity = jnp.broadcast_to(jnp.eye(matrices.shape[-1]), matrices.shape)
    return solve_triangular(jnp.linalg.cholesky(matrices), identity, lower=True).mT


def congruence(
    matrices: Float[Array, "tasks n n"], basis: Float[Array, "n m"]
) -> Float[Array, "tasks m m"]:
    """Return Bᵀ S B for each symmetric S, by products that run over all tasks at once."""
    num_tasks, (n, m) = len(matrices), basis.shape
    if n <= _LARGEST_SWEPT:
        flat = matrices.reshape(num_tasks, n * n) @ jnp.kron(basis, basis)
        return flat.reshape(num_tasks, m, m)
    return (matrices @ basis).mT @ basis


def covariance_root(precision: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Return R with R Rᵀ the inverse of a precision, huge but finite where that is flat."""
    if precision.size == 0:
        return precision
    diagonal = jnp.diagonal(precision)
    scale = lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1.0))
    curvatures, directions = jnp.linalg.eigh(precision * scale * scale[:, None])
    return scale[:, None] * directions * lax.rsqrt(jnp.maximum(curvatures, _FLAT))


def semidefinite_cholesky(covariance: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Return the Cholesky factor of a covariance that may be singular."""
    jitter = _FLAT * jnp.diagonal(covariance) + jnp.finfo(covariance.dtype).tiny ** 0.5
    return jnp.linalg.cholesky(covariance + jnp.diag(jitter))


def triangulate(factor: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Return the Cholesky factor of F Fᵀ without forming it, so small variances survive."""
    lower = jnp.linalg.qr(factor.T, mode="r").T
    return lower * jnp.where(jnp.diagonal(lower) < 0, -1.0, 1.0)
