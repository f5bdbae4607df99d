"""Adaptive importance sampling of a density that is roughly standard normal (Cappé et al. 2008).

Maximising the ELBO leaves a guide too narrow wherever it cannot follow the posterior. A fit to
importance-weighted draws errs the other way, and resampling then removes the excess.
"""

from collections.abc import Callable

import numpy as np
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.engines.sampling.student_mixture import StudentMixture
from mtl_ppl.kernels import pareto

_NUM_COMPONENTS = 8
# They start about this far from the origin, since components that started together would not part.
_FIRST_DISTANCE = 1.5
_DRAWS_PER_ROUND = 2000
# The rounds end once this many of one's draws are effective.
_MOST_ROUNDS, _ENOUGH_EFFECTIVE = 8, 300
_EM_STEPS_PER_ROUND = 3
# A proposal that is wider than the best fit wastes draws, but has fewer very large weights.
_WIDENING = 1.5

Weigh = Callable[[Floats, Floats], Floats]
"""From draws and their log density under the proposal, to their log importance weights."""


def fit_proposal(weigh: Weigh, size: int, rng: np.random.Generator) -> StudentMixture:
    """Return a proposal that covers the density. Each round refits it to all the draws so far."""
    offsets = rng.standard_normal((_NUM_COMPONENTS // 2, size)) * _FIRST_DISTANCE / size**0.5
    identities = np.tile(np.eye(size), (_NUM_COMPONENTS, 1, 1))
    mixture = StudentMixture(np.vstack([offsets, -offsets]), identities)
    draws, counts = np.zeros((0, size)), np.zeros(0)
    for _ in range(_MOST_ROUNDS):
        new, weights = weighted_draws(mixture.widened(_WIDENING), weigh, _DRAWS_PER_ROUND, rng)
        num_effective = effective_number(weights)
        draws, counts = np.vstack([draws, new]), np.append(counts, num_effective * weights)
        for _ in range(_EM_STEPS_PER_ROUND):
            mixture = mixture.em_step(draws, counts)
        if num_effective >= _ENOUGH_EFFECTIVE:
            break
    return mixture.widened(_WIDENING)


def weighted_draws(
    proposal: StudentMixture, weigh: Weigh, number: int, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Return draws from the proposal, and their Pareto-smoothed weights."""
    draws = proposal.sample(number, rng)
    log_weights = weigh(draws, proposal.log_density(draws))
    return draws, normalised(pareto.smooth(log_weights).log_weights)


def normalised(log_weights: Floats) -> Floats:
    """Return weights that sum to 1 along the last axis, or to 0 if none is finite."""
    is_finite = np.isfinite(log_weights)
    return is_finite * special.softmax(np.where(is_finite, log_weights, -1e300), axis=-1)


def effective_number(weights: Floats) -> float:
    """Return how many independent draws these normalised weights are worth."""
    return float(1 / (weights @ weights)) if weights.any() else 0.0


def resample(weights: Floats, number: int, rng: np.random.Generator) -> Indices:
    """Choose draws by their weights, in random order.

    The choice is systematic, so a draw is repeated only if its weight is over 1 / `number`.
    """
    edges = np.cumsum(weights)
    levels = edges[-1] * (np.arange(number) + rng.uniform()) / number
    return rng.permutation(np.searchsorted(edges, levels))
