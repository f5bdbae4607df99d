"""A Gaussian site on each cell: exact for `Gaussian`, and by expectation propagation otherwise.

The narrow path's variational sites do not suit wide data. Its classes can always be separated, and
the bound then falls so far short at large scales that it picks ones that are too small.
"""

from typing import NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.priors.sites import COEFFICIENT_SD

KEYS = ("root_precision", "shift")

_LEVEL_STEPS, _VAGUE = 5, 4.0
_LEAST_PRECISION = 1e-7
_LEAST_VARIANCE = 1e-10
# The most by which leaving its own row out may widen a predictor's variance.
_MOST_WIDENING = 1e6


class EPSites(NamedTuple):
    """exp(shift · η - ½ precision · η²), on a predictor less its offset, with the weight in it."""

    precision: Floats
    shift: Floats

    def log_value(self, mean: Floats) -> float:
        return float((self.shift - self.precision * mean / 2) @ mean)


def encode(sites: EPSites, scale: float = 1.0) -> dict[str, Floats]:
    """Return the sites in a form that can be extrapolated, for predictors of about this scale.

    Where classes can be separated, the sites stretch along with the predictors.
    """
    return dict(zip(KEYS, (scale * np.sqrt(sites.precision), scale * sites.shift), strict=True))


def decode(state: dict[str, Floats], scale: float = 1.0) -> EPSites:
    root, shift = (state[key] / scale for key in KEYS)
    return EPSites(root**2 + _LEAST_PRECISION / 1000, shift)


def of_noise(cells: SparseRows, log_sd: float) -> EPSites:
    precision = cells.weights * np.exp(-2 * log_sd)
    return EPSites(precision, precision * (cells.y - cells.offset))


def first(likelihood: BaseLikelihood, cells: SparseRows) -> EPSites:
    """Return the sites of tasks whose predictors are uncertain, around a level fitted to each."""
    nothing, level = np.zeros_like(cells.y), np.zeros(cells.num_tasks)
    for _ in range(_LEVEL_STEPS):
        tilt = likelihood.tilt(
            level[cells.task] + cells.offset, nothing + _VAGUE, cells.y, cells.trials
        )
        slope, curvature = (
            np.bincount(cells.task, cells.weights * x, len(level)) for x in tilt[1:]
        )
        level += (slope - level / COEFFICIENT_SD**2) / (curvature + 1 / COEFFICIENT_SD**2)
    return refit(likelihood, cells, EPSites(nothing, nothing), level[cells.task], nothing + _VAGUE)[
        0
    ]


def refit(
    likelihood: BaseLikelihood,
    cells: SparseRows,
    sites: EPSites,
    mean: Floats,
    variance: Floats,
    blur: Floats | float = 0.0,
) -> tuple[EPSites, float]:
    """Return better sites, and the log evidence less that of the present ones as they stand.

    `mean` and `variance` are the predictors' under those. `blur` is a further variance of each
    predictor, which the rows cannot reduce.
    """
    # A row of weight 2 is two rows, and only one of them is left out.
    share, variance = 1 / np.maximum(cells.weights, 1.0), np.maximum(variance, _LEAST_VARIANCE)
    precision, shift = share * sites.precision, share * sites.shift
    widening = 1 / np.maximum(1 - precision * variance, 1 / _MOST_WIDENING)
    pull = shift - precision * mean
    cavity, spread = mean - widening * variance * pull, widening * variance
    log_z, slope, curvature = likelihood.tilt(
        cavity + cells.offset, spread + blur, cells.y, cells.trials
    )
    of_site = (shift - precision * mean / 2) * mean - (spread * pull**2 + np.log(widening)) / 2
    correction = cells.weights @ log_z - (of_site / share).sum()

    precision = curvature / np.maximum(1 - curvature * spread, 1 / _MOST_WIDENING)
    precision = np.maximum(precision, _LEAST_PRECISION)
    shift = slope + precision * (cavity + spread * slope)
    return EPSites(cells.weights * precision, cells.weights * shift), float(correction)
