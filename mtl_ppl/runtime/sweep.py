"""Call a function of all the tasks, having written it for one block of them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import chain
from typing import Any

import jax
import numpy as np

from mtl_ppl.runtime.graph import Value
from mtl_ppl.runtime.lanes import Held, TaskMinorLayout
from mtl_ppl.runtime.marks import is_marked, marks_of
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.runtime.program import ArgumentShape, Program, program_of
from mtl_ppl.runtime.steps import CompiledStage
from mtl_ppl.runtime.threads import in_threads, shares_of

# The arrays that a call has so far, by their `Value`, or for totals by their `Sums`.
Store = dict[Any, Any]

_marks_of = lru_cache(maxsize=1024)(marks_of)


@dataclass(frozen=True, eq=False)
class Resident:
    """An argument that is already cut into blocks, each on its device."""

    parts: list[Any]
    shape: tuple[int, ...]  # of a block, as written
    dtype: Any
    whole: Any = None  # the array that was cut


@dataclass(frozen=True, eq=False)
class Sweep:
    """This process's tasks as blocks of one size. A short block is filled with repeats."""

    edges: Sequence[int]  # of the blocks, among the tasks
    size: int
    lanes: TaskMinorLayout
    processes: ProcessGroup = ProcessGroup()
    is_cut: bool = True  # whether a block may hold other than all the tasks

    @cached_property
    def spans(self) -> list[slice]:
        return list(map(slice, self.edges[:-1], self.edges[1:]))

    def hold(self, part: Callable[[int], Any], whole: Any = None) -> Any:
        """Put a tree of arrays per block on the devices, for use as an argument."""
        devices, forms = self.processes.devices or (None,), []

        def put(block: int) -> Any:
            tree = part(block)
            if not block:
                forms.append(tree)
            stored = jax.tree.map(self.lanes.store, tree)
            return jax.device_put(stored, devices[block % len(devices)] if devices[1:] else None)

        parts = list(chain(*self._by_share(lambda blocks: list(map(put, blocks)))))
        return jax.tree.map(
            lambda x, whole, *parts: Resident(list(parts), x.shape, x.dtype, whole),
            forms[0],
            jax.tree.map(lambda _: None, forms[0]) if whole is None else whole,
            *parts,
        )

    def hold_marked(self, tree: Any) -> Any:
        """Do the same for a tree whose arrays per task are marked."""

        def held(node: Any) -> Any:
            if not is_marked(node):
                return jax.device_put(node)
            whole = jax.tree.map(np.asarray, node.tree)
            return self.hold(lambda block: jax.tree.map(partial(self._cut, block), whole), whole)

        return jax.tree.map(held, tree, is_leaf=is_marked)

    def program(self, function: Callable[..., Any], static: Hashable, *arguments: Any) -> Program:
        leaves, structure = jax.tree.flatten(arguments)
        forms = tuple(map(self._form, leaves, _marks_of(structure)))
        return program_of(function, static, structure, forms, self.lanes, self.is_cut)

    def run(self, function: Callable[..., Any], static: Hashable, *arguments: Any) -> Any:
        """Return `function(static, *arguments)` in NumPy, as if it had all the team's tasks.

        The function marks its sums over tasks with `over_all`, and its results with `PerTask`.
        The caller has switched float64 on.
        """
        program = self.program(function, static, *arguments)
        given = dict(zip(program.arguments, jax.tree.leaves(arguments), strict=True))
        shared: Store = {x: self._stored(leaf) for x, leaf in given.items() if not x.local}
        local: list[Store] = [
            {x: self._part(block, leaf) for x, leaf in given.items() if x.local}
            for block in range(len(self.spans))
        ]
        program.wait()
        for step in program.steps:
            if step.local:
                shared[step.sums] = self._run_blocks(step, shared, local)
            else:
                outputs, _ = step.function(*(shared[x] for x in step.inputs))
                shared.update(zip(step.outputs, outputs, strict=True))

        def result(value: Value, marked: bool) -> np.ndarray:
            whole = getattr(given.get(value), "whole", given.get(value))
            if whole is not None and marked == value.local:
                return np.asarray(whole)
            if not marked:
                return self._written(value, local[0] if value.local else shared)
            return self._joined([self._written(value, x if value.local else shared) for x in local])

        return program.structure.unflatten(map(result, program.results, program.marks))

    def _run_blocks(self, step: CompiledStage, shared: Store, local: list[Store]) -> Any:
        def run(own: Store) -> Any:
            outputs, sums = step.function(*(own[x] if x in own else shared[x] for x in step.inputs))
            own.update(zip(step.outputs, outputs, strict=True))
            for value in step.spent:
                own.pop(value, None)
            return outputs if sums is None else sums

        if len(local) == self.processes.size == 1:
            return run(local[0])
        # Each thread waits for its block, so no more blocks than threads are under way.
        if not step.sums.totals:
            self._by_share(lambda blocks: [jax.block_until_ready(run(local[i])) for i in blocks])
            return None
        parts = self._by_share(lambda blocks: sum(np.asarray(run(local[i])) for i in blocks))
        return self.processes.sum(sum(parts))

    def _by_share(self, function: Callable[[range], Any]) -> list[Any]:
        device = jax.config.jax_default_device  # type: ignore[attr-defined]

        def in_context(blocks: range) -> Any:
            # JAX's settings belong to a thread.
            with jax.enable_x64(True), jax.default_device(device):
                return function(blocks)

        return in_threads(in_context, shares_of(len(self.spans)))

    def _form(self, leaf: Any, marked: bool) -> ArgumentShape:
        leaf = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        if isinstance(leaf, Resident) or not marked:
            return ArgumentShape(leaf.shape, leaf.dtype, isinstance(leaf, Resident))
        return ArgumentShape((len(leaf), self.size, *leaf.shape[2:]), leaf.dtype, True)

    def _stored(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | jax.Array) and self.lanes.axis(leaf.shape[:-1]) is None:
            return leaf
        return self.lanes.store(np.asarray(leaf), local=False)

    def _part(self, block: int, leaf: Any) -> Any:
        if isinstance(leaf, Resident):
            return leaf.parts[block]
        return self.lanes.store(self._cut(block, np.asarray(leaf)))

    def _cut(self, block: int, array: np.ndarray) -> np.ndarray:
        part = array[:, self.spans[block]]
        if part.shape[1] == self.size:
            return part
        return part.take(np.arange(self.size), axis=1, mode="clip")

    def _written(self, value: Value, store: Store) -> np.ndarray:
        if value.constant is not None:
            return value.constant
        stored = Held(np.asarray(store[value]), self.lanes.order(value.shape))
        return stored.written.astype(value.dtype, copy=False)

    def _joined(self, parts: list[np.ndarray]) -> np.ndarray:
        spans = zip(parts, self.spans, strict=True)
        pieces = [part[:, : span.stop - span.start] for part, span in spans]
        whole = np.empty((len(parts[0]), self.edges[-1], *parts[0].shape[2:]), parts[0].dtype)
        return np.concatenate(pieces, axis=1, out=whole)
