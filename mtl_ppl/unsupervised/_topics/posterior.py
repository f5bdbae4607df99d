"""What a topic fit needs from its engine: means, and draws."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Mask
from mtl_ppl.priors.sites import Dims
from mtl_ppl.results.arviz import MOST_DEFAULT_VALUES
from mtl_ppl.support.concurrency import cached_property
from mtl_ppl.support.types import Values
from mtl_ppl.unsupervised._topics.dirichlet import draw_dirichlet
from mtl_ppl.unsupervised._topics.proportions import Proportions
from mtl_ppl.unsupervised._topics.variational import TopicEstimate

# The number of draws that are made from EM's posterior depends on their size, within these limits.
_FEWEST_DRAWS = 10
_MOST_DRAWS = 1000


def dims_of(distribution: Proportions) -> dict[str, Dims]:
    """Return the dimensions of everything that a topic fit reports."""
    return {"topics": ("topic", "word"), "proportions": ("document", "topic"), **distribution.dims}


@dataclass(frozen=True, eq=False)
class TopicPosterior(ABC):
    """A topic model's posterior. Its documents are those not empty, in `canonical_order`."""

    distribution: Proportions

    @property
    @abstractmethod
    def means(self) -> Values:
        """The estimate of each quantity in `dims_of(distribution)`."""

    @abstractmethod
    def chains(self, rng: np.random.Generator) -> Values:
        """Return draws of the same quantities, which lead with axes of chain and draw."""

    @abstractmethod
    def without_documents(self, blurred: Mask) -> "TopicPosterior":
        """Return the posterior of no documents, in which the `blurred` topics are the average."""


@dataclass(frozen=True, eq=False)
class Variational(TopicPosterior):
    """The posterior that variational EM found."""

    estimate: TopicEstimate
    lengths: Floats  # of each document, in words

    @cached_property
    def means(self) -> Values:
        estimate = self.estimate
        return {
            "topics": estimate.shapes / estimate.shapes.sum(axis=1, keepdims=True),
            "proportions": self.distribution.mean(estimate.shared, estimate.local),
            **self.distribution.report(estimate.shared),
        }

    def chains(self, rng: np.random.Generator) -> Values:
        """Draw the topics given their assigned words. The other shared sites do not vary."""
        estimate = self.estimate
        values_per_draw = estimate.shapes.size + self.means["proportions"].size
        number = int(np.clip(MOST_DEFAULT_VALUES // values_per_draw, _FEWEST_DRAWS, _MOST_DRAWS))
        draws = {"topics": draw_dirichlet(estimate.shapes, number, rng)}
        if len(self.lengths):
            draws["proportions"] = self.distribution.draw(
                estimate.shared, estimate.local, self.lengths, number, rng
            )
        for name, value in self.distribution.report(estimate.shared).items():
            draws[name] = value[None].repeat(number, 0)
        return {name: values[None] for name, values in draws.items()}

    def without_documents(self, blurred: Mask) -> "Variational":
        estimate = self.estimate
        shapes = _averaged(estimate.shapes, blurred)
        estimate = estimate._replace(shapes=shapes, local=estimate.local[:0])
        return replace(self, estimate=estimate, lengths=self.lengths[:0])


@dataclass(frozen=True, eq=False)
class Sampled(TopicPosterior):
    """The draws of SVI or NUTS."""

    draws: Values  # with leading axes of chain and draw

    @cached_property
    def means(self) -> Values:
        return {name: x.mean(axis=(0, 1)) for name, x in self.draws.items()}

    def chains(self, rng: np.random.Generator) -> Values:
        return self.draws

    def without_documents(self, blurred: Mask) -> "Sampled":
        draws = {name: x for name, x in self.draws.items() if name != "proportions"}
        return replace(self, draws=draws | {"topics": _averaged(draws["topics"], blurred)})


def _averaged(topics: Floats, chosen: Mask) -> Floats:
    """Replace the chosen topics by the average of the others, or if there are none by a flat one.

    The last two axes are topics and words.
    """
    if not chosen.any():
        return topics
    if chosen.all():
        return np.broadcast_to(topics.mean(axis=-1, keepdims=True), topics.shape).copy()
    return np.where(chosen[:, None], topics[..., ~chosen, :].mean(axis=-2, keepdims=True), topics)
