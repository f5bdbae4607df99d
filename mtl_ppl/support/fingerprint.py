"""A key for a user's function, under which its compiled code can be cached.

JAX compiles whatever a function reads from its closure or its module into constants. If the key
were the function's identity, a notebook user who changed such a value and fitted again would get
the old model back. So the key covers the function's code and every value that the code reads.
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

from mtl_ppl.support.types import AnyArray

_LIBRARY_PATHS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# A function may change its own fingerprint when it runs, as by counting its calls. That does not
# make it another model, so each such fingerprint is mapped to the one that the function started at.
_ORIGINAL_KEY: dict[int, int] = {}


class Watched:
    """A user's function, compared and hashed by its fingerprint.

    Two are equal if they would compute the same thing. Calling one raises an error if a value that
    it reads has changed since it was wrapped.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._key = self._current_key()

    def _current_key(self) -> int:
        key = hash(fingerprint(self.function))
        return _ORIGINAL_KEY.get(key, key)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def __call__(self, *args: object) -> Any:
        if self._current_key() != self._key:
            raise ValueError(
                f"A variable that {self.name} reads has changed since the fit, so it is no longer "
                "the fitted model. Fit again, or bind the value with functools.partial."
            )
        try:
            return self.function(*args)
        finally:
            if (key := self._current_key()) != self._key:
                _ORIGINAL_KEY[key] = self._key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Watched) and self._key == other._key

    def __hash__(self) -> int:
        return self._key

    def __reduce__(self) -> tuple[type["Watched"], tuple[object, ...]]:
        return Watched, (self.function,)


def fingerprint(value: object, _path: tuple[int, ...] = ()) -> Hashable:
    """Return a key that changes when the value changes, or anything that its code reads.

    `_path` holds the ids of the objects that contain this one, which stops the recursion at cycles.
    """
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
    contents = _contents(value)
    if contents is None:
        return value if isinstance(value, Hashable) else id(value)
    return type(value), *(fingerprint(item, (*_path, id(value))) for item in contents)


def reads_arrays(value: object, _path: tuple[int, ...] = ()) -> bool:
    """Whether the value, or anything that its code reads, is an array or a table.

    Libraries' functions count too, for what they have closed over.
    """
    if isinstance(value, pd.DataFrame | pd.Series | pd.Index | np.ndarray | jax.Array):
        return True
    if isinstance(value, ModuleType):  # any of the user's own may hold one
        name = value.__name__.partition(".")[0]
        return not (name in {"mtl_ppl", *sys.stdlib_module_names} or _is_installed(name))
    if id(value) in _path:
        return False
    contents = _contents(value)
    if contents is None and isinstance(value, FunctionType):
        contents = list(_closed_over(value))
    return any(reads_arrays(item, (*_path, id(value))) for item in contents or ())


def _holds_numbers(array: AnyArray | np.generic) -> bool:
    return getattr(array.dtype, "kind", "O") != "O"


def _contents(value: object) -> list[object] | None:
    """Return the objects that a value is made of, or None if it is not to be looked into."""
    if isinstance(value, FunctionType):
        # An editable install of this library is no user's code, and reading it all takes a minute.
        is_library = _is_installed(value.__module__) or str(value.__module__).startswith("mtl_ppl.")
        return None if is_library else [value.__code__, *_captured_values(value)]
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
    if _is_installed(type(value).__module__):
        leaves, structure = jax.tree.flatten(value)
        if not jax.tree_util.treedef_is_leaf(structure):
            return [str(structure), *leaves]
        if type(value).__hash__ is not None:
            return None
    return [vars(value), *(x for x in vars(type(value)).values() if isinstance(x, FunctionType))]


def _is_installed(module: str) -> bool:
    """Whether a module is an installed library's, and so will not change."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return file.startswith(_LIBRARY_PATHS)


def _captured_values(function: FunctionType) -> Iterator[object]:
    """Yield what a function reads besides its arguments: defaults, closure and globals."""
    yield from (function.__defaults__, function.__kwdefaults__)
    yield from _closed_over(function)
    yield from (function.__globals__.get(name) for name in _global_names(function.__code__))


def _closed_over(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not assigned yet
            yield cell.cell_contents


def _global_names(code: CodeType) -> Iterator[str]:
    """Yield the global names that the code loads, including those in nested functions."""
    loads = (step for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    yield from (step.argval for step in loads)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)
