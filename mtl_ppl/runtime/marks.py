"""The two marks that let a function of all the tasks run on blocks of them.

`over_all` marks a sum over tasks, and `PerTask` marks an argument or result with a value per task.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

Tree = TypeVar("Tree")

TOTAL = Primitive("over_all_tasks")

# Under a `jax.vmap` with this `axis_name`, `over_all` adds up along the mapped axis.
BLOCK_AXIS = "mtl_ppl blocks"


def over_all(sums: Tree) -> Tree:
    """Given sums over one block's tasks, return the sums over all the tasks.

    Ordinary JAX code has all the tasks in one block, and there this does nothing. The runtime cuts
    a function into stages at each call, and adds up the blocks between the stages. A call inside
    one of JAX's loops or branches prevents that: the function is then slower, and cannot be run by
    several processes.
    """
    return jax.tree.map(lambda leaf: TOTAL.bind(jnp.asarray(leaf)), sums)


def gradient_over_all(function: Callable[[Array], Array], point: Array) -> Array:
    """Return the gradient of a function of sums over tasks, at a point that all blocks share.

    Every block computes the function's whole value, so the blocks' gradients add up to the true
    one times the number of blocks, as they do under `jax.lax.psum`.
    """
    return over_all(jax.grad(function)(point)) / over_all(1.0)


class _MappedAxis(Protocol):
    name: Hashable
    size: int


def _total_under_vmap(
    mapped: _MappedAxis, values: Sequence[Array], axes: Sequence[int | None]
) -> tuple[Array, int | None]:
    (value,), (axis,) = values, axes
    if mapped.name != BLOCK_AXIS:
        return TOTAL.bind(value), axis
    return mapped.size * value if axis is None else value.sum(axis, dtype=value.dtype), None


TOTAL.def_impl(lambda value: value)
TOTAL.def_abstract_eval(lambda value: value)
mlir.register_lowering(TOTAL, lambda context, value: [value])
ad.deflinear2(TOTAL, lambda cotangent, value: [TOTAL.bind(cotangent)])
batching.fancy_primitive_batchers[TOTAL] = _total_under_vmap


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PerTask:
    """Marks the arguments and results whose second axis runs over tasks."""

    tree: PyTree


def is_marked(node: object) -> bool:
    return isinstance(node, PerTask)


def unmarked(tree: PyTree) -> PyTree:
    """Return the tree with each `PerTask` replaced by its contents."""
    return jax.tree.map(lambda x: x.tree if is_marked(x) else x, tree, is_leaf=is_marked)


def marks_of(structure: PyTreeDef) -> list[bool]:
    """Return whether each leaf of a tree with this structure is inside a `PerTask`."""
    tree = structure.unflatten([0] * structure.num_leaves)
    nodes = jax.tree.leaves(tree, is_leaf=is_marked)
    return [is_marked(node) for node in nodes for _ in jax.tree.leaves(node)]
