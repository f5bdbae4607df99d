"""A key for a user's function, under which its compiled code can be cached.

JAX bakes in whatever a function reads from its closure or its module. A notebook user who changes
such a value and fits again would get the old model back if the key were the function's identity.
"""

import hashlib
import sys
import sysconfig
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np
import pandas as pd

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def fingerprint(value: Any, _path: tuple[int, ...] = ()) -> Hashable:
    """Return a key that changes when the value, or anything that its code reads, does."""
    if isinstance(value, str | bytes | int | float | complex | ModuleType | None):
        return type(value), value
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
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
