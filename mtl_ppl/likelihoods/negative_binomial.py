"""Counts that vary more than a Poisson's."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpy.typing import ArrayLike
from scipy.special import betainc, expit

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.kernels.special import backend, log_rising_ratio
from mtl_ppl.likelihoods.base import RowContext
from mtl_ppl.likelihoods.counts import Counts, rough_rates
from mtl_ppl.support.types import ArrayT

_INITIAL_CONCENTRATION = 2.0


@dataclass(frozen=True)
class NegativeBinomial(Counts):
    """A count with mean μ = exp η and variance μ + μ² / `count_concentration`.

    The site `count_concentration` is shared. The larger it is, the closer the counts
    are to Poisson. Its prior is InverseGamma(½, ½): the rate's coefficient of variation,
    1 / √count_concentration, is HalfNormal(1).
    """

    def sample_shared(self, unit: Array) -> Array:
        return numpyro.sample("count_concentration", dist.InverseGamma(0.5, 0.5))

    def distribution(self, predictor: Array, params: Array, trials: None) -> dist.Distribution:
        return dist.NegativeBinomial2(jnp.exp(predictor), params)

    def extra(self, context: RowContext) -> Floats:
        return context.params[:, None]

    def log_mass(self, eta: ArrayT, y: ArrayT, extra: ArrayT) -> ArrayT:
        xp, special = backend(eta, y, extra)
        log_odds = eta - xp.log(extra)
        tail = xp.log1p(xp.exp(-xp.abs(log_odds)))
        constant = log_rising_ratio(extra, y) + y * xp.log(extra) - special.gammaln(y + 1)
        return (
            xp.where(log_odds >= 0, -extra * log_odds, y * log_odds) - (y + extra) * tail + constant
        )

    def cdf(self, eta: Floats, y: Floats, extra: Floats) -> Floats:
        # Use the tail whose argument is below ½. The other tail's argument can round to 1.
        log_odds = eta - np.log(extra)
        a, b = np.where(log_odds < 0, y + 1, extra), np.where(log_odds < 0, extra, y + 1)
        tail = betainc(a, b, expit(-np.abs(log_odds)))
        return np.where(log_odds < 0, 1 - tail, tail)

    def log_density(self, eta: Array, y: Array, params: Array, trials: None) -> Array:
        return self.log_mass(eta, y, params)

    def rough_log_density(self, eta: Floats, y: Floats, trials: Floats | None) -> Floats:
        return self.log_mass(eta, y, np.full_like(y, _INITIAL_CONCENTRATION))

    def start(self, rows: ChunkedRows) -> tuple[Floats, Floats]:
        rate = rough_rates(rows)
        return rate / (1 + rate / _INITIAL_CONCENTRATION), np.log(rate) + rows.y / rate - 1

    def initial_values(self, rows: ChunkedRows, spread: float) -> dict[str, ArrayLike]:
        return {"count_concentration": _INITIAL_CONCENTRATION}
