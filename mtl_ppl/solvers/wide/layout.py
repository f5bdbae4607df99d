"""The observations of a wide problem, grouped by task, with products that every step reuses."""

import numpy as np
from scipy import sparse

from mtl_ppl.data.columns import Design, Floats, as_dense
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.data.table import Mask
from mtl_ppl.kernels.products import Products
from mtl_ppl.solvers.wide.message_passing import Connections
from mtl_ppl.support.concurrency import cached_property

_ENTRIES_AT_ONCE = 1 << 22


def in_use(design: Design) -> Mask:
    """Return a mask of the columns that are not all zero."""
    if sparse.issparse(design):
        return np.bincount(design.indices, minlength=design.shape[1]) > 0
    return design.any(axis=0)


def widened(values: Floats, used: Mask) -> Floats:
    """Expand values for the `used` columns to all columns, with zeros for the others."""
    result = np.zeros((len(values), len(used)))
    result[:, used] = values
    return result


def groups(task: Indices) -> list[tuple[int, Indices]]:
    """Return each task that occurs in the array, with the positions at which it occurs."""
    order = np.argsort(task, kind="stable")
    present, first = np.unique(task[order], return_index=True)
    return list(zip(present.tolist(), np.split(order, first[1:]), strict=False))


def covariance(left: Design, variances: Floats, right: Design) -> Floats:
    """Return left diag(variances) rightᵀ as a dense matrix."""
    scaled = left @ sparse.diags_array(variances) if sparse.issparse(left) else left * variances
    return as_dense(scaled @ right.T)


class RowSubset:
    """Some rows X of the design, with the products X diag(v) Xᵀ and diag(Xᵀ M X).

    The slope columns are kept apart from the intercept and common terms. The slopes often share one
    variance, and their Gram matrix then has to be computed only once.
    """

    def __init__(self, design: Design, slopes: Mask) -> None:
        self.design = design
        self.slopes = slopes
        used = in_use(design)
        self._slopes = np.flatnonzero(used & slopes)
        self._others = np.flatnonzero(used & ~slopes)
        self._other_columns = as_dense(design[:, self._others])

    @cached_property
    def _by_slope(self) -> Design:
        transposed = self.design[:, self._slopes].T
        return transposed.tocsr() if sparse.issparse(transposed) else transposed

    @cached_property
    def _gram(self) -> Floats:
        return as_dense(self._by_slope.T @ self._by_slope)

    def subsets(self, row_sets: list[Indices]) -> list["RowSubset"]:
        """Return a `RowSubset` for each set of rows. Equal sets share one, with its cache."""
        distinct = {rows.tobytes(): rows for rows in row_sets}
        blocks = {key: RowSubset(self.design[rows], self.slopes) for key, rows in distinct.items()}
        return [blocks[rows.tobytes()] for rows in row_sets]

    def kernel(self, variances: Floats) -> Floats:
        """Return X diag(variances) Xᵀ."""
        of_slopes = variances[self._slopes]
        if (of_slopes == of_slopes[:1]).all():
            others = (self._other_columns * variances[self._others]) @ self._other_columns.T
            # The sum is the slopes' one variance, or zero if there are no slopes.
            return of_slopes[:1].sum() * self._gram + others
        return covariance(self.design, variances, self.design)

    def diagonal(self, middle: Floats, by_slope: bool) -> Floats:
        """Return the diagonal of Xᵀ middle X. Unless `by_slope`, the slopes get their average."""
        result = np.zeros(self.design.shape[1])
        result[self._others] = ((middle @ self._other_columns) * self._other_columns).sum(axis=0)
        if not by_slope:
            result[self._slopes] = np.vdot(middle, self._gram) / max(len(self._slopes), 1)
            return result
        step = max(1, _ENTRIES_AT_ONCE // len(middle))
        for start in range(0, len(self._slopes), step):
            chunk = self._by_slope[start : start + step]
            result[self._slopes[start : start + step]] = (chunk * (chunk @ middle)).sum(axis=1)
        return result


class TaskLayout:
    """The observations, their positions by task, and cached products of their design."""

    def __init__(self, observations: SparseRows, slopes: Mask) -> None:
        self.observations = observations
        self.slopes = slopes
        self.products = Products(
            observations.design, observations.row, observations.task, observations.num_tasks
        )
        self.tasks = groups(observations.task)
        self._by_column: dict[int, Connections] = {}

    @cached_property
    def _squares(self) -> Design:
        return self.observations.design**2

    @cached_property
    def by_task(self) -> Connections:
        """The links between the observations and the tasks' own layers."""
        rows = self.observations
        return Connections(self._squares, self.slopes, rows.row, rows.task, rows.num_tasks)

    def by_column(self, count: int) -> Connections:
        """Return the links of `count` shared columns to the rows, as columns by rows, flattened."""
        if count not in self._by_column:
            column, row = np.indices((count, self.observations.design.shape[0])).reshape(2, -1)
            self._by_column[count] = Connections(self._squares, self.slopes, row, column, count)
        return self._by_column[count]

    @cached_property
    def whole(self) -> RowSubset:
        return RowSubset(self.observations.design, self.slopes)

    @cached_property
    def blocks(self) -> list[RowSubset]:
        """The rows of each task, in the order of `tasks`."""
        return self.whole.subsets([self.observations.row[positions] for _, positions in self.tasks])

    def as_rows_by_tasks(self, values: Floats) -> sparse.csr_array:
        """Arrange one value per observation as a sparse matrix of rows by tasks."""
        shape = self.observations.design.shape[0], self.observations.num_tasks
        return sparse.csr_array((values, (self.observations.row, self.observations.task)), shape)
