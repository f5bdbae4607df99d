"""Priors under `numpyro.handlers.scope`, and sites whose names have a slash."""

import arviz
import examples
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from numpyro.handlers import scope

import mtl_ppl as mtl
from mtl_ppl.binding import bind
from mtl_ppl.data.table import Terms
from mtl_ppl.results.labelled import Axes, to_arviz

TASKS = mtl.Tasks.from_formula(examples.FORMULA, examples.simulate())


def bases(names, ranks):
    terms = Terms(("x", "z"), (), None, (0, 1))
    axes = Axes(pd.Index([0]), terms, dict.fromkeys(names, ("feature", "source")))
    values = {name: np.full((1, 4, 2, rank), rank) for name, rank in zip(names, ranks, strict=True)}
    return axes.dataset(values, ("chain", "draw"))


@pytest.mark.parametrize(
    ("names", "ranks", "dims"),
    [
        (["a/basis", "b/basis"], [2, 2], ["source", "source"]),
        (["a/basis", "b/basis"], [1, 2], ["a/source", "b/source"]),
        (["basis", "a/b::basis"], [1, 2], ["source", "a/b::source"]),
        (["a_basis", "b_basis"], [1, 2], ["a_source", "b_source"]),
        (["first", "second"], [1, 2], ["first_source", "second_source"]),
    ],
)
def test_a_dimension_is_renamed_only_if_it_has_two_sizes(names, ranks, dims):
    dataset = bases(names, ranks)
    assert [dataset[name].dims[-1] for name in names] == dims


def test_arviz_gets_distinct_names_that_netcdf_can_store(tmp_path):
    to_arviz({"posterior": bases(["a/basis", "a.basis"], [1, 2])}).to_netcdf(tmp_path / "a.nc")
    posterior = arviz.from_netcdf(tmp_path / "a.nc").posterior
    assert {name: x.shape[-1] for name, x in posterior.data_vars.items()} == {
        "a.basis_": 1,
        "a.basis": 2,
    }


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("divider", ["/", "_", "::", ""])
def test_a_site_in_the_plate_is_local_under_any_divider(divider):
    def prior(space):
        with scope(prefix="a", divider=divider):
            with numpyro.plate("sub_task", 3):
                mean = numpyro.sample("mean", dist.Normal())
            with space.plate:
                spread = numpyro.sample("spread", dist.LogNormal())
        return dist.Normal(mean, spread[:, None]).to_event(1)

    joint = bind(mtl.Model(prior, mtl.Gaussian()), TASKS).joint
    assert list(joint.trace({}).latent(local=True)) == [f"a{divider}spread"]


def two_subspaces(space):
    with scope(prefix="top"):
        weights = mtl.parts.weights(space, 2)
        with scope(prefix="a"):
            line = mtl.Subspace(1)(space)
        with scope(prefix="b"):
            plane = mtl.Subspace(2)(space)
    kind = dist.Categorical(weights)
    return dist.MixtureGeneral(kind, [line, plane], support=dist.constraints.real_vector)


@pytest.mark.slow
def test_two_scoped_priors_of_unequal_rank_work_throughout(tmp_path):
    mean = np.array([10.0, 2.0, 1.0])
    model = mtl.Model(two_subspaces, mtl.Gaussian(), {"top/a/mean": mean})
    fit = model.fit(TASKS, progress=False)
    assert "noise_sd" in str(fit)
    assert_allclose(fit.shared["top/a/mean"], mean)
    assert fit.draws(5)["top/b/basis"].shape == (5, 3, 2)
    assert model.simulate(TASKS)["top/a/basis"].shape == (1, 3, 1)
    assert len(mtl.plots.basis(fit, ax=Figure().subplots()).get_xticks()) == 3

    data = fit.to_arviz(prior=False, log_likelihood=False, posterior_predictive=False)
    data.to_netcdf(tmp_path / "draws.nc")
    assert_allclose(data.posterior["top.b.basis"][0, 0], fit.shared["top/b/basis"])
    fit.save(tmp_path / "fit.nc", rows=True)
    assert mtl.load(tmp_path / "fit.nc", prior=two_subspaces).shared.identical(fit.shared)
