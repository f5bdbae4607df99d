"""Learn the detector's π, γ and λ from documents whose clusters are known (Zhang 2006, 9.3.2)."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize, sparse
from scipy.special import digamma, gammaln

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.support.messages import progress_bar
from mtl_ppl.unsupervised._counts import Counts, without_unused_words
from mtl_ppl.unsupervised._novelty.clusters import Rate, Rules, StreamClusters, documents
from mtl_ppl.unsupervised._novelty.detection import detection_cost, first_stories

# A word that the history lacks counts as if this fraction of a cluster had used it.
_UNSEEN = 0.1
_SMOOTHING_RANGE = 1e-2, 1e7
_ROUNDS = 8
# The multiples of the evidence's γ that validation tries.
_MULTIPLES = 2 ** np.arange(-2.5, 4, 0.5)
_VALIDATION_STREAMS = 10
# One validation stream has at most so many topics, and so many documents of each.
_MOST_HELD = 12
_MOST_STORIES = 20
# Validation needs so many topics of two documents or more.
FEWEST_TO_VALIDATE = 4


class History(NamedTuple):
    """Documents that are not empty, in order of arrival."""

    counts: Counts
    labels: Indices  # -1 if unknown

    def take(self, rows: Indices) -> "History":
        """Return the history of only these documents."""
        return History(self.counts[rows], self.labels[rows])

    @property
    def repeated(self) -> Indices:
        """The labels of more than one document."""
        return np.flatnonzero(np.bincount(self.labels[self.labels >= 0]) > 1)


def learn_base(history: History) -> tuple[Floats, float]:
    """Return the π and γ that maximise the evidence, with the word probabilities integrated out.

    The thesis takes π from the pooled counts (9.19), which the largest clusters dominate. In the
    evidence a word counts about once in each cluster, and only logarithmically more when repeated.
    An unlabelled document informs π as a cluster of its own.
    """
    counts = history.counts
    labels = history.labels
    unknown = labels < 0
    num_known = labels.max() + 1
    groups = np.where(unknown, num_known + unknown.cumsum() - 1, labels)
    members = sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))))
    totals = members @ counts
    known = totals[:num_known]
    lengths = known.sum(axis=1)

    def loss(log_smoothing: float, frequencies: Floats) -> float:
        smoothing = np.exp(log_smoothing)
        base = smoothing * frequencies
        of_words = gammaln(base + known.data) - gammaln(base)
        return (gammaln(smoothing + lengths) - gammaln(smoothing)).sum() - of_words.sum()

    uses = np.ones(totals.nnz)
    for _ in range(_ROUNDS):
        weights = _UNSEEN + np.bincount(totals.indices, uses, counts.shape[1]).astype(np.float64)
        frequencies = weights / weights.sum()
        best = optimize.minimize_scalar(
            loss, bounds=np.log(_SMOOTHING_RANGE), args=(frequencies[known.indices],)
        )
        smoothing = float(np.exp(best.x))
        # Minka's fixed point: how often a cluster's uses of a word were fresh draws from π.
        base = smoothing * frequencies[totals.indices]
        uses = base * (digamma(base + totals.data) - digamma(base))
    return frequencies, smoothing


def learn_rate(labels: Indices, variable: bool) -> Rate:
    """Maximise ∏ λᵢ^yᵢ / (λᵢ + i - 1) over the labelled documents, y marking first stories.

    That is 9.23. For a variable rate the thesis's 9.24 leaves out i - 1, and has no maximum.
    """
    position = np.flatnonzero(labels >= 0) + 1.0
    first = first_stories(labels[labels >= 0])

    def slopes(rate: Floats | float) -> Floats:
        return first / rate - 1 / (rate + position - 1)

    fixed = np.exp(optimize.brentq(lambda log_rate: slopes(np.exp(log_rate)).sum(), -30, 30))
    if not variable:
        return Rate(0.0, float(fixed), 0.0)
    units = fixed * np.array([1, 1, 1 / position[-1]])
    terms = np.column_stack([1 / position, np.ones_like(position), position]) * units

    def loss(weights: Floats) -> tuple[float, Floats]:
        rate = terms @ weights
        return np.log(rate + position - 1).sum() - np.log(rate[first]).sum(), -slopes(rate) @ terms

    bounds = [(0, None), (1e-9, None), (0, None)]
    best = optimize.minimize(loss, [0.0, 1.0, 0.0], jac=True, bounds=bounds, tol=1e-12)
    a, b, c = (best.x * units).tolist()
    return Rate(a, b, c)


def validate(history: History, rules: Rules, seed: int, progress: bool | None) -> pd.DataFrame:
    """Run the detector on held-out topics, and return the mean detection costs for each γ.

    `minimum` is the cost at the best threshold, and `decisions` that of calling a document new when
    it opens a cluster.
    """
    rng = np.random.default_rng(seed)
    grid = rules.smoothing * _MULTIPLES
    costs = np.zeros((len(grid), 2))
    with progress_bar("Validation", _VALIDATION_STREAMS, progress, "stream") as bar:
        for _ in range(_VALIDATION_STREAMS):
            stream, rest = _hold_out(history, rng)
            counts, used = without_unused_words(stream.counts)
            stories = list(documents(counts))
            frequencies, _ = learn_base(rest)
            for index, smoothing in enumerate(grid):
                clusters = StreamClusters(frequencies[used], rules._replace(smoothing=smoothing))
                novelties = [novelty for _, novelty in map(clusters.add, stories)]
                cost = detection_cost(novelties, stream.labels)
                costs[index] += cost.minimum, cost.at(np.log(0.5))
            bar.update()
    index = pd.Index(grid, name="smoothing")
    return pd.DataFrame(costs / _VALIDATION_STREAMS, index, ["minimum", "decisions"])


def best_smoothing(costs: pd.DataFrame) -> float:
    """Return the γ whose neighbourhood has the least minimum cost.

    Well separated clusters have zero cost over a wide range of γ. The cost of the decisions breaks
    most of those ties, and the middle value of the rest is the safest.
    """
    merit = np.pad(costs["minimum"] + 0.05 * costs["decisions"], 1, mode="edge")
    smoothed = np.convolve(merit, [0.25, 0.5, 0.25], "valid")
    best = costs.index[smoothed <= smoothed.min() + 1e-12]
    return float(best[len(best) // 2])


def _hold_out(history: History, rng: np.random.Generator) -> tuple[History, History]:
    """Return a stream of some clusters' documents, and the history without those clusters.

    The clusters start one after another. If all began together, each first story would meet only
    tiny clusters, which is too easy, and favours a γ several times too large.
    """
    repeated = history.repeated
    held = rng.permutation(repeated)[: min(_MOST_HELD, round(0.6 * len(repeated)))]
    rows, times = [], []
    for turn, label in enumerate(held):
        members = rng.permutation(np.flatnonzero(history.labels == label))[:_MOST_STORIES]
        rows.append(np.sort(members))
        times.append(turn / 2 + np.sort(rng.random(len(members))))
    stream = np.concatenate(rows)[np.argsort(np.concatenate(times))]
    return history.take(stream), history.take(np.flatnonzero(~np.isin(history.labels, held)))
