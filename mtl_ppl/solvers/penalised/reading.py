"""From a fit's cells to the solver's objective, and from its solution back to coefficients."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats, as_dense
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.likelihoods.bernoulli import Bernoulli
from mtl_ppl.likelihoods.binomial import Binomial
from mtl_ppl.likelihoods.gaussian import Gaussian
from mtl_ppl.solvers.penalised.designs import Design, OwnDesign, SharedDesign
from mtl_ppl.solvers.penalised.losses import Logistic, Loss, Squared
from mtl_ppl.solvers.penalised.objective import Objective
from mtl_ppl.solvers.penalised.solver import Solution
from mtl_ppl.support.limits import require_memory
from mtl_ppl.support.messages import counted

_LOSSES = {Gaussian(): Squared(), Bernoulli(): Logistic(), Binomial(): Logistic()}
# About how many arrays of tasks by terms are alive at once.
_COPIES = 8
# A table of rows by tasks that is emptier than this is not laid out whole.
_LEAST_FILL = 0.01


def loss_of(likelihood: BaseLikelihood) -> Loss:
    if likelihood not in _LOSSES:
        raise ValueError(
            f"Joint feature selection cannot use {likelihood}: its solver has the squared and the "
            "logistic loss only. Use Gaussian(), Bernoulli() or Binomial(); or NUTS() on a small "
            "problem, or RelevantDimensions()."
        )
    return _LOSSES[likelihood]


@dataclass(frozen=True, eq=False)
class Reading:
    """The objective is centred where intercepts allow it, so that years and the like stay exact."""

    objective: Objective
    slopes: Indices  # the penalised terms
    intercept: int | None
    centre: Floats
    level: float

    @classmethod
    def of(cls, joint: Joint, cells: SparseRows, p: float) -> "Reading":
        loss, terms, count = loss_of(joint.likelihood), joint.terms, cells.num_tasks
        require_memory(
            _COPIES * count * len(terms.names),
            f"Selecting among {counted(len(terms.varying), 'term')} for {counted(count, 'task')}",
            "Fit fewer tasks at a time, or drop the rarest features.",
        )
        intercept, size = terms.varying_intercept, len(terms.varying)
        slopes, has_intercepts = np.flatnonzero(np.arange(size) != intercept), intercept is not None
        y, weights, offset, level = cells.y, cells.weights, cells.offset, 0.0
        if cells.trials is not None:
            y, weights = y / np.maximum(cells.trials, 1), weights * cells.trials
        if isinstance(loss, Squared):
            level = np.mean(y - offset) * has_intercepts
            y, offset = y - offset - level, np.zeros(len(y))

        rows, row = np.unique(cells.row, return_inverse=True)
        shared = cells.shared and not terms.common and len(y) >= _LEAST_FILL * len(rows) * count
        matrix = _rows(cells.design, rows if shared else cells.row)
        common, centre = as_dense(matrix[:, size:]), np.zeros(len(slopes))
        matrix = matrix[:, slopes] if sparse.issparse(matrix) else matrix.take(slopes, axis=1)
        if has_intercepts and not sparse.issparse(matrix):
            centre = matrix.mean(axis=0)
            matrix -= centre
        design: Design
        if shared:
            design = SharedDesign.of(matrix, count)
            grid = np.zeros((3, len(rows) * count))
            grid[:, row * count + cells.task] = y, weights, offset
            (y, weights, offset), common = grid, np.zeros((grid.shape[1], 0))
        else:
            design = OwnDesign.of(matrix, cells.task, count)
        objective = Objective(design, common, has_intercepts, loss, y, weights, offset, p)
        return cls(objective, slopes, intercept, centre, level)

    def coefficients(self, solution: Solution) -> Floats:
        """Return tasks by terms, with the common coefficients in every row."""
        intercepts, common = solution.free
        size = len(self.slopes) + self.objective.has_intercepts
        coef = np.zeros((len(intercepts), size + len(common)))
        coef[:, self.slopes[solution.features]], coef[:, size:] = solution.coef.T, common
        if self.intercept is not None:
            moved = self.centre[solution.features] @ solution.coef
            coef[:, self.intercept] = intercepts + self.level - moved
        return coef


def _rows(design: Any, rows: Indices) -> Any:
    return design if np.array_equal(rows, np.arange(design.shape[0])) else design[rows]
