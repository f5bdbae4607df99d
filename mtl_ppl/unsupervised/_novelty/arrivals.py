"""The NumPyro model of a stream of documents."""

from typing import NamedTuple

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
        self.concentration = concentration
        self.length = length
        self.longest = longest
        super().__init__(event_shape=concentration.shape)

    def _distribution(self) -> dist.Distribution:
        # A batch of one, since NumPyro draws a scalar count as if it were the largest.
        return dist.DirichletMultinomial(
            self.concentration[..., None, :], self.length[..., None], total_count_max=self.longest
        )

    @property
    def support(self) -> dist.constraints.Constraint:
        return dist.constraints.multinomial(self.length)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self._distribution().sample(key, sample_shape)[..., 0, :]

    def log_prob(self, value: Array) -> Array:
        return self._distribution().log_prob(value[..., None, :])[..., 0]


class _Clusters(NamedTuple):
    """The clusters so far, in arrays that have room for one cluster per document."""

    sizes: Array  # in documents
    word_counts: Array  # clusters by words


def generate(frequencies: Floats, rules: Rules, counts: Counts, observed: bool) -> None:
    """Sample each document's `cluster` and `counts`, with the word probabilities integrated out."""
    lengths = counts.sum(axis=1).astype(int)
    base = jnp.asarray(rules.smoothing * frequencies)
    longest = int(lengths.max(initial=0))

    def arrive(clusters: _Clusters, document: tuple[Array, Array | None]) -> tuple[_Clusters, None]:
        length, observed_words = document
        sizes = clusters.sizes
        odds = sizes.at[jnp.count_nonzero(sizes)].set(rules.rate.at(sizes.sum() + 1))
        cluster = numpyro.sample("cluster", dist.Categorical(odds / odds.sum()))
        before = clusters.word_counts[cluster]
        words = numpyro.sample("counts", _Words(base + before, length, longest), obs=observed_words)
        after = rules.retention * before + rules.weight(jnp.maximum(length, 1)) * words
        word_counts = clusters.word_counts.at[cluster].set(jnp.where(length > 0, after, before))
        return _Clusters(sizes.at[cluster].add(length > 0), word_counts), None

    empty = _Clusters(sizes=jnp.zeros(len(lengths)), word_counts=jnp.zeros(counts.shape))
    dense = jnp.asarray(as_dense(counts), int) if observed else None
    scan(arrive, empty, (jnp.asarray(lengths), dense))
