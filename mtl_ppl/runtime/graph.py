"""A traced function as a flat list of operations, cut into stages at its sums over tasks.

A total is a sum that `over_all` has marked. A value is local if it depends on a block's own tasks
other than through a total, and shared otherwise. Shared stages, which run once, alternate with
local stages, which run once for every block.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Primitive, Var, jaxprs_in_params
from jax.lax import copy_p

from mtl_ppl.runtime.marks import TOTAL
from mtl_ppl.support.types import AnyArray

# The parameter that holds the body of each kind of call. All derivatives were taken while tracing,
# so a call's custom rules are of no further use.
_CALL_BODIES = {
    "jit": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


class CannotCutError(Exception):
    """The function is valid JAX, but cannot be cut into stages."""


class TracedFunction(Protocol):
    """What we read of a jaxpr with constants. Its class differs between releases of JAX."""

    @property
    def constvars(self) -> Sequence[Var]: ...
    @property
    def consts(self) -> Sequence[AnyArray]: ...
    @property
    def invars(self) -> Sequence[Var]: ...
    @property
    def outvars(self) -> Sequence[Var | Literal]: ...
    @property
    def eqns(self) -> Sequence[JaxprEqn]: ...


@dataclass(eq=False)
class Value:
    """An array in the graph: an argument, a constant, or the output of an operation."""

    shape: tuple[int, ...]
    dtype: Any  # NumPy's, or JAX's own for a random key
    local: bool = False
    depth: int = 0  # the largest number of totals on any path to it
    source: "Operation | None" = None
    constant: AnyArray | None = None
    constant_key: Hashable = None  # equal for equal constants
    fixed: bool = False  # whether it depends on no argument


@dataclass(eq=False, kw_only=True)
class Operation:
    """One use of a JAX primitive."""

    primitive: Primitive
    params: Mapping[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    key: Hashable  # equal for equal primitives and parameters
    position: int  # in the order of tracing
    local: bool
    depth: int
    is_cheap: bool  # whether repeating it in each stage costs less than passing its result on


class Stage(NamedTuple):
    """Operations that are compiled together."""

    local: bool
    inputs: list[Value]
    operations: list[Operation]
    outputs: list[Value]
    totals: list[Operation]  # a local stage also computes its block's term of each of these
    released: list[Value]  # the inputs that no later stage needs


class _Dependencies(NamedTuple):
    operations: list[Operation]  # in an order in which they can run
    inputs: list[Value]


class Graph:
    """Holds each distinct operation once, with the bodies of all calls inlined."""

    def __init__(self, traced: TracedFunction, local: Sequence[bool]) -> None:
        """`local` says for each argument whether it differs from block to block."""
        self._constants: dict[Hashable, Value] = {}
        self._operations: dict[Hashable, Operation] = {}
        self._with_effects: list[Operation] = []
        self.arguments = [_value_of(variable) for variable in traced.invars]
        for argument, is_local in zip(self.arguments, local, strict=True):
            argument.local = is_local
        self.results = list(map(self._as_output, self._inline(traced, self.arguments)))

    def _as_output(self, value: Value) -> Value:
        """Copy a result that is a total, because a total is not the output of any stage."""
        if value.source is None or value.source.primitive is not TOTAL:
            return value
        (copy,) = self._add(copy_p, {}, [value], [Value(value.shape, value.dtype)])
        return copy

    def _inline(self, traced: TracedFunction, arguments: Sequence[Value]) -> list[Value]:
        values = dict(zip(traced.invars, arguments, strict=True))
        for variable, constant in zip(traced.constvars, traced.consts, strict=True):
            values[variable] = self._constant(variable, constant)

        def read(atom: Var | Literal) -> Value:
            return self._constant(atom, atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in traced.eqns:
            outputs = self._add_equation(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, traced.outvars))

    def _constant(self, atom: Var | Literal, constant: AnyArray) -> Value:
        value = _value_of(atom)
        if isinstance(value.dtype, np.dtype):
            constant = np.asarray(constant, value.dtype)
            value.constant_key = value.shape, value.dtype, constant.tobytes()
        else:  # a random key
            value.constant_key = id(constant)
        value.constant = constant
        value.fixed = True
        return self._constants.setdefault(value.constant_key, value)

    def _add_equation(self, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
        primitive, params = equation.primitive, equation.params
        if primitive.name in _CALL_BODIES:
            return self._inline(params[_CALL_BODIES[primitive.name]], inputs)
        if _has_inner_total(equation):
            raise CannotCutError(f"over_all was called inside a loop or branch ({primitive.name})")
        if primitive.name == "convert_element_type" and params["new_dtype"] == inputs[0].dtype:
            return inputs
        if primitive.name == "stop_gradient":  # all derivatives were taken while tracing
            return inputs
        outputs = list(map(_value_of, equation.outvars))
        return self._add(primitive, params, inputs, outputs, has_effects=bool(equation.effects))

    def _add(
        self,
        primitive: Primitive,
        params: Mapping[str, object],
        inputs: list[Value],
        outputs: list[Value],
        has_effects: bool = False,
    ) -> list[Value]:
        """Record an operation and return its outputs, or those of an identical earlier one."""
        key = primitive, *((name, _hashable(setting)) for name, setting in params.items())
        position = len(self._operations)
        # Two equal calls of `jax.debug.print` must both print.
        identity = position if has_effects else (key, *inputs)
        if identity in self._operations:
            return self._operations[identity].outputs

        is_total = primitive is TOTAL
        fixed = not (is_total or has_effects) and all(value.fixed for value in inputs)
        operation = Operation(
            primitive=primitive,
            params=params,
            inputs=inputs,
            outputs=outputs,
            key=key,
            position=position,
            local=not is_total and any(value.local for value in inputs),
            depth=is_total + max((value.depth for value in inputs), default=0),
            is_cheap=fixed or primitive.name == "broadcast_in_dim",
        )
        for output in outputs:
            output.source = operation
            output.local = operation.local
            output.depth = operation.depth
            output.fixed = fixed
        self._operations[identity] = operation
        if has_effects:
            self._with_effects.append(operation)
        return outputs

    def stages(self) -> list[Stage]:
        """Return stages that compute the results and have the side effects, and do nothing else.

        Each operation runs as late as it can, so that few local arrays are kept between stages.
        """
        local_effects = [op for op in self._with_effects if op.local]
        shared_effects = [op for op in self._with_effects if not op.local]
        local_results = [value for value in self.results if value.local]
        shared_results = [value for value in self.results if not value.local]
        needed = _dependencies(self.results + _inputs_of(self._with_effects), set()).operations
        totals = [op for op in needed if op.primitive is TOTAL]
        rounds = max(
            [op.depth for op in totals]
            + [op.depth + 1 for op in local_effects]
            + [value.depth + 1 for value in local_results],
            default=0,
        )

        available = set(self.arguments)
        scheduled: set[Operation] = set()
        stages: list[Stage] = []

        def add_stage(
            local: bool,
            wanted: list[Value],
            summed: Sequence[Operation] = (),
            effects: Sequence[Operation] = (),
        ) -> None:
            pending = [op for op in effects if op not in scheduled]
            operations, inputs = _dependencies(wanted + _inputs_of(pending), available)
            operations = _in_order({*operations, *pending})
            scheduled.update(operations)
            available.update(x for op in (*operations, *summed) for x in _passed_on(op))
            stages.append(
                Stage(local, inputs, operations, outputs=[], totals=list(summed), released=[])
            )

        for depth in range(1, rounds + 1):
            is_last = depth == rounds
            summed = [op for op in totals if op.depth == depth]
            effects = local_effects if is_last else []
            wanted = _inputs_of(summed) + (local_results if is_last else [])
            upstream = _dependencies(wanted + _inputs_of(effects), available).operations
            add_stage(False, [x for op in upstream if not op.local for x in _passed_on(op)])
            add_stage(True, wanted, summed, effects)
        add_stage(False, shared_results, effects=shared_effects)
        return self._with_outputs(stages)

    def _with_outputs(self, stages: Sequence[Stage]) -> list[Stage]:
        """Fill in what each stage passes on and releases, and drop those that do nothing."""
        kept: list[Stage] = []
        needed = set(self.results)
        with_effects = set(self._with_effects)
        for stage in reversed(stages):
            computed = (value for op in stage.operations for value in op.outputs)
            outputs = [x for x in computed if x in needed and x.local == stage.local]
            if outputs or stage.totals or not with_effects.isdisjoint(stage.operations):
                released = [value for value in stage.inputs if value not in needed]
                kept.append(stage._replace(outputs=outputs, released=released))
                needed = needed.difference(outputs).union(stage.inputs)
        return kept[::-1]


def _value_of(atom: Var | Literal) -> Value:
    if not isinstance(atom.aval, ShapedArray):
        raise CannotCutError(f"it uses {atom.aval}, which is not an ordinary array")
    return Value(atom.aval.shape, atom.aval.dtype)


def _dependencies(wanted: Iterable[Value], available: set[Value]) -> _Dependencies:
    """Return the operations that lead to the wanted values from the available ones."""
    inputs: dict[Value, None] = {}
    operations: set[Operation] = set()
    pending = list(wanted)
    while pending:
        value = pending.pop()
        if value in available:
            inputs[value] = None
        elif value.source is not None and value.source not in operations:
            operations.add(value.source)
            pending += value.source.inputs
    return _Dependencies(_in_order(operations), list(inputs))


def _in_order(operations: Iterable[Operation]) -> list[Operation]:
    return sorted(operations, key=lambda operation: operation.position)


def _inputs_of(operations: Iterable[Operation]) -> list[Value]:
    return [value for operation in operations for value in operation.inputs]


def _passed_on(operation: Operation) -> list[Value]:
    """Return the outputs that later stages receive, and so do not compute again."""
    return [] if operation.is_cheap else operation.outputs


def _has_inner_total(equation: JaxprEqn) -> bool:
    return any(
        inner.primitive is TOTAL or _has_inner_total(inner)
        for body in jaxprs_in_params(equation.params)
        for inner in body.eqns
    )


def _hashable(setting: object) -> Hashable:
    try:
        hash(setting)
    except TypeError:
        return id(setting)
    return setting
