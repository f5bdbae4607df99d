"""Degenerate and large problems."""

import gc
import tracemalloc

import examples
import jax
import numpy as np
import pandas as pd
import pytest
from examples import ENGINES, LIKELIHOODS, MAIN_PRIORS, each
from numpy.testing import assert_allclose
from replicates import replicate

import mtl_ppl as mtl
from mtl_ppl.engines.em import integration
from mtl_ppl.support.messages import gathering

DEGENERATE = {
    "duplicated": lambda frame: frame["x1"],
    "constant": lambda frame: 7.0,
    "zero": lambda frame: 0.0,
    "constant within tasks": lambda frame: np.sin(frame["g"]),
}
both_objectives = pytest.mark.parametrize("engine", [mtl.EM(), mtl.EM(False)], ids=["MAP", "ML"])


def assert_finite(fit, *data, **task):
    for values in (fit.coef, fit.coef_sd, fit.population, fit.predict_interval(*data, **task)):
        assert np.isfinite(values).all(axis=None)


def assert_sound(fit, frame):
    assert fit.converged
    assert_finite(fit, frame)
    residual = frame["y"] - fit.predict(frame)
    assert residual.std() < 0.95 * frame["y"].std()


@pytest.mark.parametrize("column", DEGENERATE.values(), ids=DEGENERATE)
@both_objectives
@each("prior", MAIN_PRIORS)
@each("likelihood", LIKELIHOODS)
def test_degenerate_varying_columns(likelihood, prior, engine, column):
    frame = examples.simulate(likelihood).assign(x2=column)
    with gathering() as warnings:
        fit = examples.fit(frame, prior, likelihood, engine)
    assert_sound(fit, frame)
    # Under a prior, a fit does not warn of collinear terms that all vary.
    expected = [] if engine.hyperprior else ["collinear or constant"]
    if column is DEGENERATE["constant within tasks"]:
        expected = [] if prior == mtl.Pooled() else ["constant within every task: 'x2'"]
    assert all(part in warning for part, warning in zip(expected, warnings, strict=True))


@pytest.mark.parametrize("column", DEGENERATE.values(), ids=DEGENERATE)
@pytest.mark.filterwarnings("ignore:These varying terms are constant within every task")
@each("engine", ENGINES[1:])
@pytest.mark.slow
def test_degenerate_varying_columns_under_full_bayes(engine, column):
    frame = examples.simulate().assign(x2=column)
    assert_sound(examples.fit(frame, engine=engine), frame)


def test_a_duplicated_column_does_not_change_the_maximum_likelihood():
    frame, engine = examples.simulate().assign(x2=lambda f: 3 * f["x1"]), mtl.EM(False)
    single = examples.fit(frame, engine=engine, formula="y ~ x1 + z + (x1 | g)")
    with pytest.warns(UserWarning, match="collinear or constant: 'x1', 'x2'"):
        double = examples.fit(frame, engine=engine)
    assert double.log_evidence == pytest.approx(single.log_evidence, abs=1e-6)
    assert_allclose(double.predict_interval(frame), single.predict_interval(frame), atol=1e-3)


@both_objectives
@pytest.mark.parametrize(("z", "names"), [(lambda f: 2 * f["x1"], "'x1', 'z'"), (4.0, "'z'")])
def test_collinear_common_terms_are_named(engine, z, names):
    frame = examples.simulate().assign(z=z)
    with pytest.warns(UserWarning, match=f"collinear or constant: {names}\\."):
        assert_sound(examples.fit(frame, engine=engine), frame)


@each("prior", MAIN_PRIORS)
def test_more_features_than_rows_per_task(prior):
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=(400, 12)), np.arange(400) % 40
    y = x[:, 0] - x[:, 1] + rng.normal(0, 0.5, 400)
    fit = mtl.Model(prior, mtl.Gaussian()).fit(mtl.Tasks(x[:200], y[:200], g[:200]))
    error = np.mean((fit.predict(x[200:], task=g[200:]) - y[200:]) ** 2)
    assert error < (y.var() if prior == mtl.Independent() else 0.4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [3, 37, 87])
def test_maximum_likelihood_keeps_the_weights_of_unused_atoms_positive(seed):
    model = mtl.Model(mtl.Duplicated(), mtl.Gaussian(), standardize=False)
    tasks, truth = replicate(model, 10, 8, seed)
    fit = model.fit(tasks, mtl.EM(hyperprior=False))
    assert (fit.shared["weights"] >= 0).all()
    assert fit.shared["weights"].sum() == pytest.approx(1)
    assert np.abs(fit.coef.to_numpy() - truth["coef"].values).mean() < truth["noise_sd"] / 2


@pytest.mark.slow
def test_more_features_than_rows_in_all():
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=(220, 30)), np.arange(220) % 5
    y = 3 * x[:, 0] + rng.normal(size=220)
    fit = mtl.Model(mtl.Noisy(), mtl.Gaussian()).fit(mtl.Tasks(x[:20], y[:20], g[:20]))
    assert_finite(fit, x, task=g)
    assert np.mean((fit.predict(x[20:], task=g[20:]) - y[20:]) ** 2) < y.var()


@each("engine", ENGINES[:2])
@each("prior", MAIN_PRIORS)
@pytest.mark.slow
def test_one_sided_and_separated_tasks_are_shrunk(prior, engine):
    frame = examples.simulate(mtl.Bernoulli())
    frame.loc[frame["g"] == 10, "y"] = 1
    frame.loc[frame["g"] == 11, "y"] = (frame["x1"] > 1).astype(int)
    fit = examples.fit(frame, prior, mtl.Bernoulli(), engine)
    assert_sound(fit, frame)
    # Unshrunk, these would be infinite. The scales' heavy tails allow them about 9.
    assert fit.coef.abs().max(axis=None) < 12


def test_separation_of_all_rows():
    frame = examples.simulate().assign(y=lambda f: f["x1"] > 1)
    fit = examples.fit(frame, likelihood=mtl.Bernoulli())
    assert fit.coef.abs().max(axis=None) < 20
    assert fit.population.loc["z", "sd"] == pytest.approx(0.6, rel=0.1)  # by NUTS
    with pytest.warns(UserWarning, match="separate the classes"):
        examples.fit(frame, likelihood=mtl.Bernoulli(), engine=mtl.EM(hyperprior=False))


@both_objectives
def test_a_response_without_noise(engine):
    frame = examples.simulate().assign(y=lambda f: 1 + 2 * f["x1"] - f["z"])
    with pytest.warns(UserWarning, match="limited by rounding"):
        fit = examples.fit(frame, engine=engine)
    assert_allclose(fit.predict(frame), frame["y"], atol=1e-4)


@both_objectives
@pytest.mark.parametrize("size", [1e-5, 3e-5, 1e-3])
def test_faint_noise_and_faint_differences_between_tasks(engine, size):
    frame, rng = examples.simulate(), np.random.default_rng(0)
    faint = size * (rng.normal(size=140) + rng.normal(size=12)[frame["g"]])
    fit = examples.fit(frame.assign(y=1 + 2 * frame["x1"] - frame["z"] + faint), engine=engine)
    assert fit.converged
    assert_allclose([fit.shared.noise_sd, fit.shared.covariance[0, 0] ** 0.5], size, rtol=0.25)


@both_objectives
def test_tasks_far_apart_beside_their_noise(engine):
    frame = examples.simulate()
    apart = examples.fit(frame.assign(y=frame["y"] + 1e5 * np.cos(frame["g"])), engine=engine)
    assert apart.shared["noise_sd"].item() == pytest.approx(2.4, rel=0.2)


@each("likelihood", LIKELIHOODS)
def test_tasks_of_one_row(likelihood):
    frame = examples.simulate(likelihood, sizes=[1] * 140)
    with pytest.warns(UserWarning, match="Each task has one row"):
        assert_sound(examples.fit(frame, likelihood=likelihood), frame)


@each("prior", MAIN_PRIORS)
def test_one_task_in_all(prior):
    frame = examples.simulate(sizes=[140])
    with gathering() as warnings:
        fit = examples.fit(frame, prior)
    assert any("how much tasks differ" in each for each in warnings) == (prior != mtl.Pooled())
    design = np.c_[np.ones(140), frame[["x1", "x2", "z"]]]
    least_squares = np.linalg.lstsq(design, frame["y"])[0]
    assert_allclose(fit.coef.iloc[0], least_squares[:3], atol=0.1)


def peak_megabytes(work):
    tracemalloc.start()
    try:
        result = work()
        return result, tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes", [[100_000] + [5] * 10_000, [4] * 30_000], ids=["one huge task", "many tasks"]
)
@each("likelihood", LIKELIHOODS)
def test_memory_follows_the_rows(likelihood, sizes, monkeypatch):
    """Padding to the largest task, or a matrix of rows by tasks, would take over 8,000 MB."""
    monkeypatch.setattr(integration, "_typical_events", lambda _: np.inf)  # five times as fast
    frame = examples.simulate(likelihood, sizes=sizes)
    fit, megabytes = peak_megabytes(lambda: examples.fit(frame, likelihood=likelihood))
    assert megabytes < 250
    assert fit.population.loc["z", "mean"] == pytest.approx(
        -2.1 if likelihood.exact else -0.7, rel=0.05
    )


@pytest.mark.slow
def test_a_loop_of_fits_neither_compiles_nor_grows(compilations):
    def loop(seeds):
        for seed in seeds:
            frame = examples.simulate(seed=seed)
            examples.fit(frame).predict(frame)
        gc.collect()
        return len(compilations), len(jax.live_arrays()), len(gc.get_objects())

    before, after = loop(range(10)), loop(range(10, 210))
    assert after[:2] == before[:2]
    assert after[2] - before[2] < 200


def test_a_covariance_too_large_for_memory_is_refused(compilations):
    tasks = mtl.Tasks(np.random.default_rng(0).normal(size=(20, 20_000)), range(20), [0, 1] * 10)
    before = len(compilations)
    with pytest.raises(ValueError, match=r"20,001 varying terms would need about \d+ GB"):
        mtl.Model(mtl.Noisy(), mtl.Gaussian()).fit(tasks)
    assert len(compilations) == before


def test_too_many_draws_are_refused():
    frame = pd.DataFrame({"y": range(20), "g": [0, 1] * 10})
    with pytest.raises(ValueError, match="fewer draws"):
        examples.fit(frame, engine=mtl.NUTS(draws=10**9), formula="y ~ (1 | g)")
