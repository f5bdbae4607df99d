"""Find the levels, of any grouping factor, whose posteriors would give a training row away."""

from typing import NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats, as_dense
from mtl_ppl.data.exposure import is_informative, singles_out_a_row
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.data.table import Mask, Table
from mtl_ppl.results.exposed_tasks import Exposure
from mtl_ppl.results.task_index.base import by_factor
from mtl_ppl.results.task_index.grouped import GroupedTaskIndex
from mtl_ppl.solvers.grouped.effects import sum_of_products
from mtl_ppl.support.saving import FEWEST_ROWS

_ROUNDING = 1e-9


class ExposedLevels(NamedTuple):
    """Of one factor."""

    exposure: Exposure  # as if its levels were the only tasks
    # A parent's effects are a weighted sum of its children's. So these would show exposed levels.
    gives_others_away: Mask
    is_spanned: Mask  # see `SavedLevels`
    num_changed: int  # the rows that its fitted levels have gained, or that a file leaves out

    @property
    def levels(self) -> Mask:
        return self.exposure.tasks | self.gives_others_away


class _Factor(NamedTuple):
    """The rows of a fit, as one factor sees them."""

    design: Floats  # of its varying terms
    level: Indices
    counts: Mask  # whether each row is informative
    is_saved: Mask  # whether each level also has rows that a file has left out
    is_spanned: Mask  # whether those span the varying terms

    def exposure(self, chosen: Mask) -> tuple[Mask, Mask]:
        """Return the levels that have few of the chosen rows, and those that single one out."""
        (rows,), count = np.nonzero(chosen & self.counts), len(self.is_saved)
        sizes = np.bincount(self.level[rows], minlength=count)
        singles_out = singles_out_a_row(self.design, rows, self.level[rows], count)
        return (sizes > 0) & (sizes < FEWEST_ROWS), singles_out


def exposed_levels(index: GroupedTaskIndex) -> list[ExposedLevels]:
    """Return which levels of each factor a file without the rows has to leave out."""
    table, rows = index.table, index.training_rows
    factors = [_factor_of(index, table, place) for place in range(len(index.factors))]
    added = [
        own.added_to(levels.labels[: levels.num_fitted]).task
        for own, levels in zip(
            [rows, *map(rows.by_group, index.groups)], index.factors, strict=True
        )
    ]

    def num_changed(place: int, exposure: Exposure, left_out: Mask) -> int:
        fitted = slice(index.factors[place].num_fitted)
        num_dropped = int(exposure.num_rows[fitted][left_out[fitted]].sum())
        return rows.num_changed + num_dropped + len(added[place])

    exposures = []
    for place, factor in enumerate(factors):
        exposure = _exposure_of(factor)
        if num_changed(place, exposure, exposure.tasks) == 1:  # see `exposure_of`
            has_row = np.isin(np.arange(len(factor.is_saved)), added[place])
            exposure = exposure._replace(has_added_row=has_row & (exposure.num_rows > FEWEST_ROWS))
        exposures.append(exposure)
    left_out = _with_relatives(index, table, factors, exposures)
    return [
        ExposedLevels(own, out & ~own.tasks, _is_spanned(factor), num_changed(place, own, out))
        for place, (factor, own, out) in enumerate(zip(factors, exposures, left_out, strict=True))
    ]


def _factor_of(index: GroupedTaskIndex, table: Table, place: int) -> _Factor:
    own = by_factor(table)[place]
    count, num_rows = len(own.labels), len(own.task)
    design = as_dense(own.design[:, : len(index.posterior.joints[place].terms.varying)])
    observations = SparseRows(
        design=np.hstack([as_dense(table.design), *(x.design for x in table.groups.values())]),
        row=np.arange(num_rows),
        task=own.task,
        y=index.training_rows.y,
        weights=table.weights,
        offset=table.offset,
        trials=table.trials,
        num_tasks=count,
    )
    is_saved, is_spanned = np.zeros((2, count), bool)
    if index.saved_levels:
        saved = index.saved_levels[place]
        is_saved[saved.position], is_spanned[saved.position] = True, saved.is_spanned
    return _Factor(design, own.task, is_informative(observations), is_saved, is_spanned)


def _exposure_of(factor: _Factor) -> Exposure:
    is_small, singles_out = factor.exposure(factor.counts)
    is_small &= ~factor.is_saved
    # All that is known of a saved level is that it was large enough.
    num_rows = np.bincount(factor.level, minlength=len(is_small)) + FEWEST_ROWS * factor.is_saved
    return Exposure(is_small, singles_out & ~is_small & ~factor.is_spanned, num_rows)


def _is_spanned(factor: _Factor) -> Mask:
    design = factor.design[factor.counts]
    design = design / np.maximum(np.abs(design).max(axis=0, initial=0), np.finfo(float).tiny)
    grams = sum_of_products(factor.level[factor.counts], design, design, len(factor.is_saved))
    ranks = np.linalg.matrix_rank(grams, hermitian=True, rtol=_ROUNDING)
    return factor.is_spanned | (ranks == design.shape[1])


def _with_relatives(
    index: GroupedTaskIndex, table: Table, factors: list[_Factor], exposures: list[Exposure]
) -> list[Mask]:
    """Return the exposed levels, and those that their effects could be worked out from.

    A parent is worked out from its children, so those go with it. The children that are left out
    of a parent are worked out in sum, so its smallest others go too until that sum shows no row.
    """
    left_out = [own.tasks.copy() for own in exposures]
    pairs = [
        (inner, outer, parent)
        for inner, parents in enumerate(index.parents(table))
        for outer, parent in parents.items()
    ]
    earlier = -1
    while (total := sum(own.sum() for own in left_out)) > earlier:
        earlier = total
        for inner, outer, parent in pairs:
            out, children = left_out[inner], factors[inner]
            out |= left_out[outer][parent]
            shows = np.logical_or(*factors[outer].exposure(out[children.level]))
            shows[parent[out & children.is_saved]] = False
            (others,) = np.nonzero(shows[parent] & ~out)
            others = others[np.argsort(exposures[inner].num_rows[others], kind="stable")]
            out[others[np.unique(parent[others], return_index=True)[1]]] = True
    return left_out
