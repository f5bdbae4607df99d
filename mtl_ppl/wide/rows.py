"""The n × n form: each covariance as a matrix of rows by rows. It is exact with one column.

Symbols: G = X diag(v) Xᵀ, and A = (G + W⁻¹)⁻¹ for a task's own layer. Column j sees the precision
Ω = Σₖ wₖⱼ² Aₖ on the rows, and has R = (G + Ω⁻¹)⁻¹. A curvature is Xᵀ A X or Xᵀ R X.

The linear algebra is NumPy's alone. SciPy has a BLAS of its own, and when calls alternate the two
pools of threads fight for the cores.
"""

from functools import cached_property

import numpy as np

from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.wide.blocks import Block, Layout, covariance, groups
from mtl_ppl.wide.form import Assessment, Columns, Detail, Form, Normal

_CELLS_AT_ONCE = 1 << 23


class _Columns(Columns):
    def __init__(self, layout: Layout, prior: Floats, middles: list[Floats]) -> None:
        self._layout, self._prior, self._middles = layout, prior, middles
        self._design = layout.cells.design

    def curve(self, vectors: Floats) -> Floats:
        rows = zip(self._middles, vectors @ self._design.T, strict=True)
        return np.array([R @ values for R, values in rows]) @ self._design

    def information(self, by_slope: bool) -> Floats:
        each = [self._layout.whole.diagonal(R, by_slope) for R in self._middles]
        return np.reshape(each, self._prior.shape)

    @cached_property
    def marginal(self) -> Floats:
        return np.maximum(self._prior - self._prior**2 * self.information(True), 0.0)

    def between(self, left: Design, right: Design) -> Floats:
        result = np.empty((len(self._prior), left.shape[0], right.shape[0]))
        for j, (v, R) in enumerate(zip(self._prior, self._middles, strict=True)):
            factors = covariance(left, v, self._design), R, covariance(self._design, v, right)
            result[j] = covariance(left, v, right) - np.linalg.multi_dot(factors)
        return result

    def variance(self, design: Design) -> Floats:
        result = self._prior @ (design**2).T
        for own, v, R in zip(result, self._prior, self._middles, strict=True):
            cross = covariance(design, v, self._design)
            own -= ((cross @ R) * cross).sum(axis=1)
        return result

    def draw(self, number: int, rng: np.random.Generator) -> Floats:
        result = np.sqrt(self._prior) * rng.standard_normal((number, *self._prior.shape))
        for j, (v, R) in enumerate(zip(self._prior, self._middles, strict=True)):
            result[:, j] = _conditioned(self._layout.whole, v, R, result[:, j], rng)
        return result


class RowForm(Form):
    columns: _Columns

    def __init__(
        self, layout: Layout, prior: Normal, precision: Floats, last: Form | None = None
    ) -> None:
        super().__init__(layout, prior, precision)
        self._log_det, self._own = 0.0, []
        size, (shared, _, weights) = layout.cells.design.shape[0], prior
        seen, kernels = np.zeros((len(shared), size, size)), {}
        for (task, cells), block in zip(layout.tasks, layout.blocks, strict=True):
            if (key := (block, task % len(prior.own))) not in kernels:
                kernels = {key: block.kernel(prior.own_of(task))}
            root = np.sqrt(precision[cells])
            whole = np.eye(len(root)) + root[:, None] * kernels[key] * root
            self._own.append(root[:, None] * np.linalg.inv(whole) * root)
            self._log_det += np.linalg.slogdet(whole)[1]
            seen[self._square(cells)] += weights[task, :, None, None] ** 2 * self._own[-1]

        self._on_rows, middles = np.empty_like(seen), []  # X Cov(bⱼ) Xᵀ, and R
        for j, omega in enumerate(seen):
            G = layout.whole.kernel(shared[j])
            whole = np.eye(size) + omega @ G
            inverse = np.linalg.inv(whole)
            self._log_det += np.linalg.slogdet(whole)[1]
            middles.append(inverse @ omega)
            self._on_rows[j] = G @ inverse
        self.columns = _Columns(layout, shared, middles)

    def _square(self, cells: Indices) -> tuple[slice | Indices, ...]:
        """Return the index of these cells' rows in a stack of matrices of rows by rows."""
        rows = self.layout.cells.row[cells]
        if np.array_equal(rows, np.arange(self.layout.cells.design.shape[0])):
            return (slice(None),)
        return slice(None), rows[:, None], rows

    def curve(self, vectors: Floats) -> Floats:
        values = self.layout.products.forward(vectors)
        for (_, cells), A in zip(self.layout.tasks, self._own, strict=True):
            values[cells] = A @ values[cells]
        return self.layout.products.backward(values)

    def weigh(self, index: int, values: Floats) -> Floats:
        return self._own[index] @ values

    def assess(self, detail: Detail) -> Assessment:
        layout, W, (_, own, weights) = self.layout, self.precision, self.prior
        variance, leverage = np.empty(len(W)), np.zeros_like(weights)
        middles: dict[tuple[Block, int], Floats] = {}
        for (task, cells), block, A in zip(layout.tasks, layout.blocks, self._own, strict=True):
            left = A
            if weights.size:
                on_rows = self._on_rows[self._square(cells)].reshape(weights.shape[1], -1)
                leverage[task] = on_rows @ A.ravel()
                left = A - A @ (weights[task] ** 2 @ on_rows).reshape(A.shape) @ A
            variance[cells] = (1 - np.diagonal(left) / W[cells]) / W[cells]
            key = block, task % len(own)
            middles[key] = middles.get(key, 0.0) + left
        information = np.zeros_like(own)
        for (block, place), middle in middles.items():
            information[place] += block.diagonal(middle, detail.own)
        of_columns = self.columns.information(detail.shared)
        return Assessment(variance, of_columns, information, leverage, self._log_det)

    def variance(
        self, design: Design, row: Indices, task: Indices, columns: Columns, weights: Floats
    ) -> Floats:
        layout, count = self.layout, weights.shape[1]
        index = {task: place for place, (task, _) in enumerate(layout.tasks)}
        seen, result = layout.cells.design, np.empty(len(row))
        step = max(1, _CELLS_AT_ONCE // max(count * seen.shape[0], *map(len, self._own), 1))
        among: dict[Block, Floats] = {}
        for part, chosen in groups(row // step):
            new, local = design[part * step : (part + 1) * step], row[chosen] - part * step
            alone, across = columns.variance(new), columns.between(new, seen)
            for k, mine in groups(task[chosen]):
                rows, squares, v = local[mine], weights[k] ** 2, self.prior.own_of(k)
                total = new[rows] ** 2 @ v + squares @ alone[:, rows]
                if k in index:
                    block, cells = layout.blocks[index[k]], layout.tasks[index[k]][1]
                    if block not in among:
                        among[block] = columns.between(block.design, block.design)
                    cross = covariance(new[rows], v, block.design)
                    gain = cross @ self._own[index[k]]
                    shared = np.tensordot(squares, across, 1)[np.ix_(rows, layout.cells.row[cells])]
                    back = gain @ np.tensordot(squares, among[block], 1)
                    total -= (gain * (cross + 2 * shared - back)).sum(axis=1)
                result[chosen[mine]] = total
        return np.maximum(result, 0.0)

    def draw(self, centres: Floats, rng: np.random.Generator) -> Floats:
        result, layout = (
            centres + np.sqrt(self.prior.own) * rng.normal(size=centres.shape),
            self.layout,
        )
        for (task, _), block, A in zip(layout.tasks, layout.blocks, self._own, strict=True):
            result[:, task] = _conditioned(block, self.prior.own_of(task), A, result[:, task], rng)
        return result


def _conditioned(
    block: Block, v: Floats, middle: Floats, draws: Floats, rng: np.random.Generator
) -> Floats:
    """Turn draws from a layer's prior into draws from its posterior (Matheron's rule)."""
    sizes, axes = np.linalg.eigh(middle - middle @ block.kernel(v) @ middle)
    noise = rng.standard_normal((len(draws), len(sizes))) * np.sqrt(sizes.clip(0)) @ axes.T
    return draws - v * ((draws @ block.design.T @ middle + noise) @ block.design)
