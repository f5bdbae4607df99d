"""A model and its data, cut into blocks of tasks that all have one shape.

A fit's temporary arrays are then those of one block per thread, so they stay in the CPU's cache.
The compiled code also does not depend on the number of tasks.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from mtl_ppl.core.analysis import analyse, is_exchangeable
from mtl_ppl.core.e_step import ObservedData
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.layout import ChunkedRows, round_up
from mtl_ppl.runtime.backend import device_put
from mtl_ppl.runtime.layout import MOST_TASK_MINOR_FEATURES, TaskMinorLayout
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.runtime.sweep import BlockRunner

# The number of values to aim at in a block's Gram matrices and rows. A core's cache holds a few
# times as many.
_VALUES_ON_CPU = 1 << 16
# An accelerator needs far more to be kept busy.
_VALUES_ON_ACCELERATOR = 1 << 24
# A block has at least this many tasks, unless they would have more than `_MOST_VALUES` values.
_FEWEST_TASKS = 64
_MOST_VALUES = 1 << 21
# A task is so little work for an atom that adding up more blocks' sums would take most of the time.
# A fit keeps every task's matrices under every atom, which is more than such blocks need.
_MOST_BLOCKS_UNDER_ATOMS = 12
# A block has this many tasks more than a power of two. With an exact power, all of one task's
# values would compete for the same few lines of the cache.
_EXTRA_TASKS = 8
# Fewer tasks than this are padded if each has only so many values, and takes only a closed form.
# Such padding costs less than calling XLA does, and lets most small data sets share their code.
_PADDED_TASKS, _MOST_VALUES_TO_PAD = 256, 64
# Blocks grow until no more than this fraction of their chunks of rows is padding.
_MOST_PADDING = 0.6


class _Partition(NamedTuple):
    num_tasks: int  # that each block has room for
    num_chunks: int  # of rows, likewise
    edges: list[int]  # the index of each block's first task, and then the number of tasks


@dataclass(frozen=True, eq=False)
class Blocks:
    """The model of one block, and every block's data on its device.

    Tasks that are not exchangeable stay together in one block, with no padding.
    """

    sweep: BlockRunner
    joint: Joint  # of one block
    observed: ObservedData

    @classmethod
    def of(
        cls, joint: Joint, observed: ObservedData, processes: ProcessGroup, dtype: str = "float64"
    ) -> "Blocks":
        """Cut up the tasks. `dtype` is the precision of the work on each task."""
        rows = observed.rows
        exchangeable = is_exchangeable(joint)
        starts = _first_chunks(rows, joint.num_tasks)
        if exchangeable:
            partition = _partition(joint, rows, starts)
        else:
            num_chunks = joint.num_tasks if rows is None else len(rows.task)
            partition = _Partition(joint.num_tasks, num_chunks, [0, joint.num_tasks])
        size = partition.num_tasks
        layout = TaskMinorLayout(_batch_lengths(joint, rows, partition), np.dtype(dtype))
        sweep = BlockRunner(partition.edges, size, layout, processes, is_cut=exchangeable)

        held = ObservedData(None)
        if (gram := observed.gram) is not None:
            held = ObservedData(sweep.hold_marked(gram.marked))
        if rows is not None:
            held = held._replace(rows=_hold_rows(sweep, rows, starts, partition.num_chunks))
        if exchangeable or observed.present is not None:
            weights = np.ones(joint.num_tasks) if observed.present is None else observed.present[0]

            def present(block: int) -> Floats:
                own = weights[partition.edges[block] : partition.edges[block + 1]]
                return np.pad(own, (0, size - len(own)))[None]

            held = held._replace(present=sweep.hold(present))
        return cls(sweep, joint.of_block(size) if exchangeable else device_put(joint), held)

    @property
    def is_float32(self) -> bool:
        """Whether the work on each task is in float32."""
        return self.sweep.layout.dtype == np.float32

    def prepare(
        self, function: Callable[..., PyTree], static: Hashable, *arguments: PyTree
    ) -> PyTree:
        """Start compiling what `run` will need, and return the shapes of its result."""
        program = self.sweep.program(function, static, self.joint, self.observed, *arguments)
        return program.result_shapes

    def run(self, function: Callable[..., PyTree], static: Hashable, *arguments: PyTree) -> PyTree:
        """Return `function(static, joint, observed, *arguments)`. See `BlockRunner.run`."""
        return self.sweep.run(function, static, self.joint, self.observed, *arguments)


def _batch_lengths(
    joint: Joint, rows: ChunkedRows | None, partition: _Partition
) -> tuple[int, ...]:
    """Return the lengths of the axes that should lie last in memory."""
    if len(joint.terms.varying) > MOST_TASK_MINOR_FEATURES:
        return ()
    lengths = [partition.num_tasks]
    if rows is not None and not _has_shared_design(rows):
        lengths.append(partition.num_chunks)
    # A shorter axis would not fill a vector register.
    return tuple(length for length in lengths if length >= _EXTRA_TASKS)


def _has_shared_design(rows: ChunkedRows) -> bool:
    """Return whether all tasks have one design matrix, in which case each task is one chunk."""
    return rows.design.ndim == 2


def _first_chunks(rows: ChunkedRows | None, num_tasks: int) -> Indices:
    """Return the index of each task's first chunk of rows, and then the number of chunks in use."""
    if rows is None or _has_shared_design(rows):
        return np.arange(num_tasks + 1)
    num_used = 1 + np.flatnonzero(rows.weights[:, 0]).max()
    return np.searchsorted(rows.task[:num_used], np.arange(num_tasks + 1))


def _tasks_per_block(joint: Joint, rows: ChunkedRows | None) -> int:
    """Return the number of tasks in a block, supposing that they have equally many rows."""
    terms, num_tasks = joint.terms, joint.num_tasks
    # Counting the padded rows makes the answer the same however the rows are divided among tasks.
    rows_per_task = 0 if rows is None else rows.y.size / num_tasks
    values_per_task = len(terms.varying) + rows_per_task
    values_per_task *= (len(terms.names) + 1) * analyse(joint).copies
    budget = _VALUES_ON_CPU if jax.default_backend() == "cpu" else _VALUES_ON_ACCELERATOR
    # Each block adds to a matrix of common terms by common terms, so it may as well be that large.
    budget = max(budget, len(terms.common) ** 2)
    most = int(max(_MOST_VALUES, budget) / values_per_task)
    if analyse(joint).has_atoms and rows is None:
        most = max(most, num_tasks // _MOST_BLOCKS_UNDER_ATOMS)
    if most < _FEWEST_TASKS:
        # Such tasks are too large to repeat as padding, so the blocks are made as even as they can
        # be. Each has two at least, because an axis of length 1 would be taken for a shared one.
        num_blocks = math.ceil(num_tasks / max(most, 1))
        return max(2, math.ceil(num_tasks / num_blocks))
    full = max(round_up(int(budget / values_per_task)) // 2, _FEWEST_TASKS)
    least = _EXTRA_TASKS
    if rows is None and analyse(joint).exact and values_per_task <= _MOST_VALUES_TO_PAD:
        least = _PADDED_TASKS
    return min(full, round_up(max(num_tasks - _EXTRA_TASKS, least))) + _EXTRA_TASKS


def _partition(joint: Joint, rows: ChunkedRows | None, starts: Indices) -> _Partition:
    """Divide exchangeable tasks into blocks, given the result of `_first_chunks`."""
    num_tasks = joint.num_tasks
    size = _tasks_per_block(joint, rows)
    if rows is None or _has_shared_design(rows):
        return _Partition(size, size, [*range(0, num_tasks, size), num_tasks])
    num_chunks = len(rows.task)
    largest_task = int(np.diff(starts).max())
    while size < num_tasks:
        room = max(size * math.ceil(num_chunks / num_tasks), round_up(largest_task))
        edges = [0]
        while (first := edges[-1]) < num_tasks:
            out_of_room = np.searchsorted(starts, starts[first] + room, side="right") - 1
            edges.append(min(first + size, int(out_of_room)))
        if (len(edges) - 2) * room * (1 - _MOST_PADDING) <= num_chunks:
            return _Partition(size, room, edges)
        size *= 2
    step = max(round_up(num_chunks) // 8, _EXTRA_TASKS)
    return _Partition(size, math.ceil(num_chunks / step) * step, [0, num_tasks])


def _hold_rows(
    sweep: BlockRunner, rows: ChunkedRows, starts: Indices, num_chunks: int
) -> ChunkedRows:
    """Give each block its tasks' chunks of rows, padded with copies that have no weight."""
    is_shared = _has_shared_design(rows)
    per_chunk = rows._replace(design=None) if is_shared else rows

    def of_block(block: int) -> ChunkedRows:
        span = sweep.spans[block]
        chunks = starts[span.start] + np.arange(num_chunks)
        is_used = chunks < starts[span.stop]
        chunks = np.minimum(chunks, max(starts[span.stop] - 1, 0))
        selected = jax.tree.map(lambda values: values[chunks], per_chunk)
        task = np.clip(selected.task - span.start, 0, sweep.size - 1)
        return selected._replace(weights=selected.weights * is_used[:, None], task=task)

    held = sweep.hold(of_block)
    return held._replace(design=device_put(rows.design)) if is_shared else held
