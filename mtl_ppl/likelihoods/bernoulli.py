"""Classification into two classes."""

from dataclasses import dataclass

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.kernels import tilts
from mtl_ppl.kernels.logistic import BOUNDS, softplus
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.kernels.rows import RowSites
from mtl_ppl.likelihoods.base import Classes, Ranks, RowContext, code_classes, normal_scores
from mtl_ppl.likelihoods.rowwise import RowWise
from mtl_ppl.support.messages import listing

# The events of each kind that are added to a task's, and of the rarer kind to a row's, for a start.
_TASK_EVENTS, _ROW_EVENTS = 5.0, 2.0


@dataclass(frozen=True)
class Bernoulli(RowWise):
    """A binary response with a logistic link, P(y is the second class) = 1 / (1 + exp(-η)).

    The response may be 0/1, -1/+1, booleans or two strings. The second class in sorted or
    category order is the positive one, and a fit's summary names it.
    """

    @property
    def is_logistic(self) -> bool:
        return True

    @property
    def suits_wide_data(self) -> bool:
        return True

    def classes(self, y: pd.Series) -> Classes:
        classes = tuple(pd.factorize(y, sort=True)[1].tolist())
        if len(classes) > 2:
            raise ValueError(
                f"Bernoulli() needs a response with two values, but {y.name or 'y'!r} has "
                f"{len(classes):,}: {listing(classes)}."
            )
        return classes

    def encode(self, y: pd.Series, classes: Classes, trials: Floats | None) -> Floats:
        return code_classes(y, classes)

    def ranks(self, y: Floats, trials: Floats | None) -> Ranks:
        return Ranks.of_two(y == 0, y == 1)

    def rough_log_density(self, eta: Floats, y: Floats, trials: Floats | None) -> Floats:
        return special.log_expit((2 * y - 1) * eta)

    def distribution(self, predictor: Array, params: None, trials: None) -> dist.Distribution:
        return dist.Bernoulli(logits=predictor)

    def start(self, rows: ChunkedRows) -> tuple[Floats, Floats]:
        return logistic_start(rows, 1.0)

    def log_density(self, eta: Array, y: Array, params: None, trials: None) -> Array:
        return -softplus((1 - 2 * y) * eta)

    def expect_rows(
        self, mean: Array, variance: Array, y: Array, params: None, trials: None, bound: str
    ) -> tuple[Array, RowSites]:
        return BOUNDS[bound](y, mean, variance)

    def tilt(self, mean: Floats, variance: Floats, y: Floats, trials: Floats | None) -> tilts.Tilt:
        return tilts.logistic(2 * y - 1, mean, variance)

    def expected_response(self, eta: Floats, context: RowContext) -> Floats:
        return special.expit(eta)

    def quantile_residuals(
        self, eta: Floats, context: RowContext, y: Floats, rng: np.random.Generator
    ) -> Floats:
        return normal_scores(y * special.expit(-eta), special.expit((2 * y - 1) * eta), rng)

    def mean_quantile(
        self, predictor: NormalMixture, context: RowContext, probability: float
    ) -> Floats:
        return special.expit(predictor.quantile(probability))

    def predictive_mean(self, predictor: NormalMixture, context: RowContext) -> Floats:
        return np.exp(predictor.log_expectation(special.log_expit))

    def predictive_quantile(
        self, predictor: NormalMixture, context: RowContext, probability: float
    ) -> Floats:
        return (1 - self.predictive_mean(predictor, context) < probability).astype(float)

    def log_predictive(self, predictor: NormalMixture, context: RowContext, y: Floats) -> Floats:
        signed = predictor._replace(mean=(2 * y - 1) * predictor.mean)
        return signed.log_expectation(special.log_expit)


def logistic_start(rows: ChunkedRows, trials: Floats | float) -> tuple[Floats, Floats]:
    """Return each row's precision and mean under the Jaakkola-Jordan bound, at a rough rate.

    The rate is the row's own if it has many events, and otherwise its task's. Both are drawn toward
    ½, since the bound never overshoots from there. A start at ½ itself would be so far from the
    rate of a rare event that the first steps could leap past it, to where the likelihood is flat.
    """
    of_task = [
        np.bincount(rows.task, (rows.weights * counts).sum(axis=1))[rows.task, None] + _TASK_EVENTS
        for counts in (rows.y, trials - rows.y)
    ]
    successes, failures = _ROW_EVENTS * np.divide(of_task, np.minimum(*of_task))
    log_odds = np.abs(np.log((rows.y + successes) / (trials - rows.y + failures))) + 1e-8
    precision = np.tanh(log_odds / 2) / (2 * log_odds)
    return trials * precision, (rows.y / np.maximum(trials, 1) - 0.5) / precision
