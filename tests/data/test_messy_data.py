"""Data as people have it gives the fit of clean data, under every prior and engine."""

import datetime
import uuid

import examples
import numpy as np
import pandas as pd
import pytest
import saved
import tables
from examples import ENGINES, LIKELIHOODS, MAIN_PRIORS, assert_same_fit, each
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal

import mtl_ppl as mtl

pytestmark = pytest.mark.usefixtures("normal_bound")

LABELS = {
    "strings": lambda g: g.map("task {:02d}".format),
    "gaps": lambda g: 7 * g - 30,
    "floats": lambda g: g.astype(float),
    "unused levels": lambda g: pd.Categorical(g, range(-3, 20)),
    "timestamps": lambda g: pd.Timestamp("2024-01-01") + pd.to_timedelta(g, unit="D"),
    "dates": lambda g: g.map(lambda day: datetime.date(2024, 1, 1 + day)),
    "identifiers": lambda g: g.map(lambda number: uuid.UUID(int=number)),
    "intervals": lambda g: pd.cut(g, 12),
    "zoned in Arrow": lambda g: pd.to_datetime(g, utc=True).astype(
        "timestamp[ns, tz=UTC][pyarrow]"
    ),
}


@each("engine", ENGINES)
@each("prior", MAIN_PRIORS, slow=MAIN_PRIORS[1:])
@each("likelihood", LIKELIHOODS, slow=[mtl.Bernoulli()])
def test_clean_and_messy_data_agree(likelihood, prior, engine):
    """One fit meets every kind of mess at once, since sampling each apart would be slow."""
    frame = examples.simulate(likelihood)
    clean = examples.fit(frame, prior, likelihood, engine)

    def disguise(rows):
        rows = rows.assign(x1=rows["x1"] * 1e7, x2=rows["x2"] * 1e5 + 1.7e9, z=rows["z"] + 2020)
        y = rows["y"] + 1e9 if likelihood.has_units else np.array(["no", "yes"])[rows["y"]]
        return rows.assign(y=y, g=LABELS["strings"](rows["g"]), weight=1.0)

    rows = disguise(frame)
    junk = [rows[:1].assign(**{name: None}) for name in ("y", "x1", "g", "weight")]
    junk += [rows[:0].reindex([0]), rows[:1].assign(weight=0.0, g="ghost", x1=1e30)]
    rows = pd.concat([rows, *junk]).sample(frac=1, random_state=0)
    with pytest.warns(UserWarning, match="Dropped 5 rows of 146") as caught:
        messy = examples.fit(rows, prior, likelihood, engine, weights="weight")
    # pytest raises any other warning again, where the filters judge it.
    assert sum("Dropped" in str(warning.message) for warning in caught) == 1

    order = np.random.default_rng(0).permutation(len(frame))
    new = disguise(frame).iloc[order][["g", "z", "weight", "x2", "x1"]]
    interval = clean.predict_interval(frame, 0.68, of="mean").iloc[order]
    share = {mtl.EM: 1e-4, mtl.SVI: 0.1, mtl.NUTS: 0.2}[type(engine)]
    gap = messy.predict(new) - 1e9 * likelihood.has_units - clean.predict(frame)[order]
    assert (np.abs(gap) < share * (interval["upper"] - interval["lower"])).all()

    stranger = frame[-3:].assign(g=99)
    with pytest.warns(UserWarning, match="not seen 1 task: 99"):
        unseen = clean.predict_interval(stranger, of="mean")
    seen = clean.predict_interval(frame[-3:], of="mean")
    ratio = (unseen["upper"] - unseen["lower"]) / (seen["upper"] - seen["lower"])
    assert np.allclose(ratio, 1) if prior == mtl.Pooled() else (ratio > 1).all()


@settings(max_examples=60)
@given(tables.tables(), tables.spellings())
def test_any_ragged_table_written_any_way(table, spelling):
    tables.assert_spelling_does_not_matter(table, spelling)


@each("prior", MAIN_PRIORS)
@each("likelihood", LIKELIHOODS)
def test_weights_repeat_rows(likelihood, prior):
    frame = examples.simulate(likelihood)
    weights = np.ones(len(frame), int)
    weights[-30:-20], weights[-10:] = 2, 0
    weighted = examples.fit(frame, prior, likelihood, weights=weights)
    repeated = examples.fit(frame.loc[frame.index.repeat(weights)], prior, likelihood)
    assert_same_fit(weighted, repeated)
    assert weighted.log_evidence == pytest.approx(repeated.log_evidence)


@each("engine", ENGINES, slow=ENGINES[1:])
@each("likelihood", LIKELIHOODS)
def test_weights_repeat_rows_under_every_engine(likelihood, engine):
    frame = examples.simulate(likelihood)
    weights = np.where(frame["g"] > 8, 3, 1)
    weighted = examples.fit(frame, None, likelihood, engine, weights=weights)
    repeated = examples.fit(frame.loc[frame.index.repeat(weights)], None, likelihood, engine)
    assert_same_fit(weighted, repeated, engine)


@each("engine", ENGINES, slow=ENGINES[1:])
@each("likelihood", LIKELIHOODS)
def test_an_offset_is_a_common_term_of_known_size(likelihood, engine):
    frame = examples.simulate(likelihood).assign(known=lambda f: 0.5 * (f["z"] - f["z"].mean()))
    with_offset = examples.fit(frame, None, likelihood, engine, offset="known")
    plain = examples.fit(frame, None, likelihood, engine)
    gap = plain.population.loc["z", "mean"] - with_offset.population.loc["z", "mean"]
    assert gap == pytest.approx(0.5, abs=0.05)
    assert (
        np.abs(with_offset.predict(frame) - plain.predict(frame)).mean() < 0.03 * frame["y"].std()
    )
    with pytest.raises(ValueError, match="no column 'known'"):
        with_offset.predict(frame.drop(columns="known"))


def test_an_offset_given_as_an_array_is_needed_again():
    frame = examples.simulate()
    fit = examples.fit(frame, offset=frame["z"] ** 2)
    shifted = examples.fit(frame.assign(y=frame["y"] - frame["z"] ** 2))
    assert_allclose(fit.predict(frame, offset=5.0), shifted.predict(frame) + 5)
    with pytest.raises(ValueError, match="pass offset="):
        fit.predict(frame)


@pytest.mark.parametrize("relabel", LABELS.values(), ids=LABELS)
def test_labels_are_kept(relabel):
    frame = examples.simulate()
    clean, frame["g"] = examples.fit(frame), relabel(frame["g"])
    shuffled = frame.sample(frac=1, random_state=0).set_index(np.zeros(len(frame)))
    fit = examples.fit(shuffled)
    assert_same_fit(fit, clean)
    assert list(fit.coef.index) == list(frame["g"].unique())
    assert_allclose(fit.predict(frame[::-1]), clean.predict(examples.simulate())[::-1], atol=1e-6)
    assert fit.draws(2)["coef"].sel(task=fit.coef.index[3]).shape == (2, 3)
    known = saved.reloaded(fit).adapt(frame[-1:])
    pd.testing.assert_index_equal(known.coef.index, fit.coef.index)


def test_labels_follow_category_order():
    frame = examples.simulate()
    fit = examples.fit(frame.assign(g=pd.Categorical(frame["g"], range(11, -1, -1))))
    assert_allclose(fit.coef, examples.fit(frame).coef[::-1], atol=1e-6)


def test_labels_of_another_type_at_prediction():
    frame = examples.simulate()
    fit = examples.fit(frame)
    assert_array_equal(fit.predict(frame.astype({"g": float})), fit.predict(frame))
    with pytest.raises(ValueError, match=r"numbers \(int.*text \(str"):
        fit.predict(frame.astype({"g": str}))
    by_date = examples.fit(frame.assign(g=LABELS["dates"](frame["g"])))
    predicted = by_date.predict(frame.assign(g=LABELS["timestamps"](frame["g"])))
    assert_allclose(predicted, fit.predict(frame))


def test_lookalike_labels_are_kept_apart_with_a_warning():
    with pytest.warns(UserWarning, match="'Oak', 'oak '"):
        assert mtl.Tasks(np.arange(3.0), None, ["oak ", "Oak", "elm"]).num_tasks == 3
    with pytest.warns(UserWarning, match="task labels is blank"):
        assert mtl.Tasks(np.arange(3.0), None, [" ", "Oak", "elm"]).num_tasks == 3


@pytest.mark.parametrize(
    "classes", [(-1, 1), (False, True), ("no", "yes"), (1.0, 2.0)], ids=lambda c: str(c[1])
)
def test_codings_of_a_binary_response(classes):
    frame = examples.simulate(mtl.Bernoulli())
    coded = frame.assign(y=np.array(classes)[frame["y"]])
    fit, clean = (examples.fit(f, likelihood=mtl.Bernoulli()) for f in (coded, frame))
    assert_same_fit(fit, clean)
    assert f"Positive class: {classes[1]!r}" in repr(fit)
    positives = frame["y"] == 1
    assert_allclose(fit.log_predictive(coded[positives]), np.log(clean.predict(frame[positives])))
    with pytest.raises(ValueError, match="'maybe', but the fitted classes"):
        fit.adapt(coded.assign(y="maybe"))


def test_category_order_chooses_the_positive_class():
    frame = examples.simulate(mtl.Bernoulli())
    flipped = frame.assign(y=pd.Categorical(frame["y"], [1, 5, 0]))
    fit, clean = (examples.fit(f, likelihood=mtl.Bernoulli()) for f in (flipped, frame))
    assert_allclose(fit.predict(frame), 1 - clean.predict(frame), atol=1e-6)


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        (mtl.Bernoulli(), ["a", "b", "c", "a"] * 35, "has 3: 'a', 'b', 'c'"),
        (mtl.Bernoulli(), 1, "constant"),
        (mtl.Gaussian(), 2.5, "constant"),
        (mtl.Gaussian(), ["a", "b"] * 70, r"use Bernoulli\(\)"),
    ],
)
def test_responses_that_are_refused_before_any_work(likelihood, y, message, compilations):
    before = len(compilations)
    with pytest.raises(ValueError, match=message):
        examples.fit(examples.simulate().assign(y=y), mtl.Noisy("isotropic"), likelihood)
    assert len(compilations) == before


def test_incomplete_rows_predict_nan_in_place():
    frame = examples.simulate()
    fit, new = examples.fit(frame), frame[:5].astype({"g": float})
    new.loc[1, "x1"] = new.loc[3, "g"] = new.loc[4, "y"] = np.nan
    expected = fit.predict(frame[:5])
    expected[[1, 3]] = np.nan
    assert_allclose(fit.predict(new), expected)
    assert list(fit.predict_interval(new)["median"].isna()) == [0, 1, 0, 1, 0]
    assert list(np.isnan(fit.log_predictive(new))) == [0, 1, 0, 1, 1]
    assert np.isnan(fit.predict(frame[:2].assign(x1=None))).all()
    assert fit.predict(frame[:0]).shape == (0,)
