"""Whether this process can use JAX.

JAX's backend starts threads at its first computation. A forked process inherits the backend but
not the threads, so any computation there would wait for ever.
"""

import os
from typing import TypeVar

import jax

# JAX has no public way to ask without starting the backend.
from jax._src.xla_bridge import backends_are_initialized

from mtl_ppl.support.concurrency import Lock

Tree = TypeVar("Tree")

# NumPyro has one stack of handlers for the whole process, so one thread at a time may use it.
NUMPYRO_LOCK = Lock()

_ran_before_fork = False
_is_inherited = False


class ForkedProcessError(RuntimeError):
    """This process was forked from one that had started JAX."""


def is_ready() -> bool:
    """Return whether the backend has started, and works in this process."""
    return is_usable() and backends_are_initialized()


def is_usable() -> bool:
    """Return whether JAX can compute in this process."""
    return not (_is_inherited or NUMPYRO_LOCK.was_abandoned)


def require_usable() -> None:
    """Raise if a computation in JAX would never end."""
    if not is_usable():
        raise ForkedProcessError(
            "This call needs JAX, which cannot run in a process that was forked after JAX had "
            "started. Start the workers with spawn, as in multiprocessing.get_context('spawn'). Or "
            "fork them earlier: mtl_ppl.load does not start JAX, but a fit or adapt does."
        )


def device_put(tree: Tree, device: jax.Device | None = None) -> Tree:
    """Return `jax.device_put(tree, device)`, which also needs the backend's threads."""
    require_usable()
    return jax.device_put(tree, device)


def _before_fork() -> None:
    global _ran_before_fork
    _ran_before_fork = not is_usable() or backends_are_initialized()


def _after_fork() -> None:
    global _is_inherited
    _is_inherited = _ran_before_fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
