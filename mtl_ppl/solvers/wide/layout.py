"""The cells of a wide problem as the forms need them, with what never changes computed once."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mtl_ppl.data.columns import Design, Floats, as_dense
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.data.table import Mask
from mtl_ppl.kernels.products import Products

_CELLS_AT_ONCE = 1 << 22


def in_use(design: Design) -> Mask:
    """Mark the columns that are not all zero."""
    if sparse.issparse(design):
        return np.bincount(design.indices, minlength=design.shape[1]) > 0
    return design.any(axis=0)


def widened(values: Floats, used: Mask) -> Floats:
    """Return values over the columns in use as values over all, with zeros for the others."""
    result = np.zeros((len(values), len(used)))
    result[:, used] = values
    return result


def groups(task: Indices) -> list[tuple[int, Indices]]:
    """Return each task that occurs, with its positions."""
    order = np.argsort(task, kind="stable")
    found, first = np.unique(task[order], return_index=True)
    return list(zip(found.tolist(), np.split(order, first[1:]), strict=False))


def covariance(left: Design, variances: Floats, right: Design) -> Floats:
    """Return that of two sets of rows, under independent coefficients with these variances."""
    scaled = left @ sparse.diags_array(variances) if sparse.issparse(left) else left * variances
    return as_dense(scaled @ right.T)


class Block:
    """Some rows X, between matrices of rows by rows and vectors over the terms."""

    def __init__(self, design: Design, slopes: Mask) -> None:
        self.design, self.slopes, used = design, slopes, in_use(design)
        self._slopes, self._others = np.flatnonzero(used & slopes), np.flatnonzero(used & ~slopes)
        self._fixed = as_dense(design[:, self._others])

    @cached_property
    def _by_slope(self) -> Design:
        transposed = self.design[:, self._slopes].T
        return transposed.tocsr() if sparse.issparse(transposed) else transposed

    @cached_property
    def _gram(self) -> Floats:
        return as_dense(self._by_slope.T @ self._by_slope)

    def parts(self, every: list[Indices]) -> list["Block"]:
        """Return a block for each set of rows. Equal sets get the same block."""
        distinct = {rows.tobytes(): rows for rows in every}
        blocks = {key: Block(self.design[rows], self.slopes) for key, rows in distinct.items()}
        return [blocks[rows.tobytes()] for rows in every]

    def kernel(self, variances: Floats) -> Floats:
        """Return X diag(variances) Xᵀ."""
        own = variances[self._slopes]
        if (own == own[:1]).all():
            return (
                own[:1].sum() * self._gram + (self._fixed * variances[self._others]) @ self._fixed.T
            )
        return covariance(self.design, variances, self.design)

    def diagonal(self, middle: Floats, by_slope: bool) -> Floats:
        """Return the diagonal of Xᵀ middle X. Unless `by_slope`, the slopes get their average."""
        result = np.zeros(self.design.shape[1])
        result[self._others] = ((middle @ self._fixed) * self._fixed).sum(axis=0)
        if not by_slope:
            result[self._slopes] = np.vdot(middle, self._gram) / max(len(self._slopes), 1)
            return result
        step = max(1, _CELLS_AT_ONCE // len(middle))
        for start in range(0, len(self._slopes), step):
            part = self._by_slope[start : start + step]
            result[self._slopes[start : start + step]] = (part * (part @ middle)).sum(axis=1)
        return result


class Powers(NamedTuple):
    """The products of a design's entries to the second and the fourth power."""

    squares: Products
    fourths: Products


class TaskLayout:
    def __init__(self, cells: SparseRows, slopes: Mask) -> None:
        self.cells, self.slopes = cells, slopes
        self.products = Products(cells.design, cells.row, cells.task, cells.num_tasks)
        self.tasks = groups(cells.task)

    @cached_property
    def _powers(self) -> tuple[Design, Design]:
        squares = self.cells.design**2
        return squares, squares**2

    @cached_property
    def powers_by_task(self) -> Powers:
        cells = self.cells
        return Powers(*(Products(x, cells.row, cells.task, cells.num_tasks) for x in self._powers))

    def powers_by_column(self, count: int) -> Powers:
        """Return the same for columns that each see every row, as columns by rows, flattened."""
        column, row = np.indices((count, self.cells.design.shape[0])).reshape(2, -1)
        return Powers(*(Products(x, row, column, count) for x in self._powers))

    @cached_property
    def whole(self) -> Block:
        return Block(self.cells.design, self.slopes)

    @cached_property
    def blocks(self) -> list[Block]:
        """The rows of each of `tasks`."""
        return self.whole.parts([self.cells.row[own] for _, own in self.tasks])

    def by_row(self, values: Floats) -> sparse.csr_array:
        """Lay values per cell out as rows by tasks."""
        shape = self.cells.design.shape[0], self.cells.num_tasks
        return sparse.csr_array((values, (self.cells.row, self.cells.task)), shape)
