"""Newton steps for many small problems at once, each with an l1 penalty.

A step from x to y is predicted to gain gᵀd - ½ dᵀ H d - rates · (|y| - |x|), where d = y - x, g is
the gradient and H the curvature. Sweeps of coordinate descent choose the signs (Zhang 2006,
Algorithm 2, with its zero case corrected). Sweeps alone converge slowly when columns are
correlated, so the variables that are not zero are then solved for together.
"""

from typing import Generic, NamedTuple

import numpy as np
from jaxtyping import Bool

from mtl_ppl.data.columns import Floats
from mtl_ppl.support.types import ArrayT

# The ridge on the curvature's diagonal: relative to each entry, and absolute.
_RIDGE, _MIN_CURVATURE = 1e-12, 1e-10
# Every unfinished problem gets this many sweeps, whether or not its orthant was solved.
_FIRST_SWEEPS = 10
# A variable leaves zero only if its gradient exceeds its rate by more than rounding.
_MARGIN = 1 + 1e-10


class Quadratic(NamedTuple, Generic[ArrayT]):
    """The model of each problem around its point. Problems are the first axis."""

    gradient: ArrayT
    curvature: ArrayT  # minus the Hessian
    rates: ArrayT  # of the penalty on each variable


class Proposal(NamedTuple, Generic[ArrayT]):
    """The maximum of each problem's model."""

    target: ArrayT
    predicted_gain: ArrayT


def propose(model: Quadratic[np.ndarray], point: Floats) -> Proposal[np.ndarray]:
    """Return each model's maximum, with exact zeros. Negative curvature counts as positive."""
    model = model._replace(curvature=positive_definite(model.curvature))
    g, H, rates = model.gradient, model.curvature, model.rates
    target = _maximise(model, point) if rates.any() else point + _solve(H, g)
    step = target - point
    penalty = rates * (np.abs(target) - np.abs(point))
    return Proposal(target, ((g - _times(H, step) / 2) * step - penalty).sum(axis=1))


def positive_definite(matrices: Floats) -> Floats:
    """Return the matrices with their eigenvalues made positive, and a small ridge added."""
    identity = np.eye(matrices.shape[-1])
    diagonal = np.abs(np.diagonal(matrices, axis1=1, axis2=2))
    ridge = (_RIDGE * diagonal + _MIN_CURVATURE)[:, None] * identity
    try:
        np.linalg.cholesky(matrices + ridge)
    except np.linalg.LinAlgError:
        scale = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
        scale = scale[:, None] * scale[:, :, None]
        eigenvalues, axes = np.linalg.eigh(matrices / scale)
        matrices = (axes * np.abs(eigenvalues)[:, None]) @ axes.mT * scale
    return matrices + ridge


def _times(matrices: Floats, vectors: Floats) -> Floats:
    return (matrices @ vectors[:, :, None])[:, :, 0]


def _solve(matrices: Floats, vectors: Floats) -> np.ndarray:
    return np.linalg.solve(matrices, vectors[:, :, None])[:, :, 0]


def _maximise(model: Quadratic[np.ndarray], point: Floats) -> Floats:
    """Alternate between solving within an orthant and sweeping, dropping problems as they end."""
    target, y = point.copy(), point.copy()
    active = np.arange(len(point))
    model = model._replace(gradient=model.gradient.copy())
    for count in range(_FIRST_SWEEPS + 20 * point.shape[1]):
        is_solved = _solve_orthant(model, y)
        target[active] = y
        is_pulled = (np.abs(model.gradient) > _MARGIN * model.rates) & (model.rates > 0)
        unfinished = ~is_solved | (is_pulled & (y == 0)).any(axis=1)
        if not unfinished.any():
            break
        active, y, is_solved = active[unfinished], y[unfinished], is_solved[unfinished]
        model = Quadratic._make(array[unfinished] for array in model)
        # Freeing a zero before its orthant is solved could undo the last step, again and again.
        _sweep(model, y, is_solved | (count < _FIRST_SWEEPS))
    return target


def _sweep(model: Quadratic[np.ndarray], y: Floats, chosen: Bool[np.ndarray, " problems"]) -> None:
    """Soft-threshold each coordinate of the chosen problems, moving y and the gradient in place."""
    g, H, rates = model.gradient, model.curvature, model.rates
    for i in range(y.shape[1] if chosen.any() else 0):
        slope_at_zero = g[:, i] + H[:, i, i] * y[:, i]
        best = (slope_at_zero - np.clip(slope_at_zero, -rates[:, i], rates[:, i])) / H[:, i, i]
        best = np.where(chosen, best, y[:, i])
        g -= H[:, i] * (best - y[:, i])[:, None]
        y[:, i] = best


def _solve_orthant(model: Quadratic[np.ndarray], y: Floats) -> Bool[np.ndarray, " problems"]:
    """Move y and the gradient in place toward the best point that has the signs of y.

    Return whether each problem got there, rather than stopping where a variable reached zero.
    """
    g, H, rates = model.gradient, model.curvature, model.rates
    free = (y != 0) | (rates == 0)
    reduced = np.where(free[:, None] & free[:, :, None], H, np.eye(y.shape[1]))
    step = _solve(reduced, (g - rates * np.sign(y)) * free)
    crosses = (rates > 0) & (y * (y + step) < 0)
    to_zero = np.divide(-y, step, out=np.ones_like(y), where=crosses)
    length = to_zero.min(axis=1, keepdims=True)
    step = np.where(crosses & (to_zero == length), -y, length * step)
    y += step
    g -= _times(H, step)
    return ~crosses.any(axis=1)
