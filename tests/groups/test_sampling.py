"""NUTS and SVI for several grouping factors, against quadrature and against plain NumPyro."""

from functools import cache
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from numpyro.infer.autoguide import AutoNormal
from scipy import special, stats

import mtl_ppl as mtl
from mtl_ppl.engines.grouped.sampling import potentials

MEAN_SD, NOISE_SD = 4.0, 0.7
rng = np.random.default_rng(0)
USER, MOVIE, WEEK = (rng.integers(count, size=140) for count in (12, 6, 10))
X = rng.normal(1.0, 1.0, 140)
ETA = 1 + 0.5 * X + rng.normal(0, 0.8, 12)[USER] + rng.normal(0, 1.0, 6)[MOVIE]
WALK = np.cumsum(rng.normal(0, 0.4, 10))[WEEK]
FRAME = pd.DataFrame({"user": USER, "movie": MOVIE, "week": WEEK, "x": X}).assign(
    y=ETA + NOISE_SD * rng.normal(size=140),
    w=rng.uniform(0.5, 2.0, 140),
    count=rng.poisson(np.exp((ETA + WALK) / 2)),
    split=ETA + np.where(USER % 3, 3.0, -3.0) + NOISE_SD * rng.normal(size=140),
)
TASKS = mtl.Tasks.from_formula(
    "y ~ x + (1 | user) + (1 | movie)", FRAME, weights="w", weight_type="precision"
)
WIDE = {"mean": dist.Normal(0.0, MEAN_SD), "common": dist.Normal(0.0, MEAN_SD)}


def half_normal(space):
    sd = numpyro.sample("sd", dist.HalfNormal(1.0))
    return space.from_standard(dist.Normal(mtl.parts.mean(space), sd).to_event(1))


MODEL = mtl.Model(
    half_normal,
    mtl.Gaussian(),
    WIDE | {"noise_sd": NOISE_SD},
    standardize=False,
    groups={"movie": half_normal},
)


@cache
def by_quadrature():
    """Return the mean and sd of the two scales, the slope, and every coefficient and effect."""
    design = np.column_stack([np.ones(140), X, np.eye(12)[USER], np.eye(6)[MOVIE]])
    shown = np.eye(20)[1:]
    shown[1:13, 0] = 1.0
    weighted = design.T * FRAME["w"].to_numpy() / NOISE_SD**2
    shift, log_weights, moments = weighted @ FRAME["y"].to_numpy(), [], []
    for scales in product(np.arange(0.025, 4, 0.05), repeat=2):
        prior = np.repeat([MEAN_SD, *scales], [2, 12, 6])
        cov = np.linalg.inv(weighted @ design + np.diag(prior**-2))
        mean = cov @ shift
        twice = shift @ mean + np.linalg.slogdet(cov).logabsdet - np.sum(np.square(scales))
        log_weights.append(twice / 2 - np.log(prior).sum())
        first = np.append(scales, shown @ mean)
        moments.append([first, first**2 + np.pad(np.diag(shown @ cov @ shown.T), (2, 0))])
    first, second = np.tensordot(special.softmax(log_weights), moments, 1)
    return first, np.sqrt(second - first**2)


def assert_matches_quadrature(fit, error):
    draws, (mean, sd) = fit.draws(2000), by_quadrature()
    names = "sd", "movie.sd", "common", "coef", "movie.coef"
    values = np.hstack([draws[name].values.reshape(2000, -1) for name in names])
    assert_allclose((values.mean(axis=0) - mean) / sd, 0, atol=error)
    assert_allclose(values.std(axis=0), sd, rtol=error)
    assert_allclose(fit.groups["movie"].coef["Intercept"], values.mean(axis=0)[-6:])
    assert_allclose(fit.groups["movie"].coef_sd["Intercept"], values.std(axis=0)[-6:])


@pytest.fixture(scope="module")
def fit():
    return MODEL.fit(TASKS, mtl.NUTS(warmup=200))


@pytest.mark.slow
def test_nuts_has_the_exact_posterior(fit):
    assert fit.converged
    assert_matches_quadrature(fit, 0.12)


@pytest.mark.slow
def test_predictions_and_arviz_use_the_joint_draws(fit):
    data = fit.to_arviz(prior=False, posterior_predictive=False)
    coef, common, effects = (data.posterior[x].values for x in ("coef", "common", "movie.coef"))
    eta = coef[..., USER, 0] + common * X + effects[..., MOVIE, 0]
    assert eta.shape[:2] == data.sample_stats["diverging"].shape == (4, 500)
    assert_allclose(fit.predict(FRAME), eta.mean(axis=(0, 1)))
    noise_sd = NOISE_SD / np.sqrt(FRAME["w"].to_numpy())
    assert_allclose(data.log_likelihood["y"], stats.norm.logpdf(FRAME["y"], eta, noise_sd))
    assert "movie.mean" not in data.posterior


@pytest.mark.slow
def test_a_file_keeps_the_chains(fit, tmp_path):
    fit.save(tmp_path / "fit.nc", rows=True)
    loaded = mtl.load(tmp_path / "fit.nc", half_normal, groups=MODEL.groups)
    groups = {"prior": False, "posterior_predictive": False, "log_likelihood": False}
    assert loaded.to_arviz(**groups).posterior.equals(fit.to_arviz(**groups).posterior)
    assert_array_equal(loaded.predict(FRAME), fit.predict(FRAME))


@pytest.mark.slow
def test_adapting_to_a_new_level_keeps_the_draws_of_the_shared_quantities(fit):
    rows = FRAME.assign(movie=6, y=ETA + 2.0)[MOVIE == 0]
    adapted = fit.adapt(rows)
    effects = adapted.groups["movie"].coef["Intercept"]
    assert_allclose(effects[6] - effects[0], 2.0, atol=0.5)
    data = adapted.to_arviz(prior=False, posterior_predictive=False)
    assert np.isin(data.posterior["movie.sd"], fit.draws(2000)["movie.sd"]).all()
    assert not hasattr(data, "sample_stats")


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        (mtl.SVI(batch_size=4), "cannot be read in batches"),
        (mtl.SVI(guide=lambda tasks: None), "guide must be an autoguide's class"),
    ],
)
def test_svi_refuses_batches_and_guides_of_the_plain_model(engine, message):
    with pytest.raises(ValueError, match=message):
        mtl.Model(mtl.Noisy(), mtl.Gaussian()).fit(TASKS, engine)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_effects_that_are_whitened_level_by_level_have_the_same_posterior(monkeypatch):
    monkeypatch.setattr(potentials, "_MOST_SMALL", 0)
    assert_matches_quadrature(MODEL.fit(TASKS, mtl.NUTS(draws=500)), 0.12)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("guide", [None, AutoNormal])
def test_svi_is_near_the_exact_posterior(guide):
    assert_matches_quadrature(MODEL.fit(TASKS, mtl.SVI(guide=guide)), 0.25)


@cache
def plain_draws(by_hand):
    with jax.enable_x64(True):
        sampler = NUTS(by_hand, target_accept_prob=0.95)
        mcmc = MCMC(sampler, num_warmup=500, num_samples=8000, progress_bar=False)
        mcmc.run(jax.random.key(0))
        return jax.tree.map(np.asarray, mcmc.get_samples(group_by_chain=True))


def assert_matches_numpyro(fit, by_hand):
    reference = plain_draws(by_hand)
    posterior = fit.to_arviz(prior=False, posterior_predictive=False).posterior
    assert fit.converged
    for name in [name for name in reference if not name.startswith("_")]:
        theirs = reference[name].reshape(1, 8000, -1)
        varies = theirs.std(axis=(0, 1)) > 0
        theirs, ours = theirs[..., varies], posterior[name].values.reshape(4, 500, -1)[..., varies]
        sd = theirs.std(axis=(0, 1))
        error = sd * np.sqrt(1 / effective_sample_size(ours) + 1 / effective_sample_size(theirs))
        assert (np.abs(ours.mean(axis=(0, 1)) - theirs.mean(axis=(0, 1))) < 4 * error).all(), name
        assert_allclose(ours.std(axis=(0, 1)), sd, rtol=0.15, err_msg=name)


def scaled(prefix, count):
    sd = numpyro.sample(f"{prefix}sd", dist.HalfNormal(1.0))
    return sd * numpyro.sample(f"_{prefix}raw", dist.Normal().expand([count]))


def counts_by_hand():
    mean, common = (numpyro.sample(name, prior) for name, prior in WIDE.items())
    coef = numpyro.deterministic("coef", mean + scaled("", 12))
    movie = numpyro.deterministic("movie.coef", scaled("movie.", 6))
    steps = 0.2 * numpyro.sample("_steps", dist.Normal().expand([9]))
    week = numpyro.deterministic("week.coef", jnp.pad(jnp.cumsum(steps), (1, 0)))
    eta = coef[USER] + common * X + movie[MOVIE] + week[WEEK]
    numpyro.sample("y", dist.Poisson(jnp.exp(eta)), obs=FRAME["count"].to_numpy())


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("most_small", [0, 6, 32])
def test_counts_with_a_chain_match_plain_numpyro(most_small, monkeypatch):
    monkeypatch.setattr(potentials, "_MOST_SMALL", most_small)
    tasks = mtl.Tasks.from_formula("count ~ x + (1 | user) + (1 | week) + (1 | movie)", FRAME)
    groups = {"movie": half_normal, "week": mtl.Evolving()}
    priors = WIDE | {"week.drift": [[0.2**2]]}
    model = mtl.Model(half_normal, mtl.Poisson(), priors, standardize=False, groups=groups)
    assert_matches_numpyro(model.fit(tasks, mtl.NUTS()), counts_by_hand)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_clusters_of_tasks_match_plain_numpyro_with_their_labels_aligned():
    def by_hand():
        # The clusters are far apart, so each task's is known.
        means = numpyro.sample("_means", dist.Normal(0.0, MEAN_SD).expand([2]))
        centre = means[(np.arange(12) % 3 > 0).astype(int)]
        coef = numpyro.sample("coef", dist.Normal(centre, 0.8))
        movie = numpyro.deterministic("movie.coef", scaled("movie.", 6))
        eta = coef[USER] + numpyro.sample("common", WIDE["common"]) * X + movie[MOVIE]
        noise_sd = numpyro.sample("noise_sd", dist.HalfNormal(1.0))
        numpyro.sample("y", dist.Normal(eta, noise_sd), obs=FRAME["split"].to_numpy())

    priors = WIDE | {
        "mean": dist.Normal(np.zeros((2, 1)), MEAN_SD),
        "covariance": np.full((2, 1, 1), 0.8**2),
    }
    groups = {"movie": half_normal}
    model = mtl.Model(mtl.Clusters(2), mtl.Gaussian(), priors, standardize=False, groups=groups)
    fit = model.fit(
        mtl.Tasks.from_formula("split ~ x + (1 | user) + (1 | movie)", FRAME), mtl.NUTS()
    )
    assert_matches_numpyro(fit, by_hand)
    label = fit.local["membership"].values[:, 0]
    assert_allclose(np.abs(label - label[0]), np.arange(12) % 3 > 0, atol=0.01)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_signs_of_a_further_factors_basis_are_aligned():
    frame = FRAME.assign(y=FRAME["y"] + np.sin(WEEK) * (2 + 2 * X))
    tasks = mtl.Tasks.from_formula("y ~ x + (1 | user) + (x | week)", frame)
    model = mtl.Model(mtl.Noisy(), mtl.Gaussian(), groups={"week": mtl.Subspace(1)})
    fit = model.fit(tasks, mtl.NUTS())
    slope = fit.draws(200)["week.basis"].sel({"week.feature": "x"}).values
    assert max((slope > 0).mean(), (slope < 0).mean()) > 0.9


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [100, 2000])
def test_svi_gives_way_to_nuts_for_a_large_factor_of_binary_rows(size):
    rng, user = np.random.default_rng(0), np.repeat(range(size), 5)
    item = rng.integers(size * 4 // 5, size=len(user))
    y = rng.binomial(1, special.expit(rng.normal(0, 2, size)[user] + rng.normal(0, 2, size)[item]))
    frame = pd.DataFrame({"y": y, "user": user, "item": item})
    tasks = mtl.Tasks.from_formula("y ~ (1 | user) + (1 | item)", frame)
    fit = mtl.Model(mtl.Noisy(), mtl.Bernoulli()).fit(tasks, mtl.SVI(), progress=False)
    assert "run because SVI's guide fits badly" in str(fit)
