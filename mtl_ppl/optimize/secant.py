"""Quasi-Newton steps for some variables of a fixed-point iteration, while the rest are iterated.

Each iteration gives the objective's gradient in the searched variables, and proposes new values of
the others. The former take a step of limited-memory BFGS within a trust region. The latter are
extrapolated by Anderson's method, which also learns how they follow the former.

A variable may have an l1 penalty. Its step then stops at zero, as in `owlqn`.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.acceleration import Anderson
from mtl_ppl.optimize.two_loop import Pair, multiply_in_place
from mtl_ppl.runtime.processes import ProcessGroup

_MEMORY = 60
# No variable moves by more than a radius, in its own units. These are the first and the largest.
_FIRST_RADIUS, _LARGEST_RADIUS = 1.0, 1e6
# A rejected step is shortened to within this range of its length.
_RETREAT = 0.1, 0.5
# A step is to blame for a fall if it gained less than this fraction of what its slope promised.
_POOR_GAIN = 0.1


class Search(NamedTuple):
    """The searched variables, each in a unit that is a large step for it."""

    start: Floats
    curvature: Floats  # a guess at the diagonal of minus the Hessian
    rates: Floats  # of the l1 penalty, which the objective includes and the gradient does not
    plateau: float = 0.0  # a gain over many steps that is not worth going on for


class _InverseCurvature:
    """A diagonal matrix, corrected by recent steps. The diagonal is learned from them too."""

    def __init__(self, curvature: Floats) -> None:
        self._diagonal = 1 / curvature
        self._pairs: deque[Pair] = deque(maxlen=_MEMORY)

    def update(self, move: Floats, fall: Floats) -> None:
        """Learn from a move, over which the gradient fell by so much."""
        with np.errstate(over="ignore", invalid="ignore"):
            product, square = float(move @ fall), float(fall**2 @ self._diagonal)
        if not np.isfinite(square) or not move.any():
            return
        if not product > 1e-12 * np.sqrt(square * (move**2 @ (1 / self._diagonal))):
            self._diagonal = 2 * self._diagonal  # the objective is straight or convex here
            return
        self._pairs.append(Pair(slice(None), move, fall, product))
        # This is the diagonal of a BFGS update (Gilbert and Lemaréchal 1989, 4.9).
        curvature = square / product / self._diagonal
        shares = curvature * move**2 / (curvature @ move**2)
        self._diagonal = 1 / (curvature * np.maximum(1 - shares, 1e-3) + fall**2 / product)

    def times(self, vector: Floats) -> Floats:
        return multiply_in_place(vector.copy(), self._pairs, self._diagonal)


class Secant:
    """An `Accelerator` whose last variables are searched. Their residual is the gradient."""

    def __init__(self, search: Search, size: int, processes: ProcessGroup) -> None:
        self._point, self._rates, self._size = search.start, search.rates, len(search.start)
        self._inverse = _InverseCurvature(search.curvature)
        self._anderson = Anderson(size, processes)
        self._radius = _FIRST_RADIUS
        self._slope = np.zeros(self._size)  # at the point, with the penalty
        self._is_free = np.ones(self._size, bool)
        self.promised_gain = 0.0

    def direction(self, residual: Floats, damping: Floats | float) -> Floats:
        step = self._step(residual[-self._size :])
        move = self._anderson.direction(np.append(residual[: -self._size], step), damping)
        move[-self._size :] = step
        return move

    def _step(self, gradient: Floats) -> Floats:
        point, rates = self._point, self._rates
        at_zero = np.sign(gradient) * np.maximum(np.abs(gradient) - rates, 0)
        self._slope = np.where(point == 0, at_zero, gradient - rates * np.sign(point))
        self._is_free = (rates == 0) | (point != 0) | (at_zero != 0)
        step = self._is_free * self._inverse.times(self._slope)
        self.promised_gain = float(step @ self._slope) / 2
        step *= self._radius / max(np.abs(step).max(), self._radius)
        orthant = np.where(point == 0, np.sign(self._slope), np.sign(point))
        return np.where((rates > 0) & ((point + step) * orthant <= 0), -point, step)

    def record(self, move: Floats, change_of_residual: Floats) -> None:
        step, fall = move[-self._size :], -change_of_residual[-self._size :]
        self._inverse.update(step, self._is_free * fall)
        self._point = self._point + step
        self._radius = min(max(self._radius, 2 * np.abs(step).max()), _LARGEST_RADIUS)
        # Anderson's method is told that the step was the one that the searched variables wanted.
        self._anderson.record(move, np.append(change_of_residual[: -self._size], -step))

    def retreat(self, move: Floats, change_of_residual: Floats) -> bool:
        step, fall = move[-self._size :], -change_of_residual[-self._size :]
        with np.errstate(over="ignore", invalid="ignore"):
            promised, lost = float(step @ self._slope), float(step @ fall)
        is_to_blame = not promised - lost / 2 > _POOR_GAIN * promised and bool(step.any())
        was_extrapolated = self._anderson.retreat(move, change_of_residual)
        if is_to_blame or not was_extrapolated:
            shortest, longest = _RETREAT
            share = promised / lost if lost > 0 else shortest if np.isnan(lost) else longest
            self._radius = np.clip(share, shortest, longest) * np.abs(step).max() or self._radius
        if is_to_blame and lost < promised / _RETREAT[0]:
            self._inverse.update(step, self._is_free * fall)
        return was_extrapolated or is_to_blame
