"""Variational EM for a topic model, on sparse counts.

Each document's proportions and each word's topic are integrated out variationally. The topics and
the law's shared sites go to their mode in unconstrained space, as under `EM` everywhere, which for
a topic is its assigned counts plus the smoothing, normalised. A step costs topics times stored
counts. It is NumPy, since every corpus has its own sparse shape, and each would compile again.
"""

from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.fixed_point import ROUNDING, Ascent, Step, ascend
from mtl_ppl.optimize.momentum import Momentum
from mtl_ppl.priors.base import Values
from mtl_ppl.support.messages import counted, warn
from mtl_ppl.unsupervised._counts import Counts, without_unused_words
from mtl_ppl.unsupervised._observation import log_orderings, mixed, with_values
from mtl_ppl.unsupervised._topics import seeding
from mtl_ppl.unsupervised._topics.dirichlet import DirichletProportions
from mtl_ppl.unsupervised._topics.proportions import Proportions, ProportionsUpdate

_ROUGH = 15, 1e-3  # steps, and tolerance
_SETTLED, _PLAIN_SETTLING, _MOST_SETTLING, _MOMENTUM = 1e-6, 50, 2000, 0.99


class TopicEstimate(NamedTuple):
    """EM's result, with the topics in falling order of use."""

    shapes: Floats  # topics by words: assigned counts plus the smoothing
    shared: Values
    local: Floats
    log_evidence: float


class TopicEStep(NamedTuple):
    update: ProportionsUpdate
    log_likelihood: float  # with `update.bound` and the orderings, a bound on the evidence
    weights: Floats
    ratios: Counts  # each count over its word's unnormalised probability
    assigned: Floats


def expect(
    distribution: Proportions, shared: Values, local: Floats, counts: Counts, topics: Floats
) -> TopicEStep:
    """Share each word among the topics, which are words by topics, and update the documents."""
    log_weights = distribution.log_weights(shared, local)
    peaks = log_weights.max(axis=1, keepdims=True)
    weights = np.exp(log_weights - peaks)
    probabilities = mixed(counts, weights, topics)
    ratios = with_values(counts, counts.data / probabilities)
    assigned = weights * (ratios @ topics)
    total = (counts.data * np.log(probabilities)).sum() + (peaks * assigned).sum()
    update = distribution.update(shared, local, log_weights, assigned)
    return TopicEStep(update, float(total), weights, ratios, assigned)


class _Extras(NamedTuple):
    log_evidence: float
    assigned: Floats


class Corpus:
    """Documents that are not empty, in canonical order, and the words that they use."""

    def __init__(self, counts: Counts, smoothing: float, bar: tqdm) -> None:
        self.counts, self.used = without_unused_words(counts)
        self.num_words, self.smoothing, self.bar = counts.shape[1], smoothing, bar
        self.lengths, self.constant = counts.sum(axis=1), log_orderings(counts).sum()

    def step(self, distribution: Proportions, state: Any) -> Step:
        (usage, shared), local = state
        num_unused = self.num_words - len(self.used)
        topics = np.maximum(usage, 0) + self.smoothing
        totals = topics.sum(axis=0) + num_unused * self.smoothing
        topics /= totals
        found = expect(distribution, shared, local, self.counts, topics)
        log_evidence = self.constant + found.log_likelihood + found.update.bound.sum()
        log_topics = np.log(topics).sum() + num_unused * np.log(self.smoothing / totals).sum()
        objective = log_evidence + self.smoothing * log_topics + distribution.log_prior(shared)
        usage = topics * (found.ratios.T @ found.weights)
        proposal = (usage, distribution.m_step(shared, found.update)), found.update.local
        self.bar.update()
        rounding = 10 * ROUNDING * (abs(found.log_likelihood) + self.constant)
        return Step(objective, rounding, proposal, _Extras(log_evidence, found.assigned))

    def climb(
        self,
        distribution: Proportions,
        usage: Floats,
        assigned: Floats,
        max_steps: int,
        tolerance: float,
    ) -> Ascent:
        shared = distribution.initial_shared(assigned)
        start = (usage, shared), distribution.initial_local(shared, assigned)
        nats = tolerance * self.lengths.sum()
        return ascend(
            lambda state: self.step(distribution, state), start, max_steps, nats, Momentum
        )


def find_mode(
    distribution: Proportions,
    corpus: Corpus,
    max_steps: int,
    tolerance: float,
    rng: np.random.Generator,
) -> tuple[TopicEstimate, Ascent]:
    """Climb from a short run of LDA, whose steps are the cheapest."""
    proportions = seeding.rough_proportions(corpus.counts, distribution.size, rng)
    start = corpus.counts.T @ proportions, proportions * corpus.lengths[:, None]
    rough = corpus.climb(DirichletProportions(distribution.size), *start, *_ROUGH).step
    ascent = corpus.climb(
        distribution, rough.proposal[0][0], rough.extras.assigned, max_steps, tolerance
    )
    (usage, shared), local = ascent.state
    order = np.argsort(-ascent.step.extras.assigned.sum(axis=0), kind="stable")
    shapes = np.full((distribution.size, corpus.num_words), corpus.smoothing)
    shapes[:, corpus.used] += np.maximum(usage, 0).T[order]
    reported = {
        name: x[np.ix_(*[order] * x.ndim)] for name, x in distribution.report(shared).items()
    }
    log_evidence = float(ascent.step.extras.log_evidence)
    return TopicEstimate(
        shapes, distribution.from_report(reported), local[..., order], log_evidence
    ), ascent


def infer(distribution: Proportions, shared: Values, counts: Counts, topics: Floats) -> Floats:
    """Return each document's state under fixed topics. Each stops when it has settled itself.

    A long document moves between similar topics very slowly, so those that last gain momentum.
    """
    topics, active = np.ascontiguousarray(topics.T), np.arange(counts.shape[0])
    local = distribution.initial_local(
        shared, counts.sum(axis=1)[:, None] / distribution.size + np.zeros(distribution.size)
    )
    means, move = distribution.mean(shared, local), np.zeros_like(local)
    own_axes = tuple(range(1, local.ndim))
    for step in range(_MOST_SETTLING):
        ahead = local[active] + move
        landed = expect(distribution, shared, ahead, counts, topics).update.local
        if step >= _PLAIN_SETTLING:
            move = landed - local[active]
            move *= _MOMENTUM * ((move * (landed - ahead)).sum(own_axes, keepdims=True) > 0)
        local[active], latest = landed, distribution.mean(shared, landed)
        moving = np.abs(latest - means).max(axis=1) > _SETTLED
        active, counts, means, move = (x[moving] for x in (active, counts, latest, move))
        if not len(active):
            return local
    warn(
        f"The proportions of {counted(len(active), 'document')} were still moving after "
        f"{_MOST_SETTLING:,} steps. Some topics may be nearly alike: try fewer."
    )
    return local
