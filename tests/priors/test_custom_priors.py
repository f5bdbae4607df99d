"""Plain NumPyro functions as priors."""

from functools import partial

import custom_priors as own
import examples
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import twins
from custom_priors import PLACES, spread, wide_mean
from examples import FORMULA, each
from numpy.testing import assert_allclose
from scipy import special, stats

import mtl_ppl as mtl
from mtl_ppl.fit import state_of

FRAME = examples.simulate()
TASKS = mtl.Tasks.from_formula(FORMULA, FRAME)


def fit(prior, frame=FRAME, **options):
    return examples.fit(frame, prior, covariates=own.covariates_for(prior), **options)


@each(
    "prior",
    [
        own.heavy_tailed,
        own.one_trait,
        own.unknown_family,
        own.low_rank,
        own.gated,
        own.shifted_zoo,
        own.by_place,
    ],
    slow=[own.heavy_tailed, own.unknown_family, own.gated],
)
def test_the_contract(prior):
    # Later tests fit these to FRAME, and reuse what is compiled here.
    on_frame = prior in (own.one_trait, own.shifted_zoo, own.by_place)
    tasks = mtl.Tasks.from_formula(FORMULA, FRAME, covariates=own.covariates_for(prior))
    found = mtl.check_prior(prior, tasks if on_frame else None)
    assert found["EM"].startswith("converged")
    assert found["densities agree"].startswith("to ")
    assert (found["path"] == "fast kernels") == (prior not in (own.one_trait, own.unknown_family))


@pytest.mark.slow
def test_check_prior_catches_a_density_that_is_not_that_of_the_draws():
    class Skewed(dist.Normal):
        def log_prob(self, value):
            return super().log_prob(value) + 0.2

    with pytest.raises(ValueError, match="log_prob is normalised"):
        mtl.check_prior(lambda space: Skewed(space.location + 1, space.scale).to_event(1))


@pytest.mark.slow
def test_check_prior_passes_a_sound_prior_on_rows_with_little_noise():
    rng = np.random.default_rng(0)
    task, x, coef = np.arange(40).repeat(3), rng.normal(size=120), rng.normal(size=(40, 2))
    y = rng.normal(coef[task, 0] + coef[task, 1] * x, 0.001)
    found = mtl.check_prior(own.by_hand, mtl.Tasks(x[:, None], y, task))
    assert found["densities agree"].startswith("to ")


@pytest.mark.slow
def test_noisy_by_hand_reaches_the_same_optimum():
    frame = examples.simulate(sizes=[8] * 60)
    ours, built_in = (
        fit(p, frame, engine=mtl.EM(hyperprior=False)) for p in (own.by_hand, mtl.Noisy())
    )
    assert ours.log_evidence == pytest.approx(built_in.log_evidence, abs=1e-4)
    assert_allclose(ours.coef, built_in.coef, atol=0.01)
    assert_allclose(ours.coef_sd, built_in.coef_sd, rtol=0.01)
    assert_allclose(ours.population, built_in.population, rtol=0.01)


def test_a_local_site_matches_quadrature():
    result = fit(own.one_trait)
    units = state_of(result).posterior.joint.units.varying(
        state_of(result).posterior.common.mean[0]
    )
    trait, total, means = np.linspace(0.005, 15, 1500), 0.0, []
    centres = units.to_data(trait[:, None] * result.shared["basis"].values)
    for _, rows in FRAME.groupby("g"):
        cov = twins.response_covariance(
            rows, 0.01 * units.matrix @ units.matrix.T, result.shared["noise_sd"].item()
        )
        residual = (rows["y"] - rows["z"] * result.shared["common"].item()).to_numpy()
        terms = (
            stats.multivariate_normal(cov=cov).logpdf(residual - centres @ twins.design(rows).T)
            - trait
        )
        total += special.logsumexp(terms) + np.log(0.01)
        means.append(special.softmax(terms) @ trait)
    assert total - 0.15 * 12 < result.log_evidence < total
    assert_allclose(result.local["trait"], means, rtol=0.1, atol=0.05)
    assert result.adapt(FRAME[:5].assign(g=40)).local["trait"].shape == (13,)


def test_tasks_tied_by_place_match_a_dense_gaussian_process():
    result, new = fit(own.by_place), FRAME[:4].assign(g=[20, 20, 25, 3])
    east = (
        (PLACES["east"] - PLACES["east"][:12].mean()) / PLACES["east"][:12].std(ddof=0)
    ).to_numpy()
    tie = np.exp(-np.abs(east[:, None] - east)) + 0.1 * np.eye(30)

    def kernel(a, b):
        own = twins.design(a) * result.shared["spread"].values ** 2 @ twins.design(b).T
        return own * tie[np.ix_(a["g"], b["g"])]

    def level(rows):
        return (
            twins.design(rows) @ result.shared["mean"].values
            + rows["z"] * result.shared["common"].item()
        )

    cov = kernel(FRAME, FRAME) + result.shared["noise_sd"].item() ** 2 * np.eye(len(FRAME))
    assert result.log_evidence == pytest.approx(
        stats.multivariate_normal(level(FRAME), cov).logpdf(FRAME["y"])
    )
    expected = level(new) + kernel(new, FRAME) @ np.linalg.solve(cov, FRAME["y"] - level(FRAME))
    assert_allclose(result.predict(new, new_tasks="prior"), expected, rtol=1e-6)


@pytest.mark.slow
def test_ties_through_local_sites_are_found():
    # Given the variances, a mean-field posterior of a Gaussian has the exact means.
    priors = {"spread": [2.0, 1.5, 0.6], "noise_sd": 2.4}
    tied, exact = (fit(p, priors=priors) for p in (own.by_place_with_sites, own.by_place))
    assert np.abs((tied.coef - exact.coef) / exact.coef_sd).max(axis=None) < 0.02
    with pytest.raises(ValueError, match="no distribution for a new task"):
        tied.predict(FRAME.assign(g=20))


def test_a_prior_that_numbers_its_tasks_adapts_in_their_places():
    def numbered(space):
        return dist.Normal(wide_mean(space) + jnp.arange(space.num_tasks)[:, None], 2.0).to_event(1)

    result = fit(numbered)
    assert_allclose(
        result.adapt(FRAME[-3:], weights=1e-12, weight_type="frequency").coef,
        result.coef,
        atol=1e-8,
    )


def test_a_prior_with_arrays_of_its_own_refuses_only_new_tasks():
    shifts = np.linspace(0, 2, 12)[:, None]
    result = fit(lambda space: dist.Normal(wide_mean(space) + shifts, 2.0).to_event(1))
    assert_allclose(
        result.adapt(FRAME[-3:], weights=1e-12, weight_type="frequency").coef,
        result.coef,
        atol=1e-8,
    )
    with pytest.raises(ValueError, match="no distribution for a new task"):
        result.adapt(FRAME[-3:].assign(g=20))


def test_covariates_of_new_tasks():
    result = examples.fit(FRAME, own.shifted_zoo, covariates=PLACES[:12].iloc[::-1])
    new, shared = FRAME[:3].assign(g=[21, 20, 21]), result.shared
    east = (PLACES["east"][new["g"]] - PLACES["east"][:12].mean()) / PLACES["east"][:12].std(ddof=0)
    coef = shared["mean"].values + np.outer(east, shared["effect"])
    expected = (coef * twins.design(new)).sum(axis=1) + new["z"] * shared["common"].item()
    assert_allclose(result.predict(new, covariates=PLACES, new_tasks="prior"), expected)
    assert np.isfinite(result.adapt(new, covariates=PLACES).predict(new)).all()
    with pytest.raises(ValueError, match="missing for 2 tasks: 20, 21"):
        result.predict(new)
    with pytest.raises(ValueError, match="differ from those that were fitted"):
        result.predict(new, covariates=PLACES + 1)


@pytest.mark.parametrize(
    ("prior", "covariates", "message"),
    [
        (mtl.Noisy(), PLACES, "never reads space.covariates"),
        (own.heavy_tailed, PLACES, "never reads space.covariates"),
        (own.gated, None, "space.covariates is None"),
        (own.gated, PLACES[:11], "missing for 1 task: 11"),
        (own.gated, PLACES.mask(PLACES.iloc[2, 0] == PLACES), "missing for 1 task: 2"),
        (own.gated, PLACES.rename(str), "indexed by the task labels"),
        (own.gated, pd.concat([PLACES, PLACES[:1]]), "repeats 0"),
        (own.gated, PLACES.values, "data frame"),
    ],
)
def test_covariates_that_are_refused(prior, covariates, message):
    with pytest.raises((TypeError, ValueError), match=message):
        examples.fit(FRAME, prior, covariates=covariates)


def test_a_changed_variable_is_a_new_model(compilations):
    settings, calls = {"sd": 1.0}, []

    def prior(space):
        calls.append(space.features)
        return dist.Normal(wide_mean(space), settings["sd"]).to_event(1)

    first, before = fit(prior), len(compilations)
    assert fit(prior).coef.equals(first.coef)
    assert len(compilations) == before
    settings["sd"] = 1e-4
    assert fit(prior).coef.std().max() < 1e-4 < first.coef.std().min()
    with pytest.raises(ValueError, match="has changed since the fit"):
        first.adapt(FRAME[:3])


def normal(space, name=None, distribution=None):
    if name:
        numpyro.sample(name, distribution or dist.Normal())
    return dist.Normal(space.location, space.scale).to_event(1)


def count_per_task(space):
    with space.plate:
        return normal(space, "group", dist.Poisson(0.5))


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (lambda s: None, "returned nothing"),
        (lambda s: numpyro.sample("theta", normal(s)), "Do not sample it"),
        (lambda s: dist.Normal(s.location, s.scale), r"; add \.to_event\(1\)"),
        (lambda s: s.from_standard(dist.Normal(jnp.zeros(3), 1)), r"add \.to_event\(1\)"),
        (lambda s: dist.Normal(), "expand it to 3 values"),
        (lambda s: dist.Normal(jnp.zeros(4), 1).to_event(1), r"event shape \(4,\).*3 features"),
        (lambda s: dist.Normal(jnp.zeros((5, 3)), 1).to_event(1), r"batch shape \(5,\)"),
        (lambda s: dist.Poisson(s.scale).to_event(1), "coefficients are continuous"),
        (partial(normal, name="count", distribution=dist.Poisson(1)), "'count' is discrete"),
        (count_per_task, "'group' is discrete.*no fixed, finite list"),
        (lambda s: normal(s, "u", dist.Normal().expand([s.num_tasks])), "'u'.*outside space.plate"),
        (partial(normal, name="coef"), "'coef' is reserved"),
        (partial(normal, name="y"), "'y' is reserved"),
        (partial(normal, name="noise_sd"), "Two sites are named 'noise_sd'"),
        (lambda s: [numpyro.param("w"), normal(s)][1], "'w' needs an initial value"),
        (lambda s: dist.Normal(0, np.exp(spread(s))).to_event(1), "Use jax.numpy"),
        (lambda: None, "one argument"),
        (dist.Normal(), "a function of `space`"),
    ],
)
def test_mistakes_are_named_in_the_users_terms(prior, message):
    for call in (lambda: fit(prior), lambda: mtl.check_prior(prior)):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
