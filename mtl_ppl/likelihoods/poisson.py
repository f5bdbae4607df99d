"""Counts whose variance is their mean."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy.special import pdtr

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.kernels.rows import RowSites
from mtl_ppl.kernels.special import backend
from mtl_ppl.likelihoods.counts import Counts, rough_rates
from mtl_ppl.support.types import ArrayT

# No count has a higher rate than this. The cap keeps an empty component's fit from overflowing.
_MOST_LOG_RATE = 60.0


@dataclass(frozen=True)
class Poisson(Counts):
    """A count with a log link, y ~ Poisson(exp η).

    Give the logarithm of any exposure as the offset. If counts vary more within a task than
    their mean, the intervals are too narrow: use `NegativeBinomial()`.
    """

    @property
    def suits_wide_data(self) -> bool:
        return True

    def distribution(self, predictor: Array, params: None, trials: None) -> dist.Distribution:
        return dist.Poisson(jnp.exp(predictor))

    def log_mass(self, eta: ArrayT, y: ArrayT, extra: ArrayT | None = None) -> ArrayT:
        # For a large count, y η, exp η and log y! nearly cancel. Expanding around η = log y puts
        # their rounding error in a constant, where an optimiser cannot mistake it for progress.
        xp, special = backend(eta, y)
        size = xp.maximum(y, 1.0)
        gap = eta - xp.log(size)
        constant = y * xp.log(size) - size - special.gammaln(y + 1)
        return (y * gap - size * xp.expm1(gap)) + constant

    def cdf(self, eta: Floats, y: Floats, extra: Floats) -> Floats:
        return pdtr(y, np.exp(eta))

    def log_density(self, eta: Array, y: Array, params: None, trials: None) -> Array:
        return self.log_mass(eta, y)

    def start(self, rows: ChunkedRows) -> tuple[Floats, Floats]:
        rate = rough_rates(rows)
        return rate, np.log(rate) + rows.y / rate - 1

    def expect_rows(
        self, mean: Array, variance: Array, y: Array, params: None, trials: None, bound: str
    ) -> tuple[Array, RowSites]:
        log_rate = jnp.minimum(mean + variance / 2, _MOST_LOG_RATE)
        rate = jnp.exp(log_rate)
        values = self.log_mass(log_rate, y) - y * variance / 2
        return values, RowSites(rate, y - rate + rate * mean)
