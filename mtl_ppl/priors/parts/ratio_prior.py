"""The prior of each term's standard deviation between tasks, as a ratio to its scale.

The squared ratios are independent and F(df, df). A large df holds the slopes' standard deviations
together, and a small one leaves each to its own data. Which it is, is summed out over a grid.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.priors.parts.scale_prior import ScaleLaw, ScalePrior
from mtl_ppl.support.types import AnyArray

# The df of a term that has a scale to itself, and so has no others to differ from.
_DF_ALONE = 20.0
# The grid runs from 1 to so many for each slope, because a few slopes cannot show that they agree.
_DF_PER_SLOPE, _LARGEST_DF, _GRID_SIZE = 1.5, 30.0, 12


class RatioLaw(NamedTuple):
    alone: Floats  # 1 for each term that has a scale to itself, and 0 for the others
    dfs: AnyArray  # the equally likely values of the others' df

    @classmethod
    def learned(cls, alone: Floats) -> "RatioLaw":
        largest = np.clip(_DF_PER_SLOPE * (1 - alone).sum(), 1.0, _LARGEST_DF)
        return cls(alone, np.geomspace(1.0, largest, _GRID_SIZE))

    def given(self, df: AnyArray) -> ScaleLaw:
        """Return the law of each term's ratio (last axis), for each df."""
        each = df[..., None] * (1 - self.alone) + _DF_ALONE * self.alone
        return ScaleLaw(1.0, each, each)

    def touching(self, ratios: AnyArray) -> ScaleLaw:
        """Return the law with one df whose log density touches this one's here, from below.

        That df is its posterior mean. This works in NumPy if the ratios do.
        """
        xp, pooled, dfs = ratios.__array_namespace__(), 1 - self.alone, self.dfs
        spread = (xp.logaddexp(xp.log(ratios), -xp.log(ratios)) * pooled).sum()
        log_weights = -spread * dfs - pooled.sum() * special.betaln(dfs / 2, dfs / 2)
        weights = xp.exp(log_weights - log_weights.max())
        return self.given(weights @ dfs / weights.sum())


class RatioPrior(dist.Distribution):
    """A `RatioLaw` as a NumPyro distribution."""

    support = constraints.independent(constraints.positive, 1)
    pytree_data_fields = ("law",)

    def __init__(self, law: RatioLaw) -> None:
        self.law = law
        super().__init__(event_shape=law.alone.shape, validate_args=False)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        keys = jax.random.split(key)
        place = jax.random.uniform(keys[0], sample_shape) * len(self.law.dfs)
        df = jnp.take(self.law.dfs, place.astype(int))
        return ScalePrior(self.law.given(df)).sample(keys[1])

    def log_prob(self, value: Array) -> Array:
        by_df = ScalePrior(self.law.given(self.law.dfs)).log_prob(value[..., None, :]).sum(axis=-1)
        return jax.nn.logsumexp(by_df, axis=-1) - jnp.log(len(self.law.dfs))
