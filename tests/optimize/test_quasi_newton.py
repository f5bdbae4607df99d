"""BFGS and the finite-difference curvature, against closed forms, SciPy and scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize
from sklearn.linear_model import Lasso

from mtl_ppl.optimize.curvature import curvature_matrix, curvature_root, shortened
from mtl_ppl.optimize.quasi_newton import (
    BACKTRACKING,
    SearchSettings,
    Trial,
    bfgs_update,
    maximise,
)

each_line_search = pytest.mark.parametrize(
    "line_search", [BACKTRACKING, BACKTRACKING._replace(polishes=False)], ids=["polishing", "plain"]
)


class Problem:
    """An objective in the form that `maximise` takes, which records the points that it is given."""

    def __init__(self, value, gradient):
        self.value = value
        self.gradient = gradient
        self.points = []

    def __call__(self, point, nearby=None):
        self.points.append(point)
        return Trial(point, float(self.value(point)), 1e-14, lambda: self.gradient(point), None)


def definite(size, seed=0):
    root = np.random.default_rng(seed).normal(size=(size, size + 2))
    return root @ root.T


def test_the_update_is_scipys():
    curvature, move = definite(4), np.array([1.0, -2.0, 0.5, 0.3])
    fall = definite(4, seed=1) @ move
    peer = optimize.BFGS(init_scale=curvature)
    peer.initialize(4, "hess")
    peer.update(move, fall)
    updated = bfgs_update(curvature, move, fall)
    assert_allclose(updated, peer.get_matrix())
    assert_allclose(updated @ move, fall)


def test_the_update_stays_positive_definite_where_the_objective_is_convex():
    curvature, move = definite(4), np.ones(4)
    updated = bfgs_update(curvature, move, -move)
    assert np.linalg.eigvalsh(updated).min() > 0
    assert move @ updated @ move == pytest.approx(0.1 * move @ curvature @ move)


@each_line_search
@pytest.mark.parametrize("units", [np.ones(3), np.array([1e-7, 1.0, 1e7])], ids=["unit", "mixed"])
def test_the_true_curvature_solves_a_quadratic_in_one_step(line_search, units):
    curvature, mode = definite(3) / np.outer(units, units), units * [1.0, -2.0, 3.0]
    problem = Problem(
        lambda x: -(x - mode) @ curvature @ (x - mode) / 2, lambda x: curvature @ (mode - x)
    )
    settings = SearchSettings(line_search, max_steps=5, tolerance=1e-12)
    result = maximise(problem, problem(np.zeros(3)), curvature, settings)
    assert result.stop_reason == "converged"
    assert_allclose(problem.points[1], mode)


@each_line_search
def test_it_finds_the_maximum_of_rosenbrocks_function(line_search):
    problem = Problem(lambda x: -optimize.rosen(x), lambda x: -optimize.rosen_der(x))
    start = np.array([-1.2, 1.0, 0.5])
    settings = SearchSettings(line_search, max_steps=200, tolerance=1e-13)
    result = maximise(problem, problem(start), curvature_matrix(problem.gradient, start), settings)
    assert result.stop_reason == "converged"
    assert_allclose(result.end.point, 1, atol=1e-5)
    assert np.diff(result.history).min() >= -1e-14
    assert result.history[-1] == result.end.value


def test_with_a_penalty_it_finds_the_lasso_and_its_zeros():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 8)) + rng.normal(size=(50, 1))
    y, rate = x[:, :3] @ [1.0, -2.0, 0.5] + rng.normal(size=50), 10.0
    problem = Problem(
        lambda w: -((y - x @ w) ** 2).sum() / 2 - rate * np.abs(w).sum(),
        lambda w: x.T @ (y - x @ w),
    )
    settings = SearchSettings(BACKTRACKING, max_steps=100, tolerance=1e-13, negligible=1e-9)
    result = maximise(problem, problem(np.ones(8)), np.eye(8), settings, np.full(8, rate))
    lasso = Lasso(rate / 50, fit_intercept=False, tol=1e-14, max_iter=10**6).fit(x, y).coef_
    assert result.stop_reason == "converged"
    assert 0 < np.count_nonzero(lasso) < 8
    assert_array_equal(result.end.point == 0, lasso == 0)
    assert_allclose(result.end.point, lasso, atol=1e-6)


@each_line_search
@pytest.mark.parametrize("raises", [True, False])
def test_it_steps_back_from_where_the_objective_is_not_defined(line_search, raises):
    def value(x):
        if raises and x[0] <= 0:
            raise FloatingPointError
        return np.log(x[0]) - x[0] if x[0] > 0 else np.nan

    problem = Problem(value, lambda x: 1 / x - 1)
    settings = SearchSettings(line_search, max_steps=50, tolerance=1e-13)
    result = maximise(problem, problem(np.array([5.0])), np.array([[0.01]]), settings)
    assert problem.points[1] < 0
    assert_allclose(result.end.point, 1, atol=1e-5)


@each_line_search
def test_a_kink_that_the_rates_do_not_describe_is_reported_as_a_stall(line_search):
    problem = Problem(lambda x: -np.abs(x).sum(), lambda x: np.ones(1))
    settings = SearchSettings(line_search._replace(polishes=False), max_steps=20, tolerance=1e-9)
    result = maximise(problem, problem(np.zeros(1)), np.eye(1), settings)
    assert result.stop_reason == "no step raised the objective"


def test_the_first_step_can_be_limited():
    problem = Problem(lambda x: -((x - 10) ** 2).sum() / 2, lambda x: 10 - x)
    settings = SearchSettings(BACKTRACKING, max_steps=5, tolerance=1e-9, max_first_step=3.0)
    maximise(problem, problem(np.zeros(1)), np.eye(1), settings)
    assert_allclose(np.ravel(problem.points[:3]), [0, 3, 10])


def test_a_problem_with_no_variables_has_converged():
    problem = Problem(lambda x: 1.0, lambda x: x)
    settings = SearchSettings(BACKTRACKING, max_steps=5, tolerance=0.0)
    result = maximise(problem, problem(np.zeros(0)), np.zeros((0, 0)), settings)
    assert result.stop_reason == "converged"
    assert result.history == [1.0]


def test_the_curvature_is_found_in_any_units():
    units, standard = np.array([1e-5, 1.0, 1e5]), definite(3)

    def gradient(x):
        return -standard @ np.tanh(x / units) / units

    root = curvature_root(gradient, np.zeros(3)) / units[:, None]
    curvature = curvature_matrix(gradient, np.zeros(3)) * np.outer(units, units)
    assert_allclose(curvature, standard, atol=0.05 * np.abs(standard).max())
    assert_allclose(root.T @ curvature @ root, np.eye(3), atol=1e-9)


def test_negative_curvature_counts_as_positive():
    curvature = curvature_matrix(lambda x: np.array([-2.0, 3.0]) * x, np.ones(2))
    assert_allclose(curvature, np.diag([2.0, 3.0]), atol=1e-12)


def test_an_axis_with_no_curvature_is_shortened_if_it_is_steep_further_out():
    def gradient(x):
        return -np.array([x[0], 4 * x[1] ** 3])

    axes = shortened(gradient, np.zeros(2), np.diag([1.0, 64.0]), drop=1.0)
    assert_allclose(axes, np.diag([1.0, 0.5]))
