"""Run a fixed-point iteration, such as EM, with acceleration.

One loop flattens the state to a vector, extrapolates from recent steps, and asks a rule whether to
accept the result. There are two rules:

- `ascend` is for an iteration with an exact objective, and never accepts a fall in it.
  Variables for which the iteration has no update may follow the objective's gradient.
- `find_fixed_point` is for one whose objective is only approximate, as in expectation propagation.
  It accepts a step by the length of the residual, which is the proposed state less the present one.

The loop runs in Python, around one compiled step. That keeps the compiled program small, and lets
a long fit show progress and be interrupted.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.acceleration import MEMORY, Accelerator, Anderson, Momentum
from mtl_ppl.optimize.secant import Search, Secant
from mtl_ppl.optimize.stopping import NotFiniteError, StopReason
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.support.types import AnyArray

# The error of a long float64 sum, relative to the size of its terms.
ROUNDING = 2e-15

# `ascend` gives up once it has had to damp its steps to less than this.
_STALLED_DAMPING = 1e-4
# Before it does, it compares a full step with this many of the shortest. The changes are rounding
# error if the full step's is within this factor of theirs, and under this many nats.
_SHORTEST_STEPS, _ROUNDING_FACTOR, _MOST_ROUNDING = 3, 30.0, 0.1
# `ascend` has converged only if the change before the last was within this many tolerances.
_EARLIER_CHANGE = 300
# A search has stalled if it stops with a larger gain promised, in nats, and over that many.
_NEGLIGIBLE_PROMISE = 0.01
# `Search.plateau` is a gain over this many accepted steps.
_PLATEAU_STEPS = 25

# The plain steps that `find_fixed_point` takes at the start, and after a rejected extrapolation.
_FIRST_PLAIN_STEPS, _LATER_PLAIN_STEPS = 4, 2
# It compares the objective's averages over the last two windows of this many steps.
_WINDOW = 6
# It extrapolates no further than this, or than the residual's length if that is more.
_MAX_MOVE = 0.5
# It lets an extrapolation lengthen the residual by this factor.
_MAX_RESIDUAL_GROWTH = 1.5
_MIN_DAMPING = 0.2

# Arrays and plain numbers, by name.
State = dict[str, Any]
Extras = TypeVar("Extras")


class SplitState(NamedTuple):
    """The state of `ascend`. Its parts are damped differently."""

    shared: PyTree  # the parameters that the M-step sets
    variational: PyTree  # those that the E-step sets
    searched: Any = None  # those that follow the gradient; a proposal has it here


class Step(NamedTuple, Generic[Extras]):
    """One iteration of `ascend`, from some state."""

    objective: AnyArray | float  # at that state
    rounding: AnyArray | float  # a change in the objective that is too small to trust
    proposal: PyTree  # the next state
    extras: Extras  # whatever else the caller wants to know of that state


class Ascent(NamedTuple, Generic[Extras]):
    """The result of `ascend`."""

    state: SplitState
    step: Step[Extras]  # from that state
    history: list[float]  # the objective at the start, and after each accepted step
    stop_reason: StopReason


class ApproximateStep(NamedTuple, Generic[Extras]):
    """One iteration of `find_fixed_point`, from some state."""

    proposal: State  # the next state
    change: float  # how far the fit still moves, on a scale where 1 is large
    extras: Extras  # whatever else the caller wants to know of that state
    objective: float = 0.0  # roughly what the fixed point maximises, if that is known


class FixedPoint(NamedTuple, Generic[Extras]):
    """The result of `find_fixed_point`."""

    state: State
    step: ApproximateStep[Extras]  # from that state
    stop_reason: StopReason


def ascend(
    step_from: Callable[[SplitState], Step[Extras]],
    start: tuple[PyTree, ...],
    max_steps: int,
    tolerance: float,
    acceleration: type[Anderson | Momentum] = Anderson,
    processes: ProcessGroup = ProcessGroup(),
    is_local: Sequence[bool] = (),
    search: Search | None = None,
) -> Ascent[Extras]:
    """Iterate until the objective stops rising. It never falls.

    Args:
        step_from: Takes one iteration from a state.
        start: The `shared` and `variational` parts of the first `SplitState`.
        max_steps: The most iterations, not counting the one that evaluates the start.
        tolerance: The change in the objective that counts as none.
        acceleration: How to extrapolate.
        processes: The processes that run this iteration together.
        is_local: With several processes, whether each leaf of the state differs between them.
        search: Any variables that follow the gradient. The iteration then uses `Secant`.

    Raises:
        NotFiniteError: If the objective is not finite at the start.
    """
    state = SplitState(*start)
    # Measuring each leaf by its starting size makes the path the same in any units.
    largest = np.array([np.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(state)])
    scales = processes.gather(largest).max(axis=0)
    scales = np.where(scales > 0, scales, 1.0)
    if processes.size > 1:
        # A leaf that every process holds then counts once in a sum over the processes.
        scales *= np.where(is_local, 1.0, processes.size**0.5)
    if search is not None:
        state, scales = state._replace(searched=search.start), np.append(scales, 1.0)
    flattener = _Flattener(state, scales)

    num_shared = sum(np.size(leaf) for leaf in jax.tree.leaves(state.shared))
    is_shared = np.arange(flattener.size) < num_shared
    secant = search and Secant(search, flattener.size, processes)
    accelerator = secant or acceleration(flattener.size, processes)
    rule = _ByObjective(
        accelerator, tolerance, is_shared, processes, search.plateau if search else 0.0
    )
    state, step, stop_reason = _iterate(step_from, state, flattener, rule, max_steps)
    most_promised = max(_NEGLIGIBLE_PROMISE, _EARLIER_CHANGE * max(tolerance, rule.rounding))
    is_unfinished = secant and secant.promised_gain > most_promised and not rule.is_on_plateau
    if stop_reason == StopReason.CONVERGED and is_unfinished:
        stop_reason = StopReason.STALLED
    step = step._replace(objective=rule.history[-1], rounding=rule.rounding)
    return Ascent(state, step, rule.history, stop_reason)


def find_fixed_point(
    step_from: Callable[[State], ApproximateStep[Extras]],
    start: State,
    units: dict[str, float],
    max_steps: int,
    tolerance: float,
    min_gain: float = 0.0,
) -> FixedPoint[Extras]:
    """Iterate to a stable fixed point, where the objective is too rough to check each step by.

    Args:
        step_from: Takes one iteration from a state.
        start: The first state.
        units: The typical size of each array of the state, or 1 if it is not listed. Every array
            counts equally in the residual's length, by its root mean square in these units.
        max_steps: The most iterations, not counting the one that evaluates the start.
        tolerance: The `change` of a step that counts as none.
        min_gain: The iteration also stops once recent steps gain less than this on average.
    """
    scales = {name: units.get(name, 1.0) * max(np.size(x), 1) ** 0.5 for name, x in start.items()}
    flattener = _Flattener(start, np.array(jax.tree.leaves(scales)))
    rule = _ByResidual(Anderson(flattener.size), tolerance, min_gain)
    return FixedPoint(*_iterate(step_from, start, flattener, rule, max_steps))


class _Flattener:
    """Turns a pytree into one vector and back. In the vector, each leaf is divided by its scale."""

    def __init__(self, example: PyTree, scales: Floats) -> None:
        leaves, self._structure = jax.tree.flatten(example)
        self._scales = scales
        self._shapes = [np.shape(leaf) for leaf in leaves]
        ends = np.cumsum([0, *map(np.size, leaves)])
        self._slices = list(map(slice, ends[:-1], ends[1:]))
        self.size = int(ends[-1])

    def flatten(self, tree: PyTree) -> Floats:
        leaves = zip(jax.tree.leaves(tree), self._scales, strict=True)
        segments = [np.asarray(leaf).ravel() / scale for leaf, scale in leaves]
        return np.concatenate([np.empty(0), *segments])

    def unflatten(self, point: Floats) -> PyTree:
        layout = zip(self._slices, self._scales, self._shapes, strict=True)
        leaves = [(point[where] * scale).reshape(shape) for where, scale, shape in layout]
        return jax.tree.unflatten(self._structure, leaves)


AnyStep = TypeVar("AnyStep", bound=Step | ApproximateStep)


class _Iterate(NamedTuple, Generic[AnyStep]):
    point: Floats
    step: AnyStep  # from that point
    residual: Floats


class _Rule(Protocol[AnyStep]):
    """Decides which move to try, whether to accept it, and when to stop."""

    accelerator: Accelerator

    def begin(self, start: _Iterate[AnyStep]) -> None: ...

    def move(self, current: _Iterate[AnyStep]) -> Floats: ...

    def accepts(self, current: _Iterate[AnyStep], trial: _Iterate[AnyStep]) -> bool: ...

    def stop_reason(self, current: _Iterate[AnyStep]) -> StopReason | None: ...


def _iterate(
    step_from: Callable[[PyTree], AnyStep],
    start: PyTree,
    flattener: _Flattener,
    rule: _Rule[AnyStep],
    max_steps: int,
) -> tuple[PyTree, AnyStep, StopReason]:
    """Return the last state that the rule accepted, the step from it, and why the loop ended."""

    searched = start.searched if isinstance(start, SplitState) else None
    is_iterated = np.arange(flattener.size)[::-1] >= (0 if searched is None else len(searched))

    def evaluate(point: Floats) -> _Iterate[AnyStep]:
        step = step_from(flattener.unflatten(point))
        return _Iterate(point, step, flattener.flatten(step.proposal) - is_iterated * point)

    current = evaluate(flattener.flatten(start))
    rule.begin(current)
    for _ in range(max_steps):
        if rule.stop_reason(current):
            break
        move = rule.move(current)
        trial = evaluate(current.point + move)
        if rule.accepts(current, trial):
            rule.accelerator.record(move, trial.residual - current.residual)
            current = trial
    stop_reason = rule.stop_reason(current) or StopReason.STEP_LIMIT
    return flattener.unflatten(current.point), current.step, stop_reason


class _ByObjective:
    """Accepts a step if the objective does not fall.

    After a rejected extrapolation comes a plain step. That can lower the objective too, when the
    variational parameters overshoot, and steps are then damped for a while. The variational half
    of a damped step is a natural gradient, which is sure to raise the objective. The shared half
    has no such guarantee, so it is damped twice over.

    With huge counts, the objective's terms are far larger than their sum, and its rounding error
    can exceed what a step reports. A true fall shrinks with the step, and rounding error does not.
    So when even the shortest steps fail, one more full step tells a stall from convergence.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        tolerance: float,
        is_shared: np.ndarray,
        processes: ProcessGroup,
        plateau: float,
    ) -> None:
        self.accelerator = accelerator
        self.history: list[float] = []
        self.rounding = 0.0  # of the last value in the history
        self._tolerance = tolerance
        self._is_shared = is_shared
        self._processes = processes
        self._plateau = plateau
        self._damping = 1.0
        self._last_change = np.inf
        self._falls: deque[float] = deque([0.0], _SHORTEST_STEPS)  # of the last plain steps to fail
        self._stop_reason: StopReason | None = None

    def begin(self, start: _Iterate[Step]) -> None:
        objective, self.rounding, _ = self._agreed(start)
        if not np.isfinite(objective):
            raise NotFiniteError("The objective is not finite at the start of the fit.")
        self.history.append(objective)

    def move(self, current: _Iterate[Step]) -> Floats:
        # Only a rejected plain step lowers the damping, so a full step that follows is plain too.
        damping = 1.0 if self._damping < _STALLED_DAMPING else self._damping
        each = np.where(self._is_shared, damping**2, damping)
        return self.accelerator.direction(current.residual, each)

    def accepts(self, current: _Iterate[Step], trial: _Iterate[Step]) -> bool:
        objective, rounding, is_finite = self._agreed(trial)
        gain = objective - self.history[-1]
        if self._damping < _STALLED_DAMPING and is_finite and gain > _MOST_ROUNDING:
            self._damping = 1.0  # the step jumps to another peak, so no fraction of it could gain
        if self._damping < _STALLED_DAMPING:
            is_rounding = abs(gain) <= min(_ROUNDING_FACTOR * max(self._falls), _MOST_ROUNDING)
            if is_rounding:
                self.rounding = max(self.rounding, *self._falls)
            self._stop_reason = StopReason.CONVERGED if is_rounding else StopReason.STALLED
            return False
        negligible = max(self._tolerance * self._damping, self.rounding)
        is_flat = abs(gain) <= negligible
        # One small change alone could be an extrapolation that happened to follow a contour.
        if is_flat and self._last_change <= _EARLIER_CHANGE * negligible:
            self._stop_reason = StopReason.CONVERGED
        self._last_change = abs(gain)

        if gain >= 0 and is_finite:
            self.history.append(objective)
            self.rounding = rounding
            if len(self.history) % MEMORY == 0:
                self._damping = min(1.0, 2 * self._damping)
            return True
        move, change = trial.point - current.point, trial.residual - current.residual
        if not (self.accelerator.retreat(move, change) or is_flat):
            self._damping /= 2
            self._falls.append(-gain if np.isfinite(gain) else 0.0)
        return False

    def stop_reason(self, current: _Iterate[Step]) -> StopReason | None:
        return StopReason.CONVERGED if self.is_on_plateau else self._stop_reason

    @property
    def is_on_plateau(self) -> bool:
        recent = self.history[-_PLATEAU_STEPS:]
        return len(recent) == _PLATEAU_STEPS and recent[-1] - recent[0] < self._plateau

    def _agreed(self, iterate: _Iterate[Step]) -> tuple[float, float, bool]:
        """Return the objective, its rounding, and whether every process has a finite residual.

        All the processes use the first one's numbers, so that they make the same decisions.
        """
        step, is_first = iterate.step, self._processes.rank == 0
        numbers = np.array([step.objective, step.rounding]) if is_first else np.zeros(2)
        is_faulty = not np.isfinite(iterate.residual).all()
        (objective, rounding), num_faulty = self._processes.sum((numbers, is_faulty))
        return float(objective), float(rounding), not num_faulty


class _ByResidual:
    """Accepts every plain step, and an extrapolation unless it looks worse in two ways at once.

    Those are a much longer residual, and no gain in the approximate objective.
    """

    def __init__(self, accelerator: Accelerator, tolerance: float, min_gain: float) -> None:
        self.accelerator = accelerator
        self._tolerance = tolerance
        self._min_gain = min_gain
        self._history: list[float] = []
        self._damping = 1.0
        self._plain_steps_left = _FIRST_PLAIN_STEPS

    def begin(self, start: _Iterate[ApproximateStep]) -> None:
        self._history.append(start.step.objective)

    def move(self, current: _Iterate[ApproximateStep]) -> Floats:
        residual = current.residual
        move = self._damping * residual
        if not self._plain_steps_left:
            extrapolated = self.accelerator.direction(residual, self._damping)
            # One that opposes the plain step is heading for an unstable fixed point.
            if not extrapolated @ residual <= 0:
                move = extrapolated
        move *= min(1.0, max(_MAX_MOVE, _length(residual)) / _length(move))
        return move

    def accepts(self, current: _Iterate[ApproximateStep], trial: _Iterate[ApproximateStep]) -> bool:
        before, after = current.residual, trial.residual
        if self._plain_steps_left:
            self._plain_steps_left -= 1
            if after @ before < -0.5 * (before @ before):  # the iteration oscillates
                self._damping = max(0.7 * self._damping, _MIN_DAMPING)
        elif not (
            _length(after) <= _MAX_RESIDUAL_GROWTH * _length(before)
            or trial.step.objective > current.step.objective
        ):
            self.accelerator.retreat(trial.point - current.point, after - before)
            self._plain_steps_left = _LATER_PLAIN_STEPS
            return False
        self._history.append(trial.step.objective)
        return True

    def stop_reason(self, current: _Iterate[ApproximateStep]) -> StopReason | None:
        is_done = current.step.change <= self._tolerance or self._has_plateaued()
        return StopReason.CONVERGED if is_done else None

    def _has_plateaued(self) -> bool:
        if len(self._history) < 2 * _WINDOW:
            return False
        earlier, recent = np.reshape(self._history[-2 * _WINDOW :], (2, -1)).mean(axis=1)
        # The last value must not be a dip either, since it is the one that would be returned.
        return max(abs(recent - earlier), recent - self._history[-1]) < _WINDOW * self._min_gain


def _length(vector: Floats) -> float:
    return float(np.linalg.norm(vector)) + 1e-300
