"""Maximise smooth(x) - Σ rates · |x| by BFGS, where x is short and each evaluation is costly.

An evaluation is typically a whole inner optimisation, such as that of every task with x held.
SciPy's minimisers do not suit that: an evaluation should start from a nearby one, it may fail, and
the first step must already be scaled by the curvature, which is minus the smooth term's Hessian.

Each step goes to the exact maximum of a quadratic model with the penalty included, so a penalised
variable can become exactly zero. For very many variables, use `owlqn`.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.lasso import Quadratic, propose
from mtl_ppl.optimize.stopping import StopReason

_MAX_TRIALS = 30
# A line search divides a step that raised an error by this.
_SHRINK_AFTER_ERROR = 10.0
# One update may lower the curvature along a full step to this fraction, and no further.
_MIN_CURVATURE_RATIO = 0.1

Inner = TypeVar("Inner")


class Trial(NamedTuple, Generic[Inner]):
    """The objective at one point."""

    point: Floats
    value: float  # with the penalty
    rounding: float  # a change in the value that is too small to trust
    gradient: Callable[[], Floats]  # of the smooth term; it is called only for accepted points
    inner: Inner  # what the evaluation found besides, which may start the next one


# Evaluates a point, given a nearby trial. It may raise FloatingPointError, or return a value of
# NaN, where the objective is not defined.
Evaluate = Callable[[Floats, Trial[Inner]], Trial[Inner]]


class LineSearch(NamedTuple):
    """Which steps to accept, by the ratio of their gain to the gain that the slope predicts.

    On a quadratic objective, a full Newton step has a ratio of one half.
    """

    min_ratio: float  # below this, a step is divided by `shrink`
    shrink: float
    # Whether to take a step whose gain is lost in rounding. It still puts zeros in place, and
    # refines the point. Convergence is then judged by the predicted gain, not the actual one.
    polishes: bool


# Takes the full step if it gains anything. It needs a good model, and an exact gradient.
BACKTRACKING = LineSearch(min_ratio=1e-4, shrink=3.0, polishes=True)


class SearchSettings(NamedTuple):
    line_search: LineSearch
    max_steps: int
    tolerance: float  # a gain that counts as none
    negligible: float = 0.0  # the search has stalled if it stops with a larger gain predicted
    max_first_step: float = np.inf  # in Euclidean length


class Maximum(NamedTuple, Generic[Inner]):
    end: Trial[Inner]
    history: list[float]  # the value at the start, and after each step
    stop_reason: StopReason


def maximise(
    evaluate: Evaluate[Inner],
    start: Trial[Inner],
    curvature: Floats,
    settings: SearchSettings,
    rates: Floats | None = None,
) -> Maximum[Inner]:
    """Run BFGS from a positive definite guess at the curvature. No `rates` means no penalty."""
    rates = np.zeros_like(start.point) if rates is None else rates
    current, history = start, [start.value]
    gradient = start.gradient()
    for count in range(settings.max_steps):
        step = _newton_step(current.point, gradient, curvature, rates)
        first_length = 1.0
        if count == 0 and (size := float(np.linalg.norm(step.move))) > settings.max_first_step:
            first_length = settings.max_first_step / size
        no_gain = max(settings.tolerance, current.rounding)
        # A kink that the rates do not describe can stop a search that is predicted to gain more.
        is_unfinished = not step.predicted_gain <= max(no_gain, settings.negligible)
        stop_reason = StopReason.STALLED if is_unfinished else StopReason.CONVERGED

        accepted = _line_search(evaluate, current, step, settings.line_search, first_length)
        if accepted is None:
            return Maximum(current, history, stop_reason)
        previous, current = current, accepted
        history.append(current.value)
        if settings.line_search.polishes:
            has_zeros = np.array_equal(current.point == 0, previous.point + step.move == 0)
            has_stopped = has_zeros and step.predicted_gain <= no_gain
        else:
            has_stopped = current.value - previous.value <= settings.tolerance
        if has_stopped:
            return Maximum(current, history, stop_reason)

        previous_gradient, gradient = gradient, current.gradient()
        move = current.point - previous.point
        curvature = bfgs_update(curvature, move, previous_gradient - gradient)
    return Maximum(current, history, StopReason.STEP_LIMIT)


def bfgs_update(curvature: Floats, move: Floats, fall: Floats) -> Floats:
    """Return the curvature corrected by a move, over which the gradient fell by `fall`.

    Powell's damping keeps it positive definite: the curvature along the move is lowered to no less
    than `_MIN_CURVATURE_RATIO` times what it was.
    """
    predicted_fall = curvature @ move
    predicted, observed = move @ predicted_fall, move @ fall
    if not (predicted > 0 and np.isfinite(observed)):
        return curvature
    if observed < _MIN_CURVATURE_RATIO * predicted:
        weight = (1 - _MIN_CURVATURE_RATIO) * predicted / (predicted - observed)
        fall = predicted_fall + weight * (fall - predicted_fall)
    added = np.outer(fall, fall) / (move @ fall)
    return curvature + added - np.outer(predicted_fall, predicted_fall) / predicted


class _NewtonStep(NamedTuple):
    move: Floats
    predicted_gain: float  # by the quadratic model
    linear_gain: float  # by the gradient and the penalty, without the curvature


def _newton_step(point: Floats, gradient: Floats, curvature: Floats, rates: Floats) -> _NewtonStep:
    """Return the step to the maximum of the penalised quadratic model."""
    if not rates.any():
        # Unlike `propose`, which adds a small ridge, this gives the same step in any units.
        with suppress(np.linalg.LinAlgError), np.errstate(invalid="ignore", divide="ignore"):
            scale = np.diagonal(curvature) ** -0.5
            move = scale * np.linalg.solve(curvature * scale * scale[:, None], scale * gradient)
            if (linear_gain := float(gradient @ move)) >= 0:
                return _NewtonStep(move, linear_gain / 2, linear_gain)
    proposal = propose(Quadratic(gradient[None], curvature[None], rates[None]), point[None])
    target = proposal.target[0]
    linear_gain = gradient @ (target - point) - rates @ (np.abs(target) - np.abs(point))
    return _NewtonStep(target - point, float(proposal.predicted_gain[0]), float(linear_gain))


def _line_search(
    evaluate: Evaluate[Inner],
    start: Trial[Inner],
    step: _NewtonStep,
    rule: LineSearch,
    length: float,
) -> Trial[Inner] | None:
    """Return an acceptable trial, if there is one."""
    allowance = start.rounding if rule.polishes else 0.0
    for count in range(_MAX_TRIALS):
        point = start.point + length * step.move
        is_visible = length * step.predicted_gain > start.rounding
        is_polish = rule.polishes and count == 0 and (np.abs(point - start.point) > 0).any()
        if not (is_visible or is_polish):
            break
        linear_gain = length * step.linear_gain
        try:
            trial = evaluate(point, start)
        except FloatingPointError:
            length /= _SHRINK_AFTER_ERROR
            continue
        if trial.value - start.value >= rule.min_ratio * linear_gain - allowance:
            return trial
        length /= rule.shrink
    return None
