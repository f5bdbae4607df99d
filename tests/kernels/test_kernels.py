"""Each kernel against its obvious twin, on random sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from numpyro.distributions.transforms import biject_to
from scipy import optimize, stats

import mtl_ppl as mtl
from mtl_ppl.data.layout import lay_out
from mtl_ppl.data.tasks import data_of
from mtl_ppl.data.units import Units
from mtl_ppl.families.chain import Chain
from mtl_ppl.kernels import linalg
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.kernels.rows import RowSites, gram_of_sites, least_squares_gram
from mtl_ppl.kernels.scales import scale_mode
from mtl_ppl.kernels.unwhiten import unwhiten_gaussian
from mtl_ppl.posteriors.base import in_double
from mtl_ppl.unsupervised._topics.inverse_wishart import InverseWishartCholesky

rngs = st.integers(0, 10_000).map(np.random.default_rng)


def definite(rng, *shape):
    root = rng.normal(size=(*shape, shape[-1] + 2))
    return root @ root.mT


@pytest.mark.parametrize("size", [1, 2, 5, 8, 9, 28, 29])
def test_batched_algebra_on_both_sides_of_each_size_limit(size):
    rng = np.random.default_rng(size)
    a, b, x = definite(rng, 7, size), definite(rng, 7, size), rng.normal(size=(size, size))

    @jax.jit
    def kernels(a, b, x):
        return (
            jax.jvp(linalg.invert, (a,), (b,)),
            linalg.multiply(a, b),
            linalg.congruence(a, x),
            linalg.sum_of_sandwiches(a, b)(x),
            linalg.triangulate(x),
        )

    ((inverse, log_det), slopes), product, congruent, sandwich, lower = in_double(kernels, a, b, x)
    assert_allclose(inverse, np.linalg.inv(a), atol=1e-9)
    assert_allclose(log_det, np.linalg.slogdet(a)[1])
    assert_allclose(slopes[0], -inverse @ b @ inverse, atol=1e-8)
    assert_allclose(slopes[1], np.trace(inverse @ b, axis1=1, axis2=2))
    assert_allclose(product, a @ b)
    assert_allclose(congruent, x.T @ a @ x)
    assert_allclose(sandwich, (a @ x @ b).sum(axis=0))
    assert_allclose(lower, np.linalg.cholesky(x @ x.T), atol=1e-9)


@given(rngs, st.lists(st.integers(1, 60), min_size=1, max_size=8), st.booleans(), st.booleans())
def test_chunks_hold_every_row_once(rng, sizes, compiled, rounded):
    task = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x, (y, z) = rng.normal(size=(len(task), 2)), rng.normal(size=(2, len(task)))
    weights = rng.uniform(1, 3, len(task))
    table = data_of(mtl.Tasks(x, y, task, common=z, weights=weights, weight_type="frequency")).table
    rows = lay_out(table, y, Units.identity(4), compiled, rounded)
    assert rows.y.size <= (4 if rounded else 2) * len(task)
    gram = least_squares_gram(rows, rows.y, len(sizes), 3)
    columns = np.c_[np.ones(len(task)), x, z, y]
    for k in range(len(sizes)):
        expected = (columns.T * weights * (task == k)) @ columns
        assert_allclose(np.c_[gram.tasks.square[k], gram.tasks.cross[k]], expected[:3], atol=1e-10)
    assert_allclose(gram.total, (columns.T * weights) @ columns, atol=1e-10)


def test_gram_of_sites_is_weighted_least_squares():
    rng = np.random.default_rng(0)
    x, z, y, offset = rng.normal(size=(4, 50))
    table = data_of(mtl.Tasks(x, y, rng.integers(4, size=50), common=z, offset=offset)).table
    rows = lay_out(table, y, Units.identity(3), compiled=True)
    precision = rng.random(rows.y.shape)
    gram = in_double(gram_of_sites, rows, RowSites(precision, precision * rows.y), 4, 2)
    weighted = rows._replace(weights=rows.weights * precision)
    expected = least_squares_gram(weighted, rows.y - rows.offset, 4, 2)
    assert_allclose(gram.tasks.square, expected.tasks.square)
    assert_allclose(gram.tasks.cross, expected.tasks.cross)
    assert_allclose(gram.total[:-1], expected.total[:-1])


@given(st.floats(1e-6, 1e6), st.floats(0.2, 1e5))
def test_scale_mode(squares, count):
    def slope(log_s):
        return -count + squares * np.exp(-2 * log_s) - np.exp(2 * log_s) + 1

    found = in_double(scale_mode, np.float64(squares), np.float64(count), True)
    assert np.log(found) == pytest.approx(optimize.brentq(slope, -30, 30), abs=1e-8)


def test_shape_density_in_unconstrained_space(x64):
    distribution = InverseWishartCholesky(9.0, 9.0, 3)
    transform, point = biject_to(distribution.support), np.random.default_rng(0).normal(size=6)

    def lower_half(point):
        return (transform(point) @ transform(point).T)[np.tril_indices(3)]

    factor = transform(point)
    expected = stats.invwishart(9, 9 * np.eye(3)).logpdf(factor @ factor.T)
    expected += np.linalg.slogdet(jax.jacobian(lower_half)(point))[1]
    found = distribution.log_prob(factor) + transform.log_abs_det_jacobian(point, factor)
    assert found == pytest.approx(expected)
    assert_allclose(transform.inv(factor), point)


@given(rngs, st.integers(1, 30), st.floats(0.001, 0.999))
def test_mixture_quantile_inverts_the_distribution_function(rng, components, probability):
    mean, sd = rng.normal(0, 3, (components, 4)), rng.lognormal(size=(components, 4))
    weights = rng.dirichlet(np.ones(components), 4).T
    quantile = NormalMixture(mean, sd**2, np.log(weights)).quantile(probability)
    assert_allclose(
        (weights * stats.norm.cdf(quantile, mean, sd)).sum(axis=0), probability, atol=1e-8
    )


def _gradients_of(function, *point):
    def total(*point):
        results = jax.tree.leaves(function(*point))
        return sum((jnp.cos(np.arange(x.size)) * x.ravel()).sum() for x in results)

    return jax.tree.leaves(jax.jit(jax.value_and_grad(total, tuple(range(len(point)))))(*point))


def _assert_same_gradients(ours, plain, point):
    for got, expected in zip(
        _gradients_of(ours, *point), _gradients_of(plain, *point), strict=True
    ):
        assert_allclose(got, expected, atol=1e-10)


def _our_gaussians(root, shift, standard_normal):
    precision = np.eye(root.shape[-1]) + root @ root.mT
    return linalg.log_integral(precision, shift), unwhiten_gaussian(
        precision, shift, standard_normal
    )


def _plain_gaussians(root, shift, standard_normal):
    cov = jnp.linalg.inv(np.eye(root.shape[-1]) + root @ root.mT)
    mean, half_log_det = jnp.einsum("kij,kj->ki", cov, shift), jnp.linalg.slogdet(cov)[1] / 2
    upper = jnp.linalg.cholesky(cov[:, ::-1, ::-1])[:, ::-1, ::-1]
    draws = mean + jnp.einsum("kij,kj->ki", upper, standard_normal)
    return (shift * mean).sum(axis=1) / 2 + half_log_det, (draws, half_log_det)


@pytest.mark.parametrize("size", [1, 4, 9])
def test_hand_written_derivatives_of_gaussians_are_those_of_the_plain_formulas(size, x64):
    rng = np.random.default_rng(size)
    point = rng.normal(size=(3, size, size)), *rng.normal(size=(2, 3, size))
    _assert_same_gradients(_our_gaussians, _plain_gaussians, point)


@pytest.mark.parametrize("mapped", range(3), ids=["precision", "shift", "standard_normal"])
def test_the_derivatives_hold_when_components_differ_in_one_argument(mapped, x64):
    rng, axes = np.random.default_rng(0), tuple(0 if i == mapped else None for i in range(3))
    point = [rng.normal(size=(3, 2, 2)), *rng.normal(size=(2, 3, 2))]
    point[mapped] = rng.normal(size=(4, *point[mapped].shape))
    ours, plain = (jax.vmap(function, axes) for function in (_our_gaussians, _plain_gaussians))
    _assert_same_gradients(ours, plain, point)


def test_a_chains_log_z_and_its_derivatives_are_those_of_one_large_gaussian(x64):
    rng, time = np.random.default_rng(0), np.array([3.0, 0.0, 0.5, 7.0, 2.0])

    def ours(root, h, timescale):
        chain = Chain.reverting(time, timescale)
        return chain.log_normaliser(root @ root.mT, h, None, h[:, :0]).sum()

    def plain(root, h, timescale):
        prior = jnp.kron(jnp.exp(-np.abs(time[:, None] - time) / timescale), np.eye(2))
        precision = jnp.linalg.inv(prior) + jax.scipy.linalg.block_diag(*(root @ root.mT))
        fit = h.ravel() @ jnp.linalg.solve(precision, h.ravel())
        return (fit - jnp.linalg.slogdet(prior @ precision)[1]) / 2

    point = rng.normal(size=(5, 2, 2)), rng.normal(size=(5, 2)), 1.7
    for got, expected in zip(
        _gradients_of(ours, *point), _gradients_of(plain, *point), strict=True
    ):
        assert_allclose(got, expected, atol=1e-10)
