"""What the plots draw, against values worked out from the rows and from a fit's public members."""

import io
import subprocess
import sys
from dataclasses import replace
from functools import cache
from itertools import combinations

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from examples import ENGINES, SIZES, fit, simulate, with_state
from matplotlib import dates
from matplotlib.figure import Figure
from matplotlib.text import Text
from scipy import special, stats

import mtl_ppl as mtl
from mtl_ppl import plots
from mtl_ppl.fit import state_of

pytestmark = pytest.mark.usefixtures("normal_bound")

FRAME = simulate()
BINARY = simulate(mtl.Bernoulli())
# The first two tasks have fewer rows than varying terms.
ESTIMABLE = list(range(2, len(SIZES)))
ODD = ["$a_b$", "_x", "<b>", "größe", "km/h", r"$\nonsense{$"]
LONG = [f"{'a very long name, ' * 9}{end}" for end in ("north", "south")]
NAMES = [*ODD, *LONG, "a", "b", "c", "d"]
USED = {7: 3.0, 150: 2.0, 399: 1.0}
UNITS = 10.0 ** (np.arange(400) % 4)
WIDE = np.random.default_rng(0).normal(size=(60, 400)) * UNITS


def wide_tasks():
    rng = np.random.default_rng(1)
    coef = np.array(list(USED.values()))[:, None] * rng.choice([-1, 1], (3, 6))
    return mtl.Tasks.from_multioutput(WIDE, rng.normal((WIDE / UNITS)[:, list(USED)] @ coef, 0.3))


def odd_fit():
    labels = pd.Categorical.from_codes(FRAME["g"], NAMES, ordered=True)
    X = FRAME[["x1", "x2"]].set_axis([ODD[-1], ODD[1]], axis=1)
    tasks = mtl.Tasks(X, FRAME["y"], task=labels, common=FRAME[["z"]])
    return mtl.Model(mtl.Subspace(2), mtl.Gaussian()).fit(tasks)


def curves():
    y = np.sin(2 * FRAME["x1"]) * (FRAME["g"] % 2 * 2 - 1) + 0.05 * FRAME["z"]
    return fit(FRAME.assign(y=y), mtl.ProcessClusters(2), formula="y ~ x1 + (x1 | g)")


def crowd():
    rows = simulate(seed=1, sizes=np.resize(SIZES[:6], 5000))
    return fitted("em").adapt(rows.assign(g=rows["g"] + len(SIZES)))


def wide(prior, engine=None):
    return mtl.Model(prior, mtl.Gaussian()).fit(wide_tasks(), engine or mtl.EM(), progress=False)


RECIPES = {
    "em": lambda: fit(FRAME),
    "svi": lambda: fit(FRAME, engine=ENGINES[1]),
    "nuts": lambda: fit(FRAME, engine=ENGINES[2]),
    "logistic map": lambda: fit(BINARY, likelihood=mtl.Bernoulli(), engine=mtl.MAP()),
    "mixture": lambda: fit(FRAME, mtl.Mixture([mtl.Pooled(), mtl.Subspace(1)])),
    "intercepts": lambda: fit(FRAME, formula="y ~ x1 + (1 | g)"),
    "odd": odd_fit,
    "curves": curves,
    "crowd": crowd,
    "wide basis": lambda: wide(mtl.SparseSources(2)),
    "wide relevance": lambda: wide(mtl.RelevantDimensions()),
    "selection": lambda: wide(mtl.JointSparse(strength=10.0), mtl.MAP()),
}


@cache
def fitted(name):
    return RECIPES[name]()


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def relabelled(labels):
    """Return the plain fit with other task labels. It has the same shape, so nothing compiles."""
    return fit(FRAME.assign(g=labels[FRAME["g"].to_numpy()]))


def marks(ax, label):
    (found,) = [each for each in ax.collections if each.get_label() == label]
    return np.asarray(found.get_offsets())


def ticks(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def intervals(ax):
    """Return the ends of the lines that `coefficients` drew, by the integer label beside each."""
    ends = np.array(ax.collections[1].get_segments())[:, :, 0]
    return ends[np.argsort([int(name) for name in ticks(ax.yaxis)])]


def rendered(ax):
    ax.figure.savefig(io.BytesIO(), format="raw")
    return ax


def assert_apart(texts):
    boxes = [Text.get_window_extent(text).padded(-0.5) for text in texts]
    assert len(boxes) > 1
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))


def least_squares(frame, result):
    slope = result.population.loc["z", "mean"]
    designs = [(rows.assign(one=1)[["one", "x1", "x2"]], rows) for _, rows in frame.groupby("g")]
    return np.array([np.linalg.lstsq(X, rows["y"] - slope * rows["z"])[0] for X, rows in designs])


@pytest.mark.parametrize("name", ["em", "nuts", "mixture"])
def test_shrinkage_joins_least_squares_to_the_fit(name):
    result = fitted(name)
    ax = plots.shrinkage(result, ["x2", "Intercept"])
    alone, together = least_squares(FRAME, result)[:, [2, 0]], result.coef[["x2", "Intercept"]]
    moves = np.stack([alone, together], axis=1)[ESTIMABLE]
    np.testing.assert_allclose(ax.collections[0].get_segments(), moves, rtol=1e-7)
    np.testing.assert_allclose(marks(ax, "alone"), alone[ESTIMABLE], rtol=1e-7)
    np.testing.assert_allclose(marks(ax, "multi-task"), together)
    np.testing.assert_allclose(marks(ax, "average")[0], result.population["mean"][together.columns])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x2", "Intercept")
    assert "2 tasks with no estimate alone" in ax.get_title()


def test_shrinkage_counts_adapted_rows_and_keeps_the_terms_that_they_determine():
    rows = simulate(seed=2, sizes=[6, 9]).assign(g=lambda rows: 99 * rows["g"])
    rows.loc[rows["g"] == 99, "x2"] = 4.0
    result = fitted("em").adapt(rows)
    expected = np.delete(least_squares(pd.concat([FRAME, rows]), result), 1, axis=0)
    slopes, intercepts = (marks(plots.shrinkage(result, t), "alone") for t in ("x1", "Intercept"))
    np.testing.assert_allclose(slopes[:, 1], expected[:, 1], rtol=1e-7)
    np.testing.assert_allclose(intercepts[:, 1], expected[:-1, 0], rtol=1e-7)


def test_shrinkage_of_a_logistic_mode_is_one_newton_step():
    result, expected = fitted("logistic map"), []
    for task in ESTIMABLE:
        rows, coef = BINARY[BINARY["g"] == task], result.coef.loc[task].to_numpy()
        X = rows.assign(one=1)[["one", "x1", "x2"]].to_numpy()
        p = special.expit(X @ coef + result.population.loc["z", "mean"] * rows["z"].to_numpy())
        expected.append(coef + np.linalg.solve(X.T * p * (1 - p) @ X, X.T @ (rows["y"] - p)))
    drawn = marks(plots.shrinkage(result, ["x1", "x2"]), "alone, approximately")
    np.testing.assert_allclose(drawn, np.array(expected)[:, 1:], rtol=1e-5)


def test_a_wild_estimate_does_not_set_the_scale():
    rows = simulate(seed=3, sizes=[3]).assign(g=99, x1=[1, 1.001, 1.0003])
    result = fitted("em").adapt(rows)
    ax = plots.shrinkage(result, "x1")
    assert np.abs(marks(ax, "alone")[-1, 1]) > 20 * np.ptp(ax.get_ylim())
    assert ax.get_ylim()[0] < result.coef["x1"].min() < result.coef["x1"].max() < ax.get_ylim()[1]
    assert "1 estimate off the scale" in ax.get_title().replace("\n", " ")


def test_a_baseline_is_matched_by_task():
    ax = plots.shrinkage(fitted("selection"), ["x7", "x150"], baseline=fitted("wide relevance"))
    np.testing.assert_allclose(marks(ax, "baseline"), fitted("wide relevance").coef[["x7", "x150"]])
    backward = relabelled(pd.Categorical(range(12), range(11, -1, -1)))
    assert backward.coef.index[0] == 11
    ax = plots.shrinkage(fitted("em"), baseline=backward)
    np.testing.assert_allclose(marks(ax, "baseline"), marks(ax, "multi-task"), rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "term"), [("em", "Intercept"), ("em", "x2"), ("wide basis", "x7")]
)
def test_normal_intervals(name, term):
    result = fitted(name)
    ax, mean = plots.coefficients(result, term, level=0.8), result.coef[term]
    expected = stats.norm(mean, result.coef_sd[term]).interval(0.8)
    np.testing.assert_allclose(intervals(ax), np.transpose(expected))
    np.testing.assert_allclose(ax.collections[0].get_offsets()[:, 0], np.sort(mean)[::-1])
    assert ax.lines[0].get_xdata()[0] == result.population.loc[term, "mean"]
    assert ax.yaxis_inverted()


@pytest.mark.parametrize(
    ("name", "draws", "error"), [("nuts", 800, 0.002), ("mixture", 4000, 0.02)]
)
def test_intervals_hold_their_share_of_the_draws(name, draws, error):
    lower, upper = intervals(plots.coefficients(fitted(name), "Intercept", level=0.8)).T
    coef = fitted(name).draws(draws)["coef"].sel(feature="Intercept").to_numpy()
    shares = [(coef < lower).mean(axis=0), (coef > upper).mean(axis=0)]
    np.testing.assert_allclose(shares, 0.1, atol=error)


def test_a_point_estimate_claims_no_interval():
    ax = plots.coefficients(fitted("logistic map"))
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["task", "average"]
    ax = plots.drift(fitted("logistic map"))
    assert not ax.collections
    assert not ax.get_title()


def test_default_terms_are_those_in_which_tasks_differ_most_whatever_their_units():
    # The 150th column's coefficients are the larger in the data's units.
    assert plots.coefficients(fitted("selection")).get_xlabel() == "x7"
    ax = plots.shrinkage(fitted("selection"), baseline=fitted("wide relevance"))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x7", "x150")


def test_map_by_cluster_has_principal_components_and_marks_doubt():
    faint = {"weights": 1e-6, "weight_type": "frequency"}
    even = fit(FRAME, mtl.Mixture([mtl.Pooled(), mtl.Subspace(1)]), priors={"weights": [0.5, 0.5]})
    result = even.adapt(FRAME[:1].assign(g=99), **faint)  # a task that is in doubt
    ax, shares = plots.task_map(result), result.local["membership"].to_numpy()
    columns = FRAME[["x1", "x2"]]
    standard = result.coef[["x1", "x2"]] * columns.std(ddof=0)
    standard["level"] = result.coef["Intercept"] + result.coef[["x1", "x2"]] @ columns.mean()
    standard = (standard - standard.mean()).to_numpy() / FRAME["y"].std(ddof=0)
    scores = standard @ np.linalg.eigh(standard.T @ standard)[1][:, :0:-1]
    clusters = np.unique(shares.argmax(axis=1))
    for cluster, drawn in zip(clusters, ax.collections, strict=True):
        own = shares.argmax(axis=1) == cluster
        np.testing.assert_allclose(np.abs(drawn.get_offsets()), np.abs(scores[own]), atol=1e-9)
        is_hollow = (drawn.get_facecolors() == 1).all(axis=1)
        np.testing.assert_array_equal(is_hollow, shares[own, cluster] < 0.8)
    assert 0 < (shares.max(axis=1) < 0.8).sum() < len(shares)


def test_map_by_source():
    result = fitted("odd")
    ax, sources = plots.task_map(result), result.local["sources"].to_numpy()
    lengths = np.linalg.norm(plots.basis(result).images[0].get_array(), axis=0)
    strongest = np.abs(sources * lengths).argmax(axis=1)
    for source in np.unique(strongest):
        np.testing.assert_allclose(marks(ax, str(source)), sources[strongest == source])


def test_map_sums_up_small_groups_and_tasks_with_no_source():
    task_index = state_of(fitted("em")).task_index
    sources = np.eye(10)[[0, 1, 2, 3, 4, 5, 6, 7, 8, 8, 9, 9]] * (np.arange(12) > 0)[:, None]
    marginals = task_index.posterior.tasks._replace(local={"sources": sources[None]})
    task_index = replace(task_index, posterior=replace(task_index.posterior, tasks=marginals))
    entries = (
        plots.task_map(with_state(fitted("em"), task_index=task_index)).get_legend().get_texts()
    )
    expected = ["5: 1 task", "8: 2 tasks", "9: 2 tasks", "2 more: 2 tasks", "none: 1 task"]
    assert [text.get_text() for text in entries[4:]] == expected


def test_map_of_one_source_in_a_mixture_names_each_row():
    ax = plots.task_map(fitted("mixture"), "1.sources")
    values, rows = marks(ax, "0").T
    np.testing.assert_allclose(values, fitted("mixture").local["1.sources"][:, 0])
    assert [ticks(ax.yaxis)[int(row)] for row in rows] == list(map(str, range(12)))


@pytest.mark.slow
def test_map_of_functions_sets_their_clusters_apart():
    ax = plots.task_map(fitted("curves"))
    left, right = sorted((marks(ax, cluster)[:, 0] for cluster in "01"), key=np.mean)
    assert left.max() < 0 < right.min()


def test_basis_is_in_standard_units():
    entries = fitted("mixture").shared["1.basis"].to_numpy()[:, 0]
    columns, ax = FRAME[["x1", "x2"]], plots.basis(fitted("mixture"))
    expected = [entries[0] + entries[1:] @ columns.mean(), *entries[1:] * columns.std(ddof=0)]
    np.testing.assert_allclose(ax.images[0].get_array()[:, 0], expected / FRAME["y"].std(ddof=0))
    assert ticks(ax.yaxis) == ["Intercept", "x1", "x2"]
    assert ax.images[0].norm(0.0) == 0.5


def test_each_source_in_use_gets_its_share_of_a_wide_basis():
    entries = np.zeros((400, 3))
    entries[[30, 20, 10, 40, 50], 0] = [9, -8, 7, 6, 5]
    entries[[300, 200, 100], 1] = [-3, 2, 1]
    entries[399, 2] = 1e-6
    entries /= WIDE.std(axis=0)[:, None]
    entries = np.vstack([-WIDE.mean(axis=0) @ entries, entries])
    task_index = state_of(fitted("wide basis")).task_index
    posterior = replace(task_index.posterior, reported={"basis": entries})
    ax = plots.basis(
        with_state(fitted("wide basis"), task_index=replace(task_index, posterior=posterior)), 4
    )
    assert ticks(ax.yaxis) == ["x30", "x20", "x300", "x200"]
    assert "4 largest of 401" in ax.get_title()


@pytest.mark.parametrize("name", ["wide relevance", "selection"])
def test_relevance_ranks_the_features_in_use_first(name):
    assert ticks(plots.relevance(fitted(name), 3).yaxis) == [f"x{column}" for column in USED]


def test_relevance_leaves_out_a_crowd_of_unused_features():
    ax, coef = plots.relevance(fitted("selection")), fitted("selection").coef.iloc[:, 1:]
    assert set(ticks(ax.yaxis)) == set(coef.columns[coef.any()])


def test_relevance_is_the_root_mean_square_or_the_learned_scale():
    ax, slopes = plots.relevance(fitted("em")), fitted("em").coef[["x1", "x2"]]
    expected = np.sqrt((slopes**2).mean()) * FRAME[["x1", "x2"]].std() / FRAME["y"].std()
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], expected[ticks(ax.yaxis)])

    result = fitted("wide relevance")
    first, second = (bar.get_width() for bar in plots.relevance(result, 2).patches)
    scales = np.sqrt(result.shared["relevance"].sel(feature=["x7", "x150"]).to_numpy())
    spreads = WIDE.std(axis=0)[[7, 150]]
    np.testing.assert_allclose(first / second, np.divide(*scales * spreads))


def test_drift_puts_adapted_times_in_order():
    result = fitted("em").adapt(simulate(seed=2, sizes=[5]).assign(g=-3))
    ax = plots.drift(result, ["x1", "x2"], level=0.5)
    coef, sd = result.coef.sort_index(), result.coef_sd.sort_index()
    for term, line, band in zip(["x1", "x2"], ax.lines, ax.collections, strict=True):
        np.testing.assert_allclose(line.get_xydata(), coef[term].reset_index())
        analysis = pd.DataFrame(band.get_paths()[0].vertices).groupby(0)[1].agg(["min", "max"])
        np.testing.assert_allclose(analysis.T, stats.norm(coef[term], sd[term]).interval(0.5))


@pytest.mark.parametrize("kind", ["dates", "zoned", "periods"])
def test_drift_over_dates(kind):
    months = pd.date_range("2020", periods=12, freq="MS")
    times = months.tz_localize("Asia/Tokyo") if kind == "zoned" else months
    ax = rendered(plots.drift(relabelled(months.to_period() if kind == "periods" else times)))
    np.testing.assert_allclose(ax.lines[0].get_xydata()[:, 0], dates.date2num(times), atol=1e-6)
    assert "Jul" in ticks(ax.xaxis)


def test_drift_leaves_a_gap_for_an_unseen_category():
    levels = list("mlkjihgfedcba")
    ax = plots.drift(relabelled(pd.Categorical(np.delete(levels, 2), levels, ordered=True)))
    np.testing.assert_array_equal(ax.lines[0].get_xdata(), np.delete(np.arange(13), 2))
    assert ticks(ax.xaxis) == [levels[int(place)] for place in ax.get_xticks()]


def test_convergence_of_an_ascent():
    counts = np.random.default_rng(0).poisson(np.kron(np.eye(2), np.ones((10, 6))) + 0.3)
    for result in (fitted("em"), fitted("selection"), mtl.unsupervised.LDA(2).fit(counts)):
        ax, changes = plots.convergence(result), np.abs(np.diff(result.history))
        np.testing.assert_array_equal(ax.lines[0].get_ydata(), result.history)
        np.testing.assert_array_equal(ax.child_axes[0].lines[0].get_ydata(), changes[changes > 0])
        assert ": converged" in ax.get_title()


def test_convergence_says_when_a_run_was_cut_short():
    with pytest.warns(UserWarning, match="did not converge"):
        result = fit(FRAME, engine=mtl.EM(max_steps=1))
    assert "NOT CONVERGED, step limit" in rendered(plots.convergence(result)).get_title()


def test_convergence_of_chains_marks_divergences():
    outcome = state_of(fitted("nuts")).outcome
    diverging = np.zeros((2, 400), bool)
    diverging[[0, 1], [9, 299]] = True
    outcome = replace(outcome, sample_stats=outcome.sample_stats | {"diverging": diverging})
    ax = plots.convergence(with_state(fitted("nuts"), outcome=outcome))
    *chains, rug = ax.lines
    np.testing.assert_allclose(np.mean([c.get_ydata() for c in chains], 0), fitted("nuts").history)
    assert (len(chains), list(rug.get_xdata())) == (2, [10, 300])
    assert "largest R-hat" in ax.get_title()


def test_a_poor_start_does_not_flatten_the_elbo():
    history = fitted("svi").history
    history[:5] = -1e9
    result = with_state(
        fitted("svi"), outcome=replace(state_of(fitted("svi")).outcome, history=history)
    )
    ax = plots.convergence(result)
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), history)
    assert history[5:].min() - 10 < ax.get_ylim()[0] < np.quantile(history, 0.05)
    assert "below the scale" in ax.get_title()


@pytest.mark.parametrize(
    ("plot", "name", "options", "message"),
    [
        *[
            (plot, "curves", {}, "task_map needs none")
            for plot in ("shrinkage", "coefficients", "basis", "relevance", "drift")
        ],
        ("shrinkage", "wide basis", {}, "Pass baseline="),
        ("shrinkage", "selection", {}, "Pass baseline="),
        ("shrinkage", "em", {"terms": ["Intercept", "x1", "x2"]}, "from 1 to 2 terms"),
        ("coefficients", "em", {"term": "z"}, "'z' is common.*fit.population"),
        ("coefficients", "em", {"term": "x3"}, "varying terms are 'Intercept', 'x1', 'x2'"),
        ("coefficients", "em", {"level": 90}, "between 0 and 1"),
        ("task_map", "mixture", {"by": "sources"}, "'membership', '1.sources'"),
        ("basis", "em", {}, "Subspace"),
        ("relevance", "intercepts", {}, "only the intercept varies"),
        ("relevance", "em", {"n": 0}, "at least 1"),
        ("drift", "em", {"terms": []}, "given 0 terms"),
    ],
)
def test_refusals_come_before_any_figure(plot, name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(plots, plot)(fitted(name), **options)
    assert not plt.get_fignums()


def test_refusals_that_depend_on_the_data():
    named = relabelled(np.array(NAMES))
    with pytest.raises(ValueError, match="numbers, dates or ordered categories"):
        plots.drift(named)
    with pytest.raises(ValueError, match="baseline lacks the tasks 0, 1"):
        plots.shrinkage(fitted("em"), baseline=named)
    with pytest.raises(ValueError, match="baseline lacks the varying terms 'x1'"):
        plots.shrinkage(fitted("em"), "x1", baseline=fitted("intercepts"))
    with pytest.warns(UserWarning, match="constant within every task"):
        constant = fit(FRAME.assign(x2=FRAME["g"] ** 0.5))
    with pytest.raises(ValueError, match="No task has enough rows of its own to estimate 'x2'"):
        plots.shrinkage(constant, "x2")
    assert not plt.get_fignums()


@pytest.mark.parametrize("plot", plots.__all__)
def test_wrong_types(plot):
    with pytest.raises(TypeError, match=r"takes a Fit.*not DataFrame"):
        getattr(plots, plot)(FRAME)
    with pytest.raises(TypeError, match="one matplotlib Axes"):
        getattr(plots, plot)(fitted("odd"), ax=Figure().subplots(2))


@pytest.mark.parametrize("plot", plots.__all__)
def test_only_the_given_axes_are_touched_and_estimates_need_no_rows(plot):
    figure, (given, current) = plt.subplots(1, 2)
    settings, random = mpl.rcParams.copy(), np.random.get_state()[1:3]  # noqa: NPY002
    reads_rows = plot in ("calibration", "effects", "residuals")
    result = fitted("odd") if reads_rows else with_state(fitted("odd"), training_rows=None)
    assert getattr(plots, plot)(result, ax=given) is given
    assert given.has_data()
    assert not current.has_data()
    assert (plt.get_fignums(), figure.axes, plt.gca()) == ([1], [given, current], current)
    assert mpl.rcParams == settings
    np.testing.assert_equal(np.random.get_state()[1:3], random)  # noqa: NPY002


def test_importing_leaves_pyplot_alone():
    code = "import sys, mtl_ppl.plots; sys.exit('matplotlib.pyplot' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("plot", "options", "expected"),
    [
        ("shrinkage", {"terms": [ODD[-1], "_x"]}, ODD),
        ("coefficients", {"term": ODD[-1]}, ODD),
        ("task_map", {}, ODD),
        ("basis", {}, [ODD[-1], "_x"]),
        ("relevance", {}, [ODD[-1], "_x"]),
        ("drift", {"terms": [ODD[-1], "_x"]}, ODD),
    ],
)
def test_names_stay_text(plot, options, expected):
    ax = rendered(getattr(plots, plot)(fitted("odd"), **options))
    texts = [text for text in ax.findobj(Text) if text.get_visible() and text.get_text() in ODD]
    assert {text.get_text() for text in texts} == set(expected)
    assert not any(text.get_parse_math() for text in texts)
    if plot == "drift":
        assert [text.get_text() for text in ax.get_legend().get_texts()] == options["terms"]
    if plot in ("shrinkage", "task_map"):
        assert_apart(ax.texts)


def test_long_names_stay_distinct_and_leave_room():
    ax = rendered(plots.coefficients(fitted("odd")))
    assert len(set(ticks(ax.yaxis))) == len(NAMES)
    assert ax.get_position().width > 0.5


@pytest.mark.parametrize("plot", ["shrinkage", "coefficients", "task_map", "drift"])
def test_a_crowd_is_all_drawn_with_few_artists(plot):
    ax = rendered(getattr(plots, plot)(fitted("crowd")))
    sizes = [len(each.get_offsets()) for each in ax.collections]
    assert 5012 in sizes + [len(line.get_xdata()) for line in ax.lines]
    assert len(ax.get_children()) < 20
    for axis in (ax.xaxis, ax.yaxis):
        assert_apart(axis.get_ticklabels())
    if plot == "coefficients":
        ranked = fitted("crowd").coef[ax.get_xlabel()].sort_values(ascending=False).index
        assert ticks(ax.yaxis) == list(ranked[ax.get_yticks().astype(int)].astype(str))
    if plot == "shrinkage":
        assert len(ax.collections[0].get_segments()) == 150


def test_one_varying_term():
    result = fitted("intercepts")
    residual = FRAME["y"] - result.population.loc["x1", "mean"] * FRAME["x1"]
    ax = rendered(plots.shrinkage(result))
    np.testing.assert_allclose(marks(ax, "alone")[:, 1], residual.groupby(FRAME["g"]).mean())
    np.testing.assert_allclose(marks(plots.task_map(result), "0")[:, 0], result.coef["Intercept"])
