"""Each task's mode given the shared sites, by Newton's method.

All the groups of tasks (see `newton`) are evaluated together, but each has its own step length and
stops by itself.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool

from mtl_ppl.core.analysis import FreeSite
from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.lasso import Proposal, Quadratic, propose
from mtl_ppl.posteriors.mode.newton import (
    ModeProblem,
    NewtonState,
    Smoothing,
    mode_shape_of,
    newton_state,
)
from mtl_ppl.runtime.backend import device_put

# The error of a sum, relative to the size of its terms.
ROUNDING = 2e-14
# If a step fails that was predicted to gain no more than this many nats, rounding is the cause.
NEGLIGIBLE = 1e-6
# The stages by which a likelihood with a kink is smoothed less and less. See `Smoothing.blur`.
BLURS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8)

_MAX_EVALUATIONS = 400
# If the first attempt has not converged after this many, the likelihood is smoothed.
_FIRST_EVALUATIONS = 80
# A step may be this many times the coordinates' size, which matters where the density is flat.
_MAX_GROWTH = 10.0
# A task's error in nats. It is far below rounding, since the shared sites' gradient inherits it.
_TOLERANCE = 1e-16
_ROUGH_TOLERANCE = 1e-4


class TaskModes(NamedTuple):
    """The mode of every group."""

    x: Floats  # one row of coordinates per group
    newton_state: NewtonState
    converged: bool
    blur: float  # under which it was found


class TaskModeSolver:
    """Finds the tasks' modes, with the data held on the device. The caller switches float64 on."""

    def __init__(self, sites: tuple[FreeSite, ...], problem: ModeProblem) -> None:
        """`sites` are the shared sites whose coordinates each method takes as `point`."""
        self._sites = sites
        self._problem = device_put(problem)
        self._shape = mode_shape_of(problem.joint)

    def first(self, point: Floats) -> tuple[TaskModes, tuple[float, ...]]:
        """Return the modes from no earlier start, and the smaller blurs that remain to be used.

        Newton steps fail on a likelihood with a kink, such as Laplace. It is then blurred, and the
        caller sharpens it by stages. If the prior may give a group two modes, a second start is
        tried, and each group takes the higher result.
        """
        origin = np.zeros((self._shape.groups, self._shape.width))
        blurs: tuple[float, ...] = ()
        from_prior = self.maximise(point, origin, Smoothing(), _FIRST_EVALUATIONS)
        if not from_prior.converged:
            from_prior = self.maximise(point, origin, Smoothing(blur=BLURS[0]))
            blurs = BLURS[1:]
        if self._shape.unimodal:
            return from_prior, blurs

        smoothing = Smoothing(blur=from_prior.blur)
        unshrunk = self.maximise(point, origin, smoothing._replace(vague=True))
        from_data = self.maximise(point, unshrunk.x, smoothing)
        first, second = from_prior.newton_state.log_densities, from_data.newton_state.log_densities
        is_better = ~(second <= first + NEGLIGIBLE) & np.isfinite(second)
        best = np.where(is_better[:, None], from_data.x, from_prior.x)
        return self.maximise(point, best, smoothing), blurs

    def maximise(
        self,
        point: Floats,
        x: Floats,
        smoothing: Smoothing,
        max_evaluations: int = _MAX_EVALUATIONS,
    ) -> TaskModes:
        """Return the modes that Newton's method reaches from the coordinates x."""

        def evaluate(x: Floats) -> NewtonState:
            on_device = newton_state(self._sites, self._problem, smoothing, point, x)
            return jax.tree.map(np.asarray, on_device)

        tolerance = _ROUGH_TOLERANCE if smoothing.vague else _TOLERANCE
        x, state, converged = _newton(evaluate, x, tolerance, max_evaluations)
        return TaskModes(x, state, converged, smoothing.blur)


def _newton(
    evaluate: Callable[[Floats], NewtonState], start: Floats, tolerance: float, max_evaluations: int
) -> tuple[Floats, NewtonState, bool]:
    """Return the groups' modes, the state there, and whether every group converged.

    After each evaluation, a group whose trial was accepted takes a new Newton step, and any other
    tries a shorter part of its last one.
    """
    num_groups = len(start)
    x, target, trial = start.copy(), start.copy(), start
    log_densities = np.full(num_groups, -np.inf)
    predicted_gain = np.full(num_groups, np.inf)
    length, rounding = np.zeros((2, num_groups))
    active = np.ones(num_groups, bool)
    for _ in range(max_evaluations):
        state = evaluate(trial)
        accepted = active & _is_finite(state) & (state.log_densities >= log_densities - rounding)
        x[accepted] = trial[accepted]
        log_densities[accepted] = state.log_densities[accepted]
        rounding[accepted] = ROUNDING * state.magnitudes[accepted]
        earlier_gain = predicted_gain.copy()
        proposal = _proposal(state, x, accepted)
        target[accepted] = proposal.target
        predicted_gain[accepted] = proposal.predicted_gain

        # Close to the mode the predicted gain shrinks at every step, until only rounding is left.
        is_rounding = (earlier_gain <= predicted_gain) & (predicted_gain <= rounding)
        zeros_change = ((target == 0) != (x == 0)).any(axis=1) & (earlier_gain > tolerance)
        unfinished = ~is_rounding & ((predicted_gain > tolerance) | zeros_change)
        max_move = _MAX_GROWTH * (1 + _largest(x))
        full_length = max_move / np.maximum(_largest(target - x), max_move)
        length = np.where(accepted, full_length, length / 4)
        may_gain = length > rounding / np.maximum(predicted_gain, _TOLERANCE)
        active &= np.where(accepted, unfinished, may_gain)
        if not active.any():
            break
        trial = x + (active * length)[:, None] * (target - x)
    if active.any() or not np.array_equal(trial, x):
        state = evaluate(x)
    return x, state, bool((predicted_gain <= np.maximum(NEGLIGIBLE, rounding)).all())


def _largest(rows: Floats) -> Floats:
    return np.abs(rows).max(axis=1, initial=0)


def _is_finite(state: NewtonState) -> Bool[np.ndarray, " groups"]:
    arrays = state.log_densities, *state.step
    by_array = [np.isfinite(array).all(axis=tuple(range(1, array.ndim))) for array in arrays]
    return np.logical_and.reduce(by_array)


def _proposal(
    state: NewtonState, x: Floats, chosen: Bool[np.ndarray, " groups"]
) -> Proposal[np.ndarray]:
    """Return the Newton step of each chosen group."""
    step = jax.tree.map(lambda array: array[chosen], state.step)
    return propose(step, x[chosen]) if isinstance(step, Quadratic) else step
