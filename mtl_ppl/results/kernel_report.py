"""What a fit of `ProcessClusters` reports: mean and covariance functions at some points.

The fit itself holds weights on features that the prior made, and those mean nothing to a user.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.features import Feature, FeatureMap, Nystrom
from mtl_ppl.priors.sites import Dims
from mtl_ppl.support.deferred import xr


def mean_functions(features: FeatureMap, weights: Floats) -> Floats:
    """Return each cluster's function at the points, from its weights on the features.

    The last two axes of `weights` are the clusters and the features.
    """
    return (weights * features.used) @ features.of_inputs(features.points).T


def describe_kernels(features: FeatureMap, covariance: Floats) -> xr.Dataset:
    """Return the points, each cluster's covariance function there, and the inputs it uses."""
    basis = features.of_inputs(features.points) * features.used[:, None]
    variables: dict[str, tuple[Dims, ArrayLike]] = {
        "covariance": (("cluster", "point", "point_2"), basis @ covariance @ basis.mT),
        "points": (("point", "input"), features.points.copy()),
    }
    uses = np.zeros((len(features.used), len(features.inputs)), dtype=bool)
    for term, clusters in zip(features.terms.varying, features.used.T, strict=True):
        if isinstance(term, Feature):
            # A linear feature is one input, and any other kernel's depends on all of them.
            uses[clusters, term.index if term.kernel == "linear" else slice(None)] = True
    variables["uses"] = ("cluster", "input"), uses
    for kernel in features.kernels:
        if isinstance(kernel, Nystrom):
            variables["lengthscale"] = ("input",), kernel.lengthscale.copy()
    return xr.Dataset(variables, {"input": pd.Index(features.inputs).to_numpy()})
