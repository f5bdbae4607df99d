"""Hold arrays with the tasks along the last axis in memory, whichever axis they are in the code.

A CPU's vector instructions run along the last axis. With the tasks first, that axis holds one
task's five or so features, which is too few, and XLA never reorders the axes itself. So we move one
long axis, the batch axis, to the end. It runs over a block's tasks or over its chunks of rows, and
is recognised by its length. An axis that has that length by chance costs time, but changes no
result.

An array's logical order of axes is the one that the traced code sees.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from mtl_ppl.runtime.graph import Value
from mtl_ppl.support.types import AnyArray

# The logical axes, listed in the order in which they lie in memory.
Order = tuple[int, ...]

# With more features, one task's matrices are large enough for a library's products to be faster.
MOST_TASK_MINOR_FEATURES = 9

_REWRITING = ContextVar("rewriting", default=False)


@contextmanager
def tracing_for_rewriting() -> Iterator[None]:
    """Tell the code that is traced in this context that its layout will be rewritten."""
    token = _REWRITING.set(True)
    try:
        yield
    finally:
        _REWRITING.reset(token)


def will_be_rewritten() -> bool:
    """Return whether the code being traced can leave the speed of small matrices to the runtime."""
    return _REWRITING.get()


class Permuted(NamedTuple):
    """An array whose axis i is the logical axis `order[i]`."""

    array: AnyArray
    order: Order

    @classmethod
    def from_logical(cls, array: AnyArray) -> "Permuted":
        return cls(array, tuple(range(np.ndim(array))))

    def in_order(self, order: Sequence[int]) -> AnyArray:
        """Return the array with the logical axes in this order."""
        permutation = tuple(map(self.order.index, order))
        if permutation == tuple(range(len(order))):
            return self.array
        return self.array.transpose(permutation)

    @property
    def logical(self) -> AnyArray:
        return self.in_order(range(len(self.order)))


class TaskMinorLayout(NamedTuple):
    """How the arrays of compiled stages are stored. With no `lengths`, no axis moves."""

    lengths: tuple[int, ...] = ()  # that identify a batch axis
    dtype: np.dtype = np.dtype("float64")  # in which local float64 values are held

    def batch_axis(self, shape: Sequence[int]) -> int | None:
        return next((axis for axis, size in enumerate(shape) if size in self.lengths), None)

    def order(self, shape: Sequence[int]) -> Order:
        """Return the order in memory of an array with this logical shape."""
        last, axes = self.batch_axis(shape), range(len(shape))
        return tuple(axes) if last is None else (*axes[:last], *axes[last + 1 :], last)

    def dtype_of(self, value: Value) -> np.dtype:
        return self.dtype if value.local and value.dtype == np.float64 else value.dtype

    def store(self, array: np.ndarray, local: bool = True) -> np.ndarray:
        """Return a NumPy array as a compiled stage takes it."""
        dtype = self.dtype_of(Value(array.shape, array.dtype, local))
        return np.asarray(array.transpose(self.order(array.shape)), dtype, order="C")

    def restore(self, stored: AnyArray, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """Undo `store`, given the logical shape and dtype."""
        array = np.asarray(stored, dtype)
        return array if array.ndim < 2 else np.asarray(Permuted(array, self.order(shape)).logical)
