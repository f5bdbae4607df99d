"""The default priors of covariances and scales: their densities, and what they let data say."""

import examples
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions.transforms import biject_to
from scipy import linalg, special, stats

import mtl_ppl as mtl
from mtl_ppl.priors.parts.covariance_shape import ShapePrior
from mtl_ppl.priors.parts.ratio_prior import RatioLaw
from mtl_ppl.priors.parts.scale_prior import ScaleLaw, ScalePrior

TASKS, ROWS, TERMS = 80, 60, 12
SHAPES = ShapePrior(RatioLaw.learned(np.array([1.0, 0.0, 0.0])))


def test_a_squared_scale_has_an_f_distribution(x64):
    prior, scales = ScalePrior(ScaleLaw(0.5, 0.75, 3.0)), np.geomspace(1e-6, 1e4, 7)
    square = stats.f(0.75, 3.0, scale=0.25)
    assert_allclose(jax.jit(prior.log_prob)(scales), square.logpdf(scales**2) + np.log(2 * scales))
    draws = jax.jit(prior.sample, static_argnums=1)(jax.random.key(0), (20_000,))
    assert stats.kstest(np.asarray(draws) ** 2, square.cdf).pvalue > 0.01


def test_a_shapes_coordinates_are_the_logarithms_of_its_correlations_and_scales(x64):
    transform = biject_to(SHAPES.support)
    with_derivative = jax.jit(lambda x, along: jax.jvp(transform, (x,), (along,)))
    along = np.random.default_rng(0).normal(size=6)
    # At the identity the eigenvalues are equal, and the last matrix is all but singular.
    for entries in ([0.0, 0.0, 0.0], [0.3, -1.0, 0.5], [5.0, 0.1, -4.0]):
        x = np.r_[entries, 0.1, -3.0, 2.0]
        factor, derivative = map(np.asarray, with_derivative(x, along))
        sd = np.linalg.norm(factor, axis=1)
        log_R = linalg.logm(factor @ factor.T / np.outer(sd, sd))
        assert_allclose(np.r_[log_R[np.tril_indices(3, -1)], np.log(sd)], x, atol=1e-8)
        above, below = (with_derivative(x + step * along, along)[0] for step in (1e-5, -1e-5))
        assert_allclose(derivative, (np.array(above) - np.array(below)) / 2e-5, atol=1e-7)


@pytest.mark.slow
def test_shapes_are_drawn_from_their_density(x64):
    """Under p, the mean of q / p is 1 for any narrower density q."""

    @jax.jit
    def draw(key):
        factors = SHAPES.sample(key, (60_000,))
        return biject_to(SHAPES.support).inv(factors), SHAPES.log_prob(factors)

    x, log_p = map(np.asarray, draw(jax.random.key(0)))
    for centre, sd in [(0.0, 0.2), (0.0, 0.8), (1.0, 0.4)]:
        log_q = stats.norm.logpdf(x, [centre] * 3 + [0] * 3, [sd] * 3 + [0.2, 0.8, 0.8]).sum(axis=1)
        assert np.exp(log_q - log_p).mean() == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("num_tasks", [5, 8, 15])
@pytest.mark.parametrize("sd", [0.5, 1.0, 3.0])
def test_the_prior_of_a_scale_gives_intervals_that_cover(num_tasks, sd):
    """The exact posterior of a population's mean, from tasks of 10 rows with known noise."""
    means = np.random.default_rng(0).normal(0, np.sqrt(sd**2 + 0.1), (4000, num_tasks))
    logs = np.linspace(-12, 4, 161)
    log_prior = np.cumsum(ScaleLaw(np.hypot(sd, 1)).slope(np.exp(logs))) * 0.1
    variance = np.exp(2 * logs) + 0.1
    squares = num_tasks * means.var(axis=1, keepdims=True)
    log_posterior = log_prior - (num_tasks - 1) / 2 * np.log(variance) - squares / variance / 2
    below = special.ndtr(-means.mean(axis=1, keepdims=True) / np.sqrt(variance / num_tasks))
    quantile = (special.softmax(log_posterior, axis=1) * below).sum(axis=1)
    assert 0.87 < (np.abs(quantile - 0.5) < 0.45).mean() < 0.93


def fitted_and_true(covariance, prior, rows=ROWS):
    """Return the fitted covariance, and that of the coefficients that were drawn."""
    rng, task = np.random.default_rng(0), np.repeat(np.arange(TASKS), rows)
    coef = rng.multivariate_normal(np.zeros(TERMS), covariance, TASKS)
    X = rng.normal(size=(len(task), TERMS - 1))
    y = coef[task, 0] + (X * coef[task, 1:]).sum(axis=1) + rng.normal(0, 0.5, len(task))
    fit = mtl.Model(prior, mtl.Gaussian()).fit(mtl.Tasks(X, y, task=task), progress=False)
    assert fit.converged
    return fit.shared["covariance"].values, np.cov(coef.T)


def correlations(covariance):
    sd = np.sqrt(np.diagonal(covariance))
    return (covariance / np.outer(sd, sd))[np.tril_indices(len(sd), -1)]


@pytest.mark.slow
@examples.each("prior", [mtl.Noisy(), mtl.Noisy("diagonal")])
def test_clear_data_put_a_variance_near_zero_and_leave_the_others(prior):
    fitted, true = fitted_and_true(np.diag([1.0] * (TERMS - 2) + [9.0, 0.0]), prior)
    assert_allclose(np.diagonal(fitted)[:-1] ** 0.5, np.diagonal(true)[:-1] ** 0.5, rtol=0.04)
    assert fitted[-1, -1] ** 0.5 < 0.05


@pytest.mark.slow
def test_one_clear_correlation_is_kept_and_those_of_chance_are_shrunk():
    covariance = np.eye(TERMS)
    covariance[-1, -2] = covariance[-2, -1] = 0.95
    fitted, true = map(correlations, fitted_and_true(covariance, mtl.Noisy()))
    assert fitted[-1] == pytest.approx(true[-1], abs=0.015)
    assert fitted[:-1].std() < 0.8 * true[:-1].std()


@pytest.mark.slow
def test_terms_that_all_move_together_keep_their_correlations_and_variances():
    loadings = np.resize([1.0, -0.6, 1.5], TERMS)
    covariance = np.outer(loadings, loadings) + 0.05 * np.eye(TERMS)
    fitted, true = fitted_and_true(covariance, mtl.Noisy())
    assert_allclose(correlations(fitted), correlations(true), atol=0.03)
    assert_allclose(np.diagonal(fitted) ** 0.5, np.diagonal(true) ** 0.5, rtol=0.08)


@pytest.mark.slow
def test_a_full_covariance_of_many_dense_terms_does_not_overfit():
    rng = np.random.default_rng(0)
    mixing, task = rng.normal(size=(20, 120)), np.arange(2100) % 30
    inputs = rng.normal(size=(len(task), 20))
    X, taste = np.maximum(inputs @ mixing, 0), rng.normal(size=(30, 20))
    y = rng.normal((inputs * taste[task]).sum(axis=1), 0.5)
    tasks = mtl.Tasks(X[:600], y[:600], task[:600])
    errors = {}
    for form in ("full", "isotropic"):
        fit = mtl.Model(mtl.Noisy(form), mtl.Gaussian()).fit(tasks, mtl.EM(max_steps=200))
        errors[form] = np.mean((fit.predict(X[600:], task=task[600:]) - y[600:]) ** 2)
    assert errors["full"] < 1.02 * errors["isotropic"]
