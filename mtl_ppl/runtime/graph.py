"""A traced function as a flat list of operations, cut into stages at its totals.

A value is local if it depends on a block's own tasks other than through a total. Stages of shared
operations, which run once, alternate with stages of local ones, which run for every block.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, Primitive, jaxprs_in_params
from jax.lax import copy_p

from mtl_ppl.runtime.marks import TOTAL

# The parameter that holds the body of each kind of call. Derivatives have been taken by now.
_CALLS = {
    "jit": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: Any
    local: bool = False
    depth: int = 0  # the most totals on any path to it
    source: "Operation | None" = None
    constant: Any = None
    constant_key: Hashable = None
    fixed: bool = False  # whether it depends on no argument


@dataclass(eq=False)
class Operation:
    primitive: Primitive
    params: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    place: int
    key: Hashable  # of the primitive and its parameters

    @property
    def is_free(self) -> bool:
        """Whether repeating it in each stage costs less than handing its result on."""
        return self.outputs[0].fixed or self.primitive.name == "broadcast_in_dim"


class Stage(NamedTuple):
    local: bool
    inputs: list[Value]
    operations: list[Operation]
    outputs: list[Value]
    totals: list[Operation]  # whose inputs a local stage computes too
    spent: list[Value]  # the inputs that nothing later needs


class Graph:
    """Holds each distinct operation once, with all calls written out."""

    def __init__(self, traced: ClosedJaxpr, local: Sequence[bool]) -> None:
        self._known: dict[Hashable, Any] = {}
        self._count = 0
        shapes = zip(traced.in_avals, local, strict=True)
        self.arguments = [Value(aval.shape, aval.dtype, own) for aval, own in shapes]
        self.results = list(map(self._computed, self._call(traced, self.arguments)))

    def _computed(self, value: Value) -> Value:
        """Return a result that some stage puts out. A total is only ever an input."""
        if value.source is None or value.source.primitive is not TOTAL:
            return value
        return self._add(copy_p, {}, [value], [value])[0]

    def _call(self, traced: ClosedJaxpr, arguments: Sequence[Value]) -> list[Value]:
        body = traced.jaxpr
        values = dict(zip(body.invars, arguments, strict=True))
        for name, constant in zip(body.constvars, traced.consts, strict=True):
            values[name] = self._constant(constant, name.aval)

        def read(name: Any) -> Value:
            return (
                self._constant(name.val, name.aval) if isinstance(name, Literal) else values[name]
            )

        for equation in body.eqns:
            outputs = self._apply(equation, [read(name) for name in equation.invars])
            values.update(zip(equation.outvars, outputs, strict=True))
        return [read(name) for name in body.outvars]

    def _constant(self, given: Any, aval: Any) -> Value:
        if isinstance(aval.dtype, np.dtype):
            given = np.asarray(given, aval.dtype)
            key: Hashable = aval.shape, aval.dtype, given.tobytes()
        else:  # a random key
            key = id(given)
        value = Value(aval.shape, aval.dtype, constant=given, constant_key=key, fixed=True)
        return self._known.setdefault(key, value)

    def _apply(self, equation: Any, inputs: list[Value]) -> list[Value]:
        primitive, params = equation.primitive, equation.params
        if primitive.name in _CALLS:
            return self._call(params[_CALLS[primitive.name]], inputs)
        if any(map(_has_total, jaxprs_in_params(params))):
            raise RuntimeError(f"over_all was called inside a loop or branch ({primitive.name}).")
        if primitive.name == "convert_element_type" and params["new_dtype"] == inputs[0].dtype:
            return inputs
        return self._add(primitive, params, inputs, [name.aval for name in equation.outvars])

    def _add(
        self, primitive: Primitive, params: Any, inputs: list[Value], forms: Sequence[Any]
    ) -> list[Value]:
        kind = primitive, *((name, _key_of(x)) for name, x in params.items())
        key = kind, *inputs
        if key not in self._known:
            is_total = primitive is TOTAL
            operation = Operation(primitive, params, inputs, [], self._count, kind)
            local = not is_total and any(value.local for value in inputs)
            fixed = not is_total and all(value.fixed for value in inputs)
            depth = is_total + max((value.depth for value in inputs), default=0)
            operation.outputs = [
                Value(form.shape, form.dtype, local, depth, operation, fixed=fixed)
                for form in forms
            ]
            self._known[key], self._count = operation.outputs, self._count + 1
        return self._known[key]

    def stages(self) -> list[Stage]:
        """Return stages that compute the results, each as late as it can be, and nothing else."""
        totals = [op for op in _behind(self.results, set())[0] if op.primitive is TOTAL]
        rounds = max((op.outputs[0].depth for op in totals), default=0)
        own = [value for value in self.results if value.local]
        rounds = max(rounds, 1 + max((value.depth for value in own), default=-1))
        at_hand, drafts = set(self.arguments), []

        def draft(local: bool, wanted: list[Value], summed: list[Operation]) -> None:
            operations, inputs = _behind(wanted, at_hand)
            at_hand.update(x for op in operations if not op.is_free for x in op.outputs)
            at_hand.update(op.outputs[0] for op in summed)
            drafts.append(Stage(local, inputs, operations, [], summed, []))

        for depth in range(1, rounds + 1):
            summed = [op for op in totals if op.outputs[0].depth == depth]
            wanted = [op.inputs[0] for op in summed] + own * (depth == rounds)
            draft(False, _shared_part(wanted, at_hand), [])
            draft(True, wanted, summed)
        draft(False, [value for value in self.results if not value.local], [])

        stages, needed = [], set(self.results)
        for stage in reversed(drafts):
            made = (x for op in stage.operations for x in op.outputs)
            outputs = [value for value in made if value in needed and value.local == stage.local]
            if outputs or stage.totals:
                spent = [value for value in stage.inputs if value not in needed]
                stages.append(stage._replace(outputs=outputs, spent=spent))
                needed = needed.difference(outputs).union(stage.inputs)
        return stages[::-1]


def _behind(wanted: Iterable[Value], at_hand: set[Value]) -> tuple[list[Operation], list[Value]]:
    """Return the operations that lead to these values, in order, and the inputs that they read."""
    inputs: dict[Value, None] = {}
    operations, pending = set(), list(wanted)
    while pending:
        value = pending.pop()
        if value in at_hand:
            inputs[value] = None
        elif value.source is not None and value.source not in operations:
            operations.add(value.source)
            pending += value.source.inputs
    return sorted(operations, key=lambda operation: operation.place), list(inputs)


def _shared_part(wanted: list[Value], at_hand: set[Value]) -> list[Value]:
    """Return the shared values that a local stage needs for these, and should not compute."""
    operations = _behind(wanted, at_hand)[0]
    return [x for op in operations if not op.is_free for x in op.outputs if not x.local]


def _has_total(body: Any) -> bool:
    return any(
        equation.primitive is TOTAL or any(map(_has_total, jaxprs_in_params(equation.params)))
        for equation in body.eqns
    )


def _key_of(setting: Any) -> Hashable:
    try:
        hash(setting)
    except TypeError:
        return id(setting)
    return setting
