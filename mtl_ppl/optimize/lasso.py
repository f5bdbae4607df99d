"""Newton steps for many small problems at once, each with an l1 penalty.

A step from x to y is worth gᵀd - ½ dᵀ H d - rates · (|y| - |x|), where d = y - x, g is the
gradient and H the curvature. Sweeps over the coordinates (the thesis's Algorithm 2, with its zero
case corrected) choose the signs. They crawl when columns are correlated, so the variables that
are not zero are then solved for together.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from mtl_ppl.data.columns import Floats

_RIDGE, _LEAST_CURVATURE = 1e-12, 1e-10
_FIRST_SWEEPS = 10
_MARGIN = 1 + 1e-10


class Quadratic(NamedTuple):
    """The model of each problem around its point."""

    gradient: Float[Any, "problems n"]
    curvature: Float[Any, "problems n n"]
    rates: Float[Any, "problems n"]


class Proposal(NamedTuple):
    target: Float[Any, "problems n"]
    promise: Float[Any, " problems"]  # the gain that the model expects


def propose(model: Quadratic, point: Floats) -> Proposal:
    """Return each model's maximum, with exact zeros. Negative curvature counts as positive."""
    g, H, rates = model = model._replace(curvature=positive_definite(model.curvature))
    target = _maximise(model, point) if rates.any() else point + _solve(H, g)
    step, penalty = target - point, rates * (np.abs(target) - np.abs(point))
    return Proposal(target, ((g - _times(H, step) / 2) * step - penalty).sum(axis=1))


def positive_definite(matrices: Floats) -> Floats:
    """Return the matrices with the signs of their eigenvalues dropped, and none of them zero."""
    identity = np.eye(matrices.shape[-1])
    size = np.abs(np.diagonal(matrices, axis1=1, axis2=2))
    ridge = (_RIDGE * size + _LEAST_CURVATURE)[:, None] * identity
    try:
        np.linalg.cholesky(matrices + ridge)
    except np.linalg.LinAlgError:
        scale = np.sqrt(np.where(size > 0, size, 1.0))
        scale = scale[:, None] * scale[:, :, None]
        values, axes = np.linalg.eigh(matrices / scale)
        matrices = (axes * np.abs(values)[:, None]) @ axes.mT * scale
    return matrices + ridge


def _times(matrices: Floats, vectors: Floats) -> Floats:
    return (matrices @ vectors[:, :, None])[:, :, 0]


def _solve(matrices: Floats, vectors: Floats) -> Any:
    return np.linalg.solve(matrices, vectors[:, :, None])[:, :, 0]


def _maximise(model: Quadratic, point: Floats) -> Floats:
    target, live = point.copy(), np.arange(len(point))
    (g, H, rates), y = model, point.copy()
    g = g.copy()
    for count in range(_FIRST_SWEEPS + 20 * point.shape[1]):
        settled = _solve_orthant(Quadratic(g, H, rates), y)
        target[live] = y
        unfinished = ~settled | ((y == 0) & (np.abs(g) > _MARGIN * rates) & (rates > 0)).any(axis=1)
        if not unfinished.any():
            break
        live, g, H, rates, y, settled = (x[unfinished] for x in (live, g, H, rates, y, settled))
        # Freeing a zero before the others have settled could undo the last step for ever.
        _sweep(Quadratic(g, H, rates), y, settled | (count < _FIRST_SWEEPS))
    return target


def _sweep(model: Quadratic, y: Floats, chosen: Any) -> None:
    """Soft-threshold each coordinate of the chosen problems, moving y and the gradient in place."""
    g, H, rates = model
    for i in range(y.shape[1] if chosen.any() else 0):
        pull = g[:, i] + H[:, i, i] * y[:, i]
        best = (pull - np.clip(pull, -rates[:, i], rates[:, i])) / H[:, i, i]
        best = np.where(chosen, best, y[:, i])
        g -= H[:, i] * (best - y[:, i])[:, None]
        y[:, i] = best


def _solve_orthant(model: Quadratic, y: Floats) -> Any:
    """Move in place toward the best point with these signs. Return whether each got there."""
    g, H, rates = model
    free = (y != 0) | (rates == 0)
    reduced = np.where(free[:, None] & free[:, :, None], H, np.eye(y.shape[1]))
    step = _solve(reduced, (g - rates * np.sign(y)) * free)
    crosses = (rates > 0) & (y * (y + step) < 0)
    reach = np.divide(-y, step, out=np.ones_like(y), where=crosses)
    length = reach.min(axis=1, keepdims=True)
    step = np.where(crosses & (reach == length), -y, length * step)
    y += step
    g -= _times(H, step)
    return ~crosses.any(axis=1)
