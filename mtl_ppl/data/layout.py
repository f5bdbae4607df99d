"""Arrange tasks of unequal size as equal chunks of rows, in memory proportional to the rows."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from mtl_ppl.data.columns import Floats, as_dense
from mtl_ppl.data.comparisons import Pieces, Rivals, num_pieces
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Table
from mtl_ppl.data.units import Units

_ROWS_AT_ONCE = 1 << 12
_VALUES_AT_ONCE = 1 << 18
# With more common terms than this, the design's padding is what takes the memory.
_FEW_COMMON = 32


class ChunkedRows(NamedTuple):
    """Observations in standard units, cut into chunks that each belong to one task.

    Every chunk has the same number of slots, so that compiled code sees rectangular arrays. Chunks
    are sorted by task, and unused slots have weight 0. A design shared by all tasks has no chunk
    axis, and then each task is one chunk.

    An observation that has several predictors takes that many slots in a row, each with its weight.
    """

    design: Float[Any, "*chunks slots terms"]
    y: Float[Any, "chunks slots"]
    weights: Float[Any, "chunks slots"]
    offset: Float[Any, "chunks slots"]
    task: Int[Any, " chunks"]
    trials: Float[Any, "chunks slots"] | None = None  # or precision weights, over a typical one
    rivals: Rivals | None = None  # of choices, unless all are between two alternatives

    @property
    def num_predictors(self) -> int:
        """The number of slots that an observation takes."""
        return 1 if self.rivals is None else self.rivals.loadings.shape[-1]


def round_up(size: int) -> int:
    """Return the next power of two, so that similar sizes share a compilation."""
    return 1 << max(size - 1, 0).bit_length()


def lay_out(
    table: Table,
    y: Floats,
    units: Units,
    compiled: bool,
    rounded: bool = False,
    room: int = 0,
    num_common: int = 0,
) -> ChunkedRows:
    """Standardise the table's rows and cut them into chunks.

    Args:
        compiled: Make the shapes depend only on the numbers of rows, tasks and terms, and not on
            how the rows divide among tasks, so that new data of the same size never recompiles.
        rounded: Round the numbers of rows and tasks up to powers of two first.
        room: With `compiled`, make the shapes large enough for at least this many rows.
        num_common: How many of the terms are common. With many, the chunks are smaller.
    """
    if table.alternatives is not None:
        return _lay_out_choices(table, y, units, compiled, rounded, room, num_common)
    design = as_dense(table.design)
    num_rows, num_tasks = len(design), len(table.labels)
    if compiled and table.row is None:
        num_rows = max(num_rows, room)
    if rounded:
        num_rows, num_tasks = round_up(num_rows), round_up(num_tasks)

    slot: Indices | None
    if table.row is not None:
        shape = (num_tasks, num_rows)
        slot = table.task * num_rows + table.row
        chunk_task = np.arange(num_tasks)
        design = np.pad(units.standard_design(design), ((0, num_rows - len(design)), (0, 0)))
    else:
        size = _chunk_size(num_rows, num_tasks, design.shape[1], num_common, compiled)
        slot, chunk_task = _assign_slots(table.task, size)
        if compiled:
            chunk_task = _with_worst_case(chunk_task, num_rows, num_tasks, size)
        shape = (len(chunk_task), size)
        design = _scatter(design, slot, shape, units.standard_design)

    y, offset = units.standard_response(y), units.standard_offset(table.offset)
    trials = None if table.trials is None else _scatter(table.trials / units.precision, slot, shape)
    return ChunkedRows(
        design=design,
        y=_scatter(y, slot, shape),
        weights=_scatter(table.weights, slot, shape),
        offset=_scatter(offset, slot, shape),
        task=chunk_task,
        trials=trials,
    )


def _lay_out_choices(
    table: Table,
    y: Floats,
    units: Units,
    compiled: bool,
    rounded: bool,
    room: int,
    num_common: int,
) -> ChunkedRows:
    """Return `lay_out` of a table that has alternatives."""
    pieces = Pieces.of(table, y.astype(np.intp), units)
    count, num_predictors, width = pieces.design.shape
    task, weights = table.task[pieces.observation], table.weights[pieces.observation]
    piece_size = pieces.rivals.offset.shape[1]
    if piece_size == 1 and pieces.rivals.continues is None:
        # A pair is a binary row. Every other one is turned around, so that half are events.
        sign = np.empty(count)
        sign[_argsort_tasks(task)] = np.resize([1.0, -1.0], count)
        pairs = replace(
            table,
            design=sign[:, None] * pieces.design[:, 0] * pieces.rivals.loadings[:, 0],
            task=task,
            weights=weights,
            offset=sign * pieces.rivals.offset[:, 0],
            alternatives=None,
        )
        unchanged = Units.identity(width)
        return lay_out(pairs, (1 - sign) / 2, unchanged, compiled, rounded, room, num_common)

    whole, num_tasks = table.whole or table, len(table.labels)
    if compiled:
        count = max(count, room * num_pieces(whole, piece_size) // len(whole.task))
    if rounded:
        count, num_tasks = round_up(count), round_up(num_tasks)
    size = _chunk_size(count * num_predictors, num_tasks, width, num_common, compiled)
    size = -(-size // num_predictors)
    slot, chunk_task = _assign_slots(task, size)
    if compiled:
        chunk_task = _with_worst_case(chunk_task, count, num_tasks, size)
    shape = (len(chunk_task), size)
    weights = _scatter(weights, slot, shape).repeat(num_predictors, axis=1)
    return ChunkedRows(
        design=_scatter(pieces.design, slot, shape).reshape(*weights.shape, width),
        y=np.zeros_like(weights),
        weights=weights,
        offset=np.zeros_like(weights),
        task=chunk_task,
        rivals=jax.tree.map(lambda values: _scatter(values, slot, shape), pieces.rivals),
    )


def _chunk_size(num_rows: int, num_tasks: int, width: int, num_common: int, compiled: bool) -> int:
    size = max(1, -(-num_rows // num_tasks))
    # The worst case wastes a chunk per task, which favours small chunks. But each chunk
    # costs a Gram matrix of the varying terms by all, which favours large ones.
    if num_common > _FEW_COMMON:
        return min(size, math.isqrt(size * (width - num_common)))
    return min(size, max(math.isqrt(size), width)) if compiled else size


def _with_worst_case(chunk_task: Indices, num_rows: int, num_tasks: int, size: int) -> Indices:
    """Add unused chunks, up to the most that so many rows could take."""
    worst_case = (num_rows + num_tasks * (size - 1)) // size
    return np.pad(chunk_task, (0, worst_case - len(chunk_task)), mode="edge")


def _assign_slots(task: Indices, size: int) -> tuple[Indices | None, Indices]:
    """Return each row's position in the flattened chunks, and each chunk's task.

    The positions are None if every row is already in place.
    """
    counts = np.bincount(task)
    chunks = -(-counts // size)
    chunk_task = np.repeat(np.arange(len(counts)), chunks)
    in_order = (task[:-1] <= task[1:]).all()
    padding_before = (np.cumsum(chunks) - chunks) * size - (np.cumsum(counts) - counts)
    if in_order and not padding_before.any():
        return None, chunk_task
    slot = np.arange(len(task)) + np.repeat(padding_before, counts)
    if not in_order:
        slot[_argsort_tasks(task)] = slot.copy()
    return slot, chunk_task


def _argsort_tasks(task: Indices) -> Indices:
    """Return the stable argsort of the tasks.

    SciPy's conversion to CSR is a counting sort, and is five times faster than NumPy's argsort.
    """
    entries = np.ones(len(task), bool), (task, np.arange(len(task)))
    return sparse.coo_array(entries).tocsr().indices


def _scatter(
    values: Floats,
    slot: Indices | None,
    shape: tuple[int, int],
    convert: Callable[[Floats], Floats] = np.asarray,
) -> Floats:
    """Put each row's converted values in its slot of an array of chunks by slots, or else zeros."""
    num_slots = math.prod(shape)
    row_shape = values.shape[1:]
    if slot is None and len(values) == num_slots:
        return convert(values).reshape(shape + row_shape)
    result = np.zeros((num_slots, *row_shape))
    # A batch of rows is small enough to stay in the cache while it is made contiguous.
    step = min(_ROWS_AT_ONCE, 1 + _VALUES_AT_ONCE // math.prod(row_shape))
    for start in range(0, len(values), step):
        rows = slice(start, min(start + step, len(values)))
        result[rows if slot is None else slot[rows]] = np.ascontiguousarray(convert(values[rows]))
    return result.reshape(shape + row_shape)
