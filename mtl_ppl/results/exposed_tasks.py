"""Find the tasks of a fit whose posteriors would give a training row away."""

from typing import NamedTuple

import numpy as np

from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats, as_dense
from mtl_ppl.data.exposure import informative, singles_out_a_row
from mtl_ppl.data.labels import Indices, locate
from mtl_ppl.data.table import Mask
from mtl_ppl.likelihoods.softmax import DiscreteChoice
from mtl_ppl.posteriors.base import GramPosterior, Posterior
from mtl_ppl.results.task_index.base import TaskIndex
from mtl_ppl.results.training_rows import TrainingRows
from mtl_ppl.solvers.penalised.fitting import Selection
from mtl_ppl.solvers.penalised.saving import has_summaries
from mtl_ppl.solvers.wide import saving
from mtl_ppl.solvers.wide.layout import groups
from mtl_ppl.support.saving import FEWEST_ROWS

_ROUNDING = 1e-9


class Exposure(NamedTuple):
    """Each mask has an entry per task."""

    is_small: Mask  # it has only one or two rows
    singles_out: Mask  # it is larger, but its summary shows one of its rows
    num_rows: Indices  # estimated, if a file left the rows out
    # It has the only row that `adapt` has added to the fitted tasks.
    has_added_row: Mask | bool = False

    @property
    def tasks(self) -> Mask:
        return self.is_small | self.singles_out | self.has_added_row


def exposure_of(index: TaskIndex, rows: TrainingRows) -> Exposure:
    """Return which tasks give a row away.

    The shared quantities balance the rows that were fitted, so the coefficients show a single row
    that was added since. Leaving its task out hides it among that task's other rows.
    """
    exposure = _of_summaries(index, rows)
    if num_changed(index, rows, exposure) != 1:
        return exposure
    has_row = np.zeros(len(index.labels), dtype=bool)
    has_row[rows.added_to(index.labels[: index.num_fitted]).task] = True
    return exposure._replace(has_added_row=has_row & (exposure.num_rows > FEWEST_ROWS))


def num_changed(index: TaskIndex, rows: TrainingRows, exposure: Exposure) -> int:
    """Return the number of rows that the fitted tasks have gained, or that a file leaves out."""
    fitted = slice(index.num_fitted)
    num_dropped = int(exposure.num_rows[fitted][exposure.tasks[fitted]].sum())
    return rows.num_changed + num_dropped + rows.added_to(index.labels[fitted]).num_rows


def _of_summaries(index: TaskIndex, rows: TrainingRows) -> Exposure:
    """Return which tasks have a summary that shows a row.

    The gram solver's summaries have the varying terms, and the penalised solver's have all terms.
    """
    posterior, num_tasks = index.posterior, len(index.labels)
    terms = posterior.joint.terms
    num_terms = len(terms.varying if isinstance(posterior, GramPosterior) else terms.names)
    num_terms //= terms.num_classes
    is_small, singles_out = np.zeros((2, num_tasks), dtype=bool)
    num_rows = np.zeros(num_tasks, np.intp)
    if rows.batches:
        num_rows = np.bincount(rows.task(index.labels), minlength=num_tasks)
        observations = informative(rows.as_given().observations(index.labels))
        is_choice = isinstance(posterior.joint.likelihood, DiscreteChoice)
        sizes = np.bincount(observations.task, observations.y if is_choice else None, num_tasks)
        is_small = (sizes > 0) & (sizes < FEWEST_ROWS)
        if _has_task_summaries(posterior):
            design = observations.design[:, :num_terms]
            singles_out = singles_out_a_row(design, observations.row, observations.task, num_tasks)
    if rows.sizes_left_out:
        estimate = _from_summaries(posterior, len(rows))
        if rows.screened is None:
            # Unless the file had rows from `adapt`, the tasks after the fitted ones came later.
            known = (np.arange(num_tasks) < index.num_fitted) | (len(rows.sizes_left_out) > 1)
        else:
            # Its tasks are large enough, but a later row may be alone in its level.
            known = locate(index.labels, rows.screened) >= 0
            estimate = estimate._replace(
                is_small=np.zeros_like(known), singles_out=estimate.singles_out & (num_rows > 0)
            )
        is_small = np.where(known, estimate.is_small, is_small)
        singles_out = np.where(known, estimate.singles_out, singles_out)
        num_rows = np.where(known, estimate.num_rows, num_rows)
    return Exposure(is_small, singles_out & ~is_small, num_rows)


def _has_task_summaries(posterior: Posterior) -> bool:
    if isinstance(posterior, Selection):
        return has_summaries(posterior)
    return isinstance(posterior, GramPosterior)


def _from_summaries(posterior: Posterior, total_rows: int) -> Exposure:
    """Estimate the exposure without the rows, from each task's share of the total weight."""
    if isinstance(posterior, saving.WideFit):
        return _from_weights(saving.task_weights(posterior), total_rows)
    if isinstance(posterior, GramPosterior):
        grams = np.asarray(posterior.sufficient_stats.tasks.square[0])
    else:
        assert isinstance(posterior, Selection)
        if not has_summaries(posterior):
            return _from_weights(np.zeros(len(posterior.mean)), total_rows)
        grams = _grams_of(posterior)
    size = grams.shape[1]
    constant = _constant(posterior.joint, size)
    weights = constant @ grams @ constant if constant.any() else np.einsum("kff->k", grams)
    estimate = _from_weights(weights, total_rows)
    is_small = estimate.is_small
    if not np.isclose(weights.sum(), total_rows):  # then the weights are not numbers of rows
        rank = np.linalg.matrix_rank(grams, hermitian=True, rtol=_ROUNDING)
        is_small = (rank < FEWEST_ROWS) & (is_small | ((rank > 0) & (rank < size)))
    singles_out = np.zeros(len(grams), dtype=bool)
    if constant.any() and len(grams):
        counts = _level_weights(grams, posterior.joint) * total_rows / weights.sum()
        singles_out = ((counts > _ROUNDING * total_rows) & (counts < 1.5)).any(axis=1)
    return Exposure(is_small, singles_out & ~is_small, estimate.num_rows)


def _from_weights(weights: Floats, total_rows: int) -> Exposure:
    num_rows = np.rint(weights * total_rows / (weights.sum() or 1.0)).astype(np.intp)
    is_small = (weights > 0) & (num_rows < FEWEST_ROWS)
    return Exposure(is_small, np.zeros_like(is_small), num_rows)


def _grams_of(posterior: Selection) -> Floats:
    observations = posterior.observations
    size = observations.design.shape[1]
    grams = np.zeros((observations.num_tasks, size, size))
    for task, own in groups(observations.task):
        rows = as_dense(observations.design[observations.row[own]])
        grams[task] = rows.T * observations.weights[own] @ rows
    return grams


def dummy_columns(grams: Floats, joint: Joint) -> Indices:
    """Return the columns of these tasks' XᵀX that hold only 0 and 1, in the data's units."""
    columns = _data_columns(joint, grams.shape[1])
    total = columns @ grams.sum(axis=0)
    sums = total @ _constant(joint, grams.shape[1])
    return np.flatnonzero(np.isclose((total * columns).sum(axis=1), sums))


def _constant(joint: Joint, size: int) -> Floats:
    """Return the combination of the first columns that is 1 in every row, or else zeros."""
    return np.isin(np.arange(size), joint.terms.varying_constant).astype(float)


def _data_columns(joint: Joint, size: int) -> Floats:
    """Return each of the data's first columns as a combination of the standard ones."""
    units = joint.units.coefficients.part(slice(size))
    scales = np.diag(joint.units.response / units.gain)
    return scales + np.outer(units.centre, _constant(joint, size))


def _level_weights(grams: Floats, joint: Joint) -> Floats:
    """Return each task's weight in each level of the dummy columns, as tasks by levels.

    The levels include a dummy's complement, and the reference level of a factor's columns.
    """
    columns, constant = _data_columns(joint, grams.shape[1]), _constant(joint, grams.shape[1])
    products = columns @ grams.sum(axis=0) @ columns.T
    dummies = dummy_columns(grams, joint)
    factors: list[list[int]] = []
    for dummy in dummies.tolist():
        if factors and products[dummy, factors[-1]].sum() <= _ROUNDING * products[dummy, dummy]:
            factors[-1].append(dummy)
        else:
            factors.append([dummy])
    references = [constant - columns[factor].sum(axis=0) for factor in factors]
    levels = np.vstack([columns[dummies], constant - columns[dummies], *references])
    return grams @ constant @ levels.T
