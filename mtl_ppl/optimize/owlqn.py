"""Minimise smooth(x) + Σ rates · |x| by limited-memory BFGS, with exact zeros.

Within an orthant the objective is smooth, so each step stays in one, and a variable that would
cross zero stops there (Andrew and Gao 2007). Only the variables that are free to move enter the
quasi-Newton model, so once the zeros have settled this is plain L-BFGS on the others.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import blas

from mtl_ppl.data.columns import Floats

Smooth = Callable[[Floats], tuple[Any, Floats]]

_FEWEST_PAIRS, _MOST_PAIRS = 6, 30
_CELLS_IN_PAIRS = 1 << 22
# Below this share of free variables, gathering them is faster than reading them all.
_SPARSE = 0.15
_SUFFICIENT = 1e-4
_MOST_TRIALS = 40
_ROUNDING = 1e-14


class Minimum(NamedTuple):
    point: Floats
    history: Floats  # the objective at the start, and after each step
    converged: bool


class _Visit(NamedTuple):
    point: Floats
    value: float  # with the penalty
    gradient: Floats  # of the smooth part


class _Pair(NamedTuple):
    """A step and the change in the gradient, at the variables that were free."""

    where: Any
    step: Floats
    change: Floats
    product: float

    def add(self, target: Floats, factor: float, values: Floats) -> None:
        if isinstance(self.where, slice):
            blas.daxpy(values, target, a=factor)
        else:
            target[self.where] += factor * values


class _Metric:
    """The inverse Hessian, as a multiple of a diagonal guess that the last steps correct."""

    def __init__(self, diagonal: Floats) -> None:
        count = np.clip(_CELLS_IN_PAIRS // max(len(diagonal), 1), _FEWEST_PAIRS, _MOST_PAIRS)
        self.pairs: deque[_Pair] = deque(maxlen=int(count))
        self.diagonal, self.multiple = diagonal, 1.0

    def learn(self, before: _Visit, after: _Visit, free: Any) -> None:
        sparse = free is not None and np.count_nonzero(free) < _SPARSE * len(free)
        where: Any = np.flatnonzero(free) if sparse else slice(None)
        step = after.point[where] - before.point[where]
        change = after.gradient[where] - before.gradient[where]
        if free is not None and not sparse:
            change *= free
        product, size = step @ change, (change * self.diagonal[where]) @ change
        if product > 1e-12 * size:
            self.pairs.append(_Pair(where, step, change, product))
            self.multiple = product / size
        else:
            self.multiple *= 2  # the objective is straight or concave along this step

    def times(self, vector: Floats) -> Floats:
        """Multiply a vector in place."""
        weights = []
        for pair in reversed(self.pairs):
            weights.append(pair.step @ vector[pair.where] / pair.product)
            pair.add(vector, -weights[-1], pair.change)
        vector *= self.diagonal
        vector *= self.multiple
        for pair, weight in zip(self.pairs, reversed(weights), strict=True):
            pair.add(vector, weight - pair.change @ vector[pair.where] / pair.product, pair.step)
        return vector


class _Course(NamedTuple):
    """Where to go from a point."""

    slope: Floats  # the subgradient nearest to zero
    direction: Floats
    orthant: Floats | None  # any array with its signs, which is 0 where there is no penalty
    free: Any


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
        max_steps: The most steps. A run that fails in fewer found no way down.
        tolerance: A fall in the objective that counts as none. The run has converged when the
            last step fell by no more, and the next is expected to fall by no more.
    """
    point = np.array(start, dtype=float)
    penalties = np.broadcast_to(rates, point.shape).astype(float) if np.any(rates) else None
    metric = _Metric(1 / np.broadcast_to(curvature, point.shape))

    def visit(point: Floats) -> _Visit:
        value, gradient = smooth(point)
        penalty = 0.0 if penalties is None else penalties @ np.abs(point)
        return _Visit(point, float(value + penalty), np.asarray(gradient, dtype=float))

    here, fall = visit(point), 0.0
    history = [here.value]
    while np.isfinite(here.value):
        course = _course(here, penalties, metric)
        by_guess = float((course.slope * metric.diagonal) @ course.slope) * min(metric.multiple, 1)
        expected = max(-float(course.slope @ course.direction), by_guess) / 2
        rounding = _ROUNDING * abs(here.value)
        if expected == 0 or max(expected, fall) <= max(tolerance, rounding):
            return Minimum(here.point, np.array(history), True)
        if len(history) > max_steps:
            break
        there = _search(visit, here, course)
        if there is not None:
            metric.learn(here, there, course.free)
            here, fall = there, here.value - there.value
            history.append(here.value)
        elif metric.pairs and expected > max(tolerance, 100 * rounding):
            metric.pairs.clear()
        else:
            return Minimum(
                here.point, np.array(history), expected <= max(tolerance, 1e4 * rounding)
            )
    return Minimum(here.point, np.array(history), False)


def _course(here: _Visit, rates: Floats | None, metric: _Metric) -> _Course:
    point, _, gradient = here
    if rates is None:
        return _Course(gradient, metric.times(-gradient), None, None)
    at_zero, penalised = point == 0, rates > 0
    slope = np.where(at_zero, -np.clip(gradient, -rates, rates), np.copysign(rates, point))
    slope += gradient
    orthant = np.where(at_zero, -slope, point)
    orthant *= penalised
    free = (orthant != 0) | ~penalised

    # A variable on the brink of zero would cut short any step that counted on its moving further.
    plain = slope * metric.diagonal
    plain *= -metric.multiple
    moving = free & ((point + plain) * orthant >= 0)
    direction = metric.times(-slope * moving)
    direction *= moving & (~at_zero | (direction * orthant >= 0))
    np.copyto(direction, -point, where=free & ~moving)
    return _Course(slope, direction, orthant, free)


def _search(visit: Callable[[Floats], _Visit], here: _Visit, course: _Course) -> _Visit | None:
    """Shorten the step until the objective falls by enough."""
    length = 1.0
    for _ in range(_MOST_TRIALS):
        point = here.point + length * course.direction
        if course.orthant is not None:
            point[point * course.orthant < 0] = 0.0
        promise = float(course.slope @ (point - here.point))
        if promise >= 0:
            length /= 2
            continue
        there = visit(point)
        change = there.value - here.value
        if not (np.isfinite(change) and np.isfinite(there.gradient).all()):
            length /= 10
        elif change <= _SUFFICIENT * promise:
            return there
        elif -promise <= _ROUNDING * abs(here.value):
            break
        else:
            length *= min(max(promise / (promise - change) / 2, 0.1), 0.5)
    return None
