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

# Each task has between so many pairs of candidates, as far as the work allows.
_FEWEST_PAIRS, _MOST_PAIRS = 2, 16


class Proposal(NamedTuple):
    """The distribution of mean + scale · sinh(tail · asinh(ε)) / tail, for each task's values.

    It is normal if `log_tail` is 0, and has heavier tails above that (Jones and Pewsey 2009).
    """

    mean: AnyArray
    log_scale: AnyArray
    log_tail: AnyArray

    @property
    def sd(self) -> Floats:
        """Half the width of the middle 68%."""
        return np.exp(self.log_scale - self.log_tail) * np.sinh(
            np.exp(self.log_tail) * np.arcsinh(1)
        )

    def from_noise(self, noise: Array) -> Array:
        bent = jnp.sinh(jnp.exp(self.log_tail) * jnp.arcsinh(noise))
        return self.mean + jnp.exp(self.log_scale - self.log_tail) * bent

    def log_density(self, values: Array) -> Array:
        bent = (values - self.mean) * jnp.exp(self.log_tail - self.log_scale)
        noise = jnp.sinh(jnp.exp(-self.log_tail) * jnp.arcsinh(bent))
        log_slopes = jnp.log((1 + noise**2) / (1 + bent**2)) / 2 - self.log_scale
        return standard_log_density(noise) + log_slopes.sum(axis=-1)


def work_of(target: Density) -> int:
    """Return how many numbers one evaluation of the density reads."""
    return sum(np.size(x) for x in jax.tree.leaves(target))


def num_pairs(target: Density, work: int) -> int:
    """Return each task's number of pairs for this much work, or 0 if it can use only one value."""
    if target.width == 0 or target.is_coupled:
        return 0
    return min(max(work // work_of(target), _FEWEST_PAIRS), _MOST_PAIRS)


def spread(noise: Float[Array, "pairs tasks width"], is_paired: bool) -> Array:
    """Turn independent standard normal values into candidates, which are standard normal too."""
    if not is_paired:
        return noise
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
