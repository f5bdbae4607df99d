"""Results as labelled xarray objects. Users' names appear only as coordinate labels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mtl_ppl.data.features import FeatureMap
from mtl_ppl.data.table import Table, Terms
from mtl_ppl.priors.sites import Dims
from mtl_ppl.results.kernel_report import mean_functions
from mtl_ppl.support.deferred import arviz, xr
from mtl_ppl.support.types import Values

if TYPE_CHECKING:
    from arviz import InferenceData

# The name of the second axis, for the quantities per task whose meaning the library knows.
_LOCAL_DIMS = {"coef": "feature", "sources": "source", "membership": "cluster"}


@dataclass(frozen=True, eq=False)
class Axes:
    """The dimensions of each site, and the labels along them."""

    labels: pd.Index  # of the tasks
    terms: Terms
    shared: Mapping[str, Dims]  # the dimensions of each shared site
    features: FeatureMap | None = None  # if the varying terms are features that the prior made

    def _dims(self, name: str, ndim: int) -> Dims:
        """Return the dimensions of a site. One that is not shared has the tasks first."""
        if name in self.shared or ndim == 0:
            return self.shared.get(name, ())
        scope, dot, base_name = name.rpartition(".")
        if base_name in _LOCAL_DIMS and ndim == 2:
            return "task", scope + dot + _LOCAL_DIMS[base_name]
        return "task", *(f"{name}_dim_{axis}" for axis in range(ndim - 1))

    def dataset(self, values: Values, leading: Dims = ()) -> xr.Dataset:
        """Label a copy of each value, whose first axes are `leading`.

        Coefficients of features that the prior made mean nothing to a user, so they are left out.
        Those of the mean are shown instead as each cluster's function at some points.
        """
        dims = {name: self._dims(name, np.ndim(x) - len(leading)) for name, x in values.items()}
        if self.features is not None:
            if "mean" in values:
                values = values | {"mean": mean_functions(self.features, values["mean"])}
                dims["mean"] = "cluster", "point"
            values = {name: x for name, x in values.items() if "feature" not in dims[name]}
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
        return result.assign_coords({dim: coords[dim] for dim in result.dims if dim in coords})

    def simulation(self, sites: Values, table: Table) -> xr.Dataset:
        """Label simulated sites, with `y` laid out as the data was given."""
        y = sites.pop("y")
        y = y.reshape(len(y), *table.kept.shape) if table.kept.all() else table.as_given(y)
        dims = ("draw", "row", "task")[: y.ndim]
        return self.dataset(sites, ("draw",)).assign(y=(dims, np.array(y)))


def to_arviz(groups: Mapping[str, xr.Dataset]) -> InferenceData | xr.DataTree:
    """Return the groups as an `InferenceData` under ArviZ 0.23, and a `DataTree` under 1.x."""
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)
