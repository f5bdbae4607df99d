"""The one cache of compiled code and of traces, which drops the least recently used.

JAX's own caches are bounded by a count that is far too large. They do forget a function that no
longer exists, so each entry here is traced from a function of its own.

An entry may also be kept on disk, at two levels. A call that `runtime.keys` can name is kept under
that name, so that a later process need not even trace it. And machine code is kept under a digest
of the program, which spares the compiler whatever was traced.
"""

import ctypes
import logging
import os
import pickle
import sys
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar, cast

from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params
from platformdirs import user_cache_path

from mtl_ppl.runtime import keys
from mtl_ppl.runtime.disk import DiskCache
from mtl_ppl.runtime.threads import in_background
from mtl_ppl.support.concurrency import Lock

Value = TypeVar("Value")

_LOGGER = logging.getLogger(__name__)

_MEGABYTES_IN_MEMORY, _MEGABYTES_ON_DISK = 600, 250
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
    is_compiling: bool = False  # whether pickling it has to wait for the compiler


@dataclass
class _Entry:
    value: object
    num_bytes: int
    last_use: int


class BoundedCache:
    """A cache in which finding an entry takes no lock."""

    def __init__(
        self, most_bytes: float, fewest_entries: int, disk: DiskCache | None = None
    ) -> None:
        self.disk = disk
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

    def get_lasting(
        self,
        key: Hashable,
        build: Callable[[DiskCache | None], Sized[Value]],
        guard: Callable[[], AbstractContextManager[None]],
    ) -> Value:
        """Return what `get` does, but share the value with other processes if the key allows.

        `build` is told where it may keep the machine code that it compiles.
        """
        return self.get(key, partial(self._read_or_build, key, build), guard)

    def _read_or_build(
        self, key: Hashable, build: Callable[[DiskCache | None], Sized[Value]]
    ) -> Sized[Value]:
        if self.disk is None:
            return build(None)
        name, is_private = keys.key_of_call(key)
        if name is None:
            return build(None if is_private else self.disk)
        if (contents := self.disk.read(name)) is not None:
            try:
                return cast(Sized[Value], pickle.loads(contents))
            except Exception as error:
                _LOGGER.info("An entry on disk is built again.", exc_info=error)
        built = build(self.disk)
        write = partial(_write, self.disk, name, built)
        if built.is_compiling:
            with suppress(RuntimeError):  # which is raised once the interpreter has begun to exit
                in_background(write)
        else:
            write()
        return built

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


def _write(disk: DiskCache, name: bytes, built: Sized[Value]) -> None:
    try:
        contents = pickle.dumps(built)
    except Exception as error:
        _LOGGER.info("An entry is not kept on disk.", exc_info=error)
        return
    if keys.source_is_as_imported():
        disk.write(name, contents)


def num_operations(jaxpr: Jaxpr | ClosedJaxpr) -> int:
    """Count a traced function's operations, with those inside its loops and calls."""
    return sum(
        1 + sum(map(num_operations, jaxprs_in_params(equation.params))) for equation in jaxpr.eqns
    )


def _trim_heap() -> None:
    """Return free pages to the system. glibc would keep those of each thread that has compiled."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _bytes_in(variable: str, default_megabytes: int) -> float:
    text = os.environ.get(variable, str(default_megabytes))
    if not text.isdecimal():
        raise ValueError(f"{variable} must be a whole number of megabytes, not {text!r}.")
    return 1e6 * int(text)


def _disk() -> DiskCache | None:
    most_bytes = _bytes_in("MTL_PPL_DISK_CACHE_MB", _MEGABYTES_ON_DISK)
    try:
        folder = os.environ.get("MTL_PPL_CACHE_DIR") or user_cache_path("mtl_ppl", appauthor=False)
        return DiskCache(Path(folder).expanduser().absolute(), most_bytes) if most_bytes else None
    except (OSError, RuntimeError):  # there is no home folder
        return None


CACHE = BoundedCache(_bytes_in("MTL_PPL_CACHE_MB", _MEGABYTES_IN_MEMORY), _FEWEST_ENTRIES, _disk())
