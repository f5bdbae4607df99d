"""Variational EM for a topic model, on sparse counts.

Each document's proportions and each word's topic are integrated out variationally. The topics and
the shared sites of the proportions' distribution go to their mode in unconstrained space, as they
do everywhere under `EM`. For a topic, that mode is its expected word counts plus the smoothing,
normalised.

A step takes time in proportion to the number of topics times the number of stored counts. It is
written in NumPy because every corpus has its own sparse shape, for which JAX would compile again.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.acceleration import Momentum
from mtl_ppl.optimize.fixed_point import ROUNDING, Ascent, SplitState, Step, ascend
from mtl_ppl.support.messages import counted, warn
from mtl_ppl.support.types import Values
from mtl_ppl.unsupervised._counts import Counts, without_unused_words
from mtl_ppl.unsupervised._observation import log_orderings, mixed, with_values
from mtl_ppl.unsupervised._topics import seeding
from mtl_ppl.unsupervised._topics.dirichlet import DirichletProportions
from mtl_ppl.unsupervised._topics.proportions import Proportions, ProportionsUpdate

# For the short run of LDA that gives every model its start. The tolerance is in nats per word.
_WARM_START_STEPS, _WARM_START_TOLERANCE = 15, 1e-3
# Under fixed topics, a document has converged when no proportion changes by more than this.
_INFER_TOLERANCE = 1e-6
_MOST_INFER_STEPS = 2000
# The documents that have not converged after this many steps are given this much momentum.
_PLAIN_STEPS, _MOMENTUM = 50, 0.99


class TopicEstimate(NamedTuple):
    """EM's result, with the most used topic first."""

    shapes: Floats  # topics by words: the expected counts plus the smoothing
    shared: Values
    local: Floats  # each document's variational parameters
    log_evidence: float


class TopicEStep(NamedTuple):
    update: ProportionsUpdate
    log_likelihood: float  # with `update.bound` and the words' orderings, a bound on the evidence
    weights: Floats  # documents by topics: exp(E log proportions), up to a factor per document
    ratios: Counts  # each count over its word's unnormalised probability
    assigned: Floats  # documents by topics: the expected number of words from each topic


def expect(
    distribution: Proportions, shared: Values, local: Floats, counts: Counts, topics: Floats
) -> TopicEStep:
    """Divide each word among the topics, and update the documents. `topics` is words by topics."""
    log_weights = distribution.log_weights(shared, local)
    largest = log_weights.max(axis=1, keepdims=True)
    weights = np.exp(log_weights - largest)
    probabilities = mixed(counts, weights, topics)
    ratios = with_values(counts, counts.data / probabilities)
    assigned = weights * (ratios @ topics)
    log_likelihood = (counts.data * np.log(probabilities)).sum() + (largest * assigned).sum()
    return TopicEStep(
        update=distribution.update(shared, local, log_weights, assigned),
        log_likelihood=float(log_likelihood),
        weights=weights,
        ratios=ratios,
        assigned=assigned,
    )


class _Parameters(NamedTuple):
    """What the M-step sets."""

    word_counts: Floats  # used words by topics; an extrapolation may make some negative
    shared: Values


class _Extras(NamedTuple):
    log_evidence: float
    assigned: Floats


class Corpus:
    """Documents that are not empty, in canonical order, and the words that they use."""

    def __init__(self, counts: Counts, smoothing: float, bar: tqdm) -> None:
        self.counts, self.used = without_unused_words(counts)
        self.num_words = counts.shape[1]
        self.smoothing = smoothing
        self.bar = bar
        self.lengths = counts.sum(axis=1)
        self.constant = log_orderings(counts).sum()

    def step(self, distribution: Proportions, state: SplitState) -> Step[_Extras]:
        """Take one iteration of EM, from the M-step's parameters and the documents' own."""
        (word_counts, shared), local = state.shared, state.variational
        num_unused = self.num_words - len(self.used)
        topics = np.maximum(word_counts, 0) + self.smoothing
        totals = topics.sum(axis=0) + num_unused * self.smoothing
        topics /= totals
        expected = expect(distribution, shared, local, self.counts, topics)
        log_evidence = self.constant + expected.log_likelihood + expected.update.bound.sum()
        log_topics = np.log(topics).sum() + num_unused * np.log(self.smoothing / totals).sum()
        parameters = _Parameters(
            word_counts=topics * (expected.ratios.T @ expected.weights),
            shared=distribution.m_step(shared, expected.update),
        )
        self.bar.update()
        return Step(
            objective=log_evidence + self.smoothing * log_topics + distribution.log_prior(shared),
            rounding=10 * ROUNDING * (abs(expected.log_likelihood) + self.constant),
            proposal=SplitState(parameters, expected.update.local),
            extras=_Extras(log_evidence, expected.assigned),
        )

    def run_em(
        self,
        distribution: Proportions,
        word_counts: Floats,
        assigned: Floats,
        max_steps: int,
        tolerance: float,
    ) -> Ascent[_Extras]:
        """Start from these counts by word and by document. The tolerance is in nats per word."""
        shared = distribution.initial_shared(assigned)
        start = _Parameters(word_counts, shared), distribution.initial_local(assigned)
        in_nats = tolerance * self.lengths.sum()
        return ascend(partial(self.step, distribution), start, max_steps, in_nats, Momentum)


def find_mode(
    distribution: Proportions,
    corpus: Corpus,
    max_steps: int,
    tolerance: float,
    rng: np.random.Generator,
) -> tuple[TopicEstimate, Ascent[_Extras]]:
    """Run EM, starting from a short run of LDA, whose steps are the cheapest."""
    proportions = seeding.rough_proportions(corpus.counts, distribution.size, rng)
    warm_start = corpus.run_em(
        DirichletProportions(distribution.size),
        word_counts=corpus.counts.T @ proportions,
        assigned=proportions * corpus.lengths[:, None],
        max_steps=_WARM_START_STEPS,
        tolerance=_WARM_START_TOLERANCE,
    ).step
    ascent = corpus.run_em(
        distribution,
        word_counts=warm_start.proposal.shared.word_counts,
        assigned=warm_start.extras.assigned,
        max_steps=max_steps,
        tolerance=tolerance,
    )
    parameters, extras = ascent.state.shared, ascent.step.extras
    order = np.argsort(-extras.assigned.sum(axis=0), kind="stable")
    shapes = np.full((distribution.size, corpus.num_words), corpus.smoothing)
    shapes[:, corpus.used] += np.maximum(parameters.word_counts, 0).T[order]
    # Every axis of a reported quantity runs over the topics.
    reported = distribution.report(parameters.shared)
    reordered = {name: x[np.ix_(*[order] * x.ndim)] for name, x in reported.items()}
    estimate = TopicEstimate(
        shapes=shapes,
        shared=distribution.from_report(reordered),
        local=ascent.state.variational[..., order],
        log_evidence=float(extras.log_evidence),
    )
    return estimate, ascent


def infer(distribution: Proportions, shared: Values, counts: Counts, topics: Floats) -> Floats:
    """Return each document's variational parameters under fixed topics, which are topics by words.

    Each document stops when it has converged, so its result does not depend on the others. A long
    document moves between similar topics very slowly, so the last to converge are given momentum.
    """
    topics = np.ascontiguousarray(topics.T)
    evenly = counts.sum(axis=1)[:, None] / distribution.size + np.zeros(distribution.size)
    local = distribution.initial_local(evenly)
    active = np.arange(counts.shape[0])
    means = distribution.mean(shared, local)
    move = np.zeros_like(local)
    within_document = tuple(range(1, local.ndim))
    for step in range(_MOST_INFER_STEPS):
        extrapolated = local[active] + move
        updated = expect(distribution, shared, extrapolated, counts, topics).update.local
        if step >= _PLAIN_STEPS:
            # A document loses its momentum when the update turns against it.
            move = updated - local[active]
            agreement = (move * (updated - extrapolated)).sum(within_document, keepdims=True)
            move *= _MOMENTUM * (agreement > 0)
        local[active] = updated
        new_means = distribution.mean(shared, updated)
        moving = np.abs(new_means - means).max(axis=1) > _INFER_TOLERANCE
        active, counts, means, move = (x[moving] for x in (active, counts, new_means, move))
        if not len(active):
            return local
    warn(
        f"The proportions of {counted(len(active), 'document')} were still moving after "
        f"{_MOST_INFER_STEPS:,} steps. Some topics may be nearly alike: try fewer."
    )
    return local
