"""Find the first story of each topic in a stream, by online Dirichlet-process clustering."""

import os
from collections.abc import Hashable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import ColumnLike, MatrixLike, as_column, require_same_order
from mtl_ppl.runtime import backend
from mtl_ppl.support.concurrency import Lock
from mtl_ppl.support.limits import require_memory
from mtl_ppl.support.markup import Shown, Summary
from mtl_ppl.support.messages import (
    counted,
    progress_bar,
    require_choice,
    require_positive,
    require_whole,
)
from mtl_ppl.support.saving import require_rows_argument
from mtl_ppl.unsupervised._counts import Vocabulary, document_labels, read_labels
from mtl_ppl.unsupervised._novelty import history
from mtl_ppl.unsupervised._novelty.arrivals import generate
from mtl_ppl.unsupervised._novelty.clusters import (
    ClusterCounts,
    Rate,
    Rules,
    StreamClusters,
    documents,
)
from mtl_ppl.unsupervised._novelty.saving import counts_to_save
from mtl_ppl.unsupervised._novelty.state import DetectorSettings, DetectorState, Learned
from mtl_ppl.unsupervised._observation import require_room_for_model


@dataclass(frozen=True)
class NoveltyDetector:
    """Cluster documents as they arrive, and say how likely each is to start a new cluster.

    The i-th document joins a cluster in proportion to its size, or a new one in proportion to λ.
    A cluster's word probabilities are Dirichlet(γπ), and are integrated out (Zhang 2006, 9.3).

    Args:
        update: Whether a document goes to its most probable cluster ("hard"), or to each by its
            probability ("soft"). Either way a cluster opens only if that is most probable.
        rate: Whether λ is "fixed", or "variable": a / i + b + c i.
        smoothing: γ, the number of words' worth of π that a cluster starts with. More gives fewer
            clusters. It is a number, or is learned by "evidence" or by "validation", which
            runs the detector on held-out topics. With fewer than four topics of two documents or
            more, nothing can be held out, and the evidence decides.
        memory: About how many of its latest documents a cluster remembers, each as if it had the
            history's mean length. That follows a story's drift, and keeps large clusters and long
            documents from claiming unrelated ones. None keeps every word, as the thesis does.

    Example:
        >>> history = [[5, 4, 0, 0, 0], [4, 6, 0, 0, 0], [0, 0, 7, 0, 0]]
        >>> detector = NoveltyDetector().fit(history, ["flood", "flood", "vote"])
        >>> detector.stream([[0, 0, 0, 9, 0], [0, 0, 0, 0, 8], [0, 0, 0, 7, 0]])["cluster"].tolist()
        [0, 1, 0]
    """

    update: Literal["hard", "soft"] = "hard"
    rate: Literal["fixed", "variable"] = "fixed"
    _: KW_ONLY
    smoothing: Literal["validation", "evidence"] | float = "validation"
    memory: int | None = 12

    def __post_init__(self) -> None:
        require_choice("update", self.update, ("hard", "soft"))
        require_choice("rate", self.rate, ("fixed", "variable"))
        if isinstance(self.smoothing, str):
            require_choice("smoothing", self.smoothing, ("validation", "evidence"))
        else:
            require_positive("smoothing", self.smoothing)
        if self.memory is not None:
            require_whole("memory", self.memory, 2)

    def fit(
        self,
        counts: MatrixLike,
        labels: ColumnLike,
        seed: int = 0,
        *,
        words: Iterable[Hashable] | None = None,
        progress: bool | None = None,
    ) -> "Detector":
        """Learn π, γ and λ, and return a detector that has no clusters yet.

        Args:
            counts: The history, documents by words, in order of arrival: an array, a frame or a
                sparse matrix. Give words that may occur only later a column too.
            labels: Each document's topic. A document with a missing label informs π alone.
            seed: The same seed holds out the same topics for validation.
            words: The columns' names, if `counts` is not a frame.
            progress: Whether to show a progress bar. None shows one if the run is long.
        """
        require_whole("seed", seed, 0)
        require_same_order(counts=counts, labels=labels)
        vocabulary = Vocabulary.learn(counts, words)
        matrix = vocabulary.read(counts)
        (rows,) = np.nonzero(np.diff(matrix.indptr))
        topics = read_labels(as_column(labels, "labels", matrix.shape[0]).iloc[rows], len(rows))
        past = history.History(matrix[rows], topics)
        if topics.max(initial=-1) < 1 or not len(past.repeated):
            raise ValueError(
                "The history needs two topics or more, and two documents on one of them, but "
                f"its labelled documents with words are {(topics >= 0).sum():,} on "
                f"{counted(topics.max(initial=-1) + 1, 'topic')}. labels must name each "
                "document's topic."
            )
        frequencies, smoothing = history.learn_base(past)
        rules = Rules(
            smoothing=smoothing,
            rate=history.learn_rate(topics, self.rate == "variable"),
            soft=self.update == "soft",
            memory=self.memory,
            typical_length=float(past.counts.sum() / len(rows)),
        )
        costs = None
        if not isinstance(self.smoothing, str):
            smoothing = float(self.smoothing)
        elif self.smoothing == "validation" and len(past.repeated) >= history.FEWEST_TO_VALIDATE:
            costs = history.validate(past, rules, seed, progress)
            smoothing = history.best_smoothing(costs)
        rules = rules._replace(smoothing=smoothing)
        learned = Learned(
            settings=DetectorSettings(self.update, self.rate, self.smoothing, self.memory),
            vocabulary=vocabulary,
            frequencies=frequencies,
            rules=rules,
            validation=costs,
        )
        return _new_detector(learned)


class Detector(Shown):
    """A fitted `NoveltyDetector`, and the stream that it has seen so far.

    Unlike a fit, it changes: each call of `stream` goes on from the last.
    """

    def __init__(self, state: DetectorState) -> None:
        learned = self._learned = state.learned
        self._num_seen = state.num_seen
        self._clusters = StreamClusters(learned.frequencies, learned.rules, state.clusters)
        self._lock = Lock()

    @property
    def frequencies(self) -> pd.Series:
        """π, the word probabilities that a new cluster is expected to have."""
        learned = self._learned
        return pd.Series(learned.frequencies, learned.vocabulary.words.copy(), copy=True)

    @property
    def smoothing(self) -> float:
        """γ, the number of words' worth of π that a cluster starts with."""
        return self._learned.rules.smoothing

    @property
    def rate(self) -> Rate:
        """The `a`, `b` and `c` of λ = a / i + b + c i. A fixed rate is `b`."""
        return self._learned.rules.rate

    @property
    def validation(self) -> pd.DataFrame | None:
        """If γ was validated, each value's mean `minimum` cost, and that of its `decisions`."""
        costs = self._learned.validation
        return None if costs is None else costs.copy()

    @property
    def sizes(self) -> pd.Series:
        """The number of documents in each cluster, which soft updates make fractional."""
        with self._lock:
            sizes = pd.Series(self._clusters.sizes, copy=True).rename_axis("cluster")
        # A cluster that a file left out is empty, so that the others keep their numbers.
        return sizes if sizes.all() else sizes[sizes > 0]

    def stream(self, counts: MatrixLike, *, progress: bool | None = None) -> pd.DataFrame:
        """Take the next documents in, and return each one's `cluster` and `novelty`.

        Clusters are numbered as they open. Novelty is the log probability that the document
        starts a new one, so it is at most 0. An empty document joins none, has cluster -1 and
        the prior's novelty, and changes nothing. Rows keep a frame's index, or else are numbered
        through the whole stream.
        """
        matrix = self._learned.vocabulary.read(counts)
        clusters = np.zeros(matrix.shape[0], np.int64)
        novelty = np.zeros(matrix.shape[0])
        with self._lock, progress_bar("Stream", len(novelty), progress, "document") as bar:
            index = document_labels(counts, self._num_seen)
            for row, document in enumerate(documents(matrix)):
                clusters[row], novelty[row] = self._clusters.add(document)
                self._num_seen += 1
                bar.update()
        return pd.DataFrame({"cluster": clusters, "novelty": novelty}, index)

    def probabilities(self, counts: MatrixLike) -> pd.DataFrame:
        """Return the probability of each cluster and of a "new" one, were each document next.

        The detector does not take them in.
        """
        matrix = self._learned.vocabulary.read(counts)
        with self._lock:
            numbers = self.sizes.index
            columns = pd.Index([*numbers, "new"], name="cluster")
            require_memory(matrix.shape[0] * len(columns), "This table", "Pass fewer documents.")
            table = np.zeros((matrix.shape[0], len(columns)))
            shown = np.append(numbers, -1)
            for row, document in enumerate(documents(matrix)):
                table[row] = np.exp(self._clusters.log_probabilities(document)[shown])
        return pd.DataFrame(table, document_labels(counts), columns)

    def restarted(self) -> "Detector":
        """Return a detector with the same π, γ and λ that has seen no stream."""
        return _new_detector(self._learned)

    def __call__(self, counts: MatrixLike, observed: bool = True) -> None:
        """Run the NumPyro model of a whole stream, with the sites `cluster` and `counts`.

        With `observed=False` only the documents' lengths are used, so `Predictive` simulates a
        stream. The model is dense, and meant for hundreds of documents.
        """
        matrix = self._learned.vocabulary.read(counts)
        require_room_for_model(*matrix.shape)
        backend.require_usable()
        with backend.NUMPYRO_LOCK:
            generate(self._learned.frequencies, self._learned.rules, matrix, observed)

    def save(self, path: str | os.PathLike[str], *, rows: bool | None = None) -> None:
        """Write one netCDF file, which `mtl_ppl.load` reads in this release and every later one.

        The loaded detector goes on from this point of the stream. The file holds each cluster's
        word counts, which give away the documents of a cluster that has only one or two. A file
        that is already there is replaced only once the new one is complete.

        Args:
            path: Where to write, such as "detector.nc".
            rows: True stores every cluster. False leaves out those of one or two documents, so
                their next story counts as new; the others then keep their numbers, and their
                counts are rounded. None is False if that leaves out no cluster, and otherwise an
                error.
        """
        # These import HDF5, which a program that saves nothing should not wait for.
        from mtl_ppl.storage.files import write_document  # noqa: PLC0415
        from mtl_ppl.unsupervised._schema import DOCUMENT  # noqa: PLC0415

        require_rows_argument(rows)
        with self._lock:
            num_seen, clusters = self._num_seen, self._clusters.counts()
        state = DetectorState(self._learned, num_seen, counts_to_save(clusters, rows))
        write_document(path, DOCUMENT.write(state))

    def _summary(self) -> Summary:
        learned = self._learned
        settings = NoveltyDetector(**learned.settings._asdict())
        source = "by evidence" if isinstance(settings.smoothing, str) else "as given"
        if learned.validation is not None:
            source = "by validation"
        rate = f"{self.rate.b:.4g}"
        if settings.rate == "variable":
            rate = f"{self.rate.a:.4g} / i + {rate} + {self.rate.c:.4g} i"
        words = counted(len(learned.frequencies), "word")
        with self._lock:
            seen, clusters = (
                counted(self._num_seen, "document"),
                counted(len(self.sizes), "cluster"),
            )
        return Summary(
            [
                repr(settings),
                f"Learned: {words}; smoothing {self.smoothing:.4g} {source}; rate {rate}",
                f"Stream: {seen} in {clusters}",
            ]
        )


def _new_detector(learned: Learned) -> Detector:
    """Return a detector that has seen no stream."""
    return Detector(DetectorState(learned, 0, ClusterCounts.empty(len(learned.frequencies))))
