"""Dirichlet-multinomial clusters that grow one document at a time (Zhang 2006, 9.3.1)."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from jax import Array
from scipy import sparse
from scipy.special import gammaln

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.support.types import AnyArray
from mtl_ppl.unsupervised._counts import Counts
from mtl_ppl.unsupervised._novelty.postings import Postings, WordEntries

# A soft update skips smaller responsibilities, or every cluster would soon list every word.
_LEAST_RESPONSIBILITY = 1e-12

Position = TypeVar("Position", float, Floats, Array)


class Rate(NamedTuple):
    """The weight of a new cluster at the i-th document: λ = a / i + b + c i."""

    a: float
    b: float
    c: float

    def at(self, position: Position) -> Position:
        return self.a / position + self.b + self.c * position


class Rules(NamedTuple):
    """The parameters of a stream's model, other than the word frequencies π."""

    smoothing: float  # γ
    rate: Rate
    soft: bool  # whether a document is shared among the clusters by their probabilities
    memory: int | None  # about how many of its latest documents a cluster remembers
    typical_length: float  # the mean number of words in the history's documents

    @property
    def retention(self) -> float:
        """The fraction of its counts that a cluster keeps when it takes a whole document."""
        return 1.0 if self.memory is None else 1 - 1 / self.memory

    def weight(self, length: AnyArray | float) -> AnyArray | float:
        """Return what each word of a document this long adds to a cluster's counts."""
        return 1.0 if self.memory is None else self.typical_length / length


class Document(NamedTuple):
    """The distinct words of one document, and their counts."""

    words: Indices  # those that occur once come first
    counts: Floats
    num_once: int


def documents(counts: Counts) -> Iterator[Document]:
    """Return the rows of the counts, one at a time."""
    for start, end in zip(counts.indptr[:-1], counts.indptr[1:], strict=True):
        repeated = counts.data[start:end] != 1
        order = start + np.argsort(repeated, kind="stable")
        yield Document(counts.indices[order], counts.data[order], len(order) - repeated.sum())


class ClusterCounts(NamedTuple):
    """The sufficient statistics of the documents that a stream has had so far."""

    sizes: Floats  # of each cluster, in documents
    lengths: Floats  # of each cluster, in words
    num_added: int  # the documents that were not empty
    word_counts: sparse.csr_array  # words by clusters, in units of each cluster's scale
    scales: Floats

    @classmethod
    def empty(cls, num_words: int) -> "ClusterCounts":
        """Return the statistics of a stream that has not begun."""
        return cls(
            sizes=np.zeros(0),
            lengths=np.zeros(0),
            num_added=0,
            word_counts=sparse.csr_array((num_words, 0)),
            scales=np.ones(0),
        )


class StreamClusters:
    """The clusters of one stream. The frequencies π may leave out words that it will not meet."""

    def __init__(
        self, frequencies: Floats, rules: Rules, start: ClusterCounts | None = None
    ) -> None:
        start = start or ClusterCounts.empty(len(frequencies))
        self._base = rules.smoothing * frequencies
        self._rules = rules
        self._postings = Postings(start.word_counts, start.scales)
        self.sizes = start.sizes.copy()
        self._lengths = start.lengths.copy()
        self._num_added = start.num_added

    def counts(self) -> ClusterCounts:
        """Return a copy of the statistics, from which another stream can go on."""
        return ClusterCounts(
            sizes=self.sizes.copy(),
            lengths=self._lengths.copy(),
            num_added=self._num_added,
            word_counts=self._postings.matrix(),
            scales=self._postings.scales.copy(),
        )

    def log_probabilities(self, document: Document) -> Floats:
        """Return the log probability of each cluster, and last of a new one."""
        return self._log_probabilities(document, self._postings.find(document.words))

    def add(self, document: Document) -> tuple[int, float]:
        """Take a document in; return its cluster, or -1 if it is empty, and log p(new)."""
        entries = self._postings.find(document.words)
        log_probabilities = self._log_probabilities(document, entries)
        if not len(document.words):
            return -1, log_probabilities[-1]
        best = int(log_probabilities.argmax())
        if best == len(self.sizes):
            self.sizes = np.append(self.sizes, 0)
            self._lengths = np.append(self._lengths, 0)
        if self._rules.soft:
            responsibilities = np.exp(log_probabilities[: len(self.sizes)])
            responsibilities[responsibilities < _LEAST_RESPONSIBILITY] = 0
        else:
            responsibilities = np.zeros(len(self.sizes))
            responsibilities[best] = 1
        retained = self._rules.retention**responsibilities
        counts = document.counts * self._rules.weight(document.counts.sum())
        self._postings.discount(retained)
        self._postings.add(document.words, counts, responsibilities, entries)
        self.sizes += responsibilities
        self._lengths = retained * self._lengths + responsibilities * counts.sum()
        self._num_added += 1
        return best, log_probabilities[-1]

    def _log_probabilities(self, document: Document, entries: WordEntries) -> Floats:
        """Compare each cluster with a new one, from which it differs only in the words it has."""
        counts = document.counts
        base = self._base[document.words]
        length = counts.sum()
        smoothing = self._rules.smoothing
        gains = base[entries.word] + entries.counts
        # Γ(x + 1) / Γ(x) is x, and most words occur once.
        cut = np.searchsorted(entries.word, document.num_once)
        np.log(gains[:cut], out=gains[:cut])
        gains[cut:] = _log_rising(gains[cut:], counts[entries.word[cut:]])
        gains -= _log_rising(base, counts)[entries.word]

        with np.errstate(divide="ignore"):  # a cluster that a file left out is empty
            prior_odds = np.log(self.sizes / self._rules.rate.at(self._num_added + 1))
        odds = np.zeros(len(self.sizes) + 1)
        odds[:-1] = (
            np.bincount(entries.clusters, gains, len(self.sizes))
            + _log_rising(smoothing, length)
            - _log_rising(smoothing + self._lengths, length)
            + prior_odds
        )
        best = odds.argmax()
        odds -= odds[best]
        others = np.exp(odds)
        others[best] = 0
        # log1p keeps the order of documents whose probability of being new rounds to 1.
        return odds - np.log1p(others.sum())


def _log_rising(start: Floats | float, count: Floats) -> Floats:
    """Return the logarithm of the rising factorial."""
    return gammaln(start + count) - gammaln(start)
