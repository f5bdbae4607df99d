"""Fits to huge counts converge, and a fit that fails names only causes that its model has."""

import examples
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import wide_twins as twins
from numpy.testing import assert_allclose
from scipy import special

import mtl_ppl as mtl
from mtl_ppl.binding import bind
from mtl_ppl.engines.failures import causes_of_overflow, not_converged
from mtl_ppl.engines.gram_problem import gram_problem
from mtl_ppl.optimize.stopping import StopReason

ML = mtl.EM(hyperprior=False)


def trials(size):
    """Return successes that depart from a logistic model by about their sampling error."""
    g, x = np.repeat(np.arange(12), 6), np.sin(np.arange(72.0))
    p = special.expit(-1 + 0.7 * np.cos(3.0 * g) + 0.3 * x)
    s = np.round(size * p + np.sqrt(2 * size * p * (1 - p)) * np.cos(np.arange(72.0) ** 2))
    return pd.DataFrame({"g": g, "x": x, "s": s, "f": size - s})


# From lme4's glmer(cbind(s, f) ~ x + (1 | g), family = binomial): the log-likelihood, the fixed
# effects and the intercepts' standard deviation.
GLMER = {
    2e7: (-740.292622, -0.969019, 0.299972, 0.495908),
    2e9: (-933.709326, -0.969139, 0.299997, 0.495933),
}


@pytest.mark.parametrize("size", GLMER)
def test_millions_of_trials_give_glmers_answer(size):
    log_likelihood, *mean, sd = GLMER[size]
    fit = examples.fit(trials(size), None, mtl.Binomial(), ML, "cbind(s, f) ~ x + (1 | g)")
    assert fit.converged
    assert_allclose(fit.log_evidence, log_likelihood, atol=1e-3)
    assert_allclose(fit.population["mean"], mean, atol=1e-4)
    assert_allclose(np.sqrt(fit.shared["covariance"].item()), sd, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("engine", [mtl.EM(), mtl.MAP()], ids=repr)
@pytest.mark.parametrize("size", [2e7, 2e9])
def test_huge_counts_and_weights_converge(size, engine):
    frame = trials(size)
    binomial = examples.fit(frame, None, mtl.Binomial(), engine, "cbind(s, f) ~ x + (1 | g)")
    long = pd.concat([frame.assign(y=1, w=frame.s), frame.assign(y=0, w=frame.f)])
    weighted = examples.fit(long, None, mtl.Bernoulli(), engine, "y ~ x + (1 | g)", weights="w")
    poisson = examples.fit(frame, None, mtl.Poisson(), engine, "s ~ x + (1 | g)")
    assert binomial.converged
    assert weighted.converged
    assert poisson.converged
    assert_allclose(weighted.coef, binomial.coef, atol=1e-6)
    assert_allclose(weighted.shared["covariance"], binomial.shared["covariance"], rtol=1e-3)


def problem_of(likelihood=None, priors=None, standardize=True, **columns):
    frame = examples.simulate().assign(**columns)
    tasks = mtl.Tasks.from_formula(examples.FORMULA, frame)
    return bind(mtl.Model(mtl.Noisy(), likelihood or mtl.Gaussian(), priors, standardize), tasks)


@pytest.mark.usefixtures("x64")
def test_a_kink_is_blamed_only_if_the_model_has_one():
    def stalled(**arguments):
        problem = gram_problem(problem_of(**arguments), mtl.EM())
        return not_converged("EM", StopReason.STALLED, problem)

    assert "kink" not in stalled()
    assert "kink" not in stalled(priors={"mean": dist.Normal()})
    assert "kink in the prior of 'mean'" in stalled(priors={"mean": dist.AsymmetricLaplace()})
    counts = 1e12 + np.arange(sum(examples.SIZES)) * 1e10
    assert "rounding error" in stalled(likelihood=mtl.Poisson(), y=counts)


def test_an_overflow_is_blamed_only_on_what_the_user_set():
    assert "priors=" not in causes_of_overflow(problem_of(standardize=False))
    assert "standardize" not in causes_of_overflow(problem_of(priors={"noise_sd": 1.0}))
    model = mtl.Model(mtl.Pooled(), mtl.Gaussian(), {"noise_sd": 1e-200})
    with np.errstate(all="ignore"), pytest.raises(FloatingPointError, match=r"priors=.*'noise_sd'"):
        model.fit(twins.simulate().tasks())
