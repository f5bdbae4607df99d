"""The n × n form, which holds each covariance as a matrix of rows by rows.

It is exact if there is at most one shared column.

Symbols: G = X diag(v) Xᵀ is a layer's kernel. With a task's own layer integrated out, its rows have
the precision A = (G + W⁻¹)⁻¹. Shared column j sees the precision Ω = Σₖ wₖⱼ² Aₖ on the rows, and
has R = (G + Ω⁻¹)⁻¹. A layer's curvature is Xᵀ A X or Xᵀ R X.

Only NumPy's linear algebra is used. SciPy has its own copy of BLAS, and when calls alternate
between the two, their thread pools compete for the cores.
"""

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.solvers.wide.dual_covariance import DualCovariance, RowColumns, TaskDesign
from mtl_ppl.solvers.wide.form import Assessment, Detail, Normal, PosteriorCovariance, WideForm
from mtl_ppl.solvers.wide.layout import RowSubset, TaskLayout


class RowForm(WideForm):
    columns: RowColumns

    def __init__(
        self, layout: TaskLayout, prior: Normal, precision: Floats, last: WideForm | None = None
    ) -> None:
        super().__init__(layout, prior, precision)
        self._log_det = 0.0
        self._task_precisions = []  # A
        size = layout.observations.design.shape[0]
        shared, weights = prior.shared, prior.weights
        omegas = np.zeros((len(shared), size, size))
        # Consecutive tasks with the same rows and variances reuse one kernel.
        kernels = {}
        for (task, positions), block in zip(layout.tasks, layout.blocks, strict=True):
            if (key := (block, task % len(prior.own))) not in kernels:
                kernels = {key: block.kernel(prior.own_of(task))}
            root = np.sqrt(precision[positions])
            system = np.eye(len(root)) + root[:, None] * kernels[key] * root
            self._task_precisions.append(root[:, None] * np.linalg.inv(system) * root)
            self._log_det += np.linalg.slogdet(system).logabsdet
            omegas[self._submatrix(positions)] += (
                weights[task, :, None, None] ** 2 * self._task_precisions[-1]
            )

        self._on_rows = np.empty_like(omegas)  # X Cov(bⱼ) Xᵀ
        self.column_log_dets = np.zeros(len(shared))
        middles = []  # R
        for j, omega in enumerate(omegas):
            G = layout.whole.kernel(shared[j])
            system = np.eye(size) + omega @ G
            inverse = np.linalg.inv(system)
            self.column_log_dets[j] = np.linalg.slogdet(system).logabsdet
            middles.append(inverse @ omega)
            self._on_rows[j] = G @ inverse
        self.columns = RowColumns(layout.whole, shared, middles)

    def _submatrix(self, positions: Indices) -> tuple[slice | Indices, ...]:
        """Return the index of these observations' rows in each of several rows-by-rows arrays."""
        rows = self.layout.observations.row[positions]
        if np.array_equal(rows, np.arange(self.layout.observations.design.shape[0])):
            return (slice(None),)
        return slice(None), rows[:, None], rows

    def curvature_times(self, vectors: Floats) -> Floats:
        values = self.layout.products.forward(vectors)
        for (_, positions), A in zip(self.layout.tasks, self._task_precisions, strict=True):
            values[positions] = A @ values[positions]
        return self.layout.products.backward(values)

    def curvature_along(self, directions: Floats) -> Floats:
        result = np.zeros((len(self.prior.weights), len(directions), len(directions)))
        on_rows = self.layout.observations.design @ directions.T
        for (task, positions), A in zip(self.layout.tasks, self._task_precisions, strict=True):
            values = on_rows[self.layout.observations.row[positions]]
            result[task] = values.T @ (A @ values)
        return result

    def assess(self, detail: Detail) -> Assessment:
        layout, W = self.layout, self.precision
        own, weights = self.prior.own, self.prior.weights
        variance = np.empty(len(W))
        leverage = np.zeros_like(weights)
        middles: dict[tuple[RowSubset, int], Floats] = {}
        for (task, positions), block, A in zip(
            layout.tasks, layout.blocks, self._task_precisions, strict=True
        ):
            marginal = A  # the rows' precision, with the shared columns integrated out too
            if weights.size:
                on_rows = self._on_rows[self._submatrix(positions)].reshape(weights.shape[1], -1)
                leverage[task] = on_rows @ A.ravel()
                marginal = A - A @ (weights[task] ** 2 @ on_rows).reshape(A.shape) @ A
            variance[positions] = (1 - np.diagonal(marginal) / W[positions]) / W[positions]
            key = block, task % len(own)
            middles[key] = middles.get(key, 0.0) + marginal
        information = np.zeros_like(own)
        for (block, place), middle in middles.items():
            information[place] += block.diagonal(middle, detail.own)
        return Assessment(
            predictor_variance=variance,
            shared_information=self.columns.information(detail.shared),
            own_information=information,
            leverage=leverage,
            log_det=self._log_det + self.column_log_dets.sum(),
        )

    def spread(self) -> PosteriorCovariance:
        layout = self.layout
        by_task = zip(layout.tasks, self._task_precisions, strict=True)
        views = {
            task: TaskDesign(layout.observations.row[positions], A)
            for (task, positions), A in by_task
        }
        return DualCovariance(self.prior, self.columns, views)
