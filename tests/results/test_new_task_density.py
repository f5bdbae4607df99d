"""A new task's log density under a prior with heavy tails, against numerical integration."""

import examples
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import mtl_ppl as mtl
from mtl_ppl.kernels.drawn_density import density_of

BEYOND = np.array([0.5, 0.2, 0.05, 0.01, 1e-3, 1e-4])
# What docs/uncertainty.md states.
ERRORS = np.array([0.2, 0.2, 0.2, 0.2, 0.3, 1.0])


def with_noise(distribution, sd, y):
    z = np.linspace(-12, 12, 4001)
    return np.log(np.trapezoid(distribution.pdf(y[:, None] + sd * z) * stats.norm.pdf(z), z))


@pytest.mark.parametrize(
    "distribution", [stats.t(3), stats.cauchy(), stats.laplace(), stats.norm()]
)
@pytest.mark.parametrize("sd", [0.05, 1.0])
@pytest.mark.parametrize("side", [-1, 1])
def test_draws_give_the_density_and_its_tails(distribution, sd, side):
    eta, y = density_of(distribution.rvs((10_000, 100), random_state=0)), distribution.isf(BEYOND)
    assert_allclose(special.logsumexp(eta.log_weights, axis=0), 0, atol=1e-8)
    noisy = eta._replace(variance=eta.variance + sd**2)
    found = np.array([noisy.log_density(np.full(100, side * value)) for value in y])
    error = np.abs(found.T - with_noise(distribution, sd, y))
    assert (np.quantile(error, 0.8, axis=0) < ERRORS).all()


@pytest.mark.parametrize("count", [250, 10_000])
def test_draws_may_repeat(count):
    spike = stats.t(3).rvs(count, random_state=0) * (np.arange(count) % 100 == 0)
    eta = density_of(np.c_[np.full(count, 2.0), spike])
    found = eta._replace(variance=eta.variance + 1).log_density(np.array([2.0, 0.0]))
    assert_allclose(found, stats.norm.logpdf(0), atol=0.02)


def student_t(space):
    return dist.StudentT(3, jnp.zeros(space.num_features), 0.5).to_event(1)


def fitted(y, likelihood):
    frame = pd.DataFrame({"y": y, "g": np.arange(len(y)) % 12})
    return examples.fit(frame, student_t, likelihood, formula="y ~ 1 + (1 | g)")


@pytest.mark.slow
def test_a_normal_response():
    fit = fitted(np.random.default_rng(0).normal(0, 0.3, 120), mtl.Gaussian())
    prior, sd = stats.t(3, scale=0.5), fit.shared["noise_sd"].item()
    rows = pd.DataFrame({"y": [0.1, *prior.isf(BEYOND)], "g": [3, *[99] * 6]})
    found = fit.log_predictive(rows, new_tasks="prior")
    assert (np.abs(found[1:] - with_noise(prior, sd, prior.isf(BEYOND))) < ERRORS).all()
    assert found[0] == fit.log_predictive(rows[:1])[0]


@pytest.mark.slow
def test_counts():
    fit = fitted(np.random.default_rng(0).poisson(1.5, 600), mtl.Poisson())
    y, eta = np.array([0, 1, 3, 10, 150]), np.linspace(-60, 20, 40_001)
    joint = stats.poisson(np.exp(eta)).pmf(y[:, None]) * stats.t(3, scale=0.5).pdf(eta)
    found = fit.log_predictive(pd.DataFrame({"y": y, "g": 99}), new_tasks="prior")
    assert (np.abs(found - np.log(np.trapezoid(joint, eta))) < ERRORS[:5]).all()
