"""What the solver minimises, and the part of it that has no penalty."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Mask
from mtl_ppl.solvers.penalised.designs import Design
from mtl_ppl.solvers.penalised.losses import Logistic, Loss


class Free(NamedTuple):
    """The unpenalised coefficients. Without a varying intercept, `intercepts` stays zero."""

    intercepts: Floats
    common: Floats

    def moved(self, by: "Free", size: float) -> "Free":
        return Free(self.intercepts + size * by.intercepts, self.common + size * by.common)


@dataclass(frozen=True, eq=False)
class Objective:
    """Σ weight · loss(y, offset + intercept + common terms + design · θ) + strength · Σ ‖θ_f‖ₚ."""

    design: Design
    common: Floats  # observations by common terms
    has_intercepts: bool
    loss: Loss
    y: Floats
    weights: Floats
    offset: Floats
    p: float

    def reweighted(self, weights: Floats) -> "Objective":
        return replace(self, weights=weights)

    def baseline(self, free: Free) -> Floats:
        """Return the predictor without the penalised terms."""
        return self.offset + self.design.of_task(free.intercepts) + self.common @ free.common

    def total_loss(self, eta: Floats) -> float:
        return float(self.counted @ self.loss.value(self.y, eta))

    def derivatives(self, eta: Floats) -> tuple[Floats, Floats]:
        residual, curvature = self.loss.derivatives(self.y, eta)
        return self.counted * residual, self.counted * curvature

    @cached_property
    def negligible(self) -> float:
        """A loss this small is a perfect fit, of which no further share can be asked."""
        return self.loss.negligible * self.total_loss(self.offset) + 1e-300

    @cached_property
    def one_class(self) -> Mask:
        """Mark the tasks whose loss an infinite intercept would take to zero, with no slopes."""
        if not (self.has_intercepts and isinstance(self.loss, Logistic)):
            return np.zeros(self.design.num_tasks, dtype=bool)
        successes, failures = (self.design.by_task(self.weights * y) for y in (self.y, 1 - self.y))
        return (successes == 0) | (failures == 0)

    @cached_property
    def counted(self) -> Floats:
        """The weights, without the tasks of one class."""
        return self.weights * ~self.design.of_task(self.one_class)

    def made_finite(self, free: Free) -> Free:
        """Give each task of one class the log odds it would have with half a row of each class."""
        if not self.one_class.any():
            return free
        rest = self.baseline(free._replace(intercepts=0 * free.intercepts))
        count, successes, level = (self.design.by_task(self.weights * x) for x in (1, self.y, rest))
        own = special.logit((successes + 0.5) / (count + 1)) - level / np.where(count, count, 1)
        return free._replace(intercepts=np.where(self.one_class, own, free.intercepts))


class FreeTerms:
    """Weighted least squares on the unpenalised terms, which may be collinear."""

    def __init__(self, objective: Objective, weights: Floats) -> None:
        self._design, self._weights = objective.design, weights
        totals = self._design.by_task(weights)
        self._inverse = objective.has_intercepts / np.where(totals > 0, totals, np.inf)
        common = objective.common
        self._means = np.zeros((len(totals), common.shape[1]))
        self._centred, self._root = common.copy(), np.zeros((common.shape[1], 0))
        if common.shape[1]:
            for index, column in enumerate(common.T):
                self._means[:, index] = self._inverse * self._design.by_task(weights * column)
                self._centred[:, index] -= self._design.of_task(self._means[:, index])
            norms = np.sqrt(weights @ common**2) + 1e-150
            scaled = np.sqrt(weights)[:, None] * self._centred / norms
            _, sizes, axes = np.linalg.svd(scaled, full_matrices=False)
            self._root = (axes[sizes > 1e-10] / norms).T / sizes[sizes > 1e-10]

    @property
    def rank(self) -> int:
        return int(np.count_nonzero(self._inverse)) + self._root.shape[1]

    def fit(self, weighted: Floats) -> tuple[Free, Floats]:
        """Return the coefficients and fitted values for a response, given times the weights."""
        levels = self._inverse * self._design.by_task(weighted)
        fitted, common = self._design.of_task(levels), np.zeros(len(self._root))
        if self._root.size:
            common = self._root @ (weighted @ self._centred @ self._root)
            fitted += self._centred @ common
        return Free(levels - self._means @ common, common), fitted

    def leftover(self, values: Floats) -> Floats:
        """Return the weights times what the free terms cannot explain of these values."""
        return self._weights * (values - self.fit(self._weights * values)[1])
