"""The two minimisers with exact zeros, against scikit-learn and the conditions for a minimum."""

import numpy as np
import pytest
from scipy import optimize, special
from sklearn.linear_model import Lasso

from mtl_ppl.optimize.lasso import Quadratic, propose
from mtl_ppl.optimize.owlqn import minimise


def correlated(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(rows, columns)) + 2 * rng.normal(size=(rows, 1))) * rng.lognormal(
        size=columns
    )
    return x, x[:, :5] @ rng.normal(size=5) + rng.normal(size=rows)


def least_squares(x, y):
    return lambda w: (((x @ w - y) ** 2).sum() / 2, x.T @ (x @ w - y))


@pytest.mark.parametrize(("rows", "columns", "rate"), [(100, 30, 20.0), (40, 300, 15.0)])
def test_it_finds_the_lasso_and_its_zeros(rows, columns, rate):
    x, y = correlated(rows, columns)
    found = minimise(least_squares(x, y), np.zeros(columns), rate, (x**2).sum(axis=0), 2000, 1e-12)
    lasso = Lasso(rate / rows, fit_intercept=False, tol=1e-13, max_iter=10**6).fit(x, y).coef_
    assert found.converged
    assert (np.diff(found.history) < 0).all()
    assert 0 < np.count_nonzero(lasso) < columns
    np.testing.assert_array_equal(found.point == 0, lasso == 0)
    np.testing.assert_allclose(found.point, lasso, atol=1e-5)


def test_each_variable_has_its_own_rate():
    x, eta = correlated(200, 40)
    y, rates = eta > 0, np.arange(40) % 4 * 3.0

    def loss(w):
        return (np.logaddexp(0, x @ w) - y * (x @ w)).sum(), x.T @ (special.expit(x @ w) - y)

    start = np.ones(40)
    point, _, converged = minimise(loss, start, rates, (x**2).sum(axis=0) / 4, 2000, 1e-13)
    gradient, zero = loss(point)[1], point == 0
    assert converged
    assert (start == 1).all()
    assert zero.any()
    assert (np.abs(gradient[zero]) <= rates[zero]).all()
    np.testing.assert_allclose(gradient[~zero], -(rates * np.sign(point))[~zero], atol=1e-4)


def test_it_follows_a_curved_valley_and_says_when_it_stops_short():
    def valley(w):
        return optimize.rosen(w), optimize.rosen_der(w)

    start = np.array([-1.2, 1.0])
    np.testing.assert_allclose(minimise(valley, start, 0.0, 1.0, 500, 1e-16).point, 1, atol=1e-6)
    short = minimise(valley, start, 0.0, 1.0, 3, 1e-16)
    assert not short.converged
    assert len(short.history) == 4


def test_it_stays_inside_the_domain():
    def barrier(w):
        return (50 * w - np.log(w)).sum() if (w > 0).all() else np.nan, 50 - 1 / w

    found = minimise(barrier, np.ones(3), 0.0, 1e-3, 200, 1e-14)
    np.testing.assert_allclose(found.point, 1 / 50, rtol=1e-5)
    assert not minimise(barrier, -np.ones(3), 0.0, 1.0, 200, 1e-14).converged


@pytest.mark.parametrize("rows", [1, 8, 60])
def test_newton_steps_solve_each_lasso_from_any_point(rows):
    problems = [correlated(rows, 20, seed) for seed in range(6)]
    start = np.random.default_rng(0).normal(size=(6, 20)) * (np.arange(6) > 1)[:, None]
    gradient = np.array([x.T @ (y - x @ w) for (x, y), w in zip(problems, start, strict=True)])
    curvature = np.array([x.T @ x for x, _ in problems])
    target, promise = propose(Quadratic(gradient, curvature, np.full((6, 20), 2.0)), start)
    for (x, y), before, after, gain in zip(problems, start, target, promise, strict=True):
        lasso = Lasso(2 / rows, fit_intercept=False, tol=1e-14, max_iter=10**6).fit(x, y).coef_
        costs = [((x @ w - y) ** 2).sum() / 2 + 2 * np.abs(w).sum() for w in (before, after)]
        np.testing.assert_array_equal(after == 0, lasso == 0)
        np.testing.assert_allclose(after, lasso, atol=1e-6)
        assert gain == pytest.approx(costs[0] - costs[1], rel=1e-6, abs=1e-9)


def test_a_newton_step_goes_uphill_where_the_curvature_is_negative():
    model = Quadratic(np.array([[1.0, 1.0]]), np.array([[[2.0, 0], [0, -4.0]]]), np.zeros((1, 2)))
    np.testing.assert_allclose(propose(model, np.zeros((1, 2))).target, [[0.5, 0.25]])
