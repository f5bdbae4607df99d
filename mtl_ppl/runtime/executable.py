"""A function that is compiled for some shapes, or whose machine code is read from disk."""

import hashlib
import logging
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.interpreters.partial_eval import dce_jaxpr
from jax.stages import Compiled, Lowered, Traced
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from mtl_ppl.runtime import backend
from mtl_ppl.runtime import cache as caches
from mtl_ppl.runtime.disk import DiskCache
from mtl_ppl.runtime.keys import key_of_code
from mtl_ppl.runtime.options import CompilerSettings
from mtl_ppl.runtime.tracing import default_settings
from mtl_ppl.support.concurrency import Lock

_LOGGER = logging.getLogger(__name__)


class Settings(NamedTuple):
    """The settings of JAX that we take from the caller."""

    x64: bool
    device: jax.Device | None

    @classmethod
    def of_this_thread(cls) -> "Settings":
        return cls(jax.enable_x64.value, jax.default_device.value)


class _Address(NamedTuple):
    """What is needed to read a function's machine code."""

    digest: bytes
    arguments: PyTreeDef
    results: PyTreeDef


class _Code(NamedTuple):
    compiled: Compiled
    address: _Address | None  # None if it is not on disk


class _Source(NamedTuple):
    """A function that has not been compiled yet."""

    trace: Callable[[], Traced]
    compiler: CompilerSettings
    settings: Settings
    disk: DiskCache | None


class _Program(NamedTuple):
    """A function as XLA takes it."""

    lowered: Lowered
    options: dict[str, Any]
    address: _Address | None  # None if it is not to be kept on disk
    disk: DiskCache | None


class Executable:
    """A function of arguments of some shapes. It compiles on first use.

    Its pickle is only its address on disk, and there is none if its code could not be written.
    """

    def __init__(self, state: _Source | _Code) -> None:
        self._state: _Source | _Program | _Code = state
        self._lock = Lock()

    @classmethod
    def of(
        cls,
        trace: Callable[[], Traced],
        compiler: CompilerSettings,
        settings: Settings,
        disk: DiskCache | None,
    ) -> "Executable":
        """Return that of the function that `trace` traces. With a `disk`, its code is kept."""
        return cls(_Source(trace, compiler, settings, disk))

    def lower(self) -> None:
        """Do the part of compiling that runs in Python, and so gains nothing from a thread."""
        if isinstance(self._state, _Source):
            with self._lock:
                if isinstance(self._state, _Source):  # or another thread has done it
                    self._state = _lowered(self._state)

    def compile(self) -> Compiled:
        """Return the compiled function of the arguments' leaves. Any thread may ask."""
        backend.require_usable()
        return self._code().compiled

    def __call__(self, *arguments: PyTree) -> PyTree:
        """Run it on the arguments that are not static."""
        return self.compile()(*jax.tree.leaves(arguments))

    def __reduce__(self) -> tuple[Callable[[_Address], "Executable"], tuple[_Address]]:
        if (address := self._code().address) is None:
            raise TypeError("This function's code is not on disk.")
        return _from_disk, (address,)

    def _code(self) -> _Code:
        if not isinstance(self._state, _Code):
            self.lower()
            with self._lock:
                if isinstance(self._state, _Program):
                    self._state = _compiled(self._state)
        assert isinstance(self._state, _Code)
        return self._state


def _has_one_cpu() -> bool:
    """Whether JAX has a single device, a CPU. Code for any other set-up is not kept on disk."""
    return [device.platform for device in jax.devices()] == ["cpu"]


def _lowered(source: _Source) -> _Program:
    x64, device = source.settings
    with default_settings(), jax.enable_x64(x64), jax.default_device(device):
        traced = source.trace()
        lowered, jaxpr = traced.lower(), traced.jaxpr
        # Later releases of JAX have one class for jaxprs with constants and without.
        live, is_used = dce_jaxpr(getattr(jaxpr, "jaxpr", jaxpr), [True] * len(jaxpr.out_avals))
        options = source.compiler.options(live)
        if source.disk is None or device is not None or not _has_one_cpu():
            return _Program(lowered, options, address=None, disk=None)
        # The program's text leaves out the arguments that are not used, and which types are weak.
        rest = is_used, jaxpr.in_avals, jaxpr.out_avals, sorted(options.items())
        return _Program(lowered, options, _address_of(lowered, rest), source.disk)


def _compiled(program: _Program) -> _Code:
    lowered, options, address, disk = program
    if disk is None or address is None:
        return _Code(lowered.compile(options), None)
    if (compiled := _read(disk, address)) is not None:
        return _Code(compiled, address)
    compiled = lowered.compile(options)
    return _Code(compiled, address if _write(disk, address, compiled) else None)


def _address_of(lowered: Lowered, rest: object) -> _Address | None:
    """Return where the code belongs, or None if it calls back into Python."""
    if "callback" in (text := lowered.as_text()):
        return None
    settings = sorted(jax.config.values.items())
    digest = hashlib.sha256((text + repr((rest, settings))).encode()).digest()
    return _Address(digest, lowered.in_tree, lowered.out_tree)


def _write(disk: DiskCache, address: _Address, compiled: Compiled) -> bool:
    # Code that came from JAX's own cache on disk serialises without its kernels.
    if jax.config.values["jax_compilation_cache_dir"]:
        return False
    try:
        contents, _, _ = serialize_executable.serialize(compiled)
    except Exception as error:
        _LOGGER.info("Compiled code cannot be serialised.", exc_info=error)
        return False
    return disk.write(key_of_code(address.digest), contents)


def _read(disk: DiskCache, address: _Address) -> Compiled | None:
    if (contents := disk.read(key_of_code(address.digest))) is None:
        return None
    _find_lapack()
    try:
        return serialize_executable.deserialize_and_load(
            contents, address.arguments, address.results
        )
    except Exception as error:
        _LOGGER.info("Compiled code cannot be loaded.", exc_info=error)
        return None


def _from_disk(address: _Address) -> Executable:
    disk = caches.CACHE.disk
    if disk is None or not _has_one_cpu() or (compiled := _read(disk, address)) is None:
        raise LookupError("This function's code is no longer on disk.")
    return Executable(_Code(compiled, address))


@cache
def _find_lapack() -> None:
    """jaxlib 0.10 finds LAPACK when it first lowers a call of it. Loaded code crashes before."""
    jax.jit(jax.lax.linalg.cholesky).lower(np.eye(2, dtype=np.float32))
