"""The default prior of a standard deviation between tasks, and the steps that EM takes under it."""

from typing import NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln
from numpyro.distributions import constraints

from mtl_ppl.kernels.gamma import log_gamma_draws
from mtl_ppl.kernels.scales import positive_root
from mtl_ppl.support.types import AnyArray


class ScaleLaw(NamedTuple):
    """The law of a scale s for which (s / unit)² is F(low, high).

    The density of log s peaks at the unit. It is proportional to s^low far below that, and to
    s^-high far above. So a few tasks are enough to outweigh it, however far from the unit they are.

    With few tasks, `low` decides the intervals. At 1 the density of s is flat, and those of the
    population are too wide. Toward 0, those of the tasks' coefficients are too narrow.
    """

    unit: AnyArray | float = 1.0
    low: AnyArray | float = 0.75
    high: AnyArray | float = 3.0

    def _odds(self, scale: AnyArray) -> AnyArray:
        return self.low / self.high * (scale / self.unit) ** 2

    def pull(self, scale: AnyArray) -> AnyArray:
        """Return p such that multiplying s by a gains at least low · log a - ½ p (a² - 1)."""
        odds = self._odds(scale)
        return (self.low + self.high) * odds / (1 + odds)

    def slope(self, scale: AnyArray) -> AnyArray:
        """Return the derivative of the log density of log s."""
        return self.low - self.pull(scale)

    def curvature(self, scale: AnyArray) -> Array:
        """Return the curvature of a parabola that touches that log density here, from below."""
        log_odds = jnp.abs(jnp.log(self._odds(scale))) + 1e-9
        return jnp.tanh(log_odds / 2) / log_odds * (self.low + self.high)

    def improved(self, scale: AnyArray, sum_of_squares: Array, count: AnyArray | float) -> Array:
        """Return a better s for `count` zero-mean normal values with this sum of squares."""
        squares = sum_of_squares / scale**2
        return jnp.sqrt(scale**2 * positive_root(self.pull(scale), count - self.low, squares))


class ScalePrior(dist.Distribution):
    """A `ScaleLaw` as a NumPyro distribution."""

    support = constraints.positive
    pytree_data_fields = ("law",)

    def __init__(self, law: ScaleLaw) -> None:
        self.law = law
        super().__init__(jnp.broadcast_shapes(*map(jnp.shape, law)), validate_args=False)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = sample_shape + self.batch_shape
        df = jnp.stack([jnp.broadcast_to(x, shape) for x in (self.law.low, self.law.high)])
        above, below = log_gamma_draws(key, df / 2) - jnp.log(df)
        return jnp.exp((above - below) / 2) * self.law.unit

    def log_prob(self, value: Array) -> Array:
        unit, low, high = self.law
        log_odds = 2 * jnp.log(value / unit) + jnp.log(low / high)
        constant = gammaln((low + high) / 2) - gammaln(low / 2) - gammaln(high / 2)
        of_log_odds = low / 2 * log_odds - (low + high) / 2 * jnp.logaddexp(0.0, log_odds)
        return constant + of_log_odds + jnp.log(2 / value)
