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
# The strengths tried, as fractions of the largest useful one: eight for each factor of ten.
_FRACTIONS = np.logspace(0, -4, 33)
# The search stops this many strengths after the best one.
_PATIENCE = 4
# The folds can be solved loosely, since the sampling error of a held-out loss is far larger.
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
    """Return the smallest strength that selects no feature, or 1 if none would ever enter."""
    residual, _ = objective.derivatives(without_features(objective).eta)
    dual_norms = row_norms(objective.design.backward(residual), conjugate(objective.p))
    squares = objective.design.moments(objective.weights).second.max(axis=1)
    above_rounding = dual_norms > 1e-12 * np.sqrt(squares * objective.total_loss(objective.offset))
    return float(dual_norms[above_rounding].max()) if above_rounding.any() else 1.0


def cross_validated(objective: Objective, seed: int, bar: tqdm) -> float:
    """Return the strength with the lowest held-out loss, searching from the largest down."""
    strengths = top_strength(objective) * _FRACTIONS
    held_weights = _held_out_weights(objective, seed)
    # A fold's loss is a sum over fewer rows, so its penalty is lighter in proportion.
    fold_strengths = strengths * (FOLDS - 1) / FOLDS
    paths = [
        follow(
            objective.reweighted(objective.weights - fold_weights), fold_strengths, _FOLD_TOLERANCE
        )
        for fold_weights in held_weights
    ]
    losses = []
    for solutions in zip(*paths, strict=True):
        etas = np.array([solution.eta for solution in solutions])
        losses.append(np.vdot(held_weights, objective.loss.value(objective.y, etas)))
        bar.update()
        if len(losses) > np.argmin(losses) + _PATIENCE:
            break
    return float(strengths[np.argmin(losses)])


def _held_out_weights(objective: Objective, seed: int) -> Floats:
    """Return the weight that each fold holds out of each observation, as folds by observations.

    Rows are sorted by a random projection of their contents, and assigned to the folds in turn. So
    the order in which they were given does not matter, and the folds are stratified by task.
    """
    design = objective.design
    rng = np.random.default_rng(seed)
    others = np.column_stack([objective.y, objective.offset, objective.common])
    key = design.forward(rng.normal(size=(design.num_features, design.num_tasks)))
    key += others @ rng.normal(size=others.shape[1])
    if isinstance(design, SharedDesign):
        weights = objective.weights.reshape(-1, design.num_tasks)
        order = np.argsort((key.reshape(weights.shape) * weights) @ rng.normal(size=len(weights.T)))
        order = order[weights.sum(axis=1)[order] > 0]
        counts = np.zeros((FOLDS, len(weights)))
        counts[:, order] = _assign_in_turn(np.ones(len(order)))
        return (counts[..., None] * weights).reshape(FOLDS, -1)
    weights = objective.weights
    task = design.per_observation(np.arange(design.num_tasks))
    order = np.lexsort((weights, key, objective.y * isinstance(objective.loss, Logistic), task))
    # Whole-number weights count as repeated rows, which may go to different folds.
    repeats = np.ones(len(weights)) if (weights % 1).any() else weights
    counts = np.empty((FOLDS, len(weights)))
    counts[:, order] = _assign_in_turn(repeats[order])
    return counts * (weights / repeats)


def _assign_in_turn(repeats: Floats) -> Floats:
    """Return how many of each row's repeats go to each fold."""
    cumulative = np.append(0, np.cumsum(repeats))
    return np.diff((cumulative + np.arange(FOLDS)[:, None]) // FOLDS)
