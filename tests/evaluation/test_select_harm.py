"""The losses by which `select` checks its choice, and that choice on data with outlying rows."""

import numpy as np
import pandas as pd
import pytest
from examples import FORMULA, simulate
from scipy import special, stats
from sklearn import metrics

import mtl_ppl as mtl
from mtl_ppl.data.tasks import data_of
from mtl_ppl.evaluation.select import api
from mtl_ppl.evaluation.select.candidates import Candidate
from mtl_ppl.evaluation.validation.losses import loss_for, row_losses
from mtl_ppl.evaluation.validation.scores import standard_error
from mtl_ppl.evaluation.validation.splits import Splits
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.likelihoods.base import RowContext

ETA, Y, TRIALS = np.array([-1.0, 0.3, 2.0]), np.array([0.0, 1.0, 1.0]), np.array([4.0, 1.0, 9.0])
P = special.expit(ETA)
SATURATED = stats.binom.logpmf(Y, TRIALS, Y / TRIALS)


@pytest.fixture
def few_candidates(monkeypatch):
    """Return a `select` that tries only these priors, since each one has to be compiled."""

    def select(tasks, likelihood, *priors):
        def search(scorer, limits):
            for size, prior in enumerate(priors):
                scorer.score(Candidate(prior, size))

        monkeypatch.setattr(api, "search", search)
        return mtl.select(tasks, likelihood, progress=False)

    return select


@pytest.mark.parametrize(
    ("likelihood", "trials", "expected"),
    [
        (mtl.Gaussian(), None, metrics.mean_squared_error(Y, ETA)),
        (mtl.Gaussian(), TRIALS, np.mean(TRIALS * (Y - ETA) ** 2)),
        (mtl.Bernoulli(), None, metrics.log_loss(Y, P)),
        (mtl.Poisson(), None, metrics.mean_poisson_deviance(Y, np.exp(ETA))),
        (mtl.NegativeBinomial(), None, metrics.mean_poisson_deviance(Y, np.exp(ETA))),
        (mtl.Binomial(), TRIALS, 2 * np.mean(SATURATED - stats.binom.logpmf(Y, TRIALS, P))),
    ],
)
def test_each_response_has_its_usual_loss(likelihood, trials, expected):
    loss = loss_for(likelihood, likelihood.classes(pd.Series(Y)), Y)
    eta = NormalMixture(ETA[None], np.zeros((1, 3)), np.zeros((1, 3)))
    context = RowContext(params=None, trials=trials, local_stats=np.zeros((1, 3, 0)))
    assert row_losses(loss, likelihood, eta, context, Y).mean() == pytest.approx(expected)


def test_the_frequencies_of_a_table_of_counts_are_divided_among_the_folds():
    task, y = np.arange(200).repeat(2), np.tile([0, 1], 200)
    tasks = mtl.Tasks(np.ones((400, 1)), y, task, intercept=False, weights=np.full(400, 101))
    splits = Splits.of(tasks, "rows", 5, 0).each()
    held = np.array([101 * split.scored_share for split in splits])
    np.testing.assert_allclose(held.sum(axis=0), 101)
    # As in a sample of single rows, the count in a fold is binomial.
    assert held.std() == pytest.approx(stats.binom.std(100, 0.2), rel=0.1)
    np.testing.assert_allclose(data_of(splits[0].training(tasks)).table.weights, 101 - held[0])


def test_a_frequency_counts_as_its_copies_in_a_standard_error():
    values, copies = np.array([0.3, -1.0, 2.0]), np.array([5, 1, 3])
    expected = copies.sum() * stats.sem(values.repeat(copies))
    assert standard_error(values * copies, copies) == pytest.approx(expected)


def test_the_loss_is_that_of_refits_to_the_other_rows(few_candidates):
    frame = simulate()
    tasks = mtl.Tasks.from_formula(FORMULA, frame)
    errors = []
    for _, held in frame.groupby(Splits.of(tasks, "rows", 5, 0).fold):
        weights = np.where(frame.index.isin(held.index), 1e-12, 1.0)
        rest = mtl.Tasks.from_formula(FORMULA, frame, weights=weights, weight_type="frequency")
        fit = mtl.Model(mtl.Noisy(), mtl.Gaussian()).fit(rest, progress=False)
        errors.extend(fit.predict(held) - held["y"])
    board = few_candidates(tasks, mtl.Gaussian(), mtl.Noisy()).leaderboard
    assert board.at["Noisy()", "loss"] == pytest.approx(np.mean(np.square(errors)), rel=1e-3)


@pytest.mark.slow
def test_outlying_rows_are_not_taken_for_odd_tasks(few_candidates):
    rng = np.random.default_rng(0)
    coef, task = rng.normal(0.3, [0.4, 0.1, 0.1, 0.1], (500, 4)), np.arange(12_000) % 500
    x = rng.normal(size=(12_000, 3))
    y = rng.normal(coef[task, 0] + (x * coef[task, 1:]).sum(axis=1), 0.25)
    y -= 3 * (rng.random(12_000) < 0.01)
    tasks = mtl.Tasks(x[:2000], y[:2000], task[:2000])
    choice = few_candidates(tasks, mtl.Gaussian(), mtl.Noisy(), mtl.Clusters(2))
    clusters = mtl.Model(mtl.Clusters(2), mtl.Gaussian()).fit(tasks, progress=False)
    chosen_error, clusters_error = (
        metrics.mean_squared_error(y[2000:], fit.predict(x[2000:], task=task[2000:]))
        for fit in (choice.best, clusters)
    )
    assert choice.leaderboard.index[0] == "Clusters(2)"
    assert chosen_error < 0.5 * clusters_error
    assert "outlying rows" in choice.noise
