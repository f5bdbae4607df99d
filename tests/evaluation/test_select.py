"""The search over the zoo, its rule for choosing, and its plot."""

import io

import numpy as np
import pandas as pd
import pytest
from examples import FORMULA, simulate
from matplotlib.figure import Figure

import mtl_ppl as mtl
from mtl_ppl.data.tasks import data_of
from mtl_ppl.evaluation.select import leaderboard
from mtl_ppl.evaluation.select.candidates import name_of
from mtl_ppl.evaluation.select.normality import least_gaussian
from mtl_ppl.evaluation.validation.scores import Scores

FRAME = simulate(sizes=[6] * 60)
NAMED = FRAME.assign(g="$_{" + FRAME["g"].astype(str))


@pytest.fixture
def scripted(monkeypatch):
    """Return a `select` whose candidates score as told per task, give or take some noise."""

    def select(scores, frame=NAMED, errors=None, **settings):
        def score_folds(validator, model, bar):
            name = name_of(model.prior)
            told = errors if errors and validator.by == "error" else scores
            if isinstance(score := told.get(name, -50.0), Exception):
                raise score
            noise = np.random.default_rng(list(name.encode())).normal(size=60)
            per_task = score + (noise - noise.mean()) / noise.std()
            return Scores(per_task[data_of(validator.tasks).table.task] / 6, [])

        monkeypatch.setattr(leaderboard, "score_folds", score_folds)
        tasks = mtl.Tasks.from_formula(FORMULA, frame)
        return mtl.select(tasks, mtl.Gaussian(), **{"progress": False} | settings)

    return select


def chosen(result):
    (name,) = result.leaderboard.index[result.leaderboard["chosen"]]
    return name


@pytest.mark.parametrize(("behind", "winner"), [(0.1, "Pooled()"), (0.3, "Noisy()")])
def test_the_simpler_model_wins_within_one_standard_error(scripted, behind, winner):
    result = scripted({"Noisy()": 0.0, "Pooled()": -behind})  # the standard error is about 0.18
    assert result.leaderboard.index[:2].tolist() == ["Noisy()", "Pooled()"]
    assert chosen(result) == winner
    assert repr(result).startswith(f"Chose {winner}")
    assert (result.best.coef.std().max() < 1e-9) == (winner == "Pooled()")


@pytest.mark.parametrize(("behind", "winner"), [(0.27, "Pooled()"), (0.5, "Noisy()")])
def test_a_close_baseline_wins_if_it_predicts_better(scripted, behind, winner):
    result = scripted({"Noisy()": 0.0, "Pooled()": -behind}, errors={"Pooled()": 0.0})
    assert chosen(result) == winner
    note = result.leaderboard.at["Pooled()", "note"]
    assert ("less error than Noisy()" in note) == (winner == "Pooled()")


def test_a_size_grows_while_it_gains(scripted):
    scores = {"Noisy()": 0, "Clusters(2)": -2.0, "Clusters(3)": 3.0}
    assert "Clusters(3)" not in scripted(scores).leaderboard.index
    scores |= {"Clusters(2)": 1.0, "Clusters(4)": 3.05, "Pooled()": 9.0}
    tried = scripted(scores).leaderboard.index
    assert {"Clusters(4)", "Clusters(3, tied=True)", "Independent()"} <= set(tried)
    assert "Clusters(5)" not in tried


def test_a_failed_candidate_is_recorded_and_drawn(scripted, capsys):
    with pytest.warns(UserWarning, match=r"failed.*Subspace\(1\)"):
        result = scripted({"Noisy()": 0.0, "Subspace(1)": MemoryError("no room")}, progress=True)
    assert "Select" in capsys.readouterr().err
    assert chosen(result) == "Noisy()"
    assert result.leaderboard.index[-1] == "Subspace(1)"
    assert np.isnan(result.leaderboard.at["Subspace(1)", "score"])
    assert "MemoryError: no room" in result.leaderboard.at["Subspace(1)", "note"]
    left, right = result.plot(Figure().subplots(1, 2))
    assert [label.get_text() for label in left.get_yticklabels()] == list(result.leaderboard.index)
    assert "failed" in [text.get_text() for text in left.texts]
    assert len(right.collections[-1].get_offsets()) == 60


def test_an_outlier_is_named_as_text(scripted):
    frame = NAMED.assign(y=NAMED["y"] + 60 * (FRAME["g"] == 7))
    _, right = scripted({"Noisy()": 0.0}, frame).plot(Figure().subplots(1, 2))
    assert right.texts[0].get_text() == "$_{7"
    right.figure.savefig(io.BytesIO())


def test_only_times_bring_in_evolving(scripted):
    def is_timed(frame, winner):
        result = scripted({winner: 0.0, "Noisy()": -9.0}, frame)
        assert ("later tasks" in repr(result)) == ("Evolving()" in result.leaderboard.index)
        return "later tasks" in repr(result)

    smooth = FRAME.assign(y=FRAME["y"] + 8 * np.sin(FRAME["g"] / 10))
    dated = FRAME.assign(g=pd.Timestamp("2020") + pd.to_timedelta(FRAME["g"], "D"))
    assert is_timed(dated, "Pooled()")
    assert is_timed(smooth, "Evolving()")
    assert not is_timed(smooth, "Pooled()")
    assert not is_timed(FRAME, "Evolving()")


def test_a_fault_in_the_data_is_raised_at_once():
    with pytest.raises(ValueError, match="two"):
        mtl.select(mtl.Tasks.from_formula(FORMULA, FRAME), mtl.Bernoulli())


@pytest.mark.parametrize("gap", [0, 12])
def test_the_least_gaussian_direction_shows_groups_and_only_groups(gap):
    frame = FRAME.assign(y=FRAME["y"] + gap * FRAME["x1"] * (FRAME["g"] % 2))
    fit = mtl.Model(mtl.Noisy(), mtl.Gaussian()).fit(mtl.Tasks.from_formula(FORMULA, frame))
    quantiles = least_gaussian(fit)
    projections = quantiles.projections
    outside = ((projections < quantiles.lower) | (projections > quantiles.upper)).mean()
    assert outside > 0.2 if gap else outside < 0.1
    assert (len(set(projections.index[:30] % 2)) == 1) == bool(gap)


@pytest.mark.slow
def test_select_finds_two_groups():
    rng, task = np.random.default_rng(0), np.arange(60).repeat(8)
    x, slope = rng.normal(size=(480, 1)), rng.normal(np.tile([-3, 3], 30), 0.6)
    tasks = mtl.Tasks(x, rng.normal(x[:, 0] * slope[task], 0.5), task, intercept=False)
    result = mtl.select(tasks, mtl.Gaussian(), progress=False)
    assert chosen(result).startswith("Clusters(2")
    assert result.leaderboard["score"].notna().all()
    members = result.best.local["membership"].values.argmax(axis=1)
    assert (members[::2] != members[1]).all()
    assert (members[1::2] == members[1]).all()
