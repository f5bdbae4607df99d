"""Where a response lies on the scale of its link. The intercept's prior is centred there."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.scales import quantile
from mtl_ppl.data.table import Table
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.support.deferred import optimize

# A normal prior on a typical row's predictor, which keeps it finite if a fold has no event.
_PRIOR_SD = 10.0
_PREDICTORS = np.linspace(-42.0, 42.0, 15)
# Where a task's intercept is tried, in standard deviations from the intercept of all the rows.
_NODES = np.linspace(-5.0, 5.0, 51)
_TOLERANCE = 1e-7
_LEAST_LOG_DENSITY = -1e100


def link_level(
    likelihood: BaseLikelihood, table: Table, y: Floats, spread: float, processes: ProcessGroup
) -> float:
    """Return the likeliest centre of the tasks' intercepts, in a model that has no other term.

    The intercepts are taken to be normal with the standard deviation `spread`. If that is zero, the
    result is about the log odds, or the log rate, of all the rows together.
    """
    typical = 0.0
    if processes.sum(np.count_nonzero(table.offset)):
        typical = quantile(table.offset, table.weights, 0.5, processes)
    offset, trials = table.offset - typical, table.trials
    kinds: Indices | slice = slice(None)
    weights = table.weights
    if trials is None and not offset.any():
        # Rows with the same response then have the same density.
        codes, y = pd.factorize(y)
        kinds, offset, weights = codes, np.zeros(len(y)), np.bincount(codes, weights).astype(float)

    def log_density(predictor: float) -> Floats:
        with np.errstate(all="ignore"):
            density = likelihood.rough_log_density(predictor + offset, y, trials)
        return np.fmax(density, _LEAST_LOG_DENSITY)

    def of_all_rows(predictor: float) -> float:
        fit = float(processes.sum(weights @ log_density(predictor)))
        return fit - (predictor / _PRIOR_SD) ** 2 / 2

    pooled = _best(of_all_rows, _PREDICTORS)
    if not spread:
        return pooled - typical

    nodes = pooled + spread * _NODES
    fits = np.array([np.bincount(table.task, table.weights * log_density(x)[kinds]) for x in nodes])

    def of_tasks(centre: float) -> float:
        log_prior = special.log_softmax(-(((nodes - centre) / spread) ** 2) / 2)
        return processes.sum(special.logsumexp(fits + log_prior[:, None], axis=0).sum())

    fits -= fits.max(axis=0)
    return _best(of_tasks, pooled + spread * np.array([-2.0, 0.0, 2.0])) - typical


def _best(function: Callable[[float], float], grid: Floats) -> float:
    """Return the function's maximum between the neighbours of the best point of a grid."""
    best = int(np.argmax([function(point) for point in grid]))
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    found = optimize.minimize_scalar(
        lambda point: -function(point), bounds=bounds, options={"xatol": _TOLERANCE}
    )
    return float(found.x)
