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
# The mixture of six normals that is nearest to a standard Gumbel variable, by maximum likelihood.
_GUMBEL_WEIGHTS = np.array([0.09054, 0.29879, 0.34443, 0.19958, 0.0599, 0.00676])
_GUMBEL_MEANS = np.array([-0.9193, -0.2323, 0.5844, 1.6062, 2.9437, 4.6849])
_GUMBEL_SDS = np.array([0.4245, 0.5379, 0.7003, 0.9455, 1.3357, 2.0537])
_GRID = np.linspace(0, 1, 40)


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


def softmax(is_chosen: Floats, mean: Floats, variance: Floats) -> Tilt:
    """Return the tilt of each class of each row, whose predictors are independent in the cavity.

    The chosen class has the largest predictor once Gumbel noise is added to each. So Z is one
    integral over that largest value t. Its logarithm is divided evenly among the row's classes.
    """

    def of_rows(is_chosen: Floats, mean: Floats, variance: Floats) -> Tilt:
        reach, own = 5 * np.sqrt(variance), (is_chosen * mean).sum(axis=1)
        low = np.minimum((mean - reach).max(axis=1) - 2.5, (own + mean.max(axis=1)) / 2)
        span = (mean + reach).max(axis=1) + 9 - low
        t = (low + _GRID[:, None] * span)[..., None]
        below, density, slope, bend = np.zeros((4, len(t), *mean.shape))
        for weight, centre, sd in zip(_GUMBEL_WEIGHTS, _GUMBEL_MEANS, _GUMBEL_SDS, strict=True):
            sd = np.sqrt(variance + sd**2)
            z = ((t - mean - centre) / sd).clip(-30, 30)
            term = weight * np.exp(-(z**2) / 2) / (np.sqrt(2 * np.pi) * sd)
            below += weight * special.ndtr(z)
            density += term
            slope += term * z / sd  # these two are the density's derivatives in the mean
            bend += term * (z**2 - 1) / sd**2
        factor, first, second = np.where(
            is_chosen > 0, [density, slope, bend], [below, -density, -slope]
        )
        terms = np.log(factor).sum(axis=2, keepdims=True)
        weights = special.softmax(terms, axis=0) / factor
        log_z = special.logsumexp(terms, axis=0) + np.log(span * _GRID[1])[:, None]
        first, second = (weights * first).sum(axis=0), (weights * second).sum(axis=0)
        return Tilt(np.broadcast_to(log_z / mean.shape[1], mean.shape), first, first**2 - second)

    return _in_pieces(of_rows, 1 + _ROWS_AT_ONCE // mean.shape[1] // 8, is_chosen, mean, variance)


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

    return _in_pieces(of_rows, _ROWS_AT_ONCE, mean, variance, *arguments)


def _in_pieces(of_rows: Callable[..., Tilt], size: int, *arrays: Floats) -> Tilt:
    edges = range(size, len(arrays[0]), size)
    pieces = list(map(of_rows, *(np.split(x, edges) for x in arrays)))
    return Tilt(
        log_z=np.concatenate([piece.log_z for piece in pieces]),
        slope=np.concatenate([piece.slope for piece in pieces]),
        curvature=np.concatenate([piece.curvature for piece in pieces]),
    )
