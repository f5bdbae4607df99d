"""A file without the rows gives none away, and a default save loses no task.

Each way to rebuild rows is first shown to work on a file that has the weakness.
"""

from functools import cache
from unittest import mock

import examples
import numpy as np
import pandas as pd
import pytest
import rebuild
import released
import wide_twins
from corpora import events, plant
from examples import each
from numpy.testing import assert_allclose, assert_array_equal
from rebuild import count_found, count_parallel
from saved import assert_same_results, reloaded, results
from scipy import sparse

import mtl_ppl as mtl
from mtl_ppl.data.exposure import informative, singles_out_a_row
from mtl_ppl.data.landmarks import landmarks_for
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.fit import state_of
from mtl_ppl.results import saving
from mtl_ppl.solvers.wide import route
from mtl_ppl.storage import files
from mtl_ppl.unsupervised import LDA, NoveltyDetector

pytestmark = pytest.mark.integrates

FRAME = examples.simulate()  # its first two tasks have one row and two
LARGE = FRAME[FRAME["g"] > 1]
COLUMNS = ["x1", "x2", "z", "y"]
OFFERS_BOTH = r"rows=True.*rows=False"
VERSION_1 = released.FOLDER / "version-1"


@pytest.fixture
def write(tmp_path):
    """Save to a new file, and return its path."""

    def save(fit, rows=None):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.nc"
        fit.save(path, rows=rows)
        return path

    return save


@cache
def fitted():
    return examples.fit(FRAME)


def predictions(fit, *data, **task):
    found = results(fit, *data, **task)
    return {name: found[name] for name in ("mean", "interval", "density")}


def assert_leaves_out_the_small_tasks(fit, write, columns=COLUMNS):
    def count(path):
        return count_found(FRAME[columns], rebuild.from_summaries(path)[:, : len(columns)])

    assert count(write(fit, True)) == 1
    with pytest.raises(ValueError, match=r"2 tasks \(0, 1\) have only one or two.*" + OFFERS_BOTH):
        write(fit)
    path = write(fit, False)
    assert count(path) == 0
    loaded = mtl.load(path)
    assert loaded.coef.index.tolist() == list(range(2, 12))
    assert_same_results(predictions(loaded, LARGE), predictions(fit, LARGE), 1e-12)
    return loaded


def test_small_tasks_are_left_out_and_predict_as_new(write):
    loaded = assert_leaves_out_the_small_tasks(fitted(), write)
    assert "10 tasks, 137 rows" in repr(loaded)
    assert state_of(loaded).task_index.context.period == (2, 9)  # the labels can be read as times
    as_new = predictions(fitted(), FRAME[:3].assign(g=99))
    assert_same_results(predictions(loaded, FRAME[:3]), as_new, 1e-12)
    again = loaded.adapt(FRAME[:3])
    assert_allclose(again.coef.loc[[0, 1]], fitted().coef.loc[[0, 1]], rtol=1e-8)


@pytest.mark.slow
@each("engine", [mtl.MAP(), *examples.ENGINES[1:]])
def test_every_engine_leaves_them_out(engine, write):
    loaded = assert_leaves_out_the_small_tasks(examples.fit(FRAME, engine=engine), write)
    assert loaded.draws(3)["coef"].shape == (3, 10, 3)


@pytest.mark.slow
@each("prior", [mtl.Independent(), mtl.Duplicated()])
def test_other_priors_leave_them_out(prior, write):
    loaded = assert_leaves_out_the_small_tasks(examples.fit(FRAME, prior), write)
    if isinstance(prior, mtl.Independent):  # its population is the tasks' average
        assert_allclose(loaded.population["mean"][loaded.coef.columns], loaded.coef.mean())


@pytest.mark.slow
def test_a_classifier_leaves_them_out(write):
    frame = examples.simulate(mtl.Bernoulli())
    fit = examples.fit(frame, likelihood=mtl.Bernoulli())
    for rows, expected in [(True, 1), (False, 0)]:
        inputs = rebuild.from_summaries(write(fit, rows))[:, :3]
        assert count_found(frame[COLUMNS[:3]], inputs) == expected


@pytest.mark.slow
def test_the_only_row_added_to_a_large_task(write):
    fit = examples.fit(FRAME.assign(g=FRAME["g"].mask(FRAME.index > 135, np.arange(140) % 2)))
    row = examples.simulate(seed=1)[-1:]
    for adapted in (fit.adapt(row), mtl.load(write(fit)).adapt(row)):
        assert count_found(row[COLUMNS], rebuild.from_summaries(write(adapted, True))) == 1
        with pytest.raises(ValueError, match=r"\(11\) has the only row that adapt.*" + OFFERS_BOTH):
            write(adapted)
        assert count_found(row[COLUMNS], rebuild.from_summaries(write(adapted, False)), 0.2) == 0
    write(mtl.load(write(fit.adapt(FRAME[-3:]))).adapt(row))


def test_rows_that_adapt_adds_count(write):
    extra = FRAME[-6:].assign(g=[0, 0, 1, 20, 20, 20])
    whole = fitted().adapt(extra)
    assert_same_results(results(mtl.load(write(whole)), FRAME), results(whole, FRAME))

    loaded = mtl.load(write(whole))
    write(loaded.adapt(FRAME[-3:].assign(g=[5, 5, 5])))
    for newcomer in (FRAME[-2:], FRAME.iloc[[-1, -1, -1]]):
        adapted = loaded.adapt(newcomer.assign(g=30))
        with pytest.raises(ValueError, match=r"1 task \(30\) has only one or two"):
            write(adapted)
        # With rows=True the file has all that the fit does, and is still known to need a choice.
        assert 30 not in mtl.load(write(mtl.load(write(adapted, True)), False)).coef.index
    with pytest.raises(ValueError, match=r"1 task \(30\)"):
        write(loaded.adapt(FRAME[-1:].assign(g=30), weights=[9]))


@pytest.mark.parametrize("change", ["left out", "added"])
def test_one_row_cannot_be_subtracted_from_the_totals(change, write):
    frame = FRAME.assign(g=FRAME["g"].mask(FRAME.index == 139, 1))  # only the first task is small
    if change == "added":  # to that task, which would show as much if it were left out
        frame.loc[138, "g"] = 0
    fit, extra = examples.fit(frame), examples.simulate(seed=1)[:1]
    fit, rows = (fit.adapt(extra), extra) if change == "added" else (fit, frame[:1])
    with mock.patch.object(saving, "with_hidden_totals", lambda posterior, *_: posterior):
        assert count_found(rows[COLUMNS], rebuild.from_summaries(write(fit, False))) == 1
    path = write(fit, False)
    assert count_found(rows[COLUMNS], rebuild.from_summaries(path), 0.2) == 0

    loaded = mtl.load(path)
    assert_same_results(predictions(loaded, LARGE), predictions(fit, LARGE), 1e-12)
    ours, theirs = (each.adapt(examples.simulate(seed=2)[-3:]) for each in (loaded, fit))
    assert (abs(ours.coef.loc[11] - theirs.coef.loc[11]) < 0.05 * theirs.coef_sd.loc[11]).all()


@pytest.mark.slow
def test_a_response_cannot_be_read_from_its_neighbours_in_a_chain(write):
    frame = FRAME.assign(g=FRAME["g"].replace({0: 5.5, 1: 2}))
    fit, row = examples.fit(frame, mtl.Evolving()), frame[:1]
    others = frame[1:]

    def response_that_explains_the_means(loaded):
        low, high = (loaded.adapt(row.assign(y=y)).predict(others) for y in (0.0, 1.0))
        return (high - low) @ (loaded.predict(others) - low) / ((high - low) ** 2).sum()

    with mock.patch("mtl_ppl.results.task_index.gram.with_means_explained", lambda x, _: x):
        weak = mtl.load(write(fit, False))
    assert response_that_explains_the_means(weak) == pytest.approx(row["y"].item(), abs=1e-6)
    loaded = mtl.load(write(fit, False))
    assert_array_equal(loaded.predict(others), fit.predict(others))
    # All that is left is the prediction for that row.
    assert response_that_explains_the_means(loaded) == pytest.approx(loaded.predict(row).item())
    assert abs(loaded.predict(row).item() - row["y"].item()) > 0.1


@pytest.mark.slow
def test_labels_and_covariates_go_with_their_tasks(write):
    names = [f"person {k}" for k in range(12)]
    frame = FRAME.assign(g=pd.Categorical.from_codes(FRAME["g"], names, ordered=True))
    covariates = pd.DataFrame({"size": np.arange(12) + 0.25}, names)
    path = write(examples.fit(frame, released.own_prior, covariates=covariates), False)
    assert b"person 0" not in path.read_bytes()
    assert b"person 2" in path.read_bytes()
    assert files.read_document(path)["tasks"]["context"]["covariates"]["size"].min() == 2.25


def test_the_only_row_of_a_varying_level(write):
    treated = FRAME.groupby("g").cumcount() % 2 * 1.0
    treated[FRAME["g"] == 11] = np.eye(40)[7]
    frame = FRAME.assign(x1=treated)
    fit, row = examples.fit(frame), frame[frame["g"] == 11].iloc[[7]]
    assert count_found(row[COLUMNS], rebuild.from_summaries(write(fit, True))) == 1
    with pytest.raises(ValueError, match=r"2 tasks \(2, 11\) have a row that the varying terms"):
        write(fit)
    assert count_found(frame[COLUMNS], rebuild.from_summaries(write(fit, False))) == 0

    # A file of format 1 has neither the rows nor a record that they were checked.
    document = files.read_document(path := write(fit, True))
    document["rows"] = {"batches": [], "sizes_left_out": [len(frame)]}
    files.write_document(path, document)
    old = mtl.load(path)
    assert len(old.coef) == 12
    with pytest.raises(ValueError, match=r"\(0, 1\) have only.*\(2, 11\) have a row"):
        write(old)
    assert count_found(frame[COLUMNS], rebuild.from_summaries(write(old, False))) == 0
    with pytest.raises(ValueError, match=r"\(0, 1, 30\) have only"):
        write(old.adapt(frame[-1:].assign(g=30), weights=[9]))


@pytest.mark.parametrize(
    ("levels", "expected"),
    [("aabbcc", False), ("abbbcc", True), ("aabbbc", True), ("aaabbb", False), ("aaaaab", True)],
)
@pytest.mark.parametrize("coding", [np.eye(3)[:, 1:], np.array([[1, 0], [0, 1], [-1, -1]])])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_lone_level_is_found_in_any_coding(levels, expected, coding, form):
    codes = ["abc".index(level) for level in levels + "aabbcc"]
    design = form(np.column_stack([np.ones(12), coding[codes], np.sin(np.arange(12))]))
    found = singles_out_a_row(design, np.arange(12), np.arange(12) // 6, 2)
    assert found.tolist() == [expected, False]


def test_copies_count_once_unless_the_data_takes_few_values():
    task, y = np.repeat([0, 1, 2, 3], 3), np.array([0, 0, 1, 1, 0, 0, 2.5, 2.5, 2.5, 4, 5, 6])
    trials, zeros = np.append(np.ones(11), 0), np.zeros(12)
    rows = SparseRows(np.ones((12, 1)), np.arange(12), task, y, zeros + 7, zeros, trials, 4)
    assert np.bincount(informative(rows).task).tolist() == [3, 3, 1, 2]


@pytest.mark.slow
def test_a_fit_whose_tasks_are_all_left_out_predicts_and_adapts(write):
    frame = FRAME.groupby("g").head(2)
    frame = frame.assign(g="person " + frame["g"].astype(str))
    fit = examples.fit(frame, formula="y ~ x1 + (1 | g)")
    loaded, new = mtl.load(write(fit, False)), FRAME[-4:].assign(g="another")
    assert "0 tasks, 0 rows" in repr(loaded)
    assert_same_results(predictions(loaded, new), predictions(fit, new), 1e-12)
    assert_allclose(loaded.adapt(new).predict(new), fit.adapt(new).predict(new))


@pytest.mark.slow
def test_an_output_that_is_left_out_keeps_its_column(write):
    X, Y = LARGE[["x1", "x2"]][:20], LARGE["y"].to_numpy()[:120].reshape(20, 6).copy()
    Y[1:, 1] = np.nan
    fit = mtl.Model(mtl.Noisy(), mtl.Gaussian()).fit(mtl.Tasks.from_multioutput(X, Y))
    row = np.append(X.iloc[0], Y[0, 1])[None]
    assert count_found(row, rebuild.from_summaries(write(fit, True))) == 1
    path = write(fit, False)
    assert count_found(row, rebuild.from_summaries(path)) == 0
    others = [0, 2, 3, 4, 5]
    Y[:, others] = np.nan
    for loaded in (mtl.load(path), mtl.load(path).adapt(X, Y)):
        ours = loaded.predict(X, new_tasks="prior")
        assert_allclose(ours[:, others], fit.predict(X)[:, others], rtol=1e-10)


def test_the_penalised_solver(write):
    def fit(frame):
        tasks = mtl.Tasks(frame[["x1", "x2"]], frame["y"], frame["g"], common=frame[["z"]])
        return mtl.Model(mtl.JointSparse(2, 1.0), mtl.Gaussian()).fit(tasks, mtl.MAP())

    lone = LARGE.assign(z=np.arange(len(LARGE)) % 40 == 30)
    for frame, rows in [(FRAME, False), (lone, None)]:
        whole = fit(frame)
        assert count_found(frame[COLUMNS], rebuild.from_summaries(write(whole, True))) > 0
        path = write(whole, rows)
        assert count_found(frame[COLUMNS], rebuild.from_summaries(path)) == 0
        arguments = {"task": LARGE["g"], "common": LARGE[["z"]]}
        ours, theirs = (
            x.predict(LARGE[["x1", "x2"]], **arguments) for x in (mtl.load(path), whole)
        )
        assert_allclose(ours, theirs, rtol=1e-12)
    with pytest.raises(ValueError, match=OFFERS_BOTH):
        write(fit(FRAME))


# ProcessClusters.


def test_the_landmarks_of_format_1_are_moved(write):
    inputs, old = released.OLD[["x"]][:12], mtl.load(VERSION_1 / "curves.nc")
    assert count_found(inputs, rebuild.from_kernels(VERSION_1 / "curves.nc")) == 12
    path = write(old)
    assert count_found(inputs, rebuild.from_kernels(path)) == 0
    assert_allclose(mtl.load(path).predict(released.NEW[["x"]]), old.predict(released.NEW[["x"]]))


@pytest.mark.slow
def test_a_new_fit_has_no_input_as_a_landmark(write):
    fit, inputs = released.curves(), released.OLD[["x"]][:12]
    path = write(fit)
    assert count_found(inputs, rebuild.from_kernels(path)) == 0
    assert_array_equal(mtl.load(path).predict(inputs), fit.predict(inputs))


@pytest.mark.parametrize("shape", [(3, 1), (7, 1), (50, 2), (20, 30), (5000, 3)])
def test_landmarks_are_spread_as_the_inputs_are(shape):
    inputs = np.unique(np.random.default_rng(1).normal(5, 2, shape), axis=0)
    is_shared = np.zeros(len(inputs), dtype=bool)
    points = landmarks_for(inputs, is_shared, 200)
    assert count_found(inputs, points) == 0
    assert_allclose(points.mean(axis=0), inputs.mean(axis=0), atol=0.5)
    assert_allclose(points.std(axis=0), inputs.std(axis=0), rtol=0.25)
    assert_allclose(landmarks_for(1000 * inputs - 7, is_shared, 200), 1000 * points - 7)


def test_only_inputs_that_tasks_share_can_be_landmarks():
    inputs = np.unique(np.random.default_rng(1).normal(size=(9, 2)), axis=0)
    for num_shared in (9, 8, 4):
        points = landmarks_for(inputs, np.arange(9) < num_shared, 200)
        assert count_found(inputs, points) == count_found(inputs[:num_shared], points) == num_shared
    days = np.array([[0.0], [1], [2], [6]])
    assert_allclose(landmarks_for(days, np.zeros(4, dtype=bool), 200)[:, 0], np.arange(7))


# Wide data.


def test_the_mixed_rows_of_format_1_are_not_saved_again(write):
    rows, old = released.WIDE[:15], mtl.load(VERSION_1 / "wide.nc")
    assert count_parallel(rows, rebuild.from_wide(VERSION_1 / "wide.nc")) == 15
    with pytest.raises(ValueError, match=r"format 1.*" + OFFERS_BOTH):
        write(old)
    assert count_parallel(rows, rebuild.from_wide(write(old, False))) == 0


@pytest.mark.parametrize("most_work", [0, 1e12], ids=["diagonal", "rows"])
@pytest.mark.parametrize(
    ("prior", "engine"),
    [(mtl.Subspace(1), mtl.EM()), (mtl.SharedComponent("laplace", "laplace"), mtl.MAP())],
    ids=["EM", "MAP"],
)
def test_wide_fits(prior, engine, most_work, write, monkeypatch):
    monkeypatch.setattr(route, "_MOST_WORK", most_work)
    old, new = wide_twins.simulate(), wide_twins.simulate(seed=1)
    old = old._replace(task=np.append(-1, old.task[1:]))
    fit = mtl.Model(prior, mtl.Gaussian()).fit(old.tasks(), engine)
    fit = fit.adapt(new.X[:5], new.y[:5], task=[2, 7, 7, 7, 8])
    rows = sparse.vstack([old.X, new.X[:5]])
    assert count_parallel(rows, rebuild.from_wide(write(fit, True))) == 65
    with pytest.raises(ValueError, match=r"2 tasks \(-1, 8\).*" + OFFERS_BOTH):
        write(fit)
    found = rebuild.from_wide(path := write(fit, False))
    # A task's deviation before and after one more row would differ by a multiple of that row.
    assert (
        count_parallel(rows, np.vstack([found, (found[:9, None] - found[:9]).reshape(81, -1)])) == 0
    )

    loaded, task = mtl.load(path), np.resize([0, 1, 2, 3, 7, 99], 55)
    ours, theirs = (predictions(x, new.X[5:], new.y[5:], task=task) for x in (loaded, fit))
    assert_allclose(ours["mean"], theirs["mean"], rtol=1e-10)
    assert_allclose(ours["interval"], theirs["interval"], atol=0.15)
    assert_allclose(loaded.coef_sd, fit.coef_sd.drop([-1, 8]), rtol=1e-6)
    ours, theirs = (x.adapt(new.X[:9], new.y[:9], task=[50] * 9) for x in (loaded, fit))
    assert_allclose(ours.coef.loc[50], theirs.coef.loc[50], atol=1e-6)


def correlated(rng, num_rows, num_columns=120):
    noise = rng.normal(size=(num_rows, num_columns))
    return np.cumsum(noise, axis=1) / np.sqrt(np.arange(1, num_columns + 1))


@pytest.mark.parametrize("layout", ["long", "multi-output"])
def test_dense_wide_data_keeps_its_exact_covariance(layout, write):
    rng = np.random.default_rng(0)
    X, task = correlated(rng, 60), {"task": np.arange(60) % 3}
    y, likelihood = X[:, 5] + rng.normal(size=60) > 0, mtl.Bernoulli()
    tasks = mtl.Tasks(X, y, **task)
    if layout == "multi-output":
        y, likelihood, task = X[:, :3] + rng.normal(size=(60, 3)), mtl.Gaussian(), {}
        tasks = mtl.Tasks.from_multioutput(X, y)
    fit = mtl.Model(mtl.Noisy("isotropic"), likelihood, standardize=False).fit(tasks)
    # These rows are so alike that some are near their first principal axis by chance.
    assert count_parallel(X, rebuild.from_wide(write(fit, True)), 0.999) == 60
    path = write(fit)
    assert count_parallel(X, rebuild.from_wide(path), 0.999) == 0
    assert_same_results(results(mtl.load(path), X, y, **task), results(fit, X, y, **task), 1e-8)


def test_a_covariance_that_cannot_be_summarised_well_is_refused(write):
    rng = np.random.default_rng(0)
    X = np.round(correlated(rng, 60)).clip(0, 1)
    y = X[:, :9].sum(axis=1) + rng.normal(size=60) / 9
    fit = mtl.Model(mtl.Pooled(), mtl.Gaussian()).fit(mtl.Tasks(X, y, np.arange(60) % 2))
    with pytest.raises(ValueError, match=r"sd of a typical prediction by \d+%.*" + OFFERS_BOTH):
        write(fit)
    assert_allclose(reloaded(fit, False).coef, fit.coef)


# Topics and the detector.


def test_rare_words_cannot_be_traced_to_their_documents(write):
    counts = np.hstack([plant(0, 40).counts, np.eye(40, dtype=int)])
    fit, words = LDA(4).fit(counts), np.arange(80, 120)
    assert (rebuild.rare_words_by_document(write(fit, True), words) == np.arange(40)).mean() > 0.5
    path = write(fit)
    assert rebuild.rare_words_by_document(path, words) is None
    assert 40 not in {size for x in files.netcdf.read(path).arrays.values() for size in x.shape}
    with pytest.raises(ValueError, match=r"transform\(counts\).*rows=True"):
        _ = mtl.load(path).proportions


def test_a_topic_that_is_one_document(write):
    counts = np.pad(plant(0, 30, concentration=(0.3, 0.3)).counts, ((0, 1), (0, 20)))
    counts[-1, -20:] = np.arange(5, 25)
    fit = LDA(3).fit(counts)
    assert count_parallel(counts[-1:], rebuild.from_topics(write(fit, True))) == 1
    with pytest.raises(ValueError, match=r"1 topic \(2\).*" + OFFERS_BOTH):
        write(fit)
    path = write(fit, False)
    assert count_parallel(counts[-1:], rebuild.from_topics(path)) == 0
    assert mtl.load(path).topics[:2].equals(fit.topics[:2])


@pytest.mark.parametrize("memory", [None, 12])
@pytest.mark.parametrize("update", ["hard", "soft"])
def test_a_detector_leaves_out_its_small_clusters(update, memory, write):
    detector = NoveltyDetector(update, memory=memory).fit(*events(0, [5] * 6))
    stories, labels = events(1, [1, 1, 2, 9, 9])
    stream = np.vstack([stories, *[stories[labels == 0]] * 3])  # one story is reprinted
    clusters = detector.stream(stream)["cluster"].to_numpy()[: len(labels)]
    assert count_parallel(stories, rebuild.from_detector(write(detector, True))) >= 2
    with pytest.raises(ValueError, match=r"3 clusters.*" + OFFERS_BOTH):
        write(detector)
    path = write(detector, False)
    assert count_parallel(stories, rebuild.from_detector(path)) == 0

    loaded = mtl.load(write(mtl.load(path)))
    assert loaded.sizes.equals(detector.sizes[np.unique(clusters[labels > 2])])
    found = loaded.probabilities(stories).idxmax(axis=1)
    assert found.tolist() == [
        c if label > 2 else "new" for c, label in zip(clusters, labels, strict=True)
    ]
