"""The conditions under which the library traces a function or runs NumPyro's statements."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax
import numpyro
import numpyro.distributions as dist

from mtl_ppl.runtime import backend

_VALIDATES = ContextVar("validates", default=True)


@contextmanager
def tracing() -> Iterator[None]:
    """Have NumPyro to this thread alone, under `default_settings`.

    Do not wait inside it for another thread that may enter it too.
    """
    backend.require_usable()
    with backend.NUMPYRO_LOCK, default_settings(), _without_collections():
        yield


@contextmanager
def _without_collections() -> Iterator[None]:
    """Put off Python's search for reference cycles. The caller's lock keeps other threads out.

    Tracing makes enough objects to set off a search of all that the process has imported, which
    takes as long as the tracing itself.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextmanager
def default_settings() -> Iterator[None]:
    """Give this thread JAX's default settings, so that the user's change no result."""
    with (
        jax.default_prng_impl("threefry2x32"),
        jax.threefry_partitionable(True),
        jax.legacy_prng_key("allow"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


@contextmanager
def without_validation() -> Iterator[None]:
    """Stop NumPyro from checking the arguments of the distributions that this thread makes.

    It checks them eagerly, which compiles a program for each step of a check.
    """
    token = _VALIDATES.set(False)
    try:
        with (
            backend.NUMPYRO_LOCK,
            numpyro.validation_enabled(_PerThreadFlag(dist.Distribution._validate_args)),
        ):
            yield
    finally:
        _VALIDATES.reset(token)


class _PerThreadFlag:
    """A value for NumPyro's one flag that is False in `without_validation`, and else as it was."""

    def __init__(self, original: object) -> None:
        self._original = original

    def __bool__(self) -> bool:
        return _VALIDATES.get() and bool(self._original)

    def __eq__(self, other: object) -> bool:
        return bool(self) == other
