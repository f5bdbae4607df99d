"""Let the data choose among the zoo's priors."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd

from mtl_ppl.binding import bind, with_features
from mtl_ppl.core.problem import Problem
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import kind_of
from mtl_ppl.data.tasks import Tasks, data_of
from mtl_ppl.engines.em.engine import EM
from mtl_ppl.engines.gram_problem import gram_problem
from mtl_ppl.engines.solver_choice import WIDE, choose_solver
from mtl_ppl.evaluation.select.candidates import SearchLimits, Setting, search
from mtl_ppl.evaluation.select.leaderboard import Leaderboard
from mtl_ppl.evaluation.select.noise import noise_advice
from mtl_ppl.evaluation.select.normality import least_gaussian
from mtl_ppl.evaluation.select.plot import draw_choice
from mtl_ppl.evaluation.select.row_check import RowCheck
from mtl_ppl.evaluation.select.rule import Decision, decide
from mtl_ppl.evaluation.validation.folds import By, Validator
from mtl_ppl.evaluation.validation.losses import loss_for
from mtl_ppl.evaluation.validation.planning import (
    MIN_TASKS_TO_HOLD_OUT,
    check_settings,
    require_fittable,
    validator_for,
)
from mtl_ppl.evaluation.validation.splits import Over, Splits
from mtl_ppl.fit import Fit
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.model import Model, require_tasks
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.priors.zoo.evolving import Evolving
from mtl_ppl.priors.zoo.noisy import Noisy
from mtl_ppl.support.markup import Shown, Summary
from mtl_ppl.support.messages import counted, gathering, listing, progress_bar, warn

if TYPE_CHECKING:
    from mtl_ppl.evaluation.drawing import AxesPair

# EM's tolerance in the folds, in nats per row. It is far below any score's standard error.
_EM_TOLERANCE = 1e-7
# Beside further factors a step is costly, and a prior that suits the tasks badly may never settle.
_MAX_STEPS_BESIDE_GROUPS = 400
# Numeric labels may be times if the serial correlation of the tasks has at least this z-score.
_MIN_SERIAL_Z = 2.5
_LINE_WIDTH = 100
_MEASURES = {"evidence": "log evidence", "likelihood": "log likelihood", "error": "negative error"}
_HELD_OUT = {"tasks": "held-out tasks", "rows": "held-out rows", "time": "later tasks"}


@dataclass(frozen=True, eq=False, repr=False)
class Choice(Shown):
    """What `select` found.

    Attributes:
        best: The chosen model, fitted to all the data by `EM()`.
        leaderboard: A row per candidate, highest `score` first. Each is named as it would be typed,
            except "varying intercepts", which is `Noisy("isotropic")` with `slope_scale` at 0.0001.
            `difference` and `se` are as in `compare_models`. `parameters` counts what the prior
            learns. For the few candidates that were checked on held-out rows, `loss` is their mean
            loss there, and `excess` is the percentage by which it is above the reference's, with
            the standard error `excess_se`. `chosen` marks one row. `note` says why a candidate was
            passed over or dropped, and has any warning, or why one failed or was left out and has
            no score.
        noise: How the noise departs from the likelihood and what to try instead, or None.
    """

    best: Fit
    leaderboard: pd.DataFrame
    noise: str | None
    _measure: str  # what the scores are, in words
    _loss: str
    _decision: Decision
    _gaussian_model: Model  # whose fit the Q-Q plot examines
    _tasks: Tasks

    def plot(self, axes: AxesPair | None = None) -> AxesPair:
        """Draw the leaderboard and a Q-Q plot of the tasks, and return that pair of axes.

        The Q-Q plot is along the direction in which the tasks are least Gaussian (Zhang 2006,
        Figure 7.2). Steps mean clusters and steep ends mean outliers or sparse sources. The band
        is what the same search finds among Gaussian tasks.
        """
        with gathering():  # the leaderboard already has this model's warnings
            quantiles = least_gaussian(self._gaussian_model.fit(self._tasks, progress=False))
        passed_over = list(self._decision.passed_over)
        return draw_choice(self.leaderboard, passed_over, self._measure, quantiles, axes)

    def _summary(self) -> Summary:
        board, decision = self.leaderboard, self._decision
        table = board[["score", "difference", "se", "parameters"]].rename_axis(None)
        title, notes = f"Chose {decision.chosen}, by {self._measure}", []
        if decision.reference is None:
            notes.append(f"The {self._loss} of held-out rows could not be computed.")
        else:
            title += f", checked by {self._loss} on held-out rows"
            cells = {name: str(excess) for name, excess in decision.excesses.items()}
            cells[decision.reference] = "reference"
            table[self._loss] = [cells.get(name, "") for name in table.index]
        if decision.passed_over:
            favourite, reason = next(iter(decision.passed_over.items()))
            notes.append(f"The scores favour {favourite}. {reason}")
        if self.noise:
            notes.append(self.noise)
        num_noted = int((board["note"] != "").sum())
        rest = ""
        if num_noted:
            rest = f"See leaderboard['note'] for {counted(num_noted, 'candidate')}."
        return Summary([title], table, rest, [textwrap.fill(note, _LINE_WIDTH) for note in notes])


def select(
    tasks: Tasks,
    likelihood: BaseLikelihood,
    folds: int = 5,
    by: By = "evidence",
    over: Over | None = None,
    *,
    groups: Mapping[str, Prior | Callable[[Space], dist.Distribution]] | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Choice:
    """Cross-validate the zoo's scenarios and their sizes, and fit the simplest of the best.

    The candidates include three baselines: `Independent`, `Pooled`, and tasks that differ only in
    their intercepts. A size grows for as long as it gains a standard error. If the labels are
    times, `Evolving` is a candidate too, and tasks are held out forward in time. Plain numbers
    count as times only if neighbouring tasks are alike and `Evolving` then wins. A candidate that
    fails is recorded, and the search goes on. A costly one that is far behind `Noisy()` is dropped
    before its last fold.

    The choice must also predict held-out rows, by squared error, log loss or deviance. Unless a
    candidate is shown to be at most 2% worse there than a reference, it is passed over for the
    next. The reference is `Noisy()`, or a baseline that predicts better.

    Only the tasks' prior is chosen. `groups` gives any further grouping factor its prior, as in
    `Model`, and a candidate that cannot be fitted beside those is left out. The other arguments
    are those of `cross_validate`.

    Returns:
        A result with the fit `best`, the frame `leaderboard`, advice on the `noise`, and `plot()`.
    """
    require_tasks(tasks)
    check_settings(folds, by, over, seed)
    if tasks.num_tasks < 2:
        raise ValueError("There is one task, so there is no way of relating tasks to choose.")
    # Every solver can fit this model, so it serves to check the data and to choose the splits.
    diagonal_model = Model(Noisy("diagonal"), likelihood, groups=groups)
    setting = Setting(likelihood, diagonal_model.groups)
    if data_of(tasks).table.groups:
        require_fittable(diagonal_model, tasks)
    with jax.enable_x64(True), gathering():
        problem = bind(diagonal_model, with_features(diagonal_model, tasks))
        is_wide = choose_solver(problem, EM()) is WIDE
        time_hypotheses = (
            [False] if is_wide else _time_hypotheses(diagonal_model, tasks, problem, over)
        )
    is_multi_output = data_of(tasks).table.row is not None
    has_many_tasks = tasks.num_tasks >= MIN_TASKS_TO_HOLD_OUT and not is_multi_output
    holds_out_tasks = over == "tasks" or (over is None and has_many_tasks)
    max_steps = _MAX_STEPS_BESIDE_GROUPS if problem.groups else EM.max_steps
    num_rows = min(tasks.num_rows, data_of(tasks).table.design.shape[0])
    row_validator = Validator(
        tasks=tasks,
        splits=Splits.of(tasks, "rows", min(folds, num_rows), seed),
        by="evidence",
        seed=seed,
        tolerance=_EM_TOLERANCE,
        max_steps=max_steps,
        loss=loss_for(likelihood, problem.classes, problem.y),
    )

    with progress_bar("Select", None, progress, "fold") as bar:
        check = RowCheck(row_validator, setting, bar)
        for labels_are_times in time_hypotheses:
            is_forward = labels_are_times and holds_out_tasks
            validator = validator_for(
                [diagonal_model], tasks, folds, by, "time" if is_forward else over, seed
            )._replace(tolerance=_EM_TOLERANCE, is_screening=True, max_steps=max_steps)
            leaderboard = Leaderboard(validator, setting, bar)
            limits = SearchLimits(
                num_tasks=tasks.num_tasks,
                num_features=len(problem.joint.terms.varying),
                intercept_varies=bool(problem.joint.terms.intercepts),
                is_wide=is_wide,
                labels_are_times=labels_are_times and validator.splits.time_factor is None,
            )
            search(leaderboard, limits)
            decision = decide(leaderboard, check)
            name = decision.chosen
            chosen = leaderboard.candidates[name]
            # If `Evolving` lost and the labels may not be times, search again as if they are not.
            if not is_forward or isinstance(chosen.prior, Evolving):
                break
        bar.set_postfix_str(f"chose {name}")
    best = chosen.model(setting).fit(tasks, seed=seed, progress=False)
    for message in leaderboard.scores[name].warnings:
        warn(f"{name}: {message}")
    table = _table(leaderboard, check, decision)
    if failed := [name for name in leaderboard.failures if name not in leaderboard.left_out]:
        warn(f"These candidates failed; the leaderboard's note says why: {listing(failed)}.")
    return Choice(
        best=best,
        leaderboard=table,
        noise=noise_advice(best, tasks, likelihood, is_wide),
        _measure=f"{_MEASURES[by]} of {_HELD_OUT[validator.splits.over]}",
        _loss=str(row_validator.loss),
        _decision=decision,
        _gaussian_model=diagonal_model if is_wide else setting.model(Noisy()),
        _tasks=tasks,
    )


def _table(leaderboard: Leaderboard, check: RowCheck, decision: Decision) -> pd.DataFrame:
    """Return the frame that users see as `Choice.leaderboard`."""
    table = leaderboard.table()
    notes = table.pop("note")
    excesses = decision.excesses.items()
    return table.assign(
        loss=[check.mean_loss(leaderboard.candidates[name]) for name in table.index],
        excess=pd.Series({name: excess.percent for name, excess in excesses}, dtype=float),
        excess_se=pd.Series({name: excess.se for name, excess in excesses}, dtype=float),
        chosen=table.index == decision.chosen,
        note=[
            f"{decision.passed_over.get(name, '')} {notes[name]}".strip() for name in table.index
        ],
    )


def _time_hypotheses(model: Model, tasks: Tasks, problem: Problem, over: Over | None) -> list[bool]:
    """Return whether the labels are times. If in doubt, return both answers in the order to try."""
    data = data_of(tasks)
    labels = data.table.labels
    clock = data.context.facts(labels, ["time"]).clock
    if clock is None:
        return [False]
    if over == "time" or data.context.levels is not None or kind_of(labels) != "numbers":
        return [True]
    # Plain numbers may be mere identifiers, so see whether neighbouring tasks are alike.
    deviations = _rough_deviations(model, tasks, problem)[np.argsort(clock.time)]
    return [True, False] if _serial_z_score(deviations) > _MIN_SERIAL_Z else [False]


def _rough_deviations(model: Model, tasks: Tasks, problem: Problem) -> Floats:
    """Return each task's coefficients less their average, in standard units."""
    if not problem.groups:
        gram = gram_problem(problem, EM()).gram
        return WarmStart(gram, problem.spread, problem.joint.likelihood.exact).rough.deviations
    # Classes that are numbered school by school are alike, until the schools' effects are fitted.
    coef = model.fit(tasks, EM(tolerance=_EM_TOLERANCE), progress=False).coef.to_numpy()
    units = problem.joint.units.coefficients.part(slice(tasks.num_features))
    return units.differences().to_standard(coef - coef.mean(axis=0))


def _serial_z_score(deviations: Floats) -> float:
    """Return the rows' lag-1 autocovariance, scaled to be standard normal under a random order."""
    lagged = deviations[1:].T @ deviations[:-1]
    scatter = deviations.T @ deviations
    return float(np.trace(lagged) * np.sqrt(len(deviations) / ((scatter**2).sum() + 1e-300)))
