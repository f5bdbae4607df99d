"""Compile the stages of a graph. Stages that compute the same thing share their code."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mtl_ppl.runtime import rules
from mtl_ppl.runtime.compiled import Jitted, jit
from mtl_ppl.runtime.graph import Operation, Stage, Value
from mtl_ppl.runtime.layout import Permuted, TaskMinorLayout
from mtl_ppl.runtime.options import compiler_options

# If a stage computes fewer values than this, optimising it takes longer than a fit could gain.
_FEWEST_VALUES_TO_OPTIMISE = 100_000


@dataclass(eq=False)
class PackedTotals:
    """The totals of one stage, which are added up and passed on as one float64 vector."""

    totals: list[Operation]

    @property
    def values(self) -> list[Value]:
        return [op.outputs[0] for op in self.totals]

    @property
    def size(self) -> int:
        return sum(math.prod(value.shape) for value in self.values)

    def pack(self, arrays: dict[Value, Permuted]) -> Array | None:
        """Return one block's terms of the totals."""
        terms = [jnp.ravel(rules.array_of(op.inputs[0], arrays).logical) for op in self.totals]
        return jnp.concatenate(terms, dtype=np.float64) if terms else None

    def unpack(self, vector: Array) -> dict[Value, Permuted]:
        arrays = {}
        start = 0
        for value in self.values:
            stop = start + math.prod(value.shape)
            total = lax.slice(vector, [start], [stop]).reshape(value.shape).astype(value.dtype)
            arrays[value] = Permuted.from_logical(total)
            start = stop
        return arrays


StageInput = Value | PackedTotals


class CompiledStage(NamedTuple):
    """A stage as a function, which returns its outputs and its packed totals or None."""

    stage: Stage
    inputs: list[StageInput]
    function: Jitted
    totals: PackedTotals

    def compile(self, layout: TaskMinorLayout) -> None:
        """Compile ahead of the first call, so that several stages can compile at once."""

        def stored_shape(source: StageInput) -> jax.ShapeDtypeStruct:
            if isinstance(source, PackedTotals):
                return jax.ShapeDtypeStruct((source.size,), np.float64)
            shape = tuple(source.shape[axis] for axis in layout.order(source.shape))
            return jax.ShapeDtypeStruct(shape, layout.dtype_of(source))

        with jax.enable_x64(True):
            self.function.executable(*map(stored_shape, self.inputs)).compile()


def jit_stages(
    stages: Sequence[Stage], layout: TaskMinorLayout, one_thread: bool
) -> list[CompiledStage]:
    """Turn each stage into a jitted function, without compiling it yet."""
    jitted: list[CompiledStage] = []
    packed_in: dict[Value, PackedTotals] = {}
    for stage in stages:
        inputs: list[StageInput] = list(dict.fromkeys(packed_in.get(x, x) for x in stage.inputs))
        function = _jit(_Computation.of(stage, inputs, layout), one_thread)
        totals = PackedTotals(stage.totals)
        jitted.append(CompiledStage(stage, inputs, function, totals))
        packed_in |= dict.fromkeys(totals.values, totals)
    return jitted


@dataclass(frozen=True)
class _Computation:
    """A stage that equals any other which computes the same, even that of another model."""

    key: Hashable
    stage: Stage = field(compare=False)
    inputs: list[StageInput] = field(compare=False)
    layout: TaskMinorLayout

    @classmethod
    def of(cls, stage: Stage, inputs: list[StageInput], layout: TaskMinorLayout) -> "_Computation":
        numbers: dict[Value, int] = {}

        def describe(values: Sequence[Value]) -> Hashable:
            return tuple(
                (
                    numbers.setdefault(value, len(numbers)),
                    value.shape,
                    value.dtype,
                    layout.dtype_of(value),
                    value.constant_key,
                )
                for value in values
            )

        key = (
            *(
                (isinstance(x, Value), describe([x] if isinstance(x, Value) else x.values))
                for x in inputs
            ),
            *((op.key, describe(op.inputs), describe(op.outputs)) for op in stage.operations),
            describe(stage.outputs),
            describe([op.inputs[0] for op in stage.totals]),
        )
        return cls(key, stage, inputs, layout)

    def run(self, *stored: Array) -> tuple[list[Array], Array | None]:
        stage, layout = self.stage, self.layout
        arrays: dict[Value, Permuted] = {}
        for source, array in zip(self.inputs, stored, strict=True):
            if isinstance(source, PackedTotals):
                arrays |= source.unpack(array)
            else:
                arrays[source] = Permuted(array, layout.order(source.shape))
        rules.run(layout, stage.operations, arrays)
        outputs = [jnp.asarray(arrays[x].in_order(layout.order(x.shape))) for x in stage.outputs]
        return outputs, PackedTotals(stage.totals).pack(arrays)


# Each stays for as long as the cache holds its code, or a program that uses it.
_JITTED: WeakValueDictionary[Hashable, Jitted] = WeakValueDictionary()


def _jit(computation: _Computation, one_thread: bool) -> Jitted:
    if (known := _JITTED.get((computation, one_thread))) is not None:
        return known
    operations = computation.stage.operations
    num_values = sum(math.prod(value.shape) for op in operations for value in op.outputs)
    has_loop = any(op.primitive.name in ("scan", "while") for op in operations)
    optimise = num_values >= _FEWEST_VALUES_TO_OPTIMISE or (has_loop and computation.stage.local)

    # JAX's logs and profiles show this function's name.
    def stage(*stored: Array) -> tuple[list[Array], Array | None]:
        return computation.run(*stored)

    options = compiler_options(one_thread, level=int(optimise))
    jitted = jit(stage, compiler_options=options, uses_numpyro=False)
    return _JITTED.setdefault((computation, one_thread), jitted)
