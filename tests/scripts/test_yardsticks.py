"""What the studies measure against is right: the oracles, the baselines and the verdicts."""

import baselines
import forgetting
import numpy as np
import oracles
import pandas as pd
import pytest
import scenarios
import study
from numpy.testing import assert_allclose
from scipy import linalg, special, stats
from sklearn.linear_model import LogisticRegression

SCENARIOS = [
    function
    for name, function in vars(scenarios).items()
    if getattr(function, "__annotations__", {}).keys() == {"rng", "features", "return"}
    and not name.startswith("_")
]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def rows(rng):
    return rng.normal(size=(3, 4, 2)), rng.normal(size=(3, 4))


def on_a_grid(x, y, log_prior):
    axis = np.linspace(-8, 8, 401)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    log_likelihood = -((x @ grid.T - y[..., None]) ** 2).sum(axis=1) / 2
    return special.softmax(log_likelihood + log_prior(grid), axis=1) @ grid


def test_mixture_oracle_matches_quadrature(rows):
    weights, means = np.array([0.7, 0.3]), np.array([[1.0, 0.0], [-1.0, 0.5]])
    covariances = np.array([[[0.5, 0.4], [0.4, 0.5]], [[2.0, 0.0], [0.0, 0.3]]])

    def log_prior(grid):
        parts = zip(means, covariances, strict=True)
        return np.log(weights @ [stats.multivariate_normal(*part).pdf(grid) for part in parts])

    found = oracles.mixture(*rows, weights, means, covariances)
    assert_allclose(found, on_a_grid(*rows, log_prior), atol=1e-5)


def test_laplace_oracle_matches_quadrature(rows, rng):
    x, y = rows[0], 2 * rows[1]
    potential = oracles.Factors(np.zeros(2), np.eye(2), 0).potential(x, y)
    exact = on_a_grid(x, y, lambda grid: -np.sqrt(2) * np.abs(grid).sum(axis=1))
    assert_allclose(oracles.laplace(potential, rng, sweeps=5000), exact, atol=0.02)


def test_random_walk_oracle_matches_one_dense_gaussian(rng):
    x, y, times = rng.normal(size=(5, 2, 3)), rng.normal(size=(5, 2)), np.r_[1, 1.1, 3, 7, 8]
    factors = oracles.Factors(rng.normal(size=3), rng.normal(size=(3, 2)), 0.3)
    (mean, basis, spread), drift = factors, np.array([[0.5, 0.2], [0.2, 0.3]])
    covariance = (
        np.kron(np.ones((5, 5)), basis @ basis.T)
        + np.kron(np.minimum.outer(times, times) - times[0], basis @ drift @ basis.T)
        + spread**2 * np.eye(15)
    )
    dense = linalg.block_diag(*x)[None]
    exact, _ = oracles.gaussian(dense, y.reshape(1, -1), np.tile(mean, 5), covariance)
    sources = oracles.random_walk(factors.potential(x, y), times, drift)
    assert_allclose(factors.posterior_mean(x, y, sources), exact.reshape(5, 3))


def test_dirichlet_process_oracle_matches_a_sum_over_partitions(rows, rng):
    (x, y), concentration = rows, 2.0
    dense, means, log_weights = linalg.block_diag(*x)[None], [], []
    for labels in np.array([[0, 0, 0], [0, 0, 1], [0, 1, 0], [0, 1, 1], [0, 1, 2]]):
        covariance = np.kron(labels[:, None] == labels, np.eye(2))
        mean, log_evidence = oracles.gaussian(dense, y.reshape(1, -1), np.zeros(6), covariance)
        log_prior = (np.log(concentration) + special.gammaln(np.bincount(labels))).sum()
        means.append(mean[0])
        log_weights.append(log_evidence[0] + log_prior)
    potential = oracles.Factors(np.zeros(2), np.eye(2), 0).potential(x, y)
    found = oracles.dirichlet_process(potential, concentration, np.zeros(3), rng, sweeps=5000)
    assert_allclose(found.ravel(), special.softmax(log_weights) @ means, atol=0.02)


@pytest.mark.parametrize("simulate", SCENARIOS, ids=lambda function: function.__name__)
def test_each_oracle_suits_its_simulator(simulate, rng):
    """A posterior mean's error is uncorrelated with the data, so no residual can improve it."""
    data = simulate(rng, 5)
    residual = data.y - np.einsum("knf,kf->kn", data.x, data.oracle)
    direction, error = np.einsum("knf,kn->kf", data.x, residual), data.coef - data.oracle
    assert abs(np.corrcoef(direction.ravel(), error.ravel())[0, 1]) < 0.15
    assert np.mean(error**2) < 0.1


def test_logistic_baseline_matches_scikit_learn(rng):
    x = np.c_[np.ones(60), rng.normal(size=(60, 3))]
    y, weights = rng.binomial(1, special.expit(2 * x[:, 1])), rng.uniform(size=60)
    found = baselines.fit_logistic(x, y, weights, 0.0, penalties=np.array([[0.5, 0.5]]))
    peer = LogisticRegression(C=2, fit_intercept=False, tol=1e-10).fit(x, y, weights)
    assert_allclose(found, peer.coef_, atol=1e-4)


@pytest.mark.parametrize("signal", [0.0, 3.0])
def test_ridge_baseline_tunes_its_penalty_without_the_test_responses(signal, rng):
    frame = pd.DataFrame({"task": np.repeat(range(30), 20), "x": rng.normal(size=600)})
    mean = signal * rng.normal(size=30)[frame["task"]] * frame["x"]
    train, test = study.split(frame.assign(y=rng.normal(mean)), "task", 10, rng)
    found = baselines.ridge(train, test.drop(columns="y"), ["x"], "y", "task")
    assert np.mean((found - mean[test.index]) ** 2) < (0.35 if signal else 0.03)


def test_stream_baselines_never_see_the_block_that_they_forecast(rng):
    window = pd.DataFrame({"block": np.repeat(range(30), 10), "x": rng.normal(size=300)})
    window["y"] = rng.binomial(1, special.expit(window["x"]))
    flipped = window.assign(y=window["y"].where(window["block"] < 28, 1 - window["y"]))
    first, second = (forgetting.forecasts(rows, ["x"], 28) for rows in (window, flipped))
    for name in forgetting.BASELINES:
        assert_allclose(first[name][:10], second[name][:10])
        assert not np.allclose(first[name][10:], second[name][10:])


def test_a_table_states_wins_ties_and_losses(capsys):
    results, baseline = study.Results(), np.array([1.0, 2.0, 3.0])
    gaps = {
        "weak": 1,
        "strong": 0,
        "a": [-0.5, -0.4, -0.5],
        "b": [0.1, -0.1, 0],
        "c": [0.5, 0.4, 0.5],
    }
    for method, gap in gaps.items():
        for score in baseline + gap:
            results.add("Error", method, score)
    results.show("Error", ["weak", "strong"])
    lines = capsys.readouterr().out.splitlines()
    assert "minus 'strong'" in lines[2]
    assert [line.split()[-1] for line in lines[-3:]] == ["better", "level", "worse"]
