"""The scales of shared effects that are not normal, or do not move the mean linearly."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import sample
from scipy import optimize, special, stats

import mtl_ppl as mtl

pytestmark = pytest.mark.integrates
slow = pytest.mark.slow
GROUPS, TASKS_EACH, NOISE_SD = 12, 20, 0.3
both_ways = pytest.mark.parametrize("centred", [False, True])


def tasks_of(y):
    """Each task has one row, and a group's tasks are a row of y."""
    groups = pd.DataFrame({"group": pd.Categorical(np.arange(GROUPS).repeat(TASKS_EACH))})
    frame = pd.DataFrame({"y": y.ravel(), "task": groups.index})
    return mtl.Tasks.from_formula("y ~ 1 + (1 | task)", frame, covariates=groups)


def fit_of(prior, y, hyperprior=True):
    model = mtl.Model(prior, mtl.Gaussian(), {"noise_sd": NOISE_SD})
    return model.fit(tasks_of(y), mtl.EM(hyperprior))


def effects(space, kind, centred):
    sd = sample("sd", dist.HalfNormal(2.0))
    each = kind(0.0, sd if centred else 1.0).expand([GROUPS]).to_event(1)
    return (sample("effects", each) * (1.0 if centred else sd))[space.codes("group"), None]


def in_mean(space, centred):
    return dist.Normal(effects(space, partial(dist.StudentT, 4), centred), 1.0).to_event(1)


def one_by_one(space):
    sd = sample("sd", dist.HalfNormal(2.0))
    own = jnp.array([sample(f"effect_{x}", dist.StudentT(4)) for x in range(GROUPS)])
    return dist.Normal(sd * own[space.codes("group"), None], 1.0).to_event(1)


def in_spread(space, centred, kind=dist.Normal):
    return dist.Normal(0.0, jnp.exp(effects(space, kind, centred))).to_event(1)


GRID = np.linspace(-6, 6, 4001)


def exact_mode(log_likelihood, distribution):
    """Return the mode of log sd, given each group's log-likelihood at every effect of the grid."""

    def loss(log_sd):
        terms = log_likelihood + distribution.logpdf(GRID, scale=np.exp(log_sd))
        return np.exp(2 * log_sd) / 8 - log_sd - special.logsumexp(terms, axis=1).sum()

    return np.exp(optimize.minimize_scalar(loss, bounds=(-4, 2)).x)


class StudentT4:
    logpdf = staticmethod(partial(stats.t.logpdf, df=4))


def shifted_groups():
    rng = np.random.default_rng(0)
    return rng.normal(
        0.5 * rng.standard_t(4, (GROUPS, 1)), np.hypot(1, NOISE_SD), (GROUPS, TASKS_EACH)
    )


def spread_groups():
    rng = np.random.default_rng(0)
    spread = np.exp(rng.normal(0, 0.4, (GROUPS, 1)))
    return rng.normal(0, np.hypot(spread, NOISE_SD), (GROUPS, TASKS_EACH))


@pytest.mark.parametrize(
    "prior",
    [
        partial(in_mean, centred=False),
        pytest.param(partial(in_mean, centred=True), marks=slow),
        pytest.param(one_by_one, marks=slow),
    ],
)
def test_the_scale_of_heavy_tailed_effects_is_at_its_marginal_mode(prior):
    y = shifted_groups()
    log_likelihood = stats.norm.logpdf(y[..., None], GRID, np.hypot(1, NOISE_SD)).sum(axis=1)
    fit = fit_of(prior, y)
    assert fit.converged
    assert fit.shared["sd"].item() == pytest.approx(exact_mode(log_likelihood, StudentT4), rel=0.05)


@slow
@both_ways
def test_the_scale_of_effects_on_the_spread_is_at_its_marginal_mode(centred):
    y = spread_groups()
    log_likelihood = stats.norm.logpdf(y[..., None], 0, np.hypot(np.exp(GRID), NOISE_SD)).sum(
        axis=1
    )
    fit = fit_of(partial(in_spread, centred=centred), y)
    assert fit.converged
    assert fit.shared["sd"].item() == pytest.approx(
        exact_mode(log_likelihood, stats.norm), rel=0.05
    )


@slow
@pytest.mark.parametrize(
    "scale",
    [
        lambda space: numpyro.param("sd", 1.0, constraint=dist.constraints.positive),
        lambda space: mtl.parts.scales(space, name="sd"),
    ],
)
def test_the_scale_may_be_a_parameter_or_a_part(scale):
    def prior(space):
        own = sample("effects", dist.StudentT(1000).expand([GROUPS]).to_event(1))
        return dist.Normal(scale(space) * own[space.codes("group"), None], 1.0).to_event(1)

    y = shifted_groups()
    # Maximum likelihood leaves standard effects with this mean square. A joint mode leaves little.
    expected = 1 - (1 + NOISE_SD**2) / TASKS_EACH / (y.mean(axis=1) ** 2).mean()
    found = (fit_of(prior, y).shared["effects"] ** 2).mean().item()
    assert found == pytest.approx(expected, rel=0.15)


@slow
def test_effects_that_sum_to_zero_have_the_exact_mode():
    def prior(space):
        own = sample("effects", dist.ZeroSumNormal(sample("sd", dist.HalfNormal(2.0)), (GROUPS,)))
        return dist.Normal(own[space.codes("group"), None], 1.0).to_event(1)

    y = shifted_groups()
    squares = GROUPS * y.mean(axis=1).var()

    def loss(sd):
        variance = sd**2 + (1 + NOISE_SD**2) / TASKS_EACH
        return sd**2 / 8 - np.log(sd) + ((GROUPS - 1) * np.log(variance) + squares / variance) / 2

    expected = optimize.minimize_scalar(loss, bounds=(0.01, 5)).x
    assert fit_of(prior, y).shared["sd"].item() == pytest.approx(expected, rel=0.02)


@slow
def test_the_scale_of_a_basis_is_learned_though_rotations_are_flat():
    def prior(space):
        basis = sample("sd", dist.HalfNormal(2.0)) * sample(
            "basis", dist.Normal().expand([4, 2]).to_event(2)
        )
        return dist.LowRankMultivariateNormal(jnp.zeros(4), basis, jnp.full(4, 0.01))

    rng = np.random.default_rng(0)
    basis, task = rng.normal(0, 0.5, (4, 2)), np.arange(300).repeat(10)
    x, coef = rng.normal(size=(3000, 3)), rng.normal(size=(300, 2)) @ basis.T
    y = rng.normal(coef[task, 0] + (coef[task, 1:] * x).sum(axis=1), 0.3)
    fit = mtl.Model(prior, mtl.Gaussian()).fit(mtl.Tasks(x, y, task))
    # So many tasks determine the basis but for its rotation, which leaves its length alone.
    assert fit.shared["sd"].item() == pytest.approx(np.sqrt((basis**2).mean()), rel=0.15)


@slow
@both_ways
def test_a_scale_that_cannot_be_estimated_is_held_and_named(centred):
    prior = partial(in_spread, centred=centred, kind=dist.Laplace)
    y = np.random.default_rng(0).normal(size=(GROUPS, TASKS_EACH))
    with pytest.warns(UserWarning, match="degenerate in 'sd'"):
        fit = fit_of(prior, y)
    assert fit.stop_reason == "the mode is degenerate"
    assert 0.5 < fit.shared["sd"] < 3
    with pytest.raises(ValueError, match="degenerate in 'sd'"):
        mtl.check_prior(prior, tasks_of(y))


@slow
@pytest.mark.parametrize("prior", [in_mean, in_spread])
def test_maximum_likelihood_says_that_it_does_not_estimate_such_a_scale(prior):
    with pytest.warns(UserWarning, match="gives 'effects' no prior"):
        fit_of(partial(prior, centred=True), shifted_groups(), hyperprior=False)
