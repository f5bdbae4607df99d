"""The base class of the likelihoods for counts, with their input checks and predictions."""

from abc import abstractmethod

import numpy as np
import pandas as pd
from scipy import special

from mtl_ppl.data.columns import Floats, as_floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.data.row_checks import require_counts
from mtl_ppl.data.table import Mask
from mtl_ppl.kernels import tilts
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.kernels.predictive import average, least_count, log_average
from mtl_ppl.likelihoods.base import Classes, Ranks, RowContext, normal_scores
from mtl_ppl.likelihoods.rowwise import RowWise
from mtl_ppl.support.types import ArrayT

# For the mean count, a component's variance counts as at most this much above the median one's.
_MOST_EXTRA_VARIANCE = 2.0


class Counts(RowWise):
    """A response of 0, 1, 2, ..., with at most one parameter besides the predictor.

    That parameter is called `extra`: the number of trials for `Binomial`, and the concentration for
    `NegativeBinomial`. The link is the logarithm, unless a subclass overrides it.
    """

    _advice = "For a rate, give the count as the response and log(exposure) as the offset."

    @abstractmethod
    def log_mass(self, eta: ArrayT, y: ArrayT, extra: ArrayT) -> ArrayT:
        """Return log P(Y = y), computed in JAX or in NumPy to match the arguments."""

    @abstractmethod
    def cdf(self, eta: Floats, y: Floats, extra: Floats) -> Floats:
        """Return P(Y ≤ y)."""

    def extra(self, context: RowContext) -> Floats:
        """Return the extra parameter, in a shape that broadcasts to components by rows."""
        return np.zeros((1, 1))

    def expected_count(self, eta: Floats, context: RowContext) -> Floats:
        """Return the expected count at one predictor per row."""
        return _exp(eta)

    def encode(self, y: pd.Series, classes: Classes, trials: Floats | None) -> Floats:
        values = as_floats(y, y.name or "y", f"{self} needs counts.")
        return require_counts(values, f"The response of {self}", self._advice)

    def ranks(self, y: Floats, trials: Floats | None) -> Ranks:
        return Ranks.of_two(y == 0, y == (np.inf if trials is None else trials))

    def rough_log_density(self, eta: Floats, y: Floats, trials: Floats | None) -> Floats:
        return self.log_mass(eta, y, y if trials is None else trials)

    def tilt(self, mean: Floats, variance: Floats, y: Floats, trials: Floats | None) -> tilts.Tilt:
        return tilts.by_quadrature(
            self.log_mass, mean, variance, y, y if trials is None else trials
        )

    def expected_response(self, eta: Floats, context: RowContext) -> Floats:
        return _exp(eta)

    def quantile_residuals(
        self, eta: Floats, context: RowContext, y: Floats, rng: np.random.Generator
    ) -> Floats:
        extra = self.extra(context)[0]
        with np.errstate(over="ignore"):
            below = np.where(y > 0, self.cdf(eta, np.maximum(y - 1, 0), extra), 0.0)
            return normal_scores(below, self.cdf(eta, y, extra) - below, rng)

    def mean_quantile(
        self, predictor: NormalMixture, context: RowContext, probability: float
    ) -> Floats:
        return _exp(predictor.quantile(probability))

    def predictive_mean(self, predictor: NormalMixture, context: RowContext) -> Floats:
        # A log-normal's mean grows so fast with its variance that an unlikely, vague component,
        # such as an empty cluster, would decide it.
        variance = np.minimum(
            predictor.variance, _median_variance(predictor) + _MOST_EXTRA_VARIANCE
        )
        terms = predictor.log_weights + predictor.mean + variance / 2
        return _exp(special.logsumexp(terms, axis=0))

    def predictive_quantile(
        self, predictor: NormalMixture, context: RowContext, probability: float
    ) -> Floats:
        extra = np.broadcast_to(self.extra(context), predictor.mean.shape)

        def cdf_reaches(count: Floats, rows: Indices) -> Mask:
            selected = predictor.select(rows)
            return average(selected, self.cdf, self.log_mass, count, extra[:, rows]) >= probability

        return least_count(
            cdf_reaches, self.expected_count(predictor.quantile(probability), context)
        )

    def log_predictive(self, predictor: NormalMixture, context: RowContext, y: Floats) -> Floats:
        return log_average(predictor, self.log_mass, y, self.extra(context))


def rough_rates(rows: ChunkedRows) -> Floats:
    """Return a positive starting rate for each row: its count plus a small amount.

    The amount is the count that the overall rate predicts for the row, up to a half. A fixed half,
    as in most GLM software, would be a huge rate for a row with little exposure.
    """
    used = rows.weights > 0
    log_exposure = special.logsumexp(rows.offset[used], b=rows.weights[used])
    log_rate = np.log((rows.weights * rows.y).sum() + 0.5) - log_exposure
    return rows.y + np.exp(np.clip(rows.offset + log_rate, -300, np.log(0.5)))


def _median_variance(predictor: NormalMixture) -> Floats:
    """Return the weighted median of each row's components' variances."""
    variance, log_weights = np.broadcast_arrays(predictor.variance, predictor.log_weights)
    order = np.argsort(variance, axis=0)
    reached = np.cumsum(np.exp(np.take_along_axis(log_weights, order, 0)), axis=0) >= 0.5
    return np.take_along_axis(np.take_along_axis(variance, order, 0), reached.argmax(0)[None], 0)


def _exp(values: Floats) -> Floats:
    """Return exp(values), which overflows to infinity without a warning."""
    with np.errstate(over="ignore"):
        return np.exp(values)
