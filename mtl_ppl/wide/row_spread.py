"""The posterior covariance of the n × n form, in the symbols of `rows`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mtl_ppl.data.columns import Design, Floats, as_dense
from mtl_ppl.data.labels import Indices
from mtl_ppl.limits import require_memory
from mtl_ppl.wide.blocks import Block, covariance, groups, in_use
from mtl_ppl.wide.form import Columns, Spread

_CELLS_AT_ONCE = 1 << 23


@dataclass(frozen=True, eq=False)
class RowColumns(Columns):
    whole: Block
    prior: Floats
    middles: list[Floats]  # R

    def curve(self, vectors: Floats) -> Floats:
        rows = zip(self.middles, vectors @ self.whole.design.T, strict=True)
        return np.array([R @ values for R, values in rows]) @ self.whole.design

    def information(self, by_slope: bool) -> Floats:
        each = [self.whole.diagonal(R, by_slope) for R in self.middles]
        return np.reshape(each, self.prior.shape)

    @cached_property
    def marginal(self) -> Floats:
        return np.maximum(self.prior - self.prior**2 * self.information(True), 0.0)

    def between(self, left: Design, right: Design) -> Floats:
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
        for own, v, R in zip(result, self.prior, self.middles, strict=True):
            cross = covariance(design, v, self.whole.design)
            own -= ((cross @ R) * cross).sum(axis=1)
        return result

    def draw(self, number: int, rng: np.random.Generator) -> Floats:
        result = np.sqrt(self.prior) * rng.standard_normal((number, *self.prior.shape))
        for j, (v, R) in enumerate(zip(self.prior, self.middles, strict=True)):
            result[:, j] = _conditioned(self.whole, v, R, result[:, j], rng)
        return result


class View(NamedTuple):
    """What one task's own layer makes of the design."""

    rows: Indices
    middle: Floats  # A


@dataclass(frozen=True, eq=False)
class RowSpread(Spread):
    columns: RowColumns
    views: dict[int, View]  # of the tasks that have rows

    @cached_property
    def _blocks(self) -> dict[int, Block]:
        blocks = self.columns.whole.parts([view.rows for view in self.views.values()])
        return dict(zip(self.views, blocks, strict=True))

    def variance(
        self, design: Design, row: Indices, task: Indices, columns: Columns, weights: Floats
    ) -> Floats:
        seen, result = self.columns.whole.design, np.empty(len(row))
        sizes = (len(view.rows) for view in self.views.values())
        step = max(1, _CELLS_AT_ONCE // max(weights.shape[1] * seen.shape[0], *sizes, 1))
        among: dict[Block, Floats] = {}
        for part, chosen in groups(row // step):
            new, local = design[part * step : (part + 1) * step], row[chosen] - part * step
            alone, across = columns.variance(new), columns.between(new, seen)
            for k, mine in groups(task[chosen]):
                rows, squares, v = local[mine], weights[k] ** 2, self.prior.own_of(k)
                total = new[rows] ** 2 @ v + squares @ alone[:, rows]
                if k in self.views:
                    block, (own, A) = self._blocks[k], self.views[k]
                    if block not in among:
                        among[block] = columns.between(block.design, block.design)
                    cross = covariance(new[rows], v, block.design)
                    gain = cross @ A
                    shared = np.tensordot(squares, across, 1)[np.ix_(rows, own)]
                    back = gain @ np.tensordot(squares, among[block], 1)
                    total -= (gain * (cross + 2 * shared - back)).sum(axis=1)
                result[chosen[mine]] = total
        return np.maximum(result, 0.0)

    def draw(self, centres: Floats, rng: np.random.Generator) -> Floats:
        result = centres + np.sqrt(self.prior.own) * rng.normal(size=centres.shape)
        for task, (_, A) in self.views.items():
            block, v = self._blocks[task], self.prior.own_of(task)
            result[:, task] = _conditioned(block, v, A, result[:, task], rng)
        return result

    def without_rows(self) -> "RowSpread":
        """Turn the rows into their principal components, on which A and R can act as well.

        Each task's rows are turned apart, unless tasks share rows.
        """
        whole, views = self.columns.whole, self.views
        parts = [view.rows for view in views.values()]
        size = whole.design.shape[0]
        shared = np.bincount(np.concatenate(parts)).max() > 1
        sets = [np.arange(size)] if shared else parts
        cells = sum(len(rows) * in_use(whole.design[rows]).sum() for rows in sets)
        advice = "Pass rows=True, which keeps sparse rows sparse."
        require_memory(4 * cells + shared * len(parts) * size**2, "Summarising these rows", advice)

        axes = [_principal_axes(whole.design[rows]) for rows in sets]
        turn, order = sparse.block_diag([sparse.coo_array(U.T) for U in axes]), np.concatenate(sets)
        places = np.split(np.arange(len(order)), np.cumsum([len(rows) for rows in sets])[:-1])
        turned = {}
        for index, (task, (rows, A)) in enumerate(views.items()):
            U = axes[0][rows] if shared else axes[index]
            turned[task] = View(places[0 if shared else index], U.T @ A @ U)
        middles = [
            (Q := turn.toarray()) @ R[np.ix_(order, order)] @ Q.T for R in self.columns.middles
        ]
        block = Block(turn.tocsr() @ whole.design[order], whole.slopes)
        return replace(self, columns=RowColumns(block, self.columns.prior, middles), views=turned)


def _principal_axes(design: Design) -> Floats:
    return np.linalg.eigh(as_dense(design @ design.T))[1]


def _conditioned(
    block: Block, v: Floats, middle: Floats, draws: Floats, rng: np.random.Generator
) -> Floats:
    """Turn draws from a layer's prior into draws from its posterior (Matheron's rule)."""
    sizes, axes = np.linalg.eigh(middle - middle @ block.kernel(v) @ middle)
    noise = rng.standard_normal((len(draws), len(sizes))) * np.sqrt(sizes.clip(0)) @ axes.T
    return draws - v * ((draws @ block.design.T @ middle + noise) @ block.design)
