"""The factorisations against NumPy's, and the batches that they hand to jaxlib."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

from mtl_ppl.kernels import lapack, linalg

pytestmark = pytest.mark.usefixtures("x64")

TWINS = {
    "cholesky": (lapack.cholesky, np.linalg.cholesky),
    "eigh": (lambda a: lapack.eigh(a)[0], np.linalg.eigvalsh),
    "inverse": (lapack.inverse, np.linalg.inv),
    "inverse_cholesky": (lapack.inverse_cholesky, lambda a: np.linalg.inv(np.linalg.cholesky(a))),
    "log_determinant": (lapack.log_determinant, lambda a: np.linalg.slogdet(a)[1]),
    "solve_definite": (lambda a: lapack.solve_definite(a, a @ a[..., :2]), lambda a: a[..., :2]),
    "upper_triangle": (lapack.upper_triangle, lambda a: np.linalg.qr(a, mode="r")),
}


def definite(*batch, size=12):
    factors = np.random.default_rng(0).normal(size=(*batch, size, 2 * size))
    return factors @ factors.swapaxes(-1, -2)


def most_work(function, *arguments):
    """Return jaxlib's highest count of operations for any LAPACK call in a program."""
    program = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cpu",)).as_text()
    shapes = re.findall(r"custom_call @lapack_.* : \(tensor<([\dx]+)xf64>", program)
    sizes = [list(map(int, shape.split("x"))) for shape in shapes]
    return max(5 * math.prod(size) * size[-1] for size in sizes)


@pytest.mark.parametrize("name", TWINS)
def test_pieces_give_numpys_answer(name):
    function, twin = TWINS[name]
    matrices = definite(2, 31)
    assert_allclose(jax.jit(jax.vmap(function))(matrices), twin(matrices), atol=1e-9)


@pytest.mark.parametrize("batch", [(), (0,), (3,), (50,)])
def test_one_matrix_is_shared_by_mapped_columns(batch):
    matrices, columns = definite(*batch), definite(2, *batch)[..., :3]
    solved = jax.jit(jax.vmap(lapack.solve, in_axes=(None, 0)))(matrices, columns)
    assert_allclose(matrices @ solved, columns, atol=1e-9)


@pytest.mark.parametrize("name", ["cholesky", "inverse", "log_determinant"])
def test_derivatives_match_finite_differences(name):
    lopsided = definite(30) + np.triu(np.ones((12, 12)))
    check_grads(jax.jit(TWINS[name][0]), (lopsided,), order=2)


def test_no_batch_is_large_enough_for_jaxlib_to_split():
    def slope(matrices):
        return jax.grad(lambda a: linalg.invert(a)[1].sum())(matrices)

    def penalty(matrices):
        return lapack.log_determinant(matrices).sum() + (lapack.inverse(matrices) ** 2).sum()

    matrices = definite(20, 20)
    assert most_work(jax.vmap(jnp.linalg.cholesky), matrices) > 200_000
    for function in (
        slope,
        jax.grad(penalty),
        linalg.inverse_root,
        jax.vmap(linalg.covariance_root),
    ):
        assert most_work(jax.vmap(function), matrices) <= 200_000
