"""Minimise the penalised loss by proximal Newton steps on working sets of features.

Each round fits the free terms, measures the duality gap over all features, and minimises a
quadratic model of the loss over those in use and those that most want to enter.
"""

from typing import NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.kernels.row_norms import conjugate, row_norms
from mtl_ppl.solvers.penalised.descent import LossModel, descend, diagonal_of
from mtl_ppl.solvers.penalised.objective import Free, FreeTerms, Objective

TOLERANCE = 1e-6
MOST_STEPS = 50_000
_MOST_ROUNDS = 200
_STEPS_PER_ROUND = 1000
_MOST_NEWTON_STEPS = 50
_FEWEST_NEW = 32
_ROUGH = 0.2
# A feature whose pull is this share of the strength is likely to enter during the round.
_NEARLY = 0.99
# A Newton step is halved until it raises the objective by no more than rounding.
_SIZES = 0.5 ** np.arange(50)
_ROUNDING = 1 + 1e-12


class Solution(NamedTuple):
    features: Indices  # those in use
    coef: Floats  # their rows
    free: Free
    eta: Floats  # each observation's predictor
    history: tuple[float, ...] = ()  # the objective at each round
    gap: float = np.inf  # a bound on how far it is above its minimum, as a share of it
    converged: bool = False


def without_features(objective: Objective) -> Solution:
    """Return the best fit of the free terms alone."""
    num_tasks = objective.design.num_tasks
    free = Free(np.zeros(num_tasks), np.zeros(objective.common.shape[1]))
    free, eta = _fit_free_terms(objective, free, objective.offset)
    return Solution(np.zeros(0, np.intp), np.zeros((0, num_tasks)), free, eta)


def solve(
    objective: Objective,
    strength: float,
    start: Solution | None = None,
    tolerance: float = TOLERANCE,
    most_steps: int = MOST_STEPS,
) -> Solution:
    """Minimise until the duality gap is at most `tolerance` times the objective."""
    features, coef, free, eta, *_ = start or without_features(objective)
    p, history = objective.p, []
    while True:
        free, eta = _fit_free_terms(objective, free, eta)
        residual, curvature = objective.derivatives(eta)
        correlation = objective.design.correlate(residual)
        pulls = row_norms(correlation, conjugate(p)) / strength
        penalty = strength * row_norms(coef, p).sum()
        history.append(objective.total_loss(eta) + penalty)
        # Scaled until no feature pulls harder than the strength, the residuals are a dual point.
        scale = 1 / pulls.max(initial=1.0)
        gap = _slack(objective, eta, scale) + penalty - scale * np.vdot(correlation[features], coef)
        gap = max(float(gap), 0.0) / (history[-1] + objective.negligible)
        if gap <= tolerance or most_steps <= 0 or len(history) > _MOST_ROUNDS:
            eta = eta - objective.baseline(free)
            free = objective.made_finite(free)
            outcome = tuple(history), gap, gap <= tolerance
            return Solution(features, coef, free, eta + objective.baseline(free), *outcome)

        chosen, settled = _working_set(pulls, features)
        old = np.zeros((len(chosen), coef.shape[1]))
        old[np.searchsorted(chosen, features)] = coef
        design, free_terms = objective.design.columns(chosen), FreeTerms(objective, curvature)
        diagonal = diagonal_of(design, curvature, objective.has_intercepts)
        model = LossModel(design.roughly(), free_terms, diagonal, -correlation[chosen])
        # There is no use in precision while features are missing, or beyond the tolerance.
        share = (
            min(max(0.3 * tolerance / gap, objective.loss.trusted), _ROUGH) if settled else _ROUGH
        )
        new, steps = descend(model, old, p, strength, share, min(most_steps, _STEPS_PER_ROUND))
        most_steps -= steps

        change = design.times(new - old)
        absorbed, explained = free_terms.fit(curvature * change)
        change -= explained
        for size in _SIZES:
            coef = (1 - size) * old + size * new
            value = objective.total_loss(eta + size * change) + strength * row_norms(coef, p).sum()
            if value <= history[-1] * _ROUNDING:
                break
        used = coef.any(axis=1)
        features, coef = chosen[used], coef[used]
        free, eta = free.moved(absorbed, -size), eta + size * change


def _slack(objective: Objective, eta: Floats, scale: float) -> float:
    """Return the loss's part of the gap: its value for a response moved towards the fit."""
    residual, _ = objective.loss.derivatives(objective.y, eta)
    return float(objective.counted @ objective.loss.value(objective.y - scale * residual, eta))


def _working_set(pulls: Floats, in_use: Indices) -> tuple[Indices, bool]:
    """Return the features to work on, and whether they include all that want to enter."""
    outside = pulls.copy()
    outside[in_use] = 0.0
    wanted = np.flatnonzero(outside > _NEARLY)
    room = max(_FEWEST_NEW, 2 * len(in_use))
    taken = wanted[np.argsort(-outside[wanted], kind="stable")[:room]]
    return np.union1d(in_use, taken), bool(np.sum(outside > 1) <= room)


def _fit_free_terms(objective: Objective, free: Free, eta: Floats) -> tuple[Free, Floats]:
    """Run Newton's method. The gap is a bound only if the residuals owe these terms nothing."""
    for _ in range(_MOST_NEWTON_STEPS):
        residual, curvature = objective.derivatives(eta)
        step, change = FreeTerms(objective, curvature).fit(residual)
        now = objective.total_loss(eta)
        if residual @ change <= 1e-14 * (now + objective.negligible):
            return free.moved(step, 1.0), eta + change
        for size in _SIZES:
            if objective.total_loss(eta + size * change) <= now * _ROUNDING:
                break
        free, eta = free.moved(step, size), eta + size * change
    return free, eta
