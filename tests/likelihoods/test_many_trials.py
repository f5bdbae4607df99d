"""Rows of very many trials, whose events may be very rare."""

import examples
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import mtl_ppl as mtl

ML = mtl.EM(hyperprior=False)


def simulate(trials, intercept):
    """Return 20 tasks of 12 rows, and each task's departure from the intercept."""
    rng = np.random.default_rng(0)
    g, own, x = np.repeat(np.arange(20), 12), rng.normal(size=20), rng.normal(size=240)
    rng.normal(size=240)
    s = rng.binomial(int(trials), special.expit(intercept + own[g] + 0.3 * x))
    return pd.DataFrame({"g": g, "x": x, "s": s, "n": trials}), own


def binomial(frame):
    return examples.fit(frame, None, mtl.Binomial(), ML, "cbind(s, n - s) ~ x + (1 | g)")


@pytest.mark.slow
def test_one_case_in_100_000_matches_glmer():
    fit = binomial(simulate(1e6, -11.5)[0])  # glmer(..., binomial, nAGQ = 25)
    assert fit.converged
    assert_allclose(fit.population["mean"], [-11.6832, 0.3], atol=0.002)
    assert_allclose(fit.population["sd"], [0.1924, 0.0189], rtol=0.01)


@pytest.mark.parametrize(("trials", "intercept"), [(2e7, 0), (2e11, 0), (2e11, 16), (1e12, -20)])
def test_many_events_recover_the_tasks_own_intercepts(trials, intercept):
    frame, own = simulate(trials, intercept)
    fit = binomial(frame)
    assert fit.converged
    assert_allclose(fit.population["mean"], [intercept + own.mean(), 0.3], atol=0.005)
    assert fit.shared["covariance"].item() == pytest.approx(own.var(), rel=0.02)


@pytest.mark.slow
def test_rare_events_as_weighted_rows_match_glmer():
    frame, _ = simulate(1e6, -11.5)
    rows = pd.concat([frame.assign(y=1, w=frame["s"]), frame.assign(y=0, w=1e6 - frame["s"])])
    fit = examples.fit(rows, None, mtl.Bernoulli(), ML, "y ~ x + (1 | g)", weights="w")
    assert_allclose(fit.population["mean"], [-11.6832, 0.3], atol=0.002)
