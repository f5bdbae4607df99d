"""Polars frames, text that is not categories, and names that are not identifiers."""

import io
from html.parser import HTMLParser

import examples
import numpy as np
import pandas as pd
import polars as pl
import pytest
import saved
from corpora import events
from examples import FORMULA
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import mtl_ppl as mtl
from mtl_ppl.data.tasks import data_of
from mtl_ppl.unsupervised import LDA, NoveltyDetector

FRAME = examples.simulate()
POLARS = pl.from_pandas(FRAME)
MODEL = mtl.Model(mtl.Noisy(), mtl.Gaussian())


def test_polars_in_every_argument():
    rows = POLARS.with_columns(w=1 + pl.col("g") % 2, unused=pl.concat_list("x1", "z"))
    expected = examples.fit(FRAME, weights=1 + FRAME["g"] % 2).adapt(FRAME[:9]).predict(FRAME)
    fit = examples.fit(rows, weights=rows["w"])
    assert_array_equal(fit.adapt(rows[:9]).predict(rows[::-1])[::-1], expected)

    def given(rows):
        return {"task": rows["g"], "common": rows.select("z")}

    fit = MODEL.fit(mtl.Tasks(rows["x1", "x2"], rows["y"], weights=rows["w"], **given(rows)))
    fit = fit.adapt(rows[:9]["x1", "x2"], rows[:9]["y"], **given(rows[:9]))
    assert_allclose(fit.predict(rows["x2", "y", "x1"], **given(rows)), expected)
    outputs = mtl.Tasks.from_multioutput(rows["x1", "x2"], rows["z", "y"])
    assert (list(outputs.labels), outputs.features[1:]) == (["z", "y"], ("x1", "x2"))
    with pytest.raises(TypeError, match=r"lazy frame.*collect"):
        examples.fit(rows.lazy())


@pytest.mark.parametrize(
    "label",
    [
        pl.col("g") + 2**60,
        pl.col("g").cast(pl.Int128),
        pl.col("g").cast(pl.Date),
        pl.col("g").cast(pl.Datetime("ns", "Asia/Tokyo")),
        pl.col("g").cast(pl.Duration("ns")),
        pl.format("t{}", pl.col("g") + 10).cast(pl.Categorical),
        pl.col("g").cast(pl.String).cast(pl.Enum(list(map(str, range(20))))),
    ],
    ids=["long", "longer", "date", "zoned", "duration", "categorical", "enum"],
)
def test_polars_labels_with_a_gap_keep_their_tasks_apart_and_in_order(label):
    rows = pl.concat([POLARS[::-1], POLARS[:1].with_columns(g=None)]).with_columns(g=label)
    with pytest.warns(UserWarning, match=r"Dropped 1 row.*g: 1"):
        fit = examples.fit(rows)
    examples.assert_same_fit(fit, examples.fit(FRAME))


def test_the_first_row_of_a_polars_categorical_does_not_choose_the_positive_class():
    for answers in (["yes", "no", "no"], ["no", "yes", "no"]):
        tasks = mtl.Tasks([1, 2, 3], pl.Series(answers, dtype=pl.Categorical), 0)
        assert mtl.Bernoulli().classes(data_of(tasks).table.y) == ("no", "yes")


def test_polars_covariates_are_found_by_the_task_column():
    sizes = pd.DataFrame({"g": range(11, -1, -1), "size": np.arange(12.0) ** 2})
    ours, theirs = (
        data_of(mtl.Tasks.from_formula(FORMULA, FRAME, covariates=covariates)).context.covariates
        for covariates in (pl.from_pandas(sizes), sizes.set_index("g"))
    )
    pd.testing.assert_frame_equal(ours, theirs)
    with pytest.raises(ValueError, match="no column 'g'"):
        mtl.Tasks.from_formula(FORMULA, FRAME, covariates=pl.from_pandas(sizes[["size"]]))


def test_polars_counts():
    counts, labels = events(0, [5] * 4, words=30)
    frame = pd.DataFrame(counts).add_prefix("w")
    shuffled = pl.from_pandas(frame.iloc[:, ::-1])
    fit = LDA(2).fit(pl.from_pandas(frame))
    assert list(fit.topics) == list(frame)
    assert_array_equal(fit.transform(shuffled), LDA(2).fit(frame).transform(frame))
    ours = NoveltyDetector().fit(pl.from_pandas(frame), pl.Series(labels)).stream(shuffled)
    assert_array_equal(ours, NoveltyDetector().fit(frame, labels).stream(frame))


def with_text(values, term="z"):
    frame = FRAME.assign(z=np.resize(values, len(FRAME)))
    return mtl.Tasks.from_formula(f"y ~ {term} + (1 | g)", frame)


@pytest.mark.parametrize(
    "form", ["{:.1%}", "${:.2f}", "{:,.2f}", "{:.2f} kg", "({:.0f})", "EUR {:.1f}", "'{:.1f}"]
)
def test_amounts_as_text_are_refused(form):
    with pytest.raises(ValueError, match=r"'z' holds numbers as text, such as .*factor\(z\)"):
        with_text([form.format(x) for x in 1e4 * FRAME["z"]])


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d/%m/%y", "%d.%m.%Y", "%b %d, %Y", "%H:%M", "%Y-%m"]
)
def test_dates_as_text_are_refused(form):
    with pytest.raises(ValueError, match="'z' holds dates or times as text"):
        with_text(pd.date_range("2020", periods=40, freq="46633min").strftime(form))


@pytest.mark.parametrize("gap", ["n/a", "-", "?", " ", "NULL", "#N/A"])
def test_a_few_numbers_and_a_mark_for_a_gap_are_refused(gap):
    with pytest.raises(ValueError, match="'z' holds numbers as text"):
        with_text(["1,5", "12 ", gap])
    assert len(data_of(with_text(["1,5", "12 ", gap], "factor(z)")).reader.terms.common) == 2


@pytest.mark.parametrize(
    "levels", [["0", "1", "2", "3+"], ["+", "-"], [f"{age}-{age + 4}" for age in range(0, 90, 5)]]
)
def test_categories_with_digits_are_taken(levels):
    assert len(data_of(with_text(levels)).reader.terms.common) == len(levels) - 1


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        (["F", "M", "f "], "'F', 'f ' differ only in case, spaces"),
        (["Åsen", "A\u030asen"], "Unicode form"),
        (["Oak", "Ｏak.\u200b"], "Unicode form"),
        (["F", "M", ""], "values of 'z' is blank"),
        ([f"id{number}" for number in range(120)], "text with 120 different values"),
    ],
)
def test_levels_that_look_like_mistakes_get_one_warning(levels, message):
    frame = FRAME.assign(z=np.resize(levels, len(FRAME)))
    with pytest.warns(UserWarning, match=message) as caught:
        mtl.Tasks.from_formula("y ~ z + (z | g)", frame)
    assert len(caught) == 1


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = set(), []
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text.append(data)


OUR_TAGS = {"div", "p", "strong", "br", "table", "thead", "tbody", "tr", "th", "td"}


def test_odd_names_fit_print_plot_export_and_save_as_typed():
    names = {"x1": "<b>km/h", "x2": "$größe_{$ &amp;", "z": "mean", "g": "task", "y": "a b"}
    frame = FRAME.assign(g=FRAME["g"].map("<script>{:02d}".format)).rename(columns=names)
    formula = "`{y}` ~ `{x1}` + `{x2}` + {z} + (`{x1}` + `{x2}` | {g})".format(**names)
    fit = saved.reloaded(examples.fit(frame, formula=formula))
    examples.assert_same_fit(fit, examples.fit(FRAME))
    terms = ["Intercept", names["x1"], names["x2"]]
    assert list(fit.coef) == list(fit.to_arviz(prior=False).posterior["feature"].values) == terms

    steeper = frame.assign(**{"a b": FRAME["y"] + 9 * FRAME["x1"]})
    for shown in (fit, mtl.compare_posteriors(fit, examples.fit(steeper, formula=formula))):
        page = Page(shown._repr_html_())
        assert page.tags <= OUR_TAGS
        assert any(name in line for name in terms[1:] for line in page.text)
    assert {*terms, f"{fit.population['mean'].iloc[1]:.4g}"} <= set(Page(fit._repr_html_()).text)
    assert formula in repr(fit)

    ax = mtl.plots.coefficients(fit, names["x2"], ax=Figure().subplots())
    ax.figure.savefig(io.BytesIO())
    assert names["x2"] in ax.get_xlabel()


def test_words_stay_text_in_a_topic_fits_summary():
    counts, labels = events(0, [5] * 4, words=6)
    fit = LDA(2).fit(counts, words=[f"<i>{number}" for number in range(6)])
    page = Page(fit._repr_html_())
    assert page.tags <= OUR_TAGS
    assert " ".join(fit.top_words()[0]) in page.text
    detector = NoveltyDetector().fit(counts, labels)
    assert Page(detector._repr_html_()).text == repr(detector).splitlines()
