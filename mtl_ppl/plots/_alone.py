"""What each task's own rows say of its coefficients, from the summaries that a fit keeps."""

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.posteriors.base import GramPosterior

# A Gram matrix holds squares, so its rounding is that of a direction 1e-5 of the others' length.
_FLAT = 1e-10
_UNDETERMINED = 1e-5


def own_estimates(posterior: GramPosterior, terms: list[int]) -> Floats:
    """Return the peak of each task's potential, with the common coefficients at their estimate.

    For a Gaussian likelihood that is least squares. For another it is one Newton step from the
    posterior, which unlike the maximum is finite for a task whose classes can be separated. A
    term that the task's rows leave undetermined is NaN, and the task's other terms are kept.
    """
    square, cross = (_over_components(posterior, part) for part in posterior.sufficient_stats.tasks)
    common = posterior.common.mean.mean(axis=0)
    units = posterior.joint.units.varying(common)

    # With a unit diagonal, the rank does not depend on the columns' sizes.
    diagonal = np.einsum("kff->kf", square)
    scale = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
    values, vectors = np.linalg.eigh(square / scale[:, :, None] / scale[:, None, :])
    is_flat = values <= _FLAT
    pull = np.einsum("kfg,kf->kg", vectors, cross @ np.append(-common, 1.0) / scale)
    peak = np.einsum("kfg,kg->kf", vectors, pull / np.where(is_flat, np.inf, values)) / scale

    reach = (units.matrix[terms] / scale[:, None, :]) @ vectors
    unseen = np.linalg.norm(reach * is_flat[:, None, :], axis=2) / np.linalg.norm(reach, axis=2)
    return np.where(unseen < _UNDETERMINED, units.to_data(peak)[:, terms], np.nan)


def _over_components(posterior: GramPosterior, part: Floats) -> Floats:
    """Average the potentials that an inexact likelihood fits to each component of a mixture."""
    if len(part) == 1:
        return part[0]
    if posterior.tasks.log_responsibilities is not None:
        shares = np.exp(posterior.tasks.log_responsibilities)
    elif len(shares := posterior.local.get("membership", np.empty(0)).T) != len(part):
        # Draws report the chances of a Mixture's members, and not of the clusters within those.
        shares = np.full(part.shape[:2], 1 / len(part))
    return np.einsum("ck,ckfg->kfg", shares, part)
