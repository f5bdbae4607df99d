"""Convert observations to the penalised objective, and its solution back to coefficients."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Design, Floats, as_dense
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.likelihoods.bernoulli import Bernoulli
from mtl_ppl.likelihoods.binomial import Binomial
from mtl_ppl.likelihoods.gaussian import Gaussian
from mtl_ppl.solvers.penalised.designs import DesignOperator, PerTaskDesign, SharedDesign
from mtl_ppl.solvers.penalised.losses import Logistic, Loss, Squared
from mtl_ppl.solvers.penalised.objective import Objective
from mtl_ppl.solvers.penalised.solver import Solution
from mtl_ppl.support.limits import FEWER_COMMON, require_memory
from mtl_ppl.support.messages import counted

_LOSSES = {Gaussian(): Squared(), Bernoulli(): Logistic(), Binomial(): Logistic()}
# About how many arrays of tasks by terms are alive at once.
_COPIES = 8
# The same for rows by common terms, and for common terms by common terms.
_COMMON_COPIES, _SQUARE_COPIES = 9, 6
# A shared design uses a full table of rows by tasks, if at least this fraction of it is observed.
_MIN_FILL = 0.01


def loss_of(likelihood: BaseLikelihood) -> Loss:
    if likelihood not in _LOSSES:
        raise ValueError(
            f"Joint feature selection cannot use {likelihood}: its solver has the squared and the "
            "logistic loss only. Use Gaussian(), Bernoulli() or Binomial(). To keep this "
            "likelihood, use RelevantDimensions(), or NUTS() if the problem is small."
        )
    return _LOSSES[likelihood]


@dataclass(frozen=True, eq=False)
class Reading:
    """The penalised objective of a model, and what is needed to recover its coefficients.

    If the tasks have intercepts, dense columns and a Gaussian response are centred. That preserves
    precision in columns that lie far from zero, such as years.
    """

    objective: Objective
    slopes: Indices  # the penalised terms
    intercept: int | None  # its position among the terms, if it varies
    centre: Floats  # subtracted from the penalised columns
    level: float  # subtracted from the response

    @classmethod
    def of(cls, joint: Joint, observations: SparseRows, p: float) -> "Reading":
        loss = loss_of(joint.likelihood)
        terms = joint.terms
        num_tasks = observations.num_tasks
        require_memory(
            _COPIES * num_tasks * len(terms.names),
            f"Selecting among {counted(len(terms.varying), 'term')} "
            f"for {counted(num_tasks, 'task')}",
            "Fit fewer tasks at a time, or drop the rarest features.",
        )
        num_rows, num_common = len(observations.y), len(terms.common)
        require_memory(
            (_COMMON_COPIES * num_rows + _SQUARE_COPIES * min(num_rows, num_common)) * num_common,
            f"Fitting {counted(num_common, 'common term')} to {counted(num_rows, 'row')}",
            FEWER_COMMON,
        )
        intercept = terms.varying_intercept
        has_intercepts = intercept is not None
        num_varying = len(terms.varying)
        slopes = np.flatnonzero(np.arange(num_varying) != intercept)
        y, weights, offset = observations.y, observations.weights, observations.offset
        level = 0.0
        if observations.trials is not None:
            y, weights = y / np.maximum(observations.trials, 1), weights * observations.trials
        if isinstance(loss, Squared):
            level = np.mean(y - offset) * has_intercepts
            y, offset = y - offset - level, np.zeros(len(y))

        rows, row = np.unique(observations.row, return_inverse=True)
        shared = (
            observations.shared and not terms.common and len(y) >= _MIN_FILL * len(rows) * num_tasks
        )
        matrix = _rows(observations.design, rows if shared else observations.row)
        common = as_dense(matrix[:, num_varying:])
        centre = np.zeros(len(slopes))
        matrix = matrix[:, slopes] if sparse.issparse(matrix) else matrix.take(slopes, axis=1)
        if has_intercepts and not sparse.issparse(matrix):
            centre = matrix.mean(axis=0)
            matrix -= centre
        design: DesignOperator
        if shared:
            design = SharedDesign.of(matrix, num_tasks)
            grid = np.zeros((3, len(rows) * num_tasks))
            grid[:, row * num_tasks + observations.task] = y, weights, offset
            y, weights, offset = grid
            common = np.zeros((grid.shape[1], 0))
        else:
            design = PerTaskDesign.of(matrix, observations.task, num_tasks)
        objective = Objective(
            design=design,
            common=common,
            has_intercepts=has_intercepts,
            loss=loss,
            y=y,
            weights=weights,
            offset=offset,
            p=p,
        )
        return cls(objective, slopes=slopes, intercept=intercept, centre=centre, level=level)

    def coefficients(self, solution: Solution) -> Floats:
        """Return the coefficients as tasks by terms, with the common ones repeated in each row."""
        intercepts, common = solution.unpenalised
        num_varying = len(self.slopes) + self.objective.has_intercepts
        coef = np.zeros((len(intercepts), num_varying + len(common)))
        coef[:, self.slopes[solution.features]] = solution.coef.T
        coef[:, num_varying:] = common
        if self.intercept is not None:
            centring = self.centre[solution.features] @ solution.coef
            coef[:, self.intercept] = intercepts + self.level - centring
        return coef


def _rows(design: Design, rows: Indices) -> Design:
    return design if np.array_equal(rows, np.arange(design.shape[0])) else design[rows]
