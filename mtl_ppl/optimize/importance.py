"""Importance sampling around the mode of a smooth log density.

The proposal is a product over the axes of the curvature. The posterior of a log standard deviation
is far from normal, so along each axis it follows the density itself, from a few evaluations.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.support.deferred import interpolate, stats

# Distances along an axis are in the standard deviations that the curvature at the mode implies.
_FIRST_PROBE, _NEAREST_PROBE, _FARTHEST_PROBE = 1.5, 0.15, 30.0
# In nats. The first probe moves in until the density falls by less than the first of these, and the
# others move out until it falls by more than the second.
_STEEP, _NEGLIGIBLE = 5.0, 9.0
_GRID = np.linspace(0, 1, 200)
# How far the root of twice the fall may be from the distance, relatively, on a nearly normal axis.
_NEARLY_NORMAL = 0.15
# The least effective share of the points, up to so many of them. Weights are flattened to have it.
_LEAST_EFFECTIVE, _FEW_POINTS = 0.2, 128
# Weights are cut to this many times their mean, so that no point far out in a tail decides much.
_HEAVIEST = 5.0


def steady_axes(directions: Floats, eigenvalues: Floats, apart: np.ndarray) -> Floats:
    """Return axes of unit curvature, as rows, given the curvature's eigenvectors as columns.

    Eigenvectors can turn or change sign with the rounding, and the points would follow them. So
    all but those marked `apart` are turned toward the coordinates, and each is given a fixed sign.
    """
    axes, together = directions / np.sqrt(eigenvalues), directions[:, ~apart]
    places = np.arange(1.0, len(directions) + 1)
    axes[:, ~apart] @= np.linalg.eigh(together.T * places @ together).eigenvectors
    return (axes * np.where(np.sqrt(places) @ axes < 0, -1, 1)).T


class Slice(NamedTuple):
    """The log density along one axis, on a grid."""

    distance: Floats
    fall: Floats  # below the mode
    is_nearly_normal: bool = True

    @classmethod
    def normal(cls) -> "Slice":
        distance = 10 * _GRID - 5
        return cls(distance, distance**2 / 2)

    @classmethod
    def probed(cls, fall_at: Callable[[float], float]) -> "Slice | None":
        """Return the slice through a few evaluations, or None if the axis is a ridge's tangent.

        Such an axis is flat at the mode, and steep a short way off on both sides. Rotations of a
        basis make one. Nothing changes along that ridge, and a straight line would only leave it.
        """
        sides = _probe(lambda t: fall_at(-t)), _probe(fall_at)
        if all(distances[1] < _NEAREST_PROBE for distances, _ in sides):
            return None
        (left, of_left), (right, of_right) = sides
        # The signed root of twice the fall is the distance itself under a normal, so it is smooth.
        signed_root = interpolate.PchipInterpolator(
            np.append(-left[:0:-1], right), np.append(-of_left[:0:-1], of_right)
        )
        distance = np.append(-left[-1] * _GRID[:0:-1] ** 2, right[-1] * _GRID**2)
        errors = [np.interp(3.0, *side) / 3 - 1 for side in sides]
        return cls(
            distance=distance,
            fall=signed_root(distance) ** 2 / 2,
            is_nearly_normal=bool(np.abs(errors).max() < _NEARLY_NORMAL),
        )

    def quantiles(self, levels: Floats, power: float) -> Floats:
        """Return quantiles of the density raised to a power."""
        density = np.exp(-power * self.fall)
        mass = np.cumulative_sum(
            (density[1:] + density[:-1]) * np.diff(self.distance), include_initial=True
        )
        return np.interp(levels * mass[-1], mass, self.distance)


def _probe(fall_at: Callable[[float], float]) -> tuple[Floats, Floats]:
    """Return distances from zero outward on one side, and the root of twice the fall at each."""

    def bounded(distance: float) -> float:
        return float(np.clip(np.nan_to_num(fall_at(distance), nan=np.inf), 0, 20 * _NEGLIGIBLE))

    distance = _FIRST_PROBE
    falls = {0.0: 0.0, distance: bounded(distance)}
    while falls[distance] > _STEEP and distance >= _NEAREST_PROBE:
        distance /= 2
        falls[distance] = bounded(distance)
    while falls[distance := max(falls)] < _NEGLIGIBLE and distance < _FARTHEST_PROBE:
        # A normal density would reach the negligible fall at the first of these ratios.
        ratio = np.sqrt(1.3 * _NEGLIGIBLE / max(falls[distance], 1e-9))
        farther = distance * float(np.clip(ratio, 1.4, 2.2))
        falls[farther] = bounded(farther)
    distances = np.array(sorted(falls))
    return distances, np.sqrt(2 * np.array([falls[distance] for distance in distances]))


class Proposal(NamedTuple):
    """Points, in coordinates along the axes, from a product of slices that is raised to a power."""

    points: Float[np.ndarray, "points axes"]
    fall: Floats  # of the product itself, at each point
    power: float

    @classmethod
    def of(cls, slices: Sequence[Slice], levels: Floats, power: float = 1.0) -> "Proposal":
        """Return the points at these quantiles, which have a column for each slice."""
        points, fall = np.zeros(levels.shape), np.zeros(len(levels))
        for index, own in enumerate(slices):
            points[:, index] = own.quantiles(levels[:, index], power)
            fall += np.interp(points[:, index], own.distance, own.fall)
        return cls(points, fall, power)

    @classmethod
    def widened(cls, slices: Sequence[Slice], count: int) -> "Proposal":
        """Return quasi-random points that also cover the tails, since a slice is too narrow.

        More points can afford to spread further. They then reach where several variances are
        small at once, which no one slice shows, and which widens the intervals of correlations.
        """
        most, spread = (0.35, 0.8) if count <= _FEW_POINTS else (0.5, 1.4)
        power = 1 - min(most, spread / np.sqrt(len(slices)))
        return cls.of(slices, stats.qmc.Sobol(len(slices), rng=0).random(count), power)

    def weights(self, log_density: Floats) -> Floats:
        """Return the importance weights, which add up to 1.

        In many dimensions a few of them would decide everything. They are then flattened toward
        those that give the product of the slices.
        """
        misfit = np.nan_to_num(log_density + self.fall, nan=-np.inf, neginf=-np.inf)
        for trust in np.linspace(1, 0.05, 20):
            weights = special.softmax(trust * misfit - (1 - self.power) * self.fall)
            if _LEAST_EFFECTIVE * min(len(weights), _FEW_POINTS) * (weights @ weights) <= 1:
                break
        weights = np.minimum(weights, _HEAVIEST / len(weights))
        return weights / weights.sum()


def balanced_levels(count: int, size: int) -> Float[np.ndarray, "count size"]:
    """Return quantile levels in opposite pairs, whose normal scores have nearly covariance I.

    It is exactly I if there are as many pairs as dimensions.
    """
    pairs = count // 2
    left, _, right = np.linalg.svd(
        np.random.default_rng(0).standard_normal((pairs, size)), full_matrices=False
    )
    scores = np.sqrt(max(pairs, size)) * left @ right
    return special.ndtr(np.vstack([scores, -scores]))
