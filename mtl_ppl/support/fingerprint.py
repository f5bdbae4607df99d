"""A key for a user's function, under which its compiled code can be cached.

JAX bakes in whatever a function reads from its closure or its module. A notebook user who changes
such a value and fits again would get the old model back if the key were the function's identity.
"""

import dis
import hashlib
import sys
import sysconfig
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np
import pandas as pd

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# States that a function reached by its own doing, as by counting its calls, and its first one.
_FIRST_STATE: dict[int, int] = {}


class Watched:
    """A user's function, equal to another if both would compute the same."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._key = self._state()

    def _state(self) -> int:
        state = hash(fingerprint(self.function))
        return _FIRST_STATE.get(state, state)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def __call__(self, *args: Any) -> Any:
        if self._state() != self._key:
            raise ValueError(
                f"A variable that {self.name} reads has changed since the fit, so it is no longer "
                "the fitted model. Fit again, or bind the value with functools.partial."
            )
        try:
            return self.function(*args)
        finally:
            if (state := self._state()) != self._key:
                _FIRST_STATE[state] = self._key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Watched) and self._key == other._key

    def __hash__(self) -> int:
        return self._key

    def __reduce__(self) -> tuple[Any, ...]:
        return Watched, (self.function,)


def fingerprint(value: Any, _path: tuple[int, ...] = ()) -> Hashable:
    """Return a key that changes when the value, or anything that its code reads, does."""
    if isinstance(value, str | bytes | int | float | complex | ModuleType | None):
        return repr(value)
    if isinstance(value, jax.core.Tracer):
        return id(value)
    if id(value) in _path:
        return _path.index(id(value))
    if isinstance(value, pd.DataFrame | pd.Series | pd.Index):
        columns = tuple(getattr(value, "columns", ()))
        return columns, fingerprint(pd.util.hash_pandas_object(value).to_numpy())
    if isinstance(value, np.ndarray | np.generic | jax.Array) and _holds_numbers(value):
        digest = hashlib.sha256(np.ascontiguousarray(value).tobytes()).digest()
        return value.shape, str(value.dtype), digest
    parts = _parts(value)
    if parts is None:
        return value if isinstance(value, Hashable) else id(value)
    return type(value), *(fingerprint(part, (*_path, id(value))) for part in parts)


def _holds_numbers(array: Any) -> bool:
    return getattr(array.dtype, "kind", "O") != "O"


def _parts(value: Any) -> list[Any] | None:
    """Return what a value is made of, or None if it stands for itself."""
    if isinstance(value, FunctionType):
        return None if _is_installed(value) else [value.__code__, *_inputs(value)]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, type) or not hasattr(value, "__dict__"):
        return None
    if _is_installed(type(value)):
        leaves, structure = jax.tree.flatten(value)
        if not jax.tree_util.treedef_is_leaf(structure):
            return [str(structure), *leaves]
        if type(value).__hash__ is not None:
            return None
    return [vars(value), *(x for x in vars(type(value)).values() if isinstance(x, FunctionType))]


def _is_installed(definition: Any) -> bool:
    file = getattr(sys.modules.get(definition.__module__), "__file__", None) or ""
    return file.startswith(_INSTALLED)


def _inputs(function: FunctionType) -> Iterator[Any]:
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not assigned yet
            yield cell.cell_contents
    yield from (function.__globals__.get(name) for name in _names(function.__code__))


def _names(code: CodeType) -> Iterator[str]:
    loads = (step for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    yield from (step.argval for step in loads)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
