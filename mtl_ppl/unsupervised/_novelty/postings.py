"""For each word, the clusters that have it and their counts: an inverted index that can grow."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices

_LEAST_SCALE = 1e-100


class WordEntries(NamedTuple):
    """The entries of some words, word after word."""

    word: Indices  # each entry's word, as a position among those that were looked up
    places: Indices  # in the index's arrays
    clusters: Indices
    counts: Floats


class Postings:
    """Each word has a range of two long arrays, and moves to one twice as long when it is full.

    So a document's entries are read with a few array operations, and memory is proportional to the
    pairs of a word and a cluster that have met, not to words times clusters. Counts are stored in
    units of a scale per cluster, so that discounting a cluster changes one number.
    """

    def __init__(self, matrix: sparse.csr_array, scales: Floats) -> None:
        """Start from the counts of words by clusters, in units of these scales."""
        self._starts = matrix.indptr[:-1].astype(np.intp)
        self._sizes = np.diff(matrix.indptr).astype(np.intp)
        self._capacities = self._sizes.copy()
        self._clusters = matrix.indices.astype(np.intp)
        self._counts = matrix.data.astype(float)
        self._end = len(self._counts)
        self.scales = scales.copy()

    def matrix(self) -> sparse.csr_array:
        """Return the counts of words by clusters, in units of `scales`."""
        _, places = _ranges(self._starts, self._sizes)
        entries = self._counts[places], self._clusters[places], np.append(0, self._sizes.cumsum())
        return sparse.csr_array(entries, (len(self._sizes), len(self.scales)))

    def find(self, words: Indices) -> WordEntries:
        """Return every entry of these words."""
        word, places = _ranges(self._starts[words], self._sizes[words])
        clusters = self._clusters[places]
        return WordEntries(word, places, clusters, self._counts[places] * self.scales[clusters])

    def discount(self, factors: Floats) -> None:
        """Multiply each cluster's counts by its factor. One more factor opens a cluster."""
        self.scales = factors * np.append(self.scales, 1)[: len(factors)]
        if self.scales.min() < _LEAST_SCALE:
            self._counts *= self.scales[self._clusters]
            self.scales[:] = 1

    def add(
        self, words: Indices, counts: Floats, responsibilities: Floats, entries: WordEntries
    ) -> None:
        """Add a document's counts to each cluster, times the cluster's responsibility.

        `entries` is what `find` has just returned for these words.
        """
        receives = responsibilities > 0
        weights = responsibilities / self.scales
        receivers = np.flatnonzero(receives)
        existing = np.flatnonzero(receives[entries.clusters])
        word = entries.word[existing]
        clusters = entries.clusters[existing]
        self._counts[entries.places[existing]] += weights[clusters] * counts[word]

        is_new = np.ones((len(words), len(receivers)), bool)
        is_new[word, np.searchsorted(receivers, clusters)] = False
        sizes = self._sizes[words]
        num_new = is_new.sum(axis=1)
        self._make_room(words, sizes + num_new)
        word, places = _ranges(self._starts[words] + sizes, num_new)
        clusters = receivers[is_new.nonzero()[1]]
        self._clusters[places] = clusters
        self._counts[places] = weights[clusters] * counts[word]
        self._sizes[words] += num_new

    def _make_room(self, words: Indices, needed: Indices) -> None:
        is_full = needed > self._capacities[words]
        if not is_full.any():
            return
        words = words[is_full]
        capacities = 2 * needed[is_full]
        ends = self._end + capacities.cumsum()
        if ends[-1] > len(self._counts):
            padding = (0, 2 * ends[-1] - len(self._counts))
            self._clusters = np.pad(self._clusters, padding)
            self._counts = np.pad(self._counts, padding)
        _, old = _ranges(self._starts[words], self._sizes[words])
        _, new = _ranges(ends - capacities, self._sizes[words])
        self._clusters[new] = self._clusters[old]
        self._counts[new] = self._counts[old]
        self._starts[words] = ends - capacities
        self._capacities[words] = capacities
        self._end = ends[-1]


def _ranges(starts: Indices, sizes: Indices) -> tuple[Indices, Indices]:
    """Return, for every place in these ranges, which range it is in and where it is."""
    which = np.arange(len(sizes)).repeat(sizes)
    return which, np.arange(len(which)) + (starts + sizes - sizes.cumsum()).repeat(sizes)
