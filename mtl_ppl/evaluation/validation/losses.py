"""How far a prediction is from a held-out response."""

from typing import Literal

import numpy as np
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.row_checks import not_counts
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.likelihoods.base import BaseLikelihood, Classes, RowContext, precision_of
from mtl_ppl.likelihoods.counts import Counts

Loss = Literal["squared error", "log loss", "deviance"]


def loss_for(likelihood: BaseLikelihood, classes: Classes, coded_y: Floats) -> Loss:
    """Return the loss by which predictions of this response are usually judged."""
    if isinstance(likelihood, Counts):
        return "deviance"
    # A custom likelihood may have a discrete response without naming its classes.
    if classes or not (likelihood.has_units or not_counts(coded_y).any()):
        return "log loss"
    return "squared error"


def row_losses(
    loss: Loss, likelihood: BaseLikelihood, eta: NormalMixture, context: RowContext, y: Floats
) -> Floats:
    """Return each row's loss, given its coded response `y`.

    The deviance is Poisson's, or the binomial's if there are trials. Like the squared error, it
    judges the predicted mean alone, so a model gains nothing by widening its intervals.
    """
    if loss == "log loss":
        return -likelihood.log_predictive(eta, context, y)
    mean, trials = likelihood.predictive_mean(eta, context), context.trials
    if loss == "squared error":
        return precision_of(trials) * (mean - y) ** 2
    if trials is None:
        return 2 * np.where(np.isinf(mean), np.inf, special.kl_div(y, mean))
    return 2 * (special.kl_div(y, trials * mean) + special.kl_div(trials - y, trials * (1 - mean)))


def row_errors(
    likelihood: BaseLikelihood,
    classes: Classes,
    eta: NormalMixture,
    context: RowContext,
    coded_y: Floats,
) -> Floats:
    """Return each row's squared error, or for unordered classes 1 if it is misclassified, else 0.

    This is the thesis's measure (8.7). A squared error is multiplied by any precision weight.
    """
    mean = likelihood.predictive_mean(eta, context)
    if context.best_rival is not None:
        return (mean <= context.best_rival).astype(float)
    y = likelihood.decode(coded_y)
    if len(classes) == 2:
        low, high = likelihood.decode(np.arange(2.0))
        return (np.abs(mean - y) >= abs(high - low) / 2).astype(float)
    if context.trials is None:
        return (mean - y) ** 2
    if likelihood.takes_precision:
        return context.trials * (mean - y) ** 2
    return (mean * context.trials - y) ** 2
