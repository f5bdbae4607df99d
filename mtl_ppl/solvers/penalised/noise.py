"""The size of a squared-loss fit's errors on new rows, estimated without holding any out."""

import numpy as np
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.kernels.row_norms import row_norms
from mtl_ppl.solvers.penalised.descent import diagonal_of
from mtl_ppl.solvers.penalised.objective import FreeTerms, Objective
from mtl_ppl.solvers.penalised.solver import Solution

_HALVINGS = 10


def prediction_sd(objective: Objective, strength: float, solution: Solution) -> float:
    """Return the root of the generalised cross-validation score, RSS / (n (1 - df / n)²).

    A feature's degrees of freedom come from the share of its curvature that the others leave it,
    which for unrelated columns is 1 - df / n. So df is a fixed point, found by bisection.
    """
    weights, coef = objective.weights, solution.coef
    count, free = weights.sum(), FreeTerms(objective, weights).rank
    design = objective.design.columns(solution.features)
    stiffness = diagonal_of(design, weights, objective.has_intercepts) / strength
    # The formula has no value at the ends of p's range, but it has limits.
    p = float(np.clip(objective.p, 1 + 1e-9, 1e6))
    norms = row_norms(coef, p)[:, None]
    sizes = np.abs(coef) / norms
    log_odds = np.log(stiffness * norms / (p - 1)) - special.xlogy(p - 2, sizes)
    odds, powers = np.exp(np.clip(log_odds, -100, 100)), sizes**p

    low, high = 0.0, 1.0
    for _ in range(_HALVINGS):
        left = (low + high) / 2
        spent = free + _degrees_of_freedom(left * odds, powers)
        low, high = (left, high) if spent < (1 - left) * count else (low, left)
    # A fit that runs through its rows says nothing of its errors but what the response's size does.
    if low * count < 1:
        return float(np.sqrt(2 * objective.total_loss(objective.offset) / count))
    return float(np.sqrt(2 * objective.total_loss(solution.eta) / count) * 2 / (low + high))


def _degrees_of_freedom(odds: Floats, powers: Floats) -> float:
    """Return the trace of the proximal map's Jacobian.

    `odds` is the loss's curvature over the diagonal part of the norm's. The norm's other part has
    rank one, and frees each row along its own direction.
    """
    shares = odds / (1 + odds)
    weighted = powers * shares
    return float(shares.sum() + np.sum(1 - (weighted * shares).sum(axis=1) / weighted.sum(axis=1)))
