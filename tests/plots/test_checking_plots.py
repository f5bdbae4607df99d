"""The plots of predictions, against values worked out from the rows and from public methods."""

import io
from functools import cache

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from choices import fit_choices, fit_classes, simulate_choices, simulate_classes
from crossed import FORMULA as CROSSED
from crossed import ratings
from examples import ENGINES, SIZES, fit, simulate
from matplotlib import dates
from matplotlib.collections import PolyCollection
from matplotlib.text import Text
from numpy.testing import assert_allclose, assert_array_equal
from saved import reloaded
from scipy import sparse, special, stats

import mtl_ppl as mtl
from mtl_ppl import plots
from mtl_ppl.data.inputs import Inputs

pytestmark = pytest.mark.usefixtures("normal_bound")

FRAME, BINARY = simulate(), simulate(mtl.Bernoulli())
KINDS = pd.Series(np.resize(["north", "$a_b$", "north", "north", "$a_b$"], len(FRAME)))
# All these have the shape of the examples' formula, and so need no compilation of their own.
CURVED = FRAME.assign(x=np.exp(FRAME["x1"] / 2), f=KINDS, k=FRAME.index % 3 * 5)
CURVES = [
    "y ~ poly(x, 2) + z + (poly(x, 2) | g)",
    "y ~ x + I(x^2) + z + (x + I(x^2) | g)",
    "y ~ log(x) + x2 + log(x):f + (log(x) + x2 | g)",
    "y ~ bs(x, df = 2, degree = 2) + z + (bs(x, df = 2, degree = 2) | g)",
]


def sweep(test):
    return pytest.mark.slow(pytest.mark.exhaustive(test))


@cache
def plain():
    return fit(FRAME)


@cache
def logistic():
    return fit(BINARY, likelihood=mtl.Bernoulli(), engine=mtl.MAP())


@cache
def curved(formula):
    return fit(CURVED, formula=formula)


@cache
def crowd():
    """Return the rows and the fit of many tasks with two rows each."""
    rows = new_tasks(3000, 2)
    return rows, fit(rows)


def new_tasks(num_tasks, size, noise=1.0, bend=0.0):
    """Return the rows of further tasks, from the plain fit's own estimates."""
    rng, result = np.random.default_rng(11), plain()
    g = np.arange(num_tasks).repeat(size)
    x1, x2, z = rng.normal([1, -2, 0.5], [1, 2, 1], (len(g), 3)).T
    mean = result.population["mean"]
    coef = rng.multivariate_normal(
        mean[result.coef.columns], result.shared["covariance"], g[-1] + 1
    )
    eta = coef[g, 0] + coef[g, 1] * x1 + coef[g, 2] * x2 + mean["z"] * z + bend * (z - 0.5) ** 2
    y = rng.normal(eta, noise * float(result.shared["noise_sd"]))
    return pd.DataFrame({"y": y, "x1": x1, "x2": x2, "z": z, "g": g + len(SIZES)})


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def line(ax, label):
    (found,) = [each for each in ax.lines if each.get_label() == label]
    return found.get_xydata().T


def dots(ax):
    return np.asarray(ax.collections[0].get_offsets()).T


def band(ax):
    areas = (each for each in ax.collections if isinstance(each, PolyCollection))
    vertices = pd.DataFrame(next(areas).get_paths()[0].vertices)
    return vertices.groupby(0)[1].agg(["min", "max"]).to_numpy()


def bars(ax):
    return np.array(ax.collections[0].get_segments())[:, :, 1]


def title(ax):
    return ax.get_title().replace("\n", " ")


def typical(frame, **columns):
    """Return rows with these columns, and the others at their lower median or their mode."""
    held = {
        name: x.quantile(0.5, "lower") if x.dtype.kind in "fi" else x.mode()[0]
        for name, x in frame.items()
    }
    return pd.DataFrame(held | columns)


# Residuals.


def test_residuals_are_those_of_the_fit_against_the_same_draws_mean():
    x, residuals = dots(plots.residuals(plain(), seed=3))
    assert_array_equal(residuals, plain().residuals(seed=3))
    noise_sd = (FRAME["y"] - x) / residuals
    assert_allclose(noise_sd, noise_sd[0])
    assert noise_sd[0] == pytest.approx(float(plain().shared["noise_sd"]), rel=0.03)


def test_the_default_is_flat_under_a_true_model_where_posterior_means_are_not():
    _, result = crowd()
    ax, misleading = plots.residuals(result), plots.residuals(result, result.predict())

    def error(ax):
        gaps = [line(ax, f"{level:.0%}")[1] - stats.norm.ppf(level) for level in (0.1, 0.5, 0.9)]
        return np.sqrt(np.mean(np.square(gaps)))

    assert error(ax) < 0.11 < error(misleading)  # sampling error alone gives 0.075
    assert abs(np.corrcoef(dots(ax))[0, 1]) < 0.04
    assert "4,000 of 6,000" in title(ax)


def test_a_missing_curve_and_overdispersion_show():
    _, median = line(plots.residuals(plain().adapt(new_tasks(20, 100, bend=1.5)), "z"), "50%")
    assert min(median[0], median[-1]) > median[len(median) // 2] + 1
    ax = plots.residuals(plain().adapt(new_tasks(20, 100, noise=2)))
    assert (line(ax, "90%")[1] - line(ax, "10%")[1]).min() > 4


def test_residuals_follow_their_rows_through_dropped_and_adapted_ones():
    gaps = FRAME[:3].assign(x2=np.nan)
    first, added = pd.concat([gaps, FRAME]), pd.concat([simulate(seed=2, sizes=[4, 4]), gaps])
    with pytest.warns(UserWarning, match="(?i)dropped"):
        result = fit(first).adapt(added)
    rows = pd.concat([first, added])
    is_kept = rows["x2"].notna().to_numpy()
    expected = rows["z"][is_kept], result.residuals()[is_kept]
    for against in ("z", rows["z"], rows["z"].tolist()):
        assert_allclose(dots(plots.residuals(result, against)), expected)


def test_residuals_against_categories_dates_and_a_column_that_is_no_term():
    result = curved(CURVES[2])
    assert_allclose(dots(plots.residuals(result, "x"))[0], CURVED["x"])
    assert_allclose(dots(plots.residuals(result, "log(x)"))[0], np.log(CURVED["x"]))
    for name in "fg":
        ax, expected = plots.residuals(result, name), pd.Series(result.residuals())
        assert_allclose(line(ax, "50%")[1], expected.groupby(CURVED[name]).median())
    days = pd.date_range("2020", periods=len(FRAME))
    assert_allclose(dots(plots.residuals(result, days))[0], dates.date2num(days))


def test_the_normal_plot_and_its_band():
    ax, size = plots.residuals(plain(), kind="qq"), len(FRAME)
    ranks = np.arange(1, size + 1)
    assert_allclose(dots(ax), [stats.norm.ppf((ranks - 0.5) / size), np.sort(plain().residuals())])
    assert_allclose(band(ax).T, stats.norm.ppf(stats.beta(ranks, ranks[::-1]).interval(0.95)))


def test_a_mode_has_its_residuals_against_the_typical_task_and_says_so():
    ax = plots.residuals(logistic())
    assert_allclose(dots(ax), [logistic().predict(at="typical"), logistic().residuals()])
    assert "no draws" in title(ax)
    assert "no draws" in title(plots.calibration(logistic()))


# Calibration.


def test_bins_of_probabilities_have_wilsons_intervals():
    ax, rows = (
        plots.calibration(logistic(), bins=4, level=0.8),
        BINARY.assign(p=logistic().predict()),
    )
    bins = rows.groupby(pd.qcut(rows["p"], 4), observed=True)
    assert_allclose(line(ax, "y = 1"), bins[["p", "y"]].mean().T)
    tests = [stats.binomtest(y.sum(), len(y)) for _, y in bins["y"]]
    assert_allclose(bars(ax), [test.proportion_ci(0.8, "wilson") for test in tests])


def test_a_frequency_counts_as_so_many_rows():
    rows = simulate(mtl.Bernoulli(), seed=1, sizes=[200])
    counts = np.random.default_rng(0).integers(1, 5, len(rows))
    weighted = plots.calibration(logistic(), rows, weights=counts)
    repeated = plots.calibration(logistic(), rows.loc[rows.index.repeat(counts)])
    assert_allclose(line(weighted, "y = 1"), line(repeated, "y = 1"))
    assert_allclose(bars(weighted), bars(repeated))


def test_held_out_coverage_is_that_of_the_predictive_intervals():
    rows = new_tasks(300, 2, noise=2)
    ax = plots.calibration(plain(), rows, new_tasks="prior")
    for level, share in line(ax, "rows").T[[1, 4, 8]]:
        lower, _, upper = plain().predict_interval(rows, level, new_tasks="prior").T.values
        assert share == pytest.approx(rows["y"].between(lower, upper).mean(), abs=0.025)
    assert "600 held-out rows" in title(ax)


def test_bars_widen_when_the_tasks_err_as_wholes():
    rows = simulate(mtl.Bernoulli(), seed=1, sizes=[100] * 12)
    ax = plots.calibration(logistic(), rows.assign(y=rows["g"] % 2), bins=1)
    assert np.ptp(bars(ax)) > 0.3


def test_fitted_rows_do_not_flatter_the_intervals():
    rows, result = crowd()
    ax = plots.calibration(result)
    assert_allclose(*line(ax, "rows"), atol=0.03)
    assert "one posterior draw" in title(ax)
    lower, _, upper = result.predict_interval(rows, 0.5).T.values
    assert rows["y"].between(lower, upper).mean() > 0.65


# Effects.


def test_a_line_is_the_coefficients_with_the_others_at_their_medians():
    ax, result = plots.effects(plain(), "x1", tasks=[3, 7], level=0.8), plain()
    x, y = line(ax, "typical task")
    rows, mean = typical(FRAME, x1=x).assign(Intercept=1), result.population["mean"]
    assert (x[0], x[-1]) == (FRAME["x1"].min(), FRAME["x1"].max())
    assert_allclose(y, rows[mean.index] @ mean)
    own = rows[result.coef.columns] @ result.coef.loc[7] + rows["z"] * mean["z"]
    assert_allclose(line(ax, "g 7")[1], own, rtol=1e-6)
    expected = result.predict_interval(rows, 0.8, "mean", at="typical")
    assert_allclose(band(ax), expected[["lower", "upper"]])
    assert f"x2 = {rows['x2'][0]:.3g}, z = {rows['z'][0]:.3g}" in title(ax)


@pytest.mark.parametrize("formula", CURVES)
def test_every_term_of_a_column_moves_with_it(formula):
    result = curved(formula)
    ax = plots.effects(result, "x", tasks=5)
    x, y = line(ax, "typical task")
    assert (x[0], x[-1], ax.get_xlabel()) == (CURVED["x"].min(), CURVED["x"].max(), "x")
    assert_allclose(y, result.predict(typical(CURVED, x=x), at="typical"))
    assert_allclose(line(ax, "g 5")[1], result.predict(typical(CURVED, x=x, g=5)))


def test_a_term_stands_for_its_column_and_others_can_be_held():
    result = curved(CURVES[2])
    ax = plots.effects(result, "log(x)", held={"f": "$a_b$", "x2": 0})
    x, y = line(ax, "typical task")
    mean = result.population["mean"]
    assert_allclose(y, mean["Intercept"] + mean["log(x)"] * np.log(x))
    ax.figure.savefig(io.BytesIO(), format="raw")
    assert not any(x.get_parse_math() for x in ax.findobj(Text) if "$a_b$" in x.get_text())


def test_categories_have_points_and_intervals():
    result = curved("y ~ factor(k) + f + (factor(k) | g)")
    for name, values in {"k": [0, 5, 10], "f": ["$a_b$", "north"]}.items():
        ax = plots.effects(result, name)
        expected = result.predict_interval(
            typical(CURVED, **{name: values}), 0.9, "mean", at="typical"
        )
        assert [text.get_text() for text in ax.get_xticklabels()] == list(map(str, values))
        assert_allclose(bars(ax), expected[["lower", "upper"]])


def test_the_default_tasks_span_the_range():
    ax = plots.effects(plain(), "z")
    levels = plain().predict(typical(FRAME, g=np.arange(12)))
    drawn = [int(each.get_label().removeprefix("g ")) for each in ax.lines[1:]]
    assert drawn == list(np.argsort(-levels)[[0, 3, 6, 8, 11]])


def test_a_probability_is_the_logistic_of_the_predictor():
    mean, predictor = (plots.effects(logistic(), "z", of=of) for of in ("mean", "predictor"))
    assert_allclose(
        line(mean, "typical task")[1], special.expit(line(predictor, "typical task")[1])
    )
    assert (mean.get_ylabel(), predictor.get_ylabel()) == (
        "probability of y = 1",
        "log odds of y = 1",
    )


def test_arrays_hold_the_other_columns_at_their_means():
    X, common = FRAME[["x1", "x2"]], FRAME[["z"]]
    tasks = mtl.Tasks(X, FRAME["y"], task=FRAME["g"], common=common)
    result = mtl.Model(mtl.Noisy(), mtl.Gaussian()).fit(tasks, progress=False)
    x, y = line(plots.effects(result, "z"), "typical task")
    mean = result.population["mean"]
    assert_allclose(y, mean["Intercept"] + X.mean() @ mean[X.columns] + mean["z"] * x)
    given = plots.effects(result, "z", data=X, common=common)
    assert_allclose(line(given, "typical task"), [x, y])


def test_a_loaded_fit_draws_the_same_curve_or_asks_for_data():
    result = curved("y ~ x + I(x^2) + f + (x + I(x^2) | g)")
    expected = line(plots.effects(result, "x"), "typical task")
    assert_allclose(line(plots.effects(reloaded(result, True), "x"), "typical task"), expected)
    for original, rows in [(result, False), (curved(CURVES[0]), True)]:
        loaded = reloaded(original, rows)
        with pytest.raises(ValueError, match=r"values of 'x'.*data="):
            plots.effects(loaded, "x")
        drawn = [plots.effects(own, "x", data=CURVED) for own in (loaded, original)]
        assert_allclose(*(line(ax, "typical task") for ax in drawn))
    with pytest.raises(ValueError, match=r"against=frame\['x'\]"):
        plots.residuals(loaded, "x")
    for plot, advice in [(plots.residuals, "rows=True"), (plots.calibration, "data=")]:
        with pytest.raises(ValueError, match=advice):
            plot(reloaded(result, False))


def test_the_record_of_a_long_frame_is_small_and_has_its_extremes():
    x = np.random.default_rng(0).normal(size=200_000)
    kind = np.where(np.arange(len(x)) == 7, "rare", "usual")
    frame = pd.DataFrame({"x": x, "f": kind, "objects": [None, *(x[1:] > 4)]})
    inputs = Inputs.of(dict(frame.items()))
    assert set(inputs.values("objects")) == {False, True}
    assert len(inputs.values("x")) < 5010
    assert (inputs.values("x").min(), inputs.values("x").max()) == (x.min(), x.max())
    assert set(inputs.values("f")) == {"rare", "usual"}


@pytest.mark.parametrize(
    ("plot", "options", "message"),
    [
        ("residuals", {"against": "w"}, "no 'w'.*'x1'"),
        ("residuals", {"against": [1, 2]}, "each of the 140 rows"),
        ("residuals", {"against": np.full(140, np.nan)}, "missing in every"),
        ("residuals", {"against": FRAME.index.astype(str)}, "140 categories"),
        ("residuals", {"against": "z", "kind": "qq"}, "no meaning"),
        ("calibration", {"bins": 5}, "for probabilities"),
        ("calibration", {"weights": FRAME["z"]}, "no data was given"),
        ("effects", {"term": "w"}, "columns 'x1', 'x2', 'z'"),
        ("effects", {"tasks": [99]}, "no task 99"),
        ("effects", {"term": "z", "held": {"z": 1}}, "other columns are 'x1', 'x2'"),
        ("effects", {"data": FRAME.assign(z=np.nan)}, "no complete rows"),
    ],
)
def test_refusals_come_before_any_figure(plot, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(plots, plot)(plain(), **options)
    assert not plt.get_fignums()


# Drift.


def over_time(levels, slopes, labels):
    """Return the plain fit's shape, with tasks that have these intercepts and slopes of x1."""
    g, rng = np.arange(len(levels)).repeat(20), np.random.default_rng(0)
    x1, x2, z = rng.normal(size=(3, len(g)))
    y = rng.normal(levels[g] + slopes[g] * x1)
    return pd.DataFrame({"y": y, "x1": x1, "x2": x2, "z": z} | {k: x[g] for k, x in labels.items()})


def test_drift_opens_on_a_trend_and_not_on_larger_noise():
    time, noise = np.arange(240), np.random.default_rng(1).normal(0, 5, 240)
    result = fit(over_time(noise, np.sin(time / 40), {"g": time}))
    assert plots.coefficients(result).get_xlabel() == "Intercept"
    ax = plots.drift(result)
    assert ax.get_ylabel() == "x1"
    assert_allclose(ax.lines[-1].get_ydata(), np.sin(time / 40), atol=0.3)


def test_a_panel_opens_on_what_moves_within_units_and_sums_up_many():
    store, week = np.indices((40, 6)).reshape(2, -1)
    labels = {"store": np.char.add("s", store.astype(str)), "week": week}
    rows = over_time(0.5 * store, 0.3 * week, labels)
    result = fit(rows, formula="y ~ x1 + x2 + z + (x1 + x2 | store:week)")
    ax = plots.drift(result)
    by_week = result.coef["x1"].groupby(lambda label: int(label.split(":")[1]))
    assert (ax.get_ylabel(), len(ax.lines)) == ("x1", 31)
    assert_allclose(ax.lines[-1].get_ydata(), by_week.median())
    assert_allclose(band(ax), by_week.quantile(np.array([0.1, 0.9])).unstack())


# Other likelihoods, engines and kinds of data.

RNG = np.random.default_rng(0)
COUNTS = FRAME.assign(y=RNG.poisson(np.exp(FRAME["y"] / 8)), n=RNG.integers(1, 4, len(FRAME)))
TRIALS = COUNTS.assign(n=COUNTS["y"] + COUNTS["n"] * (FRAME.index > 0))
RANKS = FRAME.assign(y=pd.qcut(FRAME["y"], 4, list("dcba")))
WAVES = CURVED.assign(y=np.sin(2 * FRAME["x1"]) * (FRAME["g"] % 2 * 2 - 1) + 0.05 * FRAME["z"])
FORMULAS = {
    "svi": (FRAME, {"engine": ENGINES[1]}),
    "nuts": (FRAME, {"engine": ENGINES[2]}),
    "pooled": (FRAME, {"prior": mtl.Pooled()}),
    "independent": (FRAME, {"prior": mtl.Independent()}),
    "mixture": (FRAME, {"prior": mtl.Mixture([mtl.Pooled(), mtl.Subspace(1)])}),
    "evolving": (FRAME, {"prior": mtl.Evolving()}),
    "curves": (WAVES, {"prior": mtl.ProcessClusters(2), "formula": "y ~ x1 + (x1 | g)"}),
    "precision": (COUNTS, {"weights": "n", "weight_type": "precision"}),
    "sampling": (COUNTS, {"weights": "n", "weight_type": "sampling"}),
    "bernoulli": (BINARY, {"likelihood": mtl.Bernoulli()}),
    "binomial": (TRIALS, {"likelihood": mtl.Binomial(), "trials": "n"}),
    "ordinal": (RANKS, {"likelihood": mtl.Ordinal()}),
    "counts": (
        COUNTS,
        {"likelihood": mtl.Poisson(), "formula": "y ~ x1 + offset(log(n)) + (x1 | g)"},
    ),
}


def draw_all(result, column, *data, **keywords):
    """Draw each plot, and return that of the column's effect."""
    residuals = result.residuals()
    for ax in (plots.residuals(result), plots.residuals(result, column)):
        assert_allclose(np.sort(dots(ax)[1]), np.sort(residuals[~np.isnan(residuals)]))
    plots.residuals(result, kind="qq")
    for ax in (plots.calibration(result), plots.calibration(result, *data, **keywords)):
        assert np.isfinite(bars(ax)).all()
    plots.effects(result, of="predictor").figure.savefig(io.BytesIO(), format="raw")
    return plots.effects(result, column, tasks=[3])


@sweep
@pytest.mark.parametrize("name", FORMULAS)
def test_every_kind_of_fit(name):
    frame, options = FORMULAS[name]
    result = fit(frame, **options)
    ax = draw_all(result, "x1", frame)
    x, y = line(ax, "typical task")
    rows = typical(frame, x1=x, g=3)
    assert_allclose(y, result.predict(rows, at="typical"))
    assert_allclose(line(ax, "g 3")[1], result.predict(rows))
    if name == "binomial":
        shares = (
            np.average(result.predict(), weights=frame["n"]),
            frame["y"].sum() / frame["n"].sum(),
        )
        assert_allclose(line(plots.calibration(result, frame, bins=1), "rows")[:, 0], shares)
    if name == "ordinal":
        shares = result.predict_proba()[:, 1].mean(), 0.25
        assert_allclose(line(plots.calibration(result, frame, bins=1), "y = c")[:, 0], shares)
    if name == "counts":
        ends = result.predict_interval(rows, at="typical")[["lower", "upper"]]
        assert_allclose(band(plots.effects(result, "x1", of="observation")), ends)
        # Whole numbers would put most rows inside the narrowest interval.
        assert line(plots.calibration(result, frame), "rows")[1, 0] < 0.25


@sweep
@pytest.mark.parametrize("formula", [CROSSED, "y ~ x + z + (x | user) + (x | item)"])
def test_further_factors_have_no_effect_on_a_tasks_curve(formula):
    frame = ratings()
    result = fit(frame, formula=formula)
    x, y = line(draw_all(result, "x", frame), "user 3")
    coef, common = result.coef.loc[3], result.population.loc["z", "mean"]
    expected = coef["Intercept"] + coef["x"] * x + common * frame["z"].quantile(0.5, "lower")
    assert_allclose(y, expected, atol=0.01)
    assert_allclose(dots(plots.residuals(result, "item"))[0].round(), frame["item"])


@sweep
def test_a_choice_is_drawn_against_one_typical_rival():
    frame = simulate_choices()
    result = fit_choices(frame)
    x, y = line(draw_all(result, "x1", frame), "g 3")
    trips = np.arange(len(x))
    rows = pd.concat([typical(frame, x1=x, g=3, trip=trips), typical(frame, g=3, trip=trips)])
    assert_allclose(y, result.predict(rows.reset_index())[: len(x)], atol=1e-3)
    for against in ("x1", frame["x1"]):
        drawn = dots(plots.residuals(result, against)).T
        assert_allclose(
            sorted(map(tuple, drawn)), sorted(zip(frame["x1"], result.residuals(), strict=True))
        )


@sweep
def test_each_class_has_a_curve():
    frame = simulate_classes()
    result = fit_classes(frame)
    ax = draw_all(result, "x", frame)
    x, y = line(ax, "car")
    assert_allclose(y, result.predict(typical(frame, x=x), at="typical")[:, 1])
    shares = result.predict(frame)[:, 1].mean(), (frame["y"] == "car").mean()
    assert_allclose(line(plots.calibration(result, frame, bins=1), "y = car")[:, 0], shares)


@sweep
@pytest.mark.parametrize(
    ("width", "prior", "engine", "stored"),
    [
        (2, mtl.Noisy(), mtl.EM(), np.asarray),
        (400, mtl.RelevantDimensions(), mtl.EM(), np.asarray),
        (400, mtl.JointSparse(strength=10.0), mtl.MAP(), sparse.csr_array),
    ],
)
def test_several_outputs_and_wide_data(width, prior, engine, stored):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, width))
    Y = rng.normal(X[:, [1]] * rng.normal(0, 3, 6), 0.3)
    Y[4, 2] = np.nan
    tasks = mtl.Tasks.from_multioutput(stored(X), Y)
    result = mtl.Model(prior, mtl.Gaussian()).fit(tasks, engine, progress=False)
    x, y = line(draw_all(result, "x1", X, Y), "task 3")
    rows = np.tile(X.mean(axis=0), (len(x), 1))
    rows[:, 1] = x
    assert_allclose(y, result.predict(rows)[:, 3], atol=1e-8)
    for against in ("x1", X[:, 1], np.tile(X[:, [1]], 6)):
        assert_allclose(dots(plots.residuals(result, against))[0], np.delete(X[:, 1].repeat(6), 26))


@sweep
def test_functions_of_arrays_are_drawn_against_their_input():
    tasks = mtl.Tasks(WAVES[["x1"]], WAVES["y"], task=WAVES["g"])
    result = mtl.Model(mtl.ProcessClusters(2), mtl.Gaussian()).fit(tasks, progress=False)
    x, y = line(draw_all(result, "x1", WAVES[["x1"]], WAVES["y"], task=WAVES["g"]), "g 3")
    assert_allclose(y, result.predict(x[:, None], task=np.full(len(x), 3)))
    assert_allclose(dots(plots.residuals(result, "x1"))[0], WAVES["x1"])
