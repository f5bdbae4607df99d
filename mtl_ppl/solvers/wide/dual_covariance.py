"""The posterior covariance of the n × n form, in the symbols of `rows`."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.solvers.wide.form import Columns, Spread
from mtl_ppl.solvers.wide.layout import Block, covariance, groups
from mtl_ppl.support.limits import require_memory

_CELLS_AT_ONCE = 1 << 23
_MIXED = 8  # rows at a time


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


class TaskDesign(NamedTuple):
    """What one task's own layer makes of the design."""

    rows: Indices
    middle: Floats  # A


@dataclass(frozen=True, eq=False)
class RowSpread(Spread):
    columns: RowColumns
    views: dict[int, TaskDesign]  # of the tasks that have rows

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
        """Mix the rows by a rotation that is then forgotten, and turn A and R to match.

        Rows are mixed in small groups. One rotation of them all would make sparse data dense.
        """
        whole, views = self.columns.whole, self.views
        order = pd.unique(np.concatenate([rows for rows, _ in views.values()]))
        # Seeded by the rows, the rotation is repeatable, and cannot be made again without them.
        digest = hashlib.sha256(np.asarray(whole.design.sum(axis=1)).tobytes()).digest()
        rng = np.random.default_rng(list(digest))
        parts = np.array_split(order, -(-len(order) // _MIXED))
        blocks = [sparse.coo_array(np.linalg.qr(rng.normal(size=[len(x)] * 2)).Q) for x in parts]
        chosen = sparse.eye_array(whole.design.shape[0], format="csr")[order]
        turn = sparse.block_diag(blocks, format="csr") @ chosen

        reached = {k: np.unique(turn[:, view.rows].tocoo().row) for k, view in views.items()}
        cells = sum(len(rows) ** 2 for rows in reached.values())
        require_memory(3 * cells, "Summarising these rows", "Pass rows=True.")
        turned = {}
        for k, (rows, A) in views.items():
            own = turn[reached[k]][:, rows]
            turned[k] = TaskDesign(reached[k], own @ A @ own.T)
        middles = [turn @ R @ turn.T for R in self.columns.middles]
        columns = RowColumns(Block(turn @ whole.design, whole.slopes), self.columns.prior, middles)
        return replace(self, columns=columns, views=turned)


def _conditioned(
    block: Block, v: Floats, middle: Floats, draws: Floats, rng: np.random.Generator
) -> Floats:
    """Turn draws from a layer's prior into draws from its posterior (Matheron's rule)."""
    sizes, axes = np.linalg.eigh(middle - middle @ block.kernel(v) @ middle)
    noise = rng.standard_normal((len(draws), len(sizes))) * np.sqrt(sizes.clip(0)) @ axes.T
    return draws - v * ((draws @ block.design.T @ middle + noise) @ block.design)
