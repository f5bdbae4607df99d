"""A function of one block, traced once and compiled in stages."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax

from mtl_ppl.runtime.graph import Graph, Value
from mtl_ppl.runtime.lanes import TaskMinorLayout, tracing_for_lanes
from mtl_ppl.runtime.marks import marks_of, unmarked
from mtl_ppl.runtime.steps import CompiledStage, compile_ahead, steps_of
from mtl_ppl.runtime.threads import in_background


class ArgumentShape(NamedTuple):
    """An argument, as one block sees it."""

    shape: tuple[int, ...]
    dtype: Any
    local: bool


class Program(NamedTuple):
    arguments: list[Value]
    steps: list[CompiledStage]
    results: list[Value]
    marks: list[bool]  # whether each result is per task
    structure: Any  # of the results
    compiling: list[Future[None]]

    @property
    def shapes(self) -> Any:
        return self.structure.unflatten(
            jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.results
        )

    def wait(self) -> None:
        """Return once every step has compiled."""
        for future in self.compiling:
            future.result()
        self.compiling.clear()


@lru_cache(maxsize=256)
def program_of(
    function: Callable[..., Any],
    static: Hashable,
    structure: Any,
    forms: tuple[ArgumentShape, ...],
    lanes: TaskMinorLayout,
    is_cut: bool,
) -> Program:
    """Trace `function(static, *arguments)`, and set its steps compiling side by side.

    With `is_cut`, a block may hold other than all the tasks.
    """

    def flat(*leaves: Any) -> Any:
        return function(static, *unmarked(structure.unflatten(leaves)))

    shapes = [jax.ShapeDtypeStruct(form.shape, form.dtype) for form in forms]
    with tracing_for_lanes():
        traced, returned = jax.make_jaxpr(flat, return_shape=True)(*shapes)
    graph, marks = (
        Graph(traced, [form.local for form in forms]),
        marks_of(jax.tree.structure(returned)),
    )
    if is_cut and any(x.local and not own for x, own in zip(graph.results, marks, strict=True)):
        raise RuntimeError(f"{function.__name__} adds up tasks without calling over_all.")
    steps = steps_of(graph.stages(), lanes, one_thread=is_cut)
    slowest_first = sorted(steps, key=lambda step: not step.local)
    compiling = [in_background(partial(compile_ahead, step, lanes)) for step in slowest_first]
    structure = jax.tree.structure(unmarked(returned))
    return Program(graph.arguments, steps, graph.results, marks, structure, compiling)
