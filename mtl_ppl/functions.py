"""What a fit of functions reports in place of its weights, which mean nothing to a user."""

import numpy as np
import pandas as pd
import xarray as xr

from mtl_ppl.data.features import Feature, FeatureMap, Nystrom
from mtl_ppl.prior import Values


def describe_functions(features: FeatureMap, reported: Values) -> xr.Dataset:
    """Return each cluster's mean and covariance functions at some inputs, and the kernels."""
    basis = features.of_inputs(features.points) * features.used[:, None]
    variables = {
        "mean": (("cluster", "point"), np.einsum("cpf,cf->cp", basis, reported["mean"])),
        "covariance": (("cluster", "point", "point_2"), basis @ reported["covariance"] @ basis.mT),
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
