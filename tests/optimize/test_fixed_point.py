"""The fixed-point loop under both acceptance rules, on maps whose fixed points are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mtl_ppl.optimize.acceleration import Anderson, Momentum
from mtl_ppl.optimize.fixed_point import ApproximateStep, Step, ascend, find_fixed_point

CURVATURE = np.array([1.0, 0.5, 0.1])


def gradient_steps(rate, unit=1.0):
    """Return an iteration that takes gradient steps on a quadratic whose maximum is at 2 units."""

    def step_from(state):
        error = state.variational / unit - 2
        proposal = state.variational - unit * rate * CURVATURE * error
        return Step(-CURVATURE @ error**2, 0.0, ({}, proposal), None)

    return step_from


def approximate_steps(function, objective=lambda x: 0.0):
    def step_from(state):
        x = state["x"]
        return ApproximateStep({"x": function(x)}, np.abs(function(x) - x).max(), x, objective(x))

    return step_from


@pytest.mark.parametrize("rate", [0.001, 5.0], ids=["crawls", "overshoots"])
def test_ascent_converges_where_plain_steps_would_not(rate):
    result = ascend(gradient_steps(rate), ({}, np.ones(3)), 60, 1e-14)
    assert result.stop_reason == "converged"
    assert_allclose(result.state.variational, 2, atol=1e-5)
    assert (np.diff(result.history) >= 0).all()
    assert result.step.objective == result.history[-1]


def test_ascent_reports_steps_that_go_downhill():
    def step_from(state):
        return Step(-state.variational.sum(), 0.0, ({}, state.variational + 1), None)

    result = ascend(step_from, ({}, np.ones(1)), 99, 1e-9)
    assert result.stop_reason == "no step raised the objective"


def test_ascent_tells_rounding_error_from_a_stall():
    """The start is the maximum, and had the luckiest rounding error."""
    rng = np.random.default_rng(0)

    def step_from(state):
        error = 0.0 if (state.variational == 1).all() else -1e-5 * rng.uniform(0.2, 1)
        return Step(error, 0.0, ({}, state.variational + 1e-6), None)

    result = ascend(step_from, ({}, np.ones(1)), 99, 1e-9)
    assert result.stop_reason == "converged"
    assert 1e-6 < result.step.rounding < 1e-5


def test_ascent_reports_its_step_limit():
    result = ascend(gradient_steps(0.001), ({}, np.ones(3)), 2, 1e-14)
    assert result.stop_reason == "step limit reached"
    assert len(result.history) == 3


def test_ascent_refuses_a_start_with_no_finite_objective():
    with pytest.raises(FloatingPointError, match="not finite at the start"):
        ascend(lambda state: Step(np.nan, 0.0, state, None), ({}, np.ones(1)), 9, 1e-9)


@pytest.mark.parametrize("acceleration", [Anderson, Momentum])
def test_ascent_takes_the_same_path_in_any_units(acceleration):
    small, large = (
        ascend(gradient_steps(0.1, unit), ({}, np.full(3, unit)), 3, 0.0, acceleration)
        for unit in (1e-6, 1e6)
    )
    assert_allclose(small.history, large.history, rtol=1e-6)


def test_momentum_needs_fewer_steps_than_plain_iteration():
    rate = 0.1
    result = ascend(gradient_steps(rate), ({}, np.ones(3)), 150, 1e-14, Momentum)
    error_of_plain_steps = (1 - rate * CURVATURE.min()) ** 150
    assert np.abs(result.state.variational - 2).max() < error_of_plain_steps / 100


@pytest.mark.parametrize("slope", [0.98, -1.3], ids=["crawls", "oscillates"])
def test_the_rule_by_residual_solves_a_linear_system(slope):
    matrix, shift = np.array([[slope, 0.1], [0.0, 0.5]]), np.array([0.02, 0.1])
    step_from = approximate_steps(lambda x: matrix @ x + shift)
    result = find_fixed_point(step_from, {"x": np.zeros(2)}, {}, 40, 1e-10)
    assert result.stop_reason == "converged"
    assert_allclose(result.state["x"], np.linalg.solve(np.eye(2) - matrix, shift), atol=1e-7)
    assert_allclose(result.step.extras, result.state["x"])


def test_the_rule_by_residual_leaves_an_unstable_fixed_point():
    step_from = approximate_steps(lambda x: x + 0.2 * x * (1 - x))
    result = find_fixed_point(step_from, {"x": np.array([0.01])}, {}, 200, 1e-10)
    assert result.stop_reason == "converged"
    assert_allclose(result.state["x"], 1, atol=1e-8)


def test_the_rule_by_residual_stops_a_drift_only_if_it_gains_nothing():
    start = {"x": np.zeros(1)}
    flat = approximate_steps(lambda x: x + 0.1)
    rising = approximate_steps(lambda x: x + 0.1, objective=np.sum)
    assert find_fixed_point(flat, start, {}, 50, 1e-6, 1e-3).stop_reason == "converged"
    assert find_fixed_point(rising, start, {}, 50, 1e-6, 1e-3).stop_reason == "step limit reached"
