"""A mixture of families. Every prior is represented as one, usually with a single component.

Components of one kind form a stack: one family whose arrays all have a leading axis of components.
That axis has length 1 in an array on which the components agree, and `over` then does the work on
it once. An array "per component" has that leading axis across all the stacks, and tasks second.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap
from jaxtyping import Float, PyTree

from mtl_ppl.support.types import AnyArray

Tree = TypeVar("Tree")
# Mixtures can be nested. A component's path is its index at each level, from the outermost.
Path = tuple[int, ...]


def stacked(tree: Tree) -> Tree:
    """Make a stack of one component, by giving every array a leading axis."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], tree)


def component(tree: Tree, index: int = 0) -> Tree:
    """Return one component of a stack."""
    return jax.tree.map(lambda leaf: leaf[index % len(leaf)], tree)


def over(function: Callable[..., Tree], *args: PyTree, compact: bool = False) -> Tree:
    """Map a function over the components of its arguments. A leading axis of length 1 broadcasts.

    If `compact`, a result that depends only on such broadcast arrays also has an axis of length 1.
    """
    leaves, structure = jax.tree.flatten(args)
    axes = [0 if len(leaf) > 1 else None for leaf in leaves]
    leaves = [leaf if len(leaf) > 1 else leaf[0] for leaf in leaves]
    if 0 not in axes:
        return stacked(function(*jax.tree.unflatten(structure, leaves)))
    result_is_mapped = []

    # A batching rule is JAX's public way to learn which values are mapped. The first argument is
    # one that certainly is, so that the rule is always called.
    @custom_vmap
    def record(mapped: Array, result: Tree) -> tuple[()]:
        return ()

    @record.def_vmap
    def _(
        size: int, is_mapped: Sequence[PyTree], mapped: Array, result: Tree
    ) -> tuple[tuple[()], tuple[()]]:
        _, of_result = is_mapped
        result_is_mapped.append(of_result)
        return (), ()

    def call(*leaves: Array) -> Tree:
        result = function(*jax.tree.unflatten(structure, leaves))
        if compact:
            record(leaves[axes.index(0)], result)
        return result

    result = jax.vmap(call, tuple(axes))(*leaves)
    if not compact:
        return result
    return jax.tree.map(lambda x, is_mapped: x if is_mapped else x[:1], result, result_is_mapped[0])


def prefix_of(path: Path) -> str:
    """Return what the names of a component's sites start with, such as "1.0."."""
    return "".join(f"{choice}." for choice in path)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FamilyMixture:
    """The prior of the tasks' coefficients, as stacks of weighted components."""

    log_weights: Float[Array, "components #tasks"]  # noqa: F821 (read as a comment)
    # One for each stack: a `Family`, or an `Opaque` that is not yet wrapped in a `Conditional`.
    families: tuple[Any, ...]
    paths: tuple[tuple[Path, ...], ...] = field(metadata={"static": True})  # per stack
    # Per component, the value of each discrete local site that is summed out.
    labels: dict[str, Array] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """The number of components."""
        return len(self.log_weights)

    def split(self, tree: Tree) -> list[Tree]:
        """Cut arrays per component into the stacks."""

        def between(start: int, end: int) -> Tree:
            return jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else leaf[start:end], tree)

        edges = accumulate(map(len, self.paths), initial=0)
        return [between(start, end) for start, end in pairwise(edges)]

    def join(self, per_stack: Sequence[Tree]) -> Tree:
        """Undo `split`. Every array of the result has an entry for each component."""

        def concatenate(*leaves: Array) -> Array:
            expanded = [
                jnp.broadcast_to(leaf, (len(paths), *leaf.shape[1:]))
                for leaf, paths in zip(leaves, self.paths, strict=True)
            ]
            return jnp.concatenate(expanded)

        return jax.tree.map(concatenate, *per_stack)

    def map(self, function: Callable[..., Tree], *per_stack: Sequence[PyTree]) -> list[Tree]:
        """Call `function(family, ...)` for each component, and return the results per stack."""
        return [over(function, *args) for args in zip(self.families, *per_stack, strict=True)]

    def local(
        self, per_stack: Sequence[dict[str, Array]], log_responsibilities: Array
    ) -> dict[str, Array]:
        """Return the memberships, and each local site averaged over the components that have it.

        A nested mixture has a membership of its own, given that the task is in that mixture.
        """
        paths = [path for stack in self.paths for path in stack]
        sites_by_component = (
            component(sites, position)
            for sites, stack in zip(per_stack, self.paths, strict=True)
            for position in range(len(stack))
        )
        # For each name, its values under each component that has it.
        by_name: dict[str, dict[int, AnyArray]] = {}
        for index, (path, sites) in enumerate(zip(paths, sites_by_component, strict=True)):
            for name, values in (sites | component(self.labels, index)).items():
                by_name.setdefault(name, {})[index] = values
            for depth, choice in enumerate(path):
                parent = path[:depth]
                num_choices = 1 + max(other[depth] for other in paths if other[:depth] == parent)
                one_hot = np.eye(num_choices)[choice][None]
                by_name.setdefault(f"{prefix_of(parent)}membership", {})[index] = one_hot

        def average(by_component: dict[int, AnyArray]) -> Array:
            # The floor gives a task that is in none of these components their plain average.
            log_weights = jnp.maximum(log_responsibilities[np.array(list(by_component))], -1e30)
            values = jnp.stack(jnp.broadcast_arrays(*by_component.values()))
            weights = jnp.expand_dims(jax.nn.softmax(log_weights, axis=0), range(2, values.ndim))
            return (weights * values).sum(axis=0)

        return {name: average(by_component) for name, by_component in by_name.items()}


def choose(log_odds: Float[Array, "components tasks"], uniform: Float[Array, " tasks"]) -> Array:
    """Draw each task's component from its uniform value, and return the choices one-hot."""
    below = jnp.cumsum(jax.nn.softmax(log_odds, axis=0), axis=0)[:-1] < uniform
    return jax.nn.one_hot(below.sum(axis=0), len(log_odds), axis=0, dtype=log_odds.dtype)
