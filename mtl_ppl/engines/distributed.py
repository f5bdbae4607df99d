"""What must hold before processes fit one model together. Each check fails in all of them."""

import zlib
from typing import Any

import numpy as np
import pandas as pd

from mtl_ppl.data.labels import label_text
from mtl_ppl.data.table import Table
from mtl_ppl.data.tasks import Tasks
from mtl_ppl.likelihoods.base import Classes
from mtl_ppl.runtime.processes import Team
from mtl_ppl.support.messages import listing

# Of each process. Beyond it, the labels with the smallest digests are compared.
_MOST_LABELS = 20_000


def require_one_problem(team: Team, call: Any, tasks: Tasks, classes: Classes) -> None:
    """Refuse processes that would each fit another model, or that share a task."""
    parts = {
        "their model, engine, seed or use of init=. Make the same call in each.": call,
        "their terms. Give each the same columns, and rows of every level of a category.": (
            tasks._reader.terms
        ),
        "what their formula learned from the rows, as scale() and bs() do. Compute such a term "
        "as a column, before the data is shared out.": tasks._reader.learned,
        "the response's classes. Give each rows of every class.": classes,
    }
    digests = team.gather(np.array([zlib.crc32(repr(x).encode()) for x in parts.values()]))
    for (what, part), each in zip(parts.items(), digests.T, strict=True):
        if (each != each[0]).any():
            raise ValueError(f"The processes differ in {what} This one has {part!r:.300}.")
    _require_own_tasks(team, tasks._table)


def _require_own_tasks(team: Team, table: Table) -> None:
    """Refuse a task that has rows in two processes, where it would be fitted as two tasks."""
    if team.size == 1:
        return
    digests = _digests(table.labels)
    # A sorted file that is cut in pieces splits at most the tasks at their ends.
    chosen = np.union1d(np.argsort(digests)[:_MOST_LABELS], table.task[[0, -1]])
    seen, counts = np.unique(team.join(np.unique(digests[chosen])), return_counts=True)
    if (counts > 1).any():
        here = table.labels[np.isin(digests, seen[counts > 1])]
        raise ValueError(
            "Some tasks have rows in more than one process"
            + (f", such as {listing(here, 3)}. " if len(here) else ". ")
            + "Share the data out by task, and give tasks labels that are unique over all of it."
        )


def _digests(labels: pd.Index) -> np.ndarray:
    """Return 52 bits of each label, which a float holds exactly."""
    text = labels.astype(str) if labels.dtype.kind in "iu" else labels.map(label_text)
    return (pd.util.hash_array(text.to_numpy(dtype=object), categorize=False) >> 12).astype(float)
