"""Wide and sparse data as people have it, under every prior that takes it."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import saved
import wide_twins as twins
from examples import LIKELIHOODS, each
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import mtl_ppl as mtl
from mtl_ppl.data.tasks import data_of
from mtl_ppl.solvers.wide import route

ROWS, NEW = twins.simulate(), twins.simulate(seed=1, rows=5)
MODEL = mtl.Model(mtl.SharedComponent(), mtl.Gaussian())


def predictions(fit, X=NEW.X, **more):
    return fit.predict(X, task=NEW.task, **more)


@each("engine", [mtl.EM(), mtl.MAP()], slow=[mtl.MAP()])
@each("likelihood", LIKELIHOODS)
@each("prior", twins.PRIORS)
def test_a_whole_fit(prior, likelihood, engine):
    rows, new = twins.simulate(likelihood), twins.simulate(likelihood, seed=1, rows=6)
    fit = mtl.Model(prior, likelihood).fit(rows.tasks(), engine)
    assert fit.converged
    assert repr(prior) in repr(fit)
    tables = [fit.coef, fit.coef_sd, fit.population, fit.predict_interval(new.X, task=new.task)]
    assert all(np.isfinite(table.values).all() for table in tables)
    assert all(np.isfinite(x).all() for x in fit.draws(3).values())
    assert fit.top_features(4).shape == (4, 5)
    if isinstance(likelihood, mtl.Gaussian):
        expected = twins.expanded(new, 4) @ fit.coef.values.ravel()
        assert_allclose(fit.predict(new.X, task=new.task), expected, atol=1e-9)

    task = new.task + 2
    with pytest.warns(UserWarning, match="has not seen 2 tasks"):
        before = fit.log_predictive(new.X, new.y, task=task)
    once = fit.adapt(new.X, new.y, task=task)
    first, second = task == 5, task != 5
    twice = fit.adapt(new.X[first], new.y[first], task=5).adapt(
        new.X[second], new.y[second], task=task[second]
    )
    assert list(twice.coef.index) == list(range(6))
    assert_allclose(twice.coef, once.coef, atol=1e-3)
    assert_allclose(twice.coef_sd, once.coef_sd, atol=1e-3)
    assert once.shared.identical(fit.shared)
    assert once.population.equals(fit.population)
    if not isinstance(prior, mtl.Pooled):
        assert once.log_predictive(new.X, new.y, task=task).sum() > before.sum()
    assert once.draws(2)["coef"].shape == (2, 6, 121)
    saved.assert_survives(fit, new.X, new.y, task=new.task + 4, tolerance=1e-7)


@each("prior", twins.PRIORS)
@pytest.mark.slow
def test_order_labels_and_units_do_not_matter(prior):
    model = mtl.Model(prior, mtl.Gaussian())
    expected = predictions(model.fit(ROWS.tasks()))
    X, y, task = ROWS.take(np.random.default_rng(0).permutation(60))
    fit = model.fit(mtl.Tasks(1e7 * X, 1e3 * y + 1e9, np.array(list("abcd"))[task]))
    found = fit.predict(1e7 * NEW.X, task=np.array(list("abcd"))[NEW.task])
    assert_allclose((found - 1e9) / 1e3, expected, atol=2e-3)


@each("likelihood", LIKELIHOODS)
@pytest.mark.filterwarnings("ignore:noise_sd is at its lower limit")
def test_a_weight_of_two_repeats_the_row(likelihood):
    rows, weights = twins.simulate(likelihood), np.arange(60) % 3
    model = mtl.Model(mtl.SharedComponent(), likelihood)
    weighted = model.fit(rows.tasks(weights=weights))
    repeated = model.fit(rows.take(np.repeat(np.arange(60), weights)).tasks())
    assert_allclose(predictions(weighted), predictions(repeated), atol=5e-3)
    assert weighted.log_evidence == pytest.approx(repeated.log_evidence, abs=0.05)


@given(
    st.sampled_from([sparse.csr_matrix, sparse.csc_array, sparse.coo_array, sparse.lil_array]),
    st.sampled_from([np.uint8, np.int64, np.float32, bool]),
    st.integers(0, 100),
)
def test_any_sparse_format_reads_as_its_dense_form(kind, dtype, seed):
    counts = np.random.default_rng(seed).poisson(0.3, (6, 5)).astype(dtype)
    design = data_of(mtl.Tasks(kind(counts), np.arange(6), [0, 1] * 3)).table.design
    assert sparse.issparse(design)
    assert_array_equal(design.toarray(), np.c_[np.ones(6), counts])


def test_a_fit_with_no_noise_left_warns():
    with pytest.warns(UserWarning, match="noise_sd is at its lower limit"):
        MODEL.fit(ROWS.tasks(weights=np.full(60, 2)))


def test_repeated_entries_add_up_and_the_input_is_left_alone():
    X = sparse.csr_array(([1.0, 2.0, 0.0], [1, 1, 0], [0, 2, 3]), (2, 2))
    assert_array_equal(
        data_of(mtl.Tasks(X, [0, 1], 0)).table.design.toarray(), [[1, 0, 3], [1, 0, 0]]
    )
    assert_array_equal(X.data, [1, 2, 0])


def test_missing_values_drop_their_rows():
    X = ROWS.X.tolil()
    X[3, 7] = np.nan
    with pytest.warns(UserWarning, match=r"Dropped 1 row of 60 with missing values \(x7: 1\)"):
        fit = MODEL.fit(mtl.Tasks(X, ROWS.y, ROWS.task))
    assert fit.coef.equals(MODEL.fit(ROWS.take(np.arange(60) != 3).tasks()).coef)
    assert_array_equal(np.isnan(fit.predict(X, task=ROWS.task)), np.arange(60) == 3)
    assert np.isnan(fit.predict(X[[3]], task=0)).all()
    with pytest.raises(ValueError, match="must have 120 columns"):
        predictions(fit, NEW.X[:, 1:])


def test_dense_and_sparse_are_interchangeable():
    model = mtl.Model(mtl.Noisy("diagonal"), mtl.Gaussian())
    fits = [model.fit(mtl.Tasks(X, ROWS.y, ROWS.task)) for X in (ROWS.X, ROWS.X.toarray())]
    for fit, X in zip(fits, (NEW.X.toarray(), NEW.X), strict=True):
        assert_allclose(predictions(fit, X), predictions(fits[0]), atol=1e-6)
        adapted = fit.adapt(X, NEW.y, task=NEW.task)
        assert_allclose(adapted.coef, fits[0].adapt(NEW.X, NEW.y, task=NEW.task).coef, atol=1e-6)


def test_dense_columns_are_standardised():
    rng = np.random.default_rng(0)
    X, new = (rng.normal(rows.X.toarray()[:, :-1], 0.1) for rows in (ROWS, NEW))
    gain, shift = np.geomspace(1e-3, 1e7, 119), np.arange(119.0)
    plain, moved = (MODEL.fit(mtl.Tasks(x, ROWS.y, ROWS.task)) for x in (X, (X + shift) * gain))
    assert_allclose(predictions(moved, (new + shift) * gain), predictions(plain, new), atol=1e-5)
    assert moved.top_features().equals(plain.top_features())
    at_zero = moved.predict_interval(np.zeros((1, 119)), 0.6826895, "mean", task=2).iloc[0]
    assert_allclose(at_zero["upper"] - at_zero["median"], moved.coef_sd.loc[2, "Intercept"], 1e-5)


@each("engine", [mtl.EM(), mtl.MAP()])
def test_common_terms_and_offsets(engine):
    rng = np.random.default_rng(1)
    z, offset = pd.DataFrame({"year": rng.normal(2000, 5, 60)}), rng.normal(0, 9, 60)
    tasks = mtl.Tasks(ROWS.X, ROWS.y + 2 * z["year"] + offset, ROWS.task, common=z, offset=offset)
    fit = mtl.Model(mtl.Subspace(1), mtl.Gaussian()).fit(tasks, engine)
    assert fit.population.loc["year", "mean"] == pytest.approx(2, abs=0.1)
    assert fit.shared["common"].item() == pytest.approx(fit.population.loc["year", "mean"])
    expected = twins.expanded(ROWS, 4) @ fit.coef.values.ravel() + offset
    expected += z["year"] * fit.shared["common"].item()
    assert_allclose(
        fit.predict(ROWS.X, task=ROWS.task, common=z, offset=offset), expected, atol=1e-6
    )
    with pytest.warns(UserWarning, match="collinear or constant: 'year', 'age'"):
        MODEL.fit(ROWS.tasks(common=z.assign(age=2030 - z["year"])), engine)


@pytest.mark.parametrize("most_work", [0, 1e12])
def test_a_shared_design_is_the_long_form_stored_once(most_work, monkeypatch):
    monkeypatch.setattr(route, "_MOST_WORK", most_work)
    rng = np.random.default_rng(0)
    Y = rng.normal(ROWS.X @ twins.coefficients(rng, 5).T, 0.5)
    Y[rng.random(Y.shape) < 0.3], Y[:, 4] = np.nan, np.nan
    scales = {"mean_scale": 0.2, "slope_scale": 0.2, "intercept_scale": 0.3, "noise_sd": 0.5}
    model, tasks = (
        mtl.Model(mtl.SharedComponent(), mtl.Gaussian(), scales),
        mtl.Tasks.from_multioutput(ROWS.X, Y),
    )
    fit, (row, task) = model.fit(tasks), np.nonzero(~np.isnan(Y))
    long = model.fit(mtl.Tasks(ROWS.X[row], Y[row, task], task))
    assert data_of(tasks).table.design.nnz == ROWS.X.nnz + 60
    assert_allclose(fit.coef[:4], long.coef, atol=1e-6)
    assert_allclose(
        fit.predict(NEW.X)[:, 4], long.predict(NEW.X, task=4, new_tasks="prior"), atol=1e-6
    )
    more = fit.adapt(ROWS.X, pd.DataFrame({9: Y[:, 1]}))
    assert_allclose(more.coef.loc[9], fit.coef.loc[1], atol=1e-6)


@each("prior", twins.PRIORS)
def test_hard_tasks(prior):
    """One task has one row, one has one class, and one has only empty documents."""
    rows = twins.simulate(mtl.Bernoulli())
    X = sparse.diags_array(1.0 * (rows.task != 2)) @ rows.X
    task = np.where(np.arange(60) == 0, 9, rows.task)
    fit = mtl.Model(prior, mtl.Bernoulli()).fit(mtl.Tasks(X, np.where(task == 1, 1, rows.y), task))
    assert np.isfinite(fit.coef_sd.values).all()
    assert fit.predict(X[task == 1], task=1).mean() > 0.5
    alone = mtl.Model(prior, mtl.Bernoulli()).fit(mtl.Tasks(rows.X, rows.y, "only"))
    assert ((alone.predict(rows.X, task="only") > 0.5) == rows.y).mean() > 0.8


def test_arviz_and_comparison():
    fit = MODEL.fit(ROWS.tasks())
    data = fit.to_arviz()
    assert data["posterior"]["coef"].shape == (4, 250, 4, 121)
    assert data["log_likelihood"]["y"].shape == (4, 250, 60)
    with pytest.raises(ValueError, match="no prior draws"):
        fit.to_arviz(prior=True)
    assert_allclose(mtl.compare_posteriors(fit, fit).table["sd_ratio"], 1)


def huge(rng, rows=300, features=50_000):
    X = sparse.random_array((rows, features), density=5e-4, rng=rng, format="csr")
    return X, rng.integers(2, size=rows), np.arange(rows) % 3


@each("engine", [mtl.EM(), mtl.MAP()])
@pytest.mark.slow
def test_fifty_thousand_features_are_never_dense(engine):
    X, y, task = huge(np.random.default_rng(0))
    tracemalloc.start()
    try:
        model = mtl.Model(mtl.SparseSources(2), mtl.Gaussian())
        fit = model.fit(mtl.Tasks(X, y, task), engine)
        fit.adapt(X[:50], y[:50], task=3).predict(X, task=task + 1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * X.shape[0] * X.shape[1] / 2


@pytest.mark.parametrize(
    ("prior", "likelihood", "engine"),
    [
        (mtl.Noisy(), mtl.Gaussian(), mtl.EM()),
        (mtl.Noisy(), mtl.Bernoulli(), mtl.MAP()),
        (mtl.Clusters(2), mtl.Gaussian(), mtl.EM()),
        (mtl.Pooled(), mtl.Ordinal(), mtl.EM()),
        (mtl.Pooled(), mtl.Gaussian(), mtl.NUTS()),
    ],
)
def test_a_full_covariance_is_refused_at_once(prior, likelihood, engine, compilations):
    tasks, before = mtl.Tasks(*huge(np.random.default_rng(0))), len(compilations)
    with pytest.raises(
        ValueError, match=r'50,001 varying terms would need about [\d,]+ GB.*Noisy\("diagonal"\)'
    ):
        mtl.Model(prior, likelihood).fit(tasks, engine)
    assert len(compilations) == before


def test_other_refusals():
    X, y, task = huge(np.random.default_rng(0), 6000)
    with pytest.raises(ValueError, match=r"6,000 tasks with 50,001 terms would need about \d+ GB"):
        MODEL.fit(mtl.Tasks(X, y, np.arange(6000)))
    with pytest.raises(ValueError, match=r"NumPyro model with 50,001 varying terms"):
        MODEL.simulate(mtl.Tasks(X, y, task))
    with pytest.raises(ValueError, match=r"never reads space\.covariates"):
        MODEL.fit(ROWS.tasks(covariates=pd.DataFrame({"size": range(4)})))
    with pytest.raises(ValueError, match="of must be one of"):
        MODEL.fit(ROWS.tasks()).top_features(of="all")


def test_top_features_part_the_shared_from_the_own():
    rng = np.random.default_rng(0)
    coef = 3 * np.eye(4, 120, 1) + 4 * np.eye(1, 120)
    rows = twins.simulate(rows=60, coef=coef, density=0.5)
    model = mtl.Model(mtl.SharedComponent("laplace", "laplace"), mtl.Gaussian())
    fit = model.fit(rows.tasks(features=[f"w{i}" for i in rng.permutation(120)]), mtl.MAP())
    names = list(fit.coef.columns[1:6])
    assert list(fit.top_features().loc[1]) == names
    assert list(fit.top_features(of="coef").loc[1]) == names[:1] * 5
    assert fit.top_features(500).iloc[-1].isna().all()
