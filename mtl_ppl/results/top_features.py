"""The features that weigh most in what tasks share, and in each task (thesis, Table 5.3)."""

from typing import Literal, get_args

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import Floats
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
    coef, shared = _standard_slopes(posterior), _shared_slopes(posterior)
    deviation = coef
    if posterior.dims.get("mean") == ("feature",):
        deviation = np.where(np.abs(coef - shared) > _ROUNDING * np.abs(shared), coef - shared, 0.0)
    sizes = np.abs(np.vstack([shared, deviation if of == "own" else coef]))
    order = np.argsort(-sizes, axis=1, kind="stable")[:, :n]
    names = np.fromiter(terms.varying, object, len(terms.varying))[slopes[order]]
    names[np.take_along_axis(sizes, order, axis=1) == 0] = None
    ranks = pd.RangeIndex(1, order.shape[1] + 1, name="rank")
    return pd.DataFrame(names.T, ranks, pd.Index(["shared", *labels], dtype=object), dtype=object)


def feature_sizes(posterior: Posterior) -> Floats:
    """Return the root mean square over the tasks of each varying slope, in standard units."""
    slopes = _standard_slopes(posterior)
    return np.sqrt((slopes**2).sum(axis=0) / max(len(slopes), 1))


def _standard_slopes(posterior: Posterior) -> Floats:
    slopes = posterior.joint.terms.inputs
    return posterior.coef_mean[:, slopes] / posterior.joint.units.coefficients.gain[slopes]


def _shared_slopes(posterior: Posterior) -> Floats:
    if posterior.dims.get("mean") != ("feature",):
        return feature_sizes(posterior)
    slopes, units = posterior.joint.terms.inputs, posterior.joint.units.coefficients
    return units.between_classes(posterior.reported["mean"])[slopes] / units.gain[slopes]
