"""The wide solver fits the prior that the NumPyro function states, as the gram solver does."""

from dataclasses import dataclass

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import saved
import wide_twins as twins
from numpy.testing import assert_allclose
from numpyro import handlers
from scipy import sparse

import mtl_ppl as mtl
from mtl_ppl.binding import bind
from mtl_ppl.engines.solver_choice import choose_solver
from mtl_ppl.priors.parts.scale_prior import ScaleLaw, ScalePrior

ROWS, NEW = twins.simulate(), twins.simulate(seed=1, rows=5)
ISOTROPIC = mtl.Noisy("isotropic")


def with_common_terms(features, rows=180):
    """Return tasks whose two common terms are nearly collinear, and what `predict` needs."""
    rng, task = np.random.default_rng(0), np.arange(rows) % 6
    X, year = rng.normal(1, 2, size=(rows, features)), rng.normal(2000, 5, rows)
    common = pd.DataFrame({"year": year, "square": year**2})
    coef = twins.coefficients(rng, 6, features) / features**0.5
    y = rng.normal((X * coef[task]).sum(axis=1) + task / 3 + (year - 2000) ** 2 / 50, 0.5)
    return mtl.Tasks(X, y, task, common=common), (X[::-1], task, common)


@pytest.mark.parametrize(
    ("prior", "features", "priors"),
    [
        (ISOTROPIC, 12, {"slope_scale": dist.Uniform(0, 0.2)}),
        (mtl.Noisy("diagonal"), 3, {}),
    ],
    ids=["many", "few"],
)
@pytest.mark.slow
def test_the_two_solvers_give_one_fit(prior, features, priors):
    tasks, (X, task, common) = with_common_terms(features)
    model = mtl.Model(prior, mtl.Gaussian(), priors)
    wide, gram = (model.fit(tasks, mtl.EM(solver=name)) for name in ("wide", "gram"))
    assert wide.log_evidence == pytest.approx(gram.log_evidence, abs=0.02)
    for name, expected in gram.shared.items():
        assert_allclose(wide.shared[name], expected, atol=0.01 * abs(expected).max(), err_msg=name)
    ours, theirs = (fit.predict(X, task=task, common=common) for fit in (wide, gram))
    assert_allclose(ours, theirs, atol=5e-3)


@pytest.mark.slow
@jax.enable_x64(True)
def test_the_scales_are_the_mode_under_the_numpyro_function():
    model, tasks = mtl.Model(mtl.Noisy("diagonal"), mtl.Gaussian(), standardize=False), ROWS.tasks()
    shared, names = model.fit(tasks).shared, ["mean_scale", "slope_scale", "noise_sd"]
    trace = handlers.trace(handlers.seed(model, 0)).get_trace(tasks)

    def height(name, factor):
        moved = shared.assign({name: factor * shared[name]})
        if name == "slope_scale":
            moved["variance"] = shared["variance"] * np.r_[1, np.full(120, factor**2)]
        covariance, value = twins.prior_covariance(moved, 4, 121), moved[name].item()
        fit = twins.posterior(twins.expanded(ROWS, 4), ROWS.y, covariance, moved["noise_sd"].item())
        return fit[2] + trace[name]["fn"].log_prob(value) + np.log(value)

    for name in names:
        assert max(height(name, 0.95), height(name, 1.05)) < height(name, 1.0)


def test_restating_the_default_priors_changes_nothing():
    priors = {"intercept_scale": ScalePrior(ScaleLaw()), "noise_sd": dist.HalfNormal(1.0)}
    plain, restated = (
        mtl.Model(ISOTROPIC, mtl.Gaussian(), given, standardize=False).fit(ROWS.tasks())
        for given in ({}, priors)
    )
    assert restated.solver == "wide"
    ours, theirs = (saved.results(fit, NEW.X, NEW.y, task=NEW.task) for fit in (restated, plain))
    saved.assert_same_results(ours, theirs, 1e-7)


@pytest.mark.parametrize("engine", [mtl.EM(), mtl.MAP()], ids=["EM", "MAP"])
def test_priors_for_the_mean_and_the_common_terms(engine):
    centre, z = np.linspace(-0.3, 0.3, 121), np.cos(np.arange(60))[:, None]
    priors = {"slope_scale": 0.2, "intercept_scale": 0.2, "noise_sd": 0.5}
    priors |= {"mean_std": dist.Normal(centre, 0.1), "common": dist.Normal(2.0, 0.05)}
    model = mtl.Model(ISOTROPIC, mtl.Gaussian(), priors, standardize=False)
    fit = model.fit(ROWS.tasks(common=z), engine)
    assert fit.solver == "wide"

    design, location = np.c_[twins.expanded(ROWS, 4), z], np.r_[np.tile(centre, 4), 2.0]
    covariance = np.diag(np.r_[np.full(484, 0.2**2), 0.05**2])
    covariance[:-1, :-1] += np.kron(np.ones((4, 4)), 0.1**2 * np.eye(121))
    mean = location + twins.posterior(design, ROWS.y - design @ location, covariance, 0.5)[0]
    assert_allclose(np.r_[fit.coef.values.ravel(), fit.shared["common"]], mean, atol=1e-4)
    assert_allclose(fit.predict(ROWS.X, task=ROWS.task, common=z), design @ mean, atol=1e-3)
    new_task = fit.predict(ROWS.X, task=9, common=z, new_tasks="prior")
    expected = fit.shared["mean"].values[0] + ROWS.X @ fit.shared["mean"].values[1:]
    assert_allclose(new_task, expected + z[:, 0] * mean[-1], atol=1e-3)
    own = ROWS.task == 1
    again = fit.adapt(ROWS.X[own], ROWS.y[own], task=9, common=z[own])
    assert_allclose(again.coef.loc[9], fit.coef.loc[1], atol=1e-3)


@dataclass(frozen=True)
class Shifted(mtl.Noisy):
    def __call__(self, space):
        return dist.TransformedDistribution(
            super().__call__(space), dist.transforms.AffineTransform(1.0, 1.0)
        )


@dataclass(frozen=True)
class Renamed(mtl.Noisy):
    pass


@pytest.mark.parametrize("prior", [Shifted("isotropic"), lambda space: ISOTROPIC(space)])
def test_a_function_of_the_users_own_goes_to_the_gram_solver(prior):
    problem = bind(mtl.Model(prior, mtl.Gaussian()), ROWS.tasks())
    assert choose_solver(problem, mtl.EM()).name == "gram"
    with pytest.raises(ValueError, match="under a function of your own"):
        choose_solver(problem, mtl.EM(solver="wide"))


@pytest.mark.parametrize(
    "prior", [mtl.RelevantDimensions(), mtl.SharedComponent("laplace", "laplace")], ids=repr
)
@pytest.mark.slow
def test_reading_the_prior_makes_no_matrix_of_terms_by_terms(prior):
    X = sparse.random_array((20, 200_000), density=1e-4, rng=0, format="csr")
    tasks = mtl.Tasks(X, np.arange(20.0), np.arange(20) % 2)
    assert choose_solver(bind(mtl.Model(prior, mtl.Gaussian()), tasks), mtl.EM()).name == "wide"


def test_a_subclass_with_the_same_function_keeps_the_wide_solver():
    problem = bind(mtl.Model(Renamed("isotropic"), mtl.Gaussian()), ROWS.tasks())
    assert choose_solver(problem, mtl.EM()).name == "wide"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_many_rows_that_a_few_terms_separate_do_not_run_the_scales_away(seed):
    rng, task = np.random.default_rng(seed), np.arange(900) % 3
    X = np.c_[rng.random((900, 4)) < 0.4, (rng.random((900, 6)) < 0.005) * rng.random((900, 6))]
    tasks = mtl.Tasks(X, X[:, 0] + X[np.arange(900), 1 + task] > 0, task)
    model = mtl.Model(ISOTROPIC, mtl.Bernoulli())
    wide = model.fit(tasks, mtl.EM(solver="wide"))
    gram = model.fit(tasks, mtl.EM(solver="gram", max_steps=20_000))  # separation slows it
    assert_allclose(np.log(wide.coef["x0"]), np.log(gram.coef["x0"]), atol=np.log(2))
    assert_allclose(wide.predict(X, task=task), gram.predict(X, task=task), atol=0.1)
