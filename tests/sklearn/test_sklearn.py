"""The scikit-learn estimators. Most fits have one of a few shapes, and so share compilations."""

import importlib
import pickle
import sys

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from examples import simulate
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import DataConversionWarning, NotFittedError
from sklearn.metrics import accuracy_score, r2_score, roc_auc_score
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    StratifiedKFold,
    cross_val_predict,
    cross_val_score,
    cross_validate,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from sklearn.utils import estimator_checks

import mtl_ppl as mtl
from mtl_ppl.sklearn import MultiTaskClassifier, MultiTaskRegressor

pytestmark = pytest.mark.usefixtures("normal_bound")

DATA = simulate(sizes=[12] * 12).sample(frac=1, random_state=0)
X, y = DATA[["x1", "z", "g", "x2"]], DATA.y
FEATURES = ["x1", "z", "x2"]
LETTERS = np.array(list("abcdefghijkl"))
LETTERED = X.assign(g=LETTERS[X.g])
GRADES = np.array(["low", "mid", "high"])[pd.qcut(y, 3, labels=False)]
BY_TASK = list(StratifiedKFold(3).split(X, X.g))


def regressor(prior=None, **settings):
    return MultiTaskRegressor(prior, **{"task": "g", "common": ["z"]} | settings)


def classifier(prior=None, **settings):
    return MultiTaskClassifier(prior, **{"task": "g", "common": ["z"]} | settings)


def by_position(**settings):
    return regressor(**{"task": 2, "common": [1]} | settings)


def direct(response=y, prior=None, likelihood=None, **columns):
    tasks = mtl.Tasks(X[["x1", "x2"]], response, X.g, common=X[["z"]], **columns)
    return mtl.Model(prior or mtl.Noisy(), likelihood or mtl.Gaussian()).fit(tasks, progress=False)


def ask(method, rows=X, **settings):
    return method(rows[["x1", "x2"]], task=rows.g, common=rows[["z"]], **settings)


@pytest.fixture(scope="module")
def expected():
    return ask(direct().predict)


@pytest.fixture(scope="module")
def outputs():
    """A frame of features, and 12 outputs that are not in sorted order and have gaps."""
    rng = np.random.default_rng(0)
    features = X[FEATURES].to_numpy()
    values = features @ rng.normal(0.5, 1, (3, 12)) + rng.normal(size=(len(X), 12))
    values[rng.random(values.shape) < 0.2] = np.nan
    return X[FEATURES], pd.DataFrame(values, X.index, LETTERS[::-1])


def test_the_regressor_is_the_model(expected):
    ours, theirs = regressor().fit(X, y), direct()
    assert_array_equal(ours.predict(X), expected)
    pd.testing.assert_frame_equal(ours.fit_.coef, theirs.coef)
    slopes = theirs.coef.assign(z=theirs.population["mean"]["z"])
    assert_array_equal(ours.coef_, slopes[FEATURES])
    assert_array_equal(ours.intercept_, slopes["Intercept"])
    assert_array_equal(ours.tasks_, np.arange(12))
    assert (ours.n_features_in_, list(ours.feature_names_in_)) == (4, list(X))
    assert ours.score(X, y) == r2_score(y, expected)


def test_the_settings_reach_the_model():
    prior, engine, held = mtl.JointSparse(), mtl.MAP(max_steps=999), {"strength": 3.0}
    settings = {"fit_intercept": False, "standardize": False, "priors": held, "engine": engine}
    ours = regressor(prior, common=None, **settings).fit(X, y)
    tasks = mtl.Tasks(X[FEATURES], y, X.g, intercept=False)
    theirs = mtl.Model(prior, mtl.Gaussian(), held, standardize=False).fit(tasks, engine)
    assert_allclose(ours.coef_, theirs.coef)
    assert_array_equal(ours.intercept_, np.zeros(12))
    assert "MAP(max_steps=999)" in repr(ours.fit_)


def test_random_state_is_the_seed():
    def strength(random_state):
        fitted = regressor(mtl.JointSparse(), random_state=random_state).fit(X, y)
        return float(fitted.fit_.shared["strength"])

    tasks = mtl.Tasks(X[["x1", "x2"]], y, X.g, common=X[["z"]])
    model = mtl.Model(mtl.JointSparse(), mtl.Gaussian())
    theirs = [float(model.fit(tasks, mtl.MAP(), seed).shared["strength"]) for seed in range(3)]
    assert len(set(theirs)) > 1
    assert [strength(seed) for seed in range(3)] == theirs
    assert strength(np.random.RandomState(1)) == strength(np.random.RandomState(1))


def test_sample_weights_are_frequencies():
    weights = np.arange(len(X)) % 3
    weighted = regressor().fit(X, y, weights)
    rows = np.repeat(np.arange(len(X)), weights)
    assert_allclose(weighted.predict(X), regressor().fit(X.iloc[rows], y.iloc[rows]).predict(X))


def test_with_no_task_all_rows_are_one():
    single = MultiTaskRegressor(mtl.JointSparse(strength=1e-6)).fit(X[FEATURES], y)
    exact, *_ = np.linalg.lstsq(X[FEATURES].assign(one=1.0), y)
    assert_allclose([*single.coef_, single.intercept_], exact, rtol=1e-4)
    assert_allclose(single.predict(X[FEATURES]), X[FEATURES] @ single.coef_ + single.intercept_)


@pytest.mark.parametrize(
    "table",
    [
        LETTERED,
        X.assign(g=pd.Categorical(LETTERS[X.g], ["unused", *LETTERS[::-1]])),
        X.assign(g=pd.Timestamp("2020-01-01") + pd.to_timedelta(X.g, unit="D")),
        X.assign(g=X.g / 7),
        X.convert_dtypes(),
        X.astype(object),
        pl.from_pandas(LETTERED),
        pl.from_pandas(LETTERED).cast({"g": pl.Enum(LETTERS[::-1])}),
        pl.from_pandas(X).cast({"g": pl.Int32}).cast({"g": pl.Date}),
    ],
    ids=[
        *["text", "categories", "dates", "fractions", "nullable", "objects"],
        *["polars text", "polars categories", "polars dates"],
    ],
)
def test_any_frame_gives_the_same_predictions(table, expected):
    response = pl.Series(y.to_numpy()) if isinstance(table, pl.DataFrame) else y
    assert_allclose(regressor().fit(table, response).predict(table), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "table",
    [X, X.to_numpy(), LETTERED.to_numpy(), LETTERED.to_numpy().tolist()],
    ids=["frame", "floats", "objects", "lists"],
)
@pytest.mark.parametrize("task", [2, -2])
def test_columns_by_position(table, task, expected):
    assert_allclose(by_position(task=task).fit(table, y).predict(table), expected)


def test_sparse_input():
    table, varying = sparse.coo_array(X.to_numpy()), sparse.csr_array(X[["x1", "x2"]].to_numpy())
    tasks = mtl.Tasks(varying, y, X.g, common=X[["z"]])
    theirs = mtl.Model(mtl.Noisy(), mtl.Gaussian()).fit(tasks)
    assert_allclose(
        by_position().fit(table, y).predict(table),
        theirs.predict(varying, task=X.g, common=X[["z"]]),
    )


def test_the_task_column_may_be_all_there_is():
    fitted = MultiTaskRegressor(mtl.JointSparse(strength=1.0), task="g").fit(X[["g"]], y)
    assert fitted.coef_.shape == (12, 0)
    assert_allclose(fitted.predict(X[["g"]]), y.groupby(X.g).transform("mean"), rtol=1e-5)


def one_spread(space):
    mean = numpyro.sample("mean", dist.Normal(space.location, 5 * space.scale).to_event(1))
    return dist.Normal(mean, space.scale).to_event(1)


def test_a_custom_prior_clones_and_pickles():
    fitted = regressor(one_spread, priors={"noise_sd": 2.0}, new_tasks="prior").fit(X, y)
    assert fitted.fit_.shared["noise_sd"] == 2.0
    fresh = clone(fitted)
    assert fresh.get_params() == fitted.get_params()
    with pytest.raises(NotFittedError):
        fresh.predict(X)
    assert_array_equal(fresh.fit(X, y).predict(X), fitted.predict(X))
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(X), fitted.predict(X))


def test_new_parameters_leave_a_fit_alone_and_a_failed_refit_leaves_none(expected):
    fitted = regressor().fit(X, y).set_params(task="nowhere", common=None, fit_intercept=False)
    assert_array_equal(fitted.predict(X), expected)
    assert fitted.coef_.shape == (12, 3)
    with pytest.raises(ValueError, match="nowhere"):
        fitted.fit(X, y)
    with pytest.raises(NotFittedError):
        fitted.predict(X)


@pytest.mark.slow
def test_fits_come_back_from_other_processes():
    def local_prior(space):
        return mtl.Pooled()(space)

    result = cross_validate(
        regressor(local_prior, new_tasks="prior"), X, y, cv=BY_TASK, n_jobs=2, return_estimator=True
    )
    (train, _), rows = BY_TASK[0], X.assign(g=X.g + 1)
    here = regressor(local_prior, new_tasks="prior").fit(X.iloc[train], y.iloc[train])
    assert_allclose(result["estimator"][0].predict(rows), here.predict(rows))


def scale_features(**settings):
    return make_column_transformer(
        (StandardScaler(), FEATURES), remainder="passthrough", **settings
    )


class TestPipelines:
    def test_names_follow_the_task_column(self, expected):
        steps = make_pipeline(scale_features(verbose_feature_names_out=False), regressor())
        steps.set_output(transform="pandas")
        assert_allclose(steps.fit(LETTERED, y).predict(LETTERED), expected, rtol=1e-6)

    def test_an_object_array_is_read(self, expected):
        steps = make_pipeline(scale_features(), by_position(task=-1))
        assert_allclose(steps.fit(LETTERED, y).predict(LETTERED), expected, rtol=1e-6)

    def test_a_rescaled_task_column_gives_the_same_predictions(self, expected):
        named = make_pipeline(StandardScaler(), regressor()).set_output(transform="pandas")
        assert_allclose(named.fit(X, y).predict(X[:3]), expected[:3], rtol=1e-6)
        with pytest.warns(UserWarning, match="holds fractions .* rescaled it"):
            plain = make_pipeline(StandardScaler(), by_position()).fit(X, y)
        assert_allclose(plain.predict(X[:3]), expected[:3], rtol=1e-6)

    def test_a_task_column_mixed_with_a_coarse_feature_gives_a_warning(self):
        last = regressor(mtl.JointSparse(strength=1.0), common=None)
        steps = make_pipeline(Normalizer(), last).set_output(transform="pandas")
        with pytest.warns(UserWarning, match="holds fractions .* mixed"):
            steps.fit(X[["g"]].assign(level=1 + (X.x1 > 1)), y)

    @pytest.mark.parametrize(
        ("step", "output", "last", "table", "message"),
        [
            (StandardScaler(), "default", regressor(), X, "no column names.*set_output"),
            (scale_features(), "pandas", regressor(), X, "'remainder__g'.*verbose_feature_names"),
            (scale_features(), "default", by_position(), X, "looks like a feature"),
            (scale_features(), "default", by_position(), LETTERED, "'x3' must hold numbers"),
            (Normalizer(), "pandas", regressor(), X, "looks like a feature"),
            (scale_features(), "default", by_position(task=3), X.assign(g=X.g + 2**60), "merged"),
        ],
        ids=["names lost", "renamed", "moved", "text moved", "mixed with features", "rounded"],
    )
    def test_a_lost_task_column_is_an_error(self, step, output, last, table, message):
        with pytest.raises(ValueError, match=message):
            make_pipeline(step, last).set_output(transform=output).fit(table, y)


class TestValidation:
    def test_cross_val_score_scores_the_models_predictions(self):
        train, test = (DATA.iloc[rows] for rows in BY_TASK[0])
        tasks = mtl.Tasks(train[["x1", "x2"]], train.y, train.g, common=train[["z"]])
        predicted = ask(mtl.Model(mtl.Noisy(), mtl.Gaussian()).fit(tasks).predict, test)
        scores = cross_val_score(regressor(), LETTERED, y, cv=BY_TASK)
        assert scores[0] == pytest.approx(r2_score(test.y, predicted))

    @pytest.mark.parametrize("truth", [mtl.Noisy(), mtl.Pooled()], ids=["differ", "alike"])
    def test_a_grid_search_finds_the_prior(self, truth):
        alike = X.x1 - X.z + np.random.default_rng(0).normal(size=len(X))
        search = GridSearchCV(regressor(), {"prior": [mtl.Noisy(), mtl.Pooled()]}, cv=BY_TASK)
        assert search.fit(X, y if truth == mtl.Noisy() else alike).best_params_ == {"prior": truth}

    def test_held_out_tasks_are_predicted_from_the_prior(self):
        held_out, folds = regressor(mtl.Pooled(), new_tasks="prior"), GroupKFold(2)
        predicted = cross_val_predict(held_out, X, y, groups=X.g, cv=folds)
        train, test = next(folds.split(X, groups=X.g))
        fitted = held_out.fit(X.iloc[train], y.iloc[train])
        mean = fitted.fit_.population["mean"]
        assert_allclose(predicted[test], mean.Intercept + X.iloc[test][FEATURES] @ mean[FEATURES])
        with pytest.warns(UserWarning, match="has not seen 6 tasks"):
            fitted.set_params(new_tasks="warn").predict(X)
        with pytest.raises(ValueError, match="has not seen 6 tasks"):
            fitted.set_params(new_tasks="error").predict(X)


class TestOutputs:
    def test_nan_is_unobserved(self, outputs):
        features, Y = outputs
        ours = MultiTaskRegressor(mtl.Pooled()).fit(features, Y)
        theirs = mtl.Model(mtl.Pooled(), mtl.Gaussian()).fit(mtl.Tasks.from_multioutput(*outputs))
        assert_array_equal(ours.predict(features), theirs.predict(features))
        assert_array_equal(ours.tasks_, Y.columns)

    def test_the_score_is_of_the_observed_values(self, outputs):
        features, Y = outputs
        fitted = MultiTaskRegressor(mtl.JointSparse(strength=1.0)).fit(features, Y)
        predicted = pd.DataFrame(fitted.predict(features), Y.index, Y.columns)
        each = 1 - ((Y - predicted) ** 2).mean() / Y.var(ddof=0)
        assert fitted.score(features, Y) == pytest.approx(each.mean())
        assert fitted.score(features, Y[LETTERS]) == pytest.approx(each.mean())
        assert fitted.score(features, Y.assign(a=np.nan)) == pytest.approx(each.drop("a").mean())
        with pytest.raises(ValueError, match="two observed values"):
            fitted.score(features, Y * np.nan)

    def test_weights_and_common_columns(self, outputs):
        (features, Y), weights = outputs, np.arange(len(X)) % 3
        rows = np.repeat(np.arange(len(X)), weights)
        estimator = MultiTaskRegressor(mtl.JointSparse(strength=1.0), standardize=False)
        weighted = clone(estimator).fit(features, Y, weights)
        repeated = clone(estimator).fit(features.iloc[rows], Y.iloc[rows])
        assert_allclose(weighted.coef_, repeated.coef_, atol=1e-4)
        assert_allclose(weighted.predict(features), repeated.predict(features), atol=1e-3)

        shared = estimator.set_params(common="z").fit(features, Y)
        assert_array_equal(np.ptp(shared.coef_, axis=0) == 0, [False, True, False])
        assert_allclose(shared.predict(features), features @ shared.coef_.T + shared.intercept_)
        with pytest.raises(ValueError, match="'a' has none"):
            shared.fit(features, Y.assign(a=np.nan))

    def test_one_column_with_a_task_is_a_vector(self, expected):
        with pytest.warns(DataConversionWarning):
            assert_array_equal(regressor().fit(X, y.to_frame()).predict(X), expected)


class TestClassifier:
    def test_two_classes(self):
        answers = np.where(y > y.median(), "yes", "no")
        ours, theirs = classifier().fit(X, answers), direct(answers, None, mtl.Bernoulli())
        assert_array_equal(ours.classes_, ["no", "yes"])
        assert_array_equal(ours.predict_proba(X), ask(theirs.predict_proba))
        assert_array_equal(ours.predict(X), np.where(ask(theirs.predict) > 0.5, "yes", "no"))
        assert_array_equal(ours.coef_[:, [0, 2]], theirs.coef[["x1", "x2"]])

    @pytest.mark.slow
    def test_more_classes_are_a_softmax(self):
        ours, theirs = classifier().fit(X, GRADES), direct(GRADES, None, mtl.Categorical())
        assert_array_equal(ours.predict_proba(X), ask(theirs.predict_proba))
        assert_array_equal(ours.intercept_[1], theirs.coef["low: Intercept"])
        assert_array_equal(ours.coef_[2, :, 0], theirs.coef["mid: x1"])
        assert ours.coef_.shape == (3, 12, 3)

    def test_under_bernoulli_more_classes_are_one_against_the_rest(self):
        ours = classifier(likelihood=mtl.Bernoulli()).fit(X, GRADES)
        fits = [direct(grade == GRADES, None, mtl.Bernoulli()) for grade in ("high", "low", "mid")]
        each = np.column_stack([ask(fit.predict) for fit in fits])
        assert_allclose(ours.predict_proba(X), each / each.sum(axis=1, keepdims=True))
        assert_array_equal(ours.predict(X), np.array(["high", "low", "mid"])[each.argmax(axis=1)])
        assert_array_equal(ours.intercept_, [fit.coef["Intercept"] for fit in fits])
        assert ours.coef_.shape == (3, 12, 3)

    def test_ordered_classes_keep_their_order(self):
        ordinal = mtl.Ordinal(["low", "mid", "high"])
        ours = classifier(mtl.Pooled(), likelihood=ordinal).fit(X, GRADES)
        low, mid, high = ask(direct(GRADES, mtl.Pooled(), ordinal).predict_proba).T
        assert_array_equal(ours.classes_, ["high", "low", "mid"])
        assert_array_equal(ours.predict_proba(X).T, [high, low, mid])

    def test_a_class_of_no_weight_is_left_out(self):
        fitted = classifier(mtl.JointSparse(strength=1.0)).fit(X, GRADES, GRADES != "mid")
        assert_array_equal(fitted.classes_, ["high", "low"])

    def test_labels(self, outputs):
        features, Y = outputs
        labels = (Y > 0).astype(float).where(Y.notna())
        prior = mtl.JointSparse(strength=1.0)
        ours = MultiTaskClassifier(prior).fit(features, labels)
        tasks = mtl.Tasks.from_multioutput(features, labels)
        chance = mtl.Model(prior, mtl.Bernoulli()).fit(tasks, mtl.MAP()).predict(features)
        assert_array_equal(ours.classes_, [[0, 1]] * 12)
        assert_allclose(ours.predict_proba(features), chance)
        assert_array_equal(ours.predict(features), chance > 0.5)
        right = (labels.isna() | (labels == (chance > 0.5))).all(axis=1)
        assert ours.score(features, labels) == pytest.approx(right.mean())
        with pytest.raises(ValueError, match=r"holds -1\.0, but the fitted values"):
            ours.score(features, 2 * labels - 1)

        nullable = MultiTaskClassifier(prior).fit(features, labels.astype("boolean"))
        assert_array_equal(nullable.predict(features), chance > 0.5, strict=True)
        words = labels.map({0: "no", 1: "yes"}.get).astype(pd.CategoricalDtype(["yes", "no"]))
        worded = MultiTaskClassifier(prior).fit(features, words)
        assert_array_equal(worded.predict(features), np.where(chance > 0.5, "yes", "no"))
        ones = MultiTaskClassifier(prior).fit(features, labels, np.ones(len(X)))
        assert_allclose(ones.predict_proba(features), chance, atol=1e-3)

    def test_a_polars_response(self):
        estimator, high = classifier(mtl.JointSparse(strength=1.0)), (y > y.median()).to_numpy()
        wanted = estimator.fit(X, high).predict(X)
        assert_array_equal(estimator.fit(X, pl.Series(high)).predict(X), wanted, strict=True)

    @pytest.mark.parametrize("count", [2, 12])
    def test_labels_suit_scikit_learns_scores(self, outputs, count):
        features, labels = outputs[0], (outputs[1] > 0).to_numpy(dtype=int)[:, :count]
        estimator, ((train, test), *_) = MultiTaskClassifier(mtl.JointSparse(strength=1.0)), BY_TASK
        (auc,) = cross_val_score(estimator, features, labels, cv=BY_TASK[:1], scoring="roc_auc")
        fitted = estimator.fit(features.iloc[train], sparse.csr_array(labels[train]))
        assert auc == roc_auc_score(labels[test], fitted.predict_proba(features.iloc[test]))
        assert fitted.score(features, labels) == accuracy_score(labels, fitted.predict(features))
        held_out = cross_val_predict(
            estimator, features, labels, cv=BY_TASK, method="predict_proba"
        )
        assert auc == roc_auc_score(labels[test], held_out[test])


def without_first(values):
    return values.where(np.arange(len(values)) > 0)


@pytest.mark.parametrize(
    ("estimator", "table", "response", "message"),
    [
        (regressor(task="school"), X, y, "'school', which X lacks. Its columns: 'x1'"),
        (regressor(common=["w"]), X, y, "common names the column 'w'"),
        (regressor(common=["g"]), X, y, "cannot also be in common"),
        (regressor(task=4), X, y, "position 4, but X has 4 columns"),
        (by_position(), X.set_axis([3, 2, 1, 0], axis=1), y, "another column of X is labelled 2"),
        (regressor(task=None), LETTERED, y, "'g' must hold numbers.*task="),
        (regressor(), X.assign(z=pd.Timestamp("2020")), y, "'z' must hold numbers"),
        (regressor(), X.assign(z=X.g.astype("category")), y, "'z' must hold numbers"),
        (regressor(), X.assign(z=without_first(X.z)), y, "X contains NaN"),
        (regressor(), X.assign(g=without_first(LETTERED.g)), y, "label is missing .* in 1 row"),
        (regressor(), X.assign(g=X.g / 0), y, "label is missing or infinite in 144 rows"),
        (regressor(), X, without_first(y), "y contains NaN"),
        (regressor(), X, y.sort_index(), "same index in different orders"),
        (regressor(), X, DATA[["y", "z"]], "the 2 columns of y would be tasks too"),
        (regressor(new_tasks="ignore"), X, y, "new_tasks must be one of"),
        (regressor(random_state=-1), X, y, "random_state must be a whole number"),
        (regressor(likelihood=mtl.Binomial()), X, X.g, "needs trials.*MultiTaskClassifier"),
        (classifier(likelihood=mtl.Poisson()), X, X.g, "must be Categorical.*MultiTaskRegressor"),
        (classifier(likelihood=mtl.Ordinal()), X, GRADES, r"Ordinal\(levels="),
        (classifier(), X, without_first(pd.Series(GRADES, X.index)), "y contains NaN"),
        (classifier(), X, y, "continuous"),
        (MultiTaskClassifier(likelihood=mtl.Ordinal()), X, X[["x1", "z"]] > 0, "takes one column"),
        (MultiTaskClassifier(), X, X[["g"]].assign(h=0), "same two values"),
        (MultiTaskClassifier(), X, np.full((len(X), 2), np.nan), "no observed value"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(estimator, table, response, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(table, response)


def test_labels_in_place_of_a_column_are_refused():
    with pytest.raises(TypeError, match="by its name or position, not a Series"):
        regressor(task=X.g).fit(X, y)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (X[["x2", "z", "g", "x1"]], "same order"),
        (X.assign(g=X.g.astype(str)), "fitted task labels are numbers"),
        (X.assign(g=without_first(X.g)), "label is missing"),
        (X.assign(x1=without_first(X.x1)), "X contains NaN"),
    ],
    ids=["reordered", "other type", "no label", "no value"],
)
def test_rows_that_would_be_misread_are_not_predicted(table, message):
    with pytest.raises(ValueError, match=message):
        regressor().fit(X, y).predict(table)


def test_without_scikit_learn_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    monkeypatch.delitem(sys.modules, "mtl_ppl.sklearn")
    with pytest.raises(ImportError, match="pip install scikit-learn"):
        importlib.import_module("mtl_ppl.sklearn")


ESTIMATORS = [MultiTaskRegressor(), MultiTaskClassifier()]
# The checks fit one task, or a few, to tiny and noiseless data, and the library rightly says so.
weak_fits = pytest.mark.filterwarnings(
    "ignore:With only 1 task, the data cannot determine",
    "ignore:The terms explain the response almost exactly",
    "ignore:There are no more rows than terms",
)


def expected_failures(estimator):
    if not isinstance(estimator, MultiTaskClassifier):
        return {}
    reason = "The probabilities agree to 2e-5, not 1e-7: rounding decides at which step EM stops."
    return {f"check_sample_weight_equivalence_on_{x}_data": reason for x in ("sparse", "dense")}


@pytest.mark.slow
@weak_fits
@estimator_checks.parametrize_with_checks(ESTIMATORS, expected_failed_checks=expected_failures)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@weak_fits
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_column_names_check(estimator):
    estimator_checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.slow
@weak_fits
def test_the_excused_check_passes_at_ems_precision(monkeypatch):
    def compare(a, b, err_msg):
        assert_allclose(a, b, rtol=1e-4, err_msg=err_msg)

    monkeypatch.setattr(estimator_checks, "assert_allclose_dense_sparse", compare)
    estimator = MultiTaskClassifier(engine=mtl.EM(tolerance=1e-14))
    estimator_checks.check_sample_weight_equivalence_on_sparse_data("", estimator)
