"""What a fit reports, against closed forms."""

import dataclasses
import pickle
import re

import arviz as az
import examples
import numpy as np
import pandas as pd
import pytest
import twins
from examples import ENGINES, LIKELIHOODS, MAIN_PRIORS, each
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import mtl_ppl as mtl

pytestmark = [pytest.mark.integrates, pytest.mark.usefixtures("normal_bound")]

FRAME = examples.simulate()
NEW = examples.simulate(seed=1, sizes=[2] * 13)  # task 12 is new


@pytest.fixture(scope="module")
def exact():
    """A fit with a flat prior on the linear terms, and the dense posterior of all of them."""
    covariance = np.array([[4.0, 1, 0], [1, 2, 0.2], [0, 0.2, 0.5]])
    fit = examples.fit(FRAME, engine=mtl.EM(False), priors={"covariance": covariance})
    return fit, *twins.joint_posterior(FRAME, covariance, fit.shared["noise_sd"].item(), 13)


def test_uncertainty_includes_the_population(exact):
    fit, mean, cov = exact
    assert_allclose(fit.population["mean"], mean[:4])
    assert_allclose(fit.population["sd"], np.sqrt(np.diag(cov))[:4])
    to_coef = np.c_[np.tile(np.eye(3, 4), (12, 1)), np.eye(36, 39)]
    assert_allclose(fit.coef.values.ravel(), to_coef @ mean)
    assert_allclose(fit.coef_sd.values.ravel(), np.sqrt(np.diag(to_coef @ cov @ to_coef.T)))

    draws = fit.draws(20_000)
    sample = np.c_[draws["mean"], draws["common"], draws["coef"].values.reshape(-1, 36)]
    to_all = np.r_[np.eye(4, 43), to_coef]
    expected = to_all @ cov @ to_all.T
    sd = np.sqrt(np.diag(expected))
    assert np.abs((sample.mean(axis=0) - to_all @ mean) / sd).max() < 0.03
    assert np.abs((np.cov(sample.T) - expected) / sd / sd[:, None]).max() < 0.04


def test_predictions_of_known_and_new_tasks(exact):
    fit, mean, cov = exact
    design, quiet = twins.joint_design(NEW, 13), {"new_tasks": "prior"}
    centre, variance = design @ mean, np.einsum("na,ab,nb->n", design, cov, design)
    distribution = stats.norm(centre, np.sqrt(variance + fit.shared["noise_sd"].item() ** 2))
    cuts = np.array([[0.1], [0.5], [0.9]])
    assert_allclose(fit.predict(NEW, **quiet), centre)
    assert_allclose(fit.log_predictive(NEW, **quiet), distribution.logpdf(NEW["y"]))
    assert_allclose(fit.predict_interval(NEW, 0.8, **quiet), distribution.ppf(cuts).T)
    of_mean = stats.norm(centre, np.sqrt(variance)).ppf(cuts).T
    assert_allclose(fit.predict_interval(NEW, 0.8, "mean", **quiet), of_mean)
    with pytest.raises(ValueError, match="not seen 1 task: 12"):
        fit.predict(NEW, new_tasks="error")


def test_pooled_is_least_squares():
    fit = examples.fit(FRAME, mtl.Pooled(), engine=mtl.EM(hyperprior=False))
    design = np.c_[twins.design(FRAME), FRAME["z"]]
    coef, (squares,), *_ = np.linalg.lstsq(design, FRAME["y"])
    se = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * squares / len(FRAME))
    assert_allclose(fit.population, np.c_[coef, se], rtol=1e-6)
    assert_allclose(fit.coef_sd, np.tile(se[:3], (12, 1)), rtol=1e-6)


@each("engine", ENGINES)
@each("prior", [mtl.Noisy(), mtl.Independent()])
def test_population_and_coefficients_summarise_the_draws(prior, engine):
    fit = examples.at_mode(examples.fit(FRAME, prior, engine=engine))
    draws = fit.draws(4000)
    average = draws["mean"] if "mean" in draws else draws["coef"].mean("task")
    sample = np.c_[average, draws["common"]]
    assert (np.abs(sample.mean(0) - fit.population["mean"]) < 0.06 * fit.population["sd"]).all()
    assert_allclose(sample.std(0), fit.population["sd"], rtol=0.05)
    assert_allclose(draws["coef"].std("draw"), fit.coef_sd, rtol=0.05)


def test_population_follows_the_formula_when_the_intercept_is_common():
    frame, engine = FRAME.assign(y=FRAME["y"] + 100), mtl.EM(hyperprior=False)
    fit = examples.fit(frame, engine=engine, formula="y ~ z + x1 + (0 + x1 | g)")
    assert list(fit.population.index) == ["Intercept", "z", "x1"]
    covariance = np.diag([0, fit.shared["covariance"].item(), 0])
    weights = np.linalg.inv(
        twins.response_covariance(frame, covariance, fit.shared["noise_sd"].item())
    )
    design = frame.assign(one=1)[["one", "z", "x1"]].to_numpy()
    cov = np.linalg.inv(design.T @ weights @ design)
    assert_allclose(
        fit.population, np.c_[cov @ design.T @ weights @ frame["y"], np.sqrt(np.diag(cov))]
    )


def drawn_predictors(fit, new):
    """Return draws of the fit, and of each row's predictor. The last task is a new one."""
    draws, noise = fit.draws(40_000), np.random.default_rng(0).normal(size=(40_000, 3, 1))
    fresh = draws["mean"].values + (np.linalg.cholesky(draws["covariance"].values) @ noise)[..., 0]
    coef = np.concatenate([draws["coef"], fresh[:, None]], axis=1)[:, new["g"]]
    eta = (coef * twins.design(new)).sum(axis=2) + draws["common"].values * new["z"].to_numpy()
    return draws, eta


@each("engine", ENGINES)
@each("likelihood", LIKELIHOODS)
def test_predictions_average_over_the_posterior(likelihood, engine):
    fit = examples.fit(examples.simulate(likelihood), None, likelihood, engine)
    new, quiet = examples.simulate(likelihood, 1, [2] * 13), {"new_tasks": "prior"}
    draws, eta = drawn_predictors(examples.at_mode(fit), new)
    if likelihood.exact:
        mean, density = eta, stats.norm(eta, draws["noise_sd"].values[:, None]).pdf(new["y"])
    else:
        mean = special.expit(eta)
        density, p = stats.bernoulli(mean).pmf(new["y"]), fit.predict(new, **quiet)
        assert_allclose(fit.predict_proba(new, **quiet), np.c_[1 - p, p])
        expected = stats.bernoulli(p).ppf([[0.2], [0.5], [0.8]]).T
        assert_array_equal(examples.at_mode(fit).predict_interval(new, 0.6, **quiet), expected)
    assert (np.abs(fit.predict(new, **quiet) - mean.mean(axis=0)) < 0.02 * mean.std(axis=0)).all()
    assert_allclose(fit.log_predictive(new, **quiet), np.log(density.mean(axis=0)), atol=0.04)


@each("engine", ENGINES)
@each("likelihood", LIKELIHOODS)
def test_intervals_hold_their_share_of_the_draws(likelihood, engine):
    fit = examples.fit(examples.simulate(likelihood), None, likelihood, engine)
    new, quiet = examples.simulate(likelihood, 1, [2] * 13), {"new_tasks": "prior"}
    draws, eta = drawn_predictors(fit, new)
    if likelihood.exact:
        upper = fit.predict_interval(new, **quiet)["upper"]
        below = stats.norm(eta, draws["noise_sd"].values[:, None]).cdf(upper)
        assert_allclose(below.mean(axis=0), 0.95, atol=0.005)
    mean = eta if likelihood.exact else special.expit(eta)
    lower = fit.predict_interval(new, of="mean", **quiet)["lower"].to_numpy()
    assert_allclose((mean < lower).mean(axis=0), 0.05, atol=0.006)


@each("engine", ENGINES)
@each("prior", MAIN_PRIORS)
def test_arviz_accepts_every_fit(prior, engine):
    fit = examples.fit(FRAME.assign(g=FRAME["g"].map("a/{}".format)), prior, engine=engine)
    data = fit.to_arviz(prior=False)
    assert data.posterior["coef"].dims == ("chain", "draw", "task", "feature")
    assert_array_equal(data.observed_data["y"], FRAME["y"])
    coef, common, sd = (data.posterior[name].values for name in ("coef", "common", "noise_sd"))
    position = fit.coef.index.get_indexer(FRAME["g"].map("a/{}".format))
    eta = (coef[:, :, position] * twins.design(FRAME)).sum(axis=-1) + common * FRAME["z"].values
    assert_allclose(data.log_likelihood["y"], stats.norm(eta, sd[..., None]).logpdf(FRAME["y"]))
    row = az.summary(data, var_names=["coef"], kind="stats", round_to=6).loc["coef[a/11, x1]"]
    assert row["mean"] == pytest.approx(fit.coef.loc["a/11", "x1"], abs=0.15 * row["sd"])
    if isinstance(engine, mtl.NUTS):
        assert data.sample_stats["diverging"].shape == (2, 400)
        assert az.rhat(data, var_names=["noise_sd"])["noise_sd"] < 1.05


def test_a_fit_cannot_be_changed():
    fit = examples.fit(FRAME)
    before = repr(fit), fit.predict(FRAME).tolist(), fit.coef.values.tolist(), fit.history.tolist()
    coef, population, shared, history = fit.coef, fit.population, fit.shared, fit.history
    coef.iloc[:], population.iloc[:], shared["mean"][:], history[:] = 0, 0, 0, 0
    fit.adapt(NEW)
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.coef = coef
    after = repr(fit), fit.predict(FRAME).tolist(), fit.coef.values.tolist(), fit.history.tolist()
    assert after == before


def test_a_fit_can_cross_to_another_process():
    fit = examples.fit(FRAME)
    assert_array_equal(pickle.loads(pickle.dumps(fit)).predict(FRAME), fit.predict(FRAME))


def test_summary():
    fit = examples.fit(FRAME)
    text, sd = repr(fit), np.sqrt(fit.shared["covariance"].values[1, 1])
    assert f"{examples.FORMULA}; 12 tasks, 140 rows" in text
    assert f"EM(); converged; log evidence = {fit.log_evidence:.2f}" in text
    printed = {label: rest for label, *rest in (re.split(" {2,}", x) for x in text.splitlines())}
    assert_allclose(np.array(printed["x1"][:2], float), fit.population.loc["x1"], 1e-3)
    assert_allclose(float(printed["sd(x1 | g)"][0]), sd, 1e-3)
    assert "13 tasks, 166 rows, 26 of them added" in repr(fit.adapt(NEW))


def test_intervals_keep_the_index_given():
    new = FRAME[:3].set_index(pd.Index(["c", "a", "c"]))
    assert list(examples.fit(FRAME).predict_interval(new).index) == ["c", "a", "c"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.predict_interval(FRAME, level=90), "between 0 and 1"),
        (lambda fit: fit.predict_interval(FRAME, of="median"), "'observation' or 'mean'"),
        (lambda fit: fit.predict(FRAME, new_tasks="skip"), "new_tasks must be one of"),
        (lambda fit: fit.predict(FRAME, task=FRAME["g"]), "task= has no meaning"),
        (lambda fit: fit.predict(FRAME.values), "must be a pandas or Polars frame"),
        (lambda fit: fit.predict_proba(FRAME), "no classes"),
        (lambda fit: fit.log_predictive(FRAME.drop(columns="y")), "no column 'y'"),
        (lambda fit: fit.draws(0), "n must be a whole number"),
    ],
)
def test_calls_that_are_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(examples.fit(FRAME))
