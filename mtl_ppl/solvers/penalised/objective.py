"""The penalised objective, and the regression on its unpenalised terms."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Mask
from mtl_ppl.solvers.penalised.designs import DesignOperator
from mtl_ppl.solvers.penalised.losses import Logistic, Loss
from mtl_ppl.support.concurrency import cached_property


class Unpenalised(NamedTuple):
    """The unpenalised coefficients. Without a varying intercept, `intercepts` stays zero."""

    intercepts: Floats
    common: Floats

    def moved(self, by: "Unpenalised", size: float) -> "Unpenalised":
        """Return these coefficients after a step of `size` times `by`."""
        return Unpenalised(self.intercepts + size * by.intercepts, self.common + size * by.common)


@dataclass(frozen=True, eq=False)
class Objective:
    """Σ weight · loss(y, offset + intercept + common terms + design · θ) + strength · Σ ‖θ_f‖ₚ."""

    design: DesignOperator
    common: Floats  # observations by common terms
    has_intercepts: bool
    loss: Loss
    y: Floats
    weights: Floats
    offset: Floats
    p: float

    def reweighted(self, weights: Floats) -> "Objective":
        return replace(self, weights=weights)

    def baseline(self, unpenalised: Unpenalised) -> Floats:
        """Return the predictor without the penalised terms."""
        return (
            self.offset
            + self.design.per_observation(unpenalised.intercepts)
            + self.common @ unpenalised.common
        )

    def total_loss(self, eta: Floats) -> float:
        return float(self.active_weights @ self.loss.value(self.y, eta))

    def derivatives(self, eta: Floats) -> tuple[Floats, Floats]:
        """Return each observation's residual and second derivative, both times its weight."""
        residual, curvature = self.loss.derivatives(self.y, eta)
        return self.active_weights * residual, self.active_weights * curvature

    @cached_property
    def negligible(self) -> float:
        """The loss that counts as a perfect fit. It keeps relative tolerances attainable."""
        return self.loss.negligible * self.total_loss(self.offset) + 1e-300

    @cached_property
    def has_one_class(self) -> Mask:
        """Whether all of a task's labels agree, so that its best intercept is infinite."""
        if not (self.has_intercepts and isinstance(self.loss, Logistic)):
            return np.zeros(self.design.num_tasks, dtype=bool)
        successes = self.design.sum_by_task(self.weights * self.y)
        failures = self.design.sum_by_task(self.weights * (1 - self.y))
        return (successes == 0) | (failures == 0)

    @cached_property
    def active_weights(self) -> Floats:
        """The weights, set to zero in the tasks that have only one class."""
        return self.weights * ~self.design.per_observation(self.has_one_class)

    def with_finite_intercepts(self, unpenalised: Unpenalised) -> Unpenalised:
        """Set the intercept of each one-class task as if it had half a row more of each class."""
        if not self.has_one_class.any():
            return unpenalised
        rest = self.baseline(unpenalised._replace(intercepts=0 * unpenalised.intercepts))
        count = self.design.sum_by_task(self.weights)
        successes = self.design.sum_by_task(self.weights * self.y)
        mean_rest = self.design.sum_by_task(self.weights * rest) / np.where(count, count, 1)
        smoothed = special.logit((successes + 0.5) / (count + 1)) - mean_rest
        intercepts = np.where(self.has_one_class, smoothed, unpenalised.intercepts)
        return unpenalised._replace(intercepts=intercepts)


class UnpenalisedRegression:
    """Weighted least squares on the tasks' intercepts and the common terms.

    The common terms are centred within each task, which separates them from the intercepts. They
    may be collinear, so their Gram matrix is inverted through an SVD.
    """

    def __init__(self, objective: Objective, weights: Floats) -> None:
        self._design = objective.design
        self._weights = weights
        totals = self._design.sum_by_task(weights)
        self._inverse_totals = objective.has_intercepts / np.where(totals > 0, totals, np.inf)
        common = objective.common
        self._means = np.zeros((len(totals), common.shape[1]))
        self._centred = common.copy()
        self._inverse_root = np.zeros((common.shape[1], 0))
        if common.shape[1]:
            for index, column in enumerate(common.T):
                self._means[:, index] = self._inverse_totals * self._design.sum_by_task(
                    weights * column
                )
                self._centred[:, index] -= self._design.per_observation(self._means[:, index])
            norms = np.sqrt(weights @ common**2) + 1e-150
            scaled = np.sqrt(weights)[:, None] * self._centred / norms
            _, singular_values, axes = np.linalg.svd(scaled, full_matrices=False)
            kept = singular_values > 1e-10
            self._inverse_root = (axes[kept] / norms).T / singular_values[kept]

    @property
    def rank(self) -> int:
        """The degrees of freedom of the unpenalised terms."""
        return int(np.count_nonzero(self._inverse_totals)) + self._inverse_root.shape[1]

    def fit(self, weighted: Floats) -> tuple[Unpenalised, Floats]:
        """Return the coefficients and fitted values. `weighted` is the response times weights."""
        levels = self._inverse_totals * self._design.sum_by_task(weighted)
        fitted = self._design.per_observation(levels)
        common = np.zeros(len(self._inverse_root))
        if self._inverse_root.size:
            common = self._inverse_root @ (weighted @ self._centred @ self._inverse_root)
            fitted += self._centred @ common
        return Unpenalised(levels - self._means @ common, common), fitted

    def weighted_residual(self, values: Floats) -> Floats:
        """Return the residuals of `values` from their regression, times the weights."""
        _, fitted = self.fit(self._weights * values)
        return self._weights * (values - fitted)
