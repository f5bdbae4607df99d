"""JointSparse as a NumPyro prior: its density, its draws, and its posterior against quadrature."""

import jax
import numpy as np
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import special, stats

import mtl_ppl as mtl
from mtl_ppl.priors.zoo.joint_sparse import NormPenalised

AXIS = np.linspace(-7, 7, 561)
# Every pair of slopes for two tasks.
GRID = np.stack(np.meshgrid(AXIS, AXIS), axis=-1).reshape(-1, 2)
CELL = (AXIS[1] - AXIS[0]) ** 2


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("p", [1, 3, np.inf])
def test_the_density_is_normalised_and_is_that_of_the_draws(p):
    distribution = NormPenalised(2.5, p, (2, 1), ())
    log_density = np.asarray(jax.jit(distribution.log_prob)(GRID[..., None]))
    assert np.ptp(log_density + 2.5 * np.linalg.norm(GRID, p, axis=1)) < 1e-9
    mass = np.exp(log_density) * CELL
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    draws = np.asarray(jax.jit(lambda key: distribution.sample(key, (20_000,)))(jax.random.key(0)))[
        ..., 0
    ]
    for statistic in (lambda x: np.abs(x).max(axis=1), lambda x: np.abs(x).min(axis=1)):
        values = statistic(draws)
        assert abs(values.mean() - mass @ statistic(GRID)) < 4 * stats.sem(values)


def two_tasks(likelihood):
    """Return tasks with an intercept and one slope, and each pair of slopes' log-likelihood."""
    rng, task = np.random.default_rng(0), np.arange(16) % 2
    x = rng.normal(size=16)
    eta = 1 + x * np.array([1.5, 0.2])[task]
    squared = likelihood == mtl.Gaussian()
    y = rng.normal(eta) if squared else rng.binomial(1, special.expit(eta))
    intercepts, total = np.linspace(-25, 25, 501), np.zeros(len(GRID))
    for index in range(2):
        own = intercepts[:, None, None] + AXIS[:, None] * x[task == index]
        seen = y[task == index]
        terms = stats.norm.logpdf(seen, own) if squared else special.log_expit((2 * seen - 1) * own)
        joint = terms.sum(axis=2) + stats.norm.logpdf(intercepts, 0, 5)[:, None]
        total += np.interp(GRID[:, index], AXIS, special.logsumexp(joint, axis=0))
    return mtl.Tasks(x[:, None], y, task), total


def assert_follows(draws, values, log_density):
    mass = special.softmax(log_density)
    mean = mass @ values
    sd = np.sqrt(mass @ (values - mean) ** 2)
    assert (np.abs(draws.mean(axis=0) - mean) < 0.08 * sd).all()
    np.testing.assert_allclose(draws.std(axis=0), sd, rtol=0.08)


@pytest.mark.slow
def test_nuts_matches_quadrature():
    tasks, log_likelihood = two_tasks(mtl.Bernoulli())
    model = mtl.Model(mtl.JointSparse(np.inf, 1.5), mtl.Bernoulli(), standardize=False)
    fit = model.fit(tasks, mtl.NUTS(chains=2, draws=2500), progress=False)
    slopes = fit.draws(5000)["coef"].values[..., 1]
    assert_follows(slopes, GRID, log_likelihood - 1.5 * np.abs(GRID).max(axis=1))
    assert float(fit.shared["strength"]) == pytest.approx(1.5)
    with pytest.raises(ValueError, match=r"JointSparse.*no distribution for a new task"):
        fit.predict([[1.0]], task=[2])


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["ours", "NumPyro's"])
def test_a_learned_strength_matches_quadrature(sampler):
    tasks, log_likelihood = two_tasks(mtl.Gaussian())
    model = mtl.Model(mtl.JointSparse(1.5), mtl.Gaussian(), {"noise_sd": 1}, standardize=False)
    if sampler == "ours":
        draws = model.fit(tasks, mtl.NUTS(chains=2, draws=2500), progress=False).draws(5000)
    else:
        mcmc = MCMC(NUTS(model(tasks)), num_warmup=500, num_samples=5000, progress_bar=False)
        mcmc.run(jax.random.key(0))
        draws = mcmc.get_samples()
    logs = np.linspace(-6, 7, 53)[:, None]
    hyperprior = stats.norm.logpdf(logs, np.log(2 ** (1 / 3) * 2**0.5), 1.5)
    prior = hyperprior + 2 * logs - np.exp(logs) * np.linalg.norm(GRID, 1.5, axis=1)
    joint = prior + log_likelihood
    assert_follows(np.asarray(draws["coef"])[..., 1], GRID, special.logsumexp(joint, axis=0))
    assert_follows(np.log(np.asarray(draws["strength"])), logs[:, 0], special.logsumexp(joint, 1))
