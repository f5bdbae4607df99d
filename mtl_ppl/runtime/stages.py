"""Compile the stages of a graph. Stages that compute the same thing share their code."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.stages import Traced

from mtl_ppl.runtime import rules
from mtl_ppl.runtime.disk import DiskCache
from mtl_ppl.runtime.executable import Executable, Settings
from mtl_ppl.runtime.graph import Graph, Operation, Stage, Value
from mtl_ppl.runtime.layout import Permuted, TaskMinorLayout
from mtl_ppl.runtime.options import CompilerSettings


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
    """A stage as a function, which returns its outputs and then any packed totals.

    A call of the whole function keeps its arrays in numbered slots.
    """

    local: bool
    executables: tuple[Executable, ...]  # for each device, or the first if it is shared
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    totals: int | None
    released: tuple[int, ...]  # the inputs that no later stage needs


class Result(NamedTuple):
    """Where a result of the function is found, and its logical shape and dtype in one block."""

    slot: int
    local: bool
    shape: tuple[int, ...]
    dtype: np.dtype
    constant: np.ndarray | None  # if it depends on no argument, and so is in no slot


class StagedFunction(NamedTuple):
    """A function as compiled stages. Its arguments are in the first slots."""

    stages: list[CompiledStage]
    results: list[Result]
    used: list[int]  # the slots of the arguments that it reads or returns


class Target(NamedTuple):
    """What stages are compiled for."""

    layout: TaskMinorLayout
    devices: tuple[jax.Device | None, ...]
    is_cut: bool  # whether a block may hold fewer than all the tasks


def staged(graph: Graph, target: Target, disk: DiskCache | None) -> StagedFunction:
    """Turn each of the graph's stages into a function, without compiling it yet."""
    slots: dict[StageInput, int] = {value: slot for slot, value in enumerate(graph.arguments)}

    def slot_of(source: StageInput) -> int:
        return slots.setdefault(source, len(slots))

    stages: list[CompiledStage] = []
    packed_in: dict[Value, PackedTotals] = {}
    for stage in graph.stages():
        inputs: list[StageInput] = list(dict.fromkeys(packed_in.get(x, x) for x in stage.inputs))
        computation, totals = (
            _Computation.of(stage, inputs, target.layout),
            PackedTotals(stage.totals),
        )
        devices = target.devices if stage.local else target.devices[:1]
        stages.append(
            CompiledStage(
                local=stage.local,
                executables=tuple(
                    _executable(computation, target.is_cut, x, disk) for x in devices
                ),
                inputs=tuple(map(slot_of, inputs)),
                outputs=tuple(map(slot_of, stage.outputs)),
                totals=slot_of(totals) if stage.totals else None,
                released=tuple(slot_of(value) for value in stage.released if value.local),
            )
        )
        packed_in |= dict.fromkeys(totals.values, totals)
    results = [
        Result(
            slot=slot_of(value),
            local=value.local,
            shape=value.shape,
            dtype=value.dtype,
            constant=None if value.constant is None else np.asarray(value.constant),
        )
        for value in graph.results
    ]
    read = {slot for stage in stages for slot in stage.inputs} | {x.slot for x in results}
    return StagedFunction(stages, results, sorted(read.intersection(range(len(graph.arguments)))))


class _Computation(NamedTuple):
    """A stage, with the key that it shares with any that computes the same, in any model."""

    key: Hashable
    stage: Stage
    inputs: list[StageInput]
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
            layout,
            *(
                (isinstance(x, Value), describe([x] if isinstance(x, Value) else x.values))
                for x in inputs
            ),
            *((op.key, describe(op.inputs), describe(op.outputs)) for op in stage.operations),
            describe(stage.outputs),
            describe([op.inputs[0] for op in stage.totals]),
        )
        return cls(key, stage, inputs, layout)

    def trace(self) -> Traced:
        def stored_shape(source: StageInput) -> jax.ShapeDtypeStruct:
            if isinstance(source, PackedTotals):
                return jax.ShapeDtypeStruct((source.size,), np.float64)
            shape = tuple(source.shape[axis] for axis in self.layout.order(source.shape))
            return jax.ShapeDtypeStruct(shape, self.layout.dtype_of(source))

        # JAX's logs and profiles show this function's name.
        def stage(*stored: Array) -> tuple[list[Array], Array | None]:
            return self.run(*stored)

        return jax.jit(stage).trace(*map(stored_shape, self.inputs))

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


# Each stays for as long as the cache holds a program that uses it.
_EXECUTABLES: WeakValueDictionary[Hashable, Executable] = WeakValueDictionary()


def _executable(
    computation: _Computation, one_thread: bool, device: jax.Device | None, disk: DiskCache | None
) -> Executable:
    compiler = CompilerSettings(
        one_thread, level=1, only_if_large=True, has_short_loops=not computation.stage.local
    )
    executable = Executable.of(computation.trace, compiler, Settings(True, device), disk)
    return _EXECUTABLES.setdefault((computation.key, one_thread, device, disk), executable)
