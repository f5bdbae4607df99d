"""The wide solver on many rows of correlated features, where it holds terms × terms matrices."""

import numpy as np
import pytest
import saved
import wide_twins as twins
from numpy.testing import assert_allclose
from scipy import sparse

import mtl_ppl as mtl
from mtl_ppl.solvers.wide import route
from mtl_ppl.solvers.wide.diagonal_form import DiagonalForm
from mtl_ppl.solvers.wide.dual_form import RowForm
from mtl_ppl.solvers.wide.layout import TaskLayout
from mtl_ppl.solvers.wide.term_form import TermForm

MODEL = mtl.Model(mtl.SharedComponent(), mtl.Gaussian())


def correlated(rng, rows, features=120, correlation=0.8):
    own = rng.normal(size=(rows, features))
    return correlation**0.5 * rng.normal(size=(rows, 1)) + (1 - correlation) ** 0.5 * own


def simulate(likelihood=None, sizes=(130, 20, 12, 9), seed=0):
    """Return a task with more rows than terms and three with fewer. One feature is never used."""
    rng, task = np.random.default_rng(seed), np.repeat(np.arange(4), sizes)
    X = correlated(rng, len(task)) * (np.arange(120) < 119)
    y = rng.normal((X * twins.coefficients(np.random.default_rng(0))[task]).sum(axis=1) / 2)
    return twins.Rows(X, y > 0 if likelihood == mtl.Bernoulli() else y, task)


@pytest.fixture
def by_terms(monkeypatch):
    return lambda: monkeypatch.setattr(route, "_work_by_rows", lambda *_: np.inf)


@pytest.mark.parametrize(
    ("prior", "likelihood"),
    [
        (mtl.SharedComponent(), mtl.Gaussian()),
        (mtl.SharedComponent("laplace", "laplace"), mtl.Bernoulli()),
        pytest.param(mtl.Subspace(2), mtl.Gaussian(), marks=pytest.mark.slow),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore:EM did not converge")
def test_the_two_exact_forms_take_the_same_steps(prior, likelihood, by_terms):
    rows, new = simulate(likelihood), simulate(likelihood, [3] * 4, seed=1)
    new = new._replace(X=new.X + 0.1, task=new.task + 1)

    def results():
        fit = mtl.Model(prior, likelihood).fit(rows.tasks(), mtl.EM(max_steps=3))
        fits = fit, fit.adapt(new.X, new.y, task=new.task)
        return fit, [saved.results(each, new.X[::-1], new.y, task=new.task) for each in fits]

    by_rows, expected = results()
    by_terms()
    fit, found = results()
    assert_allclose(fit.history, by_rows.history, rtol=1e-6)
    for ours, theirs in zip(found, expected, strict=True):
        saved.assert_same_results(ours, theirs, 1e-4)
    draws = fit.draws(2000)["coef"]
    assert_allclose(draws.std("draw"), fit.coef_sd, rtol=0.1)
    # The sum of the slopes is what these rows determine best.
    total = [each.draws(2000)["coef"].sum("feature").std("draw") for each in (fit, by_rows)]
    assert_allclose(*total, rtol=0.1)


def test_intervals_cover_on_many_rows_of_correlated_features():
    rng, task = np.random.default_rng(0), np.arange(2000) % 20
    coef = twins.coefficients(rng, 20)
    X, new = correlated(rng, 2000), correlated(rng, 2000)
    y = rng.normal((X * coef[task]).sum(axis=1))
    fit = MODEL.fit(mtl.Tasks(X, y, task))
    assert "log evidence = " in repr(fit)
    interval, truth = fit.predict_interval(new, task=task, of="mean"), (new * coef[task]).sum(1)
    assert 0.87 < ((interval["lower"] < truth) & (truth < interval["upper"])).mean() < 0.93
    assert fit.shared["noise_sd"] == pytest.approx(1, rel=0.07)
    assert fit.shared["slope_scale"] * np.std(y) == pytest.approx(0.175, rel=0.1)


@pytest.mark.parametrize(
    ("correlation", "density", "most_work", "expected"),
    [
        (0.8, 1.0, 1e12, (RowForm, False)),
        (0.8, 1.0, 3e10, (TermForm, False)),
        (0.0, 0.02, 3e10, (RowForm, False)),
        (0.0, 1.0, 1e9, (TermForm, False)),
        (0.0, 1.0, 1e7, (DiagonalForm, False)),
        (0.1, 1.0, 1e7, (TermForm, False)),
        (0.8, 1.0, 1e5, (DiagonalForm, True)),
        (0.0, 0.02, 1e9, (DiagonalForm, False)),
    ],
)
@pytest.mark.parametrize("stored", [np.asarray, sparse.csr_array])
def test_correlated_features_are_allowed_more_work(
    correlation, density, most_work, expected, stored, monkeypatch
):
    monkeypatch.setattr(route, "_MOST_WORK", most_work)
    rng, zeros = np.random.default_rng(0), np.zeros(1000)
    X = correlated(rng, 1000, correlation=correlation) * (rng.random((1000, 120)) < density)
    row = np.arange(1000)
    rows = route.SparseRows(stored(X), row, row % 4, zeros, zeros, zeros, None, 4)
    layers = route.Layers(route.LayerPrior.NORMAL, route.LayerPrior.NORMAL)
    assert route.route_of(TaskLayout(rows, np.full(120, True)), layers, 1, True) == expected


def test_a_file_has_the_same_covariance_but_not_the_rows(by_terms):
    by_terms()
    rows, new = simulate(), simulate(sizes=[5] * 4, seed=1)
    fit = MODEL.fit(rows.tasks()).adapt(new.X, new.y, task=new.task + 2)
    loaded = saved.reloaded(saved.reloaded(fit, rows=False), rows=False)
    ours, theirs = (saved.results(x, rows.X[::9], rows.y[::9], task=2) for x in (loaded, fit))
    saved.assert_same_results(ours, theirs, 1e-7)
    saved.assert_survives(fit, new.X, new.y, task=new.task + 4, tolerance=1e-7)
    for root in mtl.fit.state_of(loaded).posterior.original.spread.roots.values():
        products = root @ root.T
        assert_allclose(products, np.diag(np.diagonal(products)), atol=1e-8 * products.max())


def test_rows_that_their_principal_axes_would_show_are_not_saved(by_terms, tmp_path):
    by_terms()
    rows = simulate()
    fit = MODEL.fit(rows._replace(X=1.0 * (rows.X > 0)).tasks())
    with pytest.raises(ValueError, match="would give training rows away"):
        fit.save(tmp_path / "fit.nc")
    loaded = saved.reloaded(fit, rows=False)
    assert not hasattr(mtl.fit.state_of(loaded).posterior.original.spread, "roots")
    assert_allclose(loaded.coef, fit.coef)
