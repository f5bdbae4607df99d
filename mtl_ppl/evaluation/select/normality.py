"""Are the tasks Gaussian? Their places along the direction where they are least so (Figure 7.2)."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.fit import Fit
from mtl_ppl.posteriors.base import Posterior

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
    posterior, rng = fit._posterior, np.random.default_rng(0)
    units = posterior.joint.units.coefficients.part(slice(posterior.coef_mean.shape[1]))
    coef = units.to_standard(posterior.coef_mean)
    coef, count = coef - coef.mean(axis=0), len(coef)
    white, sizes, axes = np.linalg.svd(coef, full_matrices=False)
    rank = min(
        _MOST_AXES, max(2, count // _TASKS_PER_AXIS), max(1, (sizes > 1e-9 * sizes[0]).sum())
    )
    white = np.sqrt(count) * white[:, :rank]
    turn = _direction(white, rng)
    places = white @ turn
    if isinstance(posterior, Posterior) and posterior.tasks.cov is not None and sizes[0]:
        # A task with few rows is shrunk further, which alone would look like a heavy tail.
        direction = axes[:rank].T @ (np.sqrt(count) * turn / sizes[:rank])
        doubt = posterior.tasks.cov[0] @ direction @ direction
        places /= np.sqrt(np.maximum(1 + doubt.mean() - doubt, 0.05))

    def replicate() -> Floats:
        drawn = rng.normal(size=(count, rank))
        white = np.sqrt(count) * np.linalg.svd(drawn - drawn.mean(axis=0), full_matrices=False).U
        return np.sort(_standardised(white @ _direction(white, rng)))

    replicates = np.array([replicate() for _ in range(_REPLICATES)])
    normal = special.ndtri((np.arange(count) + 0.5) / count)
    places = pd.Series(_standardised(places), fit._roster.labels).sort_values()
    return Quantiles(places, normal, replicates.min(axis=0), replicates.max(axis=0))


def _direction(white: Floats, rng: np.random.Generator) -> Floats:
    """Return the unit vector of the most negentropy, by one-unit FastICA from several starts."""
    white, turns = (
        white[:: -(-len(white) // _MOST_SEARCHED)],
        rng.normal(size=(white.shape[1], _STARTS)),
    )
    best, most = turns[:, 0], -1.0
    for _ in range(_STEPS):
        turns /= np.linalg.norm(turns, axis=0) + 1e-300
        places = white @ turns
        bent = np.tanh(places)
        contrast = np.abs(
            (np.logaddexp(places, -places) - np.log(2)).mean(axis=0) - _NORMAL_LOG_COSH
        )
        if contrast.max() > most:
            best, most = turns[:, contrast.argmax()], contrast.max()
        turns = white.T @ bent / len(bent) - turns * (1 - bent**2).mean(axis=0)
    return best


def _standardised(places: Floats) -> Floats:
    """Return mean 0 and variance 1, with the longer tail on the right."""
    places = (places - places.mean()) / (places.std() or 1.0)
    return places if (places**3).sum() >= 0 else -places
