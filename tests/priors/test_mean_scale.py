"""With many varying terms, the slopes of the mean are Normal(0, mean_scale)."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import mtl_ppl as mtl
from mtl_ppl.binding import bind

GAUSSIAN, ISOTROPIC = mtl.Gaussian(), mtl.Noisy("isotropic")
# With these fixed, the response has a normal distribution that depends on mean_scale alone.
KNOWN = {"noise_sd": 1.0, "slope_scale": 0.1, "intercept_scale": 0.1}


def simulate(size=0.2, num_slopes=12, num_rows=60, seed=0):
    rng = np.random.default_rng(seed)
    task, X = np.arange(num_rows) % 6, rng.normal(size=(num_rows, num_slopes))
    coef = size * rng.normal(size=num_slopes) + 0.1 * rng.normal(size=(6, num_slopes))
    return X, (X * coef[task]).sum(axis=1) + rng.normal(size=num_rows), task


def tasks_of(X, y, task, **more):
    return mtl.Tasks(X, y, task=task, **more)


def log_evidence(X, y, task, scale):
    own = 0.1**2 * (1 + X @ X.T) * (task[:, None] == task)
    cov = 5.0**2 + scale**2 * X @ X.T + own + np.eye(len(y))
    return stats.multivariate_normal(cov=cov).logpdf(y)


def log_posterior(data, log_scale):
    return log_evidence(*data, np.exp(log_scale)) + stats.norm(0, 3).logpdf(log_scale)


def is_shrunk(tasks, likelihood=GAUSSIAN, priors=None):
    return bind(mtl.Model(ISOTROPIC, likelihood, priors), tasks).joint.many_terms


@pytest.mark.parametrize(
    ("num_slopes", "num_rows", "expected"),
    [(9, 30, False), (10, 299, True), (10, 300, False), (99, 3000, False), (100, 3000, True)],
)
def test_terms_are_many_beside_the_rows(num_slopes, num_rows, expected):
    assert is_shrunk(tasks_of(*simulate(0.2, num_slopes, num_rows))) == expected


def test_frequencies_and_trials_count_as_rows_but_other_weights_do_not():
    (X, y, task), tens = simulate(), np.full(60, 10.0)
    assert not is_shrunk(tasks_of(X, y, task, weights=tens, weight_type="frequency"))
    assert not is_shrunk(tasks_of(X, 5.0 * (y > 0), task, trials=tens), mtl.Binomial())
    for kind in ("precision", "sampling"):
        assert is_shrunk(tasks_of(X, y, task, weights=tens, weight_type=kind))


def test_naming_the_scale_selects_it():
    assert is_shrunk(tasks_of(*simulate(num_slopes=2)), priors={"mean_scale": 0.5})


@pytest.mark.parametrize("size", [0.0, 0.2, 2.0])
def test_em_finds_the_scales_mode_with_the_mean_integrated_out(size):
    data = simulate(size)
    fit = mtl.Model(ISOTROPIC, GAUSSIAN, KNOWN, standardize=False).fit(tasks_of(*data))
    best = optimize.minimize_scalar(lambda x: -log_posterior(data, x), (-2, 0))
    scale = fit.shared["mean_scale"].item()
    assert scale == pytest.approx(np.exp(best.x), rel=1e-4)
    assert fit.log_evidence == pytest.approx(log_evidence(*data, scale), abs=1e-7)
    assert len(fit.history) < 20


@pytest.mark.slow
def test_nuts_samples_the_scale_exactly_where_the_slopes_are_all_zero():
    """Without the map of the slopes, this posterior is a funnel."""
    data = simulate(0.0)
    model = mtl.Model(ISOTROPIC, GAUSSIAN, KNOWN, standardize=False)
    fit = model.fit(tasks_of(*data), mtl.NUTS(chains=2, warmup=300, draws=1500))
    grid = np.linspace(-16, 1, 400)
    cdf = np.cumsum(np.exp([log_posterior(data, x) for x in grid]))
    draws = np.log(fit.draws(3000)["mean_scale"].values.ravel())
    for level in (0.05, 0.25, 0.5, 0.9):
        quantile = np.interp(level, cdf / cdf[-1], grid + (grid[1] - grid[0]) / 2)
        assert (draws < quantile).mean() == pytest.approx(level, abs=0.04)


@pytest.mark.slow
def test_clusters_stop_at_the_scale_that_a_search_finds():
    tasks, prior = tasks_of(*simulate(0.5)), mtl.Clusters(2, "isotropic", tied=True)
    closed = mtl.Model(prior, GAUSSIAN, KNOWN).fit(tasks)
    priors = KNOWN | {"mean_scale": dist.LogNormal(0.0, 3.0)}
    searched = mtl.Model(prior, GAUSSIAN, priors).fit(tasks, init=closed)
    assert_allclose(searched.shared["mean_scale"], closed.shared["mean_scale"], rtol=1e-3)


@pytest.mark.slow
def test_a_fit_starts_from_one_on_the_other_side_of_the_rule():
    model = mtl.Model(ISOTROPIC, GAUSSIAN, KNOWN, standardize=False)
    few, plenty = tasks_of(*simulate()), tasks_of(*simulate(num_rows=600))
    shrunk, unshrunk = model.fit(few), model.fit(plenty)
    assert "mean_scale" not in unshrunk.shared
    assert_allclose(model.fit(few, init=unshrunk).coef, shrunk.coef, atol=1e-4)
    assert_allclose(model.fit(plenty, init=shrunk).coef, unshrunk.coef, atol=1e-4)
