"""Compare two fits' posteriors: was the quick one good enough, or did the prior matter?"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mtl_ppl.data.labels import Indices, kind_of, locate
from mtl_ppl.evaluation.comparison.marginals import Marginals, contrast, draws_of, population_draws
from mtl_ppl.evaluation.comparison.plot import draw_comparison
from mtl_ppl.evaluation.comparison.shared import Side, compare_shared, tabulate
from mtl_ppl.evaluation.comparison.verdict import Finding, pronounce
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.support.markup import Shown, Summary
from mtl_ppl.support.messages import counted, listing


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Shown):
    """How fit a differs from fit b. It prints as its verdict.

    Attributes:
        table: By task and term, `shift`, which is a's mean less b's in b's standard deviations,
            and `sd_ratio`, a's standard deviation over b's.
        shared: The same for the population terms and the shared quantities that both fits have,
            with `mean_a`, `mean_b`, and a `note` where a fit holds the quantity at a point.
        coverage: The probability that b gives to a's central 90% intervals, and its Monte Carlo
            `error`, averaged over the tasks' "coefficients" and over the "population" terms.
        agrees: Whether both coverages are within 3 points of 90%, and no coefficient or
            population term has shifted by over half a standard deviation, Monte Carlo error aside.
        verdict: What differs, by how much, and what to do.
    """

    table: pd.DataFrame
    shared: pd.DataFrame
    coverage: pd.DataFrame
    agrees: bool
    verdict: str
    _population: pd.DataFrame  # by term

    def _summary(self) -> Summary:
        return Summary(self.verdict.split("\n"))

    def plot(self, axes: Any = None) -> Any:
        """Draw each term's shifts and sd ratios, with a dot per task, and return the two axes.

        Args:
            axes: A pair of matplotlib axes to draw on. By default a new figure is made.
        """
        return draw_comparison(self.table, self._population, axes)


def compare_posteriors(a: Fit, b: Fit) -> Comparison:
    """Return how the posterior of `a` differs from that of `b`, the reference.

    The fits may come from any engines and priors. Tasks and terms are matched by label, and
    those that only one fit has are left out. `compare_posteriors(em_fit, nuts_fit)` asks whether
    empirical Bayes was good enough.
    """
    for name, fit in (("a", a), ("b", b)):
        if not isinstance(fit, Fit):
            raise TypeError(
                f"{name} must be a Fit, as model.fit(tasks) returns, not {type(fit).__name__}."
            )
        state_of(fit).require_coefficients("coefficients to compare")
    varying = [pd.Index(state_of(fit).reader.terms.varying, tupleize_cols=False) for fit in (a, b)]
    names = [pd.Index(state_of(fit).reader.terms.names, tupleize_cols=False) for fit in (a, b)]
    tasks, task_note = _in_both(
        "task", state_of(a).task_index.labels, state_of(b).task_index.labels
    )
    features, feature_note = _in_both("varying term", *varying)
    terms, term_note = _in_both("population term", *names)
    sides = [Side(fit, draws_of(fit), own) for fit, own in zip((a, b), tasks, strict=True)]

    coef, population = list(map(_coef, sides, features)), list(map(_population, sides, terms))
    by_term = names[0][terms[0]].rename("term")
    by_task = pd.MultiIndex.from_product(
        [state_of(a).task_index.labels[tasks[0]], varying[0][features[0]]], names=["task", "term"]
    )
    findings = [
        Finding.of("Tasks' coefficients", by_task, *coef),
        Finding.of("Population terms", by_term, *population),
    ]
    averages = tabulate([f"population[{term}]" for term in by_term], *_moments(population))
    shared = compare_shared(sides[0], sides[1], averages)
    notes = [note for note in (task_note, feature_note, term_note) if note]
    return Comparison(
        table=pd.DataFrame(contrast(*_moments(coef)), by_task),
        shared=shared.table,
        coverage=pd.DataFrame([each.coverage for each in findings], ["coefficients", "population"]),
        agrees=all(finding.agrees for finding in findings),
        verdict=pronounce(a, b, findings, shared, notes),
        _population=averages.set_axis(by_term),
    )


def _in_both(noun: str, ours: pd.Index, theirs: pd.Index) -> tuple[list[Indices], str]:
    """Return where each fit has the labels that both have, and a note of any others."""
    are_dates = kind_of(ours) == kind_of(theirs) == "dates"
    place = locate(ours, theirs) if are_dates else theirs.astype(object).get_indexer(ours)
    positions = [np.flatnonzero(place >= 0), place[place >= 0]]
    if not len(positions[0]):
        raise ValueError(
            f"The fits have no {noun} in common: a has {listing(ours, 3)}, and b has "
            f"{listing(theirs, 3)}. They are matched by label, so give both the same labels."
        )
    others = {"a": ours.delete(positions[0]), "b": theirs.delete(positions[1])}
    only = [f"only {fit} has {listing(labels, 4)}" for fit, labels in others.items() if len(labels)]
    note = f"This compares the {counted(len(positions[0]), noun)} in both fits; {'; '.join(only)}."
    return positions, note if only else ""


def _coef(side: Side, features: Indices) -> Marginals:
    cells = np.ix_(side.tasks, features)
    (mean, sd), draws = state_of(side.fit).posterior.coef, side.draws["coef"].values
    return Marginals.of(side.fit, mean[cells], sd[cells], draws[:, cells[0], cells[1]])


def _population(side: Side, terms: Indices) -> Marginals:
    mean, sd = state_of(side.fit).posterior.population
    draws = population_draws(side.fit, side.draws)
    return Marginals.of(side.fit, mean[terms], sd[terms], draws[:, terms])


def _moments(pair: list[Marginals]) -> list[Any]:
    return [moment for each in pair for moment in (each.mean, each.sd)]
