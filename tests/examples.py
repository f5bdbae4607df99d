"""Data and models that the tests share. Keeping to one shape lets them share compilations."""

import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import special, stats

import mtl_ppl as mtl
from mtl_ppl.core.parameters import site_values
from mtl_ppl.engines.em.uncertainty import with_uncertainty
from mtl_ppl.fit import state_of

# Some tests import this module in a process that pytest has not set up.
sys.path.append(str(Path(__file__).parents[1] / "models"))
from gallery import GALLERY, gated_experts, hierarchy, regression, spatial

FORMULA = "y ~ x1 + x2 + z + (x1 + x2 | g)"
SIZES = [1, 2, 3, 5, 8, 8, 10, 12, 14, 17, 20, 40]

NORMAL = [
    mtl.Noisy(),
    mtl.Noisy("diagonal"),
    mtl.Noisy("isotropic"),
    mtl.Independent(),
    mtl.Pooled(),
]
# These vary a prior that the quick tests already have, so their tests are slow ones.
VARIANTS = [
    mtl.Clusters(2, "diagonal", tied=True),
    mtl.Latent(1, dist.StudentT(5), dist.Normal(0, 0.5), "full"),
    mtl.Subspace(1, exponent=None),
    mtl.Duplicated(1),
    mtl.Evolving(1, reverting=True),
]
# Adding a prior here gives it the whole contract suite.
ZOO = [
    mtl.Noisy(),
    mtl.Independent(),
    mtl.Pooled(),
    mtl.Clusters(2),
    mtl.Subspace(2),
    mtl.SparseSources(2),
    mtl.SparseBasis(2),
    mtl.SharedComponent("laplace", "laplace"),
    mtl.RelevantDimensions(),
    mtl.Duplicated(),
    mtl.Evolving(),
    mtl.Mixture([mtl.Pooled(), mtl.Subspace(1)]),
    *VARIANTS,
]
# The covariates of the tasks 0 to 39, for the priors of the gallery that read any.
_PLACES = pd.DataFrame(np.random.default_rng(1).normal(size=(40, 2)), columns=["east", "north"])
COVARIATES = dict.fromkeys([regression, gated_experts, spatial], _PLACES)
COVARIATES[hierarchy] = pd.DataFrame({"group": list("abcd") * 10})
MAIN_PRIORS = [mtl.Noisy(), mtl.Independent(), mtl.Pooled()]
LIKELIHOODS = [mtl.Gaussian(), mtl.Bernoulli()]
ENGINES = [mtl.EM(), mtl.SVI(), mtl.NUTS(chains=2, warmup=200, draws=400)]


def each(name, values, slow=(), exhaustive=()):
    """Parametrise a test over priors, likelihoods or engines, and give some of them a mark."""
    ids = [
        getattr(v, "__name__", f"{type(v).__name__}{getattr(v, 'covariance', '')}") for v in values
    ]
    marks = [
        [pytest.mark.slow] * (value in slow or any(value is x for x in (*VARIANTS, *GALLERY)))
        + [pytest.mark.exhaustive] * (value in exhaustive)
        for value in values
    ]
    cases = [pytest.param(value, marks=own) for value, own in zip(values, marks, strict=True)]
    return pytest.mark.parametrize(name, cases, ids=ids)


def simulate(likelihood=None, seed=0, sizes=SIZES):
    """Return ragged tasks with correlated coefficients, off-centre columns and a common term."""
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(len(sizes)), sizes)
    x1, x2, z = rng.normal([1, -2, 0.5], [1, 2, 1], (len(g), 3)).T
    factor = np.array([[0.8, 0, 0], [0.3, 0.5, 0], [-0.1, 0.1, 0.2]])
    coef = np.array([0.2, 0.6, 0.3]) + rng.normal(size=(len(sizes), 3)) @ factor.T
    eta = coef[g, 0] + coef[g, 1] * x1 + coef[g, 2] * x2 - 0.7 * z
    if isinstance(likelihood, mtl.Bernoulli):
        y = rng.binomial(1, special.expit(eta))
    else:
        y = 10 + 3 * rng.normal(eta, 0.8)
    return pd.DataFrame({"y": y, "x1": x1, "x2": x2, "z": z, "g": g})


def tasks_for(prior, frame, formula=FORMULA, **columns):
    if any(prior is reader for reader in COVARIATES):
        columns.setdefault("covariates", COVARIATES[prior])
    return mtl.Tasks.from_formula(formula, frame, **columns)


def fit(frame, prior=None, likelihood=None, engine=None, formula=FORMULA, priors=None, **columns):
    tasks = tasks_for(prior, frame, formula, **columns)
    model = mtl.Model(prior or mtl.Noisy(), likelihood or mtl.Gaussian(), priors)
    if engine is ENGINES[2] and not model.likelihood.exact:
        # Of 800 draws on so few binary rows, under the 100 that NUTS requires may be effective.
        engine = replace(engine, draws=2 * engine.draws)
    return model.fit(tasks, engine or mtl.EM(), progress=False)


def assert_same_fit(a, b, engine=None):
    """Require equal results, up to Monte Carlo error where rounding can fork a chain."""
    share = 0.35 if isinstance(engine, mtl.NUTS) else 1e-3 if isinstance(engine, mtl.SVI) else 1e-5
    assert (np.abs(a.coef.values - b.coef.values) <= share * b.coef_sd.values).all()
    spreads = a.coef_sd.values, b.coef_sd.values
    if isinstance(engine, mtl.NUTS):
        # The scales have no fourth moment, so one draw can move a short chain's sd by any amount.
        spreads = [stats.iqr(fit.draws(800)["coef"], axis=0) for fit in (a, b)]
    np.testing.assert_allclose(*spreads, rtol=share)
    gap = np.abs(a.population["mean"].values - b.population["mean"].values)
    assert (gap <= share * b.population["sd"].values).all()


def assert_same_quartiles(ours, theirs, share):
    """Require two samples to agree, to a share of their standard deviation."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    gap = np.quantile(ours, [0.25, 0.5, 0.75], axis=0) - np.quantile(
        theirs, [0.25, 0.5, 0.75], axis=0
    )
    assert (np.abs(gap) <= share * theirs.std(axis=0) + 1e-9).all()


def sites_of(fit):
    """Return the estimate of each shared site of the NumPyro model."""
    posterior = state_of(fit).posterior
    return site_values(posterior.joint, posterior.em_estimate.values)


def plugging_in():
    """Return a context in which EM() leaves out its integral over the shared sites."""

    def at_the_mode(posterior, postponed):
        return posterior if postponed.plan.hyperprior else with_uncertainty(posterior, postponed)

    return mock.patch("mtl_ppl.engines.em.posterior.with_uncertainty", at_the_mode)


def at_mode(fit):
    """Return a default EM fit with the shared quantities' mode plugged in. Others are unchanged."""
    index = state_of(fit).task_index.merged
    if getattr(index.posterior, "uncertainty", None) is None:
        return fit
    tasks = index.posterior.tasks._replace(place=None)
    posterior = replace(index.posterior, tasks=tasks, uncertainty=None, standard_errors=None)
    return with_state(fit, task_index=replace(index, posterior=posterior))


def with_state(fit, **changes):
    """Return the fit with some of its contents replaced."""
    return mtl.Fit(replace(state_of(fit), **changes))
