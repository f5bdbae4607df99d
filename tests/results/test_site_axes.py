"""The dimensions and labels of a user's own sites."""

from types import SimpleNamespace

import custom_priors as own
import examples
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from grouped_priors import BATCHES, FIXED, FRAME, LEVELS, by_batch

import mtl_ppl as mtl
from mtl_ppl.binding import joint_of
from mtl_ppl.data.table import Terms
from mtl_ppl.results.labelled import Axes, to_arviz
from mtl_ppl.results.site_axes import site_axes

TERMS = ["Intercept", "x1", "x2"]
# There are three terms, three numeric covariates and three levels, so a length shows nothing.
THREES = pd.DataFrame(np.random.default_rng(0).normal(size=(12, 3)), columns=list("uvw")).assign(
    lot=["1", "01", "z"] * 4
)


def tasks_with(covariates):
    return mtl.Tasks.from_formula(examples.FORMULA, FRAME, covariates=covariates)


def normal(name, *shape, **infer):
    return numpyro.sample(name, dist.Normal().expand(shape).to_event(len(shape)), infer=infer)


def axes_of(statements, covariates=THREES, reported=()):
    def prior(space):
        statements(space)
        return dist.Normal(space.location, space.scale).to_event(1)

    joint = joint_of(mtl.Model(prior, mtl.Gaussian()), tasks_with(covariates), None)
    return site_axes(joint, reported)


def test_an_axis_is_labelled_by_where_its_length_comes_from():
    def statements(space):
        F, C, L = space.num_features, space.covariates.shape[1], len(space.levels("lot"))
        mean = own.wide_mean(space)
        numpyro.sample("correlation", dist.LKJCholesky(F))
        numpyro.sample("drawn", dist.Normal(), sample_shape=(C,))
        numpyro.deterministic("total", normal("all", L, C, F).sum(axis=1) + mean)
        normal("pairs", L, L)
        normal("by_chance", 3, min(F, 20), min(F, L), max(F, C), 2 * F - 3, abs(F + C - L), F - 1)
        with space.plate:
            normal("local", F, 3)

    axes = axes_of(statements)
    assert axes.dims == {
        "mean": ("feature",),
        "correlation": ("feature", "feature_2"),
        "drawn": ("covariate",),
        "all": ("lot", "covariate", "feature"),
        "total": ("lot", "feature"),
        "pairs": ("lot", "lot_2"),
        "local": ("task", "feature", "local_dim_1"),
    }
    levels = "01", "1", "z"
    assert axes.labels == {"covariate": ("u", "v", "w"), "lot": levels, "lot_2": levels}


def test_plates_and_dims_name_the_axes():
    def statements(space):
        with numpyro.plate("lots", len(space.levels("lot"))):
            normal("effect", space.num_features)
        with numpyro.plate("factor", 3):
            normal("basis", 3, dims=["feature"])
        with space.plate, numpyro.plate("visit", 2, dim=-2):
            normal("local", 3, dims=["lot"])
        normal("square", space.num_features, space.num_features, dims=["feature", "source"])
        normal("too_long", 4, dims=["feature"])

    axes = axes_of(statements)
    assert axes.dims == {
        "effect": ("lots", "feature"),
        "basis": ("factor", "feature"),
        "local": ("task", "visit", "lot"),
        "square": ("feature", "source"),
        "too_long": ("too_long_dim_0",),
    }
    assert axes.labels == dict.fromkeys(["lots", "lot"], ("01", "1", "z"))


@pytest.mark.parametrize("dims", ["feature", ["a", "b"], [0]])
def test_dims_that_are_refused(dims):
    with pytest.raises(ValueError, match="dims of the site 'b' must be a list of names"):
        axes_of(lambda _: normal("b", 3, dims=dims))


@pytest.mark.parametrize(
    ("column", "reported", "dim"),
    [
        ("effect", (), "effect_level"),
        ("feature", (), "feature_level"),
        ("chain", (), "chain_level"),
        ("cluster", (), "cluster"),
        ("cluster", ("membership",), "cluster_level"),
        (7, (), "7"),
    ],
)
def test_a_column_gives_way_to_other_names(column, reported, dim):
    def statements(space):
        normal("effect", len(space.levels(column)), space.num_features)

    axes = axes_of(statements, THREES.rename(columns={"lot": column}), reported)
    assert axes.dims == {"effect": (dim, "feature")}


def test_a_prior_that_is_written_for_one_size():
    def statements(space):
        own.spread(space) * jnp.array([1.0, 2.0, 3.0])
        normal("after", len(space.levels("lot")), space.num_features)

    assert axes_of(statements).dims == {"spread": ("feature",), "after": ("lot", "after_dim_1")}


def test_results_have_the_labels(tmp_path):
    model = mtl.Model(by_batch, mtl.Gaussian(), FIXED)
    fit = model.fit(tasks_with(BATCHES), progress=False)
    fit.to_arviz(prior=False).to_netcdf(tmp_path / "arviz.nc")
    written = xr.load_dataset(tmp_path / "arviz.nc", group="posterior")
    for result in (fit.shared, fit.draws(2), written, model.simulate(tasks_with(BATCHES))):
        assert result["effect"].dims[-2:] == ("batch", "feature")
        assert tuple(result["batch"].values) == LEVELS
        assert list(result["mean"]["feature"].values) == TERMS
    # Only a task still to come is in this batch.
    assert np.abs(fit.shared["effect"].sel(batch="a")).max() < 1e-9


def test_a_slash_in_a_column_is_no_path(monkeypatch, tmp_path):
    """ArviZ 1.x takes a tree, in which a slash would begin a group."""
    own_axes = axes_of(
        lambda space: normal("effect", len(space.levels("a/b"))),
        THREES.rename(columns={"lot": "a/b"}),
    )
    axes = Axes(pd.Index([0]), Terms(("x",), (), None, (0,)), {}, own=own_axes)
    monkeypatch.setattr("mtl_ppl.results.labelled.arviz", SimpleNamespace(__version__="1.0"))
    to_arviz({"posterior": axes.dataset({"effect": np.zeros(3)})}).to_netcdf(tmp_path / "tree.nc")
    written = xr.load_dataset(tmp_path / "tree.nc", group="posterior")
    assert list(written["effect"]["a.b"].values) == ["01", "1", "z"]


@pytest.mark.parametrize(
    ("levels", "shown"),
    [
        ([30, 10, 20], [30, 10, 20]),
        (pd.interval_range(0, 3), ["(0, 1]", "(1, 2]", "(2, 3]"]),
        ([1, "a/b", 2.5], ["1", "a/b", "2.5"]),
        (pd.date_range("2020", periods=3), pd.date_range("2020", periods=3)),
    ],
)
@pytest.mark.slow
def test_levels_of_any_kind_can_be_written(levels, shown, tmp_path):
    batch = pd.Categorical.from_codes([0, 1, 2] * 4, levels)
    fit = examples.fit(FRAME, by_batch, priors=FIXED, covariates=pd.DataFrame({"batch": batch}))
    fit.save(tmp_path / "fit.nc", rows=True)
    mtl.load(tmp_path / "fit.nc", prior=by_batch).shared.to_netcdf(tmp_path / "shared.nc")
    assert list(xr.load_dataset(tmp_path / "shared.nc").indexes["batch"]) == list(shown)


@pytest.mark.slow
def test_local_sites_and_a_covariance_in_other_units():
    def prior(space):
        numpyro.deterministic("covariance", jnp.eye(space.num_features))
        with space.plate:
            white = normal("white", space.num_features)
        return space.from_standard(dist.Normal(white, 0.5).to_event(1))

    fit = examples.fit(FRAME, prior)
    assert fit.local["white"].dims == fit.draws(2)["white"].dims[1:] == ("task", "feature")
    assert list(fit.local["feature"].values) == TERMS
    assert "sd(" not in str(fit)
