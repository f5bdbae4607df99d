"""The features that weigh most in what tasks share, and in each task (thesis, Table 5.3)."""

from typing import Literal, get_args

import numpy as np
import pandas as pd

from mtl_ppl.posteriors.base import Posterior
from mtl_ppl.support.messages import require_choice

RankedBy = Literal["own", "coef"]

# A difference this small, relative to the coefficient, is rounding error.
_ROUNDING = 1e-12


def top_features(posterior: Posterior, labels: pd.Index, n: int, of: RankedBy) -> pd.DataFrame:
    """Return the features' names, with a row per rank and a column for "shared" and each task.

    Features are ranked by their coefficients in standard units. The intercept is not a feature.
    """
    require_choice("of", of, get_args(RankedBy))
    terms = posterior.joint.terms
    slopes = np.array(terms.inputs, dtype=np.intp)
    units = posterior.joint.units.coefficients
    gain = units.gain[slopes]
    coef = posterior.coef_mean[:, slopes] / gain
    if posterior.dims.get("mean") == ("feature",):
        shared = units.between_classes(posterior.reported["mean"])[slopes] / gain
        deviation = np.where(np.abs(coef - shared) > _ROUNDING * np.abs(shared), coef - shared, 0.0)
    else:
        shared = np.sqrt((coef**2).mean(axis=0))
        deviation = coef
    sizes = np.abs(np.vstack([shared, deviation if of == "own" else coef]))
    order = np.argsort(-sizes, axis=1, kind="stable")[:, :n]
    names = np.fromiter(terms.varying, object, len(terms.varying))[slopes[order]]
    names[np.take_along_axis(sizes, order, axis=1) == 0] = None
    ranks = pd.RangeIndex(1, order.shape[1] + 1, name="rank")
    return pd.DataFrame(names.T, ranks, pd.Index(["shared", *labels], dtype=object), dtype=object)
