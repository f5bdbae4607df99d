"""Predict rows whose predictor the training rows bound on one side only.

If a cell has only zeros, the rows say that its predictor is very low, and not how low. A normal
approximation takes that doubt to be symmetric, so it gives weight to high values that the rows
rule out, and under a log link those decide the mean. Predictions therefore count only as much of
the doubt as a cell with one success and one failure would leave.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Table, Terms
from mtl_ppl.data.undetermined import Undetermined, moved
from mtl_ppl.posteriors.joint_draws import batches
from mtl_ppl.results.sources import Source
from mtl_ppl.results.task_index.base import PredictedRows, Predictor

MOST_SEPARATED_VARIANCE = 2.0


def predictor_of(
    predict: Callable[[Table], Predictor], undetermined: Undetermined, table: Table, terms: Terms
) -> Predictor:
    """Return `predict(table)`, with the variance of separated rows bounded."""
    predictor = predict(table)
    # Each row's nearest among those that are not separated has all the rest of its variance.
    nearest = None
    if (span := undetermined.unseparated) and (moves := span.moves(table.design, terms)).nnz:
        nearest = predict(replace(table, design=moved(table.design, moves)))
    elif not undetermined.separates_all:
        return predictor

    def of_rows(rows: slice) -> list[PredictedRows]:
        groups = predictor.of_rows(rows)
        if nearest is None:
            return [_bounded(group, 0.0) for group in groups]
        pairs = zip(groups, nearest.of_rows(rows), strict=True)
        return [_bounded(group, near.eta.variance) for group, near in pairs]

    return predictor._replace(of_rows=of_rows)


class Narrowing(NamedTuple):
    """Gives draws of rows' predictors, in standard units, the variance that predictions count."""

    centre: Floats
    factor: Floats

    def applied(self, eta: Floats) -> Floats:
        return self.centre + self.factor * (eta - self.centre)


def narrowing(source: Source, undetermined: Undetermined, table: Table) -> Narrowing | None:
    """Return the narrowing of a table's rows, or None if the fit has no separated ones."""
    if table.alternatives or not undetermined.is_separated:
        return None
    predict, terms = partial(source.predictor, asked="interval"), source.index.posterior.joint.terms
    full, bounded = predict(table), predictor_of(predict, undetermined, table, terms)
    result = Narrowing(np.zeros(len(table.task)), np.ones(len(table.task)))
    for rows in batches(len(table.task), full.values_per_row):
        for (places, eta, *_), narrow in zip(
            full.of_rows(rows), bounded.of_rows(rows), strict=True
        ):
            result.centre[places] = centre = eta.average(eta.mean)
            before, after = (
                x.average(x.variance + (x.mean - centre) ** 2) for x in (eta, narrow.eta)
            )
            result.factor[places] = np.sqrt(
                np.divide(after, before, np.ones(len(places)), where=before > 0)
            )
    return result


def _bounded(predicted: PredictedRows, rest: Floats | float) -> PredictedRows:
    variance = np.minimum(predicted.eta.variance, rest + MOST_SEPARATED_VARIANCE)
    return predicted._replace(eta=predicted.eta._replace(variance=variance))
