"""Run a fixed-point iteration that raises an objective: accelerated, and never downhill.

The loop is on the host, around one compiled step. That keeps the compiled program small, and
lets a long fit show progress and be interrupted.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.anderson import MEMORY, Anderson
from mtl_ppl.optimize.momentum import Momentum
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.runtime.processes import ProcessGroup

# The error of a long float64 sum, relative to the size of its terms.
ROUNDING = 2e-15
# The generic family's steps converge more slowly, and its cubature is far less exact than this.
GENERIC_TOLERANCE = 1e-8

_LEAST_DAMPING = 1e-4


class Step(NamedTuple):
    """One iteration from a state, which is a pair of pytrees: (shared values, sites)."""

    objective: Any  # at that state
    rounding: Any  # a change in the objective that is too small to trust
    proposal: Any  # the next state
    extras: Any


class Ascent(NamedTuple):
    state: Any
    step: Step  # from that state
    history: list[float]
    stop_reason: StopReason


def ascend(
    step_from: Callable[[Any], Step],
    start: tuple[Any, Any],
    max_steps: int,
    tolerance: float,
    acceleration: type[Anderson | Momentum] = Anderson,
    processes: ProcessGroup = ProcessGroup(),
    is_own: Sequence[bool] = (),
) -> Ascent:
    """Iterate until a step changes the objective by under `tolerance`, and the last one nearly.

    An extrapolation that lowers the objective is dropped for a plain step. A plain step can
    lower it too, when sites overshoot; it is then damped for a while. The sites' share of a damped
    step is a natural gradient, which is sure to go uphill, so the shared values' shrinks faster.

    In a team, `is_own` marks the leaves of the state that each process has its own part of.
    """
    leaves, structure = jax.tree.flatten(start)
    # Measuring each leaf by its starting size makes the path the same in any units.
    sizes = processes.gather(np.array([np.abs(leaf).max(initial=0) for leaf in leaves])).max(axis=0)
    sizes = np.where(sizes > 0, sizes, 1.0)
    if processes.size > 1:
        # What every process holds then counts once in a sum over them.
        sizes *= np.where(is_own, 1.0, processes.size**0.5)
    ends = np.cumsum([0] + [np.size(leaf) for leaf in leaves])
    is_shared = np.arange(ends[-1]) < ends[len(jax.tree.leaves(start[0]))]

    def flatten(state: Any) -> Floats:
        parts = zip(jax.tree.leaves(state), sizes, strict=True)
        return np.concatenate([np.empty(0), *(np.ravel(np.asarray(x)) / size for x, size in parts)])

    def unflatten(point: Floats) -> Any:
        parts = zip(leaves, sizes, ends[:-1], ends[1:], strict=True)
        return jax.tree.unflatten(
            structure, [(point[a:b] * s).reshape(np.shape(x)) for x, s, a, b in parts]
        )

    def visit(point: Floats) -> tuple[Step, Floats, bool]:
        step = step_from(unflatten(point))
        residual = flatten(step.proposal) - point
        # The team's verdict on a step is its first member's, so that all take the same turns.
        heights = np.array([step.objective, step.rounding]) if processes.rank == 0 else np.zeros(2)
        (objective, rounding), faults = processes.sum((heights, not np.isfinite(residual).all()))
        return step._replace(objective=objective, rounding=rounding), residual, not faults

    point = flatten(start)
    step, residual, _ = visit(point)
    history = [float(step.objective)]
    if not np.isfinite(history[0]):
        raise FloatingPointError(
            "The objective is not finite at the start of the fit. Check that the values and "
            "distributions in priors= suit the data's units, or use standardize=True."
        )
    accelerator, damping, last_change = acceleration(len(point), processes), 1.0, np.inf
    stop_reason = StopReason.STEP_LIMIT

    for _ in range(max_steps):
        extrapolating = accelerator.count > 0
        move = accelerator.direction(residual, np.where(is_shared, damping**2, damping))
        trial, new, is_finite = visit(point + move)
        gain = float(trial.objective) - history[-1]

        negligible = max(tolerance * damping, float(step.rounding))
        if gain >= 0 and is_finite:
            accelerator.record(move, new - residual)
            point, residual, step = point + move, new, trial
            history.append(float(trial.objective))
            if len(history) % MEMORY == 0:
                damping = min(1.0, 2 * damping)
        elif extrapolating:
            accelerator.count = 0
        elif not abs(gain) <= negligible:
            damping /= 2

        # One small change alone could be an extrapolation that happened to go sideways.
        if abs(gain) <= negligible and last_change <= 300 * negligible:
            stop_reason = StopReason.CONVERGED
            break
        if damping < _LEAST_DAMPING:
            stop_reason = StopReason.STALLED
            break
        last_change = abs(gain)
    return Ascent(unflatten(point), step, history, stop_reason)
