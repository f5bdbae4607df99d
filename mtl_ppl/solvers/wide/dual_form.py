"""The n × n form: each covariance as a matrix of rows by rows. It is exact with one column.

Symbols: G = X diag(v) Xᵀ, and A = (G + W⁻¹)⁻¹ for a task's own layer. Column j sees the precision
Ω = Σₖ wₖⱼ² Aₖ on the rows, and has R = (G + Ω⁻¹)⁻¹. A curvature is Xᵀ A X or Xᵀ R X.

The linear algebra is NumPy's alone. SciPy has a BLAS of its own, and when calls alternate the two
pools of threads fight for the cores.
"""

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.solvers.wide.dual_covariance import RowColumns, RowSpread, TaskDesign
from mtl_ppl.solvers.wide.form import Assessment, Detail, Normal, Spread, WideForm
from mtl_ppl.solvers.wide.layout import Block, TaskLayout


class RowForm(WideForm):
    columns: RowColumns

    def __init__(
        self, layout: TaskLayout, prior: Normal, precision: Floats, last: WideForm | None = None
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
        self.columns = RowColumns(layout.whole, shared, middles)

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

    def spread(self) -> Spread:
        layout = self.layout
        each = zip(layout.tasks, self._own, strict=True)
        views = {task: TaskDesign(layout.cells.row[cells], A) for (task, cells), A in each}
        return RowSpread(self.prior, self.columns, views)
