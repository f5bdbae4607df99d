"""Quantile residuals of the fitted rows.

A row's residual from its own posterior mean is too small, since the row has pulled that mean toward
itself. So the residuals are taken from one joint posterior draw. If the model is right, that draw
and the data are distributed as the truth and the data are, and the residuals are independent and
standard normal (Yuan and Johnson 2012), however few rows a task has.
"""

from dataclasses import replace

import numpy as np

from mtl_ppl.data.alternatives import Alternatives
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.undetermined import Undetermined
from mtl_ppl.likelihoods.base import normal_scores
from mtl_ppl.results.predictive_draws import DrawnRows
from mtl_ppl.results.sources import OwnTasks
from mtl_ppl.results.task_index.base import TaskIndex
from mtl_ppl.results.training_rows import TrainingRows


def quantile_residuals(
    index: TaskIndex, undetermined: Undetermined, rows: TrainingRows, rng: np.random.Generator
) -> list[Floats]:
    """Return the residuals of each batch of rows, laid out as it was given."""
    # One draw of the variances would scale all the residuals alike, and so they are plugged in.
    posterior = index.merged.posterior.plugged_in()
    source = OwnTasks(replace(index.merged, posterior=posterior))
    wanted = source.wanted_by(rows.tables)
    (draw,) = source.draws(wanted, 1, rng)
    residuals = []
    for table, y in rows.batches:
        drawn, sets = DrawnRows(source, undetermined, table, wanted), table.alternatives
        if sets is None:
            (eta,), likelihood = drawn.predictors(draw), posterior.joint.likelihood
            residuals.append(
                table.as_given(likelihood.quantile_residuals(eta, drawn.context(draw), y, rng))
            )
            continue
        (chances,) = drawn.values(draw, "mean", rng)
        if sets.num_classes:
            residuals.append(table.as_given(_of_classes(sets, chances, y, rng)))
        else:
            is_chosen = sets.is_chosen(y)
            below, mass = is_chosen * (1 - chances), np.where(is_chosen, chances, 1 - chances)
            residuals.append(table.alternatives_as_given(normal_scores(below, mass, rng)))
    return residuals


def _of_classes(sets: Alternatives, chances: Floats, y: Floats, rng: np.random.Generator) -> Floats:
    """Return a residual for each row, with the classes taken in the order of the results."""
    by_class, own = chances.reshape(-1, sets.num_classes), (np.arange(len(y)), y.astype(np.intp))
    return normal_scores(by_class.cumsum(axis=1)[own] - by_class[own], by_class[own], rng)
