"""Successes out of a known number of trials."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from scipy.special import betainc, expit, log_expit

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.kernels.logistic import BOUNDS
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.kernels.rows import RowSites
from mtl_ppl.kernels.special import backend
from mtl_ppl.likelihoods.base import Classes, RowContext
from mtl_ppl.likelihoods.bernoulli import logistic_start
from mtl_ppl.likelihoods.counts import Counts
from mtl_ppl.support.messages import counted
from mtl_ppl.support.types import AnyArray, ArrayT

_HOW_TO_GIVE_TRIALS = "pass trials=, or write cbind(successes, failures) in the formula"


@dataclass(frozen=True)
class Binomial(Counts):
    """A number of successes, y ~ Binomial(trials, 1 / (1 + exp(-η))).

    The trials come from `trials=`, or from `cbind(successes, failures)` in a formula. `predict`
    gives the probability of a success and needs none. An interval for an observation is one for
    the number of successes.
    """

    _advice = "Give the number of successes, not their share of the trials."

    @property
    def is_logistic(self) -> bool:
        return True

    @property
    def suits_wide_data(self) -> bool:
        return True

    def check_trials(self, trials: Floats | None) -> None:
        if trials is None:
            raise ValueError(
                f"Binomial() needs each row's number of trials: {_HOW_TO_GIVE_TRIALS}. "
                "For one trial per row, use Bernoulli()."
            )

    def encode(self, y: pd.Series, classes: Classes, trials: Floats | None) -> Floats:
        self.check_trials(trials)
        successes = super().encode(y, classes, trials)
        if trials is not None and (over := successes > trials).any():
            raise ValueError(
                f"There are more successes than trials in {counted(int(over.sum()), 'row')}, "
                f"such as {successes[over][0]:.0f} of {trials[over][0]:.0f}."
            )
        return successes

    def distribution(self, predictor: Array, params: None, trials: AnyArray) -> dist.Distribution:
        # NumPyro's validation fails on a NumPy response with traced trials. It is not needed,
        # since `encode` has checked the response.
        count = jnp.asarray(trials).astype(int)
        return dist.Binomial(count, logits=predictor, validate_args=False)

    def extra(self, context: RowContext) -> Floats:
        if context.trials is None:
            raise ValueError(
                "The number of successes depends on the number of trials, so pass trials=. "
                "An interval for the probability, of='mean', needs none."
            )
        return context.trials[None]

    def expected_count(self, eta: Floats, context: RowContext) -> Floats:
        return self.extra(context)[0] * expit(eta)

    def log_mass(self, eta: ArrayT, y: ArrayT, extra: ArrayT) -> ArrayT:
        xp, _ = backend(eta, y, extra)
        tail = xp.log1p(xp.exp(-xp.abs(eta)))
        return xp.where(eta >= 0, y - extra, y) * eta - extra * tail + _log_choose(extra, y)

    def cdf(self, eta: Floats, y: Floats, extra: Floats) -> Floats:
        return np.where(y < extra, betainc(np.maximum(extra - y, 1), y + 1, expit(-eta)), 1.0)

    def log_density(self, eta: Array, y: Array, params: None, trials: Array) -> Array:
        return self.log_mass(eta, y, trials)

    def start(self, rows: ChunkedRows) -> tuple[Floats, Floats]:
        return logistic_start(rows, np.asarray(rows.trials))

    def expect_rows(
        self, mean: Array, variance: Array, y: Array, params: None, trials: Array, bound: str
    ) -> tuple[Array, RowSites]:
        # Both bounds are linear in the label, so a row's trials count as copies of their mean.
        values, per_trial = BOUNDS[bound](y / jnp.maximum(trials, 1), mean, variance)
        sites = RowSites(trials * per_trial.precision, trials * per_trial.shift)
        return trials * values + _log_choose(trials, y), sites

    def expected_response(self, eta: Floats, context: RowContext) -> Floats:
        return expit(eta)

    def mean_quantile(
        self, predictor: NormalMixture, context: RowContext, probability: float
    ) -> Floats:
        return expit(predictor.quantile(probability))

    def predictive_mean(self, predictor: NormalMixture, context: RowContext) -> Floats:
        return np.exp(predictor.log_expectation(log_expit))


def _log_choose(n: ArrayT, k: ArrayT) -> ArrayT:
    _, special = backend(n, k)
    gammaln = special.gammaln
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)
