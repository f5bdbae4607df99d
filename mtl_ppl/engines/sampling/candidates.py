"""Several candidates for each task's values, with which SVI nearly integrates those out.

If the tasks' values were drawn with no regard to the shared sites, they would hold those in place,
and the posterior would be too narrow. The average importance weight of a task's candidates instead
estimates its marginal likelihood (Geffner and Domke 2022). The candidates come in opposite pairs,
which cancel a shift of the task's posterior, and at stratified distances, which cancel a stretch.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Float

from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.sampling.target import Density
from mtl_ppl.families.sources import standard_log_density
from mtl_ppl.support.types import AnyArray

# Each task has this many pairs of candidates in a gradient step.
PAIRS_IN_STEP = 2
# In a draw it has more, if one evaluation of the density reads at most so many numbers.
_PAIRS_BY_WORK = ((1000, 8), (30_000, 4))


class Proposal(NamedTuple):
    """The distribution of each task's values: a normal ε, bent to sinh(tail · asinh(ε) + skew).

    That is then moved and scaled (Jones and Pewsey 2009). With all zeros it is standard normal.
    """

    median: AnyArray
    log_scale: AnyArray  # the slope of the values in ε, at the median
    log_tail: AnyArray
    skew: AnyArray

    @property
    def _unit(self) -> Array:
        return jnp.exp(self.log_scale - self.log_tail) / jnp.cosh(self.skew)

    @property
    def sd(self) -> Floats:
        """Half the width of the middle 68%."""
        bent = np.sinh(np.exp(self.log_tail) * np.arcsinh(1))
        return np.exp(self.log_scale - self.log_tail) * bent

    def from_noise(self, noise: Array) -> Array:
        bent = jnp.sinh(jnp.exp(self.log_tail) * jnp.arcsinh(noise) + self.skew)
        return self._unit * (bent - jnp.sinh(self.skew)) + self.median

    def log_density(self, values: Array) -> Array:
        bent = (values - self.median) / self._unit + jnp.sinh(self.skew)
        noise = jnp.sinh(jnp.exp(-self.log_tail) * (jnp.arcsinh(bent) - self.skew))
        log_slopes = (
            jnp.log((1 + noise**2) / (1 + bent**2)) / 2 - self.log_tail - jnp.log(self._unit)
        )
        return standard_log_density(noise) + log_slopes.sum(axis=-1)


def pairs_in_draw(target: Density) -> int:
    work = sum(np.size(x) for x in jax.tree.leaves(target))
    return next((count for most, count in _PAIRS_BY_WORK if work <= most), PAIRS_IN_STEP)


def can_choose(target: Density) -> bool:
    """Whether each task can choose among candidates, whatever the others choose."""
    return target.width > 0 and not target.is_coupled


def spread(noise: Float[Array, "pairs tasks width"]) -> Float[Array, "candidates tasks width"]:
    """Turn independent standard normal values into candidates, which are standard normal too."""
    count, _, width = noise.shape
    # Each coordinate has the strata in an order of its own, from a random first one.
    strata = np.random.default_rng(0).permuted(np.tile(np.arange(count), (width, 1)), axis=1)
    tails = (2 * ndtr(-jnp.abs(noise[0])) + strata.T[:, None] / count) % 1
    half = jnp.sign(noise) * ndtri(jnp.maximum(tails / 2, 1e-300))
    return jnp.concatenate([half, -half])


def log_marginals(log_weights: Float[Array, "candidates tasks"]) -> Float[Array, " tasks"]:
    """Return the log of each task's average weight."""
    return jax.nn.logsumexp(log_weights, axis=0) - np.log(len(log_weights))


def log_bias(log_weights: Float[Array, "candidates tasks"]) -> Float[Array, " tasks"]:
    """Estimate how far `log_marginals` is too low: by half the average's relative variance."""
    count = len(log_weights) // 2
    if count < 2:
        return jnp.zeros(log_weights.shape[1])
    of_pairs = jax.nn.softmax(log_weights, axis=0).reshape(2, count, -1).sum(axis=0)
    return (count * (of_pairs**2).sum(axis=0) - 1) / (2 * (count - 1))
