"""Ridge and logistic regressions to compare with, tuned on training rows only.

The features are standardised and the intercept is shrunk toward the overall level, with a
penalty of its own. So even a separate fit borrows that much, which makes it harder to beat.
"""

from collections.abc import Callable
from itertools import product

import numpy as np
import pandas as pd
from scipy import special

SEPARATE, POOLED = "Separate, tuned", "Pooled, tuned"
# A row per candidate: the penalty on the intercept, and that on the slopes.
PENALTIES = np.array(list(product([0.01, 1, 3, 10, 100], np.logspace(-3, 4, 15))))
_FOLDS = 10
_NEWTON_STEPS = 100

# From rows and their responses: coefficients, and a held-out loss, for each candidate.
Learner = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def design(train: pd.DataFrame, rows: pd.DataFrame) -> np.ndarray:
    """Return a column of ones and the rows, standardised as the training rows would be."""
    # By its standard deviation, a rare 0/1 column would be all but free of the penalty.
    scale = train.std().where(train.nunique() > 2, train.max() - train.min()).replace(0, 1)
    return np.c_[np.ones(len(rows)), (rows - train.mean()) / scale]


def ridge(
    train: pd.DataFrame,
    test: pd.DataFrame,
    features: list[str],
    response: str,
    by: str | None = None,
    loss: Callable[[np.ndarray], np.ndarray] = np.square,
) -> np.ndarray:
    """Predict by a regression per value of `by`, or by one, tuned by leave-one-out `loss`."""
    level = train[response].mean()

    def learn(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        solver = np.linalg.inv(x.T @ x + _diagonals(x)[..., None] * np.eye(x.shape[1])) @ x.T
        coef, leverage = solver @ (y - level), np.einsum("nf,pfn->pn", x, solver)
        return coef, loss((y - level - coef @ x.T) / (1 - leverage)).sum(axis=1)

    return level + _tuned(learn, train, test, features, response, by)


def logistic(
    train: pd.DataFrame,
    test: pd.DataFrame,
    features: list[str],
    response: str,
    by: str | None = None,
) -> np.ndarray:
    """Predict probabilities as `ridge` does means, tuned by cross-validated log loss."""
    level = special.logit(train[response].mean())

    def learn(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        coef, losses = fit_logistic(x, y, np.ones(len(y)), level), np.zeros(len(PENALTIES))
        # Dealing the rows out in order of class spreads a rare class over the folds.
        folds = y.argsort(kind="stable").argsort() % _FOLDS
        for held in (folds == fold for fold in range(_FOLDS)):
            rest = fit_logistic(x, y, 1.0 - held, level, coef)
            losses += log_loss(y[held], level + rest @ x[held].T).sum(axis=1)
        return coef, losses

    return special.expit(level + _tuned(learn, train, test, features, response, by))


def log_loss(y: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, log_odds) - y * log_odds


def fit_logistic(
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    level: float,
    start: np.ndarray | None = None,
    penalties: np.ndarray = PENALTIES,
) -> np.ndarray:
    """Return coefficients for each row of penalties, by Newton's method. `level` is an offset."""
    diagonals, size = _diagonals(x, penalties), x.shape[1]
    squares = (x[:, :, None] * x[:, None]).reshape(len(x), -1)

    def objective(coef: np.ndarray) -> np.ndarray:
        return log_loss(y, level + coef @ x.T) @ weights + (diagonals * coef**2).sum(axis=1) / 2

    coef = np.zeros_like(diagonals) if start is None else start
    value = objective(coef)
    for _ in range(_NEWTON_STEPS):
        p = special.expit(level + coef @ x.T)
        slope = weights * (y - p) @ x - diagonals * coef
        curvature = (weights * p * (1 - p) @ squares).reshape(-1, size, size)
        curvature += diagonals[..., None] * np.eye(size)
        step = np.linalg.solve(curvature, slope[..., None])[..., 0]
        if (step * slope).sum(axis=1).max() < 1e-6:
            return coef + step
        while (too_far := (reached := objective(coef + step)) > value + 1e-9).any():
            step[too_far] /= 2
        coef, value = coef + step, reached
    raise RuntimeError("A logistic baseline did not converge.")


def _diagonals(x: np.ndarray, penalties: np.ndarray = PENALTIES) -> np.ndarray:
    return np.repeat(penalties, [1, x.shape[1] - 1], axis=1)


def _tuned(
    learn: Learner,
    train: pd.DataFrame,
    test: pd.DataFrame,
    features: list[str],
    response: str,
    by: str | None,
) -> np.ndarray:
    """Return the test rows' linear predictors, under the one candidate that suits all groups."""
    x, new = (design(train[features], rows[features]) for rows in (train, test))
    groups, new_groups = (rows[by] if by else np.zeros(len(rows)) for rows in (train, test))
    y, keys = train[response].to_numpy(dtype=float), pd.Index(np.unique(groups))
    coef, losses = zip(*(learn(x[groups == key], y[groups == key]) for key in keys), strict=True)
    best = pd.DataFrame(np.array(coef)[:, np.sum(losses, axis=0).argmin()], index=keys)
    return (new * best.loc[new_groups].to_numpy()).sum(axis=1)
