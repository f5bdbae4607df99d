"""Trials and ordered task labels, as the readers find them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from mtl_ppl.data.arrays import ArrayReader, MultiOutputReader
from mtl_ppl.data.formula import FormulaReader
from mtl_ppl.data.layout import lay_out
from mtl_ppl.data.table import Given, Purpose
from mtl_ppl.data.units import Units

PLAIN, CBIND = "y ~ x + (1 | g)", "cbind(y, n - y) ~ x + (1 | g)"


@pytest.fixture
def frame():
    return pd.DataFrame(
        {"y": [1, 0, 4, 2, 0], "n": [3, 5, 4, 9, 0], "x": [0.1, 2, 3, 1, 4], "g": list("babab")},
        index=[7, 3, 3, 1, 0],
    )


def read_arrays(frame, trials):
    given = Given(frame[["x"]], frame.y, frame.g, trials=trials)
    reader = ArrayReader.learn(given, True, None)
    return reader, reader.read(given, Purpose.FIT)


WAYS = {
    "cbind": lambda frame: FormulaReader.learn(CBIND, Given(frame)),
    "column": lambda frame: FormulaReader.learn(PLAIN, Given(frame, trials="n")),
    "array": lambda frame: FormulaReader.learn(PLAIN, Given(frame, trials=frame.n.to_numpy())),
    "arrays": lambda frame: read_arrays(frame, frame.n),
}


@pytest.mark.parametrize("way", WAYS)
def test_trials_stay_with_their_rows(frame, way):
    _, table = WAYS[way](frame)
    assert_array_equal(table.trials, frame.n)
    rows = lay_out(table, table.y.to_numpy(float), Units.identity(2), compiled=True)
    used = rows.weights > 0
    assert sorted(zip(rows.y[used], rows.trials[used], strict=True)) == sorted(
        zip(frame.y, frame.n, strict=True)
    )
    assert not rows.trials[~used].any()


@pytest.mark.parametrize("way", WAYS)
def test_rows_with_missing_trials_are_dropped(frame, way):
    with pytest.warns(UserWarning, match=r"Dropped 1 row of 5 .*(n|trials): 1"):
        _, table = WAYS[way](frame.assign(n=[3, np.nan, 4, 9, 0]))
    assert_array_equal(table.trials, [3, 4, 9, 0])
    assert_array_equal(table.y, [1, 4, 2, 0])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("wrong", [-1, 5.5])
def test_trials_must_be_counts(frame, way, wrong):
    with pytest.raises(ValueError, match=f"must be counts.* 1 row, such as {wrong}"):
        WAYS[way](frame.assign(n=[3, wrong, 4, 9, 0]))


@pytest.mark.parametrize("way", ["cbind", "column"])
def test_prediction_uses_the_trials_that_it_finds_and_needs_none(frame, way):
    reader, _ = WAYS[way](frame)
    gap = reader.read(Given(frame.assign(n=[3, np.nan, 4, 9, 0])), Purpose.PREDICT)
    assert_array_equal(gap.trials, [3, np.nan, 4, 9, 0])
    assert reader.read(Given(frame[["x", "g"]]), Purpose.PREDICT).trials is None
    assert reader.read(Given(frame.assign(n="?")), Purpose.PREDICT).trials is None
    assert_array_equal(reader.read(Given(frame, trials=20), Purpose.PREDICT).trials, [20] * 5)
    assert_array_equal(reader.read(Given(frame[::-1]), Purpose.SCORE).trials, frame.n[::-1])


def test_trials_given_as_an_array_are_asked_for_again(frame):
    new = {"array": Given(frame), "arrays": Given(frame[["x"]], frame.y, frame.g)}
    for way, given in new.items():
        reader, _ = WAYS[way](frame)
        assert reader.read(given, Purpose.PREDICT).trials is None
        with pytest.raises(ValueError, match="built with trials="):
            reader.read(given, Purpose.SCORE)


def test_trials_that_would_be_ignored_are_refused(frame):
    with pytest.raises(ValueError, match=r"cbind\(\) already gives"):
        FormulaReader.learn(CBIND, Given(frame, trials="n"))
    with pytest.raises(ValueError, match="built without"):
        FormulaReader.learn(PLAIN, Given(frame))[0].read(Given(frame, trials=3), Purpose.SCORE)
    with pytest.raises(ValueError, match="built without"):
        read_arrays(frame, None)[0].read(Given(frame.x, frame.y, frame.g, trials=3), Purpose.FIT)


@pytest.mark.parametrize("ordered", [True, False])
def test_ordered_labels_keep_their_unused_levels(frame, ordered):
    frame = frame.assign(g=pd.Categorical(frame.g, list("bca"), ordered))
    outputs = Given(frame.x, pd.DataFrame(np.eye(5, 2), frame.index, frame.g.array[:2]))
    tables = [way(frame)[1] for way in WAYS.values()]
    tables.append(MultiOutputReader.learn(outputs, True, None).read(outputs, Purpose.FIT))
    for table in tables:
        assert list(table.labels) == ["b", "a"]
        assert list(table.levels) == list("bca") if ordered else table.levels is None
    assert FormulaReader.learn("y ~ (1 | g:n)", Given(frame))[1].levels is None
