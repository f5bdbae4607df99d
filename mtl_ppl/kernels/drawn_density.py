"""A smooth density for each row from draws of its predictor, with tails beyond the last draw.

Averaging a likelihood over the draws alone would leave gaps where they are sparse, and would fall
off as fast as the noise does. So the draws are cut into bins, each tail is continued by a
generalised Pareto distribution, and every bin becomes a normal.
"""

import numpy as np
from jaxtyping import Float
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.kernels.pareto import generalised_pareto

_BODY_BINS = 48
# The edges of a tail's bins, as minus the logarithm of the share of that tail which lies beyond.
_TAIL_EDGES = np.linspace(0, 18, 46)
# Normals with the bins' own variances would add up to a density with ripples of 40%, and not 1%.
_OVERLAP = 3.0

NUM_COMPONENTS = _BODY_BINS + 2 * (len(_TAIL_EDGES) - 1)


def density_of(draws: Float[np.ndarray, "draws rows"]) -> NormalMixture:
    """Return a mixture of `NUM_COMPONENTS` normals that follows each row's draws."""
    ordered, count = np.sort(draws.T, axis=1), len(draws)
    in_tail = int(3 * np.sqrt(count))
    reach = special.logit(1 - in_tail / count)
    edges = np.rint(count * special.expit(np.linspace(-reach, reach, _BODY_BINS + 1))).astype(int)
    body = np.split(ordered, edges, axis=1)[1:-1]
    low_mean, low_variance = _upper_tail(-ordered[:, in_tail::-1])
    high_mean, high_variance = _upper_tail(ordered[:, -in_tail - 1 :])
    mean = np.vstack([-low_mean, *(own.mean(axis=1) for own in body), high_mean])
    variance = np.vstack([low_variance, *(own.var(axis=1) for own in body), high_variance])
    of_tail = -in_tail * np.diff(np.exp(-_TAIL_EDGES))
    log_weights = np.log(np.concatenate([of_tail, np.diff(edges), of_tail]) / count)
    return NormalMixture(
        mean, _OVERLAP * variance, np.broadcast_to(log_weights[:, None], mean.shape)
    )


def _upper_tail(largest: Float[np.ndarray, "rows tail"]) -> tuple[Floats, Floats]:
    """Return the means and variances of the bins above the first of each row's sorted values."""
    cutoff, excess = largest[:, :1], largest[:, 1:] - largest[:, :1]
    shape, scale = np.zeros_like(cutoff), excess.mean(axis=1, keepdims=True)
    # A tail stays exponential if draws repeat, as a point mass's do. So it does if its shape is
    # negative, perhaps by chance, since it would then end and rule out all that lies beyond.
    for row in np.flatnonzero(excess[:, 0] > 0):
        if (fitted := generalised_pareto(excess[row]))[0] > 0:
            shape[row], scale[row] = fitted
    edges = (cutoff + scale * _TAIL_EDGES * special.exprel(shape * _TAIL_EDGES)).T
    return (edges[1:] + edges[:-1]) / 2, np.diff(edges, axis=0) ** 2 / 12
