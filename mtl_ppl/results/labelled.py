"""Results as labelled xarray objects. Users' names appear only as coordinate labels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mtl_ppl.data.features import FeatureMap
from mtl_ppl.data.table import Table, Terms
from mtl_ppl.priors.base import Values
from mtl_ppl.priors.sites import Dims
from mtl_ppl.results.kernel_report import mean_functions
from mtl_ppl.support.deferred import xr

# The second axis of the local quantities that the library names itself.
_LOCAL_DIMS = {"coef": "feature", "sources": "source", "membership": "cluster"}


@dataclass(frozen=True, eq=False)
class Axes:
    """The dimensions of each site, and the labels along them."""

    labels: pd.Index
    terms: Terms
    shared: Mapping[str, Dims]
    features: FeatureMap | None = None  # if the varying terms are a prior's own

    def _dims(self, name: str, count: int) -> Dims:
        if name in self.shared or count == 0:
            return self.shared.get(name, ())
        scope, dot, own = name.rpartition(".")
        if own in _LOCAL_DIMS and count == 2:
            return "task", scope + dot + _LOCAL_DIMS[own]
        return "task", *(f"{name}_dim_{axis}" for axis in range(count - 1))

    def dataset(self, values: Values, leading: Dims = ()) -> xr.Dataset:
        """Label a copy of each value, whose first axes are `leading`.

        Weights on a prior's own features are left out, but the mean's are shown as functions.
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


def to_arviz(groups: Mapping[str, xr.Dataset]) -> Any:
    """Wrap the groups as the installed ArviZ expects; no one constructor suits 0.23 and 1.x."""
    import arviz  # noqa: PLC0415 (it takes seconds to import)

    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)
