"""What the likelihoods for counts share: their checks, and prediction."""

from abc import abstractmethod
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mtl_ppl.data.columns import Floats, as_floats
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.data.table import require_counts
from mtl_ppl.kernels import tilts
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.kernels.predictive import average, least_count, log_average
from mtl_ppl.likelihoods.base import Classes, RowContext
from mtl_ppl.likelihoods.rowwise import RowWise


class Counts(RowWise):
    """A response of 0, 1, 2, ..., whose law has at most one number besides the predictor.

    That number is the `extra`. The link is the logarithm, unless a subclass says otherwise.
    """

    _advice = "For a rate, give the count as the response and log(exposure) as the offset."

    @abstractmethod
    def log_mass(self, eta: Any, y: Any, extra: Any) -> Any:
        """Return log P(Y = y), in JAX or in NumPy as the arguments are."""

    @abstractmethod
    def cdf(self, eta: Floats, y: Floats, extra: Floats) -> Floats:
        """Return P(Y ≤ y)."""

    def extra(self, given: RowContext) -> Floats:
        """Return the extra number, in a shape that broadcasts to components by rows."""
        return np.zeros((1, 1))

    def typical(self, eta: Floats, given: RowContext) -> Floats:
        """Return the expected count at one predictor per row."""
        return _exp(eta)

    def encode(self, y: pd.Series, classes: Classes, trials: Floats | None) -> Floats:
        values = as_floats(y, y.name or "y", f"{self} needs counts.")
        return require_counts(values, f"The response of {self}", self._advice)

    def tilt(self, mean: Floats, variance: Floats, y: Floats, trials: Floats | None) -> tilts.Tilt:
        return tilts.by_quadrature(
            self.log_mass, mean, variance, y, y if trials is None else trials
        )

    def mean_quantile(
        self, predictor: NormalMixture, given: RowContext, probability: float
    ) -> Floats:
        return _exp(predictor.quantile(probability))

    def predictive_mean(self, predictor: NormalMixture, given: RowContext) -> Floats:
        terms = predictor.log_weights + predictor.mean + predictor.variance / 2
        return _exp(special.logsumexp(terms, axis=0))

    def predictive_quantile(
        self, predictor: NormalMixture, given: RowContext, probability: float
    ) -> Floats:
        extra = np.broadcast_to(self.extra(given), predictor.mean.shape)

        def reaches(count: Floats, rows: Any) -> Any:
            part = predictor.select(rows)
            return average(part, self.cdf, self.log_mass, count, extra[:, rows]) >= probability

        return least_count(reaches, self.typical(predictor.quantile(probability), given))

    def log_predictive(self, predictor: NormalMixture, given: RowContext, y: Floats) -> Floats:
        return log_average(predictor, self.log_mass, y, self.extra(given))


def rough_rates(rows: ChunkedRows) -> Floats:
    """Return each row's count, moved off zero by no more than the overall rate would give it.

    A fixed half, as in most GLM software, would be a huge rate for a row of little exposure.
    """
    used = rows.weights > 0
    log_exposure = special.logsumexp(rows.offset[used], b=rows.weights[used])
    log_rate = np.log((rows.weights * rows.y).sum() + 0.5) - log_exposure
    return rows.y + np.exp(np.clip(rows.offset + log_rate, -300, np.log(0.5)))


def _exp(values: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return np.exp(values)
