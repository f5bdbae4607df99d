"""For random formulas, a row reads the same alone as in any frame, and after save and load."""

import examples
import numpy as np
import pandas as pd
import pytest
import saved
from formulas import features, learned, mixed_frame, through_a_file
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

FRAME = mixed_frame()

# {n}, {t} and {f} stand for a number, a test and a factor, and {v} for a number that surely varies.
# Each form is finite for any finite argument.
FORMS = {
    "v": ["cos(y + {n})"],
    "n": [
        *("({n} + {n})", "{n} * {n}", "-{n}", "({n})^2", "({n})**2", "({n}) %% 2", "({n}) // 2"),
        *("log(abs({n}) + 1, 2)", "np.tanh({n})", "pmax({n}, {n})", "round({n}, 1)"),
        *("({n} - mean({n}))", "({n} - ({n}).median())", "({n}) / sd({v})"),
        *("pmin({n}, quantile({n}, 0.8))", "({n}).clip(upper=np.percentile({n}, 70))"),
        *("center({n})", "scale({v})", "poly({v}, 2)[, 2]", "({n}).astype(int)"),
        *("ifelse({t}, {n}, {n})", "as.numeric({t})", "({n}).map(lambda v: max(v, 0) if v else 1)"),
        *("as.numeric(factor({f}))", "({f}).astype('category').cat.codes", "nchar({f})"),
    ],
    "t": [
        *("({n} > {n})", "({n} > median({n}))", "({t} & {t})", "(!{t} | {t})"),
        *("(round({n}) %in% 1:2)", "({f} == 'a')", "({n}).between(0, 2)", "grepl('1$', {f})"),
    ],
    "f": [
        *("cut({v}, 3)", "qcut({v}, 2)", "factor({t})", "ifelse({t}, {f}, 'other')"),
        *("interaction({f}, {f})", "paste({f}, {t})", "ordered({f})", "C({f}, contr.sum)"),
        *("sign({n}).astype(str)", "({f}).astype(str).str[-1]"),
    ],
}
LEAVES = {
    "v": ["x", "z"],
    "n": ["x", "z", "k", "m", "b", "ifelse(is.na(m), mean(m), m)", "as.numeric(o)", "t.dt.month"],
    "t": ["b", "is.na(m)", "(o >= 'mid')", "(t > median(t))"],
    "f": ["f", "h", "o", "factor(k)", "k.astype(str)", "relevel(f, 'c')", "cut(z, c(1.2, 3, 5))"],
}
VARIABLES = [
    *("I({n})", "I({t})", "{f}", "{f}"),
    *("ns({v}, 2)", "bs({v}, df=4)", "cr({v}, df=3)", "poly({v}, 2)"),
]


@st.composite
def filled(draw, form, depth):
    first, *others = form.split("{")
    for other in others:
        choices = LEAVES[other[0]] + (2 * FORMS[other[0]] if depth else [])
        first += draw(filled(draw(st.sampled_from(choices)), depth - 1)) + other[2:]
    return first


def variables(depth=2):
    return st.sampled_from(VARIABLES).flatmap(lambda form: filled(form, depth))


@st.composite
def formulas(draw):
    first, second, varying = draw(st.lists(variables(), min_size=3, max_size=3, unique=True))
    operator = draw(st.sampled_from(["+", "*", ":", "/"]))
    start = draw(st.sampled_from(["", "0 + "]))
    offset = draw(filled("{n}", 1))
    return f"y ~ {start}{first} {operator} {second} + offset({offset}) + ({varying} | g)"


def beside_a_blank_row(frame):
    """Return the rows with one index, in the dtypes that a row of missing values gives them."""
    rows = [*frame.to_dict("records"), dict.fromkeys(frame.columns)]
    return pd.DataFrame(rows, index=[0] * len(rows))


def check_random_formula(formula, order, size):
    reader, table = learned(formula, FRAME)
    expected = table.as_given(np.vstack([table.design.T, table.offset])).T
    loaded = through_a_file(reader)
    chosen = order[:size]
    assert_allclose(features(loaded, FRAME), expected, atol=1e-9)
    assert_allclose(features(reader, FRAME.iloc[chosen]), expected[chosen], atol=1e-9)
    mixed = features(loaded, beside_a_blank_row(FRAME.iloc[chosen]))
    assert_allclose(mixed[:-1], expected[chosen], atol=1e-9)
    for row in order[:3]:
        alone = pd.DataFrame([FRAME.iloc[row].to_dict()])
        assert_allclose(features(reader, alone)[0], expected[row], atol=1e-9)


any_frame = given(formulas(), st.permutations(range(len(FRAME))), st.integers(2, len(FRAME)))
rows_may_be_dropped = pytest.mark.filterwarnings("ignore:Dropped", "ignore:.*only one level")


@rows_may_be_dropped
@any_frame
def test_a_row_reads_the_same_in_any_frame(formula, order, size):
    check_random_formula(formula, order, size)


@pytest.mark.slow
@rows_may_be_dropped
@settings(max_examples=250)
@any_frame
def test_a_row_reads_the_same_under_many_formulas(formula, order, size):
    check_random_formula(formula, order, size)


@pytest.mark.slow
@pytest.mark.parametrize(
    "term",
    [
        "I(z > z.quantile(0.9))",
        "z.clip(upper=np.percentile(z, 80))",
        "as.numeric(cut(z, 3))",
        "I(center(z) + center(z)**2)",
    ],
)
def test_a_row_predicts_the_same_alone(term):
    frame = examples.simulate()
    fit = examples.fit(frame, formula=examples.FORMULA.replace("+ z", f"+ {term}"))
    loaded, expected = saved.reloaded(fit), np.asarray(fit.predict(frame))
    for row in np.argsort(frame["z"]).iloc[[0, 70, -2, -1]]:
        for each in (fit, loaded):
            assert_allclose(each.predict(frame.iloc[[row]]), expected[row], rtol=1e-12)
