"""The two marks that let a function of all the tasks run on blocks: on sums, and on arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Tree = TypeVar("Tree")

TOTAL = Primitive("over_all_tasks")


def over_all(sums: Tree) -> Tree:
    """Given sums over the tasks in hand, return those over all the tasks.

    Ordinary JAX code has every task in hand, and there this does nothing. `Sweep` cuts a function
    at each mark, and adds up its blocks. A mark cannot be inside a loop or a branch of JAX's.
    """
    return jax.tree.map(lambda leaf: TOTAL.bind(jnp.asarray(leaf)), sums)


def gradient_over_all(function: Callable[[jax.Array], jax.Array], point: jax.Array) -> jax.Array:
    """Return the gradient of a function of totals in a point that all the blocks share.

    Every block computes the whole function. So each pulls back an equal part of it, as under
    `jax.lax.psum`, and their gradients add up.
    """
    return over_all(jax.grad(function)(point)) / over_all(1.0)


TOTAL.def_impl(lambda value: value)
TOTAL.def_abstract_eval(lambda value: value)
mlir.register_lowering(TOTAL, lambda context, value: [value])
ad.deflinear2(TOTAL, lambda cotangent, value: [TOTAL.bind(cotangent)])
batching.defvectorized(TOTAL)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PerTask:
    """Marks the arguments and results whose second axis runs over tasks."""

    tree: Any


def is_marked(node: Any) -> bool:
    return isinstance(node, PerTask)


def unmarked(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.tree if is_marked(x) else x, tree, is_leaf=is_marked)


def marks_of(structure: Any) -> list[bool]:
    """Return whether each leaf of a tree with this structure is marked."""
    tree = structure.unflatten([0] * structure.num_leaves)
    nodes = jax.tree.leaves(tree, is_leaf=is_marked)
    return [is_marked(node) for node in nodes for _ in jax.tree.leaves(node)]
