"""A faulty choice set is refused or dropped whole, before any fitting."""

import numpy as np
import pandas as pd
import pytest
from choices import CHOICE, CLASS, choice_tasks, simulate_choices, simulate_classes

import mtl_ppl as mtl
from mtl_ppl.binding import bind

FRAME, CLASSES = simulate_choices(), simulate_classes()
IS_FIRST = (FRAME.g == 3) & (FRAME.trip == 1)
IS_RIVAL = FRAME.index == FRAME.index[IS_FIRST & ~FRAME.y][0]


def table_of(tasks, likelihood=None):
    return bind(mtl.Model(mtl.Noisy(), likelihood or mtl.DiscreteChoice()), tasks).table


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME.assign(y=FRAME.y & ~IS_FIRST), "no chosen row in 1 set, such as set 1 of task 3"),
        (FRAME.assign(y=FRAME.y | IS_RIVAL), "several chosen rows in 1 set"),
        (pd.concat([FRAME, FRAME]), "no row is repeated"),
        (FRAME.assign(y=FRAME.y + 1), "whether it was chosen"),
        (FRAME.assign(trip=FRAME.trip.mask(IS_RIVAL)), "'trip' is missing in 1 row"),
        (FRAME.assign(g=FRAME.g.mask(IS_RIVAL)), "'g' is missing in 1 row"),
        (FRAME.assign(trip=FRAME.index), "Every choice set has one row"),
    ],
    ids=["none", "two", "repeated", "coded", "no set", "no task", "singles"],
)
def test_faulty_sets_are_refused(frame, message):
    with pytest.raises(ValueError, match=message):
        choice_tasks(frame)


def test_a_set_has_one_weight():
    with pytest.raises(ValueError, match="weight"):
        choice_tasks(FRAME, weights=1.0 + IS_RIVAL, weight_type="frequency")


@pytest.mark.parametrize("column", ["x1", "z", "y"])
def test_a_set_with_a_missing_value_is_dropped_whole(column):
    with pytest.warns(UserWarning, match="choice set"):
        tasks = choice_tasks(FRAME.assign(**{column: FRAME[column].astype(float).mask(IS_RIVAL)}))
    ours, clean = table_of(tasks), table_of(choice_tasks(FRAME[~IS_FIRST]))
    np.testing.assert_array_equal(ours.design, clean.design)
    np.testing.assert_array_equal(ours.alternatives.sizes, clean.alternatives.sizes)


@pytest.mark.parametrize("marks", [(0, 1), (0.0, 1.0), ("no", "yes"), ("FALSE", "TRUE")])
def test_any_usual_mark_of_the_chosen_row_will_do(marks):
    ours = table_of(choice_tasks(FRAME.assign(y=np.array(marks)[FRAME.y.astype(int)])))
    np.testing.assert_array_equal(ours.y, table_of(choice_tasks(FRAME)).y)


def test_arrays_are_read_as_a_frame_is():
    tasks = mtl.Tasks(
        FRAME[["x1", "x2"]], FRAME.y, task=FRAME.g, common=FRAME[["z"]], choice_set=FRAME.trip
    )
    ours, theirs = table_of(tasks), table_of(choice_tasks(FRAME))
    np.testing.assert_array_equal(ours.design, theirs.design)
    np.testing.assert_array_equal(ours.y, theirs.y)


@pytest.mark.parametrize("formula", ["y ~ f + (f | g)", "y ~ 0 + f + (0 + f | g)"])
def test_a_factor_loses_a_level_to_the_intercept_that_cancels(formula):
    frame = FRAME.assign(f=np.resize(list("abc"), len(FRAME)))
    assert choice_tasks(frame, formula).num_features == 2


@pytest.mark.parametrize(
    ("likelihood", "tasks", "message"),
    [
        (mtl.Bernoulli(), choice_tasks(FRAME), r"DiscreteChoice\(\)"),
        (mtl.DiscreteChoice(), mtl.Tasks.from_formula(CHOICE, FRAME), "choice_set="),
        (mtl.DiscreteChoice(), choice_tasks(FRAME, "y ~ x1 + (1 | g)"), "cancels"),
        (mtl.Categorical(), mtl.Tasks.from_formula("z ~ (x | g)", CLASSES), r"Gaussian\(\)"),
        (mtl.Categorical(), mtl.Tasks.from_formula(CLASS, CLASSES, offset="z"), "no offset"),
        (mtl.Categorical(["bus", "car", "van"]), mtl.Tasks.from_formula(CLASS, CLASSES), "train"),
    ],
    ids=["sets", "no sets", "intercept", "measured", "offset", "levels"],
)
def test_a_likelihood_refuses_data_that_is_not_its_kind(likelihood, tasks, message):
    with pytest.raises(ValueError, match=message):
        table_of(tasks, likelihood)


def test_kernel_features_do_not_vary_if_the_bar_has_only_an_intercept():
    model = mtl.Model(mtl.ProcessClusters(2), mtl.DiscreteChoice())
    with pytest.raises(ValueError, match="cancels"):
        model.simulate(choice_tasks(FRAME, "y ~ x1 + (1 | g)"))


@pytest.mark.slow
def test_a_prior_can_be_checked_on_choices():
    report = mtl.check_prior(mtl.Noisy(), choice_tasks(FRAME))
    assert report["E-step"] == "exact"
    assert report["EM"].startswith("converged")
