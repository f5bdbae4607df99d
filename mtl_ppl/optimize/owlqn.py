"""Minimise smooth(x) + Σ rates · |x| by limited-memory BFGS, with exact zeros.

Within an orthant the objective is smooth, so each step stays in one, and a variable that would
cross zero stops there (OWL-QN; Andrew and Gao 2007). Only the variables that are free to move enter
the quasi-Newton model, so once the zeros stop changing this is plain L-BFGS on the others.

It suits very many variables and cheap evaluations. For the opposite case, use `quasi_newton`.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.two_loop import Pair, multiply_in_place

Smooth = Callable[[Floats], tuple[float, Floats]]

# L-BFGS keeps as many pairs as would hold this many values, within these limits.
_VALUES_IN_PAIRS = 1 << 22
_MIN_PAIRS, _MAX_PAIRS = 6, 30
# Below this fraction of free variables, gathering them is faster than reading them all.
_SPARSE = 0.15
# A step must achieve this fraction of the fall that its slope predicts (Armijo's condition).
_SUFFICIENT = 1e-4
_MAX_TRIALS = 40
# The error of the objective, relative to its size.
_ROUNDING = 1e-14


class Minimum(NamedTuple):
    point: Floats
    history: Floats  # the objective at the start, and after each step
    converged: bool


class _Iterate(NamedTuple):
    point: Floats
    value: float  # with the penalty
    gradient: Floats  # of the smooth term


class _InverseHessian:
    """A multiple of a diagonal guess, corrected by the last few steps."""

    def __init__(self, diagonal: Floats) -> None:
        count = np.clip(_VALUES_IN_PAIRS // max(len(diagonal), 1), _MIN_PAIRS, _MAX_PAIRS)
        self.pairs: deque[Pair] = deque(maxlen=int(count))
        self.diagonal = diagonal
        self.multiple = 1.0

    def update(self, before: _Iterate, after: _Iterate, free: np.ndarray | None) -> None:
        where: np.ndarray | slice = slice(None)
        if free is not None and np.count_nonzero(free) < _SPARSE * len(free):
            where = np.flatnonzero(free)
        step = after.point[where] - before.point[where]
        change = after.gradient[where] - before.gradient[where]
        if free is not None and isinstance(where, slice):
            change *= free
        product = float(step @ change)
        squared_change = float((change * self.diagonal[where]) @ change)
        if product > 1e-12 * squared_change:
            self.pairs.append(Pair(where, step, change, product))
            self.multiple = product / squared_change
        else:
            self.multiple *= 2  # the objective is straight or concave along this step

    def times(self, vector: Floats) -> Floats:
        """Multiply a vector in place."""
        return multiply_in_place(vector, self.pairs, self.diagonal, self.multiple)


class _Descent(NamedTuple):
    """The direction of the next step. The last two fields are None if nothing is penalised."""

    slope: Floats  # the subgradient nearest to zero
    direction: Floats
    orthant: Floats | None  # has the signs that the step must keep, and 0 where there is no penalty
    free: np.ndarray | None  # whether each variable may move


def minimise(
    smooth: Smooth,
    start: Floats,
    rates: Floats | float,
    curvature: Floats | float,
    max_steps: int,
    tolerance: float,
) -> Minimum:
    """Return a local minimum of smooth(x) + Σ rates · |x|.

    Args:
        smooth: Returns the value and a new array with the gradient. Outside its domain it may
            return infinity or NaN.
        start: A flat array, which is not changed.
        rates: Each variable's penalty, or one for all. Zero leaves a variable unpenalised.
        curvature: A positive guess at the Hessian's diagonal.
        max_steps: The most steps. A run that fails in fewer found no step that lowers the
            objective.
        tolerance: A fall in the objective that counts as none. The run has converged when the
            last step fell by no more, and the next is predicted to fall by no more.
    """
    point = np.array(start, dtype=float)
    penalties = np.broadcast_to(rates, point.shape).astype(float) if np.any(rates) else None
    inverse = _InverseHessian(1 / np.broadcast_to(curvature, point.shape))

    def evaluate(point: Floats) -> _Iterate:
        value, gradient = smooth(point)
        penalty = 0.0 if penalties is None else penalties @ np.abs(point)
        return _Iterate(point, float(value + penalty), np.asarray(gradient, dtype=float))

    current, fall = evaluate(point), 0.0
    history = [current.value]
    while np.isfinite(current.value):
        descent = _descent(current, penalties, inverse)
        slope = descent.slope
        # The pairs alone could hide a direction that they have not explored.
        by_diagonal = float((slope * inverse.diagonal) @ slope) * min(inverse.multiple, 1)
        predicted = max(-float(slope @ descent.direction), by_diagonal) / 2
        rounding = _ROUNDING * abs(current.value)
        if predicted == 0 or max(predicted, fall) <= max(tolerance, rounding):
            return Minimum(current.point, np.array(history), True)
        if len(history) > max_steps:
            break
        trial = _projected_search(evaluate, current, descent)
        if trial is not None:
            inverse.update(current, trial, descent.free)
            fall = current.value - trial.value
            current = trial
            history.append(current.value)
        elif inverse.pairs and predicted > max(tolerance, 100 * rounding):
            inverse.pairs.clear()
        else:
            converged = predicted <= max(tolerance, 1e4 * rounding)
            return Minimum(current.point, np.array(history), converged)
    return Minimum(current.point, np.array(history), False)


def _descent(current: _Iterate, rates: Floats | None, inverse: _InverseHessian) -> _Descent:
    point, gradient = current.point, current.gradient
    if rates is None:
        return _Descent(gradient, inverse.times(-gradient), None, None)
    at_zero, penalised = point == 0, rates > 0
    slope = np.where(at_zero, -np.clip(gradient, -rates, rates), np.copysign(rates, point))
    slope += gradient
    orthant = np.where(at_zero, -slope, point)
    orthant *= penalised
    free = (orthant != 0) | ~penalised

    # A variable that a diagonal step would take across zero is sent straight to zero. Left in the
    # model, it would cut short any step that relied on its moving further.
    diagonal_step = slope * inverse.diagonal
    diagonal_step *= -inverse.multiple
    modelled = free & ((point + diagonal_step) * orthant >= 0)
    direction = inverse.times(-slope * modelled)
    direction *= modelled & (~at_zero | (direction * orthant >= 0))
    np.copyto(direction, -point, where=free & ~modelled)
    return _Descent(slope, direction, orthant, free)


def _projected_search(
    evaluate: Callable[[Floats], _Iterate], start: _Iterate, descent: _Descent
) -> _Iterate | None:
    """Shorten the step, projected onto its orthant, until the objective falls by enough."""
    length = 1.0
    for _ in range(_MAX_TRIALS):
        point = start.point + length * descent.direction
        if descent.orthant is not None:
            point[point * descent.orthant < 0] = 0.0
        predicted = float(descent.slope @ (point - start.point))
        if predicted >= 0:
            length /= 2
            continue
        trial = evaluate(point)
        change = trial.value - start.value
        if not (np.isfinite(change) and np.isfinite(trial.gradient).all()):
            length /= 10
        elif change <= _SUFFICIENT * predicted:
            return trial
        elif -predicted <= _ROUNDING * abs(start.value):
            break
        else:
            # The minimum of the parabola through what is known, within safe limits.
            length *= min(max(predicted / (predicted - change) / 2, 0.1), 0.5)
    return None
