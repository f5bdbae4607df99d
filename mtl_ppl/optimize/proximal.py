"""Quasi-Newton ascent in a few shared sites, some of which have an l1 penalty.

Each evaluation maximises over all the tasks, so steps are dear. Each is therefore the exact
solution of a lasso, under a full curvature that BFGS corrects.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.lasso import Quadratic, propose
from mtl_ppl.optimize.stopping import StopReason

_MOST_TRIALS = 25
_SUFFICIENT = 1e-4
# A step may show the curvature along it to be smaller, but is believed only down to this share.
_LEAST_BEND = 0.1


class Spot(NamedTuple):
    """A point, with everything else maximised out."""

    point: Floats
    height: float
    rounding: float  # a change in the height that is too small to trust
    slope: Floats  # of the height plus Σ rates · |point|
    inner: Any


class Route(NamedTuple):
    end: Spot
    history: list[float]
    stop_reason: StopReason


class Limits(NamedTuple):
    max_steps: int
    tolerance: float  # a gain in nats that counts as none
    negligible: float  # a step that promises no more than this may fail


# Given a point, and the spot to start from.
Visit = Callable[[Floats, Spot], Spot]


def ascend_to_kinks(
    visit: Visit, here: Spot, curvature: Floats, rates: Floats, limits: Limits
) -> Route:
    """Climb until a step promises no gain, and has put its zeros in place."""
    history = [here.height]
    for _ in range(limits.max_steps):
        model = Quadratic(here.slope[None], curvature[None], rates[None])
        (target,), (promise,) = propose(model, here.point[None])
        there = _search(visit, here, target, promise)
        if there is None:
            stalled = promise > max(limits.negligible, limits.tolerance, here.rounding)
            return Route(here, history, StopReason.STALLED if stalled else StopReason.CONVERGED)
        curvature = _corrected(curvature, there.point - here.point, here.slope - there.slope)
        here = there
        history.append(here.height)
        has_zeros = np.array_equal(here.point == 0, target == 0)
        if has_zeros and promise <= max(limits.tolerance, here.rounding):
            return Route(here, history, StopReason.CONVERGED)
    return Route(here, history, StopReason.STEP_LIMIT)


def _search(visit: Visit, here: Spot, target: Floats, promise: float) -> Spot | None:
    """Return the longest part of the step that gains."""
    length = 1.0
    for _ in range(_MOST_TRIALS if (target != here.point).any() else 0):
        try:
            there = visit(here.point + length * (target - here.point), here)
            if there.height - here.height >= _SUFFICIENT * length * promise - here.rounding:
                return there
        except FloatingPointError:
            length /= 3
        length /= 3
        if length * promise < here.rounding:
            break
    return None


def _corrected(curvature: Floats, step: Floats, change: Floats) -> Floats:
    """Return the BFGS update, damped as Powell's so that it stays positive definite."""
    mapped = curvature @ step
    expected, seen = step @ mapped, step @ change
    if not expected > 0:
        return curvature
    if seen < _LEAST_BEND * expected:
        change = mapped + (change - mapped) * (1 - _LEAST_BEND) * expected / (expected - seen)
    added = np.outer(change, change) / (step @ change)
    return curvature + added - np.outer(mapped, mapped) / expected
