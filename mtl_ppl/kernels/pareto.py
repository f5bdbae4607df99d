"""Pareto-smoothed importance sampling (Vehtari et al. 2024).

ArviZ has it too, but its two generations treat constant weights differently, and its results and
warnings depend on settings that the whole process shares.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

_FEWEST_IN_TAIL = 5
# Logarithms of weights that are closer than the first are equal but for rounding. Those that are
# further apart than the second cannot be compared in floating point.
_LEAST_RANGE, _LARGEST_RANGE = 1e-9, 700.0
# The estimate of k is drawn toward this value, as if by this many more weights.
_PRIOR_SHAPE, _PRIOR_COUNT = 0.5, 10


class Smoothed(NamedTuple):
    log_weights: Float[np.ndarray, " draws"]  # not normalised
    k: float  # the shape of their tail: 0 if it is flat, and infinite if it cannot be estimated


def smooth(log_weights: Float[np.ndarray, " draws"]) -> Smoothed:
    """Replace the largest weights by quantiles of a generalised Pareto distribution."""
    count = len(log_weights)
    order = np.argsort(log_weights)[-int(np.ceil(min(count / 5, 3 * np.sqrt(count)))) - 1 :]
    cutoff, largest = log_weights[order[[0, -1]]]
    if not (np.isfinite(cutoff) and largest - cutoff < _LARGEST_RANGE):
        return Smoothed(log_weights, np.inf)
    if largest - cutoff <= _LEAST_RANGE:
        return Smoothed(log_weights, 0.0)
    tail = order[log_weights[order] > cutoff]
    if len(tail) < _FEWEST_IN_TAIL:
        return Smoothed(log_weights, np.inf)

    # The weights less the cutoff's, in units of the largest weight.
    floor = np.exp(cutoff - largest)
    shape, scale = generalised_pareto(floor * np.expm1(log_weights[tail] - cutoff))
    k = (len(tail) * shape + _PRIOR_COUNT * _PRIOR_SHAPE) / (len(tail) + _PRIOR_COUNT)
    levels = -np.log1p(-(np.arange(len(tail)) + 0.5) / len(tail))
    quantiles = scale * levels * special.exprel(k * levels)
    smoothed = log_weights.copy()
    smoothed[tail] = largest + np.log(np.minimum(floor + quantiles, 1.0))
    return Smoothed(smoothed, k)


def generalised_pareto(excess: Float[np.ndarray, " tail"]) -> tuple[float, float]:
    """Return the shape and the scale for a sorted sample, as in Zhang and Stephens (2009).

    They average θ = -shape / scale over a grid, weighted by its profile likelihood.
    """
    count = len(excess)
    size = 30 + int(np.sqrt(count))
    quartile = excess[int(count / 4 + 0.5) - 1]
    grid = 1 / excess[-1] + (1 - np.sqrt(size / (np.arange(size) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-np.outer(grid, excess)).mean(axis=1)
    theta = grid @ special.softmax(count * (np.log(-grid / shapes) - shapes - 1))
    shape = float(np.log1p(-theta * excess).mean())
    return shape, float(-shape / theta)
