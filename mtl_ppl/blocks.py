"""A model and its data, cut into blocks of tasks that all have one shape.

So a fit's temporary arrays are those of one block per thread, they stay in the cache, and what is
compiled does not depend on the number of tasks.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from mtl_ppl.data.labels import Indices
from mtl_ppl.data.layout import Rows, round_up
from mtl_ppl.expectation import Observed
from mtl_ppl.joint import Joint
from mtl_ppl.outline import is_exchangeable, outline_of
from mtl_ppl.runtime.lanes import MOST_IN_LANES, Lanes
from mtl_ppl.runtime.sweep import Sweep
from mtl_ppl.runtime.team import Team

# The values in a block's Gram matrices and rows: what a core's cache holds a few times over.
_CELLS_ON_CPU = 1 << 16
# An accelerator needs far more to be busy.
_CELLS_ELSEWHERE = 1 << 24
_LEAST_BLOCK = 64
# Lanes of a power of two would put all of a task's values in the same few lines of the cache.
_SKEW = 8
# Blocks grow until no more than this share of their rows is filling.
_MOST_EMPTY = 0.6


@dataclass(frozen=True, eq=False)
class Blocks:
    """Tasks that are not exchangeable are one block, as they are."""

    sweep: Sweep
    joint: Joint  # of one block
    observed: Observed

    @classmethod
    def of(cls, joint: Joint, observed: Observed, team: Team, dtype: str = "float64") -> "Blocks":
        rows, exchangeable = observed.rows, is_exchangeable(joint)
        starts = _first_chunks(rows, joint.num_tasks)
        size, room, edges = (
            joint.num_tasks,
            0 if rows is None else len(rows.task),
            [0, len(starts) - 1],
        )
        if exchangeable:
            size, room, edges = _cuts(joint, rows, starts)
        lengths = [size] * (len(joint.terms.varying) <= MOST_IN_LANES)
        lengths += [room] * (rows is not None and rows.design.ndim == 3 and bool(lengths))
        sweep = Sweep(edges, size, Lanes(tuple(lengths), np.dtype(dtype)), team, exchangeable)

        held = Observed(None)
        if (gram := observed.gram) is not None:
            held = Observed(sweep.hold_marked(gram.marked))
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
    if not (joint.prior._is_custom or terms.mapped):
        varying, common = tuple(range(len(terms.varying))), tuple(terms.common_places)
        terms = replace(terms, varying=varying, common=common, display_order=())
    return replace(joint, num_tasks=size, terms=terms, facts=type(joint.facts)())


def _first_chunks(rows: Rows | None, num_tasks: int) -> Indices:
    """Return where each task's chunks of rows begin, and where the last that is in use ends."""
    if rows is None or rows.design.ndim == 2:
        return np.arange(num_tasks + 1)
    used = 1 + np.flatnonzero(rows.weights[:, 0]).max()
    return np.searchsorted(rows.task[:used], np.arange(num_tasks + 1))


def _cuts(joint: Joint, rows: Rows | None, starts: Indices) -> tuple[int, int, list[int]]:
    """Return how many tasks and chunks a block has room for, and the blocks' edges."""
    terms, num_tasks = joint.terms, joint.num_tasks
    # What is allowed for, not what is used, so that the shape is the same however rows are shared.
    chunks, slots = (num_tasks, 0) if rows is None else rows.y.shape
    cells = (len(terms.varying) + slots * chunks / num_tasks) * (len(terms.names) + 1)
    budget = _CELLS_ON_CPU if jax.default_backend() == "cpu" else _CELLS_ELSEWHERE
    size = max(round_up(int(budget / cells / outline_of(joint).copies)) // 2, _LEAST_BLOCK) + _SKEW
    while size < num_tasks:
        room = max(size * -(-chunks // num_tasks), round_up(int(np.diff(starts).max())))
        edges = [0]
        while (first := edges[-1]) < num_tasks:
            full = np.searchsorted(starts, starts[first] + room, side="right") - 1
            edges.append(min(first + size, int(full)))
        if (len(edges) - 2) * room * (1 - _MOST_EMPTY) <= chunks:
            return size, room, edges
        size = 2 * size - _SKEW
    size = round_up(max(num_tasks - _SKEW, _SKEW)) + _SKEW
    if rows is None or rows.design.ndim == 2:
        return size, size, [0, num_tasks]
    step = max(round_up(chunks) // 8, _SKEW)
    return size, -(-chunks // step) * step, [0, num_tasks]


def _hold_rows(sweep: Sweep, rows: Rows, starts: Indices, room: int) -> Rows:
    """Give each block its tasks' chunks, and then repeats of a chunk with no weight."""
    is_shared = rows.design.ndim == 2
    own = rows._replace(design=None) if is_shared else rows

    def of_block(block: int) -> Rows:
        span = sweep.spans[block]
        chunks = starts[span.start] + np.arange(room)
        used = chunks < starts[span.stop]
        chunks = np.minimum(chunks, max(starts[span.stop] - 1, 0))
        part = jax.tree.map(lambda values: values[chunks], own)
        task = np.clip(part.task - span.start, 0, sweep.size - 1)
        return part._replace(weights=part.weights * used[:, None], task=task)

    held = sweep.hold(of_block)
    return held._replace(design=jax.device_put(rows.design)) if is_shared else held
