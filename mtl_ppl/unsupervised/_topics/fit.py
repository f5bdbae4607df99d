"""The result of fitting a topic model, whichever engine ran."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from mtl_ppl.data.columns import Floats, MatrixLike
from mtl_ppl.priors.sites import Dims
from mtl_ppl.results.arviz import MOST_DEFAULT_VALUES, groups_of_run
from mtl_ppl.results.labelled import to_arviz
from mtl_ppl.results.summary import Reported, RunReport
from mtl_ppl.support.limits import require_memory
from mtl_ppl.support.markup import Shown, Summary
from mtl_ppl.support.messages import counted, require_whole
from mtl_ppl.support.saving import require_rows_argument
from mtl_ppl.support.types import Values
from mtl_ppl.unsupervised._counts import Counts, document_labels
from mtl_ppl.unsupervised._observation import mixed, with_values
from mtl_ppl.unsupervised._topics.posterior import TopicPosterior, dims_of
from mtl_ppl.unsupervised._topics.saving import without_documents
from mtl_ppl.unsupervised._topics.state import CorpusTotals, TopicFitState
from mtl_ppl.unsupervised._topics.variational import infer

_MOST_SHOWN = 20
_WORDS_SHOWN = 8


@dataclass(frozen=True, eq=False, repr=False)
class TopicFit(Reported, Shown):
    """A fitted topic model. It is immutable, and its topics are numbered from the most used.

    Estimates are EM's, or posterior means under SVI and NUTS. New counts need the same columns as
    the fitted ones; a frame's are matched by name.
    """

    _state: TopicFitState

    @property
    def topics(self) -> pd.DataFrame:
        """Each topic's word probabilities, topics by words."""
        words = self._state.vocabulary.words.copy()
        return pd.DataFrame(self._posterior.means["topics"], self._topic_index, words, copy=True)

    @property
    def proportions(self) -> pd.DataFrame:
        """The fitted documents' topic proportions. An empty one has the prior's."""
        state = self._state
        if state.totals is not None:
            raise ValueError(
                "This fit was saved without its documents. Use transform(counts), or save the "
                "original fit with rows=True."
            )
        of_empty = self._infer(sparse.csr_array((1, len(state.seen))))
        table = of_empty.repeat(len(state.labels), axis=0)
        table[state.rows] = self._posterior.means["proportions"]
        return pd.DataFrame(table, state.labels.copy(), self._topic_index)

    @property
    def shared(self) -> xr.Dataset:
        """LDA's `concentration`, or the `mean` and `covariance` of the centred log proportions."""
        means = self._posterior.means
        return self._dataset({name: means[name] for name in self._posterior.distribution.dims})

    @property
    def correlations(self) -> pd.DataFrame:
        """The correlations, over documents, of the topics' log proportions less their average.

        Proportions sum to 1, so unrelated topics are at about -1 / (n - 1), not 0. That is all
        that `LDA` can express.
        """
        distribution = self._posterior.distribution
        centring = np.eye(distribution.size) - 1 / distribution.size
        covariance = centring @ distribution.log_covariance(self._posterior.means) @ centring
        sd = np.sqrt(np.diagonal(covariance))
        return pd.DataFrame(covariance / np.outer(sd, sd), self._topic_index, self._topic_index)

    def top_words(self, n: int = 10) -> pd.DataFrame:
        """Return the names of each topic's `n` most probable words, ranks by topics."""
        require_whole("n", n, 1)
        order = np.argsort(-self._posterior.means["topics"], axis=1, kind="stable")[:, :n]
        ranks = pd.RangeIndex(1, order.shape[1] + 1, name="rank")
        return pd.DataFrame(
            self._state.vocabulary.words.to_numpy()[order.T], ranks, self._topic_index
        )

    def transform(self, counts: MatrixLike) -> pd.DataFrame:
        """Return the topic proportions of new documents, with the topics held fixed.

        They are variational under every engine. Words that no fitted document had say nothing
        about topics, and are ignored. A document with no other words gets the prior's
        proportions.
        """
        proportions = self._infer(self._state.vocabulary.read(counts))
        return pd.DataFrame(proportions, document_labels(counts), self._topic_index)

    def perplexity(self, counts: MatrixLike, seed: int = 0) -> float:
        """Return the perplexity of new documents by completion; lower is better.

        Each word goes at random into one of two halves. The first half gives the document's
        proportions, and the second is predicted from them. Give two fits the same seed to
        compare them.
        """
        require_whole("seed", seed, 0)
        matrix = self._state.vocabulary.read(counts)
        held = np.random.default_rng(seed).binomial(matrix.data.astype(np.int64), 0.5)
        if not held.any():
            raise ValueError("counts has too few words to hold any out. Pass more documents.")
        proportions = self._infer(with_values(matrix, matrix.data - held))
        probabilities = mixed(matrix, proportions, self._posterior.means["topics"].T.copy())
        return float(np.exp(-np.average(np.log(probabilities), weights=held)))

    def to_arviz(self, *, seed: int = 0) -> Any:
        """Return the fit for ArviZ, with draws of `topics`, `proportions` and what is `shared`.

        Empty documents are left out. EM's draws are made afresh from `seed`: 1,000, or as many as
        fit in 10 million values. `observed_data` is included up to the same size. A fit that was
        saved without its documents has neither that nor `proportions`.
        """
        require_whole("seed", seed, 0)
        state = self._state
        chains = self._posterior.chains(np.random.default_rng(seed))
        if state.totals is None:
            chains = chains | {"proportions": chains["proportions"][:, :, state.rows.argsort()]}
        posterior = self._dataset(chains, ("chain", "draw"))
        groups = groups_of_run(posterior, state.engine, state.outcome)
        if state.counts is not None and len(state.rows) * len(state.seen) <= MOST_DEFAULT_VALUES:
            counts = state.counts[np.sort(state.rows)].toarray().astype(np.int64)
            groups["observed_data"] = self._dataset({"counts": counts})
        return to_arviz(groups)

    def save(self, path: str | os.PathLike[str], *, rows: bool | None = None) -> None:
        """Write one netCDF file, which `mtl_ppl.load` reads in this release and every later one.

        By default the file holds the topics, and nothing about any one document: with the topics,
        a document's proportions would show which rare words it has. A file that is already there
        is replaced only once the new one is complete.

        Args:
            path: Where to write, such as "topics.nc".
            rows: True stores the documents too, which `proportions` and ArviZ's `observed_data`
                need. False does not, and replaces any topic that is made of one or two documents
                by the average topic. None is False if there is no such topic, and otherwise an
                error.
        """
        # These import HDF5, which a program that saves nothing should not wait for.
        from mtl_ppl.storage.files import write_document  # noqa: PLC0415
        from mtl_ppl.unsupervised._schema import DOCUMENT  # noqa: PLC0415

        require_rows_argument(rows)
        state = self._state
        if rows and state.totals is not None:
            raise ValueError("rows=True needs the documents, and this fit was saved without them.")
        if not rows and state.totals is None:
            state = without_documents(state, self._totals, may_lose=rows is not None)
        write_document(path, DOCUMENT.write(state))

    def _summary(self) -> Summary:
        state = self._state
        totals = self._totals
        sizes = f"{counted(totals.num_documents, 'document')}, {len(state.seen):,} words"
        if totals.num_empty:
            sizes += f"; {counted(totals.num_empty, 'empty document')} left out"
        heading = [state.title, f"Data: {sizes}", *self._report().lines(">=")]
        usage = totals.shares
        top = self.top_words(_WORDS_SHOWN).iloc[:, :_MOST_SHOWN]
        table = pd.DataFrame(
            [(f"{usage[topic]:.1%}", " ".join(map(str, words))) for topic, words in top.items()],
            columns=["share", "words"],
        )
        more = len(usage) - len(table)
        rest = f"... and {more:,} more topics in .top_words()" if more else ""
        return Summary(heading, table, rest, prose="words")

    @property
    def _totals(self) -> CorpusTotals:
        state = self._state
        return state.totals or CorpusTotals(
            num_documents=len(state.labels),
            num_empty=len(state.labels) - len(state.rows),
            shares=np.average(self.proportions, axis=0, weights=state.lengths),
        )

    @property
    def _posterior(self) -> TopicPosterior:
        return self._state.posterior

    @property
    def _topic_index(self) -> pd.Index:
        return pd.RangeIndex(self._posterior.distribution.size, name="topic")

    def _report(self) -> RunReport:
        return RunReport(self._state.engine, self._state.outcome)

    def _infer(self, counts: Counts) -> Floats:
        distribution = self._posterior.distribution
        means = self._posterior.means
        require_memory(
            16 * counts.shape[0] * distribution.size,
            "These proportions",
            "Pass fewer documents at a time.",
        )
        known = with_values(counts, counts.data * self._state.seen[counts.indices]).copy()
        known.eliminate_zeros()
        shared = distribution.from_report(means)
        return distribution.mean(shared, infer(distribution, shared, known, means["topics"]))

    def _dataset(self, values: Values, leading: Dims = ()) -> xr.Dataset:
        dims = dims_of(self._posterior.distribution) | {"counts": ("document", "word")}
        result = xr.Dataset({name: (leading + dims[name], x.copy()) for name, x in values.items()})
        state = self._state
        named = {"word": state.vocabulary.words, "document": state.labels[np.sort(state.rows)]}
        return result.assign_coords(
            {
                dim: named[dim].to_numpy(copy=True) if dim in named else np.arange(size)
                for dim, size in result.sizes.items()
            }
        )
