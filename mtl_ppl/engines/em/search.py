"""Quasi-Newton ascent, for the shared sites that have no closed-form M-step.

SciPy's minimisers do not fit here: each evaluation is itself a warm-started EM run, a trial
point may be infeasible, and the first step must already be scaled by the curvature.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.em.objective import curvature_root
from mtl_ppl.optimize.fixed_point import Ascent
from mtl_ppl.optimize.stopping import StopReason

_MAX_TRIALS = 30
_FAIR_SHARE, _NEARLY_ALL = 0.3, 0.9
_STEPS_PER_CURVATURE = 15
# Far from the mode, the inner iteration need only settle to this share of the promised gain.
_SLACK = 1e-3


class Trial(NamedTuple):
    """A point, with everything else maximised out."""

    point: Floats
    inner: Ascent
    gradient: Callable[[Floats], Floats]  # with everything else held at this trial's values

    @property
    def objective(self) -> float:
        return self.inner.history[-1]


# Given a point, the trial to start from, and a gain in nats that is too small to pursue.
Visit = Callable[[Floats, Trial, float], Trial]


def search(visit: Visit, start: Trial, max_steps: int, tolerance: float) -> Trial:
    """Run BFGS, renewing the curvature now and then, until a fresh one finds no gain."""
    current, history, stop_reason = start, list(start.inner.history), StopReason.STEP_LIMIT
    gradient, age = start.gradient(start.point), 0
    for _ in range(max_steps):
        if age == 0:
            root = curvature_root(current.gradient, current.point)
            inverse = root @ root.T
        trial = _line_search(visit, current, inverse @ gradient, gradient)
        gain = trial.objective - current.objective
        if gain > 0:
            move, previous = trial.point - current.point, gradient
            current, gradient = trial, trial.gradient(trial.point)
            history.append(current.objective)
            inverse = _update(inverse, move, previous - gradient)
        if gain > max(tolerance, float(current.inner.step.rounding)):
            age = (age + 1) % _STEPS_PER_CURVATURE
        elif age > 0:
            age = 0
        else:
            # A kink in a prior can stop the search where the gradient promises more.
            stalled = gradient @ root @ root.T @ gradient > 1e-3
            stop_reason = StopReason.STALLED if stalled else current.inner.stop_reason
            break
    return current._replace(inner=current.inner._replace(history=history, stop_reason=stop_reason))


def _line_search(visit: Visit, current: Trial, move: Floats, gradient: Floats) -> Trial:
    """Return a point that gains a fair share of what the slope promises, and not nearly all.

    A whole Newton step gains half. Along the log of a scale the objective is almost straight on
    both sides of the mode, so a step can be far too long, or far too short.
    """
    best = current
    for _ in range(_MAX_TRIALS):
        promise = float(move @ gradient)
        if not promise > float(current.inner.step.rounding):
            break
        try:
            trial = visit(current.point + move, best, min(_SLACK * promise, 1.0))
            share = (trial.objective - current.objective) / promise
        except FloatingPointError:
            trial, share, move = current, 0.0, move / 5
        if best is current and not share >= _FAIR_SHARE:
            move = move / 2
        elif not trial.objective > best.objective:
            break
        elif share < _NEARLY_ALL:
            return trial
        else:
            best, move = trial, 3 * move
    return best


def _update(inverse: Floats, move: Floats, change: Floats) -> Floats:
    """Return the BFGS update of an inverse curvature."""
    overlap = move @ change
    if not overlap > 0:
        return inverse
    mapped = inverse @ change
    cross = np.outer(move, mapped)
    own = np.outer(move, move) * (1 + change @ mapped / overlap)
    return inverse + (own - cross - cross.T) / overlap
