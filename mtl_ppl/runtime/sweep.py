"""Call a function of all the tasks, having written it for one block of them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain
from typing import TypeVar

import jax
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from mtl_ppl.runtime.backend import device_put
from mtl_ppl.runtime.layout import TaskMinorLayout
from mtl_ppl.runtime.marks import is_marked, marks_of
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.runtime.program import ArgumentShape, Program, program_of
from mtl_ppl.runtime.stages import CompiledStage, Result, StagedFunction, Target
from mtl_ppl.runtime.threads import in_threads, split_range
from mtl_ppl.support.concurrency import cached_property
from mtl_ppl.support.types import AnyArray

Outcome = TypeVar("Outcome")

# The arrays that a call has so far, by slot and in the stages' layout.
Store = dict[int, AnyArray]

_marks_of = lru_cache(maxsize=1024)(marks_of)


@dataclass(frozen=True, eq=False)
class Resident:
    """An argument that is already cut into blocks, each stored on its device."""

    parts: list[Array]  # one for each block
    shape: tuple[int, ...]  # the logical shape of one block
    dtype: np.dtype
    whole: np.ndarray | None = None  # the array that was cut, if there was one


# A leaf of a function's arguments. A shape alone is enough for `BlockRunner.program`.
Argument = Resident | AnyArray | float | jax.ShapeDtypeStruct


@dataclass(frozen=True, eq=False)
class BlockRunner:
    """This process's tasks as blocks of one size. A short block repeats its last task."""

    edges: Sequence[int]  # the index of each block's first task, and then the number of tasks
    size: int
    layout: TaskMinorLayout
    processes: ProcessGroup = ProcessGroup()
    is_cut: bool = True  # whether a block may hold fewer than all the tasks

    @cached_property
    def spans(self) -> list[slice]:
        """The tasks of each block."""
        return list(map(slice, self.edges[:-1], self.edges[1:]))

    @cached_property
    def _target(self) -> Target:
        devices = self.processes.devices
        own = devices if len(devices) > 1 else (jax.default_device.value,)
        return Target(self.layout, own, self.is_cut)

    def hold(self, of_block: Callable[[int], PyTree], whole: PyTree = None) -> PyTree:
        """Put each block's tree of arrays on its device, and return one tree of `Resident`s."""
        devices = self.processes.devices
        first = of_block(0)

        def put(block: int) -> PyTree:
            stored = jax.tree.map(self.layout.store, of_block(block) if block else first)
            device = devices[block % len(devices)] if len(devices) > 1 else None
            return device_put(stored, device)

        parts = list(chain(*self._in_threads(lambda blocks: list(map(put, blocks)))))
        return jax.tree.map(
            lambda x, whole, *parts: Resident(list(parts), x.shape, x.dtype, whole),
            first,
            jax.tree.map(lambda _: None, first) if whole is None else whole,
            *parts,
        )

    def hold_marked(self, tree: PyTree) -> PyTree:
        """Put a tree on the devices, with the arrays that are marked `PerTask` cut into blocks."""

        def put(node: PyTree) -> PyTree:
            if not is_marked(node):
                return device_put(node)
            whole = jax.tree.map(np.asarray, node.tree)
            return self.hold(lambda block: jax.tree.map(partial(self._cut, block), whole), whole)

        return jax.tree.map(put, tree, is_leaf=is_marked)

    def program(
        self, function: Callable[..., PyTree], static: Hashable, *arguments: PyTree
    ) -> Program:
        """Trace the function and start compiling it, unless that was done for these shapes."""
        return self._program(function, static, *jax.tree.flatten(arguments))

    def run(self, function: Callable[..., PyTree], static: Hashable, *arguments: PyTree) -> PyTree:
        """Return `function(static, *arguments)` in NumPy, as if it had every process's tasks.

        The function marks its sums over tasks with `over_all`, and its results per task with
        `PerTask`. The caller must have switched float64 on.
        """
        leaves, structure = jax.tree.flatten(arguments)
        program = self._program(function, static, leaves, structure)
        if (staged := program.staged()) is None:
            results = self._run_plain(program, leaves)
        else:
            results = self._run_stages(program, staged, leaves)
        return jax.tree.unflatten(program.result_structure, results)

    def _program(
        self,
        function: Callable[..., PyTree],
        static: Hashable,
        leaves: Sequence[Argument],
        structure: PyTreeDef,
    ) -> Program:
        shapes = tuple(map(self._shape_in_block, leaves, _marks_of(structure)))
        return program_of(function, static, structure, shapes, self._target)

    def _run_stages(
        self, program: Program, staged: StagedFunction, leaves: Sequence[Argument]
    ) -> list[np.ndarray]:
        shared: Store = {}
        local: list[Store] = [{} for _ in self.spans]
        for slot in staged.used:
            if not program.arguments[slot].local:
                shared[slot] = self._store_shared(leaves[slot])
                continue
            for block, store in enumerate(local):
                store[slot] = self._store_local(block, leaves[slot])
        for stage in staged.stages:
            if not stage.local:
                outputs, _ = stage.executables[0].compile()(*[shared[x] for x in stage.inputs])
                shared.update(zip(stage.outputs, outputs, strict=True))
            elif (totals := self._run_local_stage(stage, shared, local)) is not None:
                assert stage.totals is not None
                shared[stage.totals] = totals

        def in_block(result: Result, store: Store) -> np.ndarray:
            if result.constant is not None:
                return result.constant
            stored = (store if result.local else shared)[result.slot]
            return self.layout.restore(stored, result.shape, result.dtype)

        def value_of(result: Result, per_task: bool) -> np.ndarray:
            # An argument that is returned unchanged need not be put together again.
            argument = leaves[result.slot] if result.slot < len(leaves) else None
            whole = argument.whole if isinstance(argument, Resident) else argument
            if whole is not None and per_task == result.local:
                return np.asarray(whole)
            if per_task:
                return self._join([in_block(result, store) for store in local])
            return in_block(result, local[0])

        return list(map(value_of, staged.results, program.result_is_per_task))

    def _run_local_stage(
        self, stage: CompiledStage, shared: Store, local: list[Store]
    ) -> AnyArray | None:
        """Run a stage on every block, and return its totals over all the processes, if any."""
        on_each_device = [executable.compile() for executable in stage.executables]

        def run(block: int) -> tuple[list[Array], Array | None]:
            store, function = local[block], on_each_device[block % len(on_each_device)]
            outputs, terms = function(
                *[store[x] if x in store else shared[x] for x in stage.inputs]
            )
            store.update(zip(stage.outputs, outputs, strict=True))
            for slot in stage.released:
                del store[slot]
            return outputs, terms

        def terms_of(block: int) -> Array | None:
            _, terms = run(block)
            return terms

        def finish(blocks: range) -> None:
            for block in blocks:
                jax.block_until_ready(run(block))

        if len(local) == self.processes.size == 1:
            return terms_of(0)
        # Each thread waits for its block, so that no more blocks than threads are in memory.
        if stage.totals is None:
            self._in_threads(finish)
            return None
        sums = self._in_threads(lambda blocks: sum(np.asarray(terms_of(i)) for i in blocks))
        return self.processes.sum(np.asarray(sum(sums)))

    def _run_plain(self, program: Program, leaves: Sequence[Argument]) -> list[np.ndarray]:
        """Run all the blocks in one call of `jax.jit`, in float64 whatever the layout's dtype."""
        if self.processes.size > 1:
            raise ValueError(
                "This model cannot be fitted by several processes, because its code cannot be cut "
                f"into stages between which they exchange sums: {program.obstacle}. Fit it in one "
                "process, without distributed=True."
            )
        blocks = range(len(self.spans))
        stacked = [
            np.stack([self._logical(block, leaf) for block in blocks]) if argument.local else leaf
            for leaf, argument in zip(leaves, program.arguments, strict=True)
        ]
        results = map(np.asarray, program.run_plain(len(blocks), stacked))
        return [
            self._join(list(result)) if per_task else result
            for result, per_task in zip(results, program.result_is_per_task, strict=True)
        ]

    def _in_threads(self, function: Callable[[range], Outcome]) -> list[Outcome]:
        """Call the function on consecutive ranges of blocks."""
        device = jax.config.jax_default_device  # type: ignore[attr-defined]

        def with_settings(blocks: range) -> Outcome:
            # JAX's settings belong to a thread.
            with jax.enable_x64(True), jax.default_device(device):
                return function(blocks)

        return in_threads(with_settings, split_range(len(self.spans)), waits=True)

    def _shape_in_block(self, leaf: Argument, per_task: bool) -> ArgumentShape:
        if isinstance(leaf, Resident):
            return ArgumentShape(leaf.shape, leaf.dtype, local=True)
        array = leaf if isinstance(leaf, AnyArray | jax.ShapeDtypeStruct) else np.asarray(leaf)
        shape = (array.shape[0], self.size, *array.shape[2:]) if per_task else array.shape
        return ArgumentShape(shape, array.dtype, local=per_task)

    def _store_shared(self, leaf: Argument) -> AnyArray:
        array = leaf if isinstance(leaf, AnyArray) else np.asarray(leaf)
        if self.layout.batch_axis(array.shape[:-1]) is None:
            return array
        return self.layout.store(np.asarray(array), local=False)

    def _store_local(self, block: int, leaf: Argument) -> AnyArray:
        if isinstance(leaf, Resident):
            return leaf.parts[block]
        return self.layout.store(self._logical(block, leaf))

    def _logical(self, block: int, leaf: Argument) -> np.ndarray:
        """Return one block of a local argument, as the traced code sees it."""
        if not isinstance(leaf, Resident):
            return self._cut(block, np.asarray(leaf))
        if leaf.whole is not None:
            return self._cut(block, leaf.whole)
        return self.layout.restore(leaf.parts[block], leaf.shape, leaf.dtype)

    def _cut(self, block: int, array: np.ndarray) -> np.ndarray:
        tasks = array[:, self.spans[block]]
        if tasks.shape[1] == self.size:
            return tasks
        return tasks.take(np.arange(self.size), axis=1, mode="clip")

    def _join(self, blocks: list[np.ndarray]) -> np.ndarray:
        """Undo `_cut`, into an array that is contiguous in its logical order."""
        spans = zip(blocks, self.spans, strict=True)
        pieces = [block[:, : span.stop - span.start] for block, span in spans]
        first = blocks[0]
        whole = np.empty((len(first), self.edges[-1], *first.shape[2:]), first.dtype)
        return np.concatenate(pieces, axis=1, out=whole)
