"""A model and its data, cut into blocks of tasks that all have one shape.

So a fit's temporary arrays are those of one block per thread, they stay in the cache, and what is
compiled does not depend on the number of tasks.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from mtl_ppl.core.analysis import analyse, is_exchangeable
from mtl_ppl.core.e_step import ObservedData
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.context import Facts
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.layout import ChunkedRows, round_up
from mtl_ppl.runtime.lanes import MOST_IN_LANES, TaskMinorLayout
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.runtime.sweep import Sweep

# The values in a block's Gram matrices and rows: what a core's cache holds a few times over.
_CELLS_ON_CPU = 1 << 16
# An accelerator needs far more to be busy.
_CELLS_ELSEWHERE = 1 << 24
# A block has at least so many tasks, unless they would have more values than that.
_LEAST_BLOCK, _MOST_CELLS = 64, 1 << 21
# Lanes of a power of two would put all of a task's values in the same few lines of the cache.
_SKEW = 8
# Blocks grow until no more than this share of their rows is filling.
_MOST_EMPTY = 0.6


@dataclass(frozen=True, eq=False)
class Blocks:
    """Tasks that are not exchangeable are one block, as they are."""

    sweep: Sweep
    joint: Joint  # of one block
    observed: ObservedData

    @classmethod
    def of(
        cls, joint: Joint, observed: ObservedData, processes: ProcessGroup, dtype: str = "float64"
    ) -> "Blocks":
        rows, exchangeable = observed.rows, is_exchangeable(joint)
        starts = _first_chunks(rows, joint.num_tasks)
        if exchangeable:
            size, room, edges = _cuts(joint, rows, starts)
        else:
            size, edges = joint.num_tasks, [0, joint.num_tasks]
            room = size if rows is None else len(rows.task)
        in_lanes = [size] if rows is None or rows.design.ndim == 2 else [size, room]
        is_narrow = len(joint.terms.varying) <= MOST_IN_LANES
        lengths = tuple(length for length in in_lanes if is_narrow and length >= _SKEW)
        sweep = Sweep(
            edges, size, TaskMinorLayout(lengths, np.dtype(dtype)), processes, exchangeable
        )

        held = ObservedData(None)
        if (gram := observed.gram) is not None:
            held = ObservedData(sweep.hold_marked(gram.marked))
        if rows is not None:
            held = held._replace(rows=_hold_rows(sweep, rows, starts, room))
        if exchangeable:
            counts = np.diff(edges)
            present = sweep.hold(lambda block: 1.0 * (np.arange(size) < counts[block])[None])
            held, joint = held._replace(present=present), _of_block(joint, size)
        return cls(sweep, jax.device_put(joint), held)

    @property
    def is_single(self) -> bool:
        """Whether the work on each task is in float32."""
        return self.sweep.lanes.dtype == np.float32

    def prepare(self, function: Callable[..., Any], static: Hashable, *arguments: Any) -> Any:
        """Start compiling what `run` will need, and return the shapes of its result."""
        return self.sweep.program(function, static, self.joint, self.observed, *arguments).shapes

    def run(self, function: Callable[..., Any], static: Hashable, *arguments: Any) -> Any:
        """Return `function(static, joint, observed, *arguments)`. See `Sweep.run`."""
        return self.sweep.run(function, static, self.joint, self.observed, *arguments)


def _of_block(joint: Joint, size: int) -> Joint:
    """Return the joint of so many tasks, without what would keep others from sharing its code."""
    terms = joint.terms
    if not (joint.prior.is_custom or terms.mapped):
        varying, common = tuple(range(len(terms.varying))), tuple(terms.common_places)
        terms = replace(terms, varying=varying, common=common, display_order=())
    return replace(joint, num_tasks=size, terms=terms, facts=Facts())


def _first_chunks(rows: ChunkedRows | None, num_tasks: int) -> Indices:
    """Return where each task's chunks of rows begin, and where the last that is in use ends."""
    if rows is None or rows.design.ndim == 2:
        return np.arange(num_tasks + 1)
    used = 1 + np.flatnonzero(rows.weights[:, 0]).max()
    return np.searchsorted(rows.task[:used], np.arange(num_tasks + 1))


def _size(joint: Joint, rows: ChunkedRows | None) -> int:
    """Return the number of tasks in a block, if their rows are even."""
    terms, count = joint.terms, joint.num_tasks
    # What is allowed for, not what is used, so that the shape is the same however rows are shared.
    cells = len(terms.varying) + (0 if rows is None else rows.y.size / count)
    cells *= (len(terms.names) + 1) * analyse(joint).copies
    budget = _CELLS_ON_CPU if jax.default_backend() == "cpu" else _CELLS_ELSEWHERE
    if (most := int(max(_MOST_CELLS, budget) / cells)) < _LEAST_BLOCK:
        # Such tasks are too large to repeat. An axis of length 1 would pass for a shared one.
        return max(2, math.ceil(count / math.ceil(count / max(most, 1))))
    full = max(round_up(int(budget / cells)) // 2, _LEAST_BLOCK)
    return min(full, round_up(max(count - _SKEW, _SKEW))) + _SKEW


def _cuts(joint: Joint, rows: ChunkedRows | None, starts: Indices) -> tuple[int, int, list[int]]:
    """Return how many tasks and chunks a block has room for, and the blocks' edges."""
    size, count = _size(joint, rows), joint.num_tasks
    if rows is None or rows.design.ndim == 2:
        return size, size, [*range(0, count, size), count]
    chunks, largest = len(rows.task), int(np.diff(starts).max())
    while size < count:
        room, edges = max(size * math.ceil(chunks / count), round_up(largest)), [0]
        while (first := edges[-1]) < count:
            full = np.searchsorted(starts, starts[first] + room, side="right") - 1
            edges.append(min(first + size, int(full)))
        if (len(edges) - 2) * room * (1 - _MOST_EMPTY) <= chunks:
            return size, room, edges
        size *= 2
    step = max(round_up(chunks) // 8, _SKEW)
    return size, math.ceil(chunks / step) * step, [0, count]


def _hold_rows(sweep: Sweep, rows: ChunkedRows, starts: Indices, room: int) -> ChunkedRows:
    """Give each block its tasks' chunks, and then repeats of a chunk with no weight."""
    is_shared = rows.design.ndim == 2
    own = rows._replace(design=None) if is_shared else rows

    def of_block(block: int) -> ChunkedRows:
        span = sweep.spans[block]
        chunks = starts[span.start] + np.arange(room)
        used = chunks < starts[span.stop]
        chunks = np.minimum(chunks, max(starts[span.stop] - 1, 0))
        part = jax.tree.map(lambda values: values[chunks], own)
        task = np.clip(part.task - span.start, 0, sweep.size - 1)
        return part._replace(weights=part.weights * used[:, None], task=task)

    held = sweep.hold(of_block)
    return held._replace(design=jax.device_put(rows.design)) if is_shared else held
