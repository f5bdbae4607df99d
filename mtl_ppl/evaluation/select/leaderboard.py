"""The scores of the candidates that `select` has tried, and the rule that picks one."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from mtl_ppl.evaluation.select.candidates import BASELINES, Candidate, name_of
from mtl_ppl.evaluation.validation.folds import Validator
from mtl_ppl.evaluation.validation.scores import Scores, rank_models, score_folds
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.model import Model


@dataclass
class Leaderboard:
    """The candidates tried so far, by name. Each has either scores or a failure."""

    validator: Validator
    likelihood: BaseLikelihood
    bar: tqdm
    checks_errors: bool  # whether a baseline near the top is also compared by prediction error
    candidates: dict[str, Candidate] = field(default_factory=dict)
    scores: dict[str, Scores] = field(default_factory=dict)
    failures: dict[str, Exception] = field(default_factory=dict)

    def score(self, candidate: Candidate) -> None:
        """Cross-validate a candidate, and record the result."""
        name = name_of(candidate.prior)
        self.candidates[name] = candidate
        self.bar.set_postfix_str(name, refresh=False)
        try:
            self.scores[name] = self._cross_validate(self.validator, name)
        except Exception as error:  # one candidate's failure, of any kind, must not end the search
            self.failures[name] = error

    def advantage(self, candidate: Candidate, rival: Candidate) -> float:
        """Return by how many standard errors the candidate beats the rival: -inf if it failed."""
        name, rival_name = name_of(candidate.prior), name_of(rival.prior)
        if name in self.failures:
            return -np.inf
        if rival_name in self.failures:
            return np.inf
        scores = {name: self.scores[name], rival_name: self.scores[rival_name]}
        pair = rank_models(self.validator, scores)
        difference = pair.at[name, "score"] - pair.at[rival_name, "score"]
        return float(difference / (pair["se"].max() or np.inf))

    def table(self) -> pd.DataFrame:
        """Choose a candidate, and return the frame that users see as `Choice.leaderboard`."""
        if not self.scores:
            raise next(iter(self.failures.values()))
        table = rank_models(self.validator, self.scores)
        table = table.reindex([*table.index, *self.failures])
        table["parameters"] = [self.candidates[name].num_parameters for name in table.index]
        notes = {name: list(scores.warnings) for name, scores in self.scores.items()}
        for name, error in self.failures.items():
            notes[name] = [f"Failed. {type(error).__name__}: {error}"]
        simplest = _near_the_top(table, standard_errors=1)["parameters"].idxmin()
        chosen = self._least_error(simplest, _near_the_top(table, standard_errors=2).index)
        if chosen != simplest:
            notes[chosen].append(f"It predicts held-out rows with less error than {simplest}.")
        table["chosen"] = table.index == chosen
        return table.assign(note=[" ".join(notes[name]) for name in table.index])

    def _least_error(self, favourite: str, near_the_top: pd.Index) -> str:
        """Return the favourite, unless a baseline near the top predicts with less error.

        A prior can use differences between tasks to imitate noise that the likelihood lacks, such
        as noise that depends on a feature. That raises the evidence, but raises the error too.
        """
        rivals = [name for name in map(name_of, BASELINES) if name in near_the_top]
        if not (self.checks_errors and rivals) or favourite in rivals:
            return favourite
        validator = self.validator._replace(by="error", point_estimates=None)
        scores = {name: self._cross_validate(validator, name) for name in [favourite, *rivals]}
        return rank_models(validator, scores).index[0]

    def _cross_validate(self, validator: Validator, name: str) -> Scores:
        candidate = self.candidates[name]
        model = Model(candidate.fold_prior or candidate.prior, self.likelihood)
        return score_folds(validator, model, self.bar)


def _near_the_top(table: pd.DataFrame, standard_errors: float) -> pd.DataFrame:
    return table[-table["difference"] <= standard_errors * table["se"]]
