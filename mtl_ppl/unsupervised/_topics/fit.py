"""The result of fitting a topic model, whichever engine ran."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Mask
from mtl_ppl.engines.base import Engine
from mtl_ppl.posteriors.outcome import Outcome
from mtl_ppl.priors.base import Values
from mtl_ppl.priors.sites import Dims
from mtl_ppl.results.arviz import SMALL, groups_of_run
from mtl_ppl.results.labelled import to_arviz
from mtl_ppl.results.summary import Reported, RunReport
from mtl_ppl.support.limits import require_memory
from mtl_ppl.support.markup import Shown, Summary
from mtl_ppl.support.messages import counted, require_whole
from mtl_ppl.support.saving import Savable
from mtl_ppl.unsupervised._counts import Counts, Vocabulary, document_labels
from mtl_ppl.unsupervised._observation import mixed, with_values
from mtl_ppl.unsupervised._topics.posterior import TopicPosterior, dims_of
from mtl_ppl.unsupervised._topics.variational import infer

_MOST_SHOWN, _WORDS_SHOWN = 20, 8


@dataclass(frozen=True, eq=False, repr=False)
class TopicFit(Reported, Savable, Shown):
    """A fitted topic model. It is immutable, and its topics are numbered from the most used.

    Estimates are EM's, or posterior means under SVI and NUTS. New counts need the same columns as
    the fitted ones; a frame's are matched by name.
    """

    _title: str
    _engine: Engine
    _vocabulary: Vocabulary
    _posterior: TopicPosterior
    _outcome: Outcome
    _labels: pd.Index
    _rows: Indices  # where the posterior's documents are among those given
    _lengths: Floats
    _seen: Mask  # the words that some document had
    _counts: Counts | None  # None if a file left them out

    @property
    def topics(self) -> pd.DataFrame:
        """Each topic's word probabilities, topics by words."""
        topics, words = self._posterior.means["topics"], self._vocabulary.words
        return pd.DataFrame(topics, self._numbers, words.copy(), copy=True)

    @property
    def proportions(self) -> pd.DataFrame:
        """The fitted documents' topic proportions. An empty one has the prior's."""
        table = self._infer(sparse.csr_array((1, len(self._seen)))).repeat(
            len(self._labels), axis=0
        )
        table[self._rows] = self._posterior.means["proportions"]
        return pd.DataFrame(table, self._labels.copy(), self._numbers)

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
        return pd.DataFrame(covariance / np.outer(sd, sd), self._numbers, self._numbers)

    def top_words(self, n: int = 10) -> pd.DataFrame:
        """Return the names of each topic's `n` most probable words, ranks by topics."""
        require_whole("n", n, 1)
        order = np.argsort(-self._posterior.means["topics"], axis=1, kind="stable")[:, :n]
        ranks = pd.RangeIndex(1, order.shape[1] + 1, name="rank")
        return pd.DataFrame(self._vocabulary.words.to_numpy()[order.T], ranks, self._numbers)

    def transform(self, counts: Any) -> pd.DataFrame:
        """Return the topic proportions of new documents, with the topics held.

        They are variational under every engine. Words that no fitted document had say nothing
        about topics, and are passed over. A document with no other words gets the prior's
        proportions.
        """
        proportions = self._infer(self._vocabulary.read(counts))
        return pd.DataFrame(proportions, document_labels(counts), self._numbers)

    def perplexity(self, counts: Any, seed: int = 0) -> float:
        """Return the perplexity of new documents by completion; lower is better.

        Each word falls by a fair coin into the half that gives the document's proportions, or the
        half that is predicted from them. Give two fits the same seed to compare them.
        """
        require_whole("seed", seed, 0)
        matrix = self._vocabulary.read(counts)
        held = np.random.default_rng(seed).binomial(matrix.data.astype(np.int64), 0.5)
        if not held.any():
            raise ValueError("counts has too few words to hold any out. Pass more documents.")
        proportions = self._infer(with_values(matrix, matrix.data - held))
        probabilities = mixed(matrix, proportions, self._posterior.means["topics"].T.copy())
        return float(np.exp(-np.average(np.log(probabilities), weights=held)))

    def to_arviz(self, *, seed: int = 0) -> Any:
        """Return the fit for ArviZ, with draws of `topics`, `proportions` and what is `shared`.

        Empty documents are left out. EM's draws are made afresh from `seed`: 1,000, or as many as
        fit in 10 million values. `observed_data` is included up to the same size.
        """
        require_whole("seed", seed, 0)
        chains, as_given = self._posterior.chains(np.random.default_rng(seed)), self._rows.argsort()
        chains = chains | {"proportions": chains["proportions"][:, :, as_given]}
        posterior = self._dataset(chains, ("chain", "draw"))
        groups = groups_of_run(posterior, self._engine, self._outcome)
        if self._counts is not None and len(self._rows) * len(self._seen) <= SMALL:
            counts = self._counts[np.sort(self._rows)].toarray().astype(np.int64)
            groups["observed_data"] = self._dataset({"counts": counts})
        return to_arviz(groups)

    def _summary(self) -> Summary:
        sizes = f"{counted(len(self._labels), 'document')}, {len(self._seen):,} words"
        if empty := len(self._labels) - len(self._rows):
            sizes += f"; {counted(empty, 'empty document')} left out"
        heading = [self._title, f"Data: {sizes}", *self._report().lines(">=")]
        shares = np.average(self.proportions, axis=0, weights=self._lengths)
        top = self.top_words(_WORDS_SHOWN).iloc[:, :_MOST_SHOWN]
        table = pd.DataFrame(
            [(f"{shares[topic]:.1%}", " ".join(map(str, words))) for topic, words in top.items()],
            columns=["share", "words"],
        )
        more = len(shares) - len(table)
        rest = f"... and {more:,} more topics in .top_words()" if more else ""
        return Summary(heading, table, rest, prose="words")

    @property
    def _numbers(self) -> pd.Index:
        return pd.RangeIndex(self._posterior.distribution.size, name="topic")

    def _report(self) -> RunReport:
        return RunReport(self._engine, self._outcome)

    def _to_save(self, rows: bool) -> "TopicFit":
        if rows and self._counts is None:
            raise ValueError("rows=True needs the counts, and this fit was saved without them.")
        return self if rows else replace(self, _counts=None)

    def _infer(self, counts: Counts) -> Floats:
        distribution, means = self._posterior.distribution, self._posterior.means
        require_memory(
            16 * counts.shape[0] * distribution.size,
            "These proportions",
            "Pass fewer documents at a time.",
        )
        known = with_values(counts, counts.data * self._seen[counts.indices]).copy()
        known.eliminate_zeros()
        shared = distribution.from_report(means)
        return distribution.mean(shared, infer(distribution, shared, known, means["topics"]))

    def _dataset(self, values: Values, leading: Dims = ()) -> xr.Dataset:
        dims = dims_of(self._posterior.distribution) | {"counts": ("document", "word")}
        result = xr.Dataset({name: (leading + dims[name], x.copy()) for name, x in values.items()})
        named = {"word": self._vocabulary.words, "document": self._labels[np.sort(self._rows)]}
        return result.assign_coords(
            {
                dim: named[dim].to_numpy(copy=True) if dim in named else np.arange(size)
                for dim, size in result.sizes.items()
            }
        )
