"""Run operations on arrays that are held in lanes.

An operation with no rule gets its arrays in their written order, which is slower and as right.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from mtl_ppl.runtime.graph import Operation, Value
from mtl_ppl.runtime.lanes import Held, Order, TaskMinorLayout, as_written

_ELEMENTWISE = (
    "abs add add_any and convert_element_type digamma div eq erf erfc exp expm1 ge gt integer_pow "
    "is_finite le lgamma log log1p logistic lt max min mul ne neg not or pow rsqrt select_n sign "
    "sqrt square stop_gradient sub tanh"
)
# A matrix product that adds up no more terms than this is faster as multiplications and a sum.
_SHORT = 8


def run(lanes: TaskMinorLayout, operations: Sequence[Operation], held: dict[Value, Held]) -> None:
    """Add the operations' outputs to the values held."""
    for op in operations:
        inputs = [held.get(value) or as_written(value.constant) for value in op.inputs]
        outputs = _apply(
            lanes if op.outputs[0].local else TaskMinorLayout(lanes.lengths), op, inputs
        )
        held.update(zip(op.outputs, outputs, strict=True))


def _apply(lanes: TaskMinorLayout, op: Operation, inputs: list[Held]) -> list[Held]:
    rule = _RULES.get(op.primitive.name)
    # An operation with no rule may hold code of its own, which was traced in float64.
    dtype = np.dtype("float64") if rule is None else lanes.dtype
    inputs = [
        _cast(own, dtype) if value.dtype == np.float64 else own
        for own, value in zip(inputs, op.inputs, strict=True)
    ]
    has_lanes = any(lanes.axis(value.shape) is not None for value in (*op.inputs, *op.outputs))
    if rule is not None and (has_lanes or dtype == np.float32):
        outputs = [rule(lanes, op, *inputs)]
    else:
        outputs = _as_it_is(op, inputs)
    return [_cast(own, lanes.dtype_of(x)) for own, x in zip(outputs, op.outputs, strict=True)]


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


def _elementwise(lanes: TaskMinorLayout, op: Operation, *inputs: Held) -> Held:
    order = lanes.order(op.outputs[0].shape)
    arrays = (own.turned(order) if own.order else own.array for own in inputs)
    return Held(op.primitive.bind(*arrays, **op.params), order)


def _spread(held: Held, places: Sequence[int], shape: Sequence[int], order: Order) -> Any:
    """Broadcast an array to a shape in this order, given the place there of each of its axes."""
    own = sorted(range(len(places)), key=lambda axis: order.index(places[axis]))
    places = [order.index(places[axis]) for axis in own]
    return lax.broadcast_in_dim(held.turned(own), [shape[axis] for axis in order], places)


def _broadcast(lanes: TaskMinorLayout, op: Operation, held: Held) -> Held:
    shape = op.outputs[0].shape
    order = lanes.order(shape)
    return Held(_spread(held, op.params["broadcast_dimensions"], shape, order), order)


def _transpose(lanes: TaskMinorLayout, op: Operation, held: Held) -> Held:
    return held._replace(order=tuple(map(tuple(op.params["permutation"]).index, held.order)))


def _reshape(lanes: TaskMinorLayout, op: Operation, held: Held) -> Held:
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


def _slice(lanes: TaskMinorLayout, op: Operation, held: Held) -> Held:
    limits = (op.params[name] for name in ("start_indices", "limit_indices", "strides"))
    turned = (each and [each[axis] for axis in held.order] for each in limits)
    return held._replace(array=lax.slice(held.array, *turned))


def _pad(lanes: TaskMinorLayout, op: Operation, held: Held, filling: Held) -> Held:
    widths = [op.params["padding_config"][axis] for axis in held.order]
    return held._replace(array=lax.pad(held.array, filling.array, widths))


def _concatenate(lanes: TaskMinorLayout, op: Operation, *parts: Held) -> Held:
    order = lanes.order(op.outputs[0].shape)
    arrays = [part.turned(order) for part in parts]
    return Held(lax.concatenate(arrays, order.index(op.params["dimension"])), order)


def _sum_last(array: Any) -> Any:
    """Add up along the lanes as a product, which XLA vectorises and a sum it does not."""
    *shape, size = array.shape
    rows = lax.reshape(array, (math.prod(shape), size))
    sums = lax.dot(rows, lax.full([size], 1, array.dtype), precision="highest")
    return lax.reshape(sums, shape)


def _reduce(lanes: TaskMinorLayout, op: Operation, held: Held) -> Held:
    axes, shape = op.params["axes"], op.inputs[0].shape
    order = lanes.order(shape)
    kept = [axis for axis in order if axis not in axes]
    places = [order.index(axis) for axis in axes]
    array, name = held.turned(order), op.primitive.name
    if name == "reduce_sum" and lanes.axis(shape) in axes and array.dtype.kind == "f":
        array, places = _sum_last(array), [place for place in places if place < len(order) - 1]
    array = getattr(lax, name)(array, places) if places else array
    return Held(array, tuple(map(sorted(kept).index, kept)))


def _labels(product: Operation) -> list[list[int]]:
    """Number each factor's axes as the result has them, with the contracted ones after those."""
    contracted, batched = product.params["dimension_numbers"]
    labels, count = [], len(batched[0])
    for factor, summed, batch in zip(product.inputs, contracted, batched, strict=True):
        own = {axis: i for i, axis in enumerate(batch)}
        own |= {axis: len(product.outputs[0].shape) + i for i, axis in enumerate(summed)}
        for axis in sorted(set(range(len(factor.shape))) - own.keys()):
            own[axis], count = count, count + 1
        labels.append([own[axis] for axis in range(len(own))])
    return labels


def _product(lanes: TaskMinorLayout, op: Operation, left: Held, right: Held) -> Held:
    contracted, batched = op.params["dimension_numbers"]
    shape, sides, labels = op.outputs[0].shape, (left, right), _labels(op)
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
        batch, summed = batch + others, [label for label in inner if label == place]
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
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min"), _reduce),
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
}
