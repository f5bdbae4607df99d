"""ProcessClusters, against dense Gaussian processes and on the curves of its study."""

import pickle
from functools import cache

import curves
import examples
import internals
import jax
import numpy as np
import pandas as pd
import pytest
import saved
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers
from scipy import sparse, special, stats
from sklearn.metrics import adjusted_rand_score

import mtl_ppl as mtl
from mtl_ppl.binding import with_features
from mtl_ppl.data.features import Nystrom, features_of
from mtl_ppl.data.tasks import data_of
from mtl_ppl.fit import state_of

pytestmark = pytest.mark.usefixtures("normal_bound")

RNG = np.random.default_rng(0)
TRUTH = curves.draw_tasks(40, RNG)
TRAIN, TEST = curves.draw_rows(TRUTH, 10, RNG), curves.draw_rows(TRUTH, 20, RNG)
TASKS = mtl.Tasks.from_formula(curves.FORMULA, TRAIN)
MODEL = mtl.Model(mtl.ProcessClusters(2), mtl.Gaussian())


@cache
def fitted():
    return MODEL.fit(TASKS, progress=False)


def refit(frame, **columns):
    return MODEL.fit(mtl.Tasks.from_formula(curves.FORMULA, frame, **columns), progress=False)


def error(predictions):
    return np.sqrt(np.mean((predictions - TEST["truth"]) ** 2))


def recovery(fit):
    return adjusted_rand_score(TRUTH["is_wave"], fit.local["membership"].argmax("cluster"))


def dense_kernel(x, lengthscale):
    return np.exp(-(((x[:, None] - x) / lengthscale) ** 2).sum(axis=2) / 2)


def smooth_kernel(tasks, likelihood=MODEL.likelihood):
    prepared = with_features(mtl.Model(mtl.ProcessClusters(1), likelihood), tasks)
    return features_of(data_of(prepared).reader).kernels[-1]


@pytest.mark.slow
def test_it_finds_the_families_and_beats_both_baselines():
    linear = mtl.Model(mtl.Clusters(2), mtl.Gaussian()).fit(TASKS, progress=False)
    separate = curves.process_per_task(TRAIN, TEST)["mean"]
    assert recovery(fitted()) > 0.8 > 0.3 > recovery(linear)
    assert error(fitted().predict(TEST)) < 0.75 * min(error(separate), error(linear.predict(TEST)))
    interval = fitted().predict_interval(TEST)
    assert 0.85 < TEST["y"].between(interval["lower"], interval["upper"]).mean() < 0.95


def test_it_is_the_mixture_of_dense_processes_that_it_reports():
    grid = np.linspace(-3, 3, 41)
    place = np.abs(TRAIN["x"].to_numpy()[:, None] - grid).argmin(axis=1)
    fit = refit(TRAIN.assign(x=grid[place]))
    shared, log_evidence = fit.shared, 0.0
    assert_allclose(shared["points"].sel(input="x"), grid)
    for task, rows in TRAIN.groupby("task"):
        own, y, log_odds, means = place[rows.index], rows["y"].to_numpy(), [], []
        for weight, m, K in zip(
            *(shared[n].values for n in ("weights", "mean", "covariance")), strict=True
        ):
            noisy = K[np.ix_(own, own)] + shared["noise_sd"].item() ** 2 * np.eye(len(own))
            log_odds.append(np.log(weight) + stats.multivariate_normal(m[own], noisy).logpdf(y))
            means.append(m + K[:, own] @ np.linalg.solve(noisy, y - m[own]))
        log_evidence += special.logsumexp(log_odds)
        membership = special.softmax(log_odds)
        assert_allclose(fit.local["membership"].sel(task=task), membership, atol=1e-4)
        ours = fit.predict(pd.DataFrame({"x": grid, "task": task}))
        assert_allclose(ours, membership @ means, atol=1e-4)
    assert_allclose(fit.log_evidence, log_evidence, atol=1e-4)


def test_the_features_give_the_kernel_and_its_variance_everywhere():
    rng, lengthscale = np.random.default_rng(0), np.array([1.0, 2.5])
    features = Nystrom.on(rng.uniform(-2, 2, (200, 2)), lengthscale, 3.0, 40)
    near, far = rng.uniform(-2, 2, (50, 2)), rng.normal(0, 10, (50, 2))
    assert_allclose(
        features(near) @ features(near).T, 9 * dense_kernel(near, lengthscale), atol=1e-3
    )
    assert_allclose((features(far) ** 2).sum(axis=1), 9)


@pytest.mark.parametrize("likelihood", [mtl.Gaussian(), mtl.Poisson()], ids=repr)
def test_lengthscales_and_amplitude_are_learned(likelihood):
    rng, lengthscale = np.random.default_rng(0), np.array([0.8, 20.0, np.inf])
    x = rng.uniform(-1, 1, (50, 40, 3)) * [2, 20, 1]
    roots = np.linalg.cholesky([dense_kernel(own, lengthscale) + 1e-9 * np.eye(40) for own in x])
    f = 0.5 * (roots @ rng.normal(size=(50, 40, 1))).ravel()
    y = rng.normal(f, 0.2) if likelihood.has_units else rng.poisson(np.exp(3 + f))
    kernel = smooth_kernel(mtl.Tasks(x.reshape(-1, 3), y, np.repeat(range(50), 40)), likelihood)
    assert_allclose(kernel.lengthscale[:2], lengthscale[:2], rtol=0.15)
    assert kernel.lengthscale[2] > 10
    assert_allclose(kernel.amplitude * (y.std() if likelihood.has_units else 1), 0.5, rtol=0.2)


def test_intervals_widen_away_from_the_data():
    rows = pd.DataFrame({"x": [*TRAIN["x"][:10], 4, -4, 100, -1e200], "task": 0})
    interval = fitted().predict_interval(rows, of="mean")
    width = (interval["upper"] - interval["lower"]).to_numpy()
    assert width[10:].min() > 3 * width[:10].max()


def test_units_order_and_labels_do_not_matter(compilations):
    def messy(frame):
        return frame.assign(
            x=frame["x"] * 1e7 + 2e9, y=frame["y"] * 1e6 + 1e9, task=frame["task"].map("t{}".format)
        )

    expected, before = fitted().predict(TEST), len(compilations)
    fit = refit(messy(TRAIN).sample(frac=1, random_state=0))
    assert_allclose((fit.predict(messy(TEST)) - 1e9) / 1e6, expected, atol=1e-4)
    assert_allclose(fit.shared["lengthscale"] / 1e7, fitted().shared["lengthscale"], rtol=1e-5)
    assert len(compilations) == before


def test_the_sample_of_a_large_table_ignores_order_and_labels():
    frame = curves.draw_rows(TRUTH, 120, np.random.default_rng(1))
    other = frame.assign(task=frame["task"].map("t{}".format)).sample(frac=1, random_state=0)
    a, b = (smooth_kernel(mtl.Tasks.from_formula(curves.FORMULA, own)) for own in (frame, other))
    assert_allclose(a(frame[["x"]].to_numpy()), b(frame[["x"]].to_numpy()), atol=1e-6)


def test_a_weight_repeats_a_row():
    times = np.random.default_rng(0).choice([0, 1, 1, 1, 1, 1, 2], len(TRAIN))
    weighted, repeated = refit(TRAIN, weights=times), refit(TRAIN.loc[TRAIN.index.repeat(times)])
    assert_allclose(weighted.predict(TEST), repeated.predict(TEST), atol=1e-5)


def test_every_form_of_data_gives_the_same_features():
    x = np.linspace(-3, 3, 12)[:, None]
    task, rows = np.repeat(TRUTH.index, len(x)), np.tile(x, (len(TRUTH), 1))
    y = np.random.default_rng(0).normal(curves.curve(TRUTH, task, rows[:, 0]), 0.2)
    expected = smooth_kernel(mtl.Tasks(rows, y, task))(x)
    for tasks in (
        mtl.Tasks(sparse.csr_array(rows), y, task),
        mtl.Tasks.from_multioutput(x, y.reshape(-1, len(x)).T),
    ):
        assert_allclose(smooth_kernel(tasks)(x), expected, atol=1e-6)


def test_a_new_task_joins_its_family():
    fit, x = pickle.loads(pickle.dumps(fitted())), np.linspace(-2.5, 2.5, 6)
    rows = pd.DataFrame({"x": x, "y": np.sin(2 * x), "task": 99})
    once, twice = fit.adapt(rows), fit.adapt(rows[:3]).adapt(rows[3:])
    membership = once.local["membership"]
    waves = membership[:-1][TRUTH["is_wave"].to_numpy()].mean("task").argmax("cluster")
    assert membership.sel(task=99)[waves] > 0.95
    grid = pd.DataFrame({"x": np.linspace(-2.5, 2.5, 30), "task": 99})
    assert_allclose(once.predict(grid), np.sin(2 * grid["x"]), atol=0.3)
    assert_allclose(twice.predict(grid), once.predict(grid), atol=1e-8)
    points = pd.DataFrame({"x": fit.shared["points"].sel(input="x"), "task": 99})
    average = fit.shared["weights"].values @ fit.shared["mean"].values
    assert_allclose(fit.predict(points, new_tasks="prior"), average, atol=1e-8)


@pytest.mark.slow
def test_folds_share_one_compilation(compilations):
    mtl.cross_validate(MODEL, TASKS, progress=False)
    before = len(compilations)
    scores = mtl.cross_validate(MODEL, TASKS, seed=1, progress=False)["score"]
    assert len(compilations) == before
    # Held-out tasks cost a little more than fitted ones.
    assert -2 < scores.mean() - fitted().log_evidence / len(TRUTH) < 0


def test_there_are_no_coefficients():
    fit = fitted()
    assert not hasattr(fit, "coef")
    for call in (
        lambda: fit.coef,
        lambda: fit.coef_sd,
        fit.top_features,
        lambda: mtl.compare_posteriors(fit, fit),
        lambda: MODEL.simulate(TASKS, values={"coef": 0.0}),
        lambda: mtl.Model(MODEL.prior, MODEL.likelihood, {"mean": 0.0}).fit(TASKS),
    ):
        with pytest.raises(ValueError, match="the tasks are functions"):
            call()
    assert fit.population.empty
    assert "lengthscale: x 0." in repr(fit)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n": 0}, "n must be"),
        ({"kernel": "matern"}, "kernel must be one of"),
        ({"kernel": None}, "kernel must be one of"),
        ({"kernel": ["rbf", 3]}, "kernel must be one of"),
        ({"kernel": ["rbf"]}, "lists 1 kernel, but n is 2"),
        ({"covariance": "tied"}, "covariance must be"),
        ({"rank": 201}, "at most 200"),
        ({"kernel": "linear", "rank": 5}, "'rbf' alone"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_settings(arguments, message):
    with pytest.raises(ValueError, match=message):
        mtl.ProcessClusters(**{"n": 2} | arguments)


@pytest.mark.parametrize(
    ("prior", "tasks", "message"),
    [
        (MODEL.prior, mtl.Tasks.from_formula("y ~ x + (1 | task)", TRAIN), "needs an input"),
        (MODEL.prior, mtl.Tasks(sparse.eye(2000), range(2000), [0, 1] * 1000), "at most 1,000"),
        (MODEL.prior, mtl.Tasks(TRAIN[["x"]], task=TRAIN["task"]), "no response"),
        (mtl.ProcessClusters(41), TASKS, "more than the 40 tasks"),
        (mtl.Mixture([MODEL.prior, mtl.Noisy()]), TASKS, "Use it alone"),
        (lambda space: MODEL.prior(space), TASKS, "Use it alone"),
    ],
)
def test_bad_tasks(prior, tasks, message):
    with pytest.raises(ValueError, match=message):
        mtl.Model(prior, mtl.Gaussian()).fit(tasks)


def test_too_low_a_rank_warns():
    with pytest.warns(UserWarning, match="hold only .* Raise rank="):
        with_features(mtl.Model(mtl.ProcessClusters(2, rank=2), mtl.Gaussian()), TASKS)


def test_random_subsets_are_halves_after_a_full_kernel():
    tasks = mtl.Tasks(np.random.default_rng(0).normal(size=(50, 200)), task=np.arange(50) % 5)

    def used(n, seed=0):
        model = mtl.Model(mtl.ProcessClusters(n, "random_subsets", seed=seed), mtl.Gaussian())
        return features_of(data_of(with_features(model, tasks)).reader).used

    assert used(4)[0].all()
    assert used(4)[:, 0].all()
    assert_allclose(used(4)[1:].mean(axis=1), 0.5, atol=0.1)
    assert_allclose((used(4)[1] == used(4)[2]).mean(), 0.5, atol=0.1)
    assert_array_equal(used(4)[:2], used(2))
    assert (used(2) != used(2, seed=1)).any()


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_the_m_step_of_unlike_kernels_climbs_to_a_zero_gradient():
    prior = mtl.ProcessClusters(3, ["linear", "random_subsets", "rbf"], rank=8, covariance="full")
    for history in internals.histories(prior, mtl.Gaussian(), True):
        assert np.diff(history).min() > -1e-8
    for name, (_, slope) in internals.gradient_at_mode(prior, mtl.Gaussian(), True).items():
        assert_allclose(slope, 0, atol=1e-3, err_msg=name)


@pytest.mark.slow
def test_each_cluster_has_its_own_kernel():
    rng, is_wave = np.random.default_rng(0), TRUTH["is_wave"].to_numpy()
    z, slope = rng.normal(size=len(TRAIN)), TRUTH["a"].to_numpy()[TRAIN["task"]] / 2
    y = np.where(is_wave[TRAIN["task"]], TRAIN["y"], rng.normal(slope * TRAIN["x"], 0.2)) + 2 * z
    tasks = mtl.Tasks(TRAIN[["x"]], y, TRAIN["task"], common=pd.DataFrame({"z": z}))
    prior = mtl.ProcessClusters(2, ["linear", "rbf"], covariance="isotropic", rank=14)
    fit = mtl.Model(prior, mtl.Gaussian()).fit(tasks, progress=False)
    assert_array_equal(fit.local["membership"].argmax("cluster"), is_wave)
    assert_allclose(fit.population.loc["z", "mean"], 2, atol=0.05)
    x = fit.shared["points"].values
    centred = x - TRAIN["x"].mean()
    kernels = centred @ centred.T, dense_kernel(x, fit.shared["lengthscale"].values)
    for kernel, covariance in zip(kernels, fit.shared["covariance"].values, strict=True):
        line = stats.linregress(kernel.ravel(), covariance.ravel())
        assert_allclose(covariance, line.intercept + line.slope * kernel, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine",
    [
        mtl.MAP(),
        pytest.param(mtl.SVI(), marks=pytest.mark.exhaustive),
        pytest.param(mtl.NUTS(2, 200, 400), marks=pytest.mark.exhaustive),
    ],
    ids=lambda e: e.name,
)
def test_every_engine_agrees_with_em(engine):
    # With ten rows a curve there is a second mode, in which some bumps join the waves.
    train = curves.draw_rows(TRUTH, 30, np.random.default_rng(1))
    fit = MODEL.fit(mtl.Tasks.from_formula(curves.FORMULA, train), engine, progress=False)
    assert recovery(fit) > 0.8
    assert np.sqrt(np.mean((fit.predict(TEST) - refit(train).predict(TEST)) ** 2)) < 0.05
    rows = train[:30].assign(task=99)
    assert_allclose(fit.adapt(rows).predict(rows), fit.predict(train[:30]), atol=0.1)
    saved.assert_survives(fit, rows)
    draws = fit.draws(500)
    assert set(draws) == {"mean", "weights", "noise_sd"}
    assert_allclose(draws["mean"].mean("draw"), fit.shared["mean"], atol=0.05)


@pytest.mark.slow
def test_a_binary_response():
    rng = np.random.default_rng(0)
    rows = curves.draw_rows(TRUTH, 40, rng)
    rows["y"] = rng.binomial(1, special.expit(3 * rows["truth"]))
    model = mtl.Model(mtl.ProcessClusters(2), mtl.Bernoulli())
    fit = model.fit(mtl.Tasks.from_formula(curves.FORMULA, rows), progress=False)
    assert recovery(fit) > 0.7
    assert np.abs(fit.predict(TEST) - special.expit(3 * TEST["truth"])).mean() < 0.1


@pytest.mark.slow
def test_simulated_tasks_have_the_scales_given():
    model = mtl.Model(mtl.ProcessClusters(1, covariance="isotropic"), mtl.Gaussian())
    x = np.linspace(-2, 2, 9)[:, None]
    tasks = mtl.Tasks(np.tile(x, (4000, 1)), task=np.repeat(range(4000), 9))
    values = {"slope_scale": 2.0, "intercept_scale": 1.0, "noise_sd": 0.5}
    draw = model.simulate(tasks, values=values).isel(draw=0)
    y = draw["y"].values.reshape(-1, 9)
    assert "coef" not in draw
    assert_allclose(y.mean(axis=0), draw["mean"][0], atol=0.15)
    assert_allclose(np.cov(y.T), 1 + 4 * dense_kernel(x, x.std()) + np.eye(9) / 4, atol=0.4)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_it_is_a_numpyro_model_of_the_same_features():
    values = examples.sites_of(fitted())

    @jax.jit
    def mean(key):
        with handlers.seed(rng_seed=key), handlers.substitute(data=values), handlers.trace() as t:
            MODEL(TASKS)
        return t["mean"]["value"]

    assert_allclose(
        mean(jax.random.key(0)), state_of(fitted()).posterior.reported["mean"], atol=1e-9
    )
    assert mtl.check_prior(MODEL.prior, TASKS)["densities agree"].startswith("to ")
