"""What a fit of functions reports in place of its weights, which mean nothing to a user."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.features import Feature, FeatureMap, Nystrom
from mtl_ppl.support.deferred import xr


def mean_functions(features: FeatureMap, weights: Floats) -> Floats:
    """Return each cluster's function at the points, given weights that end clusters by features."""
    return (weights * features.used) @ features.of_inputs(features.points).T


def describe_kernels(features: FeatureMap, covariance: Floats) -> xr.Dataset:
    """Return the points, each cluster's covariance function at them, and what its kernel reads."""
    basis = features.of_inputs(features.points) * features.used[:, None]
    variables: dict[str, Any] = {
        "covariance": (("cluster", "point", "point_2"), basis @ covariance @ basis.mT),
        "points": (("point", "input"), features.points.copy()),
    }
    uses = np.zeros((len(features.used), len(features.inputs)), dtype=bool)
    for name, used in zip(features.terms.varying, features.used.T, strict=True):
        if isinstance(name, Feature):
            uses[used, name.index if name.kernel == "linear" else slice(None)] = True
    variables["uses"] = ("cluster", "input"), uses
    for kernel in features.kernels:
        if isinstance(kernel, Nystrom):
            variables["lengthscale"] = ("input",), kernel.lengthscale.copy()
    return xr.Dataset(variables, {"input": pd.Index(features.inputs).to_numpy()})
