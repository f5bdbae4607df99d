"""The exact posterior of a topic model, for the engines' own SVI and NUTS."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from mtl_ppl.engines.base import Engine
from mtl_ppl.engines.checks import require_room_to_keep
from mtl_ppl.engines.sampling.default_guide import StructuredGuide
from mtl_ppl.engines.sampling.kernel import Kernel
from mtl_ppl.engines.sampling.nuts import NUTS, Summary
from mtl_ppl.engines.sampling.svi import SVI
from mtl_ppl.engines.sampling.target import split_position
from mtl_ppl.posteriors.outcome import Outcome
from mtl_ppl.runtime.backend import device_put
from mtl_ppl.support.deferred import optimize
from mtl_ppl.support.types import AnyArray, Values
from mtl_ppl.unsupervised._counts import Counts
from mtl_ppl.unsupervised._observation import log_orderings
from mtl_ppl.unsupervised._topics.posterior import dims_of
from mtl_ppl.unsupervised._topics.proportions import Proportions, Unwhitened
from mtl_ppl.unsupervised._topics.simplex import dirichlet_log_density, unwhiten_simplex
from mtl_ppl.unsupervised._topics.variational import TopicEstimate

_MOST_UNKNOWNS = 50_000
_MOST_COUNTS = 2_000_000  # documents times words


class _Unknowns(NamedTuple):
    """The model's unknowns at a sampler's position."""

    log_topics: Array
    log_volumes: Array  # per topic; see `unwhiten_simplex`
    documents: Unwhitened


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TopicTarget:
    """A `Density` with the words' topics summed out, centred and scaled by EM's estimate."""

    distribution: Proportions = field(metadata={"static": True})
    num_shared: int = field(metadata={"static": True})
    width: int = field(metadata={"static": True})
    origin: PyTree  # of the distribution's `Coordinates`
    shapes: AnyArray  # topics by words: EM's assigned counts plus the smoothing
    smoothing: Array | float
    counts: AnyArray  # dense, which is quicker for the small corpora that can be sampled
    log_orderings: AnyArray

    @classmethod
    def around(
        cls, estimate: TopicEstimate, distribution: Proportions, counts: Counts, smoothing: float
    ) -> "TopicTarget":
        """Return the density, in coordinates that make it nearly standard normal."""
        coordinates = distribution.coordinates(estimate.shared, estimate.local, counts.sum(axis=1))
        target = cls(
            distribution=distribution,
            num_shared=estimate.shapes.size + coordinates.num_shared,
            width=coordinates.width,
            origin=coordinates.origin,
            shapes=estimate.shapes,
            smoothing=smoothing,
            counts=counts.toarray(),
            log_orderings=log_orderings(counts),
        )
        return device_put(target)

    @property
    def num_tasks(self) -> int:
        return len(self.counts)

    @property
    def num_further(self) -> int:
        return 0

    @property
    def is_coupled(self) -> bool:
        return False

    @property
    def size(self) -> int:
        return self.num_shared + self.num_tasks * self.width

    def _unwhiten(self, shared: Array, standard_normal: Array) -> _Unknowns:
        of_topics, of_distribution = jnp.split(shared, [self.shapes.size])
        log_topics, log_volumes = unwhiten_simplex(
            of_topics.reshape(self.shapes.shape), self.smoothing, self.shapes - self.smoothing
        )
        documents = self.distribution.unwhiten(self.origin, of_distribution, standard_normal)
        return _Unknowns(log_topics, log_volumes, documents)

    def terms(self, shared: Array, standard_normal: Array) -> tuple[Array, Array]:
        """Return the log density of the shared sites, and that of each document."""
        unknowns = self._unwhiten(shared, standard_normal)
        documents = unknowns.documents
        smoothing = jnp.full(self.shapes.shape[1], self.smoothing)
        of_topics = dirichlet_log_density(unknowns.log_topics, smoothing) + unknowns.log_volumes
        once = documents.log_prior + of_topics.sum()
        probabilities = jnp.exp(documents.log_proportions) @ jnp.exp(unknowns.log_topics)
        of_words = self.counts * jnp.log(jnp.where(self.counts > 0, probabilities, 1))
        return once, documents.log_densities + self.log_orderings + of_words.sum(axis=1)

    def log_density(self, position: Array) -> Array:
        once, per_document = self.terms(*split_position(self, position))
        return once + per_document.sum()

    def draw(self, position: Array, key: Array) -> Values:
        unknowns = self._unwhiten(*split_position(self, position))
        return {
            "topics": jnp.exp(unknowns.log_topics),
            "proportions": jnp.exp(unknowns.documents.log_proportions),
            **unknowns.documents.sites,
        }


def require_small(size: int, counts: Counts, engine: Engine) -> None:
    """Refuse a corpus that could not be sampled in hours, or whose draws would not fit."""
    num_documents, num_words = counts.shape
    unknowns = size * (num_documents + num_words)
    num_counts = num_documents * num_words
    if unknowns > _MOST_UNKNOWNS or num_counts > _MOST_COUNTS:
        raise ValueError(
            f"{engine.name} takes small corpora: topics * (documents + words) up to "
            f"{_MOST_UNKNOWNS:,}, and documents * words up to {_MOST_COUNTS:,}. These are "
            f"{unknowns:,} and {num_counts:,}. Use EM, or fewer documents and words."
        )
    require_room_to_keep(engine.num_draws, num_documents, unknowns)


def sample(
    target: TopicTarget, engine: Engine, rng: np.random.Generator, progress: bool | None
) -> tuple[Values, Outcome]:
    """Return aligned draws, which lead with axes of chain and draw, and how the run went."""
    if isinstance(engine, SVI):
        draws, outcome = engine.approximate(StructuredGuide(target, None), rng, progress)
        return _in_chains(draws, target, 1), outcome
    assert isinstance(engine, NUTS)

    def summarise(draws: Values) -> Summary[Values]:
        chains = _in_chains(draws, target, engine.chains)
        return Summary(result=chains, judged=chains)

    return engine.explore([Kernel(target)], summarise, multimodal=True, rng=rng, progress=progress)


def _in_chains(draws: Values, target: TopicTarget, num_chains: int) -> Values:
    """Number each draw's topics as EM's, matching them by Hellinger distance."""
    shapes = np.asarray(target.shapes)
    dims = dims_of(target.distribution)
    reference = np.sqrt(shapes / shapes.sum(axis=1, keepdims=True))
    result = {name: np.array(draws[name]) for name in dims}
    for index, topics in enumerate(draws["topics"]):
        _, order = optimize.linear_sum_assignment(reference @ np.sqrt(topics).T, maximize=True)
        for name, values in result.items():
            for axis, dim in enumerate(dims[name]):
                if dim.startswith("topic"):
                    values[index] = values[index].take(order, axis)
    return {name: x.reshape(num_chains, -1, *x.shape[1:]) for name, x in result.items()}
