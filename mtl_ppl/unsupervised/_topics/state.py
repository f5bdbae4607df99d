"""What a `TopicFit` holds."""

from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Mask
from mtl_ppl.engines.base import Engine
from mtl_ppl.posteriors.outcome import Outcome
from mtl_ppl.unsupervised._counts import Counts, Vocabulary
from mtl_ppl.unsupervised._topics.posterior import TopicPosterior


class CorpusTotals(NamedTuple):
    """What a printed fit says of its documents."""

    num_documents: int
    num_empty: int
    shares: Floats  # each topic's fraction of all the words


@dataclass(frozen=True, eq=False)
class TopicFitState:
    """The contents of a topic fit. `TopicFit` is what users see of it."""

    title: str  # the model, as it prints
    engine: Engine
    vocabulary: Vocabulary
    posterior: TopicPosterior
    outcome: Outcome
    labels: pd.Index  # of all the documents, empty ones included
    rows: Indices  # the position among those of each of the posterior's documents
    lengths: Floats  # of all the documents, in words
    seen: Mask  # the words that some document had
    counts: Counts | None  # None if the fit was saved without them
    # Set if a file left the documents out. The arrays that have an entry for each are then empty.
    totals: CorpusTotals | None = None
