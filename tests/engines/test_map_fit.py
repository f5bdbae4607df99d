"""What a fit from MAP gives: a point for the tasks that it saw, and the prior for others."""

from functools import cache

import examples
import numpy as np
import pandas as pd
import pytest
import twins
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import mtl_ppl as mtl

pytestmark = pytest.mark.usefixtures("normal_bound")

FRAME = examples.simulate()


@cache
def fitted(engine=None):
    return examples.fit(FRAME, engine=engine or mtl.MAP())


def test_the_variances_are_those_of_em_and_the_mode_is_its_mean():
    fit, em = fitted(), fitted(mtl.EM())
    for name, value in em.shared.items():
        assert_allclose(fit.shared[name], value, rtol=1e-8)
    assert_allclose(fit.coef, em.coef, rtol=1e-8)
    assert_allclose(fit.population["mean"], em.population["mean"], rtol=1e-8)


def test_a_point_has_no_spread_and_no_evidence():
    fit, draws = fitted(), fitted().draws(3)
    assert not fit.coef_sd.values.any()
    assert not fit.population["sd"].any()
    assert_array_equal(draws["coef"], [fit.coef.values] * 3)
    assert_array_equal(draws["covariance"], [fit.shared["covariance"]] * 3)
    assert fit.log_evidence is None
    assert "Engine: MAP(); converged\n" in repr(fit)


def test_predictions_plug_the_point_in():
    fit = fitted()
    mean = (twins.design(FRAME) * fit.coef.values[FRAME["g"]]).sum(axis=1)
    distribution = stats.norm(
        mean + FRAME["z"] * fit.shared["common"].item(), fit.shared["noise_sd"].item()
    )
    assert_allclose(fit.predict(FRAME), distribution.mean())
    assert_allclose(
        fit.predict_interval(FRAME, 0.8).T, [distribution.ppf(p) for p in (0.1, 0.5, 0.9)]
    )
    assert_allclose(fit.predict_interval(FRAME, of="mean").T, [distribution.mean()] * 3)
    assert_allclose(fit.log_predictive(FRAME), distribution.logpdf(FRAME["y"]))


def test_an_unseen_task_has_the_spread_of_the_prior():
    fit, rows = fitted(), FRAME[-4:].assign(g=[11, 99, 99, 99])
    (mean, covariance, common), x = twins.shared_values(fit), twins.design(rows)
    distribution = stats.norm(
        x @ mean + rows["z"] * common[0], np.sqrt(np.diag(x @ covariance @ x.T))
    )
    with pytest.warns(UserWarning, match="has not seen 1 task"):
        interval = fit.predict_interval(rows, of="mean").values
    assert_allclose(interval[1:].T, [distribution.ppf(p)[1:] for p in (0.05, 0.5, 0.95)])
    assert_allclose(interval[0], fit.predict(rows[:1]).item())


def test_adapting_finds_the_mode_given_all_of_a_tasks_rows():
    fit, more = fitted(), examples.simulate(seed=1).query("g in (5, 6)").replace({"g": {6: 50}})
    adapted, shared = fit.adapt(more), (*twins.shared_values(fit), fit.shared["noise_sd"].item())
    seen = pd.concat([FRAME, more])
    for task in (4, 5, 50):
        mode = twins.task_posterior(seen[seen["g"] == task], *shared)[0]
        assert_allclose(adapted.coef.loc[task], mode)
    assert adapted.shared.identical(fit.shared)
    assert not adapted.coef_sd.values.any()


def test_arviz_gets_the_point_in_every_draw():
    data = fitted().to_arviz(prior=False, posterior_predictive=False)
    assert (data.posterior["coef"].values == fitted().coef.values).all()
    assert_allclose(data.log_likelihood["y"][0, 0], fitted().log_predictive(FRAME))


def test_a_comparison_says_that_a_point_has_no_intervals():
    fit, em = fitted(), fitted(mtl.EM())
    comparison = mtl.compare_posteriors(fit, em)
    assert_allclose(comparison.table, 0, atol=1e-6)
    assert not comparison.agrees
    assert "a is a point estimate" in comparison.verdict
    assert "b is a point estimate" in mtl.compare_posteriors(em, fit).verdict
    assert mtl.compare_posteriors(fit, fit).agrees


def test_stopping_short_warns():
    with pytest.warns(UserWarning, match=r"MAP did not converge \(step limit reached\)"):
        fit = examples.fit(FRAME, engine=mtl.MAP(max_steps=2))
    assert not fit.converged
    assert "NOT CONVERGED" in repr(fit)


def test_new_data_of_the_same_shape_compiles_nothing(compilations):
    examples.fit(FRAME, engine=mtl.MAP())
    before = len(compilations)
    assert examples.fit(examples.simulate(seed=5), engine=mtl.MAP()).converged
    assert len(compilations) == before


@pytest.mark.parametrize("settings", [{"max_steps": 0}, {"max_steps": 2.5}, {"tolerance": -1}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        mtl.MAP(**settings)


def test_huge_units_change_nothing():
    huge = FRAME.assign(y=FRAME["y"] + 1e9, x1=1e7 * FRAME["x1"], x2=FRAME["x2"] + 2000)
    fit = examples.fit(huge, engine=mtl.MAP())
    assert_allclose(fit.predict(huge) - 1e9, fitted().predict(FRAME), atol=1e-4)
