"""The inner solver: proximal gradient steps on a quadratic model of the loss.

The penalty couples one feature's coefficients in all tasks, so each step applies the proximal map
to whole rows of the features-by-tasks matrix. Updating one coordinate at a time, as the thesis's
Algorithm 4 does, stalls before the optimum.
"""

from typing import NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.kernels.row_norms import row_norms, shrink
from mtl_ppl.solvers.penalised.designs import DesignOperator
from mtl_ppl.solvers.penalised.objective import UnpenalisedRegression

# As a fraction of the feature's largest curvature. A task that lacks the feature would have zero.
_MIN_CURVATURE = 1e-6
# A gradient step lowers the objective if its size times the curvature along it is under 2.
_MAX_STEP_TIMES_CURVATURE = 1.6
# The number of iterates that Anderson acceleration combines.
_MEMORY = 8


class QuadraticModel(NamedTuple):
    """A second-order expansion of the loss, with the unpenalised terms profiled out."""

    design: DesignOperator
    regression: UnpenalisedRegression
    diagonal: Floats  # of the Hessian
    gradient: Floats

    def hessian_times(self, change: Floats) -> Floats:
        """Multiply by the Hessian."""
        return self.design.backward(self.regression.weighted_residual(self.design.forward(change)))


def hessian_diagonal(design: DesignOperator, curvature: Floats, centred: bool) -> Floats:
    """Return the Hessian's diagonal as features by tasks, or one column if all tasks agree."""
    total, first, second = design.moments(curvature)
    diagonal = second - centred * first**2 / np.where(total > 0, total, np.inf)
    floor = _MIN_CURVATURE * diagonal.max(axis=1) + 1e-14 * second.max(axis=1) + 1e-150
    return np.maximum(diagonal, floor[:, None])


class _Anderson:
    """Anderson acceleration: combine the last iterates so that their residuals nearly cancel."""

    def __init__(self, size: int) -> None:
        self._points, self._residuals = np.empty((2, _MEMORY, size))
        self._products = np.empty((_MEMORY, _MEMORY))
        self.count = 0

    def extrapolate(self, point: Floats, residual: Floats) -> Floats:
        """Record an iterate and its fixed-point residual, and return the best combination."""
        slot = self.count % _MEMORY
        self.count += 1
        stored = min(self.count, _MEMORY)
        self._points[slot] = point.ravel()
        self._residuals[slot] = residual.ravel()
        products = self._products[:stored, :stored]
        products[slot] = products[:, slot] = self._residuals[:stored] @ self._residuals[slot]
        regularised = products / products.trace() + 1e-10 * np.eye(stored)
        weights = np.linalg.solve(regularised, np.ones(stored))
        return (weights / weights.sum() @ self._points[:stored]).reshape(point.shape)


def descend(
    model: QuadraticModel, coef: Floats, p: float, strength: float, reduction: float, max_steps: int
) -> tuple[Floats, int]:
    """Minimise the model plus the penalty. Return the coefficients and the number of steps.

    It stops when the subgradient has fallen to `reduction` times its first size. Each coefficient's
    step is divided by its own curvature, so neither the units of the features nor the sizes of the
    tasks slow it. Extrapolation is applied before the proximal map, which keeps the zeros exact. If
    an extrapolated point raises the objective, a plain gradient step is taken instead.
    """
    root = np.sqrt(model.diagonal)
    anderson = _Anderson(coef.size)
    best, best_gradient = coef, model.gradient
    best_value = strength * row_norms(coef, p).sum()
    size = 1.0
    goal = None
    for count in range(1, max_steps + 1):
        if not anderson.count:
            steps = size / model.diagonal
            target = best - steps * best_gradient
        new = shrink(target, strength * steps, p, best)
        change = new - best
        gradient_change = model.hessian_times(change)
        gradient = best_gradient + gradient_change
        penalty = strength * row_norms(new, p).sum()
        value = np.vdot(new - coef, gradient + model.gradient) / 2 + penalty
        if value > best_value + 1e-13 * penalty:
            squared_length = np.vdot(change, model.diagonal * change)
            curvature = np.vdot(change, gradient_change)
            if size * curvature > _MAX_STEP_TIMES_CURVATURE * squared_length:
                size = _MAX_STEP_TIMES_CURVATURE * squared_length / curvature
            elif anderson.count <= 1:
                # A plain step this short must descend, so only rounding error is left.
                return best, count
            anderson.count = 0
            continue
        next_target = new - steps * gradient
        residual = root * (next_target - target)
        goal = reduction * np.linalg.norm(root * change) / size if goal is None else goal
        if np.linalg.norm(residual) / size <= goal:
            return new, count
        best, best_gradient, best_value = new, gradient, value
        target = anderson.extrapolate(next_target, residual)
    return best, max_steps
