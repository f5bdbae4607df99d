"""Are the tasks Gaussian? Their places along the direction where they are least so (Figure 7.2)."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.posteriors.base import GramPosterior

# Among many directions and few tasks, some direction always looks far from Gaussian.
_MOST_AXES, _TASKS_PER_AXIS = 10, 10
_STARTS, _STEPS = 12, 30
_REPLICATES = 39
_MOST_SEARCHED = 2000
_NORMAL_LOG_COSH = 0.374567  # E log cosh z


class Quantiles(NamedTuple):
    """The tasks in order of their standardised places."""

    places: pd.Series
    normal: Floats
    lower: Floats  # the extremes of what the same search finds among Gaussian tasks
    upper: Floats


def least_gaussian(fit: Fit) -> Quantiles:
    """Return the Q-Q plot of a fit whose prior is one Gaussian."""
    posterior, rng = state_of(fit).posterior, np.random.default_rng(0)
    units = posterior.joint.units.coefficients.part(slice(posterior.coef_mean.shape[1]))
    coef = units.to_standard(posterior.coef_mean)
    coef, count = coef - coef.mean(axis=0), len(coef)
    standard_normal, sizes, axes = np.linalg.svd(coef, full_matrices=False)
    rank = min(
        _MOST_AXES, max(2, count // _TASKS_PER_AXIS), max(1, (sizes > 1e-9 * sizes[0]).sum())
    )
    standard_normal = np.sqrt(count) * standard_normal[:, :rank]
    turn = _direction(standard_normal, rng)
    places = standard_normal @ turn
    if isinstance(posterior, GramPosterior) and posterior.tasks.cov is not None and sizes[0]:
        # A task with few rows is shrunk further, which alone would look like a heavy tail.
        direction = axes[:rank].T @ (np.sqrt(count) * turn / sizes[:rank])
        doubt = posterior.tasks.cov[0] @ direction @ direction
        places /= np.sqrt(np.maximum(1 + doubt.mean() - doubt, 0.05))

    def replicate() -> Floats:
        drawn = rng.normal(size=(count, rank))
        standard_normal = (
            np.sqrt(count) * np.linalg.svd(drawn - drawn.mean(axis=0), full_matrices=False).U
        )
        return np.sort(_standardised(standard_normal @ _direction(standard_normal, rng)))

    replicates = np.array([replicate() for _ in range(_REPLICATES)])
    normal = special.ndtri((np.arange(count) + 0.5) / count)
    places = pd.Series(_standardised(places), state_of(fit).task_index.labels).sort_values()
    return Quantiles(places, normal, replicates.min(axis=0), replicates.max(axis=0))


def _direction(standard_normal: Floats, rng: np.random.Generator) -> Floats:
    """Return the unit vector of the most negentropy, by one-unit FastICA from several starts."""
    standard_normal, turns = (
        standard_normal[:: -(-len(standard_normal) // _MOST_SEARCHED)],
        rng.normal(size=(standard_normal.shape[1], _STARTS)),
    )
    best, most = turns[:, 0], -1.0
    for _ in range(_STEPS):
        turns /= np.linalg.norm(turns, axis=0) + 1e-300
        places = standard_normal @ turns
        bent = np.tanh(places)
        contrast = np.abs(
            (np.logaddexp(places, -places) - np.log(2)).mean(axis=0) - _NORMAL_LOG_COSH
        )
        if contrast.max() > most:
            best, most = turns[:, contrast.argmax()], contrast.max()
        turns = standard_normal.T @ bent / len(bent) - turns * (1 - bent**2).mean(axis=0)
    return best


def _standardised(places: Floats) -> Floats:
    """Return mean 0 and variance 1, with the longer tail on the right."""
    places = (places - places.mean()) / (places.std() or 1.0)
    return places if (places**3).sum() >= 0 else -places
