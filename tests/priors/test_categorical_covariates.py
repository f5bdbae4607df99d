"""Categorical covariates, against the dense normal model of tasks in batches."""

import subprocess
import sys

import custom_priors as own
import examples
import numpy as np
import pandas as pd
import polars as pl
import pytest
import twins
from grouped_priors import BATCHES, EFFECT_SD, FIXED, FRAME, LEVELS, TASK_SD, by_batch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import mtl_ppl as mtl
from mtl_ppl.binding import joint_of
from mtl_ppl.storage import files

MODEL = mtl.Model(by_batch, mtl.Gaussian(), FIXED)
NEW = FRAME[-4:].assign(g=[12, 13, 13, 5])


def tasks_with(covariates):
    return mtl.Tasks.from_formula(examples.FORMULA, FRAME, covariates=covariates)


def space_of(covariates):
    return joint_of(MODEL, tasks_with(covariates), None).space(np.zeros(1))


@pytest.fixture(scope="module")
def fit():
    return MODEL.fit(tasks_with(BATCHES), progress=False)


def prior_mean(rows):
    return twins.design(rows) @ FIXED["mean"] + FIXED["common"] * rows["z"].to_numpy()


def kernel(a, b):
    """Return the prior covariance of two sets of rows' predictors."""
    same_task, same_batch = (
        np.equal.outer(*(np.asarray(of(rows["g"])) for rows in (a, b)))
        for of in (np.asarray, BATCHES["batch"].reindex)
    )
    return (
        twins.design(a) @ twins.design(b).T * (EFFECT_SD**2 * same_batch + TASK_SD**2 * same_task)
    )


def dense(new):
    """Return the exact posterior mean and sd of the rows' predictors."""
    total = kernel(FRAME, FRAME) + FIXED["noise_sd"] ** 2 * np.eye(len(FRAME))
    gain = np.linalg.solve(total, kernel(FRAME, new)).T
    variance = np.diag(kernel(new, new) - gain @ kernel(FRAME, new))
    return prior_mean(new) + gain @ (FRAME["y"].to_numpy() - prior_mean(FRAME)), np.sqrt(variance)


def test_known_and_new_tasks_are_predicted_as_by_the_dense_model(fit):
    mean, sd = dense(NEW)
    assert_allclose(fit.predict(NEW, new_tasks="prior"), mean, rtol=1e-6)
    interval = fit.predict_interval(NEW, of="mean", new_tasks="prior")
    assert_allclose(interval[["lower", "upper"]].T, stats.norm(mean, sd).interval(0.9), rtol=1e-6)
    assert_allclose(fit.shared["effect"][LEVELS.index("a")], 0, atol=1e-9)


def test_later_covariates_are_coded_by_their_values(fit):
    later = pd.DataFrame({"size": 0.0, "batch": pd.Categorical(["02", "a"], ["a", "02"])}, [20, 21])
    rows = NEW[:3].assign(g=[20, 21, 21])
    predicted = fit.predict(rows, covariates=later, new_tasks="prior")
    assert_allclose(predicted, dense(NEW[:3])[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (BATCHES[-1:].assign(batch="c"), "no level 'c' of the covariate 'batch'.*fit again"),
        (BATCHES[-1:].assign(batch=10), "no level 10 of"),
        (BATCHES[-1:].assign(batch=None), "missing for 1 task: 13"),
        (BATCHES[-1:].assign(size="big"), "'size' must hold numbers"),
        (BATCHES[:1].assign(batch="b"), "covariates of 0 differ"),
        (BATCHES[["size"]], "no column 'batch'"),
    ],
)
def test_later_covariates_that_are_refused(fit, later, message):
    for method in (fit.predict, fit.adapt):
        with pytest.raises(ValueError, match=message):
            method(NEW, covariates=later)


def in_polars(dtype):
    return pl.DataFrame({"g": range(14), "batch": pl.Series(list(BATCHES["batch"]), dtype=dtype)})


OWN_ORDER = ("b", "unused", "10", "a", "02")


@pytest.mark.parametrize(
    ("covariates", "levels"),
    [
        (BATCHES[::-1], LEVELS),
        (BATCHES["batch"].astype(object), LEVELS),
        (BATCHES["batch"].astype("string"), LEVELS),
        (BATCHES["batch"].astype(pd.CategoricalDtype(OWN_ORDER)), OWN_ORDER),
        (BATCHES.mask(BATCHES == "a"), ("02", "10", "b")),
        (in_polars(pl.String), LEVELS),
        (in_polars(pl.Categorical), LEVELS),
        (in_polars(pl.Enum(OWN_ORDER)), OWN_ORDER),
    ],
)
def test_levels_are_in_their_own_order_or_sorted(covariates, levels):
    space = space_of(covariates)
    assert space.levels("batch") == levels
    assert [levels[code] for code in space.codes("batch")] == list(BATCHES["batch"][:12])
    assert space._sites.reads == {"covariates"}


def test_numbers_and_booleans_are_numeric_unless_made_categories():
    given = BATCHES.assign(big=BATCHES["size"] > 0, line=np.arange(14) % 2 * 10 + 5)
    space, numeric = space_of(given), given[:12].drop(columns="batch").astype(float)
    assert space.covariate_names == ("size", "big", "line")
    assert_allclose(space.covariates, stats.zscore(numeric), rtol=1e-5)
    with pytest.raises(ValueError, match=r"'line' is numeric.*astype\({'line': 'category'}\)"):
        space.codes("line")
    with pytest.raises(ValueError, match=r"no categorical covariate 'lot'\. They have 'batch'"):
        space.levels("lot")
    space = space_of(given[["big", "line"]].astype("category"))
    assert (space.levels("big"), space.levels("line")) == ((False, True), (5, 15))
    assert_array_equal(space.codes("line"), np.arange(12) % 2)
    assert space.covariates is space.covariate_names is None


@pytest.mark.parametrize(
    ("prior", "covariates", "message"),
    [
        (by_batch, None, "no categorical covariate 'batch'"),
        (by_batch, BATCHES.mask(BATCHES == "b"), "missing for 4 tasks: 2, 5, 8, 11"),
        (by_batch, BATCHES.assign(batch=[1, "a"] * 7), "make them all text"),
        (by_batch, BATCHES.assign(batch=pd.Timestamp(0)), "must hold numbers"),
        (own.gated, BATCHES[["batch"]], r"space.covariates is None.*space.codes"),
        (own.heavy_tailed, BATCHES[["batch"]], "never reads"),
        (mtl.Noisy(), BATCHES[["batch"]], "never reads"),
    ],
)
def test_covariates_that_are_refused(prior, covariates, message):
    with pytest.raises(ValueError, match=message):
        examples.fit(FRAME, prior, covariates=covariates)


def test_likely_mistakes_give_warnings():
    with pytest.raises(UserWarning, match="gated ignores the covariates 'age'"):
        examples.fit(FRAME, own.gated, covariates=own.PLACES.assign(age=["1.5", "n/a"] * 15))
    with pytest.warns(UserWarning, match="covariate 'batch' 'B', 'b' differ only in case"):
        tasks_with(BATCHES.replace("a", "B"))


def test_processes_cannot_share_the_fit():
    with pytest.raises(ValueError, match="distributed=True is refused"):
        MODEL.fit(tasks_with(BATCHES), distributed=True)


def test_a_file_keeps_the_levels_of_the_tasks_that_it_leaves_out(fit, tmp_path):
    fit.save(tmp_path / "fit.nc", rows=False)
    saved = files.read_document(tmp_path / "fit.nc")["tasks"]["context"]["covariates"]
    assert list(saved["batch"].items()) == list(BATCHES["batch"][2:].items())
    loaded = mtl.load(tmp_path / "fit.nc", prior=by_batch)
    assert_allclose(loaded.predict(NEW, new_tasks="prior"), dense(NEW)[0], rtol=1e-6)
    assert loaded.shared.identical(fit.shared)


@pytest.mark.slow
def test_loading_does_not_start_jax(fit, tmp_path):
    fit.save(tmp_path / "fit.nc", rows=True)
    script = (
        "import sys, pandas as pd, mtl_ppl as mtl\n"
        "from mtl_ppl.runtime import backend\n"
        "fit = mtl.load(sys.argv[1], prior=lambda space: None)\n"
        "fit.predict(pd.DataFrame(dict(x1=[0], x2=0, z=0, g=5))), fit.shared\n"
        "assert not backend.is_ready()"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "fit.nc"], check=True)


@pytest.mark.slow
def test_a_task_is_adapted_around_its_batch(fit):
    rows = NEW[:1]
    (x,), effect = twins.design(rows), fit.shared["effect"].values[LEVELS.index("02")]
    residual = rows["y"].item() - prior_mean(rows).item() - x @ effect
    own_part = TASK_SD**2 * x * residual / (TASK_SD**2 * x @ x + FIXED["noise_sd"] ** 2)
    assert_allclose(fit.adapt(rows).coef.loc[12], FIXED["mean"] + effect + own_part, rtol=1e-6)


@pytest.mark.slow
def test_simulated_tasks_lie_around_their_batches():
    effect = np.arange(12.0).reshape(4, 3)
    drawn = MODEL.simulate(tasks_with(BATCHES), 400, values={"effect": effect})
    expected = FIXED["mean"] + effect[[LEVELS.index(level) for level in BATCHES["batch"][:12]]]
    assert_allclose(drawn["coef"].mean("draw"), expected, atol=4 * TASK_SD / 20)


@pytest.mark.slow
def test_a_fold_may_lack_a_batch():
    """Task 11 is alone in its batch, so the fold that scores it has seen nothing of that."""
    tasks = tasks_with(BATCHES.assign(batch=[*BATCHES["batch"][:11], "alone", "a", "a"]))
    scores = mtl.cross_validate(MODEL, tasks, folds=2, over="tasks")
    rows = FRAME[FRAME["g"] == 11]
    x = twins.design(rows)
    covariance = TASK_SD**2 * x @ x.T + FIXED["noise_sd"] ** 2 * np.eye(len(x))
    expected = stats.multivariate_normal(prior_mean(rows), covariance).logpdf(rows["y"])
    assert scores.loc[11, "score"] == pytest.approx(expected)


@pytest.mark.slow
def test_check_prior_needs_the_tasks():
    assert mtl.check_prior(by_batch, tasks_with(BATCHES))["new tasks"] == "predicted"
    with pytest.raises(ValueError, match="check_prior needs such tasks"):
        mtl.check_prior(by_batch)
