"""Dirichlet-multinomial clusters that grow one document at a time (Zhang 2006, 9.3.1)."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.unsupervised._counts import Counts
from mtl_ppl.unsupervised._novelty.postings import Postings, WordEntries

# A soft update skips smaller shares, or every cluster would soon list every word.
_LEAST_SHARE = 1e-12


class Rate(NamedTuple):
    """The weight of a new cluster at the i-th document: λ = a / i + b + c i."""

    a: float
    b: float
    c: float

    def at(self, position: Any) -> Any:
        return self.a / position + self.b + self.c * position


class Rules(NamedTuple):
    """Everything that governs a stream, but for π."""

    smoothing: float  # γ
    rate: Rate
    soft: bool  # whether a document is shared among the clusters by their probabilities
    memory: int | None
    typical_length: float

    @property
    def retention(self) -> float:
        """The share of its counts that a cluster keeps when it takes a whole document."""
        return 1.0 if self.memory is None else 1 - 1 / self.memory

    def weight(self, length: Any) -> Any:
        """Return what each word of a document this long adds to a cluster's counts."""
        return 1.0 if self.memory is None else self.typical_length / length


class Document(NamedTuple):
    words: Indices  # those that occur once come first
    counts: Floats
    num_once: int


def documents(counts: Counts) -> Iterator[Document]:
    for start, end in zip(counts.indptr[:-1], counts.indptr[1:], strict=True):
        repeated = counts.data[start:end] != 1
        order = start + np.argsort(repeated, kind="stable")
        yield Document(counts.indices[order], counts.data[order], len(order) - repeated.sum())


class StreamClusters:
    """The state of one stream. The frequencies π may leave out words that it will not meet."""

    def __init__(self, frequencies: Floats, rules: Rules) -> None:
        self._base, self._rules = rules.smoothing * frequencies, rules
        self._postings = Postings(len(frequencies))
        self.sizes = np.zeros(0)  # in documents
        self._lengths = np.zeros(0)  # in words
        self._num_added = 0

    def log_probabilities(self, document: Document) -> Floats:
        """Return the log probability of each cluster, and last of a new one."""
        return self._log_probabilities(document, self._postings.find(document.words))

    def add(self, document: Document) -> tuple[int, float]:
        """Take a document in; return its cluster, or -1 if it is empty, and log p(new)."""
        found = self._postings.find(document.words)
        log_probabilities = self._log_probabilities(document, found)
        if not len(document.words):
            return -1, log_probabilities[-1]
        best = int(log_probabilities.argmax())
        if best == len(self.sizes):
            self.sizes, self._lengths = np.append(self.sizes, 0), np.append(self._lengths, 0)
        if self._rules.soft:
            shares = np.exp(log_probabilities[: len(self.sizes)])
            shares[shares < _LEAST_SHARE] = 0
        else:
            shares = np.zeros(len(self.sizes))
            shares[best] = 1
        kept = self._rules.retention**shares
        counts = document.counts * self._rules.weight(document.counts.sum())
        self._postings.fade(kept)
        self._postings.add(document.words, counts, shares, found)
        self.sizes += shares
        self._lengths = kept * self._lengths + shares * counts.sum()
        self._num_added += 1
        return best, log_probabilities[-1]

    def _log_probabilities(self, document: Document, found: WordEntries) -> Floats:
        """Compare each cluster with a new one, from which it differs only in the words it has."""
        words, counts, num_once = document
        base, length, smoothing = self._base[words], counts.sum(), self._rules.smoothing
        gains = base[found.owner] + found.counts
        # Γ(x + 1) / Γ(x) is x, and most words occur once.
        cut = np.searchsorted(found.owner, num_once)
        np.log(gains[:cut], out=gains[:cut])
        gains[cut:] = _log_rising(gains[cut:], counts[found.owner[cut:]])
        gains -= _log_rising(base, counts)[found.owner]

        odds = np.zeros(len(self.sizes) + 1)
        odds[:-1] = (
            np.bincount(found.clusters, gains, len(self.sizes))
            + _log_rising(smoothing, length)
            - _log_rising(smoothing + self._lengths, length)
            + np.log(self.sizes / self._rules.rate.at(self._num_added + 1))
        )
        odds -= odds[best := odds.argmax()]
        others = np.exp(odds)
        others[best] = 0
        # log1p keeps apart the documents that are all but certainly new.
        return odds - np.log1p(others.sum())


def _log_rising(start: Floats | float, count: Floats) -> Floats:
    return gammaln(start + count) - gammaln(start)
