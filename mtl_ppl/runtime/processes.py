"""The processes that fit one model together, and the one thing that they do: add up."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Tree = TypeVar("Tree")

_AXIS = "processes"
# Every exchange opens with a message of this length, whose first value counts failed processes.
# One that has failed can therefore answer whatever the others are waiting for.
_OPENING = 128


class ProcessGroupError(RuntimeError):
    """Another process failed, or cannot be reached."""


@dataclass(frozen=True)
class ProcessGroup:
    """By default one process on one device. Every member must make the same calls in turn."""

    size: int = 1
    rank: int = 0
    devices: tuple[Any, ...] = ()  # this process's, unless it uses only JAX's default one

    @classmethod
    def of_all(cls) -> "ProcessGroup":
        """Return the team of every process that `jax.distributed` has joined."""
        return cls(jax.process_count(), jax.process_index(), tuple(jax.local_devices()))

    def sum(self, tree: Tree) -> Tree:
        """Add up each array over the processes, which all get the very same result."""
        if self.size == 1:
            return tree
        leaves, structure = jax.tree.flatten(tree)
        message = np.concatenate([[0.0], *map(np.ravel, leaves)])
        opening, rest = message[:_OPENING], message[_OPENING:]
        opening = self._exchange(np.pad(opening, (0, _OPENING - len(opening))))
        if opening[0]:
            raise ProcessGroupError("Another process of this fit failed. Its own error says why.")
        sums = np.concatenate([opening, self._exchange(rest) if len(rest) else rest])
        parts = np.split(sums[1:], np.cumsum([np.size(leaf) for leaf in leaves]))
        shaped = (x.reshape(np.shape(leaf))[()] for x, leaf in zip(parts, leaves, strict=False))
        return jax.tree.unflatten(structure, shaped)

    def gather(self, tree: Tree) -> Tree:
        """Stack each array over the processes."""

        def placed(leaf: Any) -> Any:
            stack = np.zeros((self.size, *np.shape(leaf)))
            stack[self.rank] = leaf
            return stack

        return self.sum(jax.tree.map(placed, tree))

    def join(self, rows: np.ndarray) -> np.ndarray:
        """Put the processes' rows end to end, however many each has."""
        if self.size == 1:
            return rows
        counts = self.gather(len(rows))
        before, after = int(counts[: self.rank].sum()), int(counts[self.rank + 1 :].sum())  # type: ignore[index]
        return self.sum(np.pad(rows, [(before, after)] + [(0, 0)] * (rows.ndim - 1)))

    def agreed(self, tree: Tree, rank: int = 0) -> Tree:
        """Return one process's values, by default the first's."""
        return self.sum(tree if rank == self.rank else jax.tree.map(np.zeros_like, tree))

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run a block that succeeds in all the processes, or raises in all."""
        try:
            yield
        except ProcessGroupError:
            raise
        except BaseException:
            if self.size > 1:
                with suppress(ProcessGroupError):
                    self._exchange(np.eye(1, _OPENING)[0])
            raise
        self.sum(())

    def _exchange(self, vector: np.ndarray) -> np.ndarray:
        add, sharding = _adder()
        try:
            with jax.enable_x64(True):
                return np.asarray(add(jax.make_array_from_process_local_data(sharding, vector)))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise ProcessGroupError(
                "Another process of this fit died, or cannot be reached. Start them all again, "
                "and pass a saved fit as init= to go on from it."
            ) from error


@cache
def _adder() -> tuple[Callable[[Any], Any], NamedSharding]:
    one_each = {device.process_index: device for device in jax.devices()}
    mesh, split = Mesh(np.array(list(one_each.values())), _AXIS), PartitionSpec(_AXIS)
    add = partial(jax.lax.psum, axis_name=_AXIS)
    mapped = jax.shard_map(add, mesh=mesh, in_specs=split, out_specs=PartitionSpec())
    return jax.jit(mapped), NamedSharding(mesh, split)
