"""Arrays with the tasks along the last axis in memory, whichever axis they are in the code.

A CPU's vector instructions run along the last axis. With tasks first, that axis holds a task's
five or so features, and XLA never reorders it. So each array is held with its tasks, the lanes,
last. An axis that only happens to have the lanes' length costs time, and changes no result.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from mtl_ppl.runtime.graph import Value

Order = tuple[int, ...]  # the written axes, as they lie in memory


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


class TaskMinorLayout(NamedTuple):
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
