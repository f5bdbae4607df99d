"""The scores of the candidates that `select` has tried, and the rule that picks one."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from mtl_ppl.evaluation.select.candidates import BASELINES, Candidate, name_of
from mtl_ppl.evaluation.validation.folds import Validator
from mtl_ppl.evaluation.validation.trials import Marks, at_modes, run
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.model import Model


@dataclass
class Entries:
    """The candidates so far, by name."""

    trial: Validator
    likelihood: BaseLikelihood
    bar: tqdm
    checks_errors: bool  # whether a close baseline gets a second test
    candidates: dict[Any, Candidate] = field(default_factory=dict)
    marks: dict[Any, Marks] = field(default_factory=dict)
    errors: dict[Any, Exception] = field(default_factory=dict)

    def enter(self, candidate: Candidate) -> None:
        name = name_of(candidate.prior)
        self.candidates[name] = candidate
        self.bar.set_postfix_str(name, refresh=False)
        try:
            self.marks[name] = self._run(self.trial, name)
        except Exception as error:  # whatever stops one candidate is recorded
            self.errors[name] = error

    def lead(self, candidate: Candidate, rival: Candidate) -> float:
        names = name_of(candidate.prior), name_of(rival.prior)
        if failed := self.errors.keys() & names:
            return -np.inf if names[0] in failed else np.inf
        pair = at_modes(self.trial, {name: self.marks[name] for name in names})
        ahead = pair.at[names[0], "score"] - pair.at[names[1], "score"]
        return float(ahead / (pair["se"].max() or np.inf))

    def leaderboard(self) -> pd.DataFrame:
        if not self.marks:
            raise next(iter(self.errors.values()))
        board = at_modes(self.trial, self.marks)
        board = board.reindex([*board.index, *self.errors])
        board["parameters"] = [self.candidates[name].parameters for name in board.index]
        notes = {name: list(marks.notes) for name, marks in self.marks.items()}
        notes |= {name: [f"Failed. {type(e).__name__}: {e}"] for name, e in self.errors.items()}
        simplest = _within(board, 1)["parameters"].idxmin()
        chosen = self._least_error(simplest, _within(board, 2).index)
        if chosen != simplest:
            notes[chosen].append(f"It predicts held-out rows with less error than {simplest}.")
        board["chosen"] = board.index == chosen
        return board.assign(note=[" ".join(notes[name]) for name in board.index])

    def _least_error(self, favourite: Any, close: pd.Index) -> Any:
        """Return the favourite, unless one of the close baselines predicts better.

        Differences between tasks can stand in for noise that the likelihood lacks, such as noise
        that depends on a feature. That raises the evidence, and the error too.
        """
        rivals = [name for name in map(name_of, BASELINES) if name in close]
        if not (self.checks_errors and rivals) or favourite in rivals:
            return favourite
        trial = self.trial._replace(by="error", points=None)
        marks = {name: self._run(trial, name) for name in [favourite, *rivals]}
        return at_modes(trial, marks).index[0]

    def _run(self, trial: Validator, name: Any) -> Marks:
        prior, _, stand_in = self.candidates[name]
        return run(trial, Model(stand_in or prior, self.likelihood), self.bar)


def _within(board: pd.DataFrame, errors: float) -> pd.DataFrame:
    return board[-board["difference"] <= errors * board["se"]]
