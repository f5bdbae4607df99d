"""Minimise the penalised loss by proximal Newton steps on working sets of features.

Each round fits the unpenalised terms and measures the duality gap over all features. It then
minimises a quadratic model of the loss over the working set: the features in use, and those that
most violate the optimality conditions.
"""

from typing import NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.kernels.row_norms import conjugate, row_norms
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.solvers.penalised.descent import QuadraticModel, descend, hessian_diagonal
from mtl_ppl.solvers.penalised.objective import Objective, Unpenalised, UnpenalisedRegression

TOLERANCE = 1e-6
MAX_STEPS = 50_000
# The search has stalled if this many rounds together lower the objective by under the tolerance.
_MAX_ROUNDS = 200
_STEPS_PER_ROUND = 1000
_MAX_NEWTON_STEPS = 50
# A working set has room for at least this many features that are not yet in use.
_MIN_NEW_FEATURES = 32
# Every round cuts the quadratic model's subgradient to this fraction, or less.
_LOOSEST_REDUCTION = 0.2
# A feature whose dual norm exceeds this fraction of the strength may enter during the round.
_NEARLY_ACTIVE = 0.99
# A Newton step is halved until it raises the objective by no more than rounding.
_STEP_SIZES = 0.5 ** np.arange(50)
_ROUNDING = 1 + 1e-12


class Solution(NamedTuple):
    """The coefficients at one strength, and how near they are to the minimum."""

    features: Indices  # those in use
    coef: Floats  # those features by tasks
    unpenalised: Unpenalised
    eta: Floats  # each observation's predictor
    history: tuple[float, ...] = ()  # the objective at each round
    gap: float = np.inf  # the duality gap over the objective, which bounds its relative error
    stop_reason: StopReason = StopReason.STEP_LIMIT

    @property
    def converged(self) -> bool:
        return self.stop_reason == StopReason.CONVERGED


def without_features(objective: Objective) -> Solution:
    """Return the best fit of the unpenalised terms alone."""
    num_tasks = objective.design.num_tasks
    unpenalised = Unpenalised(np.zeros(num_tasks), np.zeros(objective.common.shape[1]))
    unpenalised, eta = _fit_unpenalised(objective, unpenalised, objective.offset)
    return Solution(np.zeros(0, np.intp), np.zeros((0, num_tasks)), unpenalised, eta)


def solve(
    objective: Objective,
    strength: float,
    start: Solution | None = None,
    tolerance: float = TOLERANCE,
    max_steps: int = MAX_STEPS,
) -> Solution:
    """Minimise until the duality gap is at most `tolerance` times the objective."""
    start = start or without_features(objective)
    features, coef = start.features, start.coef
    unpenalised, eta = start.unpenalised, start.eta
    p = objective.p
    history = []
    while True:
        unpenalised, eta = _fit_unpenalised(objective, unpenalised, eta)
        residual, curvature = objective.derivatives(eta)
        correlation = objective.design.backward(residual)
        dual_norms = row_norms(correlation, conjugate(p)) / strength
        penalty = strength * row_norms(coef, p).sum()
        history.append(objective.total_loss(eta) + penalty)
        # The residuals are dual feasible once they are scaled so that no dual norm exceeds 1.
        scale = 1 / dual_norms.max(initial=1.0)
        gap = (
            _loss_gap(objective, eta, scale)
            + penalty
            - scale * np.vdot(correlation[features], coef)
        )
        gap = max(float(gap), 0.0) / (history[-1] + objective.negligible)
        if stop_reason := _stop_reason(history, gap, tolerance, max_steps):
            eta = eta - objective.baseline(unpenalised)
            unpenalised = objective.with_finite_intercepts(unpenalised)
            return Solution(
                features=features,
                coef=coef,
                unpenalised=unpenalised,
                eta=eta + objective.baseline(unpenalised),
                history=tuple(history),
                gap=gap,
                stop_reason=stop_reason,
            )

        working_set, is_complete = _working_set(dual_norms, features)
        old = np.zeros((len(working_set), coef.shape[1]))
        old[np.searchsorted(working_set, features)] = coef
        design = objective.design.columns(working_set)
        regression = UnpenalisedRegression(objective, curvature)
        diagonal = hessian_diagonal(design, curvature, objective.has_intercepts)
        model = QuadraticModel(
            design.in_single_precision(), regression, diagonal, -correlation[working_set]
        )
        # Precision is wasted while features are missing from the set, or beyond the tolerance.
        reduction = _LOOSEST_REDUCTION
        if is_complete:
            reduction = min(max(0.3 * tolerance / gap, objective.loss.inner_tolerance), reduction)
        new, steps = descend(model, old, p, strength, reduction, min(max_steps, _STEPS_PER_ROUND))
        max_steps -= max(steps, 1)

        change = design.forward(new - old)
        absorbed, explained = regression.fit(curvature * change)
        change -= explained
        for size in _STEP_SIZES:
            coef = (1 - size) * old + size * new
            value = objective.total_loss(eta + size * change) + strength * row_norms(coef, p).sum()
            if value <= history[-1] * _ROUNDING:
                break
        used = coef.any(axis=1)
        features, coef = working_set[used], coef[used]
        unpenalised, eta = unpenalised.moved(absorbed, -size), eta + size * change


def _stop_reason(
    history: list[float], gap: float, tolerance: float, steps_left: int
) -> StopReason | None:
    if gap <= tolerance:
        return StopReason.CONVERGED
    if steps_left <= 0:
        return StopReason.STEP_LIMIT
    if len(history) <= _MAX_ROUNDS:
        return None
    is_falling = history[-_MAX_ROUNDS] - history[-1] > tolerance * abs(history[-1])
    return None if is_falling else StopReason.STALLED


def _loss_gap(objective: Objective, eta: Floats, scale: float) -> float:
    """Return the loss's part of the duality gap: the loss of a response moved toward the fit."""
    residual, _ = objective.loss.derivatives(objective.y, eta)
    return float(
        objective.active_weights @ objective.loss.value(objective.y - scale * residual, eta)
    )


def _working_set(dual_norms: Floats, in_use: Indices) -> tuple[Indices, bool]:
    """Return the features to work on, and whether all that violate optimality are among them."""
    outside = dual_norms.copy()
    outside[in_use] = 0.0
    candidates = np.flatnonzero(outside > _NEARLY_ACTIVE)
    room = max(_MIN_NEW_FEATURES, 2 * len(in_use))
    taken = candidates[np.argsort(-outside[candidates], kind="stable")[:room]]
    return np.union1d(in_use, taken), bool(np.sum(outside > 1) <= room)


def _fit_unpenalised(
    objective: Objective, unpenalised: Unpenalised, eta: Floats
) -> tuple[Unpenalised, Floats]:
    """Fit the unpenalised terms by Newton's method. Return them, and the new predictors.

    The duality gap bounds the error only if the residuals are orthogonal to these terms.
    """
    for _ in range(_MAX_NEWTON_STEPS):
        residual, curvature = objective.derivatives(eta)
        step, change = UnpenalisedRegression(objective, curvature).fit(residual)
        loss = objective.total_loss(eta)
        if residual @ change <= 1e-14 * (loss + objective.negligible):
            return unpenalised.moved(step, 1.0), eta + change
        for size in _STEP_SIZES:
            if objective.total_loss(eta + size * change) <= loss * _ROUNDING:
                break
        unpenalised, eta = unpenalised.moved(step, size), eta + size * change
    return unpenalised, eta
