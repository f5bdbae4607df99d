"""The processes that fit one model together. All that they exchange is sums of arrays."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike

from mtl_ppl.runtime.compiled import jit

Tree = TypeVar("Tree")

_AXIS = "processes"
# Every exchange opens with a message of this length, whose first value counts failed processes.
# So a process that has failed can tell the others, whatever sum they are waiting for.
_OPENING = 128


class ProcessGroupError(RuntimeError):
    """Another process failed, or cannot be reached."""


@dataclass(frozen=True)
class ProcessGroup:
    """The processes of a fit; by default, one process on one device.

    Every process must call the same methods in the same order.
    """

    size: int = 1
    rank: int = 0
    devices: tuple[jax.Device, ...] = ()  # of this process; empty for JAX's default device

    @classmethod
    def of_all(cls) -> "ProcessGroup":
        """Return the group of every process that `jax.distributed` has joined."""
        return cls(jax.process_count(), jax.process_index(), tuple(jax.local_devices()))

    def sum(self, tree: Tree) -> Tree:
        """Add up each array over the processes, which all get the same result to the last bit."""
        if self.size == 1:
            return tree
        leaves, structure = jax.tree.flatten(tree)
        message = np.concatenate([[0.0], *map(np.ravel, leaves)])
        opening, rest = message[:_OPENING], message[_OPENING:]
        opening = self._exchange(np.pad(opening, (0, _OPENING - len(opening))))
        if opening[0]:
            raise ProcessGroupError("Another process of this fit failed. Its own error says why.")
        sums = np.concatenate([opening, self._exchange(rest) if len(rest) else rest])
        pieces = np.split(sums[1:], np.cumsum([np.size(leaf) for leaf in leaves]))
        shaped = (x.reshape(np.shape(leaf))[()] for x, leaf in zip(pieces, leaves, strict=False))
        return jax.tree.unflatten(structure, shaped)

    def gather(self, tree: Tree) -> Tree:
        """Stack each array over the processes."""

        def in_own_row(leaf: ArrayLike) -> np.ndarray:
            stack = np.zeros((self.size, *np.shape(leaf)))
            stack[self.rank] = leaf
            return stack

        return self.sum(jax.tree.map(in_own_row, tree))

    def join(self, rows: np.ndarray) -> np.ndarray:
        """Concatenate the processes' rows in order of rank. Their numbers may differ."""
        if self.size == 1:
            return rows
        counts = self.gather(np.array(len(rows)))
        before = int(counts[: self.rank].sum())
        after = int(counts[self.rank + 1 :].sum())
        return self.sum(np.pad(rows, [(before, after)] + [(0, 0)] * (rows.ndim - 1)))

    def broadcast(self, tree: Tree, rank: int = 0) -> Tree:
        """Give every process the values of one of them, by default the first."""
        return self.sum(tree if rank == self.rank else jax.tree.map(np.zeros_like, tree))

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make the code in this context succeed in all the processes, or raise in all."""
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
def _adder() -> tuple[Callable[[jax.Array], jax.Array], NamedSharding]:
    """Return a compiled sum over the processes, and the sharding of its argument."""
    one_per_process = {device.process_index: device for device in jax.devices()}
    mesh = Mesh(np.array(list(one_per_process.values())), _AXIS)
    split = PartitionSpec(_AXIS)
    add = partial(jax.lax.psum, axis_name=_AXIS)
    mapped = jax.shard_map(add, mesh=mesh, in_specs=split, out_specs=PartitionSpec())
    return jit(mapped), NamedSharding(mesh, split)
