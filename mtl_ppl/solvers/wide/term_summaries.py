"""Rewrite the covariance of the terms × terms form so that no row can be worked out from it.

Dense, continuous rows are replaced by their principal axes, which give the same covariance. Those
would not hide other rows, as `row_summaries` explains, so a file then has only the variances.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.exposure import singles_out_a_row
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.solvers.wide.diagonal_form import DiagonalColumns, DiagonalCovariance
from mtl_ppl.solvers.wide.form import Columns, PosteriorCovariance, over
from mtl_ppl.solvers.wide.row_summaries import principal_axes, relative_error
from mtl_ppl.solvers.wide.term_covariance import TermCovariance
from mtl_ppl.solvers.wide.term_form import absorbed

_MOST_TRIAL_ROWS = 100


class TermSummariser(NamedTuple):
    """Summarises a fit's covariance, or one that `adapt` made."""

    spread: TermCovariance
    columns: Columns  # those of the fit
    weights: Floats  # on those columns, for each task of `spread`
    observations: SparseRows  # of the tasks of `spread`, unless a file left them out
    may_be_exact: bool  # False if the principal axes could give a row away for another reason

    def summarised(self, saved_columns: Columns | None) -> PosteriorCovariance:
        """Return the covariance without its rows. `saved_columns` is None if it is the fit's."""
        if not self._axes_hide_rows():
            return self._variances_only()
        spread = self.spread
        roots = {task: principal_axes(B, np.ones(len(B))) for task, B in spread.roots.items()}
        if saved_columns is not None:
            return replace(spread, roots=roots)
        # The columns' covariance, less the kept tasks' shares of it, would show any other tasks.
        used = spread.columns.used
        columns = absorbed(spread.prior._replace(weights=self.weights), used, roots).columns
        scale = np.sqrt(over(spread.columns.marginal, columns.marginal))[:, used]
        covariances = scale[:, :, None] * columns.covariances * scale[:, None]
        return replace(spread, columns=replace(columns, covariances=covariances), roots=roots)

    def typical_error(self, of_known_tasks: bool) -> float:
        """Return the median relative error in the sd of a new row's predictor.

        Each task's rows serve as new rows of the next task.
        """
        if not len(self.observations.y) or self._axes_hide_rows():
            return 0.0
        order = np.random.default_rng(0).permutation(len(self.observations.y))
        trial = self.observations.select(order[:_MOST_TRIAL_ROWS])
        trial = replace(trial, task=(trial.task + 1) % trial.num_tasks)
        summary = self._variances_only()
        saved_columns = summary.columns if self.columns is self.spread.columns else self.columns
        pairs = (self.spread, self.columns), (summary, saved_columns)
        return relative_error(*pairs, trial, self.weights, of_known_tasks)

    def _axes_hide_rows(self) -> bool:
        rows = self.observations
        if not self.may_be_exact:
            return False
        # Two sums of the same rows under different weights would show those rows.
        if rows.shared and not _are_equal(list(self.spread.roots.values())):
            return False
        return not singles_out_a_row(rows.design, rows.row, rows.task, rows.num_tasks).any()

    def _variances_only(self) -> DiagonalCovariance:
        prior, columns = self.spread.prior, self.spread.columns
        kept = np.ones((len(self.weights), len(columns.used)))
        for task, B in self.spread.roots.items():
            kept[task, columns.used] -= prior.own_of(task)[columns.used] * (B**2).sum(axis=0)
        precision = over(over(columns.prior, columns.marginal) - 1, columns.prior).clip(0)
        diagonal = DiagonalColumns(columns.prior, precision)
        return DiagonalCovariance(prior, diagonal, kept.clip(np.finfo(float).eps))


def _are_equal(roots: list[Floats]) -> bool:
    return all(B.shape == roots[0].shape and np.allclose(B, roots[0]) for B in roots)
