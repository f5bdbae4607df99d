"""The one cache of compiled code and of traces, which drops the least recently used.

JAX's own caches are bounded by a count that is far too large. They do forget a function that no
longer exists, so each entry here is traced from a function of its own.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import count
from typing import Generic, NamedTuple, TypeVar, cast

from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params

from mtl_ppl.support.concurrency import Lock

Value = TypeVar("Value")

_VARIABLE = "MTL_PPL_CACHE_MB"
_DEFAULT_MEGABYTES = 600
# This many entries stay whatever their size, so that no one fit drops code that it still needs.
_FEWEST_ENTRIES = 64
# Freed memory is handed back to the system each time that this much has been dropped.
_BYTES_BETWEEN_TRIMS = 50e6
# The resident memory that one JAX operation takes, as measured on a CPU.
BYTES_PER_TRACED_OPERATION = 1_500
BYTES_PER_COMPILED_OPERATION = 7_000


class Sized(NamedTuple, Generic[Value]):
    """A value, with an estimate of the memory that it holds."""

    value: Value
    num_bytes: int


@dataclass
class _Entry:
    value: object
    num_bytes: int
    last_use: int


class BoundedCache:
    """A cache in which finding an entry takes no lock."""

    def __init__(self, most_bytes: float, fewest_entries: int) -> None:
        self._most_bytes = most_bytes
        self._fewest_entries = fewest_entries
        self._entries: dict[Hashable, _Entry] = {}
        self._clock = count()
        self._bytes_since_trim = 0
        self._lock = Lock()

    def get(
        self,
        key: Hashable,
        build: Callable[[], Sized[Value]],
        guard: Callable[[], AbstractContextManager[None]],
    ) -> Value:
        """Return the key's value. If there is none, build it once, inside the lock of `guard`."""
        if (entry := self._entries.get(key)) is None:
            with guard():
                entry = self._entries.get(key) or self._add(key, build())
        entry.last_use = next(self._clock)
        return cast(Value, entry.value)

    def _add(self, key: Hashable, built: Sized[Value]) -> _Entry:
        with self._lock:
            entry = self._entries[key] = _Entry(built.value, built.num_bytes, next(self._clock))
            excess = sum(x.num_bytes for x in self._entries.values()) - self._most_bytes
            oldest_first = sorted(self._entries.items(), key=lambda item: item[1].last_use)
            for old_key, old in oldest_first[: -self._fewest_entries]:
                if excess <= 0:
                    break
                del self._entries[old_key]
                excess -= old.num_bytes
                self._bytes_since_trim += old.num_bytes
            if self._bytes_since_trim > _BYTES_BETWEEN_TRIMS:
                self._bytes_since_trim = 0
                _trim_heap()
        return entry


def num_operations(jaxpr: Jaxpr | ClosedJaxpr) -> int:
    """Count a traced function's operations, with those inside its loops and calls."""
    return sum(
        1 + sum(map(num_operations, jaxprs_in_params(equation.params))) for equation in jaxpr.eqns
    )


def _trim_heap() -> None:
    """Return free pages to the system. glibc would keep those of each thread that has compiled."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _megabytes() -> int:
    text = os.environ.get(_VARIABLE, str(_DEFAULT_MEGABYTES))
    if not text.isdecimal():
        raise ValueError(f"{_VARIABLE} must be a whole number of megabytes, not {text!r}.")
    return int(text)


CACHE = BoundedCache(_megabytes() * 1e6, _FEWEST_ENTRIES)
