"""Between coefficients, tasks by terms, and values per cell, for a dense or sparse design."""

import numpy as np
from scipy import sparse

from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.labels import Indices

# With fewer of the rows-by-tasks cells in use than this share, each gets its own row.
_LEAST_FILL = 0.25


class Products:
    """Cell i pairs the design's `row[i]` with the coefficients of `task[i]`."""

    def __init__(self, design: Design, row: Indices, task: Indices, num_tasks: int) -> None:
        self._cells, self._shape = (row, task), (design.shape[0], num_tasks)
        self._width = design.shape[1]
        self._whole = len(row) >= _LEAST_FILL * design.shape[0] * num_tasks
        if not self._whole:
            own = sparse.csr_array(design[row])
            columns = own.indices + self._width * np.repeat(task, np.diff(own.indptr))
            design = sparse.csr_array(
                (own.data, columns, own.indptr), (len(row), num_tasks * self._width)
            )
        self._design = design

    def forward(self, coef: Floats) -> Floats:
        """Return each cell's row times its task's coefficients."""
        if self._whole:
            return (self._design @ coef.T)[self._cells]
        return self._design @ coef.ravel()

    def backward(self, values: Floats) -> Floats:
        """Return, for each task, the sum of its rows weighted by these values."""
        if not self._whole:
            return (self._design.T @ values).reshape(-1, self._width)
        table = np.zeros(self._shape)
        table[self._cells] = values
        return np.ascontiguousarray((self._design.T @ table).T)
