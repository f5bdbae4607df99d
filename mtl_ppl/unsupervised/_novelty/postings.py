"""For each word, the clusters that have it and their counts: an inverted index that can grow."""

from typing import NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices

_LEAST_SCALE = 1e-100


class WordEntries(NamedTuple):
    """The entries of some words, word after word."""

    owner: Indices  # which of those words
    places: Indices
    clusters: Indices
    counts: Floats


class Postings:
    """Each word owns a stretch of two long arrays, and moves to one twice as long when it is full.

    So a document's entries are read with a few array operations, and memory is proportional to the
    pairs of a word and a cluster that have met, not to words times clusters. Counts are stored in
    units of a scale per cluster, so that fading a cluster touches none of them.
    """

    def __init__(self, num_words: int) -> None:
        self._starts, self._sizes, self._room = np.zeros((3, num_words), np.intp)
        self._clusters, self._counts, self._end = np.zeros(0, np.intp), np.zeros(0), 0
        self._scales = np.ones(0)

    def find(self, words: Indices) -> WordEntries:
        owner, places = _stretches(self._starts[words], self._sizes[words])
        clusters = self._clusters[places]
        return WordEntries(owner, places, clusters, self._counts[places] * self._scales[clusters])

    def fade(self, factors: Floats) -> None:
        """Multiply each cluster's counts by its factor. One more factor opens a cluster."""
        self._scales = factors * np.append(self._scales, 1)[: len(factors)]
        if self._scales.min() < _LEAST_SCALE:
            self._counts *= self._scales[self._clusters]
            self._scales[:] = 1

    def add(self, words: Indices, counts: Floats, shares: Floats, found: WordEntries) -> None:
        """Give each cluster its share of the counts of these words, which were just `found`."""
        takes, shares = shares > 0, shares / self._scales
        (takers,), (hit,) = np.nonzero(takes), np.nonzero(takes[found.clusters])
        owner, clusters = found.owner[hit], found.clusters[hit]
        self._counts[found.places[hit]] += shares[clusters] * counts[owner]

        absent = np.ones((len(words), len(takers)), bool)
        absent[owner, np.searchsorted(takers, clusters)] = False
        sizes, more = self._sizes[words], absent.sum(axis=1)
        self._make_room(words, sizes + more)
        owner, places = _stretches(self._starts[words] + sizes, more)
        clusters = takers[absent.nonzero()[1]]
        self._clusters[places], self._counts[places] = clusters, shares[clusters] * counts[owner]
        self._sizes[words] += more

    def _make_room(self, words: Indices, needed: Indices) -> None:
        full = needed > self._room[words]
        if not full.any():
            return
        words, room = words[full], 2 * needed[full]
        ends = self._end + room.cumsum()
        if ends[-1] > len(self._counts):
            spare = (0, 2 * ends[-1] - len(self._counts))
            self._clusters, self._counts = (
                np.pad(self._clusters, spare),
                np.pad(self._counts, spare),
            )
        old, new = (
            _stretches(x, self._sizes[words])[1] for x in (self._starts[words], ends - room)
        )
        self._clusters[new], self._counts[new] = self._clusters[old], self._counts[old]
        self._starts[words], self._room[words], self._end = ends - room, room, ends[-1]


def _stretches(starts: Indices, sizes: Indices) -> tuple[Indices, Indices]:
    """Return, for every place in these stretches, which stretch it is in and where it is."""
    owner = np.arange(len(sizes)).repeat(sizes)
    return owner, np.arange(len(owner)) + (starts + sizes - sizes.cumsum()).repeat(sizes)
