"""The scores of the candidates that `select` has tried.

A costly candidate is scored one fold at a time, and is dropped once it is far behind `Noisy()`. It
could then be chosen only if `Noisy()` were passed over, and in that case its folds are finished.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from mtl_ppl.data.tasks import data_of
from mtl_ppl.evaluation.select.candidates import Candidate, Setting, name_of
from mtl_ppl.evaluation.validation.folds import Validator
from mtl_ppl.evaluation.validation.planning import require_fittable
from mtl_ppl.evaluation.validation.scores import Scores, rank_models, score_folds
from mtl_ppl.priors.zoo.noisy import Noisy

_NOISY = name_of(Noisy())
# A difference of this many standard errors is taken as settled, once so many tasks are scored.
_SETTLED, _FEWEST_TASKS = 4.0, 30
# A larger size is in vain if this many gains like its own would not catch up with `Noisy()`, even
# with two standard errors added to each.
_FURTHER_SIZES = 4


class _Lead(NamedTuple):
    """One candidate's score less another's, on the folds that both have."""

    difference: float
    se: float

    @property
    def in_standard_errors(self) -> float:
        return self.difference / (self.se or np.inf)


@dataclass
class Leaderboard:
    """The candidates tried so far, by name. Each has either scores or a failure."""

    validator: Validator
    setting: Setting
    bar: tqdm
    candidates: dict[str, Candidate] = field(default_factory=dict)
    scores: dict[str, Scores] = field(default_factory=dict)
    failures: dict[str, Exception] = field(default_factory=dict)
    # Those of the failures that were never fitted, since further grouping factors rule them out.
    left_out: set[str] = field(default_factory=set)

    def score(self, candidate: Candidate) -> None:
        """Cross-validate a candidate until it is hopeless, and record the result."""
        name = candidate.name
        self.candidates[name] = candidate
        try:
            if data_of(self.validator.tasks).table.groups:
                model = candidate.model(self.setting, for_folds=True)
                require_fittable(model, self.validator.tasks)
        except ValueError as error:
            self.failures[name] = error
            self.left_out.add(name)
            return
        self._add_fold(name)
        self._finish_unless_hopeless(name)

    def advantage(self, candidate: Candidate, rival: Candidate) -> float:
        """Return by how many standard errors the candidate beats the rival: -inf if it failed.

        It is 0 if the candidate is hopeless, and so would be the sizes after it.
        """
        name, rival_name = pair = candidate.name, rival.name
        while name not in self.failures and rival_name not in self.failures:
            lead = self._lead(name, rival_name)
            shortest = min(pair, key=lambda own: self.scores[own].num_folds)
            if not self._is_unfinished(shortest) or abs(lead.in_standard_errors) > _SETTLED:
                return lead.in_standard_errors
            if self._is_unfinished(name):
                most_gain = _FURTHER_SIZES * (lead.difference + 2 * lead.se)
                if most_gain < self._lead(_NOISY, name).difference:
                    return min(lead.in_standard_errors, 0.0)
            self._add_fold(shortest)
            self._finish_unless_hopeless(shortest)
        return -np.inf if name in self.failures else np.inf

    def in_order_of_preference(self) -> Iterator[str]:
        """Yield the simplest candidate within a standard error of the top, then so of the rest."""
        if not self.scores:
            raise next(iter(self.failures.values()))
        yielded: list[str] = []
        while remaining := {n: x for n, x in self._finished().items() if n not in yielded}:
            ranks = rank_models(self.validator, remaining)
            is_near = (-ranks["difference"] <= ranks["se"]) | (ranks.index == ranks.index[0])
            name = min(ranks.index[is_near], key=lambda name: self.candidates[name].num_parameters)
            yielded.append(name)
            yield name
            for dropped in self.candidates if name == _NOISY else ():
                while self._is_unfinished(dropped):
                    self._add_fold(dropped)

    def table(self) -> pd.DataFrame:
        """Return each candidate's score, size and note, best first."""
        table = rank_models(self.validator, self._finished())
        best, best_score = table.index[0], table["score"].iloc[0]
        notes = {name: " ".join(scores.warnings) for name, scores in self.scores.items()}
        for name in filter(self._is_unfinished, self.scores):
            # Its shortfall from `Noisy()` is known best, and that of `Noisy()` is from every fold.
            lead, noisy = self._lead(name, _NOISY), self._lead(_NOISY, best)
            difference = lead.difference + noisy.difference
            table.loc[name] = best_score + difference, difference, np.hypot(lead.se, noisy.se)
            notes[name] = (
                f"Dropped after {self.scores[name].num_folds} of {self.validator.splits.num_folds} "
                f"folds, {-lead.in_standard_errors:.0f} standard errors behind {_NOISY}. Its score "
                f"is estimated from that shortfall. {notes[name]}"
            ).strip()
        table = table.sort_values("score", ascending=False, kind="stable")
        table = table.reindex([*table.index, *self.failures])
        table["parameters"] = [self.candidates[name].num_parameters for name in table.index]
        for name, error in self.failures.items():
            cause = "Left out." if name in self.left_out else f"Failed. {type(error).__name__}:"
            notes[name] = f"{cause} {error}"
        return table.assign(note=pd.Series(notes))

    def _add_fold(self, name: str) -> None:
        self.bar.set_postfix_str(name, refresh=False)
        model = self.candidates[name].model(self.setting, for_folds=True)
        earlier = self.scores.get(name, Scores(np.zeros(()), []))
        fold = slice(earlier.num_folds, earlier.num_folds + 1)
        try:
            later = score_folds(self.validator, model, self.bar, fold)
        except Exception as error:  # one candidate's failure, of any kind, must not end the search
            self.failures[name] = error
            self.scores.pop(name, None)
        else:
            self.scores[name] = earlier.followed_by(later)

    def _finish_unless_hopeless(self, name: str) -> None:
        while self._is_unfinished(name) and not self._is_hopeless(name):
            self._add_fold(name)

    def _is_hopeless(self, name: str) -> bool:
        splits = self.validator.splits
        # Folds of whole tasks are alike, whereas the first of those in time has the least data.
        if not (
            self.candidates[name].is_costly and splits.over == "tasks" and _NOISY in self.scores
        ):
            return False
        task = data_of(self.validator.tasks).table.task
        scored = np.unique(task[(splits.fold >= 0) & (splits.fold < self.scores[name].num_folds)])
        return (
            len(scored) >= _FEWEST_TASKS and self._lead(_NOISY, name).in_standard_errors > _SETTLED
        )

    def _is_unfinished(self, name: str) -> bool:
        return name in self.scores and self.scores[name].num_folds < self.validator.splits.num_folds

    def _finished(self) -> dict[str, Scores]:
        return {name: own for name, own in self.scores.items() if not self._is_unfinished(name)}

    def _lead(self, name: str, rival: str) -> _Lead:
        pair = rank_models(self.validator, {name: self.scores[name], rival: self.scores[rival]})
        return _Lead(float(pair.at[name, "score"] - pair.at[rival, "score"]), pair["se"].max())
