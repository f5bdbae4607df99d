"""Run a fixed-point iteration whose objective is too rough to check every step by."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.anderson import Anderson

State = dict[str, Any]

_PLAIN_STEPS = 4
_WINDOW = 6
_LONGEST_MOVE = 0.5
_SETBACK = 1.5
_LEAST_MIXING = 0.2


class Step(NamedTuple):
    proposal: State
    change: float  # how far the fit still moves, on a scale where 1 is much
    found: Any
    merit: float = 0.0  # roughly what the fixed point maximises, if that is known


class Settled(NamedTuple):
    state: State
    step: Step  # from that state
    converged: bool


def settle(
    step_from: Callable[[State], Step],
    start: State,
    units: dict[str, float],
    max_steps: int,
    tolerance: float,
    least_gain: float = 0.0,
) -> Settled:
    """Iterate until the change is within the tolerance, or steps gain under `least_gain` each.

    Each entry of the state counts alike, by its root mean square in its `units`. An extrapolation
    that lands further from a fixed point, and gains no merit, is dropped for a plain step.
    """
    sizes = {name: units.get(name, 1.0) * max(np.size(x), 1) ** 0.5 for name, x in start.items()}
    ends = np.cumsum([np.size(x) for x in start.values()])

    def flatten(state: State) -> Floats:
        return np.concatenate([np.ravel(state[name]) / size for name, size in sizes.items()])

    def unflatten(point: Floats) -> State:
        parts = zip(start.items(), np.split(point, ends[:-1]), strict=True)
        return {name: (part * sizes[name]).reshape(np.shape(x)) for (name, x), part in parts}

    point, step, mixing = flatten(start), step_from(start), 1.0
    residual, anderson, plain = flatten(step.proposal) - point, Anderson(len(point)), _PLAIN_STEPS
    merits = [step.merit]

    def has_settled() -> bool:
        if step.change <= tolerance or len(merits) < 2 * _WINDOW:
            return step.change <= tolerance
        earlier, lately = np.reshape(merits[-2 * _WINDOW :], (2, -1)).mean(axis=1)
        return max(abs(lately - earlier), lately - step.merit) < _WINDOW * least_gain

    for _ in range(max_steps):
        if has_settled():
            break
        move = mixing * residual if plain else anderson.direction(residual, mixing)
        if not plain and move @ residual <= 0:
            # Extrapolation seeks any fixed point, and plain steps only the stable ones.
            move = mixing * residual
        move *= min(1.0, max(_LONGEST_MOVE, _length(residual)) / _length(move))
        trial = step_from(unflatten(point + move))
        new = flatten(trial.proposal) - point - move
        nearer = _length(new) <= _SETBACK * _length(residual)
        if not (plain or nearer or trial.merit > step.merit):
            anderson.count, plain = 0, 2
            continue
        if plain and new @ residual < -0.5 * residual @ residual:
            mixing = max(0.7 * mixing, _LEAST_MIXING)
        anderson.record(move, new - residual)
        point, residual, step, plain = point + move, new, trial, max(plain - 1, 0)
        merits.append(step.merit)
    return Settled(unflatten(point), step, bool(has_settled()))


def _length(vector: Floats) -> float:
    return float(np.linalg.norm(vector)) + 1e-300
