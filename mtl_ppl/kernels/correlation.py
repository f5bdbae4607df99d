"""A correlation matrix R, and the entries of its matrix logarithm that are off the diagonal.

Any real values of those entries belong to exactly one correlation matrix (Archakov and Hansen
2021). With two variables the one entry is Fisher's z. Unlike the entries of a Cholesky factor, they
treat all variables alike.

Both maps have derivatives of their own, because those of eigenvectors are infinite where two
eigenvalues are equal, as they are at the identity.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float
from scipy import special

from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.linalg import diagonal, from_diagonal, triangulate

Square = Float[Array, "n n"]

_MOST_NEWTON_STEPS = 60
# Gauss-Legendre nodes on (-1, 1), for an integral over the powers of R from 0 to 1.
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(8)
_EXPONENTS = np.append(-1.0, (1 + _NODES) / 2)


class LogCovariance(NamedTuple):
    """A covariance Σ in unconstrained coordinates."""

    coordinates: Square  # log R, with the log standard deviations on its diagonal
    wishart: Array  # the log density of log R's entries, if Σ⁻¹ is Wishart(n, I)

    @classmethod
    def of(cls, factor: Square) -> "LogCovariance":
        """Return the coordinates of Σ, from any factor of it."""
        size, sd = len(factor), jnp.sqrt((factor**2).sum(axis=1))
        logs, log_R, powers = _functions_of_square(factor / sd[:, None])
        # R's density over the measure |R|^(-(n+1)/2) dR (Barnard, McCulloch and Meng 2000).
        wishart = size * special.gammaln(size / 2) - special.multigammaln(size / 2, size)
        wishart -= size / 2 * (logs.sum() + jnp.log(diagonal(powers[0])).sum())
        # That measure in the coordinates: the Jacobian of exp, less that between the diagonals.
        gap = jnp.sqrt((logs[:, None] - logs) ** 2 + jnp.finfo(logs.dtype).eps)
        wishart += (gap / 2 + jnp.log(-jnp.expm1(-gap) / gap)).sum() / 2
        of_diagonals = jnp.tensordot(_NODE_WEIGHTS / 2, powers[1:] * powers[:0:-1], 1)
        wishart -= lapack.log_determinant(of_diagonals)
        return cls(jnp.where(np.eye(size, dtype=bool), jnp.log(sd), log_R), wishart)


def _slopes_of_exp(logs: Float[Array, "*batch n"]) -> Float[Array, "*batch n n"]:
    """Return (exp a - exp b) / (a - b) for each two of these numbers."""
    a, b = logs[..., None], logs[..., None, :]
    gap = jnp.abs(a - b) + jnp.finfo(logs.dtype).eps
    return jnp.exp(jnp.maximum(a, b)) * -jnp.expm1(-gap) / gap


class _Functions(NamedTuple):
    logs: Array  # of the eigenvalues
    logarithm: Square
    powers: Float[Array, "exponents n n"]


def _diagonalised(factor: Square) -> tuple[Square, _Functions]:
    """Diagonalise F Fᵀ without forming it, so that small eigenvalues survive."""
    # LAPACK prints a complaint if it meets a value that is not finite.
    is_finite = jnp.isfinite(factor).all()
    U, roots, _ = lapack.svd(jnp.where(is_finite, factor, 0.0))
    logs = jnp.where(is_finite, 2 * jnp.log(roots + jnp.finfo(roots.dtype).eps), jnp.nan)
    powers = U * jnp.exp(_EXPONENTS[:, None, None] * logs) @ U.T
    return U, _Functions(logs, U * logs @ U.T, powers)


@jax.custom_jvp
def _functions_of_square(factor: Square) -> _Functions:
    """Return the functions of F Fᵀ."""
    return _diagonalised(factor)[1]


@_functions_of_square.defjvp
def _functions_of_square_jvp(
    primals: tuple[Square], tangents: tuple[Square]
) -> tuple[_Functions, _Functions]:
    U, functions = _diagonalised(*primals)
    half = U.T @ tangents[0] @ (primals[0].T @ U)
    change = (half + half.T) / _slopes_of_exp(functions.logs)
    slopes = _EXPONENTS[:, None, None] * _slopes_of_exp(_EXPONENTS[:, None] * functions.logs)
    return functions, _Functions(diagonal(change), U @ change @ U.T, U @ (change * slopes) @ U.T)


class _Guess(NamedTuple):
    """A guess at the diagonal of log R, and what follows from it."""

    diagonal: Array
    error: Array  # in the logarithm of R's diagonal
    vectors: Square  # the eigenvectors of log R
    logs: Array  # its eigenvalues, less the largest, so that exp cannot overflow
    sensitivity: Square  # of its diagonal to that of R, with the eigenvalues as in `logs`


class _Search(NamedTuple):
    steps: Array
    best: _Guess
    step: Array


def _solved(off_diagonal: Square) -> tuple[Square, _Guess]:
    """Find the diagonal of log R at which that of R is 1, by Newton's method with step halving."""

    def advance(search: _Search) -> _Search:
        tried = search.best.diagonal + search.step
        logs, U = lapack.eigh(off_diagonal + from_diagonal(tried))
        largest, logs = logs[-1], logs - logs[-1]
        variances = U**2 @ jnp.exp(logs)
        products = (U[:, :, None] * U[:, None, :]).reshape(len(U), -1)
        sensitivity = lapack.inverse(products * _slopes_of_exp(logs).ravel() @ products.T)
        errors = jnp.log(variances) + largest
        guess = _Guess(tried, jnp.linalg.norm(errors), U, logs, sensitivity)
        return jax.tree.map(
            partial(jnp.where, guess.error < search.best.error),
            _Search(search.steps + 1, guess, -sensitivity @ (variances * errors)),
            _Search(search.steps + 1, search.best, search.step / 2),
        )

    def is_unsolved(search: _Search) -> Array:
        tolerance = 100 * len(off_diagonal) * jnp.finfo(off_diagonal.dtype).eps
        return (search.steps < _MOST_NEWTON_STEPS) & (search.best.error > tolerance)

    zero = jnp.zeros_like(off_diagonal)
    nothing = _Guess(zero[0], zero[0, 0] + jnp.inf, zero, zero[0], zero)
    best = lax.while_loop(is_unsolved, advance, _Search(jnp.zeros((), int), nothing, zero[0])).best
    factor = triangulate(best.vectors * jnp.exp(best.logs / 2))
    return factor / jnp.sqrt((factor**2).sum(axis=1, keepdims=True)), best


@jax.custom_jvp
def correlation_factor(off_diagonal: Square) -> Square:
    """Return the Cholesky factor of R, given log R with zeros on its diagonal. This costs n⁴."""
    return _solved(off_diagonal)[0]


@correlation_factor.defjvp
def _correlation_factor_jvp(
    primals: tuple[Square], tangents: tuple[Square]
) -> tuple[Square, Square]:
    factor, solution = _solved(*primals)
    U, slopes, size = solution.vectors, _slopes_of_exp(solution.logs), len(factor)

    def change_of_exp(change: Square) -> Square:
        return U @ (U.T @ change @ U * slopes) @ U.T

    # The diagonal of log R moves so as to keep that of R at 1.
    along_diagonal = solution.sensitivity @ diagonal(change_of_exp(*tangents))
    change = change_of_exp(tangents[0] - from_diagonal(along_diagonal)) * size / slopes.trace()
    inverse = lapack.inverse_lower(factor)
    return factor, factor @ (inverse @ change @ inverse.T * (np.tri(size) - np.eye(size) / 2))
