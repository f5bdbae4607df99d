"""Run a stage's operations on arrays that are stored with the batch axis last.

`RULES` has a rule for each primitive that is common in EM's step. A rule takes its inputs in any
order of axes, and avoids transposing them. Any other operation, and any case that its rule does not
cover, runs unchanged on arrays in their logical order, which is slower and gives the same result.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from mtl_ppl.runtime.graph import Operation, Value
from mtl_ppl.runtime.layout import Order, Permuted, TaskMinorLayout
from mtl_ppl.support.types import AnyArray

# A matrix product that adds up no more terms than this is faster as multiplications and a sum.
_MOST_TERMS_MULTIPLIED_OUT = 8
# A sum over the batch axis is large if its result has more rows and more columns than this.
_LARGE_SIDE = 64


class Rule(NamedTuple):
    """How to run a primitive that has one output."""

    apply: Callable[..., Permuted]  # takes the layout, the operation and its inputs
    covers: Callable[[Operation], bool] = lambda op: True


def run(
    layout: TaskMinorLayout, operations: Sequence[Operation], arrays: dict[Value, Permuted]
) -> None:
    """Run the operations in turn, and add their outputs to `arrays`."""
    shared_layout = TaskMinorLayout(layout.lengths)
    for op in operations:
        inputs = [array_of(value, arrays) for value in op.inputs]
        outputs = _run_one(layout if op.local else shared_layout, op, inputs)
        arrays.update(zip(op.outputs, outputs, strict=True))


def array_of(value: Value, arrays: dict[Value, Permuted]) -> Permuted:
    """Return a value that is either a constant or already computed."""
    return arrays[value] if value.constant is None else Permuted.from_logical(value.constant)


def _run_one(layout: TaskMinorLayout, op: Operation, inputs: list[Permuted]) -> list[Permuted]:
    rule = RULES.get(op.primitive.name)
    if rule is not None and not rule.covers(op):
        rule = None
    # An operation with no rule may hold code of its own, which was traced in float64.
    precision = np.dtype("float64") if rule is None else layout.dtype
    inputs = [
        _cast(operand, precision) if value.dtype == np.float64 else operand
        for operand, value in zip(inputs, op.inputs, strict=True)
    ]
    is_batched = any(layout.batch_axis(x.shape) is not None for x in (*op.inputs, *op.outputs))
    if rule is not None and (is_batched or precision == np.float32):
        outputs = [rule.apply(layout, op, *inputs)]
    else:
        outputs = _unchanged(op, inputs)
    return [
        _cast(output, layout.dtype_of(value))
        for output, value in zip(outputs, op.outputs, strict=True)
    ]


def _cast(operand: Permuted, dtype: np.dtype) -> Permuted:
    array = operand.array
    if array.dtype == dtype:
        return operand
    if isinstance(array, np.ndarray):
        # A tiny constant guards a logarithm or a division, and must not become zero.
        limits = np.finfo(dtype)
        size = np.clip(np.abs(array), limits.tiny, limits.max)
        array = np.where(np.isfinite(array), np.sign(array) * size, array)
    return Permuted(array.astype(dtype), operand.order)


def _unchanged(op: Operation, inputs: Sequence[Permuted]) -> list[Permuted]:
    params = op.primitive.get_bind_params(op.params)
    results = op.primitive.bind(*(operand.logical for operand in inputs), **params)
    return list(map(Permuted.from_logical, results if op.primitive.multiple_results else [results]))


def _elementwise(layout: TaskMinorLayout, op: Operation, *inputs: Permuted) -> Permuted:
    order = layout.order(op.outputs[0].shape)
    arrays = (operand.in_order(order) if operand.order else operand.array for operand in inputs)
    return Permuted(op.primitive.bind(*arrays, **op.params), order)


def _broadcast_to(
    operand: Permuted, targets: Sequence[int], shape: Sequence[int], order: Order
) -> Array:
    """Broadcast to a logical shape, stored in this order. Axis i becomes its axis `targets[i]`."""
    axes = sorted(range(len(targets)), key=lambda axis: order.index(targets[axis]))
    stored_targets = [order.index(targets[axis]) for axis in axes]
    stored_shape = [shape[axis] for axis in order]
    return lax.broadcast_in_dim(operand.in_order(axes), stored_shape, stored_targets)


def _broadcast(layout: TaskMinorLayout, op: Operation, operand: Permuted) -> Permuted:
    shape = op.outputs[0].shape
    order = layout.order(shape)
    return Permuted(_broadcast_to(operand, op.params["broadcast_dimensions"], shape, order), order)


def _transpose(layout: TaskMinorLayout, op: Operation, operand: Permuted) -> Permuted:
    permutation = tuple(op.params["permutation"])
    return Permuted(operand.array, tuple(map(permutation.index, operand.order)))


def _reshape(layout: TaskMinorLayout, op: Operation, operand: Permuted) -> Permuted:
    before, after = op.inputs[0].shape, op.outputs[0].shape
    old_axis, new_axis = layout.batch_axis(before), layout.batch_axis(after)
    keeps_batch_axis = (
        old_axis is not None
        and new_axis is not None
        and before[old_axis] == after[new_axis]
        and math.prod(before[:old_axis]) == math.prod(after[:new_axis])
    )
    if not keeps_batch_axis:
        return Permuted.from_logical(lax.reshape(operand.logical, after))
    order = layout.order(after)
    stored = operand.in_order(layout.order(before))
    return Permuted(lax.reshape(stored, [after[axis] for axis in order]), order)


def _slice(layout: TaskMinorLayout, op: Operation, operand: Permuted) -> Permuted:
    starts, limits, strides = (
        op.params[name] and [op.params[name][axis] for axis in operand.order]
        for name in ("start_indices", "limit_indices", "strides")
    )
    return Permuted(lax.slice(operand.array, starts, limits, strides), operand.order)


def _pad(layout: TaskMinorLayout, op: Operation, operand: Permuted, fill: Permuted) -> Permuted:
    widths = [op.params["padding_config"][axis] for axis in operand.order]
    return Permuted(lax.pad(operand.array, fill.array, widths), operand.order)


def _concatenate(layout: TaskMinorLayout, op: Operation, *inputs: Permuted) -> Permuted:
    order = layout.order(op.outputs[0].shape)
    arrays = [operand.in_order(order) for operand in inputs]
    return Permuted(lax.concatenate(arrays, order.index(op.params["dimension"])), order)


def _sum_last_axis(array: AnyArray) -> Array:
    """Sum as a product with ones, because XLA vectorises that and not a plain sum."""
    *shape, size = array.shape
    rows = lax.reshape(array, (math.prod(shape), size))
    sums = lax.dot(rows, lax.full([size], 1, array.dtype), precision="highest")
    return lax.reshape(sums, shape)


def _reduce(layout: TaskMinorLayout, op: Operation, operand: Permuted) -> Permuted:
    axes, shape = op.params["axes"], op.inputs[0].shape
    order = layout.order(shape)
    array = operand.in_order(order)
    stored_axes = [order.index(axis) for axis in axes]
    is_sum = op.primitive.name == "reduce_sum"
    if is_sum and layout.batch_axis(shape) in axes and _has_one_float_dtype(op):
        array = _sum_last_axis(array)
        stored_axes.remove(len(order) - 1)
    if stored_axes:
        array = (lax.reduce_sum if is_sum else lax.reduce_max)(array, stored_axes)
    kept = [axis for axis in order if axis not in axes]
    return Permuted(array, tuple(map(sorted(kept).index, kept)))


class _Factor(NamedTuple):
    operand: Permuted
    indices: list[int]  # the index of each logical axis


class _Product(NamedTuple):
    """A `dot_general` in the manner of `einsum`, with numbers for indices.

    The first indices are the result's axes, and the rest are summed over.
    """

    left: _Factor
    right: _Factor
    shape: tuple[int, ...]  # of the result
    sizes: tuple[int, ...]  # of all the indices
    paired: list[int]  # the indices that both factors and the result have
    summed: list[int]
    batch_index: int | None  # the index of the layout's batch axis

    @classmethod
    def of(cls, layout: TaskMinorLayout, op: Operation, *operands: Permuted) -> "_Product":
        contracted, batched = op.params["dimension_numbers"]
        shape = op.outputs[0].shape
        sizes = (*shape, *(op.inputs[0].shape[axis] for axis in contracted[0]))
        paired = list(range(len(batched[0])))
        summed = list(range(len(shape), len(sizes)))
        free = iter(range(len(paired), len(shape)))
        factors = []
        for operand, summed_axes, paired_axes in zip(operands, contracted, batched, strict=True):
            known = dict(zip((*paired_axes, *summed_axes), paired + summed, strict=True))
            axes = range(len(operand.order))
            factors.append(_Factor(operand, [known[a] if a in known else next(free) for a in axes]))
        left, right = factors
        return cls(
            left=left,
            right=right,
            shape=shape,
            sizes=sizes,
            paired=paired,
            summed=summed,
            batch_index=layout.batch_axis(sizes),
        )

    @property
    def sums_batch(self) -> bool:
        return self.batch_index in self.summed

    @property
    def summed_within_task(self) -> list[int]:
        return [index for index in self.summed if index != self.batch_index]

    @property
    def is_large_sum(self) -> bool:
        """Whether the terms of its sum, held apart, would take far more memory than the factors."""
        sides = (
            set(x.indices).difference(self.paired, self.summed) for x in (self.left, self.right)
        )
        return self.sums_batch and min(map(self.size_of, sides)) > _LARGE_SIDE

    def size_of(self, indices: Iterable[int]) -> int:
        return math.prod(self.sizes[index] for index in indices)


def _product(layout: TaskMinorLayout, op: Operation, left: Permuted, right: Permuted) -> Permuted:
    product = _Product.of(layout, op, left, right)
    if _is_faster_multiplied_out(product):
        return _multiplied_out(layout, product)
    return _as_matrix_product(product)


def _is_faster_multiplied_out(product: _Product) -> bool:
    if product.batch_index is None or product.is_large_sum:
        return False
    within_task = product.summed_within_task
    is_short = bool(within_task) and product.size_of(within_task) <= _MOST_TERMS_MULTIPLIED_OUT
    # With a vector on one side, a product reads each value once however it is done.
    has_vector = len(product.summed) in (len(product.left.indices), len(product.right.indices))
    is_per_task = product.batch_index in product.paired
    return is_per_task or is_short or (has_vector and not product.sums_batch)


def _multiplied_out(layout: TaskMinorLayout, product: _Product) -> Permuted:
    """Multiply elementwise along the batch axis, and then add up."""
    within_task = product.summed_within_task
    result_order = layout.order(product.shape)
    summed_last = [index for index in product.summed if index == product.batch_index]
    order = (*within_task, *result_order, *summed_last)
    left, right = (
        _broadcast_to(factor.operand, factor.indices, product.sizes, order)
        for factor in (product.left, product.right)
    )
    terms = lax.mul(left, right)
    if within_task:
        terms = lax.reduce_sum(terms, range(len(within_task)))
    return Permuted(_sum_last_axis(terms) if summed_last else terms, result_order)


def _as_matrix_product(product: _Product) -> Permuted:
    """Reshape both factors to stacks of matrices, since XLA transposes anything else."""
    batch_index = product.batch_index
    left, right = product.left, product.right
    if batch_index in left.indices and not product.sums_batch:
        left, right = right, left
    # A sum over the batch axis is a matrix product of its own. Other sums then follow it.
    is_apart = product.sums_batch and not product.is_large_sum
    summed_later = product.summed_within_task if is_apart else []
    summed = [index for index in product.summed if index not in summed_later]
    summed.sort(key=lambda index: index == batch_index)
    stacked = product.paired + summed_later

    def free_indices(factor: _Factor) -> list[int]:
        free = set(factor.indices).difference(stacked, summed)
        return sorted(free, key=lambda index: (index == batch_index, index))

    def matrices(factor: _Factor, rows: list[int], columns: list[int]) -> Array:
        array = factor.operand.in_order([factor.indices.index(i) for i in stacked + rows + columns])
        stack_shape = array.shape[: len(stacked)]
        return lax.reshape(array, (*stack_shape, product.size_of(rows), product.size_of(columns)))

    left_free, right_free = free_indices(left), free_indices(right)
    stack_axes = list(range(len(stacked)))
    row_axis, column_axis = len(stacked), len(stacked) + 1
    if product.sums_batch:
        second, second_axis = matrices(right, right_free, summed), column_axis
    else:
        second, second_axis = matrices(right, summed, right_free), row_axis
    axes = ([column_axis], [second_axis]), (stack_axes, stack_axes)
    result = lax.dot_general(matrices(left, left_free, summed), second, axes, precision="highest")
    if summed_later:
        result = lax.reduce_sum(result, range(len(product.paired), len(stacked)))
    order = (*product.paired, *left_free, *right_free)
    return Permuted(lax.reshape(result, [product.shape[axis] for axis in order]), order)


def _has_one_float_dtype(op: Operation) -> bool:
    """A product of other or mixed dtypes has its own rules of promotion and accumulation."""
    dtypes = {value.dtype for value in (*op.inputs, *op.outputs)}
    return dtypes in ({np.dtype("float64")}, {np.dtype("float32")})


def _does_not_transpose(reshape: Operation) -> bool:
    return reshape.params["dimensions"] is None


_ELEMENTWISE = (
    "abs add add_any and convert_element_type digamma div eq erf erfc exp expm1 ge gt integer_pow "
    "is_finite le lgamma log log1p logistic lt max min mul ne neg not or pow rsqrt select_n sign "
    "sqrt square stop_gradient sub tanh"
)

RULES: dict[str, Rule] = {
    "broadcast_in_dim": Rule(_broadcast),
    "concatenate": Rule(_concatenate),
    "dot_general": Rule(_product, covers=_has_one_float_dtype),
    "pad": Rule(_pad),
    "reduce_max": Rule(_reduce),
    "reduce_sum": Rule(_reduce),
    "reshape": Rule(_reshape, covers=_does_not_transpose),
    "slice": Rule(_slice),
    "squeeze": Rule(_reshape),
    "transpose": Rule(_transpose),
    **dict.fromkeys(_ELEMENTWISE.split(), Rule(_elementwise)),
}
