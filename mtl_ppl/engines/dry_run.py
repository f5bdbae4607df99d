"""Run a model's statements on shapes alone, to see its sites and the covariates that it reads."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from mtl_ppl.core.joint import Joint
from mtl_ppl.core.traced import Traced
from mtl_ppl.priors.sites import Dims, Site, any_value, is_variable, unnamed_dims
from mtl_ppl.runtime.cache import Sized
from mtl_ppl.runtime.shapes import on_shapes
from mtl_ppl.runtime.tracing import without_validation

Found = TypeVar("Found")
Shape = tuple[int, ...]

_BYTES_PER_RUN = 10_000


class ColumnsRead(NamedTuple):
    """The covariates that a prior asks for."""

    numeric: bool = False  # they come in one array
    categorical: frozenset[Hashable] = frozenset()


class OwnSite(NamedTuple):
    """A site that a user's prior states itself, and not through a part."""

    shape: Shape
    task_axis: int | None
    names: tuple[str | None, ...]  # that a plate or `infer` gives to each axis


class DryRun(NamedTuple):
    """What the statements showed."""

    columns_read: ColumnsRead
    own_sites: Mapping[str, OwnSite]
    other_sites: Mapping[str, Dims]  # with the dimensions of those that are shared


def dry_run(joint: Joint) -> DryRun:
    """Describe the model. This traces it once per shape."""
    return on_shapes(_run, joint, _described)


def shapes_of_sites(joint: Joint) -> Mapping[str, Shape]:
    """Return the shapes of as many sites as the model gets to, at sizes that it may not suit."""
    return on_shapes(_run, joint, _shapes)


def _run(shapes: Joint, function: Callable[[Joint], Found]) -> Sized[Found]:
    found: list[Found] = []
    with without_validation():
        jax.make_jaxpr(lambda joint: found.append(function(joint)))(shapes)
    return Sized(found[0], _BYTES_PER_RUN)


def _shapes(joint: Joint) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}

    def noting(site: Site) -> Array:
        value = any_value(site)
        shapes[site["name"]] = value.shape
        return value

    # A user's function may raise anything at sizes that it was not written for.
    with suppress(Exception):
        trace = joint.trace_with(noting).trace
        shapes |= {name: jnp.shape(x["value"]) for name, x in trace.items() if is_variable(x)}
    return shapes


def _described(joint: Joint) -> DryRun:
    traced = joint.trace_with(any_value)
    sites, names = traced.sites, [name for name, x in traced.trace.items() if is_variable(x)]
    own = (sites.of_prior | sites.task_axes.keys()) - sites.of_parts - sites.ingredients
    return DryRun(
        columns_read=ColumnsRead(sites.reads_numeric, frozenset(sites.categories_read)),
        own_sites={name: _own_site(traced, name) for name in names if name in own},
        other_sites={name: sites.dims.get(name, ()) for name in names if name not in own},
    )


def _own_site(traced: Traced, name: str) -> OwnSite:
    site, task_axis = traced.trace[name], traced.sites.task_axes.get(name)
    shape = jnp.shape(site["value"])
    names: list[str | None] = [None] * len(shape)
    # A deterministic site does not say where its event begins, which is what plates count from.
    if "fn" in site:
        for frame in site["cond_indep_stack"]:
            names[frame.dim - site["fn"].event_dim] = frame.name
    if task_axis is None:
        declared = zip(traced.sites.dims[name], unnamed_dims(name, len(shape)), names, strict=True)
        names = [of_plate if dim == unnamed else dim for dim, unnamed, of_plate in declared]
    else:
        others = [axis for axis in range(len(shape)) if axis != task_axis]
        given = [dim for dim in site.get("infer", {}).get("dims", ()) if dim != "task"]
        for axis, dim in zip(others[::-1], given[::-1], strict=False):
            names[axis] = dim
    return OwnSite(shape, task_axis, tuple(names))
