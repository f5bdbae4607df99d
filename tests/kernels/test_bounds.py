"""The logistic bounds against numerical integration."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import mtl_ppl as mtl
from mtl_ppl.kernels import logistic
from mtl_ppl.kernels.logistic import BOUNDS, jaakkola_jordan, quadrature
from mtl_ppl.posteriors.base import in_double

rows = given(st.sampled_from([0.0, 1.0]), st.floats(-12, 12), st.floats(0.01, 2.0))


def evaluate(bound, *arguments):
    return in_double(bound, *map(np.float64, arguments))


@rows
def test_row_bounds_are_ordered(y, mean, sd):
    def average(function):
        def integrand(z):
            return function((2 * y - 1) * (mean + sd * z)) * stats.norm.pdf(z)

        return integrate.quad(integrand, -12, 12, epsabs=1e-14)[0]

    loose, tight = (evaluate(b, y, mean, sd**2)[0] for b in (jaakkola_jordan, quadrature))
    assert tight == pytest.approx(average(special.log_expit), abs=2e-5)
    assert loose < tight <= np.log(average(special.expit)) + 1e-9


@pytest.mark.parametrize("bound", BOUNDS.values())
@rows
def test_sites_are_the_derivatives_of_the_bound(bound, y, mean, sd):
    def value(mean, variance):
        return evaluate(bound, y, mean, variance)[0]

    step = 1e-5
    _, sites = evaluate(bound, y, mean, sd**2)
    precision, shift = sites.precision, sites.shift
    by_variance = (value(mean, sd**2 + step) - value(mean, sd**2 - step)) / (2 * step)
    by_mean = (value(mean + step, sd**2) - value(mean - step, sd**2)) / (2 * step)
    assert_allclose([precision, shift - mean * precision], [-2 * by_variance, by_mean], atol=1e-7)


@pytest.mark.parametrize("bound", BOUNDS.values())
@pytest.mark.parametrize("mean", [-800.0, 0.0, 800.0])
def test_bounds_are_exact_for_a_known_predictor(bound, mean):
    value, sites = evaluate(bound, 1.0, mean, 0.0)
    assert value == pytest.approx(special.log_expit(mean), abs=1e-9)
    assert np.isfinite(sites).all()


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 2e-5)])
def test_quadrature_gives_the_plain_sum_and_its_gradient_far_into_the_tails(
    dtype, tolerance, x64, monkeypatch
):
    # EM casts a kernel's constants to its own precision.
    monkeypatch.setattr(logistic, "NODES", logistic.NODES.astype(dtype))
    monkeypatch.setattr(logistic, "WEIGHTS", logistic.WEIGHTS.astype(dtype))
    sizes = np.array([0, 1e-3, 0.7, 3, 15, 20, 50, 95, 200, 400, 800])
    grid = np.meshgrid([0, 0.3, 1], np.r_[sizes, -sizes], [0.1, 1, 4, 30, 300])
    y, mean, sd = (axis.ravel() for axis in grid)
    nodes, weights = special.roots_hermitenorm(20)
    eta, weights = mean[:, None] + sd[:, None] * nodes, weights / weights.sum()
    value = y * special.log_expit(eta).dot(weights) + (1 - y) * special.log_expit(-eta).dot(weights)
    slope = y - special.expit(eta) @ weights
    precision = special.expit(eta) @ (weights * nodes) / sd

    def with_gradient(y, mean, variance):
        total = jax.grad(lambda *moments: quadrature(y, *moments)[0].sum(), argnums=(0, 1))
        value, sites = quadrature(y, mean, variance)
        return value, sites.precision, sites.shift, *total(mean, variance)

    found = jax.jit(with_gradient)(*(x.astype(dtype) for x in (y, mean, sd**2)))
    assert all(x.dtype == dtype for x in found)
    expected = value, precision, slope + precision * mean, slope, -precision / 2
    assert_allclose(found[0], value, rtol=tolerance, atol=1e-9)
    assert_allclose(found, expected, rtol=tolerance, atol=max(tolerance, 1e-9))


def small_tasks(seed, num_tasks=40):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(num_tasks), 6)
    x = rng.normal(size=6 * num_tasks)
    coef = rng.normal([-0.5, 1.0], [1.8, 0.7], (num_tasks, 2))
    return pd.DataFrame(
        {"y": rng.binomial(1, special.expit(coef[g, 0] + coef[g, 1] * x)), "x": x, "g": g}
    )


def evidence_on_a_grid(frame, mean, covariance):
    z = np.linspace(-7, 7, 141)
    grid = np.stack(np.meshgrid(z, z), axis=-1).reshape(-1, 2)
    log_weights = special.log_softmax(-(grid**2).sum(axis=1) / 2)
    coef = mean + grid @ np.linalg.cholesky(covariance).T
    total = 0.0
    for _, task in frame.groupby("g"):
        signed = (2 * task["y"].to_numpy() - 1) * (coef[:, :1] + coef[:, 1:] * task["x"].to_numpy())
        total += special.logsumexp(special.log_expit(signed).sum(axis=1) + log_weights)
    return total


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fixed", [True, False])
@pytest.mark.slow
def test_fitted_bounds_lie_below_the_evidence(seed, fixed):
    frame = small_tasks(seed)
    tasks = mtl.Tasks.from_formula("y ~ x + (x | g)", frame)
    priors = {"mean": [-0.5, 1.0], "covariance": [[3.0, 0.4], [0.4, 0.5]]} if fixed else None
    model = mtl.Model(mtl.Noisy(), mtl.Bernoulli(), priors)
    loose, tight = (model.fit(tasks, mtl.EM(bound=b)) for b in ("jaakkola_jordan", "quadrature"))
    exact = evidence_on_a_grid(
        frame, tight.shared["mean"].values, tight.shared["covariance"].values
    )
    assert loose.log_evidence < tight.log_evidence < exact
    assert exact - tight.log_evidence < 0.02 * tasks.num_tasks
    if not fixed:
        assert loose.shared["covariance"][0, 0] < tight.shared["covariance"][0, 0]
