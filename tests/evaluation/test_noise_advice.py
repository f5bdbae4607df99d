"""`select` names the way in which the noise does not fit, and is silent when it does fit."""

import numpy as np
import pytest
from examples import FORMULA, simulate
from scipy import special

import mtl_ppl as mtl
from mtl_ppl.evaluation.select.noise import noise_advice

FRAME = simulate(sizes=[12] * 60)
TASK = FRAME["g"].to_numpy()


def advice(y, likelihood, rows=slice(None), **columns):
    tasks = mtl.Tasks.from_formula(FORMULA, FRAME.assign(y=y)[rows], **columns)
    fit = mtl.Model(mtl.Noisy(), likelihood).fit(tasks, progress=False)
    return noise_advice(fit, tasks, likelihood, is_wide=False)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_normal_noise_fits_however_odd_the_tasks_are(rng):
    assert advice(FRAME["y"], mtl.Gaussian()) is None
    assert advice(FRAME["y"] + 20 * rng.standard_t(2, 60)[TASK], mtl.Gaussian()) is None


def test_outlying_rows_are_found(rng):
    y = rng.normal(rng.normal(size=60)[TASK], 0.5)
    y[[20, 100, 250]] += [8, 7, 6]
    text = advice(y, mtl.Gaussian())
    assert "StudentT" in text
    assert "per_task" not in text
    named = text.split("in tasks ")[1].split(".")[0]
    assert set(map(int, named.split(","))) == set(TASK[[20, 100, 250]])


def test_noise_that_differs_by_task_is_found_unless_the_weights_explain_it(rng):
    sd = np.exp(0.6 * rng.normal(size=60))[TASK]
    y = rng.normal(rng.normal(size=60)[TASK], sd)
    assert advice(y, mtl.Gaussian()).startswith("The noise differs by task")
    assert "look alike" in advice(y, mtl.Gaussian(), rows=slice(None, None, 2))
    assert advice(y, mtl.Gaussian(), weights=sd**-2, weight_type="precision") is None


@pytest.mark.slow
def test_overdispersed_counts_are_found(rng):
    rate = np.exp(rng.normal(2, 0.5, 60))[TASK]
    assert advice(rng.poisson(rate), mtl.Poisson()) is None
    overdispersed = rng.poisson(rate * rng.gamma(3, 1 / 3, 720))
    assert "NegativeBinomial()" in advice(overdispersed, mtl.Poisson())


@pytest.mark.slow
def test_overdispersed_successes_are_found(rng):
    p, trials = special.expit(rng.normal(size=60))[TASK], np.full(720, 20)
    assert advice(rng.binomial(20, p), mtl.Binomial(), trials=trials) is None
    overdispersed = rng.binomial(20, rng.beta(6 * p, 6 * (1 - p)))
    assert "overdispersed" in advice(overdispersed, mtl.Binomial(), trials=trials)
