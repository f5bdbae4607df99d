"""One Gaussian site per observation: exact for `Gaussian`, by expectation propagation otherwise.

The gram solver's variational bounds do not suit wide data. With more features than rows, the
classes can always be separated. A bound is then so loose at large scales that it favours scales
that are too small.
"""

from typing import NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.likelihoods.base import BaseLikelihood, precision_of
from mtl_ppl.priors.sites import COEFFICIENT_SD

KEYS = ("root_precision", "shift")

# The first sites assume this variance for each predictor, around an intercept per task that is
# fitted by this many Newton steps.
_INITIAL_VARIANCE = 4.0
_LEVEL_STEPS = 5
_MIN_PRECISION = 1e-7
_MIN_VARIANCE = 1e-10
# Ratios of a predictor's cavity variance to its posterior variance: that from which a site counts
# as dominant, and the largest that one update of a site may give.
_DOMINANT_WIDENING, _MAX_WIDENING = 1e4, 1e6


class EPSites(NamedTuple):
    """Each observation's factor exp(shift · η - ½ precision · η²), its weight included.

    η is the linear predictor without the offset.
    """

    precision: Floats
    shift: Floats

    def log_value(self, mean: Floats) -> float:
        return float((self.shift - self.precision * mean / 2) @ mean)


def encode(sites: EPSites, scale: float = 1.0) -> dict[str, Floats]:
    """Return the sites in coordinates that suit extrapolation, for predictors of size `scale`.

    If the classes can be separated, the sites widen as the predictors grow. Measuring them relative
    to `scale` keeps them steady while the scales change.
    """
    return dict(zip(KEYS, (scale * np.sqrt(sites.precision), scale * sites.shift), strict=True))


def decode(state: dict[str, Floats], scale: float = 1.0) -> EPSites:
    """Invert `encode`. The precisions are positive, wherever extrapolation has taken them."""
    root, shift = (state[key] / scale for key in KEYS)
    return EPSites(root**2 + _MIN_PRECISION / 1000, shift)


def of_noise(observations: SparseRows, log_sd: float) -> EPSites:
    """Return the exact sites of a Gaussian likelihood with this log noise sd."""
    precision = observations.weights * precision_of(observations.trials) * np.exp(-2 * log_sd)
    return EPSites(precision, precision * (observations.y - observations.offset))


def first(likelihood: BaseLikelihood, observations: SparseRows) -> EPSites:
    """Return starting sites, for uncertain predictors centred on each task's fitted intercept."""
    task, weights = observations.task, observations.weights
    zeros = np.zeros_like(observations.y)
    variance = zeros + _INITIAL_VARIANCE
    level = np.zeros(observations.num_tasks)
    for _ in range(_LEVEL_STEPS):
        mean = level[task] + observations.offset
        tilt = likelihood.tilt(mean, variance, observations.y, observations.trials)
        slope = np.bincount(task, weights * tilt.slope, len(level))
        curvature = np.bincount(task, weights * tilt.curvature, len(level))
        level += (slope - level / COEFFICIENT_SD**2) / (curvature + 1 / COEFFICIENT_SD**2)
    sites, _ = refit(likelihood, observations, EPSites(zeros, zeros), level[task], variance)
    return sites


def refit(
    likelihood: BaseLikelihood,
    observations: SparseRows,
    sites: EPSites,
    mean: Floats,
    variance: Floats,
    extra_variance: Floats | float = 0.0,
) -> tuple[EPSites, float]:
    """Update all sites in parallel. Return them, and EP's correction to the log evidence.

    `mean` and `variance` are the predictors' posterior moments under `sites`. The correction is
    added to the log evidence of the Gaussian model that `sites` define. `extra_variance` is
    uncertainty in each predictor that these observations cannot reduce.
    """
    # A row of weight 2 counts as two rows, and the cavity leaves out only one of them.
    fraction = 1 / np.maximum(observations.weights, 1.0)
    variance = np.maximum(variance, _MIN_VARIANCE)
    precision, shift = fraction * sites.precision, fraction * sites.shift
    # A site that outweighs all the others, as that of a huge count does, leaves a cavity that is
    # mostly rounding error. Any wide normal then gives the same site, so one around `mean` is used.
    is_dominant = 1 - precision * variance < 1 / _DOMINANT_WIDENING
    widening = 1 / np.maximum(1 - precision * variance, 1 / _DOMINANT_WIDENING)
    cavity_variance = widening * variance
    cavity_mean = mean - np.where(is_dominant, 0.0, cavity_variance * (shift - precision * mean))
    tilt = likelihood.tilt(
        cavity_mean + observations.offset,
        cavity_variance + extra_variance,
        observations.y,
        observations.trials,
    )
    narrowing = 1 + precision * cavity_variance
    site_log_z = (shift - precision * cavity_mean / 2) * cavity_mean - np.log(narrowing) / 2
    site_log_z += cavity_variance * (shift - precision * cavity_mean) ** 2 / (2 * narrowing)
    correction = observations.weights @ tilt.log_z - (site_log_z / fraction).sum()

    precision = tilt.curvature / np.maximum(1 - tilt.curvature * cavity_variance, 1 / _MAX_WIDENING)
    precision = np.maximum(precision, _MIN_PRECISION)
    shift = tilt.slope + precision * (cavity_mean + cavity_variance * tilt.slope)
    return EPSites(observations.weights * precision, observations.weights * shift), float(
        correction
    )
