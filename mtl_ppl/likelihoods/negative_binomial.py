"""Counts that vary more than a Poisson's."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from scipy.special import betainc, expit

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.kernels.special import backend, log_rising_ratio
from mtl_ppl.likelihoods.base import RowContext
from mtl_ppl.likelihoods.counts import Counts, rough_rates

_FIRST_CONCENTRATION = 2.0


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

    def extra(self, given: RowContext) -> Floats:
        return given.params[:, None]

    def log_mass(self, eta: Any, y: Any, extra: Any) -> Any:
        xp, special = backend(eta, y, extra)
        odds = eta - xp.log(extra)
        tail = xp.log1p(xp.exp(-xp.abs(odds)))
        constant = log_rising_ratio(extra, y) + y * xp.log(extra) - special.gammaln(y + 1)
        return xp.where(odds >= 0, -extra * odds, y * odds) - (y + extra) * tail + constant

    def cdf(self, eta: Floats, y: Floats, extra: Floats) -> Floats:
        # The other tail's argument rounds to 1 near the Poisson limit, and this one's far from it.
        odds = eta - np.log(extra)
        a, b = np.where(odds < 0, y + 1, extra), np.where(odds < 0, extra, y + 1)
        tail = betainc(a, b, expit(-np.abs(odds)))
        return np.where(odds < 0, 1 - tail, tail)

    def log_density(self, eta: Array, y: Array, params: Array, trials: None) -> Array:
        return self.log_mass(eta, y, params)

    def start(self, rows: ChunkedRows) -> tuple[Floats, Floats]:
        rate = rough_rates(rows)
        return rate / (1 + rate / _FIRST_CONCENTRATION), np.log(rate) + rows.y / rate - 1

    def initial_values(self, rows: ChunkedRows, spread: float) -> dict[str, Any]:
        return {"count_concentration": _FIRST_CONCENTRATION}
