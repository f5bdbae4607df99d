"""Gradient steps inside a fixed-point iteration, against optima in closed form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Lasso

from mtl_ppl.optimize.fixed_point import SplitState, Step, ascend
from mtl_ppl.optimize.secant import Search


def searched(objective, gradient, start, rates=0.0, plateau=0.0):
    def step_from(state):
        x = state.searched
        return Step(objective(x), 1e-14, SplitState((), (), gradient(x)), None)

    search = Search(start, np.ones(len(start)), rates + 0 * start, plateau)
    return ascend(step_from, ((), ()), 500, 1e-13, search=search)


@pytest.mark.parametrize("seed", range(8))
def test_searched_and_iterated_variables_reach_their_joint_maximum(seed):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(30, 12)) * np.geomspace(0.1, 10, 12)
    curvature, slope = root.T @ root, rng.normal(size=12) * 5

    def step_from(state):
        point = np.append(state.shared, state.searched)
        gradient = slope - curvature @ point
        update = state.shared + np.linalg.solve(curvature[:5, :5], gradient[:5])
        return Step(
            (slope + gradient) @ point / 2, 1e-13, SplitState(update, (), gradient[5:]), None
        )

    search = Search(np.zeros(7), np.ones(7), np.zeros(7))
    found = ascend(step_from, (np.ones(5), ()), 500, 1e-12, search=search)
    assert found.stop_reason == "converged"
    assert found.history[-1] == pytest.approx(slope @ np.linalg.solve(curvature, slope) / 2, 1e-9)
    assert np.diff(found.history).min() >= 0


@pytest.mark.parametrize("seed", range(8))
def test_a_penalty_gives_the_lasso_with_its_zeros(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(40, 10)) + rng.normal(size=(40, 1))
    y, rate = rng.normal(X[:, :3].sum(axis=1)), 12.0
    found = searched(
        lambda x: -((y - X @ x) ** 2).sum() / 2 - rate * np.abs(x).sum(),
        lambda x: X.T @ (y - X @ x),
        rng.normal(size=10),
        rate,
    ).state.searched
    lasso = Lasso(rate / 40, fit_intercept=False, tol=1e-13, max_iter=10**5).fit(X, y).coef_
    assert_allclose(found, lasso, atol=1e-5)
    assert np.array_equal(found == 0, lasso == 0)
    assert (lasso == 0).any()


@pytest.mark.parametrize("start", [-40.0, 40.0])
def test_the_log_of_a_scale_is_found_from_far_away(start):
    found = searched(
        lambda x: float(-100 * x[0] - 200 * np.exp(-2 * x[0])),
        lambda x: -100 + 400 * np.exp(-2 * x),
        np.array([start]),
    )
    assert_allclose(np.exp(found.state.searched), 2.0, rtol=1e-6)


def test_a_gradient_that_the_objective_does_not_follow_is_no_convergence():
    found = searched(lambda x: float(-(x @ x)), lambda x: 5 + 0 * x, np.ones(2))
    assert found.stop_reason == "no step raised the objective"


def test_a_plateau_ends_a_rise_that_would_go_on():
    def run(plateau):
        return searched(lambda x: float(-1 / x[0]), lambda x: x**-2, np.ones(1), plateau=plateau)

    assert len(run(0.01).history) < len(run(0.0).history) - 10
    assert run(0.01).stop_reason == "converged"
