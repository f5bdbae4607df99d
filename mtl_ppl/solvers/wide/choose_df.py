"""Choose by held-out rows how freely the variance may differ from feature to feature.

In text a few words carry each topic, and heavy tails find them. Where every feature matters a
little, they fit noise. The evidence cannot tell, since the variances are point estimates.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.solvers.wide.posterior import WidePosterior

# Degrees of freedom. The first is that of a diagonal covariance on narrow data.
LIGHT, _HEAVY = 5.0, 1.0
_FOLDS = 3
# So many held-out cells settle the matter, and no further fold is fitted.
_ENOUGH = 2000


def choose(cells: SparseRows, fit: Callable[[SparseRows, float], WidePosterior]) -> float:
    """Return the degrees of freedom under which `fit` predicts better."""
    # Folds go by a row's content, so that neither its position nor its repeats matter.
    marks = cells.design @ np.sin(1.0 + np.arange(cells.design.shape[1]) ** 2)
    distinct, place = np.unique(
        (marks / (np.abs(marks).max() or 1.0)).round(9), return_inverse=True
    )
    if len(distinct) < 2 * _FOLDS:
        return LIGHT
    folds, lead, count = place[cells.row] % _FOLDS, 0.0, 0.0
    for fold in range(_FOLDS):
        seen, held = cells.select(folds != fold), cells.select(folds == fold)
        if count < _ENOUGH and len(seen.y) and len(held.y):
            lead += _score(fit(seen, _HEAVY), held) - _score(fit(seen, LIGHT), held)
            count += held.weights.sum()
    return _HEAVY if lead > 0 else LIGHT


def _score(posterior: WidePosterior, held: SparseRows) -> Any:
    likelihood = posterior.joint.likelihood
    mean, variance = posterior.predictor(held.design, held.row, held.task)
    mean += held.offset
    if not likelihood.exact:
        return held.weights @ likelihood.tilt(mean, variance + 1e-10, held.y, held.trials).log_z
    variance += (posterior.params.sd / posterior.params.unit) ** 2
    return -held.weights @ ((held.y - mean) ** 2 / variance + np.log(variance)) / 2
