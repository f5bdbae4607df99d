"""The search over the zoo, its rule for choosing, and its plot."""

import io

import numpy as np
import pandas as pd
import pytest
from examples import FORMULA, simulate
from matplotlib.figure import Figure

import mtl_ppl as mtl
from mtl_ppl.data.tasks import data_of
from mtl_ppl.evaluation.select import leaderboard, row_check
from mtl_ppl.evaluation.select.candidates import name_of
from mtl_ppl.evaluation.select.normality import least_gaussian
from mtl_ppl.evaluation.validation.scores import Scores

FRAME = simulate(sizes=[6] * 60)
INTERCEPTS = "varying intercepts"
NAMED = FRAME.assign(g="$_{" + FRAME["g"].astype(str))


@pytest.fixture
def scripted(monkeypatch):
    """Return a `select` whose candidates score as told per task, give or take some noise.

    `losses` gives a candidate's loss on held-out rows, by default 100, and its standard error.
    """

    def select(scores, frame=NAMED, losses=None, **settings):
        def spread_over_rows(validator, name, mean, sd):
            if isinstance(mean, Exception):
                raise mean
            task = data_of(validator.tasks).table.task
            noise = np.random.default_rng(list(name.encode())).normal(size=task.max() + 1)
            per_task = mean + sd * (noise - noise.mean()) / noise.std()
            return (per_task / np.bincount(task))[task]

        def score_folds(validator, model, bar, folds):
            name = name_of(model.prior)
            every = spread_over_rows(validator, name, scores.get(name, -50.0), sd=1)
            return Scores(every * (validator.splits.fold == folds.start), [[]])

        def score_rows(validator, model, bar):
            name = name_of(model.prior)
            loss, se = (losses or {}).get(name, (100, 0))
            return Scores(-spread_over_rows(validator, name, loss, se * 59**0.5), [])

        monkeypatch.setattr(leaderboard, "score_folds", score_folds)
        monkeypatch.setattr(row_check, "score_folds", score_rows)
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


@pytest.mark.parametrize(
    ("loss", "se", "verdict"),
    [(101, 0.5, None), (90, 6, None), (101, 1, "may be"), (96, 4, "may be"), (150, 40, "is")],
)
def test_another_prior_must_be_shown_to_predict_as_well(scripted, loss, se, verdict):
    name = "Noisy(covariance='diagonal')"
    result = scripted({name: 5.0, "Noisy()": 0.0}, losses={name: (loss, se)})
    row = result.leaderboard.loc[name]
    assert chosen(result) == ("Noisy()" if verdict else name)
    assert [row["loss"], row["excess"], row["excess_se"]] == pytest.approx(
        [loss / 6, loss - 100, se]
    )
    if verdict:
        assert f"{verdict} more than 2% above that of Noisy()" in row["note"]
        assert f"favour {name}. {row['note']}" in " ".join(repr(result).split())


@pytest.mark.parametrize(("se", "winner"), [(2, "Pooled()"), (12, "Noisy()")])
def test_a_baseline_that_predicts_better_wins_whatever_its_score(scripted, se, winner):
    assert chosen(scripted({"Noisy()": 0.0}, losses={"Pooled()": (95, se)})) == winner


@pytest.mark.slow
def test_varying_intercepts_alone_are_a_baseline_that_equals_the_formulas(scripted):
    result = scripted({"Noisy()": 0.0}, losses={"Noisy(covariance='isotropic')": (90, 2)})
    assert chosen(result) == INTERCEPTS
    tasks = mtl.Tasks.from_formula("y ~ x1 + x2 + z + (1 | g)", NAMED)
    expected = mtl.Model(mtl.Noisy(), mtl.Gaussian()).fit(tasks).predict(NAMED)
    np.testing.assert_allclose(result.best.predict(NAMED), expected, atol=1e-3)


def test_a_baseline_need_not_prove_that_it_is_harmless(scripted):
    assert chosen(scripted({"Pooled()": 0.0}, losses={"Pooled()": (101, 5)})) == "Pooled()"


def test_the_next_candidates_are_checked_in_turn_but_not_all(scripted):
    order = ["Subspace(1)", "RelevantDimensions()", "SparseBasis(1)", "Clusters(2)", "Noisy()"]
    scores = {name: -5.0 * place for place, name in enumerate(order)}
    losses = {order[0]: (120, 1), order[1]: (120, 1), order[2]: (120, 1)}
    result = scripted(scores, losses=losses)
    assert chosen(result) == "Noisy()"
    assert set(result.leaderboard["loss"].dropna().index) == {
        *order[:3],
        *("Noisy()", "Pooled()", "Independent()", INTERCEPTS),
    }
    left, _ = result.plot(Figure().subplots(1, 2))
    assert left.get_xlim()[0] < result.leaderboard.at["Noisy()", "difference"]
    result = scripted(scores | {"Pooled()": -7.0}, losses=losses | {order[1]: (OSError("full"), 0)})
    assert chosen(result) == "Pooled()"
    assert "OSError: full" in result.leaderboard.at[order[1], "note"]


def test_rows_that_are_alone_in_their_tasks_cannot_vouch_for_a_prior(scripted):
    frame = NAMED[~NAMED["g"].duplicated() | (FRAME["g"] < 3)]
    result = scripted({"Clusters(2)": 5.0, "Noisy()": 0.0}, frame)
    assert chosen(result) == "Noisy()"
    assert "Too few rows" in result.leaderboard.at["Clusters(2)", "note"]


def test_a_size_grows_while_it_gains(scripted):
    scores = {"Noisy()": 0, "Clusters(2)": -2.0, "Clusters(3)": 3.0}
    assert "Clusters(3)" not in scripted(scores).leaderboard.index
    scores |= {"Clusters(2)": 1.0, "Clusters(4)": 3.05, "Pooled()": 9.0}
    tried = scripted(scores).leaderboard.index
    assert {"Clusters(4)", "Clusters(3, tied=True)", "Independent()"} <= set(tried)
    assert "Clusters(5)" not in tried


MANY = simulate(sizes=[4] * 200).assign(g=lambda frame: "task " + frame["g"].astype(str))


def dropped(result):
    notes = result.leaderboard["note"]
    return set(notes.index[notes.str.startswith("Dropped after")])


def test_a_costly_candidate_is_dropped_only_if_far_behind_noisy(scripted):
    result = scripted({"Noisy()": 0.0, "Subspace(1)": -0.2, "Clusters(2)": -3.0}, MANY)
    board = result.leaderboard
    assert {"Clusters(2)", "Duplicated()"} <= dropped(result)
    assert dropped(result).isdisjoint(["Subspace(1)", "Pooled()", "RelevantDimensions()"])
    assert board.at["Subspace(1)", "score"] == pytest.approx(-0.2)
    assert board.at["Clusters(2)", "note"].startswith("Dropped after 1 of 5 folds")
    # Two scores that each have an sd of 1 are compared on 40 tasks.
    assert board.at["Clusters(2)", "se"] == pytest.approx((2 / 40) ** 0.5, rel=0.3)
    assert board.at["Clusters(2)", "score"] == pytest.approx(-3, abs=0.6)
    assert board["score"].is_monotonic_decreasing
    assert not dropped(scripted({"Noisy()": 0.0}, NAMED[FRAME["g"] < 25]))


def test_a_size_that_is_far_behind_grows_if_it_is_catching_up(scripted):
    sizes = {"SparseSources(1)": -9.0, "SparseSources(2)": -4.0, "SparseSources(3)": 2.0}
    result = scripted({"Noisy()": 0.0, "Subspace(1)": -9.0} | sizes, MANY)
    assert chosen(result) == "SparseSources(3)"
    assert {"SparseSources(1)", "SparseSources(2)"} <= dropped(result)


def test_dropped_candidates_are_finished_if_noisy_is_passed_over(scripted):
    losses = {"Noisy()": (120, 1), "Subspace(1)": (90, 1)}
    result = scripted({"Noisy()": 0.0, "Subspace(1)": -3.0}, MANY, losses)
    assert chosen(result) == "Subspace(1)"
    assert not dropped(result)
    assert result.leaderboard.at["Subspace(1)", "score"] == pytest.approx(-3)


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


@pytest.mark.slow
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
