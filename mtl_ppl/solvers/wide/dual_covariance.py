"""The posterior covariance of the n × n form. `dual_form` defines the symbols."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.kernels.products import Products
from mtl_ppl.solvers.wide.form import Columns, PosteriorCovariance, over
from mtl_ppl.solvers.wide.layout import RowSubset, covariance, groups
from mtl_ppl.support.concurrency import cached_property

_ENTRIES_AT_ONCE = 1 << 23
# A correction that would leave less of a predictor's variance than this has gone too far.
_LEAST_FRACTION = 0.25


@dataclass(frozen=True, eq=False)
class RowColumns(Columns):
    """The shared columns' covariance, each as diag(v) - diag(v) Xᵀ R X diag(v)."""

    whole: RowSubset  # X
    prior: Floats  # v, as columns by terms
    middles: list[Floats]  # R
    # If X holds summary rows, each entry of each column is multiplied by this.
    scale: Floats | float = 1.0

    @cached_property
    def _scaled_prior(self) -> Floats:
        """The covariance of each scaled entry with the unscaled one, under the prior."""
        return self.scale * self.prior

    def curvature_times(self, vectors: Floats) -> Floats:
        rows = zip(self.middles, vectors @ self.whole.design.T, strict=True)
        return np.array([R @ values for R, values in rows]) @ self.whole.design

    def information(self, by_slope: bool) -> Floats:
        """Return the diagonal of each column's curvature."""
        by_column = [self.whole.diagonal(R, by_slope) for R in self.middles]
        return np.reshape(by_column, self.prior.shape)

    @cached_property
    def marginal(self) -> Floats:
        return self.scale**2 * np.maximum(self.prior - self.prior**2 * self.information(True), 0.0)

    def cross_covariance(self, left: Design, right: Design) -> Floats:
        result = np.empty((len(self.prior), left.shape[0], right.shape[0]))
        variances = self.scale * self._scaled_prior
        for j, (v, R) in enumerate(zip(self._scaled_prior, self.middles, strict=True)):
            factors = (
                covariance(left, v, self.whole.design),
                R,
                covariance(self.whole.design, v, right),
            )
            result[j] = covariance(left, variances[j], right) - np.linalg.multi_dot(factors)
        return result

    def variance(self, design: Design) -> Floats:
        result = (self.scale * self._scaled_prior) @ (design**2).T
        for variance, v, R in zip(result, self._scaled_prior, self.middles, strict=True):
            cross = covariance(design, v, self.whole.design)
            variance -= ((cross @ R) * cross).sum(axis=1)
        return result

    def draw(self, number: int, rng: np.random.Generator) -> Floats:
        result = np.sqrt(self.prior) * rng.standard_normal((number, *self.prior.shape))
        for j, (v, R) in enumerate(zip(self.prior, self.middles, strict=True)):
            result[:, j] = _conditioned(self.whole, v, R, result[:, j], rng)
        return self.scale * result


class TaskDesign(NamedTuple):
    """One task's rows of the design, and their precision with its own layer integrated out."""

    rows: Indices
    middle: Floats  # A


class Correction(NamedTuple):
    """What makes a covariance of summary rows give each coefficient its true variance."""

    marginal: Floats  # the true variances, as tasks by terms
    excess: Floats  # those given the summary rows, less the true ones

    def applied(self, variance: Floats, design: Design, row: Indices, task: Indices) -> Floats:
        """Return the corrected variances of these observations' predictors."""
        squares = Products(design**2, row, task, len(self.marginal))
        least = np.minimum(_LEAST_FRACTION * variance, squares.forward(self.marginal))
        return np.maximum(variance - squares.forward(self.excess), least)


@dataclass(frozen=True, eq=False)
class DualCovariance(PosteriorCovariance):
    columns: RowColumns
    views: dict[int, TaskDesign]  # of the tasks that have rows
    correction: Correction | None = None  # set once summary rows have replaced the real ones

    @cached_property
    def blocks(self) -> dict[int, RowSubset]:
        """The rows of each task that has any."""
        blocks = self.columns.whole.subsets([view.rows for view in self.views.values()])
        return dict(zip(self.views, blocks, strict=True))

    def variance(
        self, design: Design, row: Indices, task: Indices, columns: Columns, weights: Floats
    ) -> Floats:
        fitted_design = self.columns.whole.design
        result = np.empty(len(row))
        sizes = (len(view.rows) for view in self.views.values())
        step = max(1, _ENTRIES_AT_ONCE // max(weights.shape[1] * fitted_design.shape[0], *sizes, 1))
        among_fitted: dict[RowSubset, Floats] = {}
        for chunk, chosen in groups(row // step):
            new = design[chunk * step : (chunk + 1) * step]
            local = row[chosen] - chunk * step
            column_variance = columns.variance(new)
            with_fitted = columns.cross_covariance(new, fitted_design)
            for k, of_task in groups(task[chosen]):
                rows = local[of_task]
                squares = weights[k] ** 2
                v = self.prior.own_of(k)
                total = new[rows] ** 2 @ v + squares @ column_variance[:, rows]
                if k in self.views:
                    block, view = self.blocks[k], self.views[k]
                    if block not in among_fitted:
                        among_fitted[block] = columns.cross_covariance(block.design, block.design)
                    cross = covariance(new[rows], v, block.design)
                    gain = cross @ view.middle
                    shared = np.tensordot(squares, with_fitted[:, rows[:, None], view.rows], 1)
                    back = gain @ np.tensordot(squares, among_fitted[block], 1)
                    total -= (gain * (cross + 2 * shared - back)).sum(axis=1)
                result[chosen[of_task]] = total
        result = np.maximum(result, 0.0)
        return self.correction.applied(result, design, row, task) if self.correction else result

    def of_tasks(self, tasks: Indices) -> "DualCovariance":
        views = {new: self.views[old] for new, old in enumerate(tasks) if old in self.views}
        correction = self.correction and Correction._make(each[tasks] for each in self.correction)
        return replace(self, prior=self._prior_of(tasks), views=views, correction=correction)

    def draw(self, centres: Floats, rng: np.random.Generator) -> Floats:
        result = centres + np.sqrt(self.prior.own) * rng.normal(size=centres.shape)
        for task, view in self.views.items():
            block, v = self.blocks[task], self.prior.own_of(task)
            result[:, task] = _conditioned(block, v, view.middle, result[:, task], rng)
        if self.correction:
            marginal, excess = self.correction
            result *= np.sqrt(np.maximum(over(marginal, marginal + excess), 0.0))
        return result


def _conditioned(
    block: RowSubset, v: Floats, middle: Floats, draws: Floats, rng: np.random.Generator
) -> Floats:
    """Turn draws from a layer's prior into draws from its posterior (Matheron's rule)."""
    eigenvalues, axes = np.linalg.eigh(middle - middle @ block.kernel(v) @ middle)
    noise = rng.standard_normal((len(draws), len(axes))) * np.sqrt(eigenvalues.clip(0)) @ axes.T
    return draws - v * ((draws @ block.design.T @ middle + noise) @ block.design)
