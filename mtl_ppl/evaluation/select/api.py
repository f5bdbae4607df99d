"""Let the data choose among the zoo's priors."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd

from mtl_ppl.binding import bind
from mtl_ppl.core.problem import Problem
from mtl_ppl.data.labels import kind_of
from mtl_ppl.data.tasks import Tasks, data_of
from mtl_ppl.engines.em.engine import EM
from mtl_ppl.engines.gram_problem import gram_problem
from mtl_ppl.engines.solver_choice import WIDE, choose_solver
from mtl_ppl.evaluation.select.candidates import Scope, search
from mtl_ppl.evaluation.select.entries import Entries
from mtl_ppl.evaluation.select.normality import least_gaussian
from mtl_ppl.evaluation.select.plot import draw_choice
from mtl_ppl.evaluation.validation.folds import By
from mtl_ppl.evaluation.validation.splits import Over
from mtl_ppl.evaluation.validation.trials import FEW_TASKS, check_settings, trial_for
from mtl_ppl.fit import Fit
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.model import Model, require_tasks
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.priors.zoo.evolving import Evolving
from mtl_ppl.priors.zoo.noisy import Noisy
from mtl_ppl.support.markup import Shown, Summary
from mtl_ppl.support.messages import counted, gathering, listing, progress_bar, warn

# EM's tolerance in the folds, in nats per row. It is far below any score's standard error.
_TOLERANCE = 1e-7
# Numbered tasks count as times if neighbours are alike by this many standard deviations.
_ALIKE = 2.5
_MEASURES = {"evidence": "log evidence", "likelihood": "log likelihood", "error": "negative error"}
_HELD_OUT = {"tasks": "held-out tasks", "rows": "held-out rows", "time": "later tasks"}


@dataclass(frozen=True, eq=False, repr=False)
class Choice(Shown):
    """What `select` found.

    Attributes:
        best: The chosen model, fitted to all the data by `EM()`.
        leaderboard: A row per candidate, named as it would be typed, highest `score` first.
            `difference` and `se` are as in `compare_models`. `parameters` counts what the prior
            learns, and `chosen` marks the candidate with the fewest among those within one
            standard error of the top. A baseline within two is chosen instead if it predicts the
            held-out rows with less error. `note` says so, and has any warning, or the error of a
            candidate that failed and has no score.
    """

    best: Fit
    leaderboard: pd.DataFrame
    _measure: str
    _plain: Model
    _tasks: Tasks

    def plot(self, axes: Any = None) -> Any:
        """Draw the leaderboard and a Q-Q plot of the tasks, and return that pair of axes.

        The Q-Q plot is along the direction in which the tasks are least Gaussian (Zhang 2006,
        Figure 7.2). Steps mean clusters and steep ends mean outliers or sparse sources. The band
        is what the same search finds among Gaussian tasks.
        """
        with gathering():  # the leaderboard has this model's warnings
            quantiles = least_gaussian(self._plain.fit(self._tasks, progress=False))
        return draw_choice(self.leaderboard, self._measure, quantiles, axes)

    def _summary(self) -> Summary:
        board = self.leaderboard
        table = board[["score", "difference", "se", "parameters"]].rename_axis(None)
        noted = int((board["note"] != "").sum())
        rest = f"See leaderboard['note'] for {counted(noted, 'candidate')}." if noted else ""
        return Summary([f"Chose {board['chosen'].idxmax()}, by {self._measure}"], table, rest)


def select(
    tasks: Tasks,
    likelihood: BaseLikelihood,
    folds: int = 5,
    by: By = "evidence",
    over: Over | None = None,
    *,
    seed: int = 0,
    progress: bool | None = None,
) -> Choice:
    """Cross-validate the zoo's scenarios and their sizes, and fit the simplest of the best.

    `Independent` and `Pooled` are among the candidates. A size grows for as long as it gains a
    standard error. If the labels are times, `Evolving` is a candidate too, and tasks are held out
    forward in time. Plain numbers count as times only if neighbouring tasks are alike and
    `Evolving` then wins. A candidate that fails is recorded, and the search goes on. The arguments
    are those of `cross_validate`.

    Returns:
        A result with the fit `best`, the frame `leaderboard`, and `plot()`.
    """
    require_tasks(tasks)
    check_settings(folds, by, over, seed)
    if tasks.num_tasks < 2:
        raise ValueError("There is one task, so there is no way of relating tasks to choose.")
    plain = Model(Noisy("diagonal"), likelihood)
    with jax.enable_x64(True), gathering():
        problem = bind(plain, tasks)
        is_wide = choose_solver(problem, EM()) is WIDE
        timings = [False] if is_wide else _timings(tasks, problem, over)
    many = tasks.num_tasks >= FEW_TASKS and data_of(tasks).table.row is None
    # With two classes the mean is the whole distribution, so evidence cannot favour a worse one.
    checks_errors = by != "error" and len(problem.classes) != 2

    with progress_bar("Select", None, progress, "fold") as bar:
        for timed in timings:
            forward = timed and (over == "tasks" or (over is None and many))
            trial = trial_for([plain], tasks, folds, by, "time" if forward else over, seed)
            entries = Entries(trial._replace(tolerance=_TOLERANCE), likelihood, bar, checks_errors)
            search(entries, Scope(tasks.num_tasks, tasks.num_features, is_wide, timed))
            board = entries.leaderboard()
            name = board["chosen"].idxmax()
            if not forward or isinstance(entries.candidates[name].prior, Evolving):
                break
        bar.set_postfix_str(f"chose {name}")
    best = Model(entries.candidates[name].prior, likelihood).fit(tasks, seed=seed, progress=False)
    for note in entries.marks[name].notes:
        warn(f"{name}: {note}")
    if len(failed := board.index[board["score"].isna()]):
        warn(f"These candidates failed; the leaderboard's note says why: {listing(failed)}.")
    measure = f"{_MEASURES[by]} of {_HELD_OUT[trial.splits.over]}"
    return Choice(best, board, measure, plain if is_wide else Model(Noisy(), likelihood), tasks)


def _timings(tasks: Tasks, problem: Problem, over: Over | None) -> list[bool]:
    """Return whether the labels are times: both answers, in the order to try, if in doubt."""
    labels = data_of(tasks).table.labels
    clock = data_of(tasks).context.facts(labels, ["time"]).clock
    if clock is None:
        return [False]
    if over == "time" or data_of(tasks).context.levels is not None or kind_of(labels) != "numbers":
        return [True]
    pilot = WarmStart(
        gram_problem(problem, EM()).gram, problem.spread, problem.joint.likelihood.exact
    )
    alike = _likeness(pilot.rough.deviations[np.argsort(clock.time)]) > _ALIKE
    return [True, False] if alike else [False]


def _likeness(deviations: Any) -> float:
    """Return how alike consecutive rows are, as a standard normal value in a random order."""
    products = deviations[1:].T @ deviations[:-1]
    spread = deviations.T @ deviations
    return float(np.trace(products) * np.sqrt(len(deviations) / ((spread**2).sum() + 1e-300)))
