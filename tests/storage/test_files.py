"""Saved fits: what is in the file, what a load gives back, and files that are not to be trusted."""

import datetime as dt
import json
import os
import pickle
import resource
import uuid
from decimal import Decimal
from enum import Enum
from functools import cache, partial

import custom_priors as own
import examples
import h5netcdf
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import released
import saved
import wide_twins
import xarray as xr
from corpora import events
from examples import FORMULA, LIKELIHOODS, each
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from running import run
from saved import assert_same_results, reloaded, results

import mtl_ppl as mtl
from mtl_ppl.solvers.wide import route
from mtl_ppl.storage import files, netcdf
from mtl_ppl.storage.manifest import Reader, Writer
from mtl_ppl.unsupervised import LDA, CorrelatedTopics, NoveltyDetector

FRAME = examples.simulate()
NEW = FRAME[-8:].assign(g=[3, 3, 3, 14, 14, 14, 14, 14])
RELEASED = sorted(
    path for path in released.FOLDER.glob("*/*.nc") if path.parent.name != "version-1-formulas"
)
every_released = pytest.mark.parametrize(
    "path", RELEASED, ids=lambda p: f"{p.parent.name}-{p.stem}"
)


@cache
def fitted():
    """Return a fit whose two smallest tasks have had enough rows added to be saved by default."""
    return examples.fit(FRAME).adapt(FRAME[20:24].assign(g=[0, 0, 1, 1]))


@pytest.fixture
def path(tmp_path):
    fitted().save(tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


def through_json(value):
    writer = Writer(files.VALUE_TYPES)
    text = json.dumps(writer.node(value))
    return Reader(files.VALUE_TYPES, writer.arrays).value(json.loads(text))


def assert_as_released(path, stage):
    """The file says what it did when it was written, and so does a copy in the current format."""
    case = released.CASES[path.stem]
    expected = json.loads(path.with_suffix(".json").read_text())[stage]
    loaded = mtl.load(path, **case.passed or {})
    tolerance = 1e-9 if stage == "loaded" else 1e-4
    assert_same_results(case.results(loaded, stage == "adapted"), expected, tolerance)
    copy = reloaded(mtl.load(path, **case.passed or {}), case.rows or None, **case.passed or {})
    results = case.results(copy, stage == "adapted")
    if path.match("version-1/curves.nc"):  # the copy reports at other points than training rows
        for name in ("shared points", "shared mean", "shared covariance"):
            del results[name], expected[name]
    assert_same_results(results, expected, tolerance)


@every_released
def test_a_released_file_opens(path):
    assert_as_released(path, "loaded")


@pytest.mark.slow
@every_released
def test_a_released_file_adapts(path):
    assert_as_released(path, "adapted")


@pytest.mark.slow
def test_a_new_process_predicts_and_adapts_alike(path):
    NEW.to_pickle(rows := path.with_name("rows"))
    code = f"""
import pickle, sys, pandas as pd, mtl_ppl as mtl
fit, rows = mtl.load({str(path)!r}), pd.read_pickle({str(rows)!r})
print(pickle.dumps((fit.predict(rows[:3]), fit.adapt(rows).predict(rows))).hex())"""
    before, after = pickle.loads(bytes.fromhex(run("-c", code)))
    assert_array_equal(before, fitted().predict(NEW[:3]))
    assert_allclose(after, fitted().adapt(NEW).predict(NEW), rtol=1e-12)


def holds_any(path, values):
    stored = np.concatenate([x.ravel() for x in netcdf.read(path).arrays.values()])
    return np.isin(np.round(np.abs(values), 9), np.round(np.abs(stored), 9)).mean() > 0.05


@pytest.mark.parametrize("rows", [False, True])
def test_rows_are_stored_only_if_asked_for(tmp_path, rows):
    wide, path = wide_twins.simulate(), tmp_path / "fit.nc"
    model = partial(mtl.Model, likelihood=mtl.Gaussian(), standardize=False)
    tall = mtl.Tasks(FRAME[["x1", "x2"]], FRAME["y"], FRAME["g"])
    for fit, x, y in [
        (fitted(), FRAME["x1"], FRAME["y"]),
        (model(mtl.JointSparse(2, 1.0)).fit(tall, mtl.MAP()), FRAME["x1"], FRAME["y"]),
        (model(mtl.Noisy("diagonal")).fit(wide.tasks()), wide.X.data, wide.y),
        (model(mtl.Subspace(1)).fit(wide.tasks(), mtl.MAP()), wide.X.data, wide.y),
        (model(mtl.JointSparse(2, 1.0)).fit(wide.tasks(), mtl.MAP()), wide.X.data, wide.y),
    ]:
        fit.save(path, rows=rows)
        assert holds_any(path, x) == holds_any(path, y) == rows
        sizes = {size for x in netcdf.read(path).arrays.values() for size in x.shape}
        assert rows or len(FRAME) not in sizes


def test_what_needs_the_rows():
    original = examples.fit(FRAME)
    whole, bare = reloaded(original, rows=True), reloaded(fitted())
    pd.testing.assert_frame_equal(mtl.leave_one_task_out(whole), mtl.leave_one_task_out(original))
    ours, theirs = whole.to_arviz(prior=False), original.to_arviz(prior=False)
    assert ours["log_likelihood"].equals(theirs["log_likelihood"])

    for fit in (bare, bare.adapt(NEW)):
        assert [group for group in theirs if group in fit.to_arviz()] == ["posterior"]
        for call in (partial(fit.to_arviz, log_likelihood=True), partial(reloaded, fit, True)):
            with pytest.raises(ValueError, match=r"saved without them.*rows=True"):
                call()
    with pytest.raises(ValueError, match="leave_one_task_out needs the training rows"):
        mtl.leave_one_task_out(reloaded(original, rows=False))
    assert bare.draws(5).identical(fitted().draws(5))
    assert mtl.compare_posteriors(bare, fitted()).agrees
    assert "13 tasks, 152 rows, 12 of them added" in repr(reloaded(bare.adapt(NEW)))


@pytest.mark.parametrize("most_work", [0, 1e12], ids=["diagonal", "rows"])
@pytest.mark.parametrize("layout", ["long", "multi-output"])
@each("prior", [mtl.Independent(), mtl.Subspace(1)], slow=[mtl.Subspace(1)])
def test_wide_fits_take_known_tasks_only_with_their_rows(prior, layout, most_work, monkeypatch):
    monkeypatch.setattr(route, "_MOST_WORK", most_work)
    old, new = (wide_twins.simulate(mtl.Bernoulli(), seed) for seed in (0, 1))
    tasks, data, task = old.tasks(), new[:2], {"task": new.task}
    if layout == "multi-output":
        Y = np.where(np.random.default_rng(0).random((60, 4)) < 0.4, np.nan, old.y[:, None])
        tasks, data, task = mtl.Tasks.from_multioutput(old.X, Y), (new.X, Y), {}
    fit = mtl.Model(prior, mtl.Bernoulli()).fit(tasks)
    for each_fit in (fit, fit.adapt(*data, **task)):
        bare = reloaded(each_fit, rows=False)
        ours, theirs = results(bare, *data, **task), results(each_fit, *data, **task)
        if most_work:  # the n × n form is summarised, which leaves correlations approximate
            assert np.abs(ours["mean"] - theirs["mean"]).max() < (0.03 if each_fit is fit else 0.15)
            for name in ("mean", "interval", "density"):
                del ours[name], theirs[name]
        assert_same_results(ours, theirs, 1e-10)
        assert_allclose(bare.draws(2000)["coef"].std("draw"), each_fit.coef_sd, rtol=0.1)
    with pytest.raises(ValueError, match=r"saved without the rows of 0, 1, 2, 3.*rows=True"):
        bare.adapt(*data, **task)
    ours, theirs = (each.adapt(*data, **task) for each in (reloaded(fit, rows=True), fit))
    assert_same_results(results(ours, *data, **task), results(theirs, *data, **task))


@each("likelihood", LIKELIHOODS)
def test_joint_sparse_adapts_from_its_summaries(likelihood):
    frame = examples.simulate(likelihood, sizes=[3, 4] + [40] * 8)
    fit, rows = examples.fit(frame, mtl.JointSparse(2, 2.0), likelihood, mtl.MAP()), frame[::9]
    loaded = reloaded(fit)
    assert_same_results(results(loaded, rows), results(fit, rows))
    moved, gap = (
        np.abs(fit.adapt(rows).predict(frame) - other.predict(frame)).mean()
        for other in (fit, loaded.adapt(rows))
    )
    assert gap < (0.001 if likelihood.exact else 0.15) * moved


@each("model", [LDA(3), CorrelatedTopics(3)])
def test_a_topic_fit(model):
    counts = pd.DataFrame(events(0, [8, 8, 8], words=40)[0]).add_prefix("w")
    counts = counts.set_axis(pd.date_range("2024", periods=24)).assign(unused=0)
    counts.iloc[3] = 0
    fit = model.fit(counts)
    bare = reloaded(fit)
    assert repr(bare) == repr(fit)
    for ask in (lambda f: f.transform(counts + 1), lambda f: f.topics):
        pd.testing.assert_frame_equal(ask(bare), ask(fit), check_exact=True, check_freq=False)
    assert "observed_data" not in bare.to_arviz()
    assert "observed_data" in reloaded(fit, rows=True).to_arviz()
    assert reloaded(fit, rows=True).proportions.equals(fit.proportions)


@pytest.mark.parametrize("update", ["hard", "soft"])
def test_a_detector_goes_on_from_where_it_was_saved(update):
    detector, (stream, _) = NoveltyDetector(update).fit(*events(0, [5] * 6)), events(1, [6] * 5)
    detector.stream(stream[:12])
    ours = reloaded(detector, rows=True).stream(stream[12:])
    pd.testing.assert_frame_equal(ours, detector.stream(stream[12:]), check_exact=True)


DAYS = pd.date_range("2024-03-30", periods=3)
INDEXES = [
    pd.Index([2**63 + 1, 5], name="km/h"),
    pd.Index([0.1, np.inf]),
    pd.Index([True, False]),
    pd.Index([1, None], dtype="Int64"),
    pd.Index(["größe", "a\0b", "\ud800"], dtype=object),
    pd.Index(["a", "b"], dtype="string"),
    pd.Index([3, 4], dtype="int32[pyarrow]"),
    pd.Index([b"\xff", Decimal("1.10"), uuid.UUID(int=7), dt.time(3), dt.timedelta(1), None]),
    pd.Index(DAYS.date),
    pd.Index([(1, "a"), (2, "b")], tupleize_cols=False),
    pd.MultiIndex.from_product([DAYS, ["a"]], names=["day", 0]),
    pd.CategoricalIndex(["b", "a"], ["b", "c", "a"], ordered=True),
    pd.cut([1, 5, 9], 3).categories,
    pd.RangeIndex(2, 9, 3),
    DAYS.as_unit("ns") + pd.Timedelta(1),
    DAYS.as_unit("s").tz_localize("Europe/Paris"),
    DAYS.tz_localize("-03:30"),
    DAYS.to_period("W"),
    DAYS - DAYS[0],
]


@pytest.mark.parametrize("labels", INDEXES, ids=lambda index: str(index.dtype))
def test_labels_of_any_kind(labels):
    back = through_json(labels)
    assert (back.tolist(), back.names) == (labels.tolist(), labels.names)
    assert list(map(type, back)) == list(map(type, labels))
    assert back.dtype == labels.dtype or isinstance(labels.dtype, pd.ArrowDtype)


ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.dates()


@given(st.recursive(ATOMS, lambda x: st.tuples(x, x) | st.lists(x) | st.dictionaries(ATOMS, x)))
def test_any_nest_of_plain_values(value):
    assert repr(through_json(value)) == repr(value)


def test_labels_with_no_form_are_refused(tmp_path):
    names = list(Enum("Name", list("abcdefghijkl")))
    fit = examples.fit(FRAME.assign(g=pd.Categorical.from_codes(FRAME["g"], names)))
    with pytest.raises(TypeError, match="cannot hold the Name"):
        fit.save(tmp_path / "fit.nc", rows=True)
    assert not list(tmp_path.iterdir())


DISTRIBUTIONS = [
    dist.Gamma(2, 0.1),
    dist.InverseGamma(2.0, 3.0),
    dist.Beta(2.0, 3.0),
    dist.Uniform(0.1, 3),
    dist.LogNormal(0.3),
    dist.TruncatedNormal(0.2, 2.0, low=0.0),
    dist.StudentT(3, np.arange(2.0), 300).expand([3, 2]).to_event(1),
    dist.MultivariateNormal(np.zeros(2), np.array([[2.0, 0.5], [0.5, 1.0]])),
    dist.LKJCholesky(3, 2.0),
    dist.InverseWishart(5.0, 2 * np.eye(2)),
    dist.TransformedDistribution(dist.HalfCauchy(2.0), dist.transforms.AffineTransform(1.0, 2.0)),
    dist.MixtureSameFamily(dist.Categorical(np.array([0.2, 0.8])), dist.Normal(np.arange(2.0))),
]


@pytest.mark.parametrize(
    "distribution", DISTRIBUTIONS, ids=lambda distribution: type(distribution).__name__
)
def test_numpyros_distributions(distribution, x64):
    back, value = (
        through_json(distribution),
        distribution.support.feasible_like(np.zeros(distribution.shape())),
    )
    assert (type(back), back.batch_shape) == (type(distribution), distribution.batch_shape)
    density = jax.jit(lambda distribution: distribution.log_prob(value))
    assert_allclose(density(back), density(distribution), rtol=1e-5)


@pytest.mark.slow
def test_functions_are_passed_again_and_checked():
    def prior(space, df=3):
        return dist.StudentT(df, own.wide_mean(space), own.spread(space)).to_event(1)

    class Own(dist.HalfNormal):
        pass

    priors = {"spread": [2.0, 1.5, 0.6], "noise_sd": Own(5.0)}
    fit = examples.fit(FRAME, prior, priors=priors)
    saved.assert_survives(fit, NEW, passed={"prior": prior, "priors": priors})
    for passed, message in [
        ({"priors": priors}, r"the prior prior.*load\(path, prior=\.\.\.\)"),
        ({"prior": prior}, r"a Own.*priors=\{'noise_sd': \.\.\.\}"),
        ({"prior": partial(prior, df=4), "priors": priors}, "differ in the distribution of 'coef'"),
        ({"prior": prior, "priors": priors | {"spread": 1.0}}, "differs from what the file has"),
        ({"prior": prior, "priors": priors | {"mean": 1.0}}, "no prior for 'mean'"),
    ]:
        with pytest.raises(ValueError, match=message):
            reloaded(fit, **passed)


@pytest.mark.parametrize("folder", ["version-1-more", "version-2"])
def test_a_function_that_calls_the_zoo_is_checked_apart_from_its_hyperpriors(folder, monkeypatch):
    def swapped(space):
        mixture = released.prior_that_calls_the_zoo(space)
        components = mixture.component_distributions[::-1]
        return dist.MixtureGeneral(mixture.mixing_distribution, components)

    path = released.FOLDER / folder / "calls_zoo.nc"
    with pytest.raises(ValueError, match="differ in the distribution of 'coef'\\."):
        mtl.load(path, swapped)

    # Every scale of the zoo, and the noise level, has a half-normal prior.
    density = dist.HalfNormal.log_prob
    monkeypatch.setattr(dist.HalfNormal, "log_prob", lambda self, x: density(self, x) + 1)
    assert "share" in mtl.load(path, lambda space: released.prior_that_calls_the_zoo(space)).shared


@pytest.mark.parametrize("folder", ["version-1", "version-2"])
def test_another_function_than_the_fitted_one_is_refused(path, folder):
    def thinner(eta):
        return dist.StudentT(9, eta, numpyro.sample("noise", dist.HalfNormal(1)))

    custom = released.FOLDER / folder / "custom.nc"
    with pytest.raises(ValueError, match=r"load\(path, likelihood=\.\.\.\)"):
        mtl.load(custom, released.own_prior)
    with pytest.raises(ValueError, match="differ in the distribution of 'y'"):
        mtl.load(custom, released.own_prior, mtl.Likelihood(thinner))
    with pytest.raises(ValueError, match=r"differ in the distribution of .*'spread'"):
        mtl.load(custom, own.heavy_tailed, released.own_likelihood)
    with pytest.raises(ValueError, match="differs from what the file has, Noisy"):
        mtl.load(path, mtl.Pooled())
    assert repr(mtl.load(path, mtl.Noisy(), mtl.Gaussian())) == repr(fitted())


@pytest.mark.parametrize("with_checksum", [False, True])
def test_a_formula_edited_to_call_a_function_is_not_run(tmp_path, with_checksum):
    path = tmp_path / "fit.nc"
    examples.fit(FRAME, formula=FORMULA.replace("+ z", "+ scale(z)")).save(path, rows=False)
    arrays = netcdf.read(path).arrays
    with h5netcdf.File(path, "r+") as file:
        text = file.attrs["manifest"].replace('"scale"', '"open"', 1)
        file.attrs["manifest"] = text
        if with_checksum:
            file.attrs["checksum"] = netcdf.checksum(text, arrays)
    with pytest.raises(ValueError, match="not run" if with_checksum else "edited"):
        mtl.load(path).predict(FRAME)


@pytest.mark.parametrize(
    "manifest",
    [
        {"type": "os.system", "command": "true"},
        {"type": "distribution", "name": "eval", "arguments": {}},
        {"type": "array", "dtype": "object", "shape": [1], "values": [1]},
        {"type": "Noisy", "covariance": "full"},
        {"type": "Fit"},
        {"kind": "os.system", "command": "true"},
        {"kind": "Noisy", "covariance": "full"},
        {"kind": "fit"},
        {"kind": "detector"},
        [],
    ],
)
@pytest.mark.parametrize("version", [1, 2])
def test_only_listed_classes_are_built(tmp_path, manifest, version, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(netcdf, "VERSION", version)
        netcdf.write(tmp_path / "fit.nc", manifest, {})
    with pytest.raises(ValueError, match="does not hold a fit"):
        mtl.load(tmp_path / "fit.nc")


def test_files_that_are_not_whole_fits(path):
    whole, other = path.read_bytes(), path.with_name("other.nc")
    assert xr.load_dataset(path).attrs["format_version"] == 2
    for share in (0, 0.01, 0.5, 0.999):
        other.write_bytes(whole[: int(share * len(whole))])
        with pytest.raises(ValueError, match="cut short"):
            mtl.load(other)
    place = whole.index(fitted().history.tobytes())
    other.write_bytes(whole[:place] + b"\1" * 8 + whole[place + 8 :])
    with pytest.raises(ValueError, match="checksum is wrong"):
        mtl.load(other)
    fitted().shared.to_netcdf(other)
    with pytest.raises(ValueError, match="not a fit saved by mtl_ppl"):
        mtl.load(other)
    with h5netcdf.File(path, "r+") as file:
        file.attrs["format_version"] = netcdf.VERSION + 1
    with pytest.raises(ValueError, match=r"version 3.*newer release.*upgrade"):
        mtl.load(path)
    with pytest.raises(FileNotFoundError):
        mtl.load(path.with_name("none.nc"))


def test_a_save_that_fails_half_way_leaves_the_old_file(path):
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            fitted().save(path, rows=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


def test_a_save_keeps_the_files_permissions_and_links(path):
    path.chmod(0o600)
    (link := path.with_name("link.nc")).symlink_to(path)
    fitted().adapt(NEW).save(str(link))
    assert len(mtl.load(path).coef) == 13
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileNotFoundError, match="no folder"):
        fitted().save(path.parent / "none" / "fit.nc")
    with pytest.raises(IsADirectoryError, match="Name a file"):
        fitted().save(path.parent)
