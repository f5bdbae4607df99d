"""Find how much of the predictors' variance the probabilities of several classes should allow for.

The prior gives every direction of the features the same chance of telling the classes apart. In
real data the directions in which the rows hardly vary do so least, and those are the ones that
stay uncertain. So the posterior doubts too much, and with many rivals for each class that costs a
fifth of the log loss. Held-out rows show by how much.
"""

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.solvers.wide.ep_sites import EPSites
from mtl_ppl.solvers.wide.form import Means, WideForm
from mtl_ppl.support.deferred import optimize

_FOLDS = 10
# Fewer folds are used once they have held out this many rows.
_ENOUGH_ROWS = 1000
# The logarithm of the share has a half-normal prior of this sd, which keeps it near 1 on few rows.
_LOG_SD, _LEAST_LOG = 1.5, -4.0
_SOLVE_TOLERANCE = 1e-3
# A held-out row's site keeps this share of its precision, which must not be zero.
_KEPT = 1e-9


def variance_share(
    likelihood: BaseLikelihood, form: WideForm, sites: EPSites, means: Means, num_classes: int
) -> float:
    """Return the share, at most 1, that best predicts each fold's rows from the others' sites."""
    rows, weights = form.layout.observations, form.prior.weights
    fitted = form.layout.products.forward(means.coef(weights))
    # In this order, the folds depend neither on the order of the rows nor on that of the classes.
    order = np.lexsort((fitted[rows.y > 0], rows.task[::num_classes]))
    fold = (np.argsort(order) % _FOLDS).repeat(num_classes)
    num_folds = min(_FOLDS, len(order), -(-_FOLDS * _ENOUGH_ROWS // len(order)))

    mean, variance = np.zeros((2, len(fold)))
    for index in range(num_folds):
        held = fold == index
        kept = np.where(held, _KEPT, 1.0)
        without = type(form)(form.layout, form.prior, kept * sites.precision, form)
        coef = without.solve(kept * sites.shift, means, _SOLVE_TOLERANCE).coef(weights)
        mean[held] = form.layout.products.forward(coef)[held]
        spread, design = without.spread(), rows.design[rows.row[held]]
        every = np.arange(design.shape[0])
        variance[held] = spread.variance(design, every, rows.task[held], spread.columns, weights)

    used = fold < num_folds
    mean, variance, y = (mean + rows.offset)[used], variance[used].clip(0), rows.y[used]

    def loss(log_share: Floats) -> float:
        tilt = likelihood.tilt(mean, np.exp(log_share) * variance, y, None)
        return float((log_share / _LOG_SD) ** 2 / 2 - rows.weights[used] @ tilt.log_z)

    found = optimize.minimize_scalar(loss, bounds=(_LEAST_LOG, 0.0), options={"xatol": 0.01})
    return float(np.exp(found.x))
