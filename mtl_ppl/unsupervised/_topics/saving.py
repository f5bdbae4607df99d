"""Prepare a topic fit for a file from which no document can be worked out."""

from dataclasses import replace

import numpy as np
import pandas as pd

from mtl_ppl.support.messages import counted, listing
from mtl_ppl.support.saving import FEWEST_ROWS, must_choose
from mtl_ppl.unsupervised._topics.state import CorpusTotals, TopicFitState

# A topic gives documents away if so much of it comes from them, and it has so much of one.
_SHARE_OF_TOPIC = 0.9
_SHARE_OF_DOCUMENT = 0.5


def without_documents(state: TopicFitState, totals: CorpusTotals, may_lose: bool) -> TopicFitState:
    """Return the state with these totals in place of everything that belongs to a document.

    A topic that is little more than one or two documents is replaced by the average topic if
    `may_lose`, and is otherwise an error.
    """
    proportions = state.posterior.means["proportions"]
    assigned = proportions * state.lengths[state.rows, None]
    leading = np.argsort(-assigned, axis=0)[: FEWEST_ROWS - 1]
    of_leading = np.take_along_axis(assigned, leading, axis=0).sum(axis=0)
    is_held = np.take_along_axis(proportions, leading, axis=0) >= _SHARE_OF_DOCUMENT
    exposed = (of_leading >= _SHARE_OF_TOPIC * assigned.sum(axis=0)) & is_held.any(axis=0)
    if exposed.any() and not may_lose:
        raise must_choose(
            f"A file would give documents away, because {counted(exposed.sum(), 'topic')} "
            f"({listing(np.flatnonzero(exposed))}) can be traced to only one or two of them.",
            "replace each such topic by the average one",
        )
    seen = state.seen
    if exposed.any() and state.counts is not None:
        # The words that only those documents have would otherwise stand out.
        others = np.delete(state.rows, leading[is_held & exposed])
        seen = state.counts[others].sum(axis=0) > 0
    return replace(
        state,
        posterior=state.posterior.without_documents(exposed),
        labels=pd.RangeIndex(0),
        rows=state.rows[:0],
        lengths=state.lengths[:0],
        seen=seen,
        counts=None,
        totals=totals,
    )
