"""Summaries of a mixture of normals for each row, in NumPy so that predicting never compiles."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.support.deferred import elementwise

# A trapezoid rule resolves a logistic curve under a wide normal far better than Gauss-Hermite.
NODES = np.linspace(-8, 8, 161)
LOG_WEIGHTS = special.log_softmax(-(NODES**2) / 2)
_COARSE_NODES = np.linspace(-4, 4, 65)


class NormalMixture(NamedTuple):
    """The distribution of each row's linear predictor η.

    It has a component for each cluster under EM, and for each draw otherwise. Variances may be 0.
    """

    mean: Float[np.ndarray, "components rows"]
    variance: Float[np.ndarray, "components rows"]
    log_weights: Float[np.ndarray, "components rows"]

    def average(self, values: Floats) -> Floats:
        """Return the weighted mean over components."""
        return (np.exp(self.log_weights) * values).sum(axis=0)

    def select(self, rows: np.ndarray) -> "NormalMixture":
        """Return the mixtures of these rows."""
        mean, variance, log_weights = np.broadcast_arrays(
            self.mean, self.variance, self.log_weights
        )
        return NormalMixture(mean[:, rows], variance[:, rows], log_weights[:, rows])

    def log_density(self, values: Floats) -> Floats:
        """Return each row's log density at its value."""
        terms = (values - self.mean) ** 2 / self.variance + np.log(2 * np.pi * self.variance)
        return special.logsumexp(self.log_weights - terms / 2, axis=0)

    def log_expectation(self, log_function: Callable[..., Floats], *arguments: Floats) -> Floats:
        """Return log E[f(η)] for each row, given log f, which is about as smooth as a logistic.

        Any `arguments` broadcast to components by rows, and are passed after η.
        """
        terms = log_function(self.mean, *arguments)
        if (uncertain := self.variance > 0).any():
            eta = self.mean[uncertain, None] + np.sqrt(self.variance[uncertain, None]) * NODES
            selected = [np.broadcast_to(x, uncertain.shape)[uncertain, None] for x in arguments]
            at_nodes = log_function(eta, *selected)
            terms[uncertain] = special.logsumexp(at_nodes + LOG_WEIGHTS, axis=1)
        return special.logsumexp(self.log_weights + terms, axis=0)

    def quantile_of(self, function: Callable[[Floats], Floats], probability: float) -> Floats:
        """Return a quantile of a monotone function of η, given as components by rows.

        If the function differs between components, each is replaced by a grid of point masses.
        """
        if not self.variance.any():
            return self._replace(mean=function(self.mean)).quantile(probability)
        etas = (self.quantile(level) for level in (probability, 1 - probability))
        ends = np.array([function(np.broadcast_to(eta, self.mean.shape)) for eta in etas])
        if (ends == ends[:, :1]).all():
            return ends[:, 0].min(axis=0) if probability < 0.5 else ends[:, 0].max(axis=0)
        sd = np.sqrt(self.variance)
        values = np.concatenate([function(self.mean + sd * z) for z in _COARSE_NODES])
        log_weights = np.concatenate([self.log_weights - z**2 / 2 for z in _COARSE_NODES])
        return NormalMixture(values, 0 * values, log_weights).quantile(probability)

    def quantile(self, probability: float) -> Floats:
        """Return each row's quantile of η."""
        sd = np.sqrt(self.variance)
        weights = np.exp(self.log_weights)
        quantiles = self.mean + sd * special.ndtri(probability)
        if len(quantiles) == 1:
            return quantiles[0]
        result = np.quantile(quantiles, probability, axis=0, weights=weights, method="inverted_cdf")
        low, high = quantiles.min(axis=0), quantiles.max(axis=0)
        # That is already the answer for point masses.
        (rows,) = np.nonzero((sd > 0).any(axis=0) & (low < high))
        # A point mass among normals is taken for a very narrow one.
        sd = np.where(sd > 0, sd, 1e-9 * sd.max(axis=0))

        def excess(values: Floats, rows: np.ndarray) -> Floats:
            below = special.ndtr((values - self.mean[:, rows]) / sd[:, rows])
            return (weights[:, rows] * below).sum(axis=0) - probability

        if len(rows):
            margin = sd[:, rows].mean(axis=0)
            bracket = low[rows] - margin, high[rows] + margin
            tolerances = {"fatol": 1e-10}
            result[rows] = elementwise.find_root(
                excess, bracket, args=(rows,), tolerances=tolerances
            ).x
        return result
