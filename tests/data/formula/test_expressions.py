"""Python's spellings, names of columns, and the state of transforms."""

import numpy as np
import pandas as pd
import pytest
from formulaic import model_matrix
from formulas import design, features, learned, mixed_frame
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from mtl_ppl.data.formula import design as design_module
from mtl_ppl.data.table import Given, Purpose

FRAME = mixed_frame()


@pytest.mark.parametrize(
    "terms",
    [
        "x*f*h - x:f:h + z:f",
        "0 + f:h + h/x",
        "scale(x) + standardize(z):h + center(log(z)) + I(scale(k)**2)",
        "poly(x, 3) + poly(z, degree=2, raw=True) + cr(z, df=3, constraints='center')",
        "bs(z, df=5, include_intercept=True) + bs(x, knots=[0], degree=2)",
        "C(f, contr.sum)*C(h, Treatment(reference='v_22')) + C(k, contr.diff) + C(x > 0)",
        "C(f, [[1, 0], [0, 1], [-1, -1]]) + C(h, levels=['v_22', 'u_1', 'w']) + hashed(f, 2)",
        "np.where(x > 0, z, -z) + np.clip(x, None, 1) + np.round(z, 1) + np.sin(2*np.pi*z)",
        "I((x > 0) & (z > 2)) + I((x > 0) | ~(z > 2)) + {x*z} + {(x + 1)/(z - (k - 9))}",
        "I(z % 2 * 3) + I(2 * z // 3) + I(-x**2) + I(z**-1) + I(1e-3*x) + Q('x')",
        "x.clip(upper=1) + z.round() + z.astype(int) + x.between(-1, 1) + k.isin([1, 2])",
        "x.where(x > 0, 0) + k.replace({1: 2}) + f.map({'a': 1, 'b': 2, 'c': 5}) + I(f + h)",
        "h.str.len() + f.str.upper() + h.str.contains('2') + C(h.str.split('_').str[1])",
        "{t.dt.month} + C(t.dt.day_name()) + I(t > '2020-06-01') + I((t - t.min()).dt.days)",
        "x.map(lambda v: v**2 if v > 0 else 0) + z.apply(lambda v: max(v, 2)) + z.map(np.log)",
        "z.map(lambda v: 2 < v < 4) + f.map(lambda s: s not in ('a', 'b') and len(s) == 1)",
        "np.select([x > 1, x > 0], [2, 1], 0) + np.digitize(z, [2, 3]) + I(o >= 'mid')",
        "sum([x, z]) + np.mean([x, z, k], axis=0) + t.map(lambda d: d.month) + I(x.values)",
        "I(x > x.quantile(0.9)) + I(z - np.percentile(z, 10)) + I(x / np.std(x) / z.std())",
    ],
)
def test_pythons_spellings_give_what_python_does(terms):
    """Formulaic runs the terms as Python code."""
    expected = model_matrix(terms, FRAME, context={})
    ours = design(terms, FRAME)
    assert list(ours.columns) == list(expected.columns)
    assert_allclose(ours, expected.astype(float), atol=1e-12)


@pytest.mark.parametrize(
    "spelling",
    ["yield", "class", "lambda", "if", "not", "None", "T", "pi", "np", "c", "I", "scale", "offset",
     "sum", "Intercept", "x.mean", "1st", "वर्ष", "`a b`", "`it's`", '`"`', r"`a\`b`", "`a|b~(`",
     "`#`", "`.`", "`7`"],
)  # fmt: skip
def test_any_name_works_anywhere(spelling):
    name = 7 if spelling == "`7`" else spelling.strip("`").replace("\\", "")
    for formula in [
        "log(_) ~ _ + np.sqrt(_) + _.abs():x + scale(_, center=T) + offset(_) + (_ | g)",
        "cbind(_, 9 - _) ~ C(_, sum) + I(_ - mean(_)) + (1 | f:_)",
    ]:
        _, expected = learned(formula.replace("_", "k"), FRAME)
        _, table = learned(formula.replace("_", spelling), FRAME.rename(columns={"k": name}))
        for part in ("design", "y", "offset", "task"):
            assert_array_equal(getattr(table, part), getattr(expected, part))


def test_each_call_has_its_own_state():
    frame = FRAME.assign(**{"cost $": FRAME.x, "cost %": FRAME.z})
    terms = "0 + scale(`cost $`) + scale(`cost %`) + I(center(x) + center(x)**2)"
    x, z = FRAME.x - FRAME.x.mean(), FRAME.z - FRAME.z.mean()
    assert_allclose(design(terms, frame), np.c_[x / x.std(), z / z.std(), x + x**2])


def test_exp10_is_a_power_of_ten():
    assert_allclose(design("0 + exp10(x)", FRAME)["exp10(x)"], 10**FRAME.x)


@pytest.mark.parametrize("spline", ["cr(z, df=4)", "cc(z, df=4)", "ns(z, 4, intercept=TRUE)"])
def test_a_spline_has_full_rank_and_one_span_with_or_without_an_intercept(spline):
    beside, alone = design(spline, FRAME), design(f"0 + {spline}", FRAME)
    assert beside.shape[1] == alone.shape[1] == 4
    assert np.linalg.matrix_rank(beside) == np.linalg.matrix_rank(np.c_[beside, alone]) == 4


@pytest.mark.parametrize("spline", ["bs", "ns"])
def test_ties_at_a_bound_leave_a_spline_its_rank(spline):
    columns = design(f"{spline}(pmax(x, 0), df=5)", FRAME)
    assert np.linalg.matrix_rank(columns) == columns.shape[1] == 6


def test_new_values_beyond_the_training_range():
    new = FRAME[:3].assign(z=[-50, 3, 50])
    reader, _ = learned("y ~ 0 + cut(z, 2) + qcut(z, 2, labels=False) + (1 | g)", FRAME)
    assert_array_equal(features(reader, new)[[0, 2], 1:4], [[1, 0, 0], [0, 1, 1]])

    reader, _ = learned("y ~ cut(z, c(0, 2, 9)) + (1 | g)", FRAME)
    assert np.isnan(features(reader, new)[:, 0]).tolist() == [True, False, True]

    reader, _ = learned("y ~ bs(z, df=4) + (1 | g)", FRAME)
    with pytest.warns(UserWarning, match="beyond its boundary knots"):
        assert_allclose(features(reader, new)[1], features(reader, new[1:2])[0])


def test_a_factor_with_one_level_is_reported_and_refuses_another():
    with pytest.warns(UserWarning, match="'f' has only one level"):
        reader, _ = learned("y ~ f + (1 | g)", FRAME.assign(f="a"))
    with pytest.raises(ValueError, match=r"'f' has a level.*'b'"):
        features(reader, FRAME)


def test_a_column_that_only_a_summary_reads_drops_no_row_and_is_not_needed_again():
    reader, table = learned("y ~ I(x - mean(m)) + (1 | g)", FRAME)
    assert table.kept.all()
    assert_allclose(features(reader, FRAME[["x", "g"]])[:, 1], FRAME.x - FRAME.m.mean())


def test_long_identifiers_stay_apart():
    frame = pd.DataFrame({"id": 2**60 + np.arange(3)})
    assert_array_equal(design("0 + factor(id)", frame), np.eye(3))


def test_hundreds_of_terms():
    frame = pd.DataFrame(np.ones((2, 1200))).add_prefix("x")
    total = " + ".join(frame.columns)
    assert design(f"0 + {total} + I({total})", frame).iloc[0].tolist() == [1] * 1200 + [1200]


def test_factors_that_add_up_to_one_are_noted():
    terms = learned("y ~ 0 + f + x:h + (0 + h | g)", FRAME)[0].terms
    noted = [[terms.names[place] for place in places] for places in terms.indicators]
    assert noted == [["f[a]", "f[b]", "f[c]"], ["h[u_1]", "h[v_22]"]]


def test_many_dummies_are_sparse_for_prediction_and_limited_for_fitting(monkeypatch):
    reader, table = learned("y ~ factor(t) + x + (x | g)", FRAME)
    monkeypatch.setattr(design_module, "_VALUES_AT_ONCE", 100)
    monkeypatch.setattr(design_module, "_LARGEST_DENSE_PREDICTION", 100)
    predicted = reader.read(Given(FRAME), Purpose.PREDICT).design
    assert sparse.issparse(predicted)
    assert_array_equal(predicted.toarray(), table.design)
    assert_array_equal(reader.read(Given(FRAME), Purpose.FIT).design, table.design)
    monkeypatch.setattr(design_module, "MAX_DENSE_VALUES", 100)
    with pytest.raises(ValueError, match="25 dummy columns of 24 rows"):
        reader.read(Given(FRAME), Purpose.FIT)
