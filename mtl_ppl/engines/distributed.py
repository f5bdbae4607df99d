"""What must hold before processes fit one model together. Each check fails in all of them."""

import zlib

import numpy as np
import pandas as pd

from mtl_ppl.data.labels import label_text
from mtl_ppl.data.table import Table
from mtl_ppl.data.tasks import TaskData
from mtl_ppl.engines.base import Engine
from mtl_ppl.likelihoods.base import Classes
from mtl_ppl.priors.base import FeaturePrior, Prior
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.support.messages import listing

# Of each process. Beyond it, the labels with the smallest digests are compared.
_MOST_LABELS = 20_000


def require_distributable(prior: Prior, engine: Engine) -> None:
    """Refuse what processes cannot fit together, as far as that shows without the data."""
    if not engine.distributes:
        raise ValueError(f"distributed=True needs EM(), and the engine is {engine.name}.")
    if isinstance(prior, FeaturePrior):
        raise ValueError(
            f"{prior} learns its features from the rows, and each process would learn others, so "
            "distributed=True is refused. Fit it in one process."
        )


def require_one_problem(
    processes: ProcessGroup, call: object, data: TaskData, classes: Classes
) -> None:
    """Refuse processes that would each fit another model, or that share a task."""
    aspects = {
        "their model, engine, seed or use of init=. Make the same call in each.": call,
        "their terms. Give each the same columns, and rows of every level of a category.": (
            data.reader.terms
        ),
        "what their formula learned from the rows, as scale() and bs() do. Compute such a term "
        "as a column, before the data is shared out.": data.reader.learned,
        "the response's classes. Give each rows of every class.": classes,
    }
    digests = processes.gather(np.array([zlib.crc32(repr(x).encode()) for x in aspects.values()]))
    for (what, aspect), each in zip(aspects.items(), digests.T, strict=True):
        if (each != each[0]).any():
            raise ValueError(f"The processes differ in {what} This one has {aspect!r:.300}.")
    _require_own_tasks(processes, data.table)


def _require_own_tasks(processes: ProcessGroup, table: Table) -> None:
    """Refuse a task that has rows in two processes, where it would be fitted as two tasks."""
    if processes.size == 1:
        return
    digests = _digests(table.labels)
    # A sorted file that is cut in pieces splits at most the tasks at their ends.
    chosen = np.union1d(np.argsort(digests)[:_MOST_LABELS], table.task[[0, -1]])
    seen, counts = np.unique(processes.join(np.unique(digests[chosen])), return_counts=True)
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
