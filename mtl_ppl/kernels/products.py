"""Multiply a dense or sparse design by every task's coefficients, and by its transpose."""

import numpy as np
from scipy import sparse

from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.labels import Indices

# If a smaller fraction of all pairs of a row and a task is observed, it is faster to give each
# observation a sparse row of its own than to multiply every row by every task's coefficients.
_LEAST_FILL = 0.25


class Products:
    """Observation i pairs the design's `row[i]` with the coefficients of `task[i]`."""

    def __init__(self, design: Design, row: Indices, task: Indices, num_tasks: int) -> None:
        self._observed = row, task
        self._shape = design.shape[0], num_tasks
        self._width = design.shape[1]
        self._all_pairs = len(row) >= _LEAST_FILL * design.shape[0] * num_tasks
        if not self._all_pairs:
            selected = sparse.csr_array(design[row])
            columns = selected.indices + self._width * np.repeat(task, np.diff(selected.indptr))
            design = sparse.csr_array(
                (selected.data, columns, selected.indptr), (len(row), num_tasks * self._width)
            )
        self._design = design

    def forward(self, coef: Floats) -> Floats:
        """Return each observation's row times its task's coefficients."""
        if self._all_pairs:
            return (self._design @ coef.T)[self._observed]
        return self._design @ coef.ravel()

    def of_draws(self, coef: Floats) -> Floats:
        """Return `forward` for each draw on a first axis."""
        count, (num_rows, num_tasks) = len(coef), self._shape
        if not self._all_pairs:
            return (self._design @ coef.reshape(count, num_tasks * self._width).T).T
        every = coef.reshape(count * num_tasks, self._width) @ self._design.T
        return every.reshape(count, num_tasks, num_rows).mT[:, *self._observed]

    def backward(self, values: Floats) -> Floats:
        """Return, for each task, the sum of its rows weighted by these values."""
        if not self._all_pairs:
            return (self._design.T @ values).reshape(-1, self._width)
        table = np.zeros(self._shape)
        table[self._observed] = values
        return np.ascontiguousarray((self._design.T @ table).T)
