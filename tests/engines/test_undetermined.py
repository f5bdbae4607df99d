"""What the rows cannot determine: rank deficiency, separation, and confounded variances."""

from dataclasses import replace

import examples
import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special

import mtl_ppl as mtl
from mtl_ppl.binding import bind
from mtl_ppl.data.span import Columns, Span
from mtl_ppl.data.table import Given, Purpose
from mtl_ppl.data.tasks import data_of
from mtl_ppl.data.undetermined import Undetermined
from mtl_ppl.engines.identification.separation import (
    Conditions,
    find_separation,
    separating_columns,
)
from mtl_ppl.engines.identification.variances import examine_variances
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.support.messages import gathering

ALONE, ML = ProcessGroup(), mtl.EM(hyperprior=False)
both_objectives = pytest.mark.parametrize("engine", [mtl.EM(), ML], ids=["default", "ML"])


def cells(size=240):
    """Return counts near 7 in a balanced table of two factors."""
    rng, row = np.random.default_rng(0), np.arange(size)
    frame = pd.DataFrame({"g": row * 20 // size, "f": np.array(list("abc"))[row % 3]})
    frame = frame.assign(h=np.array(list("uv"))[row % 2], x=rng.normal(size=size))
    return frame.assign(y=rng.poisson(np.exp(2 + rng.normal(0, 0.5, 20)[frame["g"]])))


def undetermined(tasks):
    data = data_of(tasks)
    table, terms = data.table, data.reader.terms
    rows, places = np.arange(table.design.shape[0]), np.arange(len(terms.names))
    return Undetermined(Span.of(table.design, rows, places, terms, ALONE)), terms


def read(tasks, frame):
    return data_of(tasks).reader.read(Given.of(frame), Purpose.PREDICT)


@pytest.mark.parametrize("terms", ["f * h", "C(f, Sum) * h"])
@pytest.mark.parametrize("empty", ["au", "bu", "cv"])
def test_an_empty_cell_is_predicted_from_the_main_effects(terms, empty):
    frame = cells()
    is_empty = frame["f"] + frame["h"] == empty
    tasks = mtl.Tasks.from_formula(f"y ~ {terms} + (1 | g)", frame[~is_empty])
    found, names = undetermined(tasks)
    with pytest.warns(UserWarning, match="cannot determine the effect of .*:h.* in 40 rows"):
        design = found.within_span(read(tasks, frame), names).design
    additive = frame["f"].map({"a": 0, "b": 3, "c": 4}) + 2 * (frame["h"] == "v")
    coef, *_ = np.linalg.lstsq(design[~is_empty], additive[~is_empty])
    assert_allclose(design @ coef, additive, atol=0.01)
    assert_array_equal(design[~is_empty], data_of(tasks).table.design)


@pytest.mark.parametrize(
    ("terms", "new"),
    [
        ("bs(k, df=5)", {"k": 1.5}),
        ("k + I(k**2) + I(k**3)", {"k": 2.5}),
        ("year", {"year": 2021}),
        ("time + later", {"later": 1.7e9}),
        ("0 + f:h", {"f": "c", "h": "v"}),
        ("0 + f + is_a", {"is_a": 0.5}),
    ],
)
def test_moved_rows_are_combinations_of_the_training_rows(terms, new):
    frame = cells(1200).query("f + h != 'cv'").assign(year=2020)
    frame = frame.assign(k=1 + frame.index % 3, time=1.6e9 + 1e5 * frame["x"])
    frame = frame.assign(later=frame["time"] + 3600, is_a=1.0 * (frame["f"] == "a"))
    tasks = mtl.Tasks.from_formula(f"y ~ {terms} + (0 + x | g)", frame)
    found, names = undetermined(tasks)
    training = data_of(tasks).table
    assert found.within_span(training, names) is training
    with pytest.warns(UserWarning, match="in 3 rows"):
        design = found.within_span(read(tasks, frame[:3].assign(**new)), names).design
    scale = np.abs(training.design).max(axis=0).clip(1)
    weights, *_ = np.linalg.lstsq((training.design / scale).T, (design / scale).T, rcond=1e-10)
    assert_allclose(weights.T @ training.design / scale, design / scale, atol=1e-8)


def test_a_spline_of_three_values_stays_near_their_responses():
    frame = cells().assign(k=np.resize([1, 2, 3], 240))
    formula = "y ~ bs(k, knots=c(1.1, 1.999, 2.5)) + (1 | g)"  # one column is never above 1e-8
    tasks = mtl.Tasks.from_formula(formula, frame)
    found, terms = undetermined(tasks)
    with pytest.warns(UserWarning, match="cannot determine"):
        new = found.within_span(read(tasks, frame.assign(k=np.linspace(1, 3, 240))), terms)
    coef, *_ = np.linalg.lstsq(data_of(tasks).table.design, frame["k"] ** 2)
    assert -1 < (new.design @ coef).min() < (new.design @ coef).max() < 11


def test_a_column_that_only_one_row_uses_is_not_constant_and_storage_does_not_matter():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5000, 3)) * [1e-8, 0, 0]
    x[1234, 1] = 1
    for store in (np.array, sparse.csr_array):
        tasks = mtl.Tasks(store(x), rng.normal(size=5000), np.arange(5000) % 9)
        found, terms = undetermined(tasks)
        assert found.span.places.tolist() == [3]
        with pytest.warns(UserWarning, match="in 1 row"):
            table = found.within_span(
                replace(data_of(tasks).table, design=store([[1.0] * 4])), terms
            )
        assert_allclose(sparse.csr_array(table.design).toarray(), [[1, 1, 1, 0]])


def test_a_span_does_not_show_one_rows_values():
    frame = cells().eval("z = 2 * x + 1")
    spans = [
        undetermined(mtl.Tasks.from_formula("y ~ x + z + (1 | g)", rows))[0].span
        for rows in (frame, frame[1:])
    ]
    assert_allclose(spans[0].centre, spans[1].centre, atol=1e-12)
    assert_array_equal(spans[0].scale, spans[1].scale)


def separation_in(frame, terms, likelihood):
    data = data_of(mtl.Tasks.from_formula(f"y ~ {terms} + (1 | g)", frame))
    design, rows = data.table.design, np.arange(len(frame))
    columns = Columns.of(design, rows, np.arange(design.shape[1]), data.reader.terms, ALONE)
    ranks = likelihood.ranks(frame["y"].to_numpy(float), None)
    conditions = Conditions.of(columns, rows, ranks, ALONE)
    separation = find_separation(conditions, ALONE)
    named = separating_columns(conditions, separation, ALONE) if separation.separated.any() else []
    is_separated = np.isin(rows, conditions.observation[separation.separated])
    return is_separated, [data.reader.terms.names[place] for place in named], design


@pytest.mark.parametrize("size", [12, 20, 40, 600])
def test_the_separated_rows_are_those_that_linear_programming_finds(size):
    rng, counts = np.random.default_rng(size), []
    for _ in range(12):
        frame = cells(size).assign(k=rng.integers(3, size=size), rare=rng.random(size) < 3 / size)
        frame["y"] = rng.random(size) < special.expit(rng.choice([1, 9]) * (frame["k"] - 1))
        found, _, design = separation_in(frame, "h * k + x + I(1.0 * rare)", mtl.Bernoulli())
        # Maximise Σ t, where t ≤ 1 and t ≤ each row's margin.
        signed = np.where(frame[["y"]], design, -design)
        free = [(None, None)] * design.shape[1]
        best = optimize.linprog(
            np.repeat([0, -1], [len(free), size]),
            sparse.hstack([-signed, sparse.eye(size)]),
            np.zeros(size),
            bounds=free + [(0, 1)] * size,
        )
        assert_array_equal(found, best.x[len(free) :] > 0.5)
        counts.append(found.sum())
    assert len(set(counts)) > 1


def probit(eta):
    return dist.Bernoulli(probs=dist.Normal().cdf(eta))


@pytest.mark.parametrize("size", [240, 6000])
@pytest.mark.parametrize(
    ("likelihood", "response", "rows", "names"),
    [
        (mtl.Poisson(), "y * (f != 'c')", "f == 'c'", ["f[T.c]"]),
        (mtl.NegativeBinomial(), "y * (y > 8)", "y < 0", []),
        (mtl.Bernoulli(), "x > 0.3", "y >= 0", ["x"]),
        (mtl.Bernoulli(), "(y > 7) | (f == 'b')", "f == 'b'", ["f[T.b]"]),
        (mtl.Likelihood(probit), "(y > 7) & (f != 'b')", "f == 'b'", ["f[T.b]"]),
        (mtl.Ordinal(), "(y % 3 + 1) * (f != 'c')", "f == 'c' | y == 1", ["f[T.c]"]),
        (mtl.Ordinal(), "(y % 3) * (f != 'c')", "f == 'c'", ["f[T.c]"]),
        (mtl.Ordinal(), "(y % 3) * (f != 'c') + (f == 'c')", "y < 0", []),
        (mtl.Ordinal(), "1 * (x > 0) + 3 * (x > 1)", "y >= 0", ["x"]),
    ],
)
def test_the_separating_term_is_named(size, likelihood, response, rows, names):
    frame = cells(size)
    frame["y"] = frame.eval(response).astype(int)
    found, named, _ = separation_in(frame, "f + h + x", likelihood)
    assert_array_equal(found, frame.eval(rows))
    assert named == names


@pytest.mark.slow
@both_objectives
def test_an_empty_cell_keeps_its_prediction_in_a_file_and_after_adapt(engine, tmp_path):
    frame = cells()
    is_empty = frame["f"] + frame["h"] == "cv"
    with pytest.warns(UserWarning, match=r"collinear or constant: 'f\[T.c\]:h\[T.v\]'"):
        fit = examples.fit(frame[~is_empty], None, mtl.Poisson(), engine, "y ~ f * h + (1 | g)")
    fit.save(tmp_path / "fit.nc")
    fit.predict(frame[~is_empty])
    new = frame[is_empty]
    with gathering() as warnings:
        for each in (fit, mtl.load(tmp_path / "fit.nc"), fit.adapt(new)):
            assert each.predict(new).mean() == pytest.approx(new["y"].mean(), rel=0.2)
            assert each.predict_interval(new)["upper"].max() < 2 * frame["y"].max()
            assert each.log_predictive(new).mean() > -3
    assert len(warnings) == 10
    assert all("effect of 'f[T.c]:h[T.v]' in 40 rows" in warning for warning in warnings)


def test_adapt_teaches_a_task_a_slope_that_training_never_saw():
    fit = examples.fit(examples.simulate().assign(x2=0.0))
    own = examples.simulate(seed=1).query("g == 11")
    adapted = fit.adapt(own.assign(y=fit.predict(own.assign(x2=0.0)) + 2 * own["x2"]))
    ends = own[:2].assign(x1=1.0, z=0.0, x2=[0.0, 1.0])
    assert 1 < np.diff(adapted.predict(ends)).item() < 2.1
    with pytest.warns(UserWarning, match="effect of 'x2' in 1 row"):
        assert_allclose(np.diff(adapted.predict(ends.assign(g=10))), 0, atol=1e-9)


@pytest.mark.slow
def test_a_coefficient_that_the_user_gives_is_used_for_a_constant_column():
    frame = examples.simulate().assign(z=0.0)
    with pytest.warns(UserWarning, match="collinear or constant: 'z'"):
        fit = examples.fit(frame, priors={"common": [3.0]})
    assert_allclose(fit.predict(frame.assign(z=1.0)) - fit.predict(frame), 3)


@pytest.mark.slow
@both_objectives
def test_a_cell_of_zeros_predicts_next_to_nothing(engine, tmp_path):
    frame = cells()
    is_zero = frame["f"] + frame["h"] == "cv"
    frame.loc[is_zero, "y"] = 0
    with gathering() as warnings:
        fit = examples.fit(frame, None, mtl.Poisson(), engine, "y ~ f * h + (1 | g)")
    expected = [] if engine.hyperprior else [True]
    assert ["in 40 rows: 'f[T.c]:h[T.v]'." in warning for warning in warnings] == expected
    fit.save(tmp_path / "fit.nc")
    for each in (fit, mtl.load(tmp_path / "fit.nc")):
        for rows in (frame[is_zero], frame[is_zero].assign(g=99)):
            # No event in the whole cell rules out a total above 3, at the 95% level.
            total = each.predict(rows, new_tasks="prior").sum()
            assert 0 <= total < (3 if engine.hyperprior else 1e-6)
    assert fit.predict(frame[~is_zero]).mean() == pytest.approx(frame["y"][~is_zero].mean(), 0.03)


def test_an_empty_cluster_does_not_decide_a_mean_count():
    def mean(variances, weights):
        eta = NormalMixture(np.full((2, 1), 2.0), np.c_[variances], np.log(np.c_[weights]))
        return mtl.Poisson().predictive_mean(eta, None).item()

    assert mean([0.2, 25], [0.95, 0.05]) == pytest.approx(np.exp(2.1), rel=0.1)
    assert mean([3.0, 4.0], [0.7, 0.3]) == pytest.approx(0.7 * np.exp(3.5) + 0.3 * np.exp(4))


@pytest.mark.slow
def test_an_atom_of_zeros_does_not_attract_the_tasks_with_counts():
    frame = cells().eval("y = y * (g >= 7)")
    fit = examples.fit(frame, mtl.Duplicated(), mtl.Poisson(), formula="y ~ x + (1 | g)")
    for each in (fit, fit.adapt(frame[-5:])):
        assert_allclose(each.predict(frame), frame.groupby("g")["y"].transform("mean"), 0.4, 0.1)


def warnings_of(frame, formula, prior=None, likelihood=None, priors=None, **columns):
    """Return the warnings about variances, which need the model's trace and no fit."""
    model = mtl.Model(prior or mtl.Noisy(), likelihood or mtl.Gaussian(), priors)
    with jax.enable_x64(True):
        problem = bind(model, mtl.Tasks.from_formula(formula, frame, **columns))
        return " ".join(examine_variances(problem, mtl.EM()))


def test_one_row_per_task_determines_only_the_sum_unless_something_else_is_known():
    frame, formula = cells(20).eval("w = 1 + g % 4"), "y ~ x + (1 | g)"
    assert "only their sum is determined" in warnings_of(frame, formula)
    assert not warnings_of(frame, formula, priors={"noise_sd": 1.0})
    assert not warnings_of(frame, formula, weights="w", weight_type="precision")
    assert not warnings_of(frame, formula, mtl.Pooled())
    assert not warnings_of(frame, formula, mtl.Evolving())
    assert not warnings_of(frame, formula, likelihood=mtl.Poisson())


def test_one_outcome_per_task_determines_no_variance():
    frame = cells(20).eval("y = 1 * (y > 7)")
    assert "one outcome" in warnings_of(frame, "y ~ x + (1 | g)", likelihood=mtl.Bernoulli())
    assert not warnings_of(frame, "cbind(y, 2 - y) ~ x + (1 | g)", likelihood=mtl.Binomial())


def test_two_rows_per_task_hide_the_noise_only_at_the_same_two_times():
    frame = cells(40)
    assert "no more rows than varying terms" in warnings_of(frame, "y ~ h + (h | g)")
    assert not warnings_of(frame, "y ~ x + (x | g)")


def test_one_task_and_a_slope_that_no_task_can_show_are_named():
    frame = cells(40)
    assert "only 1 task" in warnings_of(frame.assign(g=0), "y ~ x + (x | g)")
    assert "within every task: 'x'." in warnings_of(frame.eval("x = g ** 2"), "y ~ x + (x | g)")
