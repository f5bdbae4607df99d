"""What a topic fit needs from its engine: means, and draws."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.priors.base import Values
from mtl_ppl.priors.sites import Dims
from mtl_ppl.results.arviz import SMALL
from mtl_ppl.unsupervised._topics.dirichlet import draw_dirichlet
from mtl_ppl.unsupervised._topics.proportions import Proportions
from mtl_ppl.unsupervised._topics.variational import TopicEstimate

_FRESH_DRAWS = 10, 1000


def dims_of(distribution: Proportions) -> dict[str, Dims]:
    return {"topics": ("topic", "word"), "proportions": ("document", "topic"), **distribution.dims}


@dataclass(frozen=True, eq=False)
class TopicPosterior(ABC):
    """Its documents are those that are not empty, in canonical order."""

    distribution: Proportions

    @property
    @abstractmethod
    def means(self) -> Values:
        """The estimate of each quantity in `dims_of(law)`."""

    @abstractmethod
    def chains(self, rng: np.random.Generator) -> Values:
        """Return draws of the same quantities, which lead with axes of chain and draw."""


@dataclass(frozen=True, eq=False)
class Variational(TopicPosterior):
    estimate: TopicEstimate
    lengths: Floats

    @cached_property
    def means(self) -> Values:
        shapes, shared, local, _ = self.estimate
        topics = shapes / shapes.sum(axis=1, keepdims=True)
        own = {"topics": topics, "proportions": self.distribution.mean(shared, local)}
        return own | self.distribution.report(shared)

    def chains(self, rng: np.random.Generator) -> Values:
        """Draw the topics given their assigned words. The law's shared sites do not vary."""
        shapes, shared, local, _ = self.estimate
        number = int(
            np.clip(SMALL // (shapes.size + self.means["proportions"].size), *_FRESH_DRAWS)
        )
        draws = {
            "topics": draw_dirichlet(shapes, number, rng),
            "proportions": self.distribution.draw(shared, local, self.lengths, number, rng),
        }
        held = {
            name: x[None].repeat(number, 0) for name, x in self.distribution.report(shared).items()
        }
        return {name: x[None] for name, x in (draws | held).items()}


@dataclass(frozen=True, eq=False)
class Sampled(TopicPosterior):
    kept: Values

    @cached_property
    def means(self) -> Values:
        return {name: x.mean(axis=(0, 1)) for name, x in self.kept.items()}

    def chains(self, rng: np.random.Generator) -> Values:
        return self.kept
