"""Keys for the cache on disk, which mean the same in every process.

Our own code is the same for as long as its files and the libraries' versions are. So a call of it
can be named without tracing it. A user's function may read anything, and so never gets a name.
"""

import hashlib
import io
import os
import pickle
import platform
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import FunctionType
from typing import NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist

from mtl_ppl.support.fingerprint import Watched, reads_arrays

# The packages whose code may run while we trace, and those that hold only types and containers.
_VERSIONED = ("jax", "jaxlib", "numpy", "numpyro", "optax", "scipy")
_KNOWN = frozenset({"mtl_ppl", *_VERSIONED, "builtins", "collections", "copyreg", "functools"})


class CallKey(NamedTuple):
    """How what was traced for a call may be kept on disk."""

    name: bytes | None  # None if only tracing can tell what the call computes
    is_private: bool  # whether its code may have the user's arrays in it, as constants


def key_of_call(call: object) -> CallKey:
    """Return the key of a function with its static arguments and its shapes."""
    pickler = _Describer(file := io.BytesIO())
    try:
        pickler.dump(call)
    except Exception:  # each object that cannot be pickled has its own way to say so
        return CallKey(None, is_private=True)
    if pickler.unknown:
        return CallKey(None, is_private=any(map(reads_arrays, pickler.unknown)))
    settings = sorted(jax.config.values.items()), bool(dist.Distribution._validate_args)
    return CallKey(repr((_SOURCE, _versions(), settings)).encode() + file.getvalue(), False)


def key_of_code(digest: bytes) -> bytes:
    """Return the key of this machine's code for the program that has this digest."""
    return repr((_versions(), _processor(), os.environ.get("XLA_FLAGS"))).encode() + digest


def source_is_as_imported() -> bool:
    """Whether no file of the package has changed, as by an upgrade while this process runs.

    Of a package that is imported from an archive, that cannot be known.
    """
    return Path(__file__).is_file() and _source_stamp() == _SOURCE


class _Describer(pickle.Pickler):
    """Writes bytes that are equal only for equal values. They are never unpickled."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # or the bytes would depend on which equal objects are also identical
        self.unknown: list[object] = []

    def persistent_id(self, value: object) -> str | None:
        definition = value if isinstance(value, type | FunctionType) else type(value)
        module, name = str(definition.__module__), definition.__qualname__
        is_closure = isinstance(value, FunctionType) and value.__closure__ is not None
        is_named = module.partition(".")[0] in _KNOWN and "<" not in name and not is_closure
        if not is_named or isinstance(value, Watched | np.ndarray | jax.Array):
            self.unknown.append(value)
            return "unknown"
        return f"{module}:{name}" if value is definition else None


def _source_stamp() -> str:
    """Return a digest of the size and time of each of our files, as Python checks its bytecode."""
    stamps = []
    for folder, subfolders, names in os.walk(Path(__file__).parents[1]):
        subfolders[:] = set(subfolders) - {"__pycache__"}
        for path in (os.path.join(folder, name) for name in names):
            with suppress(OSError):  # such as an editor's lock, which links to nothing
                status = os.stat(path)
                stamps.append((path, status.st_size, status.st_mtime_ns))
    return hashlib.sha256(repr(sorted(stamps)).encode()).hexdigest()


_SOURCE = _source_stamp()


@cache
def _versions() -> tuple[str, ...]:
    # The version of an imported package is that of the code that runs, even after an upgrade.
    imported = (getattr(sys.modules.get(name), "__version__", None) for name in _VERSIONED)
    return sys.version, *(
        own or version(name) for name, own in zip(_VERSIONED, imported, strict=True)
    )


@cache
def _processor() -> str:
    """Return the processor's instruction sets if Linux lists them, or else the machine's name."""
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return line
    return repr(platform.uname())
