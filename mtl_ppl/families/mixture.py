"""A mixture of families. Every prior is one, most with a single component.

Components of one kind form a block, whose family has a leading axis on every array. That axis
has length 1 where the components agree, and `over` then does their common work once. Arrays per
component have the same leading axis, over all the blocks, and tasks come second.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap
from jaxtyping import Float

Tree = TypeVar("Tree")
# A component's choice in each of the nested mixtures that lead to it.
Path = tuple[int, ...]


def stacked(tree: Tree) -> Tree:
    """Give every array a leading axis of one component."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], tree)


def component(tree: Tree, index: int = 0) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index % len(leaf)], tree)


def over(function: Callable[..., Tree], *args: Any, compact: bool = False) -> Tree:
    """Map a function over the leading axis of its arguments, which broadcasts.

    If `compact`, a result that is computed from shared arrays alone has an axis of length 1.
    """
    leaves, structure = jax.tree.flatten(args)
    axes = [0 if len(leaf) > 1 else None for leaf in leaves]
    leaves = [leaf if len(leaf) > 1 else leaf[0] for leaf in leaves]
    if 0 not in axes:
        return stacked(function(*jax.tree.unflatten(structure, leaves)))
    differs = []

    # A batching rule is JAX's public way to learn which values are mapped.
    @custom_vmap
    def note(mapped: Array, result: Any) -> tuple[()]:
        return ()

    @note.def_vmap
    def _(size: int, is_mapped: Any, mapped: Array, result: Any) -> Any:
        differs.append(is_mapped[1])
        return (), ()

    def call(*leaves: Array) -> Tree:
        result = function(*jax.tree.unflatten(structure, leaves))
        if compact:
            note(leaves[axes.index(0)], result)
        return result

    result = jax.vmap(call, tuple(axes))(*leaves)
    return (
        jax.tree.map(lambda x, own: x if own else x[:1], result, differs[0]) if compact else result
    )


def prefix_of(path: Path) -> str:
    return "".join(f"{choice}." for choice in path)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FamilyMixture:
    log_weights: Float[Array, "components #tasks"]  # noqa: F821 (read as a comment)
    families: tuple[Any, ...]
    paths: tuple[tuple[Path, ...], ...] = field(metadata={"static": True})  # per block

    @property
    def size(self) -> int:
        return len(self.log_weights)

    def split(self, tree: Tree) -> list[Tree]:
        """Cut arrays per component into the blocks."""

        def part(start: int, end: int) -> Tree:
            return jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else leaf[start:end], tree)

        ends = list(accumulate(map(len, self.paths), initial=0))
        return list(map(part, ends[:-1], ends[1:]))

    def join(self, parts: Sequence[Tree]) -> Tree:
        """Undo `split`, giving every array all the components."""

        def together(*leaves: Array) -> Array:
            sized = zip(leaves, self.paths, strict=True)
            return jnp.concatenate([jnp.broadcast_to(x, (len(p), *x.shape[1:])) for x, p in sized])

        return jax.tree.map(together, *parts)

    def map(self, function: Callable[..., Tree], *per_block: Sequence[Any]) -> list[Tree]:
        """Call `function(family, ...)` for each component, and return the results per block."""
        return [over(function, *args) for args in zip(self.families, *per_block, strict=True)]

    def local(
        self, per_block: Sequence[dict[str, Array]], log_responsibilities: Array
    ) -> dict[str, Array]:
        """Return the memberships, and each site averaged over the components that have it."""
        found: dict[str, list[tuple[int, Array]]] = {}
        places = [
            (sites, i)
            for sites, p in zip(per_block, self.paths, strict=True)
            for i in range(len(p))
        ]
        paths = [path for block in self.paths for path in block]
        for index, (path, (sites, place)) in enumerate(zip(paths, places, strict=True)):
            for name, values in component(sites, place).items():
                found.setdefault(name, []).append((index, values))
            for depth, choice in enumerate(path):
                choices = 1 + max(p[depth] for p in paths if p[:depth] == path[:depth])
                name = f"{prefix_of(path[:depth])}membership"
                found.setdefault(name, []).append((index, np.eye(choices)[choice][None]))

        def average(entries: list[tuple[int, Array]]) -> Array:
            # The floor gives a task that is in none of these components their plain average.
            own = jnp.maximum(
                log_responsibilities[np.array([index for index, _ in entries])], -1e30
            )
            values = jnp.stack([value for _, value in entries])
            weights = jnp.expand_dims(jax.nn.softmax(own, axis=0), range(2, values.ndim))
            return (weights * values).sum(axis=0)

        return {name: average(entries) for name, entries in found.items()}


def choose(log_odds: Float[Array, "components tasks"], uniform: Float[Array, " tasks"]) -> Array:
    """Return a 1 for the component that each task's uniform value picks, and 0 for the others."""
    below = jnp.cumsum(jax.nn.softmax(log_odds, axis=0), axis=0)[:-1] < uniform
    return jax.nn.one_hot(below.sum(axis=0), len(log_odds), axis=0, dtype=log_odds.dtype)
