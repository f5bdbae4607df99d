"""Fit one fold, and score the observations that it left out."""

from typing import Literal, NamedTuple

import numpy as np

from mtl_ppl.binding import bind, with_features
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.layout import lay_out
from mtl_ppl.data.table import Mask, Reader, Table
from mtl_ppl.data.tasks import Tasks, data_of
from mtl_ppl.engines.base import Engine
from mtl_ppl.engines.em.engine import EM
from mtl_ppl.engines.em.integration import bound_for, find_mode_by_any_bound
from mtl_ppl.engines.em.run import EMSettings
from mtl_ppl.engines.gram_problem import gram_problem
from mtl_ppl.engines.map.engine import MAP
from mtl_ppl.evaluation.validation.evidence import MIN_EFFECTIVE_SIZE, Evidence, FoldEstimate
from mtl_ppl.evaluation.validation.grouped.fold import GroupedFold
from mtl_ppl.evaluation.validation.held_out import HeldOutData, PointEstimates, Responses
from mtl_ppl.evaluation.validation.losses import Loss, row_errors, row_losses
from mtl_ppl.evaluation.validation.splits import Split, Splits
from mtl_ppl.fit import state_of
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.likelihoods.adaptive import NORMAL
from mtl_ppl.likelihoods.base import Classes, RowContext
from mtl_ppl.model import Model
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.marginals import Common
from mtl_ppl.priors.zoo.joint_sparse import JointSparse
from mtl_ppl.results.choices import joint_utilities, per_choice
from mtl_ppl.results.prediction import in_data_units
from mtl_ppl.results.task_index.base import Asked, PredictedRows
from mtl_ppl.support.messages import warn

By = Literal["evidence", "likelihood", "error"]

_ROWS_AT_ONCE = 4096


class Validator(NamedTuple):
    """Some tasks, their splits and a measure, by which any model can be scored.

    The caller of `score` has switched float64 on.
    """

    tasks: Tasks
    splits: Splits
    by: By
    seed: int
    tolerance: float  # EM's
    point_estimates: PointEstimates | None = None  # what is scored if `by` is "likelihood"
    loss: Loss | None = None  # over rows, what is scored in place of their log probability
    # Whether folds that hold out tasks are fitted by the normal bound, however few their events.
    is_screening: bool = False
    max_steps: int = EM.max_steps

    def score(self, model: Model, split: Split) -> Floats:
        """Return what each scored observation adds to its task's score."""
        table = data_of(self.tasks).table
        task = table.task[split.scored]
        weights = (split.scored_share * table.weights)[split.scored]
        of_task = np.bincount(table.task, table.weights * (self.splits.fold >= 0))
        fraction_of_task = weights / of_task[task]
        training = with_features(model, split.training(self.tasks))
        if not self.splits.holds_out_tasks:
            # A task's error is a mean over its rows, and its log probability is a sum.
            scores = self._score_rows(model, training, split)
            return scores * (fraction_of_task if self.by == "error" else weights)
        if table.groups:
            return fraction_of_task * self._score_beside_groups(model, training, split)

        fold = self._fit_fold(model, training)
        if self.splits.over == "time":
            later = fold.responses(split.scored)
            fold = fold._replace(estimate=fold.estimate.forward_through(later))
        if self.by == "error":
            return -fraction_of_task * self._losses_within_tasks(fold, split.scored)
        held_out = self.point_estimates or fold.responses(split.scored)
        return fraction_of_task * fold.log_evidence(held_out, task)

    @property
    def _em(self) -> EM:
        return EM(max_steps=self.max_steps, tolerance=self.tolerance)

    def _engine_for(self, model: Model) -> Engine:
        return MAP() if isinstance(model.prior, JointSparse) else self._em

    def _score_rows(self, model: Model, training: Tasks, split: Split) -> Floats:
        """Fit the training rows, and return the unweighted score of each held-out row."""
        state = state_of(model.fit(training, self._engine_for(model), self.seed, progress=False))
        held_out = state.reader.mapped(data_of(self.tasks).table.only(split.scored))
        y = state.coded_response(held_out)

        def statistic(eta: NormalMixture, context: RowContext, rows: Indices) -> Floats:
            if self.by == "error":
                return -row_errors(state.likelihood, state.classes, eta, context, y[rows])
            if self.loss:
                return -row_losses(self.loss, state.likelihood, eta, context, y[rows])
            return state.likelihood.log_predictive(eta, context, y[rows])

        # Beside further factors, a predictor's variance is worked out only if it is asked for.
        is_mean = self.by == "error" or self.loss == "squared error"
        asked: Asked = (
            "density" if held_out.groups and not (is_mean or state.classes) else "average"
        )
        return state.per_row(held_out, None, "prior", statistic, asked)[held_out.kept]

    def _score_beside_groups(self, model: Model, training: Tasks, split: Split) -> Floats:
        """Return each scored row's negative loss, or else the score of its task.

        Over time, every prior has seen all the earlier rows. Were that left to a chain, it would
        win merely by knowing more of the further effects.
        """
        table, time = data_of(self.tasks).table, self.splits.time
        fitted = GroupedFold.of(model, training, table, self._em, self.seed)
        time = np.zeros_like(table.task) if time is None else time
        scores, rng = np.zeros(len(time)), np.random.default_rng(self.seed)
        for index, now in enumerate(np.unique(time[split.scored])):
            fold, scored = (
                fitted.given(time < now) if index else fitted,
                split.scored & (time == now),
            )
            if self.by == "error":
                inner_fold = self.splits.shuffled_rank % self.splits.num_folds
                scores[scored] = -fold.losses(scored, inner_fold)
            elif self.point_estimates is not None:
                density = fold.density_of(self.point_estimates, scored)
                scores[scored] = _checked(density, table.task[scored])
            else:
                scores[scored] = _checked(fold.evidence(scored, rng), table.task[scored])
        return scores[split.scored]

    def _fit_fold(self, model: Model, training: Tasks) -> "_FittedFold":
        """Estimate the shared quantities alone. The fitted tasks' posteriors are not needed."""
        engine = self._em
        problem = bind(model, training)
        summarised = gram_problem(problem, engine)
        settings = EMSettings(
            hyperprior=True,
            bound=NORMAL if self.is_screening else bound_for(summarised),
            max_steps=engine.max_steps,
            tolerance=engine.tolerance,
        )
        mode, _ = find_mode_by_any_bound(settings, summarised, self.seed, progress=False)
        if mode.ascent.stop_reason != StopReason.CONVERGED:
            warn(f"EM did not converge ({mode.ascent.stop_reason}).")
        estimate = FoldEstimate(
            joint=mode.joint,
            values=mode.values,
            gram=summarised.observed.with_sites(mode.state.gram),
            responsibilities=mode.state.responsibilities,
        )
        return _FittedFold(
            estimate=estimate,
            table=data_of(self.tasks).table,
            reader=data_of(training).reader,
            classes=problem.classes,
            max_rows=max(int(split.scored.sum()) for split in self.splits.each()),
        )

    def _losses_within_tasks(self, fold: "_FittedFold", scored: Mask) -> Floats:
        """Return the loss of each scored row, predicted from its task's other rows (thesis 8.7)."""
        losses = np.zeros(len(scored))
        num_folds = self.splits.num_folds
        inner_fold = self.splits.shuffled_rank % num_folds
        for index in range(num_folds):
            predicted = scored & (inner_fold == index)
            if predicted.any():
                losses[predicted] = fold.losses(known=scored & ~predicted, predicted=predicted)
        return losses[scored]


def _checked(evidence: Evidence, task: Indices) -> Floats:
    """Return the log evidence of the tasks at these positions, with a warning if it is rough."""
    if evidence.effective_size[task].min() < MIN_EFFECTIVE_SIZE:
        warn(
            "Some tasks' posteriors are so far from Gaussian that importance sampling may "
            "understate their evidence. Check the ranking with over='rows'."
        )
    return np.asarray(evidence.log_evidence)[task]


class _FittedFold(NamedTuple):
    """A fold's estimate, and what it needs to read the observations of the held-out tasks."""

    estimate: FoldEstimate
    table: Table  # of all the tasks; the methods' masks choose among its observations
    reader: Reader  # of the training tasks, with any features that the prior made from them
    classes: Classes
    max_rows: int  # that any fold scores. All are padded to it, and so share one compilation.

    def responses(self, chosen: Mask) -> Responses:
        """Return the chosen observations, laid out for compiled code."""
        joint = self.estimate.joint
        table, y = self._read(chosen)
        num_common = len(joint.terms.common)
        rows = lay_out(
            table, y, joint.units, compiled=True, room=self.max_rows, num_common=num_common
        )
        return Responses.of(joint, rows)

    def log_evidence(self, held_out: HeldOutData, task: Indices) -> Floats:
        """Return the log evidence of the tasks at these positions."""
        return _checked(self.estimate.evidence(held_out), task)

    def losses(self, known: Mask, predicted: Mask) -> Floats:
        """Return the loss of each `predicted` observation, given the `known` ones."""
        joint = self.estimate.joint
        table, y = self._read(predicted)
        posterior = self.estimate.posterior(self.responses(known))
        # The common coefficients are held at the fold's estimate, with no uncertainty.
        common = Common(mean=posterior.common[None], root=np.zeros((len(posterior.common), 0)))
        if table.alternatives is not None:

            def of_design(rows: Indices, design: Floats) -> list[PredictedRows]:
                eta = posterior.tasks.predictor(common, design, table.task[rows])
                return [PredictedRows(rows, eta, np.zeros((1, 0, 0)), None)]

            def errors(eta: NormalMixture, context: RowContext, rows: Indices) -> Floats:
                return row_errors(joint.likelihood, self.classes, eta, context, y[rows])

            size = len(posterior.tasks.mean) * posterior.tasks.values_per_row
            return per_choice(
                table, joint_utilities(table, joint.units, of_design, size), errors, y
            )
        losses = []
        for start in range(0, len(y), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            task = table.task[rows]
            design = joint.units.standard_design(table.design_of(rows))
            standard_eta = posterior.tasks.predictor(common, design, task)
            eta = in_data_units(standard_eta, joint.units, table.offset[rows])
            context = RowContext(
                params=posterior.params,
                trials=None if table.trials is None else table.trials[rows],
                local_stats=posterior.tasks.local_stats[:, task],
            )
            losses.append(row_errors(joint.likelihood, self.classes, eta, context, y[rows]))
        return np.concatenate(losses)

    def _read(self, chosen: Mask) -> tuple[Table, Floats]:
        """Return the chosen observations, and their response as the likelihood codes it."""
        table = self.reader.mapped(self.table.only(chosen))
        likelihood = self.estimate.joint.likelihood
        return table, likelihood.encode(table.y, self.classes, table.trials)
