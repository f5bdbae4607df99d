"""Find what the axes of a user's own sites run over, and name them.

An axis may have the length of the varying terms by chance. So the prior is traced again with more
terms, covariates or levels, and an axis runs over one of these only if it grows by just as much.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from mtl_ppl.core.joint import Joint
from mtl_ppl.data.table import Terms
from mtl_ppl.data.units import Units
from mtl_ppl.engines.dry_run import ColumnsRead, DryRun, dry_run, shapes_of_sites
from mtl_ppl.priors.sites import Dims, unnamed_dims
from mtl_ppl.results.labelled import LOCAL_DIMS, SiteAxes

# It is large, so that an axis of min(F, 20) does not pass for F.
_GROWTH = 50
# Results have variables or dimensions of these names, and ArviZ stacks draws into `sample`.
_IN_USE = frozenset(
    {"task", "row", "chain", "draw", "sample", "coef", "y", "common", "common_term"}
    | {"row_task", "row_position"}
)
# Dimensions whose order is arbitrary, whatever their length is computed from.
_NUMBERED = ("cluster", "source")


class _Extent(NamedTuple):
    """Something that an axis may run over."""

    name: str
    labels: tuple[Hashable, ...]
    column: int | None = None  # among the categorical covariates, if these are its levels


# By the site, and the axis of its value.
_Found = dict[tuple[str, int], _Extent]


def site_axes(joint: Joint, reported: Collection[str]) -> SiteAxes:
    """Return the dimensions and labels of the prior's own sites, given what else is reported."""
    if not joint.prior.is_custom:
        return SiteAxes.unknown()
    run = dry_run(joint)
    if not any(len(site.shape) > (site.task_axis is not None) for site in run.own_sites.values()):
        return SiteAxes.unknown()
    extents = _extents(joint, run.columns_read)
    found = _by_growth(joint, run, extents)
    found = {place: x for place, x in found.items() if not _is_numbered(run, place, x)}
    return _named(run, _by_name(run, extents) | found, extents[0], reported)


def _extents(joint: Joint, read: ColumnsRead) -> list[_Extent]:
    """Return the varying terms first, then whatever covariates the prior may count."""
    extents = [_Extent("feature", joint.terms.varying)]
    if joint.covariate_names:
        extents.append(_Extent("covariate", joint.covariate_names))
    if (categories := joint.facts.categories) is not None:
        extents += [
            _Extent(str(name), categories.levels[column], column)
            for column, name in enumerate(categories.names)
            if name in read.categorical
        ]
    return extents


def _by_growth(joint: Joint, run: DryRun, extents: Sequence[_Extent]) -> _Found:
    """Return the axes that have an extent's length, grow with it, and change with no other."""
    enlarged = {extent: shapes_of_sites(_enlarged(joint, extent)) for extent in extents}
    found: _Found = {}
    for name, site in run.own_sites.items():
        shapes = {extent: own.get(name, ()) for extent, own in enlarged.items()}
        shapes = {extent: x for extent, x in shapes.items() if len(x) == len(site.shape)}
        for axis, size in enumerate(site.shape):
            match [extent for extent, shape in shapes.items() if shape[axis] != size]:
                case [extent] if len(extent.labels) == size == shapes[extent][axis] - _GROWTH:
                    found[name, axis] = extent
    return found


def _enlarged(joint: Joint, extent: _Extent) -> Joint:
    """Return a model with more of one extent. Only its shapes mean anything."""
    features, names, facts = joint.terms.varying, joint.covariate_names, joint.facts
    labels = (*extent.labels, *(f"further {extent.name} {i}" for i in range(_GROWTH)))
    if extent.column is not None:
        assert facts.categories is not None
        levels = list(facts.categories.levels)
        levels[extent.column] = labels
        facts = facts._replace(categories=replace(facts.categories, levels=tuple(levels)))
    elif extent.name == "feature":
        features = labels
    else:
        names = labels
        facts = facts._replace(covariates=np.broadcast_to(0.0, (joint.num_tasks, len(labels))))
    return replace(
        joint,
        terms=Terms(features, common=(), intercept=joint.terms.varying_intercept, display_order=()),
        covariate_names=names,
        facts=facts,
        units=Units.identity(len(features)),
        overrides={},
        linear_prior=None,
    )


def _is_numbered(run: DryRun, place: tuple[str, int], extent: _Extent) -> bool:
    name, axis = place
    given = run.own_sites[name].names[axis] or ""
    return extent.column is None and given.rpartition(".")[2] in _NUMBERED


def _by_name(run: DryRun, extents: Sequence[_Extent]) -> _Found:
    """Return the axes that the user named after an extent, and that have its length."""
    known = {(extent.name, len(extent.labels)): extent for extent in reversed(extents)}
    known["feature_2", len(extents[0].labels)] = extents[0]
    return {
        (name, axis): known[dim, size]
        for name, site in run.own_sites.items()
        for axis, (dim, size) in enumerate(zip(site.names, site.shape, strict=True))
        if dim is not None and (dim, size) in known
    }


def _named(run: DryRun, found: _Found, terms: _Extent, reported: Collection[str]) -> SiteAxes:
    """Name the axes, so that no name has two meanings or is that of a variable."""
    extent_of = {"feature": terms, "feature_2": terms}
    variables = {*_IN_USE, *reported, *run.own_sites, *run.other_sites}
    numbered = {dim for dims in run.other_sites.values() for dim in dims} - extent_of.keys()
    numbered |= {LOCAL_DIMS[name] for name in reported if name in LOCAL_DIMS} - extent_of.keys()
    # The user's names for other axes come first, and a found axis makes way for them.
    given = {
        (name, axis): dim
        for name, site in run.own_sites.items()
        for axis, dim in enumerate(site.names)
        if dim and (name, axis) not in found and dim not in variables and dim not in extent_of
    }
    taken = variables | numbered | set(given.values())

    dims: dict[str, Dims] = {}
    for name, site in run.own_sites.items():
        axes = [axis for axis in range(len(site.shape)) if axis != site.task_axis]
        own: list[str] = []
        for axis, unnamed in zip(axes, unnamed_dims(name, len(axes)), strict=True):
            dim = given.get((name, axis), unnamed)
            if extent := found.get((name, axis)):
                free = _spellings(site.names[axis] or extent.name, extent, taken)
                dim = next(x for x in free if x not in own and extent_of.get(x, extent) is extent)
                extent_of[dim] = extent
            own.append(unnamed if dim in own else dim)
        if tuple(own) != unnamed_dims(name, len(axes)) or any(site.names[axis] for axis in axes):
            dims[name] = tuple(own) if site.task_axis is None else ("task", *own)
    del extent_of["feature"], extent_of["feature_2"]
    return SiteAxes(dims, {dim: extent.labels for dim, extent in extent_of.items()})


def _spellings(name: str, extent: _Extent, taken: Collection[str]) -> Iterator[str]:
    """Yield names for axes over an extent, such as `batch` and `batch_2`."""
    if extent.column is not None and (name in taken or name == "feature"):
        name += "_level"
    names = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return (name for name in names if name not in taken)
