"""Decide how some models are validated, run their folds, and compare what they scored."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, get_args

import jax
import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from mtl_ppl.binding import bind, with_features
from mtl_ppl.core.analysis import analyse
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.tasks import Tasks, data_of
from mtl_ppl.engines.em.engine import EM
from mtl_ppl.engines.gram_problem import gram_problem
from mtl_ppl.engines.solver_choice import WIDE, choose_solver
from mtl_ppl.evaluation.validation.folds import By, Validator
from mtl_ppl.evaluation.validation.held_out import Points
from mtl_ppl.evaluation.validation.splits import Over, Splits
from mtl_ppl.model import Model
from mtl_ppl.priors.zoo.independent import Independent
from mtl_ppl.priors.zoo.joint_sparse import JointSparse
from mtl_ppl.support.messages import gathering, require_choice, require_whole
from mtl_ppl.support.refusals import no_task_scores

# With fewer tasks than this, a fold's few say too little of a new task, and rows are held out.
FEW_TASKS = 20
_TOLERANCE = 1e-10


class Nature(NamedTuple):
    """What decides how a model can be validated."""

    scores_tasks: bool
    follows_time: bool
    has_coef: bool
    is_wide: bool = False

    @classmethod
    def of(cls, model: Model, tasks: Tasks) -> "Nature":
        """Examine a model, and refuse it if it cannot be fitted to these tasks."""
        with jax.enable_x64(True), gathering():  # the folds will say the same
            problem = bind(model, with_features(model, tasks))
            has_coef = not problem.joint.terms.mapped
            is_wide = choose_solver(problem, EM()) is WIDE
            if is_wide or isinstance(model.prior, JointSparse):
                return cls(
                    scores_tasks=False, follows_time=False, has_coef=has_coef, is_wide=is_wide
                )
            analysis = analyse(gram_problem(problem, EM()).joint)
        return cls(analysis.extends, analysis.coupled and "time" in analysis.reads, has_coef)


def usual_split(tasks: Tasks, natures: Iterable[Nature]) -> Over:
    """Return what is held out if the user does not say."""
    natures = list(natures)
    if data_of(tasks).table.row is not None or not all(own.scores_tasks for own in natures):
        return "rows"
    if any(own.follows_time for own in natures):
        return "time"
    return "rows" if tasks.num_tasks < FEW_TASKS else "tasks"


def check_settings(folds: int, by: By, over: Over | None, seed: int) -> None:
    require_whole("folds", folds, 2)
    require_whole("seed", seed, 0)
    require_choice("by", by, get_args(By))
    require_choice("over", over, (None, *get_args(Over)))
    if by == "likelihood" and over == "rows":
        raise ValueError(
            "by='likelihood' scores a whole task's coefficients, so it cannot go over rows. For "
            "the likelihood of held-out rows, use by='evidence'."
        )


def trial_for(
    models: list[Model], tasks: Tasks, folds: int, by: By, over: Over | None, seed: int
) -> Validator:
    """Return the trial that suits all of these models."""
    check_settings(folds, by, over, seed)
    natures = [Nature.of(model, tasks) for model in models]
    over = over or ("tasks" if by == "likelihood" else usual_split(tasks, natures))
    if over == "tasks" and any(own.follows_time for own in natures):
        over = "time"
    for model, nature in zip(models, natures, strict=True):
        if over != "rows" and not nature.scores_tasks:
            raise no_task_scores(model.prior, nature.is_wide)
        if by == "likelihood" and not nature.has_coef:
            raise ValueError(
                f"by='likelihood' scores coefficients, which {model.prior} does not have. Use "
                "by='evidence' or by='error'."
            )
    trial = Validator(tasks, Splits.of(tasks, over, folds, seed), by, seed, _TOLERANCE)
    if by != "likelihood":
        return trial
    alone = Model(Independent(), models[0].likelihood).fit(tasks, progress=False)
    return trial._replace(points=Points(alone.coef.to_numpy()))


class Marks(NamedTuple):
    """What one model scored."""

    parts: Floats  # what each observation adds to its task's score; 0 if it is never held out
    notes: list[str]  # the folds' warnings


def run(trial: Validator, model: Model, bar: tqdm) -> Marks:
    """Fit and score each fold."""
    parts, heard = np.zeros(trial.tasks.num_rows), Counter[str]()
    for split in trial.splits.each():
        with jax.enable_x64(True), gathering() as messages:
            parts[split.scored] = trial.score(model, split)
        heard.update(dict.fromkeys(messages, 1))
        bar.update()
    if np.isnan(parts).any():
        raise FloatingPointError(
            f"Some held-out scores of {model} are not numbers. Check that its prior and "
            "likelihood have a density for all of the data."
        )
    return Marks(
        parts, [f"In {n} of {trial.splits.folds} folds: {text}" for text, n in heard.items()]
    )


def by_task(trial: Validator, marks: Marks) -> pd.DataFrame:
    """Return the score of each task that was held out, and any fold that it was in."""
    table, fold = data_of(trial.tasks).table, trial.splits.fold
    columns: dict[str, Any] = {"score": np.bincount(table.task, marks.parts)}
    folds = fold[np.unique(table.task, return_index=True)[1]]
    if trial.splits.over != "rows":
        columns["fold"] = folds
    return pd.DataFrame(columns, trial.tasks.labels)[folds >= 0]


def at_modes(trial: Validator, marks: Mapping[Hashable, Marks]) -> pd.DataFrame:
    """Return the mean scores, best first, and each one's paired difference from the best."""
    table, scored = data_of(trial.tasks).table, trial.splits.fold >= 0
    unit = table.task
    if trial.splits.over == "rows":
        unit = np.arange(len(unit)) if table.row is None else table.row
    unit, count = np.unique(unit[scored], return_inverse=True)[1], len(set(table.task[scored]))
    parts = np.array([np.bincount(unit, own.parts[scored]) for own in marks.values()]) / count
    scores = parts.sum(axis=1)
    gaps = parts - parts[scores.argmax()]
    columns = {
        "score": scores,
        "difference": scores - scores.max(),
        "se": np.sqrt(gaps.shape[1] * gaps.var(axis=1, ddof=1)),
    }
    names = pd.Index(list(marks), name="model", tupleize_cols=False)
    return pd.DataFrame(columns, names).sort_values("score", ascending=False, kind="stable")
