"""Replace the rows of the n × n form by summary rows, from which they cannot be worked out.

Dense, continuous rows are replaced by their principal axes, which give the same covariance. That
would not hide other rows: XᵀX shows the whole of any row that has a word of its own. Those are
replaced by the rough centres of groups of similar rows. The covariance is then corrected so that
each coefficient keeps its variance, and only the correlations are approximate.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mtl_ppl.data.columns import Design, Floats, as_dense
from mtl_ppl.data.exposure import row_hashes, singles_out_a_row
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.data.table import Mask
from mtl_ppl.solvers.wide.dual_covariance import Correction, DualCovariance, RowColumns
from mtl_ppl.solvers.wide.dual_form import RowForm
from mtl_ppl.solvers.wide.form import Columns, PosteriorCovariance, over
from mtl_ppl.solvers.wide.layout import TaskLayout, groups, in_use
from mtl_ppl.solvers.wide.term_covariance import TermColumns
from mtl_ppl.support.saving import FEWEST_ROWS

_LEAST_GROUP = 8
# A centre keeps so many binary digits, too few to tell which rows' values make it up.
_DIGITS = 4
_POWER_STEPS = 20
# To measure the error, one row in so many is held out, up to a limit.
_HOLD_OUT_EVERY, _MOST_HELD_OUT = 5, 100


class _Sites(NamedTuple):
    """Observations, as far as a covariance depends on them."""

    design: Design
    row: Indices
    task: Indices
    precision: Floats

    @classmethod
    def of(cls, spread: DualCovariance) -> "_Sites":
        """Return the observations of a covariance, with W found from A = (G + W⁻¹)⁻¹."""
        precisions = []
        for task, view in spread.views.items():
            G, A = spread.blocks[task].kernel(spread.prior.own_of(task)), view.middle
            precisions.append(np.diagonal(np.linalg.solve(np.eye(len(A)) - A @ G, A)))
        rows = [view.rows for view in spread.views.values()]
        task_of_row = np.repeat(list(spread.views), list(map(len, rows)))
        precision = np.maximum(np.concatenate(precisions), 0.0)
        return cls(spread.columns.whole.design, np.concatenate(rows), task_of_row, precision)

    @property
    def shares_rows(self) -> bool:
        return bool(np.bincount(self.row).max() > 1)

    def select(self, chosen: Indices) -> "_Sites":
        used, row = np.unique(self.row[chosen], return_inverse=True)
        return _Sites(self.design[used], row, self.task[chosen], self.precision[chosen])

    def covariance(self, like: DualCovariance) -> DualCovariance:
        """Return the covariance given these observations, under the prior of another."""
        zeros = np.zeros(len(self.row))
        observations = SparseRows(
            design=self.design,
            row=self.row,
            task=self.task,
            y=zeros,
            weights=zeros,
            offset=zeros,
            trials=None,
            num_tasks=len(like.prior.weights),
        )
        layout = TaskLayout(observations, like.columns.whole.slopes)
        spread = RowForm(layout, like.prior, self.precision).spread()
        assert isinstance(spread, DualCovariance)
        return spread


class Summariser(NamedTuple):
    """Summarises the rows of a fit's covariance, or of one that `adapt` made."""

    spread: DualCovariance
    columns: Columns  # those of the fit
    weights: Floats  # on those columns, for each task of `spread`
    intercept: int | None
    may_be_exact: bool  # False if the principal axes could give a row away for another reason

    def summarised(self, saved_columns: Columns | None) -> DualCovariance:
        """Return the covariance without its rows, given the columns that the file will have.

        They are None if this is the fit's covariance, and then come from its summary rows.
        """
        sites = _Sites.of(self.spread)
        axes = self._principal_axes(sites)
        summary = (axes or self._centres(sites)).covariance(self.spread)
        if saved_columns is None:
            scale = np.sqrt(over(self.columns.marginal, summary.columns.marginal))
            saved_columns = replace(summary.columns, scale=scale)
            summary = replace(summary, columns=saved_columns)
        is_rescaled = isinstance(saved_columns, RowColumns) and not np.allclose(
            saved_columns.marginal, replace(saved_columns, scale=1.0).marginal
        )
        if axes and not is_rescaled:
            shape = len(self.weights), sites.design.shape[1]
            unchanged = Correction(np.broadcast_to(1.0, shape), np.broadcast_to(0.0, shape))
            return replace(summary, correction=unchanged)
        used = in_use(sites.design)
        if isinstance(self.columns, RowColumns):
            used |= in_use(self.columns.whole.design)
        elif isinstance(self.columns, TermColumns):
            used |= self.columns.used
        marginal = self._marginal(self.spread, self.columns, used)
        excess = self._marginal(summary, saved_columns, used) - marginal
        return replace(summary, correction=Correction(marginal, excess))

    def typical_error(self, of_known_tasks: bool) -> float:
        """Return the median relative error in the sd of a new row's predictor.

        It is measured on held-out rows, with the covariance and its summary made from the rest.
        """
        sites = _Sites.of(self.spread)
        if self._principal_axes(sites):
            return 0.0
        distinct = np.unique(sites.row)
        count = min(-(-len(distinct) // _HOLD_OUT_EVERY), _MOST_HELD_OUT)
        is_held = np.isin(sites.row, np.random.default_rng(0).permutation(distinct)[:count])
        held, rest = (sites.select(np.flatnonzero(mask)) for mask in (is_held, ~is_held))
        exact = rest.covariance(self.spread)
        is_fitted = self.columns is self.spread.columns
        columns = exact.columns if is_fitted else self.columns
        trial = self._replace(spread=exact, columns=columns, may_be_exact=False)
        summary = trial.summarised(None if is_fitted else columns)
        pairs = (exact, columns), (summary, summary.columns if is_fitted else columns)
        return relative_error(*pairs, held, self.weights, of_known_tasks)

    def _marginal(self, spread: DualCovariance, columns: Columns, used: Mask) -> Floats:
        """Return each coefficient's variance, as tasks by terms."""
        num_tasks = len(self.weights)
        result = self.weights**2 @ columns.marginal + spread.prior.own_of(np.arange(num_tasks))
        units = sparse.eye_array(len(used), format="csr")[np.flatnonzero(used)]
        row, task = np.divmod(np.arange(used.sum() * num_tasks), num_tasks)
        variance = spread.variance(units, row, task, columns, self.weights)
        result[:, used] = variance.reshape(-1, num_tasks).T
        return result

    def _principal_axes(self, sites: _Sites) -> _Sites | None:
        """Return orthogonal rows with each task's XᵀWX, unless that would give rows away."""
        design, row, task, precision = sites
        if not self.may_be_exact or singles_out_a_row(design, row, task, len(self.weights)).any():
            return None
        by_task = groups(task)
        if not sites.shares_rows:
            axes = [principal_axes(design[row[own]], precision[own]) for _, own in by_task]
            task = np.repeat([k for k, _ in by_task], list(map(len, axes)))
            return _Sites(np.vstack(axes), np.arange(len(task)), task, np.ones(len(task)))
        # Two sums of the same rows under different weights would show those rows.
        _, first = by_task[0]
        if not all(
            np.array_equal(row[own], row[first]) and np.allclose(precision[own], precision[first])
            for _, own in by_task
        ):
            return None
        shared = principal_axes(design[row[first]], precision[first])
        place, row = np.indices((len(by_task), len(shared))).reshape(2, -1)
        return _Sites(shared, row, np.unique(task)[place], np.ones(len(row)))

    def _centres(self, sites: _Sites) -> _Sites:
        """Return the centre of each group of similar rows, with the precision of them all."""
        design, row, task, precision = sites
        prior, num_tasks = self.spread.prior, len(self.weights)
        kernel = self.spread.columns.whole.kernel(prior.own.mean(axis=0) + prior.shared.sum(axis=0))
        row_sets = [np.unique(row)] if sites.shares_rows else [row[own] for _, own in groups(task)]
        members = [group for rows in row_sets for group in _similar_rows(kernel, rows)]
        group = np.zeros(design.shape[0], np.intp)
        for number, rows in enumerate(members):
            group[rows] = number
        # The intercept's column is 1, except in the mixed rows of a file of format 1.
        level = np.ones(len(group))
        if self.intercept is not None:
            level = as_dense(design[:, [self.intercept]])[:, 0]
        centres = [self._centre(design[rows], level[rows]) for rows in members]
        cells, cell = np.unique(group[row] * num_tasks + task, return_inverse=True)
        return _Sites(
            design=sparse.vstack(centres, format="csr"),
            row=cells // num_tasks,
            task=cells % num_tasks,
            precision=np.bincount(cell, precision * level[row] ** 2).astype(float),
        )

    def _centre(self, rows: Design, level: Floats) -> sparse.csr_array:
        """Return the rounded mean of the rows, in the columns that three different ones have."""
        _, distinct = np.unique(row_hashes(rows), return_index=True)
        is_common = (rows[distinct] != 0).sum(axis=0) >= FEWEST_ROWS
        if self.intercept is not None:
            is_common[self.intercept] = True
        fraction, exponent = np.frexp(is_common * (level @ rows) / (level @ level))
        return sparse.csr_array([np.ldexp(np.rint(fraction * 2**_DIGITS), exponent - _DIGITS)])


def relative_error(
    exact: tuple[PosteriorCovariance, Columns],
    summary: tuple[PosteriorCovariance, Columns],
    rows: _Sites | SparseRows,
    weights: Floats,
    of_known_tasks: bool,
) -> float:
    """Return the median relative error that a summary gives the sd of these rows' predictors."""

    def sd(spread: PosteriorCovariance, columns: Columns) -> Floats:
        if of_known_tasks:
            return np.sqrt(spread.variance(rows.design, rows.row, rows.task, columns, weights))
        of_columns = (weights**2).mean(axis=0) @ columns.variance(rows.design)
        return np.sqrt(of_columns + rows.design**2 @ spread.prior.own.mean(axis=0))

    truth = sd(*exact)
    return float(np.median(over(np.abs(sd(*summary) - truth), truth)))


def principal_axes(rows: Design, precision: Floats) -> Floats:
    """Return orthogonal rows with the same XᵀWX."""
    _, sizes, axes = np.linalg.svd(np.sqrt(precision)[:, None] * as_dense(rows), False)
    # The signs that LAPACK gives depend on the rows.
    signs = np.sign(axes[np.arange(len(axes)), np.abs(axes).argmax(axis=1)])
    return (sizes * signs)[:, None] * axes


def _similar_rows(kernel: Floats, rows: Indices) -> list[Indices]:
    """Split the rows along their first principal component, again and again, as 2-means would."""
    count = len(rows)
    if count < 2 * _LEAST_GROUP:
        return [rows]
    own = kernel[np.ix_(rows, rows)]
    score = np.random.default_rng(0).standard_normal(count)
    for _ in range(_POWER_STEPS):
        score = own @ (score - score.mean())
        score /= np.ptp(score) or 1.0
    order = np.argsort(score, kind="stable")
    least = max(_LEAST_GROUP, count // 10)
    cuts = np.arange(least, count - least + 1)
    sums = np.cumsum(score[order] - score.mean())[cuts - 1]
    halves = np.split(rows[order], [cuts[np.argmax(sums**2 / (cuts * (count - cuts)))]])
    return [group for half in halves for group in _similar_rows(kernel, half)]
