"""Tasks from arrays and from multi-output data."""

import examples
import numpy as np
import pandas as pd
import pytest
from examples import LIKELIHOODS, each
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import mtl_ppl as mtl
from mtl_ppl.data.tasks import data_of

pytestmark = pytest.mark.usefixtures("normal_bound")

FRAME = examples.simulate()
X, Y, G = FRAME[["x1", "x2"]], FRAME["y"], FRAME["g"]
MODEL = mtl.Model(mtl.Noisy(), mtl.Gaussian())


@pytest.fixture(scope="module")
def fit():
    return MODEL.fit(mtl.Tasks(X, Y, task=G, common=FRAME[["z"]]))


def test_arrays_give_the_fit_of_the_formula(fit):
    by_formula = examples.fit(FRAME)
    pd.testing.assert_frame_equal(fit.coef, by_formula.coef)
    pd.testing.assert_frame_equal(fit.population, by_formula.population)
    new = {"task": G.tolist(), "common": FRAME["z"].to_numpy()}
    assert_allclose(fit.predict(X.to_numpy(), **new), by_formula.predict(FRAME))
    assert_allclose(fit.log_predictive(X, Y, **new), by_formula.log_predictive(FRAME))


def test_frames_are_read_by_column_name(fit):
    expected = fit.predict(X, task=G, common=FRAME[["z"]])
    assert_array_equal(fit.predict(FRAME[["z", "x2", "x1"]], task=G, common=FRAME), expected)
    assert_allclose(fit.predict(X[1:3], task=1, common=FRAME[["z"]][1:3]), expected[1:3])


def test_names():
    assert mtl.Tasks(X.values, Y, G).features == ("Intercept", "x0", "x1")
    assert mtl.Tasks(X, Y, G, intercept=False, features=["a", "b"]).features == ("a", "b")
    assert mtl.Tasks(X["x2"], Y, G).features == ("Intercept", "x2")
    assert mtl.Tasks(np.empty((140, 0)), Y, G).features == ("Intercept",)


def test_later_changes_to_the_input_do_not_reach_the_tasks():
    x, y = X.to_numpy(copy=True), Y.to_numpy(copy=True)
    table = data_of(mtl.Tasks(x, y, G)).table
    x[:], y[:] = 0, 0
    assert_array_equal(table.design[:, 1:], X)
    assert_array_equal(table.y, Y)


def test_weights_that_look_like_shares_get_a_warning():
    with pytest.warns(UserWarning, match="add up to 1, .* ratios"):
        mtl.Tasks(X, Y, G, weights=1 / 140, weight_type="frequency")


def test_masked_values_are_missing():
    mask = np.zeros((140, 2), bool)
    mask[5, 0] = True
    y = np.ma.array(Y, mask=np.arange(140) == 9)
    with pytest.warns(UserWarning, match="Dropped 2 rows"):
        mtl.Tasks(np.ma.array(X, mask=mask), y, G)


def test_sparse_columns_give_the_fit_of_dense_ones():
    tasks = mtl.Tasks(sparse.csr_array(X), Y, G, common=FRAME[["z"]], features=["x1", "x2"])
    fit, dense = MODEL.fit(tasks), examples.fit(FRAME)
    predicted = fit.predict(sparse.csr_matrix(X), task=G, common=FRAME[["z"]])
    assert_allclose(predicted, dense.predict(FRAME), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task": None}, "Pass task="),
        ({"task": G[:5]}, "task has 5 values, but there are 140 rows"),
        ({"task": [1, "1"] * 70}, r"int \(1\), str \('1'\)"),
        ({"y": np.ones((140, 3))}, "from_multioutput"),
        ({"y": Y.sample(frac=1, random_state=0)}, "same index in different orders"),
        ({"y": Y.where(Y.index != 7, -np.inf)}, "'y' is infinite at row position 7"),
        ({"y": Y * np.nan}, "no complete rows.*y: 140"),
        ({"X": X.assign(x2="a")}, "'x2' must hold numbers"),
        ({"X": X.assign(x2=1j)}, "'x2' must hold numbers"),
        ({"X": X.assign(Intercept=1)}, "repeated: 'Intercept'"),
        ({"X": np.ones((140, 2, 2))}, "rows by columns"),
        ({"X": X[:0], "y": [], "task": []}, "has no rows"),
        ({"X": sparse.csr_array(X) * 1j}, "real numbers"),
        ({"X": sparse.csr_array(X.assign(x2=np.inf))}, "'x1' is infinite at row position 0"),
        ({"features": ["a"]}, "each of the 2 columns"),
        ({"common": np.ones((3, 1))}, "common has 3 rows"),
        ({"weights": -np.ones(140)}, "negative"),
        ({"weights": np.zeros(140)}, "every weight is 0"),
    ],
)
def test_input_that_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        mtl.Tasks(**{"X": X, "y": Y, "task": G} | arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"common": None}, "built with common="),
        ({"offset": Y}, "offset= has no meaning"),
        ({"task": None}, "Pass task="),
        ({"data": X[["x1"]]}, "no column 'x2'"),
        ({"data": np.ones((140, 3))}, "must have 2 columns"),
    ],
)
def test_new_data_that_is_refused(fit, change, message):
    with pytest.raises(ValueError, match=message):
        fit.predict(**{"data": X, "task": G, "common": FRAME[["z"]]} | change)


def multioutput(likelihood):
    rng = np.random.default_rng(0)
    x = rng.normal(2, 1, (30, 2))
    y = (x - 2) @ rng.normal(1, 0.5, (2, 6)) + rng.normal(size=(30, 6))
    y = (y > 0).astype(float) if isinstance(likelihood, mtl.Bernoulli) else y
    y[rng.random(y.shape) < 0.2] = np.nan
    y[7] = np.nan
    return x, pd.DataFrame(y, columns=list("fbdace"))


@each("likelihood", LIKELIHOODS, slow=[mtl.Bernoulli()])
def test_multioutput_is_the_long_form_with_the_design_stored_once(likelihood):
    x, y = multioutput(likelihood)
    row, column = np.nonzero(y.notna().to_numpy())
    model, tasks = mtl.Model(mtl.Noisy(), likelihood), mtl.Tasks.from_multioutput(x, y)
    wide = model.fit(tasks)
    long = model.fit(mtl.Tasks(x[row], y.to_numpy()[row, column], y.columns[column]))
    assert data_of(tasks).table.design.shape == (30, 3)
    assert list(wide.coef.index) == list("fbdace")
    assert_allclose(wide.coef, long.coef.loc[y.columns], atol=1e-5)
    assert_allclose(wide.predict(x)[:, 2], long.predict(x, task="d"), atol=1e-5)
    lower = wide.predict_interval(x, of="mean")["lower"]["d"]
    assert_allclose(lower, long.predict_interval(x, of="mean", task="d")["lower"], atol=1e-5)
    assert_array_equal(np.isnan(wide.log_predictive(x, y)), y.isna())
    assert_array_equal(wide.log_predictive(x, y[["a", "f"]]), wide.log_predictive(x, y)[:, [3, 0]])

    more = wide.adapt(x, y[["b", "a"]].rename(columns={"b": "new"}))
    assert more.predict(x).shape == (30, 7)
    assert_allclose(more.coef.loc["new"], wide.coef.loc["b"], atol=1e-4)
    assert (more.coef_sd.loc["a"] < wide.coef_sd.loc["a"]).all()
    assert model.simulate(tasks, 2)["y"].dims == ("draw", "row", "task")


def test_an_output_with_no_observations_gets_the_prior():
    x, y = multioutput(mtl.Gaussian())
    fit = MODEL.fit(mtl.Tasks.from_multioutput(x, y.assign(e=np.nan)))
    assert_allclose(fit.coef.loc["e"], fit.shared["mean"])


def test_absent_entries_of_a_sparse_response_are_zeros():
    tasks = mtl.Tasks.from_multioutput(np.arange(4.0), sparse.eye_array(4).tocsr())
    assert_array_equal(data_of(tasks).table.y, np.eye(4).ravel())
