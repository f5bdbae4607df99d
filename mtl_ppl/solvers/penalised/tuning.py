"""Paths of solutions, and the choice of a strength by cross-validation over rows."""

from collections.abc import Iterable, Iterator

import numpy as np
from tqdm.auto import tqdm

from mtl_ppl.data.columns import Floats
from mtl_ppl.kernels.row_norms import conjugate, row_norms
from mtl_ppl.solvers.penalised.designs import SharedDesign
from mtl_ppl.solvers.penalised.losses import Logistic
from mtl_ppl.solvers.penalised.objective import Objective
from mtl_ppl.solvers.penalised.solver import TOLERANCE, Solution, solve, without_features

FOLDS = 5
# Shares of the largest useful strength, eight to a factor of ten.
_SHARES = np.logspace(0, -4, 33)
_PATIENCE = 4
# A held-out loss is far less certain than this.
_FOLD_TOLERANCE = 1e-3


def follow(
    objective: Objective, strengths: Iterable[float], tolerance: float = TOLERANCE
) -> Iterator[Solution]:
    """Solve at each strength in turn, starting from the solution before."""
    solution = None
    for strength in strengths:
        solution = solve(objective, strength, solution, tolerance)
        yield solution


def top_strength(objective: Objective) -> float:
    """Return the least strength at which no feature is used, or 1 if none is ever of use."""
    residual, _ = objective.derivatives(without_features(objective).eta)
    pulls = row_norms(objective.design.correlate(residual), conjugate(objective.p))
    squares = objective.design.moments(objective.weights)[2].max(axis=1)
    real = pulls > 1e-12 * np.sqrt(squares * objective.total_loss(objective.offset))
    return float(pulls[real].max()) if real.any() else 1.0


def cross_validated(objective: Objective, seed: int, bar: tqdm) -> float:
    """Return the strength of least held-out loss, going down until that has stopped falling."""
    strengths, held = top_strength(objective) * _SHARES, held_out(objective, seed)
    # A fold's loss is a sum over fewer rows, so its penalty is lighter in proportion.
    lighter = strengths * (FOLDS - 1) / FOLDS
    paths = [
        follow(objective.reweighted(objective.weights - own), lighter, _FOLD_TOLERANCE)
        for own in held
    ]
    losses = []
    for solutions in zip(*paths, strict=True):
        etas = np.array([solution.eta for solution in solutions])
        losses.append(np.vdot(held, objective.loss.value(objective.y, etas)))
        bar.update()
        if len(losses) > np.argmin(losses) + _PATIENCE:
            break
    return float(strengths[np.argmin(losses)])


def held_out(objective: Objective, seed: int) -> Floats:
    """Return the weight that each fold holds out of each observation.

    Rows are sorted by a random projection of all that they hold, and dealt out in turn. So their
    given order does not matter, and each fold gets its share of every task.
    """
    design, rng = objective.design, np.random.default_rng(seed)
    others = np.column_stack([objective.y, objective.offset, objective.common])
    key = design.times(rng.normal(size=(design.num_features, design.num_tasks)))
    key += others @ rng.normal(size=others.shape[1])
    if isinstance(design, SharedDesign):
        weights = objective.weights.reshape(-1, design.num_tasks)
        order = np.argsort((key.reshape(weights.shape) * weights) @ rng.normal(size=len(weights.T)))
        order = order[weights.sum(axis=1)[order] > 0]
        shares = np.zeros((FOLDS, len(weights)))
        shares[:, order] = _dealt(np.ones(len(order)))
        return (shares[..., None] * weights).reshape(FOLDS, -1)
    weights, task = objective.weights, design.of_task(np.arange(design.num_tasks))
    order = np.lexsort((weights, key, objective.y * isinstance(objective.loss, Logistic), task))
    # Whole weights are repeats, and are dealt as such. Any other row stays in one piece.
    repeats = np.ones(len(weights)) if (weights % 1).any() else weights
    shares = np.empty((FOLDS, len(weights)))
    shares[:, order] = _dealt(repeats[order])
    return shares * (weights / repeats)


def _dealt(repeats: Floats) -> Floats:
    """Return how many of each row's repeats go to each fold."""
    so_far = np.append(0, np.cumsum(repeats))
    return np.diff((so_far + np.arange(FOLDS)[:, None]) // FOLDS)
