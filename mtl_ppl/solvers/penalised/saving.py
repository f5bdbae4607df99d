"""Prepare the penalised solver's result for a file from which no row can be worked out."""

from dataclasses import replace

import numpy as np

from mtl_ppl.data.table import Mask
from mtl_ppl.solvers.penalised.fitting import Selection
from mtl_ppl.solvers.penalised.pseudo_rows import pseudo_rows
from mtl_ppl.solvers.wide.adapt import subset
from mtl_ppl.solvers.wide.route import is_wide


def has_summaries(posterior: Selection) -> bool:
    """Whether a file has each task's summary. On wide data, its terms² values are too many."""
    num_rows = len(posterior.observations.y)
    return num_rows > 0 and not is_wide(posterior.joint, num_rows)


def coefficients_only(posterior: Selection) -> Selection:
    """Return a result that predicts the same, and cannot be adapted."""
    return replace(posterior, observations=posterior.observations.select(slice(0)))


def without_rows(posterior: Selection, kept: Mask) -> Selection:
    """Return the result for the kept tasks, with synthetic rows or none."""
    mean = posterior.mean[kept]
    observations, _ = subset(posterior.observations, np.flatnonzero(kept))
    joint = replace(posterior.joint, num_tasks=len(mean))
    result = replace(posterior, joint=joint, mean=mean, observations=observations)
    if not has_summaries(posterior):
        return coefficients_only(result)
    return replace(result, observations=pseudo_rows(observations, mean, not joint.likelihood.exact))
