"""The rows of `Fit.summary` that a printed fit has room for."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mtl_ppl.data.labels import Indices
from mtl_ppl.results.estimates import Estimates, Quantity
from mtl_ppl.results.top_features import feature_sizes
from mtl_ppl.support.markup import Summary
from mtl_ppl.support.messages import counted

_LEVEL = 0.9
_MOST_TERMS, _MOST_FEATURES, _MOST_CLUSTERS = 20, 10, 6
# A quantity with more entries than the first is cut short, and with more than the second left out.
_MOST_ENTRIES, _MOST_UNRANKED = 24, 100
_MOST_CORRELATIONS = 15
_LEAST_WEIGHT = 0.02  # of a cluster that is shown, among more than fit


class Printed(NamedTuple):
    """Some rows of the table, and how many were left out."""

    labels: list[str]
    values: np.ndarray  # rows by mean, sd, lower and upper
    num_hidden: int
    is_ranked: bool  # whether the varying terms are only the largest

    @classmethod
    def of(cls, estimates: Estimates) -> "Printed":
        terms, population = estimates.axes.terms, estimates.population(_LEVEL)
        total = len(population) + sum(own.estimate.size for own in estimates.quantities)
        places = _heaviest_clusters(estimates.quantities)
        is_ranked = len(terms.varying) > _MOST_TERMS and not terms.mapped
        if is_ranked:
            ranked = np.array(terms.inputs)[np.argsort(-feature_sizes(estimates.index.posterior))]
            places["feature"] = np.append(terms.intercepts[:1], ranked[:_MOST_FEATURES]).astype(int)
            names = [*(terms.varying[place] for place in places["feature"]), *terms.common]
            rows = population.index.get_indexer(pd.Index(names, dtype=object, tupleize_cols=False))
            population = population.iloc[rows[rows >= 0]]
        parts = [population.head(_MOST_TERMS)]
        for quantity in (own.select(places) for own in estimates.quantities):
            if quantity.estimate.size <= _most_entries(quantity):
                parts.append(estimates.rows_of(quantity, _LEVEL).head(_MOST_ENTRIES))
        table = pd.concat(parts)[["mean", "sd", "lower", "upper"]]
        return cls(list(map(str, table.index)), table.to_numpy(), total - len(table), is_ranked)

    def summary(self, heading: list[str], notes: list[str]) -> Summary:
        table = pd.DataFrame(self.values, self.labels, ["mean", "sd", "5%", "95%"])
        table = table.dropna(axis=1, how="all").map(lambda x: "" if np.isnan(x) else f"{x:.4g}")
        rest = []
        if self.is_ranked:
            rest.append("The varying terms shown are the largest in standard units.")
        if self.num_hidden:
            rest.append(f"summary() has {counted(self.num_hidden, 'more row')}.")
        return Summary(heading, None if table.empty else table, " ".join(rest), notes)


def _most_entries(quantity: Quantity) -> int:
    """Return the size of the largest such quantity that is shown at all."""
    if not quantity.is_correlation:
        return _MOST_UNRANKED
    return _MOST_CORRELATIONS if quantity.factor or "drift" in quantity.name else 0


def _heaviest_clusters(quantities: list[Quantity]) -> dict[str, Indices]:
    """Return the clusters to show, if a mixture has too many."""
    for name, weights, *_ in quantities:
        if name == "weights" and weights.ndim == 1 and len(weights) > _MOST_CLUSTERS:
            order = np.argsort(-weights.values, kind="stable")[:_MOST_CLUSTERS]
            return {str(weights.dims[0]): order[weights.values[order] >= _LEAST_WEIGHT]}
    return {}
