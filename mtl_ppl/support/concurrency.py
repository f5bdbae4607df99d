"""A lock, and values computed on first use, that are safe under threads and after a fork."""

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Generic, Self, TypeVar, overload
from weakref import WeakSet

Value = TypeVar("Value")


class Lock:
    """A re-entrant lock. A forked process or a pickled copy gets one that no other thread holds."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.was_abandoned = False  # whether a fork left behind a thread that held it
        _LOCKS.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[type["Lock"], tuple[()]]:
        return Lock, ()

    def _renew(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()
            self.was_abandoned = True


_LOCKS: WeakSet[Lock] = WeakSet()


def _renew_locks() -> None:
    for lock in _LOCKS:
        lock._renew()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)


class cached_property(Generic[Value]):
    """A property that is computed on first use. Threads that race for it all get the first result.

    In Python 3.11 `functools.cached_property` holds one lock for all the instances of a class.
    Unrelated fits would wait for each other, and could deadlock against the lock on tracing.
    """

    def __init__(self, compute: Callable[..., Value]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Value: ...
    def __get__(self, instance: object, owner: type | None = None) -> Self | Value:
        if instance is None:
            return self
        return vars(instance).setdefault(self._name, self._compute(instance))


class Lazy(Generic[Value]):
    """A value that is computed on first use, after which whatever that needed is let go."""

    def __init__(self, compute: Callable[[], Value]) -> None:
        self._compute: Callable[[], Value] = compute

    @classmethod
    def of(cls, value: Value) -> "Lazy[Value]":
        """Return one that is already known."""
        return cls(partial(_same, value))

    @cached_property
    def value(self) -> Value:
        value = self._compute()
        self._compute = partial(_same, value)
        return value


def _same(value: Value) -> Value:
    return value
