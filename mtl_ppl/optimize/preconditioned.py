"""Maximise a smooth function of very many variables by limited-memory BFGS.

It is for costly evaluations, as `quasi_newton` is, and needs a way to multiply by a good guess at
the inverse of the curvature. If that guess is exact, one step is enough.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.quasi_newton import Evaluate, Inner, Maximum, SearchSettings, Trial
from mtl_ppl.optimize.stopping import StopReason

_MOST_PAIRS, _MOST_TRIALS = 20, 20


class _Pair(NamedTuple):
    move: Floats
    fall: Floats  # in the gradient, over the move


def maximise_preconditioned(
    evaluate: Evaluate[Inner],
    start: Trial[Inner],
    times_inverse: Callable[[Floats], Floats],
    settings: SearchSettings,
) -> Maximum[Inner]:
    """Climb until the next step is predicted to gain no more than the tolerance."""
    current, gradient, history = start, start.gradient(), [start.value]
    rule, pairs = settings.line_search, deque[_Pair](maxlen=_MOST_PAIRS)
    for _ in range(settings.max_steps):
        move = _corrected(gradient, pairs, times_inverse)
        predicted_gain = float(gradient @ move) / 2
        if predicted_gain <= max(settings.tolerance, current.rounding):
            return Maximum(current, history, StopReason.CONVERGED)
        for _ in range(_MOST_TRIALS):
            linear_gain = float(gradient @ move)
            trial = evaluate(current.point + move, current)
            if trial.value - current.value >= rule.min_ratio * linear_gain:
                break
            move = move / rule.shrink
        else:
            is_near = predicted_gain <= settings.negligible
            return Maximum(
                current, history, StopReason.CONVERGED if is_near else StopReason.STALLED
            )
        earlier, current, gradient = gradient, trial, trial.gradient()
        history.append(current.value)
        if move @ (earlier - gradient) > 0:
            pairs.append(_Pair(move, earlier - gradient))
    return Maximum(current, history, StopReason.STEP_LIMIT)


def _corrected(
    gradient: Floats, pairs: Sequence[_Pair], times_inverse: Callable[[Floats], Floats]
) -> Floats:
    """Multiply by the guess as these pairs correct it, by the two-loop recursion."""
    weights = []
    for move, fall in reversed(pairs):
        weights.append(move @ gradient / (move @ fall))
        gradient = gradient - weights[-1] * fall
    step = times_inverse(gradient)
    for (move, fall), weight in zip(pairs, reversed(weights), strict=True):
        step = step + (weight - fall @ step / (move @ fall)) * move
    return step
