"""The normalising constant of each row's tilted distribution, for expectation propagation.

That is Z = ∫ p(y | η) Normal(η | mean, variance) dη, where the normal is the row's cavity.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.kernels.predictive import focused_grid

# A logistic variable is a normal one whose standard deviation is twice a Kolmogorov variable.
# These are the nodes and weights of the trapezoid rule in its logarithm.
_KOLMOGOROV = np.geomspace(0.33, 3.3, 10)[:, None]
_TERMS = np.arange(1, 30)
_DENSITY = (
    _KOLMOGOROV**2 * np.exp(-2 * (_TERMS * _KOLMOGOROV) ** 2) @ (-((-1.0) ** _TERMS) * _TERMS**2)
)
_LOG_WEIGHTS = np.log(_DENSITY / _DENSITY.sum())[:, None]
_ROWS_AT_ONCE = 1 << 14


class Tilt(NamedTuple):
    """log Z and its derivatives, which give the tilted distribution's mean and variance."""

    log_z: Floats
    slope: Floats  # of log Z in the mean
    curvature: Floats  # of -log Z in the mean


def logistic(sign: Floats, mean: Floats, variance: Floats) -> Tilt:
    """Return the tilt of p = 1 / (1 + exp(-sign · η)), as a mixture of probits."""
    sd = np.sqrt(variance + (2 * _KOLMOGOROV) ** 2)
    t = sign * mean / sd
    log_z = special.logsumexp(_LOG_WEIGHTS + special.log_ndtr(t), axis=0)
    hazard = np.exp(_LOG_WEIGHTS - t**2 / 2 - log_z) / (np.sqrt(2 * np.pi) * sd)
    slope = hazard.sum(axis=0)
    return Tilt(log_z, sign * slope, slope**2 + (hazard * t / sd).sum(axis=0))


def by_quadrature(
    log_density: Callable[..., Floats], mean: Floats, variance: Floats, *arguments: Floats
) -> Tilt:
    """Return the tilt of any `log_density(η, *arguments)`. The variances must be positive."""

    def of_rows(mean: Floats, variance: Floats, *arguments: Floats) -> Tilt:
        columns = [values[:, None] for values in arguments]
        # The grid's far ends may overflow, and have no weight.
        with np.errstate(over="ignore", invalid="ignore"):
            eta, terms = focused_grid(mean, np.sqrt(variance), lambda e: log_density(e, *columns))
            terms += np.fmax(log_density(eta, *columns), -1e300)
        weights = special.softmax(terms, axis=1)
        gap = eta - mean[:, None]
        shift = (weights * gap).sum(axis=1)
        tilted_variance = (weights * (gap - shift[:, None]) ** 2).sum(axis=1)
        return Tilt(
            log_z=special.logsumexp(terms, axis=1),
            slope=shift / variance,
            curvature=(1 - tilted_variance / variance) / variance,
        )

    edges = range(_ROWS_AT_ONCE, len(mean), _ROWS_AT_ONCE)
    pieces = list(map(of_rows, *(np.split(x, edges) for x in (mean, variance, *arguments))))
    return Tilt(
        log_z=np.concatenate([piece.log_z for piece in pieces]),
        slope=np.concatenate([piece.slope for piece in pieces]),
        curvature=np.concatenate([piece.curvature for piece in pieces]),
    )
