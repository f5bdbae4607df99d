"""The likelihoods as a user meets them, on data simulated here in NumPy."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import saved
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from scipy import special, stats

import mtl_ppl as mtl

pytestmark = pytest.mark.usefixtures("normal_bound")

FORMULA = "y ~ x + z + (x | g)"
NUM_TASKS, NUM_ROWS = 60, 20
CUTPOINTS = np.array([-2.0, -0.5, 0.7, 1.8])
NOISE = np.sqrt(0.25 * 6 / np.random.default_rng(1).chisquare(6, NUM_TASKS))


def robust(eta):
    return dist.StudentT(3, eta, numpyro.sample("noise", dist.HalfNormal(5)))


class Case(NamedTuple):
    likelihood: Any
    draw: Callable[..., Any]
    shared: dict[str, Any]


CASES = {
    "binomial": Case(mtl.Binomial(), lambda rng, eta, f: rng.binomial(f.n, special.expit(eta)), {}),
    "poisson": Case(mtl.Poisson(), lambda rng, eta, f: rng.poisson(np.exp(eta)), {}),
    "negative binomial": Case(
        mtl.NegativeBinomial(),
        lambda rng, eta, f: rng.poisson(rng.gamma(3, np.exp(eta) / 3)),
        {"count_concentration": 3},
    ),
    "ordinal": Case(
        mtl.Ordinal(),
        lambda rng, eta, f: 1 + np.searchsorted(CUTPOINTS, rng.logistic(eta)),
        {"cutpoints": CUTPOINTS},
    ),
    "task noise": Case(
        mtl.Gaussian(per_task=True),
        lambda rng, eta, f: rng.normal(eta, NOISE[f.g]),
        {"noise_sd": 0.5},
    ),
    "student": Case(
        mtl.Likelihood(robust),
        lambda rng, eta, f: eta + 0.5 * rng.standard_t(3, len(eta)),
        {"noise": 0.5},
    ),
}
QUICK = ("poisson", "ordinal", "task noise")
IN_CI = ("binomial", "ordinal", "task noise")  # of the cases whose responses are simulated
every_case = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
)


def true_coef():
    """Return two groups of tasks, whose slopes have opposite signs."""
    centres = np.array([[1.0, 0.9], [0.4, -0.9]])[np.arange(NUM_TASKS) % 2]
    return np.random.default_rng(0).normal(centres, 0.2)


def simulate(name, seed=2):
    rng, size = np.random.default_rng(seed), NUM_TASKS * NUM_ROWS
    x, z = rng.normal(size=(2, size))
    g = np.arange(size) % NUM_TASKS
    frame = pd.DataFrame({"x": x, "z": z, "g": g, "n": rng.integers(0, 12, size)})
    eta = true_coef()[g, 0] + true_coef()[g, 1] * x - 0.4 * z
    return frame.assign(y=CASES[name].draw(rng, eta, frame))


def tasks_of(name, frame, formula=FORMULA):
    return mtl.Tasks.from_formula(formula, frame, trials="n" if name == "binomial" else None)


@cache
def fitted(name):
    return mtl.Model(mtl.Noisy(), CASES[name].likelihood).fit(tasks_of(name, simulate(name)))


@every_case
def test_em_recovers_the_truth(name):
    fit = fitted(name)
    assert fit.converged
    assert np.diff(fit.history).min() > -1e-8
    assert abs(fit.population["mean"]["z"] + 0.4) < 3 * fit.population["sd"]["z"]
    assert 0.7 < ((fit.coef - true_coef()) / fit.coef_sd).to_numpy().std() < 1.3
    for site, value in CASES[name].shared.items():
        assert_allclose(fit.shared[site], value, rtol=0.2, atol=0.05)
        assert site in repr(fit)


@every_case
def test_predictions_of_new_rows_are_calibrated(name):
    fit, new = fitted(name), simulate(name, seed=3)
    size = new.n if name == "binomial" else 1
    residual = new.y - size * fit.predict(new[["x", "z", "g"]])
    assert abs(residual.mean()) < 5 * stats.sem(residual)
    interval = fit.predict_interval(new, 0.8)
    assert new.y.between(interval.lower, interval.upper).mean() > 0.77
    assert new.y.between(interval.lower, interval.upper, inclusive="neither").mean() < 0.83
    of_mean = fit.predict_interval(new[["x", "z", "g"]], of="mean")
    assert ((of_mean.lower < fit.predict(new)) & (fit.predict(new) < of_mean.upper)).all()


@every_case
def test_residuals_are_standard_normal_and_independent_of_the_terms(name):
    residuals, frame = fitted(name).residuals(), simulate(name)
    assert stats.kstest(residuals, "norm").pvalue > 0.01
    assert stats.pearsonr(residuals, frame.x).pvalue > 0.001
    assert stats.pearsonr(residuals**2, fitted(name).predict()).pvalue > 0.001


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in IN_CI)) for name in CASES],
)
def test_draws_have_the_predicted_means_and_intervals(name):
    fit, new = fitted(name), simulate(name, seed=3).query("n > 0")[:12]
    means, of_mean = fit.predict_draws(new, 4000), fit.predict_interval(new, 0.5, "mean")
    assert (np.abs(means.mean(axis=0) - fit.predict(new)) < 0.1 * means.std(axis=0)).all()
    assert_allclose((means < of_mean.lower.values).mean(axis=0), 0.25, atol=0.03)

    drawn, interval = fit.predict_draws(new, 4000, "observation"), fit.predict_interval(new, 0.8)
    size = new.n.values if name == "binomial" else 1
    assert (np.abs(drawn.mean(axis=0) - size * fit.predict(new)) < 0.1 * drawn.std(axis=0)).all()
    assert ((drawn <= interval.upper.values).mean(axis=0) > 0.88).all()
    assert ((drawn < interval.upper.values).mean(axis=0) < 0.92).all()


@pytest.mark.slow
def test_residuals_show_overdispersion():
    frame = simulate("negative binomial")
    residuals = mtl.Model(mtl.Noisy(), mtl.Poisson()).fit(tasks_of("poisson", frame)).residuals()
    assert residuals.var() > 1.4


@every_case
def test_adapting_to_a_tasks_rows_gives_its_fitted_posterior(name):
    fit, frame = fitted(name), simulate(name)
    twin = frame[frame.g == 0].assign(g=1000)
    adapted = fit.adapt(twin)
    assert_allclose(adapted.coef.loc[1000], fit.coef.loc[0], atol=2e-3)
    assert_allclose(adapted.log_predictive(twin), fit.log_predictive(twin.assign(g=0)), atol=0.02)
    before = fit.log_predictive(twin, new_tasks="prior")
    assert adapted.log_predictive(twin).sum() > before.sum()
    saved.assert_survives(fit, twin, passed={"likelihood": CASES[name].likelihood})


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_clusters_find_the_two_groups(name):
    model = mtl.Model(mtl.Clusters(2), CASES[name].likelihood)
    fit, new = model.fit(tasks_of(name, simulate(name))), simulate(name, seed=3)
    assert fit.converged
    agreement = (fit.local["membership"].values.argmax(axis=1) == np.arange(NUM_TASKS) % 2).mean()
    assert max(agreement, 1 - agreement) > 0.9
    assert fit.log_predictive(new).sum() > fitted(name).log_predictive(new).sum()


@pytest.mark.slow
@every_case
def test_full_bayes_agrees_with_em(name):
    # The two engines see a likelihood through the same density, so each takes half.
    engine = mtl.NUTS(2, 300, 400) if name in QUICK else mtl.SVI()
    model, quick = mtl.Model(mtl.Noisy(), CASES[name].likelihood), fitted(name)
    full = model.fit(tasks_of(name, simulate(name)), engine, progress=False)
    assert ((full.coef - quick.coef) / quick.coef_sd).abs().to_numpy().max() < 0.6
    for site in CASES[name].shared:
        assert_allclose(full.shared[site], quick.shared[site], rtol=0.06, atol=0.02)
    new = simulate(name, seed=3)[:40]
    assert_allclose(full.log_predictive(new), quick.log_predictive(new), atol=0.25)
    assert_allclose(full.predict_interval(new), quick.predict_interval(new), rtol=0.15, atol=1)
    assert_allclose(full.adapt(new).coef, quick.adapt(new).coef, atol=0.2)


@pytest.mark.slow
@every_case
def test_simulations_resemble_the_data_and_the_model_scores_it(name):
    frame = simulate(name)
    model, tasks = mtl.Model(mtl.Noisy(), CASES[name].likelihood), tasks_of(name, frame)
    values = {"coef": true_coef(), "common": [-0.4], **CASES[name].shared}
    values |= {"noise_df": 6.0} if name == "task noise" else {}
    y = model.simulate(tasks, draws=200, values=values)["y"].values
    low, high = np.quantile(y.mean(axis=1), [0, 1])
    assert low < frame.y.mean() < high
    seeded = numpyro.handlers.seed(model, 0)
    assert np.isfinite(jax.jit(lambda: log_density(seeded, (tasks,), {}, {})[0])())


def test_each_tasks_noise_level_is_learned_and_used():
    fit, new = fitted("task noise"), simulate("task noise", seed=3)[:NUM_TASKS]
    found = fit.local["task_noise_sd"].values
    assert np.abs(np.log(found / NOISE)).mean() < 0.15
    interval = fit.predict_interval(new)
    assert np.corrcoef(interval.upper - interval.lower, found)[0, 1] > 0.95
    assert repr(mtl.Gaussian()) == "Gaussian()"
    assert "Gaussian(per_task=True)" in repr(fit)


@pytest.mark.slow
def test_ordered_text_is_fitted_as_its_positions():
    frame, grades = simulate("ordinal"), ["poor", "fair", "good", "fine", "best"]
    frame["y"] = pd.Categorical.from_codes(frame.y - 1, grades, ordered=True)
    fit = mtl.Model(mtl.Noisy(), mtl.Ordinal()).fit(tasks_of("ordinal", frame))
    shares = fit.predict_proba(frame)
    assert_allclose(shares.sum(axis=1), 1)
    assert_allclose(shares @ np.arange(1, 6), fitted("ordinal").predict(frame))
    assert_allclose(fit.predict(frame), shares @ np.arange(5))
    assert "'poor', 'fair', 'good'" in repr(fit)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "likelihood", "twin"),
    [
        ("poisson", mtl.Poisson(), lambda eta: dist.Poisson(jnp.exp(eta))),
        ("student", mtl.Gaussian(), lambda e: dist.Normal(e, numpyro.sample("s", dist.Gamma(2)))),
        ("two classes", mtl.Ordinal(), lambda eta: dist.Bernoulli(logits=eta)),
    ],
)
def test_a_function_reaches_the_built_in_optimum(name, likelihood, twin):
    frame = simulate(name if name in CASES else "ordinal")
    frame = frame if name in CASES else frame.assign(y=frame.y > 3)
    tasks, engine = tasks_of(name, frame), mtl.EM(hyperprior=False)
    a, b = (
        mtl.Model(mtl.Noisy(), x).fit(tasks, engine) for x in (likelihood, mtl.Likelihood(twin))
    )
    assert a.log_evidence == pytest.approx(b.log_evidence, abs=1e-4)
    assert_allclose(a.coef, b.coef, atol=2e-3)
    assert_allclose(a.log_predictive(frame), b.log_predictive(frame), atol=5e-3)


@pytest.mark.slow
def test_zero_inflation_converges_and_is_recovered():
    def inflated(eta):
        return dist.ZeroInflatedPoisson(numpyro.sample("gate", dist.Beta(1, 1)), jnp.exp(eta))

    frame = simulate("poisson")
    frame["y"] *= np.random.default_rng(5).random(len(frame)) > 0.3
    fit = mtl.Model(mtl.Noisy(), mtl.Likelihood(inflated)).fit(tasks_of("poisson", frame))
    assert fit.converged
    rate = np.exp(true_coef()[frame.g, 0] + true_coef()[frame.g, 1] * frame.x - 0.4 * frame.z)
    gates, y = np.linspace(0.01, 0.99, 981)[:, None], frame.y.to_numpy()
    fits = np.log(gates * (y == 0) + (1 - gates) * stats.poisson.pmf(y, rate)).sum(axis=1)
    assert fit.shared["gate"].item() == pytest.approx(gates[fits.argmax(), 0], abs=0.01)


@pytest.mark.slow
def test_fixed_cutpoints_match_numpyros_ordered_logistic():
    frame, fixed = simulate("ordinal"), CUTPOINTS + 1
    frame["y"] -= 1
    tasks = tasks_of("ordinal", frame)
    twin = mtl.Model(mtl.Noisy(), mtl.Likelihood(lambda eta: dist.OrderedLogistic(eta, fixed)))
    a, b = mtl.Model(mtl.Noisy(), mtl.Ordinal(), {"cutpoints": fixed}).fit(tasks), twin.fit(tasks)
    assert_allclose(a.predict(frame), b.predict(frame), atol=1e-3)
    trace = numpyro.handlers.trace(numpyro.handlers.seed(twin, 0)).get_trace(tasks)
    distribution = trace["y"]["fn"]
    chosen = np.asarray(distribution.probs)[np.arange(len(frame)), frame.y]
    assert_allclose(np.exp(distribution.log_prob(trace["y"]["value"])), chosen, atol=1e-5)


@pytest.mark.parametrize("level", [-12.0, 14.0])
def test_poisson_fits_tiny_rates_and_huge_counts(level):
    frame, rng = simulate("poisson"), np.random.default_rng(4)
    frame["exposure"] = rng.uniform(-6, 2, len(frame)) - min(level, 0)
    eta = level + true_coef()[frame.g, 0] + true_coef()[frame.g, 1] * frame.x - 0.4 * frame.z
    frame["y"] = rng.poisson(np.exp(eta + frame.exposure))
    tasks = mtl.Tasks.from_formula(FORMULA, frame, offset="exposure")
    fit = mtl.Model(mtl.Noisy(), mtl.Poisson()).fit(tasks)
    assert fit.converged
    assert 0.7 < ((fit.coef - true_coef() - [level, 0]) / fit.coef_sd).to_numpy().std() < 1.3


@pytest.mark.slow
def test_an_equal_function_shares_compiled_code(compilations):
    def fit():
        likelihood = mtl.Likelihood(lambda eta: robust(eta))
        return mtl.Model(mtl.Noisy(), likelihood).fit(tasks_of("student", simulate("student")))

    assert mtl.Likelihood(robust) == CASES["student"].likelihood
    first, before = fit(), len(compilations)
    assert_allclose(fit().coef, first.coef)
    assert len(compilations) == before


@every_case
def test_new_shapes_are_predicted_without_compiling(name, compilations):
    def predictions(new):
        return np.c_[fit.predict(new), fit.log_predictive(new), fit.predict_interval(new)]

    fit, new = fitted(name), simulate(name, seed=3)
    if name == "student":
        predictions(new[:1])  # a user's function is JAX code, so it compiles once
    before = len(compilations)
    assert_allclose(predictions(new[4:7]), predictions(new[:7])[4:])
    assert len(compilations) == before
