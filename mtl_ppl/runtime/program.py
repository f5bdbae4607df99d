"""A function of one block, compiled in stages if it can be, and under plain `jax.jit` if not."""

import logging
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.stages import Compiled
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from mtl_ppl.runtime import backend, cache, stages
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.runtime.disk import DiskCache
from mtl_ppl.runtime.graph import Graph, TracedFunction
from mtl_ppl.runtime.layout import tracing_for_rewriting
from mtl_ppl.runtime.marks import BLOCK_AXIS, marks_of, unmarked
from mtl_ppl.runtime.threads import in_background
from mtl_ppl.runtime.tracing import tracing

_LOGGER = logging.getLogger(__name__)

# The resident memory of the compiled stages, for each operation as traced. Most are dropped.
_BYTES_PER_OPERATION = 4_000


class ArgumentShape(NamedTuple):
    """An array argument, as one block sees it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    local: bool  # whether it differs from block to block


class UnmarkedSumError(RuntimeError):
    """A result that should hold for all the tasks depends on one block's tasks alone."""


class Program:
    """`function(static, *arguments)` for one block, whose stages compile in the background."""

    def __init__(
        self,
        function: Callable[..., PyTree],
        static: Hashable,
        structure: PyTreeDef,
        arguments: tuple[ArgumentShape, ...],
        target: stages.Target,
        disk: DiskCache | None,
    ) -> None:
        def of_leaves(*leaves: Array) -> PyTree:
            return function(static, *unmarked(structure.unflatten(leaves)))

        # An error here is the function's own, and reaches the caller as it is.
        with tracing_for_rewriting():
            shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments]
            traced, returned = jax.make_jaxpr(of_leaves, return_shape=True)(*shapes)

        self.num_bytes = _BYTES_PER_OPERATION * cache.num_operations(traced)
        self.arguments = arguments
        self.result_shapes = unmarked(returned)
        self.result_structure = jax.tree.structure(self.result_shapes)
        self.result_is_per_task = marks_of(jax.tree.structure(returned))
        self.obstacle: str | None = None  # why the function does not run in stages
        self.run_plain = _plain_jit(of_leaves, arguments, self.result_is_per_task)
        self._name = function.__name__
        self._staged: stages.StagedFunction | None = None
        self._compiling: list[Future[Compiled]] = []
        try:
            self._start_stages(traced, target, disk)
        except UnmarkedSumError:
            raise
        except Exception as error:
            self._fall_back(error)

    def staged(self) -> stages.StagedFunction | None:
        """Wait for the stages to compile. None means that the caller must use `run_plain`."""
        try:
            for future in self._compiling:
                future.result()
        except Exception as error:
            self._fall_back(error)
        self._compiling = []
        return self._staged

    def __getstate__(self) -> dict[str, object]:
        """Return what a later process needs to run the stages, once they have compiled."""
        if self.staged() is None:
            raise TypeError(f"{self._name} does not run in stages.")
        return vars(self) | {"run_plain": None}

    def _start_stages(
        self, traced: TracedFunction, target: stages.Target, disk: DiskCache | None
    ) -> None:
        graph = Graph(traced, [argument.local for argument in self.arguments])
        results = zip(graph.results, self.result_is_per_task, strict=True)
        if target.is_cut and any(result.local and not per_task for result, per_task in results):
            raise UnmarkedSumError(f"{self._name} adds up tasks without calling over_all.")
        self._staged = stages.staged(graph, target, disk)
        slowest_first = sorted(self._staged.stages, key=lambda stage: not stage.local)
        for executable in (own for stage in slowest_first for own in stage.executables):
            executable.lower()
            self._compiling.append(in_background(executable.compile))

    def _fall_back(self, error: Exception) -> None:
        """Give up the stages, whatever the error.

        JAX has hundreds of primitives, and changes them between releases, so we cannot list the
        ways in which rewriting may fail. If the fault is the function's, plain `jit` raises too.
        """
        self.obstacle = str(error)
        self._staged = None
        _LOGGER.info("%s runs under plain jax.jit.", self._name, exc_info=error)


def program_of(
    function: Callable[..., PyTree],
    static: Hashable,
    structure: PyTreeDef,
    arguments: tuple[ArgumentShape, ...],
    target: stages.Target,
) -> Program:
    """Return the `Program` of these arguments, from the cache if it is there."""
    key = function, static, structure, arguments, target

    def build(disk: DiskCache | None) -> cache.Sized[Program]:
        program = Program(*key, disk)
        return cache.Sized(program, program.num_bytes, is_compiling=True)

    backend.require_usable()
    return cache.CACHE.get_lasting(key, build, tracing)


def _plain_jit(
    function: Callable[..., PyTree],
    arguments: Sequence[ArgumentShape],
    result_is_per_task: Sequence[bool],
) -> Callable[..., list[Array]]:
    """Return the function of all of a process's blocks at once, with nothing rewritten.

    It takes and returns leaves. Local arguments and results per task have a first axis of blocks.
    """
    in_axes = [0 if argument.local else None for argument in arguments]
    out_axes = [0 if per_task else None for per_task in result_is_per_task]

    def of_block(leaves: list[Array]) -> list[Array]:
        return jax.tree.leaves(function(*leaves))

    def plain(num_blocks: int, leaves: list[Array]) -> list[Array]:
        if num_blocks > 1:
            mapped = jax.vmap(
                of_block, (in_axes,), out_axes, axis_name=BLOCK_AXIS, axis_size=num_blocks
            )
            return mapped(leaves)
        # Some valid code cannot be mapped, so one block goes without `vmap`.
        leaves = [x if axis is None else x[0] for x, axis in zip(leaves, in_axes, strict=True)]
        results = zip(of_block(leaves), out_axes, strict=True)
        return [x if axis is None else x[None] for x, axis in results]

    return jit(plain, static_argnums=0)
