"""Run a model's statements on shapes alone, to see its sites and the covariates that it reads."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from mtl_ppl.core.joint import Joint
from mtl_ppl.priors.sites import Site
from mtl_ppl.runtime import cache
from mtl_ppl.runtime.tracing import tracing, without_validation

_BYTES_PER_RUN = 10_000


class ColumnsRead(NamedTuple):
    """The covariates that a prior asks for."""

    numeric: bool = False  # they come in one array
    categorical: frozenset[Hashable] = frozenset()


@dataclass
class DryRun:
    """What the statements showed."""

    columns_read: ColumnsRead = field(default_factory=ColumnsRead)


def dry_run(joint: Joint) -> DryRun:
    """Describe the model under its default priors. This traces it once per shape."""
    leaves, structure = jax.tree.flatten(replace(joint, overrides={}))
    shapes = tuple(map(np.shape, leaves))
    key = _run, structure, shapes
    return cache.CACHE.get(key, lambda: _run(structure, shapes), tracing)


def _run(structure: PyTreeDef, shapes: tuple[tuple[int, ...], ...]) -> cache.Sized[DryRun]:
    found = DryRun()

    def any_value(site: Site) -> Array:
        return jnp.zeros(site["fn"].shape(site["kwargs"].get("sample_shape", ())))

    def run(joint: Joint) -> None:
        sites = joint.trace_with(any_value).sites
        found.columns_read = ColumnsRead(sites.reads_numeric, frozenset(sites.categories_read))

    joint = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(shape, float) for shape in shapes])
    with jax.enable_x64(True), without_validation():
        jax.make_jaxpr(run)(joint)
    return cache.Sized(found, _BYTES_PER_RUN)
