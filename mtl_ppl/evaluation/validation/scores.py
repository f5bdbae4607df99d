"""Run a model through every fold, and tabulate the scores by task or by model."""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

import jax
import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.tasks import data_of
from mtl_ppl.evaluation.validation.folds import Validator
from mtl_ppl.model import Model
from mtl_ppl.support.messages import gathering

Name = TypeVar("Name", bound=Hashable)


class Scores(NamedTuple):
    """The result of cross-validating one model, in all the folds or in some."""

    by_observation: Floats  # what each adds to its task's score; 0 if it was not held out
    warnings_by_fold: list[list[str]]

    @property
    def num_folds(self) -> int:
        return len(self.warnings_by_fold)

    @property
    def warnings(self) -> list[str]:
        """Each distinct warning, with the number of folds that gave it."""
        counts = Counter(message for own in self.warnings_by_fold for message in dict.fromkeys(own))
        return [f"In {n} of {self.num_folds} folds: {message}" for message, n in counts.items()]

    def followed_by(self, later: "Scores") -> "Scores":
        """Return the scores of these folds and the later ones."""
        return Scores(
            self.by_observation + later.by_observation,
            self.warnings_by_fold + later.warnings_by_fold,
        )


def score_folds(
    validator: Validator, model: Model, bar: tqdm, folds: slice = slice(None)
) -> Scores:
    """Fit and score each of these folds, and advance the progress bar after each."""
    by_observation, warnings_by_fold = np.zeros(validator.tasks.num_rows), []
    for split in validator.splits.each()[folds]:
        with jax.enable_x64(True), gathering() as messages:
            by_observation[split.scored] += validator.score(model, split)
        warnings_by_fold.append(list(messages))
        bar.update()
    if np.isnan(by_observation).any():
        raise FloatingPointError(
            f"Some held-out scores of {model} are not numbers. Check that its prior and "
            "likelihood have a density for all of the data."
        )
    return Scores(by_observation, warnings_by_fold)


def scores_by_task(validator: Validator, scores: Scores) -> pd.DataFrame:
    """Return the score of each task that was held out, and its fold if it was held out whole."""
    task = data_of(validator.tasks).table.task
    _, first_of_task = np.unique(task, return_index=True)
    frame = pd.DataFrame(
        {"score": np.bincount(task, scores.by_observation)}, validator.tasks.labels
    )
    if validator.splits.holds_out_tasks:
        frame["fold"] = validator.splits.fold[first_of_task]
    return frame[np.bincount(task, validator.splits.fold >= 0) > 0]


def rank_models(validator: Validator, scores: Mapping[Name, Scores]) -> pd.DataFrame:
    """Return the models' mean scores, best first, and each one's paired difference from the best.

    The standard error of a difference treats what was held out as independent: tasks, rows, or
    the times of a further grouping factor. If some model has only the first few folds, those
    alone count.
    """
    table = data_of(validator.tasks).table
    num_folds = min(each.num_folds for each in scores.values())
    scored = (validator.splits.fold >= 0) & (validator.splits.fold < num_folds)
    if validator.splits.holds_out_tasks:
        sampling_unit, copies = table.task, None
    elif validator.splits.time is not None:
        sampling_unit, copies = validator.splits.time, None
    elif table.row is not None:
        sampling_unit, copies = table.row, None
    else:
        sampling_unit, copies = np.arange(len(table.task)), validator.splits.copies
    _, sampling_unit = np.unique(sampling_unit[scored], return_inverse=True)
    num_scored_tasks = len(set(table.task[scored]))

    # Models by sampling units: what each unit adds to the model's mean score per task.
    totals = [np.bincount(sampling_unit, each.by_observation[scored]) for each in scores.values()]
    contributions = np.array(totals) / num_scored_tasks
    means = contributions.sum(axis=1)
    differences = contributions - contributions[means.argmax()]
    columns = {
        "score": means,
        "difference": means - means.max(),
        "se": standard_error(differences, copies),
    }
    names = pd.Index(list(scores), name="model", tupleize_cols=False)
    return pd.DataFrame(columns, names).sort_values("score", ascending=False, kind="stable")


def standard_error(terms: Floats, copies: Indices | None = None) -> Floats:
    """Return the standard error of a sum of independent terms, which are on the last axis.

    A term may itself be the sum of several `copies` of an observation.
    """
    counts = np.ones(terms.shape[-1]) if copies is None else copies
    deviations = terms / counts - terms.sum(axis=-1, keepdims=True) / counts.sum()
    return np.sqrt(deviations**2 @ counts * counts.sum() / (counts.sum() - 1))
