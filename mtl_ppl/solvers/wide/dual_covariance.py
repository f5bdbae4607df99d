"""The posterior covariance of the n × n form. `dual_form` defines the symbols."""

import hashlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.solvers.wide.form import Columns, PosteriorCovariance
from mtl_ppl.solvers.wide.layout import RowSubset, covariance, groups
from mtl_ppl.support.concurrency import cached_property
from mtl_ppl.support.limits import require_memory

_ENTRIES_AT_ONCE = 1 << 23
_ROWS_PER_ROTATION = 8


@dataclass(frozen=True, eq=False)
class RowColumns(Columns):
    """The shared columns' covariance, each as diag(v) - diag(v) Xᵀ R X diag(v)."""

    whole: RowSubset  # X
    prior: Floats  # v, as columns by terms
    middles: list[Floats]  # R

    def curvature_times(self, vectors: Floats) -> Floats:
        rows = zip(self.middles, vectors @ self.whole.design.T, strict=True)
        return np.array([R @ values for R, values in rows]) @ self.whole.design

    def information(self, by_slope: bool) -> Floats:
        """Return the diagonal of each column's curvature."""
        by_column = [self.whole.diagonal(R, by_slope) for R in self.middles]
        return np.reshape(by_column, self.prior.shape)

    @cached_property
    def marginal(self) -> Floats:
        return np.maximum(self.prior - self.prior**2 * self.information(True), 0.0)

    def cross_covariance(self, left: Design, right: Design) -> Floats:
        result = np.empty((len(self.prior), left.shape[0], right.shape[0]))
        for j, (v, R) in enumerate(zip(self.prior, self.middles, strict=True)):
            factors = (
                covariance(left, v, self.whole.design),
                R,
                covariance(self.whole.design, v, right),
            )
            result[j] = covariance(left, v, right) - np.linalg.multi_dot(factors)
        return result

    def variance(self, design: Design) -> Floats:
        result = self.prior @ (design**2).T
        for variance, v, R in zip(result, self.prior, self.middles, strict=True):
            cross = covariance(design, v, self.whole.design)
            variance -= ((cross @ R) * cross).sum(axis=1)
        return result

    def draw(self, number: int, rng: np.random.Generator) -> Floats:
        result = np.sqrt(self.prior) * rng.standard_normal((number, *self.prior.shape))
        for j, (v, R) in enumerate(zip(self.prior, self.middles, strict=True)):
            result[:, j] = _conditioned(self.whole, v, R, result[:, j], rng)
        return result


class TaskDesign(NamedTuple):
    """One task's rows of the design, and their precision with its own layer integrated out."""

    rows: Indices
    middle: Floats  # A


@dataclass(frozen=True, eq=False)
class DualCovariance(PosteriorCovariance):
    columns: RowColumns
    views: dict[int, TaskDesign]  # of the tasks that have rows

    @cached_property
    def _blocks(self) -> dict[int, RowSubset]:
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
                    block, view = self._blocks[k], self.views[k]
                    if block not in among_fitted:
                        among_fitted[block] = columns.cross_covariance(block.design, block.design)
                    cross = covariance(new[rows], v, block.design)
                    gain = cross @ view.middle
                    shared = np.tensordot(squares, with_fitted, 1)[np.ix_(rows, view.rows)]
                    back = gain @ np.tensordot(squares, among_fitted[block], 1)
                    total -= (gain * (cross + 2 * shared - back)).sum(axis=1)
                result[chosen[of_task]] = total
        return np.maximum(result, 0.0)

    def draw(self, centres: Floats, rng: np.random.Generator) -> Floats:
        result = centres + np.sqrt(self.prior.own) * rng.normal(size=centres.shape)
        for task, view in self.views.items():
            block, v = self._blocks[task], self.prior.own_of(task)
            result[:, task] = _conditioned(block, v, view.middle, result[:, task], rng)
        return result

    def without_rows(self) -> "DualCovariance":
        """Hide the rows by a random rotation that is not stored, and rotate A and R to match.

        Rows are rotated in small groups, since one rotation of them all would make sparse data
        dense.
        """
        whole, views = self.columns.whole, self.views
        order = pd.unique(np.concatenate([view.rows for view in views.values()]))
        # The seed is a hash of the rows, so the result is repeatable, but the rotation cannot be
        # rebuilt without them.
        digest = hashlib.sha256(np.asarray(whole.design.sum(axis=1)).tobytes()).digest()
        rng = np.random.default_rng(list(digest))
        row_groups = np.array_split(order, -(-len(order) // _ROWS_PER_ROTATION))
        blocks = [
            sparse.coo_array(np.linalg.qr(rng.normal(size=[len(x)] * 2)).Q) for x in row_groups
        ]
        chosen = sparse.eye_array(whole.design.shape[0], format="csr")[order]
        rotation = sparse.block_diag(blocks, format="csr") @ chosen

        reached = {k: np.unique(rotation[:, view.rows].tocoo().row) for k, view in views.items()}
        num_entries = sum(len(rows) ** 2 for rows in reached.values())
        require_memory(3 * num_entries, "Summarising these rows", "Pass rows=True.")
        rotated_views = {}
        for k, view in views.items():
            mixing = rotation[reached[k]][:, view.rows]
            rotated_views[k] = TaskDesign(reached[k], mixing @ view.middle @ mixing.T)
        middles = [rotation @ R @ rotation.T for R in self.columns.middles]
        columns = RowColumns(
            RowSubset(rotation @ whole.design, whole.slopes), self.columns.prior, middles
        )
        return replace(self, columns=columns, views=rotated_views)


def _conditioned(
    block: RowSubset, v: Floats, middle: Floats, draws: Floats, rng: np.random.Generator
) -> Floats:
    """Turn draws from a layer's prior into draws from its posterior (Matheron's rule)."""
    eigenvalues, axes = np.linalg.eigh(middle - middle @ block.kernel(v) @ middle)
    noise = rng.standard_normal((len(draws), len(axes))) * np.sqrt(eigenvalues.clip(0)) @ axes.T
    return draws - v * ((draws @ block.design.T @ middle + noise) @ block.design)
