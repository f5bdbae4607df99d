"""NUTS with Gibbs steps and jumps, against quadrature and sums over every grouping."""

import itertools

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import mtl_ppl as mtl
from mtl_ppl.engines.sampling import nuts

pytestmark = pytest.mark.slow
NUTS = mtl.NUTS(2, 200, 1500)
GRID = np.linspace(-12, 12, 2401)


def intercepts(means, likelihood, rows=4):
    """Return tasks that have only an intercept, and each one's log-likelihood on the grid."""
    rng, g = np.random.default_rng(0), np.repeat(range(len(means)), rows)
    if likelihood.exact:
        y = rng.normal(np.array(means)[g])
        each = stats.norm.logpdf(y[:, None], GRID)
    else:
        y = rng.binomial(1, special.expit(np.array(means)[g]))
        each = special.log_expit((2 * y[:, None] - 1) * GRID)
    tasks = mtl.Tasks.from_formula("y ~ (1 | g)", pd.DataFrame({"y": y, "g": g}))
    return tasks, each.reshape(len(means), rows, -1).sum(axis=1)


def fit(prior, likelihood, tasks, engine=NUTS, **priors):
    priors |= {"noise_sd": 1.0} if likelihood.exact else {}
    model = mtl.Model(prior, likelihood, priors, standardize=False)
    return model.fit(tasks, engine, progress=False)


def heavy_tailed(space):
    spread = numpyro.sample("spread", dist.LogNormal(-1, 0.7))
    return dist.StudentT(2, np.zeros(1), spread).to_event(1)


@pytest.mark.parametrize(
    "likelihood",
    [mtl.Gaussian(), pytest.param(mtl.Bernoulli(), marks=pytest.mark.exhaustive)],
    ids=repr,
)
def test_heavy_tailed_tasks_and_their_scale_are_those_of_quadrature(likelihood):
    tasks, log_likelihoods = intercepts([0, 0, 0.2, -0.3, 1.5, 5], likelihood)
    log_spreads = np.linspace(-4.5, 2.5, 141)
    joint = stats.t.logpdf(GRID, 2, 0, np.exp(log_spreads)[:, None, None]) + log_likelihoods
    evidence = special.logsumexp(joint, axis=2).sum(axis=1)
    weights = special.softmax(evidence + stats.norm.logpdf(log_spreads, -1, 0.7))
    below_half = np.tensordot(weights, special.softmax(joint, axis=2), 1) @ (GRID < 0.5)

    found = fit(heavy_tailed, likelihood, tasks)
    assert "Sampler: NUTS, with Gibbs steps for each task" in str(found)
    draws = found.draws(3000)
    assert np.log(draws["spread"]).mean() == pytest.approx(weights @ log_spreads, abs=0.05)
    assert_allclose((draws["coef"][:, :, 0] < 0.5).mean("draw"), below_half, atol=0.04)


def in_three_groups(space):
    spread = numpyro.sample("spread", dist.LogNormal(0, 1))
    effects = numpyro.sample("effects", dist.Normal(0, spread).expand([3, 1]).to_event(2))
    return dist.Normal(effects[np.arange(space.num_tasks) % 3], 0.5).to_event(1)


def test_normal_effects_that_are_drawn_apart_from_nuts_are_those_of_quadrature():
    tasks, log_likelihoods = intercepts([-1, 0, 2, -1.5, 0.3, 1], mtl.Gaussian())
    averages = GRID[log_likelihoods.argmax(axis=1)].reshape(2, 3).mean(axis=0)
    log_spreads, error = np.linspace(-5, 5, 501), (0.5**2 + 1 / 4) / 2
    variances = np.exp(2 * log_spreads)[:, None]
    evidence = stats.norm.logpdf(averages, 0, np.sqrt(variances + error)).sum(axis=1)
    weights = special.softmax(evidence + stats.norm.logpdf(log_spreads))
    shares = variances / (variances + error)
    mean = weights @ shares * averages
    sd = np.sqrt(weights @ (shares * error + (shares * averages) ** 2) - mean**2)

    draws = fit(in_three_groups, mtl.Gaussian(), tasks).draws(3000)
    assert np.log(draws["spread"]).mean() == pytest.approx(weights @ log_spreads, abs=0.05)
    assert_allclose(draws["effects"].mean("draw")[:, 0], mean, atol=0.04)
    assert_allclose(draws["effects"].std("draw")[:, 0], sd, rtol=0.06)


def repeating(space):
    return mtl.parts.dirichlet_process(
        space, np.zeros(1), 1.5 * np.eye(1), truncation=3, max_truncation=3
    )


def repeating_or_not(space):
    return mtl.Mixture([repeating, lambda _: dist.Normal(np.zeros(1), 2.0).to_event(1)])(space)


@pytest.mark.parametrize(
    ("prior", "likelihood"),
    [
        (repeating, mtl.Gaussian()),
        pytest.param(repeating, mtl.Bernoulli(), marks=pytest.mark.exhaustive),
        pytest.param(repeating_or_not, mtl.Gaussian(), marks=pytest.mark.exhaustive),
    ],
    ids=lambda value: getattr(value, "__name__", repr(value)),
)
def test_a_dirichlet_process_is_the_sum_over_all_groupings(prior, likelihood):
    tasks, log_likelihoods = intercepts([-1.5, -1, 0, 1, 1.5], likelihood, rows=6)
    alphas, step = np.linspace(0.01, 15, 600), GRID[1] - GRID[0]
    alone = special.logsumexp(log_likelihoods + stats.norm.logpdf(GRID, 0, 2), axis=1, b=step)
    labellings = np.array(list(itertools.product(range(3 + (prior is not repeating)), repeat=5)))
    log_odds = []
    for labels in labellings:
        members, is_outside = labels == np.arange(3)[:, None], labels == 3
        pooled = members @ log_likelihoods + stats.norm.logpdf(GRID, 0, 1.5)
        total = special.logsumexp(pooled, axis=1, b=step).sum() + alone @ is_outside
        if prior is not repeating:
            total += special.betaln(1 + is_outside.sum(), 1 + (~is_outside).sum())
        n = members.sum(axis=1)
        total += sum(special.betaln(1 + n[c], alphas + n[c + 1 :].sum()) for c in range(2))
        log_odds.append(total + 2 * np.log(alphas) + stats.gamma.logpdf(alphas, 2))
    chances = special.softmax(log_odds)
    is_equal = (labellings[:, :, None] == labellings[:, None]) & (labellings[:, None] < 3)
    together = np.tensordot(chances.sum(axis=1), is_equal | np.eye(5, dtype=bool), 1)

    found = fit(prior, likelihood, tasks)
    assert "split-merge" in str(found)
    draws = found.draws(3000)
    coef = draws["coef"].values[:, :, 0]
    assert_allclose((coef[:, :, None] == coef[:, None]).mean(axis=0), together, atol=0.04)
    (name,) = (name for name in draws if name.endswith("concentration"))
    assert draws[name].mean() == pytest.approx(chances.sum(axis=0) @ alphas, abs=0.12)


def two_clusters(space):
    means = numpyro.sample("means", dist.Normal(0, 5).expand([2, 1]).to_event(2))
    clusters = dist.Normal(means, 0.8).to_event(1)
    return dist.MixtureSameFamily(dist.Categorical(np.array([0.5, 0.5])), clusters)


def test_two_ways_to_put_three_groups_in_two_clusters_are_weighed_as_by_quadrature():
    centres = np.repeat([-4.0, 0.0, 4.02], 12)
    frame = pd.DataFrame({"y": np.repeat(centres, 20), "g": np.repeat(range(36), 20)})
    tasks = mtl.Tasks.from_formula("y ~ (1 | g)", frame)
    means = np.linspace(-7, 7, 561)
    each = stats.norm.logpdf(centres, means[:, None], np.hypot(0.8, 20**-0.5))
    log_odds = np.logaddexp(each[:, None], each).sum(axis=2)
    log_odds += stats.norm.logpdf(means, 0, 5) + stats.norm.logpdf(means, 0, 5)[:, None]
    expected = special.softmax(log_odds)[means[:, None] + means > 0].sum()
    assert 0.6 < expected < 0.9

    found = fit(two_clusters, mtl.Gaussian(), tasks, mtl.NUTS(draws=300))
    assert "jumps between 2 modes" in str(found)
    is_positive = found.draws(1200)["means"].values.sum(axis=(1, 2)) > 0
    assert is_positive.mean() == pytest.approx(expected, abs=0.05)


def test_a_chain_that_is_stuck_at_ems_mode_starts_again_and_names_the_site(monkeypatch):
    tasks, _ = intercepts([0, 0, 0.2, -0.3, 1.5, 5], mtl.Gaussian())
    expected = fit(heavy_tailed, mtl.Gaussian(), tasks)
    targets_of = nuts.targets_of

    def far_off(*arguments, **keywords):
        targets, posterior = targets_of(*arguments, **keywords)
        return [own._replace(origin=own.origin + 900) for own in targets], posterior

    monkeypatch.setattr(nuts, "targets_of", far_off)
    with pytest.warns(UserWarning, match="EM's mode was a poor start for 'spread'"):
        found = fit(heavy_tailed, mtl.Gaussian(), tasks)
    assert found.converged
    assert_allclose(found.coef, expected.coef, atol=0.06)
