"""Adding rows to a fit."""

import examples
import numpy as np
import pandas as pd
import pytest
import twins
from examples import ENGINES, LIKELIHOODS, each
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import mtl_ppl as mtl

pytestmark = pytest.mark.integrates

FRAME = examples.simulate()


def more_rows(likelihood=None):
    """Eight rows each for a known task and for two new ones, which sort before and after it."""
    rows = examples.simulate(likelihood, 5, [8] * 3)
    return rows.assign(g=np.array([50, 3, -1])[rows["g"]])


@each("prior", [mtl.Noisy(), mtl.Pooled()])
def test_gaussian_posteriors_are_exact(prior):
    fit, new = examples.fit(FRAME, prior), more_rows()
    adapted = fit.adapt(new)
    shared = *twins.shared_values(fit), fit.shared["noise_sd"].item()
    for label, rows in pd.concat([FRAME, new]).groupby("g"):
        assert_allclose(adapted.coef.loc[label], twins.task_posterior(rows, *shared)[0])
    assert list(adapted.coef.index) == [*range(12), -1, 50]
    assert adapted.shared.identical(fit.shared)
    assert adapted.population.equals(fit.population)
    assert len(adapted.to_arviz(prior=False).observed_data["y"]) == 164


def test_the_uncertainty_of_a_new_task_is_exact_given_the_shared_values():
    shared = np.array([10, 2, 1.0]), np.diag([4, 2, 0.5]), np.array([-2.0]), 2.5
    priors = dict(zip(["mean", "covariance", "common", "noise_sd"], shared, strict=True))
    new = more_rows().query("g == 50")
    adapted = examples.fit(FRAME, priors=priors).adapt(new)
    mean, cov = twins.task_posterior(new, *shared)
    assert_allclose(adapted.coef.loc[50], mean)
    assert_allclose(adapted.coef_sd.loc[50], np.sqrt(np.diag(cov)))


@each("engine", ENGINES)
@each("likelihood", LIKELIHOODS, slow=[mtl.Bernoulli()])
def test_a_copy_of_a_task_gets_its_posterior(likelihood, engine):
    frame = examples.simulate(likelihood)
    fit = examples.fit(frame, None, likelihood, engine)
    adapted = fit.adapt(frame.query("g == 9").assign(g=99))
    share = 1e-4 if isinstance(engine, mtl.EM) else 0.2
    assert (np.abs(adapted.coef.loc[99] - fit.coef.loc[9]) < share * fit.coef_sd.loc[9]).all()
    sd_of_copy = examples.at_mode(adapted).coef_sd.loc[99]
    assert_allclose(sd_of_copy, examples.at_mode(fit).coef_sd.loc[9], rtol=share)
    # For a later task, EM has the linear block's covariance only as each stratum's average.
    assert_allclose(adapted.coef_sd.loc[99], fit.coef_sd.loc[9], rtol=max(share, 0.02))
    assert_array_equal(adapted.coef[:12], fit.coef)


@each("engine", ENGINES)
@each("likelihood", LIKELIHOODS, slow=[mtl.Bernoulli()])
def test_two_calls_equal_one(likelihood, engine):
    fit = examples.fit(examples.simulate(likelihood), None, likelihood, engine)
    new = more_rows(likelihood)
    once, twice = fit.adapt(new), fit.adapt(new[:4]).adapt(new[4:])
    assert twice.coef.index.equals(once.coef.index)
    share = 1e-9 if likelihood.exact else 0.15
    assert np.abs((twice.coef - once.coef) / once.coef_sd).max(axis=None) < share
    assert_allclose(twice.coef_sd, once.coef_sd, rtol=share)


@given(st.permutations(range(24)), st.integers(1, 23))
def test_any_split_of_the_rows_gives_the_same_fit(order, cut):
    fit, new = examples.fit(FRAME), more_rows().iloc[order]
    pd.testing.assert_frame_equal(fit.adapt(new[:cut]).adapt(new[cut:]).coef, fit.adapt(new).coef)


def test_weights_and_missing_values():
    fit, new = examples.fit(FRAME.assign(w=1.0), weights="w"), more_rows()
    twice = fit.adapt(pd.concat([new, new]))
    assert_allclose(fit.adapt(new.assign(w=2)).coef, twice.coef)
    with pytest.warns(UserWarning, match="Dropped 1 row"):
        holed = fit.adapt(pd.concat([new, new[:1].assign(g=np.nan)]), weights=2)
    pd.testing.assert_frame_equal(holed.coef, twice.coef)


@each("likelihood", LIKELIHOODS)
def test_a_stream_of_new_tasks_does_not_recompile(likelihood, compilations):
    fit = examples.fit(examples.simulate(likelihood), None, likelihood)
    rows = more_rows(likelihood)
    fit, before = fit.adapt(rows[:8].assign(g=100)), len(compilations)
    for size in (5, 6, 7):
        fit = fit.adapt(rows[:size].assign(g=100 + size))
    assert len(compilations) == before
    assert len(fit.coef) == 16
