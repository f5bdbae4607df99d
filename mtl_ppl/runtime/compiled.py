"""The one way in which the library compiles a function.

`jit` is `jax.jit`, but for three things. It traces under the lock on NumPyro, and neither compiles
nor runs under it. It raises in a forked process where JAX would hang. And it keeps its code in the
bounded cache, in memory and on disk.
"""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import update_wrapper
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax.stages import Traced, Wrapped
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from mtl_ppl.runtime import cache
from mtl_ppl.runtime.cache import Sized
from mtl_ppl.runtime.disk import DiskCache
from mtl_ppl.runtime.executable import Executable, Settings
from mtl_ppl.runtime.options import CompilerSettings
from mtl_ppl.runtime.tracing import tracing

# What even the smallest compiled program takes.
_BYTES_PER_PROGRAM = 200_000

_NUMPY = np.ndarray, np.generic
_ABSTRACT = jax.core.Tracer, jax.ShapeDtypeStruct


class _Signature(NamedTuple):
    """All that the code traced for a call depends on, besides the function."""

    static: tuple[tuple[int | str, Hashable], ...]  # by position or by keyword
    structure: PyTreeDef  # of the positional and the keyword arguments, with None for static ones
    leaf_types: tuple[Hashable, ...]
    settings: Settings


class Jitted:
    """A function that is compiled once for each shape of its arguments.

    Args:
        function: A function of trees of arrays.
        static_argnums: The positions of the arguments that are hashable constants instead.
        static_argnames: Or their names.
        optimise: False for a function that is called so seldom that optimising it cannot pay, or
            "if large" for one that is called a few hundred times at most.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        *,
        static_argnums: int | Sequence[int] = (),
        static_argnames: str | Sequence[str] = (),
        optimise: bool | Literal["if large"] = True,
    ) -> None:
        update_wrapper(self, function)
        self._function = function
        self._compiler = CompilerSettings(
            level=None if optimise else 0, only_if_large=optimise == "if large"
        )
        parameters = list(inspect.signature(function).parameters)
        names = {static_argnames} if isinstance(static_argnames, str) else set(static_argnames)
        self._static_names = names | {parameters[i] for i in np.atleast_1d(static_argnums)}
        self._static_positions = sorted(map(parameters.index, self._static_names))

    def __call__(self, *args: object, **kwargs: object) -> PyTree:
        """Return the result. Unless an argument is being traced, that is made of actual arrays."""
        leaves, signature = self._read(args, kwargs)
        if any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, leaves))):
            with tracing():
                return self._inner(leaves, signature)(*leaves)
        return self._executable(leaves, signature, self._compiler).compile()(*leaves)

    def __reduce__(self) -> tuple[type["Jitted"], tuple[object, ...]]:
        """Give `runtime.keys` what tells this function from others."""
        return Jitted, (self._function,)

    def executable(self, *args: object, compiler: CompilerSettings | None = None) -> Executable:
        """Trace the function for these arguments or shapes, to be compiled in any other way."""
        return self._executable(*self._read(args, {}), compiler or self._compiler)

    def eval_shape(self, *args: object) -> PyTree:
        """Return the shapes of the results, and whatever is static in them, compiling nothing."""
        leaves, signature = self._read(args, {})

        def build(_: object) -> Sized[PyTree]:
            shapes = self._of_leaves(signature).trace(*leaves).out_info
            return Sized(shapes, _BYTES_PER_PROGRAM)

        return cache.CACHE.get_lasting((self, signature, "shapes"), build, tracing)

    def _executable(
        self, leaves: list[object], signature: _Signature, compiler: CompilerSettings
    ) -> Executable:
        def build(disk: DiskCache | None) -> Sized[Executable]:
            traced = self._of_leaves(signature).trace(*leaves)
            executable = Executable.of(lambda: traced, compiler, signature.settings, disk)
            num_bytes = _num_bytes(traced, cache.BYTES_PER_COMPILED_OPERATION)
            return Sized(executable, num_bytes, is_compiling=True)

        return cache.CACHE.get_lasting((self, signature, compiler), build, tracing)

    def _inner(self, leaves: list[object], signature: _Signature) -> Wrapped:
        """Return the function of the leaves, for use inside another trace."""

        def build() -> Sized[Wrapped]:
            inner = self._of_leaves(signature)
            return Sized(inner, _num_bytes(inner.trace(*leaves), cache.BYTES_PER_TRACED_OPERATION))

        return cache.CACHE.get((self, signature, "inner"), build, tracing)

    def _read(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[list[object], _Signature]:
        positional, named = list(args), dict(kwargs)
        static: list[tuple[int | str, Hashable]] = []
        for position in self._static_positions:
            if position < len(args):
                static.append((position, args[position]))
                positional[position] = None
        static += [(name, named.pop(name)) for name in kwargs if name in self._static_names]
        leaves, structure = jax.tree.flatten((positional, named))
        settings = Settings.of_this_thread()
        return leaves, _Signature(tuple(static), structure, tuple(map(_type_of, leaves)), settings)

    def _of_leaves(self, signature: _Signature) -> Wrapped:
        """Return a new function, so that what JAX caches for it goes when our entry does."""

        def of_leaves(*leaves: jax.Array) -> PyTree:
            positional, named = signature.structure.unflatten(leaves)
            for place, value in signature.static:
                (positional if isinstance(place, int) else named)[place] = value
            return self._function(*positional, **named)

        # JAX's logs and profiles show this name.
        of_leaves.__name__ = getattr(self._function, "__name__", "function")
        return jax.jit(of_leaves)


jit = Jitted


def _type_of(leaf: object) -> Hashable:
    """Return a leaf's shape and dtype, whether that is weak, and any device that it is tied to."""
    if isinstance(leaf, _NUMPY):
        return leaf.shape, leaf.dtype, False, None
    if isinstance(leaf, _ABSTRACT):
        return leaf.shape, leaf.dtype, leaf.weak_type, None
    if isinstance(leaf, jax.Array):
        return leaf.shape, leaf.dtype, leaf.weak_type, leaf.sharding if leaf.committed else None
    return type(leaf).__name__


def _num_bytes(traced: Traced, per_operation: int) -> int:
    constants = sum(getattr(constant, "nbytes", 0) for constant in traced.jaxpr.consts)
    return _BYTES_PER_PROGRAM + constants + per_operation * cache.num_operations(traced.jaxpr)
