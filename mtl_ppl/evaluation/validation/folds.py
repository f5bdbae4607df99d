"""Fit one fold, and score the observations that it left out."""

from typing import Literal, NamedTuple

import numpy as np

from mtl_ppl.binding import bind, with_features
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.layout import lay_out
from mtl_ppl.data.table import Mask, Table
from mtl_ppl.data.tasks import Tasks, data_of, tasks_of
from mtl_ppl.engines.base import Engine
from mtl_ppl.engines.em.engine import EM
from mtl_ppl.engines.em.restarts import find_mode
from mtl_ppl.engines.em.run import EMSettings
from mtl_ppl.engines.gram_problem import gram_problem
from mtl_ppl.engines.map.engine import MAP
from mtl_ppl.evaluation.validation.evidence import BOUND, FEWEST_EFFECTIVE, FoldEstimate
from mtl_ppl.evaluation.validation.held_out import HeldOutData, Points, Responses
from mtl_ppl.evaluation.validation.splits import Split, Splits
from mtl_ppl.fit import state_of
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.likelihoods.base import BaseLikelihood, Classes, RowContext
from mtl_ppl.model import Model
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.marginals import Common
from mtl_ppl.priors.zoo.joint_sparse import JointSparse
from mtl_ppl.results.prediction import per_row
from mtl_ppl.support.messages import warn

By = Literal["evidence", "likelihood", "error"]

_ROWS_AT_ONCE = 4096


class Validator(NamedTuple):
    """One way to score any model on some tasks. Its methods run in float64."""

    tasks: Tasks
    splits: Splits
    by: By
    seed: int
    tolerance: float  # EM's
    points: Points | None = None  # that stand for the tasks, if they are scored by likelihood

    def score(self, model: Model, split: Split) -> Floats:
        """Return what each scored observation adds to its task's score."""
        table = data_of(self.tasks).table
        task, weights = table.task[split.scored], table.weights[split.scored]
        share = weights / np.bincount(table.task, table.weights)[task]
        training = with_features(model, tasks_of(data_of(self.tasks).only(split.fitted)))
        if self.splits.over == "rows":
            return self._of_rows(model, training, split) * (
                share if self.by == "error" else weights
            )

        fold = self._fit(model, training)
        if self.splits.over == "time":
            fold = fold._replace(
                fold_estimate=fold.fold_estimate.forward_through(fold.read(split.scored))
            )
        if self.by == "error":
            return -share * self._errors(fold, split.scored)
        return share * fold.evidence(self.points or fold.read(split.scored), task)

    def engine(self, model: Model) -> Engine:
        return MAP() if isinstance(model.prior, JointSparse) else EM(tolerance=self.tolerance)

    def _of_rows(self, model: Model, training: Tasks, split: Split) -> Floats:
        fit = model.fit(training, self.engine(model), self.seed, progress=False)
        held = state_of(fit).reader.mapped(data_of(self.tasks).table.only(split.scored))
        y, likelihood = state_of(fit).coded_response(held), state_of(fit).likelihood

        def statistic(eta: NormalMixture, given: RowContext, rows: slice) -> Floats:
            if self.by == "error":
                return -_loss(likelihood, state_of(fit).classes, eta, given, y[rows])
            return likelihood.log_predictive(eta, given, y[rows])

        return per_row(state_of(fit).task_index, held, "prior", statistic)[held.kept]

    def _fit(self, model: Model, training: Tasks) -> "_Fold":
        engine, bound = EM(tolerance=self.tolerance), bind(model, training)
        problem = gram_problem(bound, engine)
        settings = EMSettings(True, BOUND, engine.max_steps, engine.tolerance)
        joint, values, state, ascent, _ = find_mode(settings, problem, self.seed, False)
        if ascent.stop_reason != StopReason.CONVERGED:
            warn(f"EM did not converge ({ascent.stop_reason}).")
        gram = problem.observed.with_sites(state.gram)
        room = max(int(split.scored.sum()) for split in self.splits.each())
        fold_estimate = FoldEstimate(joint, values, gram, state.responsibilities)
        return _Fold(fold_estimate, data_of(self.tasks).table, training, bound.classes, room)

    def _errors(self, fold: "_Fold", scored: Mask) -> Floats:
        """Predict each held-out task's rows from its other rows (thesis 8.7)."""
        errors, count = np.zeros(len(scored)), self.splits.folds
        for index in range(count):
            if (own := scored & (self.splits.turn % count == index)).any():
                errors[own] = fold.losses(scored & ~own, own)
        return errors[scored]


class _Fold(NamedTuple):
    """A fold's estimate, and how it reads the observations of other tasks."""

    fold_estimate: FoldEstimate
    whole: Table
    training: Tasks
    classes: Classes
    room: int  # for as many rows as any fold scores, so that all share a compilation

    def read(self, chosen: Mask) -> Responses:
        joint, (table, y) = self.fold_estimate.joint, self._table(chosen)
        return Responses.of(joint, lay_out(table, y, joint.units, compiled=True, room=self.room))

    def evidence(self, held_out_data: HeldOutData, task: Indices) -> Floats:
        log, effective = self.fold_estimate.evidence(held_out_data)
        if effective[task].min() < FEWEST_EFFECTIVE:
            warn(
                "Some tasks' posteriors are so far from Gaussian that importance sampling may "
                "understate their evidence. Check the ranking with over='rows'."
            )
        return log[task]

    def losses(self, known: Mask, unknown: Mask) -> Floats:
        joint, (table, y) = self.fold_estimate.joint, self._table(unknown)
        marginals, common, params = self.fold_estimate.marginals(self.read(known))
        fixed, units, losses = Common(common[None], np.zeros((len(common), 0))), joint.units, []
        for start in range(0, len(y), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            task, design = table.task[rows], units.standard_design(table.design_of(rows))
            mean, variance, log_weights = marginals.predictor(fixed, design, task)
            mean = units.predictor_to_data(mean) + table.offset[rows]
            eta = NormalMixture(mean, variance * units.response**2, log_weights)
            trials = None if table.trials is None else table.trials[rows]
            given = RowContext(params, trials, marginals.local_stats[:, task])
            losses.append(_loss(joint.likelihood, self.classes, eta, given, y[rows]))
        return np.concatenate(losses)

    def _table(self, chosen: Mask) -> tuple[Table, Floats]:
        table = data_of(self.training).reader.mapped(self.whole.only(chosen))
        return table, self.fold_estimate.joint.likelihood.encode(
            table.y, self.classes, table.trials
        )


def _loss(
    likelihood: BaseLikelihood,
    classes: Classes,
    eta: NormalMixture,
    given: RowContext,
    y: Floats,
) -> Floats:
    """Return whether each of two classes is mistaken, or else the squared error."""
    mean = likelihood.predictive_mean(eta, given)
    y = likelihood.decode(y)
    if len(classes) == 2:
        low, high = likelihood.decode(np.arange(2.0))
        return (np.abs(mean - y) >= abs(high - low) / 2).astype(float)
    return ((mean if given.trials is None else mean * given.trials) - y) ** 2
