"""Lay ragged tasks out as equal chunks of rows, in memory proportional to the rows."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from mtl_ppl.data.columns import Floats, as_dense
from mtl_ppl.data.table import Table
from mtl_ppl.data.units import Units

_ROWS_AT_ONCE = 1 << 12


class ChunkedRows(NamedTuple):
    """Observations in standard units, cut into chunks that each belong to one task.

    Chunks are sorted by task, and unused slots have weight 0. A design shared by all tasks has
    no chunk axis, and then each task is one chunk.
    """

    design: Float[Any, "*chunks slots terms"]
    y: Float[Any, "chunks slots"]
    weights: Float[Any, "chunks slots"]
    offset: Float[Any, "chunks slots"]
    task: Int[Any, " chunks"]
    trials: Float[Any, "chunks slots"] | None = None


def round_up(size: int) -> int:
    """Return the next power of two, so that similar sizes share a compilation."""
    return 1 << max(size - 1, 0).bit_length()


def lay_out(
    table: Table, y: Floats, units: Units, compiled: bool, rounded: bool = False, room: int = 0
) -> ChunkedRows:
    """Return the table's rows as chunks.

    If they are for `compiled` code, the shapes depend only on the numbers of rows, tasks and
    terms, not on how the rows are shared out, so new data of the same size never recompiles.
    With `rounded`, those numbers are first rounded up. `room` is a number of rows to allow for.
    """
    design = units.standard_design(as_dense(table.design))
    num_rows, num_tasks = len(design), len(table.labels)
    if compiled and table.row is None:
        num_rows = max(num_rows, room)
    if rounded:
        num_rows, num_tasks = round_up(num_rows), round_up(num_tasks)

    if table.row is not None:
        shape = (num_tasks, num_rows)
        slot, owner = table.task * num_rows + table.row, np.arange(num_tasks)
        design = np.pad(design, ((0, num_rows - len(design)), (0, 0)))
    else:
        size = max(1, -(-num_rows // num_tasks))
        if compiled:
            # Room for the worst case costs a chunk per task, and each chunk a Gram matrix.
            size = min(size, max(math.isqrt(size), design.shape[1]))
        slot, owner = _assign_slots(table.task, size)
        if compiled:
            worst_case = (num_rows + num_tasks * (size - 1)) // size
            owner = np.pad(owner, (0, worst_case - len(owner)), mode="edge")
        shape = (len(owner), size)
        design = _scatter(design, slot, shape)

    y = (y - units.coefficients.level) / units.response
    per_row = (
        y,
        table.weights,
        table.offset / units.response if table.offset.any() else table.offset,
    )
    y, weights, offset = (_scatter(values, slot, shape) for values in per_row)
    trials = None if table.trials is None else _scatter(table.trials, slot, shape)
    return ChunkedRows(design, y, weights, offset, owner, trials)


def _assign_slots(task: Any, size: int) -> tuple[Any, Any]:
    """Return the flat slot of each row, or None if that is its position, and each chunk's task."""
    counts = np.bincount(task)
    chunks = -(-counts // size)
    owner, in_order = np.repeat(np.arange(len(counts)), chunks), (task[:-1] <= task[1:]).all()
    gap = (np.cumsum(chunks) - chunks) * size - (np.cumsum(counts) - counts)
    if in_order and not gap.any():
        return None, owner
    slot = np.arange(len(task)) + np.repeat(gap, counts)
    if not in_order:
        slot[_by_task(task)] = slot.copy()
    return slot, owner


def _by_task(task: Any) -> Any:
    """Sort stably by counting, as SciPy does to compress a matrix. NumPy's is five times slower."""
    cells = np.ones(len(task), bool), (task, np.arange(len(task)))
    return sparse.coo_array(cells).tocsr().indices


def _scatter(values: Floats, slot: Any, shape: tuple[int, int]) -> Floats:
    cells, own = shape[0] * shape[1], values.shape[1:]
    if slot is None and len(values) == cells:
        return values.reshape(shape + own)
    result = np.zeros((cells, *own))
    # Each row is written once, from columns that stay in the cache.
    for start in range(0, len(values), _ROWS_AT_ONCE):
        rows = slice(start, min(start + _ROWS_AT_ONCE, len(values)))
        result[rows if slot is None else slot[rows]] = np.ascontiguousarray(values[rows])
    return result.reshape(shape + own)
