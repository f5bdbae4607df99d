"""Choose `variance_df`, which says how much the variance may differ between features.

In text, a few words carry each topic, and a heavy-tailed prior finds them. Where every feature
matters a little, heavy tails fit noise. The evidence cannot choose between the two, because the
variances are point estimates. So the choice is made by cross-validation.
"""

from collections.abc import Callable

import numpy as np

from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.solvers.wide.posterior import WidePosterior

# The degrees of freedom for light and heavy tails. LIGHT is what the gram solver uses for a
# diagonal covariance.
LIGHT = 5.0
_HEAVY = 1.0
_FOLDS = 3
# No further fold is fitted once this many observations have been held out.
_ENOUGH_HELD_OUT = 2000


def choose(observations: SparseRows, fit: Callable[[SparseRows, float], WidePosterior]) -> float:
    """Return the degrees of freedom under which `fit` predicts better."""
    # A row's fold depends only on its features, so order is irrelevant and repeats stay together.
    projection = observations.design @ np.sin(1.0 + np.arange(observations.design.shape[1]) ** 2)
    projection = (projection / (np.abs(projection).max() or 1.0)).round(9)
    distinct, rank = np.unique(projection, return_inverse=True)
    if len(distinct) < 2 * _FOLDS:
        return LIGHT
    folds = rank[observations.row] % _FOLDS
    heavy_advantage = count = 0.0
    for fold in range(_FOLDS):
        training, held_out = observations.select(folds != fold), observations.select(folds == fold)
        if count < _ENOUGH_HELD_OUT and len(training.y) and len(held_out.y):
            heavy, light = (_score(fit(training, df), held_out) for df in (_HEAVY, LIGHT))
            heavy_advantage += heavy - light
            count += held_out.weights.sum()
    return _HEAVY if heavy_advantage > 0 else LIGHT


def _score(posterior: WidePosterior, held_out: SparseRows) -> float:
    """Return the log predictive density of the held-out observations, up to a constant."""
    likelihood = posterior.joint.likelihood
    mean, variance = posterior.predictor(held_out.design, held_out.row, held_out.task)
    mean += held_out.offset
    if not likelihood.exact:
        tilt = likelihood.tilt(mean, variance + 1e-10, held_out.y, held_out.trials)
        return float(held_out.weights @ tilt.log_z)
    assert posterior.params is not None
    variance += (posterior.params.sd / posterior.params.unit) ** 2
    return float(-held_out.weights @ ((held_out.y - mean) ** 2 / variance + np.log(variance)) / 2)
