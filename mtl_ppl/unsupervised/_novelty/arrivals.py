"""The NumPyro model of a stream of documents."""

from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.contrib.control_flow import scan

from mtl_ppl.data.columns import Floats, as_dense
from mtl_ppl.unsupervised._counts import Counts
from mtl_ppl.unsupervised._novelty.clusters import Rules


class _Words(dist.Distribution):
    """NumPyro's `DirichletMultinomial`, whose own total count cannot vary within a `scan`."""

    pytree_data_fields = ("concentration", "length")
    pytree_aux_fields = ("longest",)

    def __init__(self, concentration: Array, length: Array, longest: int) -> None:
        self.concentration, self.length, self.longest = concentration, length, longest
        super().__init__(event_shape=concentration.shape)

    def _distribution(self) -> dist.Distribution:
        # A batch of one, since NumPyro draws a scalar count as if it were the largest.
        return dist.DirichletMultinomial(
            self.concentration[..., None, :], self.length[..., None], total_count_max=self.longest
        )

    @property
    def support(self) -> Any:
        return dist.constraints.multinomial(self.length)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self._distribution().sample(key, sample_shape)[..., 0, :]

    def log_prob(self, value: Array) -> Array:
        return self._distribution().log_prob(value[..., None, :])[..., 0]


def generate(frequencies: Floats, rules: Rules, counts: Counts, observed: bool) -> None:
    """Emit each document's `cluster` and `counts`, with the word probabilities integrated out."""
    lengths = counts.sum(axis=1).astype(int)
    base, longest = jnp.asarray(rules.smoothing * frequencies), int(lengths.max(initial=0))

    def arrive(state: tuple[Array, Array], given: tuple[Array, Any]) -> tuple[Any, None]:
        (sizes, totals), (length, seen) = state, given
        odds = sizes.at[jnp.count_nonzero(sizes)].set(rules.rate.at(sizes.sum() + 1))
        cluster = numpyro.sample("cluster", dist.Categorical(odds / odds.sum()))
        words = numpyro.sample("counts", _Words(base + totals[cluster], length, longest), obs=seen)
        own = rules.retention * totals[cluster] + rules.weight(jnp.maximum(length, 1)) * words
        own = jnp.where(length > 0, own, totals[cluster])
        return (sizes.at[cluster].add(length > 0), totals.at[cluster].set(own)), None

    seen = jnp.asarray(as_dense(counts), int) if observed else None
    scan(arrive, (jnp.zeros(len(lengths)), jnp.zeros(counts.shape)), (jnp.asarray(lengths), seen))
