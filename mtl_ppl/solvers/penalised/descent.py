"""The inner solver: proximal gradient steps on a quadratic model of the loss.

The penalty ties a feature's tasks together, so every step moves whole rows by their proximal
map. One coordinate at a time, as in the thesis's Algorithm 4, stalls short of the optimum.
"""

from typing import NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.kernels.row_norms import row_norms, shrink
from mtl_ppl.solvers.penalised.designs import Design
from mtl_ppl.solvers.penalised.objective import FreeTerms

# Of a feature's largest curvature. A task that lacks the feature has none.
_LEAST_CURVATURE = 1e-6
# A plain step descends if its size times the curvature along it is under 2.
_BOLDEST = 1.6
_MEMORY = 8


class LossModel(NamedTuple):
    """The loss around some coefficients, with the free terms at their best for any change."""

    design: Design
    free_terms: FreeTerms
    diagonal: Floats
    slope: Floats

    def curve(self, change: Floats) -> Floats:
        """Multiply by the Hessian."""
        return self.design.correlate(self.free_terms.leftover(self.design.times(change)))


def diagonal_of(design: Design, curvature: Floats, centred: bool) -> Floats:
    """Return the loss's curvature along each coefficient, or one column if tasks agree."""
    total, first, second = design.moments(curvature)
    own = second - centred * first**2 / np.where(total > 0, total, np.inf)
    floor = _LEAST_CURVATURE * own.max(axis=1) + 1e-14 * second.max(axis=1) + 1e-150
    return np.maximum(own, floor[:, None])


class _Extrapolation:
    """Anderson acceleration: the mix of the last few points whose misses most nearly cancel."""

    def __init__(self, size: int) -> None:
        self._points, self._misses = np.empty((2, _MEMORY, size))
        self._products = np.empty((_MEMORY, _MEMORY))
        self.count = 0

    def after(self, point: Floats, miss: Floats) -> Floats:
        """Record a point, and how far it is from the one before, and return the mix."""
        slot, self.count = self.count % _MEMORY, self.count + 1
        held = min(self.count, _MEMORY)
        self._points[slot], self._misses[slot] = point.ravel(), miss.ravel()
        products = self._products[:held, :held]
        products[slot] = products[:, slot] = self._misses[:held] @ self._misses[slot]
        weights = np.linalg.solve(products / products.trace() + 1e-10 * np.eye(held), np.ones(held))
        return (weights / weights.sum() @ self._points[:held]).reshape(point.shape)


def descend(
    model: LossModel, coef: Floats, p: float, strength: float, share: float, most: int
) -> tuple[Floats, int]:
    """Step until the subgradient is a `share` of the first. Also count the steps.

    Each coefficient's step is scaled by its own curvature, so neither the units of the features
    nor the sizes of the tasks slow it. What is extrapolated is the point before the proximal map,
    which keeps the zeros exact. An extrapolation that does not pay gives way to a plain step.
    """
    root, memory = np.sqrt(model.diagonal), _Extrapolation(coef.size)
    best, best_slope, least = coef, model.slope, strength * row_norms(coef, p).sum()
    size, goal = 1.0, None
    for count in range(1, most + 1):
        if not memory.count:
            steps = size / model.diagonal
            target = best - steps * best_slope
        new = shrink(target, strength * steps, p, best)
        change = new - best
        curved = model.curve(change)
        slope, penalty = best_slope + curved, strength * row_norms(new, p).sum()
        value = np.vdot(new - coef, slope + model.slope) / 2 + penalty
        if value > least + 1e-13 * penalty:
            length, bend = np.vdot(change, model.diagonal * change), np.vdot(change, curved)
            if size * bend > _BOLDEST * length:
                size = _BOLDEST * length / bend
            elif memory.count <= 1:
                return best, count  # only rounding can have stopped so short a plain step
            memory.count = 0
            continue
        following = new - steps * slope
        miss = root * (following - target)
        goal = share * np.linalg.norm(root * change) / size if goal is None else goal
        if np.linalg.norm(miss) / size <= goal:
            return new, count
        best, best_slope, least = new, slope, value
        target = memory.after(following, miss)
    return best, most
