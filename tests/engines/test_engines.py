"""SVI and NUTS against exact posteriors, and what all engines have in common."""

import examples
import jax
import numpy as np
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from examples import ENGINES, FORMULA, LIKELIHOODS, MAIN_PRIORS, each
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import infer
from scipy import special, stats

import mtl_ppl as mtl

TASKS = mtl.Tasks.from_formula(FORMULA, examples.simulate())
MODEL = mtl.Model(mtl.Noisy(), mtl.Gaussian())


def random_intercepts(likelihood):
    """Return data, and the exact moments of its mean, scale and first task, on a grid."""
    rng = np.random.default_rng(1)
    eta = np.repeat(rng.normal(0.5, 1.2, 8), 6)
    y = rng.normal(eta) if likelihood.exact else rng.binomial(1, special.expit(eta))
    mean, scale = np.meshgrid(np.linspace(-5, 6, 111), np.arange(0.02, 5, 0.04))
    z = np.linspace(-6, 6, 121)
    theta = (mean[..., None] + scale[..., None] * z)[..., None]
    of_scale = stats.f(0.75, 3).logpdf(scale**2) + np.log(scale)
    log_weight, moments = stats.norm(0, 5).logpdf(mean) + of_scale, []
    for rows in y.reshape(8, 6):
        fits = (
            -((rows - theta) ** 2) / 2
            if likelihood.exact
            else special.log_expit((2 * rows - 1) * theta)
        )
        terms = fits.sum(axis=-1) - z**2 / 2
        log_weight = log_weight + special.logsumexp(terms, axis=-1)
        moments.append([(special.softmax(terms, -1) * theta[..., 0] ** p).sum(-1) for p in (1, 2)])
    weight = special.softmax(log_weight)
    first, second = ((weight * np.array(m)).sum(axis=(1, 2)) for m in (
        [mean, scale, moments[0][0]], [mean**2, scale**2, moments[0][1]]
    ))  # fmt: skip
    return pd.DataFrame({"y": y, "g": np.repeat(range(8), 6)}), first, np.sqrt(second - first**2)


@each("likelihood", LIKELIHOODS)
@pytest.mark.slow
def test_full_bayes_matches_numerical_integration(likelihood):
    frame, mean, sd = random_intercepts(likelihood)
    priors = {"noise_sd": 1.0} if likelihood.exact else None
    model = mtl.Model(mtl.Noisy(), likelihood, priors, standardize=False)
    tasks = mtl.Tasks.from_formula("y ~ (1 | g)", frame)
    for engine, shift, width in [(mtl.NUTS(draws=2500), 0.05, 0.05), (mtl.SVI(), 0.15, 0.3)]:
        draws = model.fit(tasks, engine, progress=False).draws(10_000)
        sample = np.c_[draws["mean"], np.sqrt(draws["covariance"][:, 0]), draws["coef"][:, 0]]
        assert np.abs((sample.mean(axis=0) - mean) / sd).max() < shift
        assert_allclose(sample.std(axis=0), sd, rtol=width)


@pytest.mark.slow
@pytest.mark.heavy
@each("prior", MAIN_PRIORS, exhaustive=MAIN_PRIORS[1:])
@each("likelihood", LIKELIHOODS, exhaustive=LIKELIHOODS[:1])
def test_nuts_agrees_with_numpyro_on_the_plain_model(prior, likelihood, x64):
    frame = examples.simulate(likelihood).assign(
        w=lambda f: 1 + f.index % 2, o=lambda f: f["z"] ** 2 / 4
    )
    tasks = mtl.Tasks.from_formula(FORMULA, frame, weights="w", offset="o")
    model = mtl.Model(prior, likelihood, {"common": dist.Laplace(0, 1)})
    kernel = infer.NUTS(model, target_accept_prob=0.9)
    plain = infer.MCMC(kernel, num_warmup=1000, num_samples=6000, progress_bar=False)
    plain.run(jax.random.key(0), tasks)
    draws = model.fit(tasks, mtl.NUTS(draws=1500), progress=False).draws(6000)
    for name, ours in draws.items():
        examples.assert_same_quartiles(ours, plain.get_samples()[name], 0.15)


@each("engine", ENGINES)
@pytest.mark.slow
def test_seeds_and_reuse_of_compilations(engine, compilations):
    first = MODEL.fit(TASKS, engine, progress=False)
    before = len(compilations)
    again, other = (MODEL.fit(TASKS, engine, seed, progress=False) for seed in (0, 1))
    examples.fit(examples.simulate(seed=2), engine=engine)
    assert len(compilations) == before
    assert_array_equal(first.coef, again.coef)
    assert first.draws(5).identical(again.draws(5))
    assert not np.allclose(first.draws(5)["coef"], first.draws(5, seed=1)["coef"])
    assert first.coef.equals(other.coef) == isinstance(engine, mtl.EM)


@each("engine", [mtl.EM(max_steps=2), mtl.SVI(steps=10), mtl.NUTS(warmup=1, draws=4)])
def test_stopping_short_warns(engine):
    with pytest.warns(UserWarning, match="did not converge"):
        fit = MODEL.fit(TASKS, engine, progress=False)
    assert not fit.converged
    assert f"NOT CONVERGED, {fit.stop_reason}" in repr(fit)


@each("engine", ENGINES)
def test_progress_bars(engine, capsys):
    MODEL.fit(TASKS, engine, progress=False)
    assert capsys.readouterr() == ("", "")
    MODEL.fit(TASKS, engine, progress=True)
    assert f"{type(engine).__name__}:" in capsys.readouterr().err


@each("engine", ENGINES[1:])
def test_full_bayes_with_every_site_fixed_is_em(engine):
    priors = {"mean": [10, 2, 1], "covariance": np.eye(3), "common": -2, "noise_sd": 2}
    model = mtl.Model(mtl.Noisy(), mtl.Gaussian(), priors)
    examples.assert_same_fit(model.fit(TASKS, engine, progress=False), model.fit(TASKS), mtl.NUTS())


@pytest.mark.slow
def test_svi_takes_an_optimiser_and_a_number_of_steps():
    fit = MODEL.fit(TASKS, mtl.SVI(1200, optimizer=optax.sgd(0.01)), progress=False)
    assert fit.history.shape == (1200,)
    examples.assert_same_fit(fit, MODEL.fit(TASKS, mtl.SVI(), progress=False), mtl.NUTS())
    with pytest.raises(FloatingPointError, match="smaller step"):
        MODEL.fit(TASKS, mtl.SVI(100, optimizer=optax.sgd(1e4)), progress=False)
