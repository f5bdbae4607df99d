"""Fit one fold, and score the observations that it left out."""

from typing import Literal, NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.layout import lay_out
from mtl_ppl.data.table import Mask, Table
from mtl_ppl.data.tasks import Tasks
from mtl_ppl.engines.base import Engine
from mtl_ppl.engines.em.engine import EM
from mtl_ppl.engines.em.restarts import find_mode
from mtl_ppl.engines.em.run import Settings
from mtl_ppl.engines.map.engine import MAP
from mtl_ppl.evaluation.validation.evidence import BOUND, FEWEST_EFFECTIVE, Background
from mtl_ppl.evaluation.validation.held_out import Points, Responses, Testimony
from mtl_ppl.evaluation.validation.splits import Split, Splits
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.likelihoods.base import BaseLikelihood, Circumstances, Classes
from mtl_ppl.model import Model
from mtl_ppl.posteriors.marginals import Common
from mtl_ppl.posteriors.outcome import StopReason
from mtl_ppl.results.prediction import per_row
from mtl_ppl.support.messages import warn

By = Literal["evidence", "likelihood", "error"]

_ROWS_AT_ONCE = 4096


class Trial(NamedTuple):
    """One way to score any model on some tasks. Its methods run in float64."""

    tasks: Tasks
    splits: Splits
    by: By
    seed: int
    tolerance: float  # EM's
    points: Points | None = None  # that stand for the tasks, if they are scored by likelihood

    def score(self, model: Model, split: Split) -> Floats:
        """Return what each scored observation adds to its task's score."""
        table = self.tasks._table
        task, weights = table.task[split.scored], table.weights[split.scored]
        share = weights / np.bincount(table.task, table.weights)[task]
        training = model._prepared(self.tasks._only(split.fitted))
        if self.splits.over == "rows":
            return self._of_rows(model, training, split) * (
                share if self.by == "error" else weights
            )

        fold = self._fit(model, training)
        if self.splits.over == "time":
            fold = fold._replace(
                background=fold.background.forward_through(fold.read(split.scored))
            )
        if self.by == "error":
            return -share * self._errors(fold, split.scored)
        return share * fold.evidence(self.points or fold.read(split.scored), task)

    def engine(self, model: Model) -> Engine:
        return EM(tolerance=self.tolerance) if model.prior._penalty is None else MAP()

    def _of_rows(self, model: Model, training: Tasks, split: Split) -> Floats:
        fit = model.fit(training, self.engine(model), self.seed, progress=False)
        held = fit._reader.mapped(self.tasks._table.only(split.scored))
        y, likelihood = fit._response(held), fit._likelihood

        def statistic(eta: NormalMixture, given: Circumstances, rows: slice) -> Floats:
            if self.by == "error":
                return -_loss(likelihood, fit._classes, eta, given, y[rows])
            return likelihood.log_predictive(eta, given, y[rows])

        return per_row(fit._roster, held, "prior", statistic)[held.kept]

    def _fit(self, model: Model, training: Tasks) -> "_Fold":
        engine, wide = EM(tolerance=self.tolerance), model._wide_problem(training)
        problem = model._problem(training, engine, wide)
        settings = Settings(True, BOUND, engine.max_steps, engine.tolerance)
        joint, values, state, ascent, _ = find_mode(settings, problem, self.seed, False)
        if ascent.stop_reason != StopReason.CONVERGED:
            warn(f"EM did not converge ({ascent.stop_reason}).")
        gram = problem.observed.with_sites(state.gram)
        room = max(int(split.scored.sum()) for split in self.splits.each())
        background = Background(joint, values, gram, state.shares)
        return _Fold(background, self.tasks._table, training, wide.classes, room)

    def _errors(self, fold: "_Fold", scored: Mask) -> Floats:
        """Predict each held-out task's rows from its other rows (thesis 8.7)."""
        errors, count = np.zeros(len(scored)), self.splits.folds
        for index in range(count):
            if (own := scored & (self.splits.turn % count == index)).any():
                errors[own] = fold.losses(scored & ~own, own)
        return errors[scored]


class _Fold(NamedTuple):
    """A fold's estimate, and how it reads the observations of other tasks."""

    background: Background
    whole: Table
    training: Tasks
    classes: Classes
    room: int  # for as many rows as any fold scores, so that all share a compilation

    def read(self, chosen: Mask) -> Responses:
        joint, (table, y) = self.background.joint, self._table(chosen)
        return Responses.of(joint, lay_out(table, y, joint.units, compiled=True, room=self.room))

    def evidence(self, testimony: Testimony, task: Indices) -> Floats:
        log, effective = self.background.evidence(testimony)
        if effective[task].min() < FEWEST_EFFECTIVE:
            warn(
                "Some tasks' posteriors are so far from Gaussian that importance sampling may "
                "understate their evidence. Check the ranking with over='rows'."
            )
        return log[task]

    def losses(self, known: Mask, unknown: Mask) -> Floats:
        joint, (table, y) = self.background.joint, self._table(unknown)
        beliefs, common, params = self.background.beliefs(self.read(known))
        fixed, units, losses = Common(common[None], np.zeros((len(common), 0))), joint.units, []
        for start in range(0, len(y), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            task, design = table.task[rows], units.standard_design(table.design_of(rows))
            mean, variance, log_weights = beliefs.predictor(fixed, design, task)
            mean = units.predictor_to_data(mean) + table.offset[rows]
            eta = NormalMixture(mean, variance * units.response**2, log_weights)
            trials = None if table.trials is None else table.trials[rows]
            given = Circumstances(params, trials, beliefs.tally[:, task])
            losses.append(_loss(joint.likelihood, self.classes, eta, given, y[rows]))
        return np.concatenate(losses)

    def _table(self, chosen: Mask) -> tuple[Table, Floats]:
        table = self.training._reader.mapped(self.whole.only(chosen))
        return table, self.background.joint.likelihood.encode(table.y, self.classes, table.trials)


def _loss(
    likelihood: BaseLikelihood,
    classes: Classes,
    eta: NormalMixture,
    given: Circumstances,
    y: Floats,
) -> Floats:
    """Return whether each of two classes is mistaken, or else the squared error."""
    mean = likelihood.predictive_mean(eta, given)
    y = likelihood.decode(y)
    if len(classes) == 2:
        low, high = likelihood.decode(np.arange(2.0))
        return (np.abs(mean - y) >= abs(high - low) / 2).astype(float)
    return ((mean if given.trials is None else mean * given.trials) - y) ** 2
