"""Run operations with the tasks along the last axis in memory, whichever axis they are in the code.

A CPU's vector instructions run along the last axis. With tasks first, that axis holds a task's
five or so features, and XLA never reorders it. Here each array is held with its tasks, the lanes,
last. An operation with no rule for that gets its arrays in their written order, so a missing rule
or an axis that only happens to have the lanes' length costs time, and changes no result.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from mtl_ppl.runtime.graph import Operation, Value

Order = tuple[int, ...]  # the written axes, as they lie in memory

_ELEMENTWISE = frozenset(
    [
        "abs",
        "add",
        "add_any",
        "and",
        "convert_element_type",
        "digamma",
        "div",
        "eq",
        "erf",
        "erfc",
        "exp",
        "expm1",
        "ge",
        "gt",
        "integer_pow",
        "is_finite",
        "le",
        "lgamma",
        "log",
        "log1p",
        "logistic",
        "lt",
        "max",
        "min",
        "mul",
        "ne",
        "neg",
        "not",
        "or",
        "pow",
        "rsqrt",
        "select_n",
        "sign",
        "sqrt",
        "square",
        "stop_gradient",
        "sub",
        "tanh",
    ]
)
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")
# A matrix product that adds up no more terms than this is faster as multiplications and a sum.
_SHORT = 8

# With more features, a task's own matrices are large enough for BLAS and LAPACK.
MOST_IN_LANES = 32

_TRACING = ContextVar("tracing", default=False)


@contextmanager
def tracing_for_lanes() -> Iterator[None]:
    token = _TRACING.set(True)
    try:
        yield
    finally:
        _TRACING.reset(token)


def is_for_lanes() -> bool:
    """Whether the code being traced will run here, and so needs no tuning for small matrices."""
    return _TRACING.get()


class Held(NamedTuple):
    """An array whose axes are the written ones in this order."""

    array: Any
    order: Order

    def turned(self, order: Sequence[int]) -> Any:
        permutation = tuple(map(self.order.index, order))
        if permutation == tuple(range(len(order))):
            return self.array
        return self.array.transpose(permutation)

    @property
    def written(self) -> Any:
        return self.turned(range(len(self.order)))


def as_written(array: Any) -> Held:
    return Held(array, tuple(range(np.ndim(array))))


class Lanes(NamedTuple):
    """The lengths that mark an axis as lanes, and the precision of local values."""

    lengths: tuple[int, ...] = ()
    dtype: Any = np.dtype("float64")

    def axis(self, shape: Sequence[int]) -> int | None:
        return next((axis for axis, size in enumerate(shape) if size in self.lengths), None)

    def order(self, shape: Sequence[int]) -> Order:
        lanes, axes = self.axis(shape), range(len(shape))
        return tuple(axes) if lanes is None else (*axes[:lanes], *axes[lanes + 1 :], lanes)

    def dtype_of(self, value: Any) -> Any:
        return self.dtype if value.local and value.dtype == np.float64 else value.dtype

    def store(self, array: np.ndarray, local: bool = True) -> np.ndarray:
        """Return a NumPy array as a compiled stage takes it."""
        dtype = self.dtype_of(Value(array.shape, array.dtype, local))
        return np.asarray(array.transpose(self.order(array.shape)), dtype, order="C")

    def run(self, operations: Sequence[Operation], held: dict[Value, Held]) -> None:
        """Add the operations' outputs to the values held."""
        for op in operations:
            inputs = [held.get(value) or as_written(value.constant) for value in op.inputs]
            own = self if op.outputs[0].local else Lanes(self.lengths)
            outputs = own._apply(op, inputs)
            held.update(zip(op.outputs, outputs, strict=True))

    def _apply(self, op: Operation, inputs: list[Held]) -> list[Held]:
        name = op.primitive.name
        rule = _elementwise if name in _ELEMENTWISE else _RULES.get(name)
        # An operation with no rule may hold code of its own, which was traced in float64.
        dtype = np.dtype("float64") if rule is None else self.dtype
        inputs = [
            _cast(own, dtype) if value.dtype == np.float64 else own
            for own, value in zip(inputs, op.inputs, strict=True)
        ]
        if rule is None or not (self.dtype == np.float32 or self._has_lanes(op)):
            outputs = _as_it_is(op, inputs)
        else:
            outputs = [rule(self, op, *inputs)]
        return [_cast(own, self.dtype_of(x)) for own, x in zip(outputs, op.outputs, strict=True)]

    def _has_lanes(self, op: Operation) -> bool:
        return any(self.axis(value.shape) is not None for value in (*op.inputs, *op.outputs))


def _cast(held: Held, dtype: Any) -> Held:
    array = held.array
    if array.dtype == dtype:
        return held
    if isinstance(array, np.ndarray):
        # A tiny constant guards a logarithm or a division, and must not become zero.
        size = np.clip(np.abs(array), np.finfo(dtype).tiny, np.finfo(dtype).max)
        array = np.where(np.isfinite(array), np.sign(array) * size, array)
    return held._replace(array=array.astype(dtype))


def _as_it_is(op: Operation, inputs: Sequence[Held]) -> list[Held]:
    results = op.primitive.bind(*(own.written for own in inputs), **op.params)
    return list(map(as_written, results if op.primitive.multiple_results else [results]))


def _elementwise(lanes: Lanes, op: Operation, *inputs: Held) -> Held:
    order = lanes.order(op.outputs[0].shape)
    arrays = (own.turned(order) if own.order else own.array for own in inputs)
    return Held(op.primitive.bind(*arrays, **op.params), order)


def _spread(held: Held, places: Sequence[int], shape: Sequence[int], order: Order) -> Any:
    """Broadcast an array to a shape in this order, given the place there of each of its axes."""
    own = sorted(range(len(places)), key=lambda axis: order.index(places[axis]))
    places = [order.index(places[axis]) for axis in own]
    return lax.broadcast_in_dim(held.turned(own), [shape[axis] for axis in order], places)


def _broadcast(lanes: Lanes, op: Operation, held: Held) -> Held:
    shape = op.outputs[0].shape
    order = lanes.order(shape)
    return Held(_spread(held, op.params["broadcast_dimensions"], shape, order), order)


def _transpose(lanes: Lanes, op: Operation, held: Held) -> Held:
    return held._replace(order=tuple(map(tuple(op.params["permutation"]).index, held.order)))


def _reshape(lanes: Lanes, op: Operation, held: Held) -> Held:
    before, after = op.inputs[0].shape, op.outputs[0].shape
    old, new = lanes.axis(before), lanes.axis(after)
    if op.params.get("dimensions") is not None and op.primitive.name == "reshape":
        return _as_it_is(op, [held])[0]
    if old is None or new is None or _up_to(before, old) != _up_to(after, new):
        return as_written(lax.reshape(held.written, after))
    order = lanes.order(after)
    return Held(lax.reshape(held.turned(lanes.order(before)), [after[i] for i in order]), order)


def _up_to(shape: Sequence[int], axis: int) -> tuple[int, int]:
    return math.prod(shape[:axis]), shape[axis]


def _slice(lanes: Lanes, op: Operation, held: Held) -> Held:
    limits = (op.params[name] for name in ("start_indices", "limit_indices", "strides"))
    turned = (each and [each[axis] for axis in held.order] for each in limits)
    return held._replace(array=lax.slice(held.array, *turned))


def _pad(lanes: Lanes, op: Operation, held: Held, filling: Held) -> Held:
    widths = [op.params["padding_config"][axis] for axis in held.order]
    return held._replace(array=lax.pad(held.array, filling.array, widths))


def _concatenate(lanes: Lanes, op: Operation, *parts: Held) -> Held:
    order = lanes.order(op.outputs[0].shape)
    arrays = [part.turned(order) for part in parts]
    return Held(lax.concatenate(arrays, order.index(op.params["dimension"])), order)


def _sum_last(array: Any) -> Any:
    """Add up along the lanes as a product, which XLA vectorises and a sum it does not."""
    *shape, size = array.shape
    rows = lax.reshape(array, (math.prod(shape), size))
    sums = lax.dot(rows, lax.full([size], 1, array.dtype), precision="highest")
    return lax.reshape(sums, shape)


def _reduce(lanes: Lanes, op: Operation, held: Held) -> Held:
    axes, shape = op.params["axes"], op.inputs[0].shape
    order = lanes.order(shape)
    kept = [axis for axis in order if axis not in axes]
    places = [order.index(axis) for axis in axes]
    array, name = held.turned(order), op.primitive.name
    if name == "reduce_sum" and lanes.axis(shape) in axes and array.dtype.kind == "f":
        array, places = _sum_last(array), [place for place in places if place < len(order) - 1]
    array = getattr(lax, name)(array, places) if places else array
    return Held(array, tuple(map(sorted(kept).index, kept)))


def _product(lanes: Lanes, op: Operation, left: Held, right: Held) -> Held:
    contracted, batched = op.params["dimension_numbers"]
    shape, sides = op.outputs[0].shape, (left, right)
    # Number the axes as the result has them, with the contracted ones after those.
    labels, count = [], len(batched[0])
    for side, summed, batch in zip(sides, contracted, batched, strict=True):
        own = {axis: i for i, axis in enumerate(batch)}
        own |= {axis: len(shape) + i for i, axis in enumerate(summed)}
        for axis in sorted(set(side.order) - own.keys()):
            own[axis], count = count, count + 1
        labels.append([own[axis] for axis in range(len(own))])
    whole = (*shape, *(op.inputs[0].shape[axis] for axis in contracted[0]))
    place, inner = lanes.axis(whole), range(len(shape), len(whole))

    others = [label for label in inner if label != place]
    is_short = bool(others) and math.prod(whole[label] for label in others) <= _SHORT
    # With a vector on one side, a product reads each value once however it is done.
    is_short |= place not in inner and min(map(len, labels)) == len(inner)
    if place is not None and (place < len(batched[0]) or is_short):
        kept = (*lanes.order(shape), place) if place in inner else lanes.order(shape)
        order = (*others, *kept)
        terms = lax.mul(*(_spread(*each, whole, order) for each in zip(sides, labels, strict=True)))
        terms = lax.reduce_sum(terms, range(len(others))) if others else terms
        return Held(_sum_last(terms) if place in inner else terms, lanes.order(shape))

    # XLA transposes whatever is not already a plain product of matrices.
    if place in labels[0] and place not in inner:
        sides, labels = sides[::-1], labels[::-1]
    batch, summed = list(range(len(batched[0]))), list(inner)
    if place in inner:
        batch, summed = batch + others, [place]
    free = [sorted(set(own) - {*batch, *inner}, key=lambda x: (x == place, x)) for own in labels]

    def matrix(side: int, rows: list[int], columns: list[int]) -> Any:
        array = sides[side].turned([labels[side].index(x) for x in batch + rows + columns])
        sizes = (math.prod(whole[x] for x in group) for group in (rows, columns))
        return lax.reshape(array, (*array.shape[: len(batch)], *sizes))

    along_lanes, order = place in inner, (*range(len(batched[0])), *free[0], *free[1])
    second = matrix(1, free[1], summed) if along_lanes else matrix(1, summed, free[1])
    axes = ([len(batch) + 1], [len(batch) + along_lanes]), (list(range(len(batch))),) * 2
    product = lax.dot_general(matrix(0, free[0], summed), second, axes, precision="highest")
    if along_lanes and others:
        product = lax.reduce_sum(product, range(len(batched[0]), len(batch)))
    return Held(lax.reshape(product, [shape[axis] for axis in order]), order)


_RULES: dict[str, Callable[..., Held]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dot_general": _product,
    "pad": _pad,
    "reshape": _reshape,
    "slice": _slice,
    "squeeze": _reshape,
    "transpose": _transpose,
    **dict.fromkeys(_REDUCTIONS, _reduce),
}
