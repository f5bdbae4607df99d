"""Fixed points that stand for a standard normal vector, where a grid would have too many."""

from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.support.deferred import stats

_REPULSION_STEPS = 300
_NODES_ON_A_LINE = 12


class Cubature(NamedTuple):
    nodes: Float[np.ndarray, "nodes size"]
    weights: Float[np.ndarray, " nodes"]


@cache
def even_points(size: int, fewest: int) -> Floats:
    """Return quasi-random normal points in opposite pairs, whose covariance is exactly I."""
    if size == 1:
        half = 0.5 + (np.arange(fewest // 2)[:, None] + 0.5) / fewest
    else:
        power = int(np.ceil(np.log2(max(fewest, 2 * size))))
        half = stats.qmc.Sobol(size, rng=0).random_base2(power)
    points = special.ndtri(np.vstack([half, 1 - half]))
    return _whitened(points, np.full(len(points), 1 / len(points)))


@cache
def two_spheres(size: int) -> Cubature:
    """Return a rule of few nodes, which is exact for cubics and nearly so up to degree five.

    The nodes lie evenly on two spheres, whose radii and weights are the Gauss rule for the length
    of the vector. For a log-softmax, this errs several times less than as many Sobol points.
    """
    if size == 1:
        nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES_ON_A_LINE)
        return Cubature(nodes[:, None], weights / weights.sum())
    count = 8 if size <= 3 else 16 if size <= 5 else max(32, size)
    half_squares, shares = special.roots_genlaguerre(2, size / 2 - 1)
    rng = np.random.default_rng(0)
    half = np.vstack([np.sqrt(2 * x) * _even_directions(size, count, rng) for x in half_squares])
    weights = np.tile(np.repeat(shares / shares.sum(), count), 2) / (2 * count)
    return Cubature(_whitened(np.vstack([half, -half]), weights), weights)


def _even_directions(size: int, count: int, rng: np.random.Generator) -> Floats:
    """Return unit vectors that repel one another, by the fourth power of their cosines."""
    directions = rng.standard_normal((count, size))
    for _ in range(_REPULSION_STEPS):
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        cosines = directions @ directions.T - np.eye(count)
        directions -= size / (2 * count) * cosines**3 @ directions
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def _whitened(points: Floats, weights: Floats) -> Floats:
    variances, axes = np.linalg.eigh(points.T * weights @ points)
    return points @ (axes / np.sqrt(variances)) @ axes.T
