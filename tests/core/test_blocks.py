"""Fits in several blocks, in float32, and from an earlier fit. `test_contract` has each prior's."""

import examples
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from examples import FORMULA, LIKELIHOODS, each
from numpy.testing import assert_allclose

import mtl_ppl as mtl
from mtl_ppl.binding import bind
from mtl_ppl.core import blocks
from mtl_ppl.core.analysis import is_exchangeable
from mtl_ppl.engines.gram_problem import gram_problem
from mtl_ppl.fit import state_of
from mtl_ppl.results.task_index import gram
from mtl_ppl.runtime.processes import ProcessGroup

FRAME = examples.simulate()
TASKS = mtl.Tasks.from_formula(FORMULA, FRAME)
MODEL = mtl.Model(mtl.Noisy(), mtl.Gaussian())


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_VALUES_ON_CPU", 1)
    monkeypatch.setattr(blocks, "_FEWEST_TASKS", 8)


def blocks_of(sizes):
    frame = examples.simulate(mtl.Bernoulli(), 0, sizes)
    model = mtl.Model(mtl.Noisy(), mtl.Bernoulli())
    with jax.enable_x64(True):
        problem = gram_problem(bind(model, mtl.Tasks.from_formula(FORMULA, frame)), mtl.EM())
        return blocks.Blocks.of(problem.joint, problem.observed, ProcessGroup())


@pytest.mark.parametrize("sizes", [[5] * 70, [1] * 30 + [60] * 10, [2] * 200 + [5000] + [2] * 200])
def test_every_row_is_in_one_block_and_filling_is_bounded(sizes, small_blocks):
    cut = blocks_of(sizes)
    weights, task = cut.observed.rows.weights.parts, cut.observed.rows.task.parts
    counts = [
        np.bincount(own, np.asarray(w).sum(axis=0), cut.sweep.size)[: span.stop - span.start]
        for own, w, span in zip(task, weights, cut.sweep.spans, strict=True)
    ]
    assert np.concatenate(counts).tolist() == sizes
    assert sum(w.size for w in weights) < 7 * sum(sizes)
    assert len(weights) > 1


@each("likelihood", [*LIKELIHOODS, mtl.Gaussian(per_task=True)], slow=[mtl.Bernoulli()])
def test_many_ragged_blocks_give_the_fit_of_one(likelihood, request):
    frame = examples.simulate(likelihood, 1, examples.SIZES * 3 + [150]).sample(
        frac=1, random_state=0
    )
    whole = examples.fit(frame, likelihood=likelihood)
    request.getfixturevalue("small_blocks")
    cut = examples.fit(frame, likelihood=likelihood)
    examples.assert_same_fit(cut, whole)
    assert cut.log_evidence == pytest.approx(whole.log_evidence, abs=1e-6)


@each("likelihood", LIKELIHOODS)
@pytest.mark.slow
def test_large_tasks_are_taken_two_at_a_time(likelihood, monkeypatch):
    frame = examples.simulate(likelihood, 0, [9] * 11)
    whole = examples.fit(frame, mtl.Subspace(1), likelihood)
    monkeypatch.setattr(blocks, "_VALUES_ON_CPU", 1)
    monkeypatch.setattr(blocks, "_MOST_VALUES", 1)
    assert blocks_of([9] * 11).sweep.size == 2
    examples.assert_same_fit(examples.fit(frame, mtl.Subspace(1), likelihood), whole)


@pytest.mark.slow
def test_a_shared_design_in_blocks(request):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 2))
    Y = 1.0 * (rng.logistic(X @ rng.normal(1, 1, (2, 40))) > 0)
    tasks = mtl.Tasks.from_multioutput(X, np.where(rng.random(Y.shape) < 0.2, np.nan, Y))
    model = mtl.Model(mtl.Noisy(), mtl.Bernoulli())
    whole = model.fit(tasks)
    request.getfixturevalue("small_blocks")
    examples.assert_same_fit(model.fit(tasks), whole)


def test_other_names_and_numbers_of_tasks_reuse_the_code(compilations):
    MODEL.fit(TASKS)
    before = len(compilations)
    frame = examples.simulate(None, 3, [9] * 15).rename(columns={"x1": "a", "z": "b"})
    assert examples.fit(frame, formula="y ~ a + x2 + b + (a + x2 | g)").converged
    assert len(compilations) == before


def test_a_first_fit_compiles_only_its_own_stages():
    names = []

    def note(event, _, fun_name=None, **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    frame = FRAME.assign(**{f"x{i}": np.sin(i * FRAME["z"]) for i in (3, 4, 5)})
    terms = "x1 + x2 + x3 + x4 + x5"
    MODEL.fit(TASKS)
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        examples.fit(frame, formula=f"y ~ {terms} + ({terms} | g)")
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert set(names) == {"jit(stage)"}
    assert len(names) <= 10


def counting(space):
    spread = numpyro.sample("spread", dist.HalfNormal(1 / space.num_tasks**2))
    return space.from_standard(dist.Normal(0.0, spread).expand([3]).to_event(1))


@pytest.mark.slow
def test_a_prior_that_counts_the_tasks_is_told_their_true_number():
    def knowing(space):
        spread = numpyro.sample("spread", dist.HalfNormal(1 / 12**2))
        return space.from_standard(dist.Normal(0.0, spread).expand([3]).to_event(1))

    counted, known = (examples.fit(FRAME, prior) for prior in (counting, knowing))
    assert [is_exchangeable(state_of(fit).posterior.joint) for fit in (counted, known)] == [
        False,
        True,
    ]
    assert_allclose(counted.shared["spread"], known.shared["spread"], rtol=1e-6)


@each("likelihood", LIKELIHOODS, slow=[mtl.Bernoulli()])
def test_float32_is_near_float64(likelihood, tmp_path):
    frame = examples.simulate(likelihood)
    exact = examples.fit(frame, likelihood=likelihood)
    rough = examples.fit(frame, likelihood=likelihood, engine=mtl.EM(dtype="float32"))
    assert rough.converged
    assert 0 < (np.abs(rough.coef - exact.coef) / exact.coef_sd).max(axis=None) < 0.01
    assert_allclose(rough.coef_sd, exact.coef_sd, rtol=0.01)
    assert rough.coef.to_numpy().dtype == np.float64
    rough.save(tmp_path / "fit.nc", rows=True)
    assert "EM(dtype='float32')" in str(mtl.load(tmp_path / "fit.nc"))


def test_float32_reports_the_exact_posterior_at_its_estimate():
    fit = examples.fit(FRAME, engine=mtl.EM(dtype="float32"))
    held = {name: fit.shared[name].values for name in ("covariance", "noise_sd")}
    again = examples.fit(FRAME, priors=held)
    assert_allclose(fit.coef_sd, again.coef_sd, rtol=1e-8)


@pytest.mark.filterwarnings("ignore:EM did not converge")
def test_float32_warns_where_it_is_too_coarse():
    frame = FRAME.assign(y=1e4 * (FRAME["x1"] * np.sin(FRAME["g"]) + FRAME["g"]) + FRAME["y"])
    with pytest.warns(UserWarning, match="float32 is too coarse"):
        examples.fit(frame, engine=mtl.EM(dtype="float32"))


@each("likelihood", [*LIKELIHOODS, mtl.Gaussian(per_task=True)])
@each("prior", [mtl.Noisy(), mtl.Clusters(2)], slow=[mtl.Clusters(2)])
@pytest.mark.slow
def test_a_saved_fit_goes_on_from_where_it_stopped(prior, likelihood, tmp_path):
    model = mtl.Model(prior, likelihood)
    tasks = mtl.Tasks.from_formula(FORMULA, examples.simulate(likelihood))
    with pytest.warns(UserWarning, match="did not converge"):
        model.fit(tasks, mtl.EM(max_steps=2)).save(tmp_path / "fit.nc", rows=True)
    stopped = mtl.load(tmp_path / "fit.nc")
    resumed = model.fit(tasks, init=stopped)
    assert resumed.converged
    assert resumed.history[0] >= stopped.history[-1] - 1e-6
    assert resumed.history[-1] == pytest.approx(model.fit(tasks).history[-1], abs=1e-5)


def test_a_fit_of_other_tasks_is_a_start_for_any_engine():
    other = examples.fit(examples.simulate(None, 4, [10] * 14))
    examples.assert_same_fit(MODEL.fit(TASKS, init=other), MODEL.fit(TASKS))
    assert_allclose(MODEL.fit(TASKS, mtl.MAP(), init=other).coef, MODEL.fit(TASKS).coef, atol=1e-4)


def test_a_start_that_does_not_suit_is_refused():
    fit = MODEL.fit(TASKS)
    with pytest.raises(TypeError, match="init must be a Fit"):
        MODEL.fit(TASKS, init="fit.nc")
    with pytest.raises(ValueError, match=r"same model.*'covariance_shape'"):
        mtl.Model(mtl.Noisy("diagonal"), mtl.Gaussian()).fit(TASKS, init=fit)
    with pytest.raises(ValueError, match="init has the terms"):
        MODEL.fit(mtl.Tasks.from_formula("y ~ x1 + z + x2 + (x1 + z | g)", FRAME), init=fit)
    with pytest.raises(ValueError, match="init= is refused"):
        mtl.Model(mtl.JointSparse(2, 1.0), mtl.Gaussian()).fit(TASKS, mtl.MAP(), init=fit)


@each("prior", [mtl.Evolving(), mtl.ProcessClusters(2), mtl.JointSparse(), counting])
def test_tasks_that_are_not_exchangeable_are_not_distributed(prior):
    with pytest.raises(ValueError, match="distributed=True is refused"):
        mtl.Model(prior, mtl.Gaussian()).fit(TASKS, distributed=True)


def test_only_em_is_distributed():
    with pytest.raises(ValueError, match=r"needs EM\(\), and the engine is NUTS"):
        MODEL.fit(TASKS, mtl.NUTS(), distributed=True)
    pd.testing.assert_frame_equal(MODEL.fit(TASKS, distributed=True).coef, MODEL.fit(TASKS).coef)


def test_adapting_shares_the_other_tasks_and_settles_now_and_then(monkeypatch):
    monkeypatch.setattr(gram, "_MAX_AMENDMENTS", 4)
    first = fit = MODEL.fit(TASKS)
    rows = examples.simulate(None, 5, [8] * 9)
    rows = rows.assign(g=np.array([40, 3, 20, 0, 40, 7, -5, 3, 30])[rows["g"]])
    assert state_of(fit.adapt(rows[:8])).task_index.posterior is state_of(first).posterior
    for end in range(8, 73, 8):
        fit, once = fit.adapt(rows[end - 8 : end]), first.adapt(rows[:end])
        both = pd.concat([FRAME, rows])
        assert_allclose(fit.predict(both, new_tasks="prior"), once.predict(both, new_tasks="prior"))
    assert list(fit.coef.index) == [*range(12), -5, 20, 30, 40]
    pd.testing.assert_frame_equal(fit.coef, once.coef)
