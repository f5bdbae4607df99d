"""Estimate a squared-loss fit's prediction error without holding out any rows."""

import numpy as np
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.kernels.row_norms import row_norms
from mtl_ppl.solvers.penalised.descent import hessian_diagonal
from mtl_ppl.solvers.penalised.objective import Objective, UnpenalisedRegression
from mtl_ppl.solvers.penalised.solver import Solution

_BISECTIONS = 10


def prediction_sd(objective: Objective, strength: float, solution: Solution) -> float:
    """Return the square root of the generalised cross-validation score, RSS / (n (1 - df / n)²).

    A feature's degrees of freedom depend on the fraction of its curvature that remains once the
    other features are fitted. For uncorrelated columns that fraction is 1 - df / n. So df appears
    on both sides of its equation, which is solved by bisection.
    """
    weights, coef = objective.weights, solution.coef
    count = weights.sum()
    unpenalised_df = UnpenalisedRegression(objective, weights).rank
    design = objective.design.columns(solution.features)
    curvature = hessian_diagonal(design, weights, objective.has_intercepts) / strength
    # The formula is undefined at p = 1 and at p = ∞, but it has a limit at each.
    p = float(np.clip(objective.p, 1 + 1e-9, 1e6))
    norms = row_norms(coef, p)[:, None]
    relative_sizes = np.abs(coef) / norms
    log_odds = np.log(curvature * norms / (p - 1)) - special.xlogy(p - 2, relative_sizes)
    odds = np.exp(np.clip(log_odds, -100, 100))
    powers = relative_sizes**p

    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        residual_fraction = (low + high) / 2
        df = unpenalised_df + _degrees_of_freedom(residual_fraction * odds, powers)
        low, high = (
            (residual_fraction, high)
            if df < (1 - residual_fraction) * count
            else (low, residual_fraction)
        )
    # A fit that interpolates has no residuals to go by, so the response's own size is used.
    if low * count < 1:
        return float(np.sqrt(2 * objective.total_loss(objective.offset) / count))
    return float(np.sqrt(2 * objective.total_loss(solution.eta) / count) * 2 / (low + high))


def _degrees_of_freedom(odds: Floats, powers: Floats) -> float:
    """Return the trace of the proximal map's Jacobian.

    The norm's Hessian is a diagonal matrix less one of rank one. `odds` is the loss's curvature
    over that diagonal. The rank-one term leaves each feature's coefficients free to grow in
    proportion, which gives the second sum.
    """
    shrinkage = odds / (1 + odds)
    weighted = powers * shrinkage
    return float(
        shrinkage.sum() + np.sum(1 - (weighted * shrinkage).sum(axis=1) / weighted.sum(axis=1))
    )
