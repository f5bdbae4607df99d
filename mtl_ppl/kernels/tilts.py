"""Z = ∫ p(y | η) Normal(η | mean, variance) dη for each row, for expectation propagation."""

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

    def some(mean: Floats, variance: Floats, *own: Floats) -> Tilt:
        own = tuple(values[:, None] for values in own)
        # The grid's far ends may overflow, and have no weight.
        with np.errstate(over="ignore", invalid="ignore"):
            eta, terms = focused_grid(mean, np.sqrt(variance), lambda e: log_density(e, *own))
            terms += np.fmax(log_density(eta, *own), -1e300)
        shares, gap = special.softmax(terms, axis=1), eta - mean[:, None]
        shift = (shares * gap).sum(axis=1)
        spread = (shares * (gap - shift[:, None]) ** 2).sum(axis=1)
        return Tilt(
            special.logsumexp(terms, axis=1), shift / variance, (1 - spread / variance) / variance
        )

    edges = range(_ROWS_AT_ONCE, len(mean), _ROWS_AT_ONCE)
    parts = map(some, *(np.split(values, edges) for values in (mean, variance, *arguments)))
    return Tilt(*map(np.concatenate, zip(*parts, strict=True)))
