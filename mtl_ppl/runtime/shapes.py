"""Find something out from the shapes of some arrays, once for all arrays of those shapes."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from mtl_ppl.runtime import cache
from mtl_ppl.runtime.tracing import tracing

Found = TypeVar("Found")


def on_shapes(examine: Callable[..., cache.Sized[Found]], tree: PyTree, *static: Hashable) -> Found:
    """Return what `examine(shapes, *static)` finds, with a float64 shape in place of each leaf."""
    leaves, structure = jax.tree.flatten(tree)
    shapes = tuple(map(np.shape, leaves))

    def build(_: object) -> cache.Sized[Found]:
        abstract = [jax.ShapeDtypeStruct(shape, float) for shape in shapes]
        with jax.enable_x64(True):
            return examine(jax.tree.unflatten(structure, abstract), *static)

    return cache.CACHE.get_lasting((examine, static, structure, shapes), build, tracing)
