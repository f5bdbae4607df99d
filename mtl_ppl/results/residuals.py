"""Quantile residuals of the fitted rows.

A row's residual from its own posterior mean is too small, since the row has pulled that mean toward
itself. So the residuals are taken from one joint posterior draw. If the model is right, that draw
and the data are distributed as the truth and the data are, and the residuals are independent and
standard normal (Yuan and Johnson 2012), however few rows a task has. They are also independent of
that draw's expected responses, though not of their posterior means.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mtl_ppl.data.alternatives import Alternatives
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Table
from mtl_ppl.data.undetermined import Undetermined
from mtl_ppl.likelihoods.base import BaseLikelihood, RowContext, normal_scores
from mtl_ppl.results.predictive_draws import DrawnRows
from mtl_ppl.results.sources import OwnTasks
from mtl_ppl.results.task_index.base import TaskIndex
from mtl_ppl.results.training_rows import TrainingRows


class DrawnBatch(NamedTuple):
    """A batch of fitted rows under one posterior draw. Results are in the table's own order."""

    table: Table
    y: Floats  # as the likelihood codes it
    likelihood: BaseLikelihood
    predictor: Floats
    context: RowContext
    mean: Floats  # the expected response, or each alternative's or class's probability

    def residuals(self, rng: np.random.Generator) -> Floats:
        """Return a residual for each observation, or for each alternative of a choice."""
        if (sets := self.table.alternatives) is None:
            return self.likelihood.quantile_residuals(self.predictor, self.context, self.y, rng)
        if sets.num_classes:
            return _of_classes(sets, self.mean, self.y, rng)
        is_chosen, chances = sets.is_chosen(self.y), self.mean
        below, mass = is_chosen * (1 - chances), np.where(is_chosen, chances, 1 - chances)
        return normal_scores(below, mass, rng)


def under_one_draw(
    index: TaskIndex, undetermined: Undetermined, rows: TrainingRows, rng: np.random.Generator
) -> Iterator[DrawnBatch]:
    """Yield each batch of rows, all under the same draw."""
    # One draw of the variances would scale all the residuals alike, and so they are plugged in.
    posterior = index.merged.posterior.plugged_in()
    source = OwnTasks(replace(index.merged, posterior=posterior))
    wanted = source.wanted_by(rows.tables)
    (draw,) = source.draws(wanted, 1, rng)
    for table, y in rows.batches:
        drawn = DrawnRows(source, undetermined, table, wanted)
        (eta,), (mean,) = drawn.predictors(draw), drawn.values(draw, "mean", rng)
        yield DrawnBatch(table, y, posterior.joint.likelihood, eta, drawn.context(draw), mean)


def quantile_residuals(
    index: TaskIndex, undetermined: Undetermined, rows: TrainingRows, rng: np.random.Generator
) -> list[Floats]:
    """Return the residuals of each batch of rows, laid out as it was given."""
    residuals = []
    for batch in under_one_draw(index, undetermined, rows, rng):
        table, sets = batch.table, batch.table.alternatives
        lay_out = table.as_given if sets and sets.num_classes else table.laid_out
        residuals.append(lay_out(batch.residuals(rng)))
    return residuals


def _of_classes(sets: Alternatives, chances: Floats, y: Floats, rng: np.random.Generator) -> Floats:
    """Return a residual for each row, with the classes taken in the order of the results."""
    by_class, own = chances.reshape(-1, sets.num_classes), (np.arange(len(y)), y.astype(np.intp))
    return normal_scores(by_class.cumsum(axis=1)[own] - by_class[own], by_class[own], rng)
