"""The gallery's priors on tasks of their own kind. `test_contract` has the rest."""

import inspect
import warnings
from pathlib import Path

import examples
import gallery
import nbformat
import numpy as np
import pandas as pd
import pytest
import saved
from gallery_engines import outside_intervals
from gallery_tasks import Simulated
from numpy.testing import assert_allclose

import mtl_ppl as mtl

ROOT = Path(__file__).parents[2]


def test_the_page_and_the_notebook_show_these_very_priors():
    notebook = nbformat.read(ROOT / "notebooks/gallery.ipynb", as_version=4)
    cells, page = (
        "\n".join(x.source for x in notebook.cells),
        (ROOT / "docs/gallery.md").read_text(),
    )
    for prior in gallery.GALLERY:
        _, body = inspect.getsource(prior).rstrip().split("\n", 1)
        assert body in page
        assert body in cells


def fitted(prior, engine=None):
    data = Simulated.of(prior.__name__, 150, 8, 4, seed=11)
    return data, mtl.Model(prior, mtl.Gaussian()).fit(data.tasks(), engine or mtl.EM())


@pytest.mark.exhaustive
@examples.each("prior", gallery.GALLERY)
def test_it_beats_the_zoo_on_tasks_of_its_kind(prior):
    data, fit = fitted(prior)
    rivals = [mtl.Noisy()]
    if prior is gallery.neural_decoder:
        rivals += [mtl.Subspace(rank) for rank in (1, 2, 3)]
    best = min(data.error(mtl.Model(x, mtl.Gaussian()).fit(data.tasks(False))) for x in rivals)
    assert data.error(fit) < (1.02 if prior is gallery.lkj else 0.97) * best


@pytest.mark.exhaustive
@examples.each("prior", gallery.GALLERY)
def test_every_engine_fits_it_and_they_agree(prior):
    (data, em), (_, svi), (_, nuts) = (fitted(prior, x) for x in (None, mtl.SVI(), mtl.NUTS()))
    missed, count = outside_intervals(em, nuts)
    assert len(missed) <= 0.1 * count, missed
    # The first task's rows once more, and the second's as those of a new task.
    rows, given = data.frame[:16].replace({"task": {1: 999}}), {}
    if data.covariates is not None:
        given["covariates"] = data.covariates.loc[[1]].set_axis([999])

    def interval_of_new_task(fit):
        return fit.predict_interval(rows[8:], 0.8, of="mean", new_tasks="prior", **given)

    expected = interval_of_new_task(nuts)
    for fit in (em, svi, nuts):
        assert data.error(fit) == pytest.approx(data.error(nuts), rel=0.1)
        errors = (interval_of_new_task(fit) - expected).abs().max(axis=1)
        assert (errors < 0.15 * (expected["upper"] - expected["lower"])).all()
        assert np.isfinite(fit.to_arviz().posterior["coef"]).all()
        saved.assert_survives(fit, rows, passed={"prior": prior}, **given)


@pytest.mark.slow
def test_a_gate_that_is_sure_of_every_task_adds_no_error_to_the_population():
    """The covariate gives each task's kind, so the model is a regression on that."""
    rng, kind = np.random.default_rng(0), np.arange(60) % 2
    task = np.repeat(np.arange(60), 8)
    frame = pd.DataFrame({"task": task, "y": rng.normal(rng.normal(6 * kind, 0.5)[task])})
    covariates = pd.DataFrame({"kind": kind * 1.0})
    tasks = mtl.Tasks.from_formula("y ~ 1 + (1 | task)", frame, covariates=covariates)
    sure = {"gate": np.array([[-10.0, 10.0]]), "bias": np.zeros(2)}
    fit = mtl.Model(gallery.gated_experts, mtl.Gaussian(), sure).fit(tasks)
    within_kinds = frame.groupby("task")["y"].mean().groupby(kind).var().mean()
    assert fit.population["sd"].item() == pytest.approx(np.sqrt(within_kinds / 60), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_nuts_gives_clusters_the_labels_that_em_does(seed):
    tasks = Simulated.of("gated_experts", 150, 8, 4, seed=11).tasks()
    model = mtl.Model(gallery.gated_experts, mtl.Gaussian())
    with warnings.catch_warnings(action="ignore"):  # so short a run does not converge
        nuts = model.fit(tasks, mtl.NUTS(warmup=50, draws=25), seed=seed)
    assert_allclose(nuts.shared["mean"], model.fit(tasks, seed=seed).shared["mean"], atol=0.1)
