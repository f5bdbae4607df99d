"""Maximise a costly function of a few variables, given a good guess at its curvature anywhere.

The guess is taken afresh after a long step. After a short one it is corrected by BFGS, which
removes its error. No step is evaluated that is predicted to gain nothing.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.quasi_newton import bfgs_update
from mtl_ppl.optimize.stopping import NotFiniteError, StopReason

# The variables are in units that are a large step for each. These are lengths in any one of them.
_FIRST_RADIUS, _LARGEST_RADIUS, _SHORT_STEP, _LEAST_RADIUS = 1.0, 2.0, 0.2, 1e-7
_MOST_UPDATES = 12
# In nats. A search has stalled if it can gain nothing where more than this is predicted.
_NEGLIGIBLE = 1e-3
# In nats. A point is near the top if less than this is predicted there.
_NEAR = 0.1
# In nats per squared unit. It keeps rounding error from moving a variable that changes nothing.
_LEAST_CURVATURE = 1e-9


class Evaluated(Protocol):
    @property
    def point(self) -> Floats: ...

    @property
    def value(self) -> float:
        """The objective, which is -inf where it cannot be computed."""

    @property
    def gradient(self) -> Floats: ...

    def curvature(self) -> Floats:
        """Return a positive semidefinite guess at minus the Hessian."""


At = TypeVar("At", bound=Evaluated)


class Summit(NamedTuple, Generic[At]):
    at: At
    curvature: Floats
    history: list[float]  # the value at the start, and after each step
    stop_reason: StopReason

    @property
    def last_step(self) -> Floats:
        """The short step that the search would have taken next."""
        return _bounded_step(self.at.gradient, self.curvature, _SHORT_STEP)


def climb(
    evaluate: Callable[[Floats, At | None], At],
    start: Floats,
    max_steps: int,
    tolerance: float,
    curvature: Floats | None = None,
) -> Summit[At]:
    """Take Newton steps in a trust region. `evaluate` is also given any last accepted point.

    Raises:
        NotFiniteError: If the objective is not finite at the start.
    """
    current = evaluate(start, None)
    if not np.isfinite(current.value):
        raise NotFiniteError("The objective is not finite at the start.")
    history, radius, updates = [current.value], _FIRST_RADIUS, 0
    curvature = current.curvature() if curvature is None else curvature
    for _ in range(max_steps):
        step = _bounded_step(current.gradient, curvature, _LARGEST_RADIUS)
        promised = float(step @ current.gradient - step @ curvature @ step / 2)
        if promised <= tolerance:
            return Summit(current, curvature, history, StopReason.CONVERGED)
        step = _bounded_step(current.gradient, curvature, radius)
        length, trial = np.abs(step).max(), evaluate(current.point + step, current)
        if not (trial.value > current.value or _has_gained_by_slopes(current, trial, promised)):
            radius = length / 4
            if radius > _LEAST_RADIUS and step @ current.gradient > tolerance:
                continue
            reason = StopReason.STALLED if promised > _NEGLIGIBLE else StopReason.CONVERGED
            return Summit(current, curvature, history, reason)
        radius = min(max(radius, 2 * length), _LARGEST_RADIUS)
        if length < _SHORT_STEP and updates < _MOST_UPDATES + len(step):
            fall, updates = current.gradient - trial.gradient, updates + 1
            curvature = bfgs_update(curvature, step, fall)
        else:
            curvature, updates = trial.curvature(), 0
        current = trial
        history.append(current.value)
    return Summit(current, curvature, history, StopReason.STEP_LIMIT)


def _has_gained_by_slopes(current: Evaluated, trial: Evaluated, promised: float) -> bool:
    """Whether a short step near the top has made the gradient along it much smaller.

    The value may be less exact than the gradient, and then hides the last small gains.
    """
    step = trial.point - current.point
    if np.abs(step).max() > _SHORT_STEP or not trial.value > current.value - _NEAR:
        return False
    return promised < _NEAR and bool(abs(step @ trial.gradient) < step @ current.gradient / 2)


def _bounded_step(gradient: Floats, curvature: Floats, radius: float) -> Floats:
    """Return Newton's step, damped as Levenberg does until no variable moves beyond the radius."""
    eigenvalues, axes = np.linalg.eigh(curvature)
    slopes, damping = gradient @ axes, _LEAST_CURVATURE + 1e-14 * eigenvalues.max(initial=0)
    while True:
        step = axes @ (slopes / (np.maximum(eigenvalues, 0) + damping))
        if not np.abs(step).max(initial=0) > radius:
            return step
        damping *= 1.5
