"""Estimate each task's coefficients from its own rows alone, by a fit's sufficient statistics."""

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.posteriors.base import GramPosterior, Posterior
from mtl_ppl.solvers.grouped.components import spans_of
from mtl_ppl.solvers.grouped.posterior import GroupedPosterior

# An eigenvalue of a scaled Gram matrix that is no larger than this is rounding error.
_ZERO_EIGENVALUE = 1e-10
# A term is undetermined if this fraction of it, or more, lies in the Gram matrix's null space.
_UNDETERMINED = 1e-5
_NO_VARIANCE = 1e-12  # in standard units


def unpooled_estimates(posterior: Posterior, terms: list[int]) -> Floats | None:
    """Maximise each task's quadratic log-likelihood, with the common coefficients held fixed.

    For a Gaussian likelihood that is least squares. For another it is one Newton step from the
    posterior, which unlike the maximum is finite for a task whose classes can be separated. A
    term that the task's rows leave undetermined is NaN, and the task's other terms are kept. The
    result is None if the posterior has no such statistics.
    """
    if isinstance(posterior, GramPosterior):
        square, cross = (
            _average_over_components(posterior, x) for x in posterior.sufficient_stats.tasks
        )
        common = posterior.common.mean.mean(axis=0)
    elif isinstance(posterior, GroupedPosterior) and _has_potentials(posterior):
        assert posterior.potentials is not None
        square, cross = posterior.potentials
        common = posterior.estimate.mean[:, spans_of(posterior.joints)[-1]].mean(axis=0)
    else:
        return None
    units = posterior.joint.units.varying(common)

    # With a unit diagonal, the rank does not depend on the columns' sizes.
    diagonal = np.einsum("kff->kf", square)
    scale = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
    eigenvalues, vectors = np.linalg.eigh(square / scale[:, :, None] / scale[:, None, :])
    is_null = eigenvalues <= _ZERO_EIGENVALUE
    gradient = np.einsum("kfg,kf->kg", vectors, cross @ np.append(-common, 1.0) / scale)
    solution = gradient / np.where(is_null, np.inf, eigenvalues)
    estimate = np.einsum("kfg,kg->kf", vectors, solution) / scale

    in_eigenbasis = (units.between_classes(units.matrix.T).T[terms] / scale[:, None, :]) @ vectors
    null_length = np.linalg.norm(in_eigenbasis * is_null[:, None, :], axis=2)
    null_fraction = null_length / np.linalg.norm(in_eigenbasis, axis=2)
    estimate = units.between_classes(units.to_data(estimate))
    return np.where(null_fraction < _UNDETERMINED, estimate[:, terms], np.nan)


def _has_potentials(posterior: GroupedPosterior) -> bool:
    """They are the tasks' posteriors over their priors, so a prior with no spread leaves none."""
    if posterior.potentials is None:
        return False
    covariances = posterior.estimate.covariances
    return not covariances or np.einsum("kff->kf", covariances[0].by_level[0]).min() > _NO_VARIANCE


def _average_over_components(posterior: GramPosterior, statistic: Floats) -> Floats:
    """Average a statistic that a non-Gaussian likelihood has for each component of a mixture."""
    if len(statistic) == 1:
        return statistic[0]
    if posterior.tasks.log_responsibilities is not None:
        responsibilities = posterior.tasks.responsibilities
    else:
        responsibilities = posterior.local.get("membership", np.empty(0)).T
        if len(responsibilities) != len(statistic):
            # A sampler reports the probabilities of a Mixture's members, but not of the clusters
            # within them.
            responsibilities = np.full(statistic.shape[:2], 1 / len(statistic))
    return np.einsum("ck,ckfg->kfg", responsibilities, statistic)
