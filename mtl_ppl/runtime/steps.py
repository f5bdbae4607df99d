"""The stages of a graph as compiled functions."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mtl_ppl.runtime import rules
from mtl_ppl.runtime.graph import Operation, Stage, Value
from mtl_ppl.runtime.lanes import Held, TaskMinorLayout, as_written
from mtl_ppl.runtime.options import compiler_options

# With so few values in all, optimising a stage would take longer than a fit could gain by it.
_SMALL = 100_000


@dataclass(eq=False)
class Sums:
    """The totals of one stage, which travel as one vector."""

    totals: list[Operation]

    @property
    def edges(self) -> list[int]:
        return list(accumulate((math.prod(op.inputs[0].shape) for op in self.totals), initial=0))

    @property
    def shape(self) -> tuple[int]:
        return (self.edges[-1],)

    def unpack(self, vector: Any) -> dict[Value, Held]:
        parts = zip((op.outputs[0] for op in self.totals), self.edges, self.edges[1:], strict=False)
        return {x: as_written(lax.slice(vector, [a], [b]).reshape(x.shape)) for x, a, b in parts}


class CompiledStage(NamedTuple):
    """A compiled stage. Its function returns the outputs, and the vector of any totals."""

    local: bool
    inputs: list[Value | Sums]
    function: Any
    outputs: list[Value]
    sums: Sums
    spent: list[Value]  # the inputs that nothing later needs


def steps_of(
    stages: Sequence[Stage], lanes: TaskMinorLayout, one_thread: bool
) -> list[CompiledStage]:
    steps: list[CompiledStage] = []
    homes: dict[Value, Sums] = {}
    for stage in stages:
        inputs = list(dict.fromkeys(homes.get(value, value) for value in stage.inputs))
        function = _jitted(_Body.of(stage, inputs, lanes), one_thread)
        steps.append(
            CompiledStage(
                stage.local, inputs, function, stage.outputs, Sums(stage.totals), stage.spent
            )
        )
        homes |= {op.outputs[0]: steps[-1].sums for op in stage.totals}
    return steps


def compile_ahead(step: CompiledStage, lanes: TaskMinorLayout) -> None:
    """Compile a step before its first call, which other threads may do meanwhile for others."""

    def form(given: Value | Sums) -> jax.ShapeDtypeStruct:
        if isinstance(given, Sums):
            return jax.ShapeDtypeStruct(given.shape, np.float64)
        shape = tuple(given.shape[axis] for axis in lanes.order(given.shape))
        return jax.ShapeDtypeStruct(shape, lanes.dtype_of(given))

    with jax.enable_x64(True):
        step.function.lower(*map(form, step.inputs)).compile()


@dataclass(frozen=True)
class _Body:
    """A stage, equal to any that computes the same. Models that differ share some stages."""

    key: Hashable
    stage: Stage = field(compare=False)
    inputs: list[Value | Sums] = field(compare=False)
    lanes: TaskMinorLayout

    @classmethod
    def of(cls, stage: Stage, inputs: list[Value | Sums], lanes: TaskMinorLayout) -> "_Body":
        numbers: dict[Value, int] = {}

        def named(values: Sequence[Value]) -> Hashable:
            return tuple(
                (numbers.setdefault(x, len(numbers)), x.shape, x.dtype, x.constant_key)
                for x in values
            )

        given = [
            [x] if isinstance(x, Value) else [op.outputs[0] for op in x.totals] for x in inputs
        ]
        key: tuple[Any, ...] = (
            *((type(x), named(values)) for x, values in zip(inputs, given, strict=True)),
            *((op.key, named(op.inputs), named(op.outputs)) for op in stage.operations),
            named(stage.outputs),
            named([op.inputs[0] for op in stage.totals]),
        )
        return cls(key, stage, inputs, lanes)

    def run(self, *arrays: Any) -> tuple[list[Any], Any]:
        held: dict[Value, Held] = {}
        stage, lanes = self.stage, self.lanes
        for given, array in zip(self.inputs, arrays, strict=True):
            if isinstance(given, Sums):
                held |= given.unpack(array)
            else:
                held[given] = Held(array, lanes.order(given.shape))
        rules.run(lanes, stage.operations, held)
        outputs = [held[value].turned(lanes.order(value.shape)) for value in stage.outputs]
        summed = (op.inputs[0] for op in stage.totals)
        sums = [jnp.ravel(held[x].written if x in held else x.constant) for x in summed]
        return outputs, jnp.concatenate(sums, dtype=np.float64) if sums else None


@lru_cache(maxsize=1024)
def _jitted(body: _Body, one_thread: bool) -> Callable[..., Any]:
    operations = body.stage.operations
    cells = sum(math.prod(value.shape) for op in operations for value in op.outputs)
    loops = any(op.primitive.name in ("scan", "while") for op in operations)
    small = cells < _SMALL and not (loops and body.stage.local)

    def stage(*arrays: Any) -> Any:
        return body.run(*arrays)

    return jax.jit(stage, compiler_options=compiler_options(one_thread, level=0 if small else 1))
