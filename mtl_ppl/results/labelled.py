"""Results as labelled xarray objects. Users' names appear only as coordinate labels."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from mtl_ppl.core.groups import prefix_of
from mtl_ppl.data.features import FeatureMap
from mtl_ppl.data.table import Table, Terms
from mtl_ppl.priors.sites import Dims, unnamed_dims
from mtl_ppl.results.kernel_report import mean_functions
from mtl_ppl.support.deferred import arviz, xr
from mtl_ppl.support.types import AnyArray, Values

if TYPE_CHECKING:
    from arviz import InferenceData

# The name of the second axis, for the quantities per task whose meaning the library knows.
LOCAL_DIMS = {"coef": "feature", "sources": "source", "membership": "cluster"}
# The quantities whose axes of terms hold coefficients, and not such things as their variances.
_LINEAR = ("coef", "mean", "common", "effect", "basis", "covariance", "drift", "atoms")


class SiteAxes(NamedTuple):
    """What is known of the axes of a user's own sites."""

    dims: Mapping[str, Dims]  # by site, with "task" first if it is local
    labels: Mapping[str, tuple[Hashable, ...]]  # by dimension, but for `feature` and `feature_2`

    @classmethod
    def unknown(cls) -> SiteAxes:
        return cls({}, {})

    def with_group(
        self, name: str, levels: pd.Index, terms: Terms, shared: Mapping[str, Dims]
    ) -> SiteAxes:
        """Add a further grouping factor, whose sites and dimensions all have its prefix."""
        prefix = prefix_of(name)
        dims = {**shared, "coef": ("level", "feature")}
        labels = {"level": tuple(levels), "feature": terms.varying, "feature_2": terms.varying}
        return SiteAxes(
            {**self.dims, **{prefix + x: tuple(prefix + dim for dim in dims[x]) for x in dims}},
            {**self.labels, **{prefix + dim: own for dim, own in labels.items()}},
        )


@dataclass(frozen=True, eq=False)
class Axes:
    """The dimensions of each site, and the labels along them."""

    labels: pd.Index  # of the tasks
    terms: Terms
    shared: Mapping[str, Dims]  # the dimensions of each shared site
    features: FeatureMap | None = None  # if the varying terms are features that the prior made
    own: SiteAxes = field(default_factory=SiteAxes.unknown)

    def _dims(self, name: str, ndim: int) -> Dims:
        """Return the dimensions of a site. One that is not shared has the tasks first."""
        if name in self.own.dims:
            # A fit gives a categorical site one more axis, for the chances of its classes.
            dims = self.own.dims[name]
            return dims if len(dims) == ndim else (*dims, unnamed_dims(name, len(dims))[-1])
        if name in self.shared or ndim == 0:
            return self.shared.get(name, ())
        scope, dot, base_name = name.rpartition(".")
        if base_name in LOCAL_DIMS and ndim == 2:
            return "task", scope + dot + LOCAL_DIMS[base_name]
        return "task", *unnamed_dims(name, ndim - 1)

    def dataset(self, values: Values, leading: Dims = ()) -> xr.Dataset:
        """Label a copy of each value, whose first axes are `leading`.

        Coefficients of features that the prior made mean nothing to a user, so they are left out.
        Those of the mean are shown instead as each cluster's function at some points.
        """
        dims = {name: self._dims(name, np.ndim(x) - len(leading)) for name, x in values.items()}
        if self.features is not None and "mean" in values:
            values = values | {"mean": mean_functions(self.features, values["mean"])}
            dims["mean"] = "cluster", "point"
        if self.terms.mapped:
            values = {name: x for name, x in values.items() if "feature" not in dims[name]}
        elif (count := self.terms.num_classes) > 1:
            values = {
                name: _between_classes(name, x, dims[name], count) for name, x in values.items()
            }
        shapes = {name: np.shape(x)[len(leading) :] for name, x in values.items()}
        dims = _without_clashes(dims, shapes)
        result = xr.Dataset(
            {name: (leading + dims[name], np.array(x)) for name, x in values.items()}
        )
        coords = {
            "task": self.labels.to_numpy(copy=True),
            "feature": pd.Index(self.terms.varying).to_numpy(),
            "feature_2": pd.Index(self.terms.varying).to_numpy(),
            "common_term": pd.Index(self.terms.common).to_numpy(),
        }
        numbered = (*leading, "cluster", "source", "point")
        coords |= {dim: np.arange(result.sizes.get(dim, 0)) for dim in numbered}
        coords |= {dim: _coordinate(labels) for dim, labels in self.own.labels.items()}
        return result.assign_coords({dim: coords[dim] for dim in result.dims if dim in coords})

    def simulation(self, sites: Values, table: Table) -> xr.Dataset:
        """Label simulated sites, with `y` laid out as the data was given."""
        y, sets = sites.pop("y"), table.alternatives
        if sets is not None and not sets.num_classes:
            y = table.alternatives_as_given(np.array([sets.is_chosen(own) for own in y]))
            y = y if np.isnan(y).any() else y.astype(int)
        else:
            y = y.reshape(len(y), *table.kept.shape) if table.kept.all() else table.as_given(y)
        dims = ("draw", "row", "task")[: y.ndim]
        return self.dataset(sites, ("draw",)).assign(y=(dims, np.array(y)))


def _between_classes(name: str, values: AnyArray, dims: Dims, count: int) -> AnyArray:
    """Subtract each term's average over the classes, on which no probability depends."""
    for axis, dim in enumerate(dims, -len(dims)):
        if name.rpartition(".")[2] in _LINEAR and dim in ("feature", "feature_2", "common_term"):
            last = np.moveaxis(np.asarray(values), axis, -1)
            by_class = last.reshape(*last.shape[:-1], -1, count)
            centred = by_class - by_class.mean(axis=-1, keepdims=True)
            values = np.moveaxis(centred.reshape(last.shape), -1, axis)
    return values


def dims_by_level(draws: Values) -> dict[str, Dims]:
    """Return dimensions for these draws of sites, as if each had a value per level of a factor."""
    return {
        name: ("level", LOCAL_DIMS[name])
        if name in LOCAL_DIMS and x.ndim == 3
        else ("level", *unnamed_dims(name, x.ndim - 2))
        for name, x in draws.items()
    }


def _coordinate(labels: tuple[Hashable, ...]) -> np.ndarray:
    """Return the labels as they are if netCDF can hold them, and as text if not, as with ranges."""
    values = pd.Index(labels, tupleize_cols=False).to_numpy()
    return np.array(list(map(str, labels)), object) if values.dtype == object else values


def _without_clashes(
    dims: Mapping[str, Dims], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Dims]:
    """Rename any dimension that has several sizes, as `source` does in two bases of unequal rank.

    It takes the scope of each site, as in `a/source`, or if that is not enough, the site's name.
    """
    unique = {name: dims[name] for name in shapes}
    # A scope may end in any divider, of which an underscore is the least likely.
    scopes = [{name: re.sub(last, "", name) for name in shapes} for last in (r"\w*$", r"[^\W_]*$")]
    for prefixes in (*scopes, {name: f"{name}_" for name in shapes}):
        sizes = defaultdict(set)
        for name, shape in shapes.items():
            for dim, size in zip(unique[name], shape, strict=True):
                sizes[dim].add(size)
        unique = {
            name: tuple(
                prefixes[name] + plain.rpartition(".")[2] if len(sizes[dim]) > 1 else dim
                for dim, plain in zip(own, dims[name], strict=True)
            )
            for name, own in unique.items()
        }
    return unique


def _without_slashes(names: Iterable[str]) -> dict[str, str]:
    """Return a new name for each that has a slash, which netCDF and ArviZ 1.x take for a path."""
    taken, renamed = set(names), {}
    for name in sorted(name for name in taken if "/" in name):
        new = name.replace("/", ".")
        while new in taken:
            new += "_"
        taken.add(new)
        renamed[name] = new
    return renamed


def to_arviz(groups: Mapping[str, xr.Dataset]) -> InferenceData | xr.DataTree:
    """Return the groups as an `InferenceData` under ArviZ 0.23, and a `DataTree` under 1.x."""
    names = {key: set(map(str, [*group.variables, *group.dims])) for key, group in groups.items()}
    renamed = _without_slashes(name for own in names.values() for name in own)
    groups = {
        key: group.rename({name: renamed[name] for name in names[key] & renamed.keys()})
        for key, group in groups.items()
    }
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)
