"""Average a response's distribution over its uncertain predictor, in NumPy.

A count of a million determines its predictor a thousand times more precisely than a new task's
prior does, so no fixed grid is fine enough. Each integral gets its own grid, which is finest at the
peak of its integrand.

The functions passed in act elementwise, on the predictor and then on `arguments`, which
broadcast to components by rows.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.kernels.mixtures import NormalMixture

Elementwise = Callable[..., Floats]

_COARSE_GRID = np.sinh(np.linspace(-8, 8, 33))  # in standard deviations
_ZOOM = np.linspace(0, 1, 9)
_MOST_ZOOMS = 16
_REACH = 8.0  # of the final grid beyond the mean and the peak, in standard deviations
_STEPS = np.linspace(0, 1, 97)
_LARGEST_COUNT = 2.0**53


def focused_grid(
    mean: Floats, sd: Floats, log_density: Callable[[Floats], Floats]
) -> tuple[Floats, Floats]:
    """Return nodes and log weights (last axis) for ∫ p(η) Normal(η | mean, sd) dη.

    This is the trapezoid rule in t, where η = peak + width · sinh t.
    """
    mean, sd = mean[:, None], sd[:, None]
    row = np.arange(len(mean))[:, None]
    z = np.tile(_COARSE_GRID, (len(mean), 1))
    resolved = np.zeros(mean.shape, dtype=bool)
    peak = np.zeros(mean.shape)
    width = np.ones(mean.shape)
    # Zoom in on the highest node, until its neighbours are nearly as high.
    for _ in range(_MOST_ZOOMS):
        heights = np.fmax(log_density(mean + sd * z) - z**2 / 2, -1e300)
        best = np.clip(heights.argmax(axis=1), 1, z.shape[1] - 2)[:, None]
        low, high = z[row, best - 1], z[row, best + 1]
        peak = np.where(resolved, peak, z[row, best])
        width = np.where(resolved, width, (high - low) / 2)
        resolved |= 2 * heights[row, best] - heights[row, best - 1] - heights[row, best + 1] < 1
        if resolved.all():
            break
        z = low + (high - low) * _ZOOM
    first = np.arcsinh((np.minimum(-peak, 0) - _REACH) / width)
    span = np.arcsinh((np.maximum(-peak, 0) + _REACH) / width) - first
    t = first + span * _STEPS
    z = peak + width * np.sinh(t)
    spacing = width * np.cosh(t) * span * _STEPS[1]
    return mean + sd * z, np.log(spacing / np.sqrt(2 * np.pi)) - z**2 / 2


def log_average(
    predictor: NormalMixture, log_density: Elementwise, *arguments: ArrayLike
) -> Floats:
    """Return log E[p(η)] for each row."""

    def integrate(eta: Floats, log_weights: Floats, *selected: Floats) -> Floats:
        return special.logsumexp(log_density(eta, *selected) + log_weights, axis=1)

    terms = _by_component(predictor, log_density, integrate, log_density, arguments)
    return special.logsumexp(predictor.log_weights + terms, axis=0)


def average(
    predictor: NormalMixture, function: Elementwise, focus: Elementwise, *arguments: ArrayLike
) -> Floats:
    """Return E[function(η)] for each row. `focus` is a log density that peaks where it is steep."""

    def integrate(eta: Floats, log_weights: Floats, *selected: Floats) -> Floats:
        return (function(eta, *selected) * special.softmax(log_weights, axis=1)).sum(axis=1)

    return predictor.average(_by_component(predictor, function, integrate, focus, arguments))


def _by_component(
    predictor: NormalMixture,
    at_point: Elementwise,
    integrate: Elementwise,
    focus: Elementwise,
    arguments: tuple[ArrayLike, ...],
) -> Floats:
    """Return a value for each component and row: `at_point` if its variance is 0."""
    mean, variance, *others = np.broadcast_arrays(predictor.mean, predictor.variance, *arguments)
    # The grid's far ends may overflow, and have no weight.
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        result = np.array(at_point(predictor.mean, *arguments))
        if (uncertain := variance > 0).any():
            selected = [values[uncertain, None] for values in others]
            sd = np.sqrt(variance[uncertain])
            nodes, log_weights = focused_grid(mean[uncertain], sd, lambda e: focus(e, *selected))
            result[uncertain] = integrate(nodes, log_weights, *selected)
    return result


def least_count(
    reaches: Callable[[Floats, NDArray[np.intp]], NDArray[np.bool_]], guess: Floats
) -> Floats:
    """Return each row's least count k for which `reaches(k, rows)` holds; NaN if the guess is.

    Steps away from the guess double until they pass the answer, and are then halved.
    """
    low = np.full(len(guess), -1.0)
    high = np.where(np.isnan(guess), np.nan, np.inf)
    probe = np.clip(np.round(guess), 0, _LARGEST_COUNT)
    step = np.maximum(1.0, np.floor(probe / 64))
    while len(rows := np.flatnonzero(high - low > 1)):
        enough = reaches(probe[rows], rows) | (probe[rows] >= _LARGEST_COUNT)
        high[rows[enough]] = probe[rows[enough]]
        low[rows[~enough]] = probe[rows[~enough]]
        middle = np.floor(low + (high - low) / 2)
        probe = np.where(low < 0, np.maximum(high - step, middle), np.minimum(low + step, middle))
        probe = np.where((low >= 0) & np.isfinite(high), middle, np.minimum(probe, _LARGEST_COUNT))
        step *= 2
    return high
