"""How many events the tasks have, which says how far their posteriors are from normal."""

import numpy as np

from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.runtime.processes import ProcessGroup


def typical_events(rows: ChunkedRows, processes: ProcessGroup = ProcessGroup()) -> float:
    """Return the harmonic mean over tasks of one more than their number of events.

    A task's events are its rows above the lowest response, or below the highest if those are fewer.
    """
    y = rows.y[rows.weights > 0]
    lowest = processes.gather(y.min()).min()
    highest = processes.gather(y.max()).max() if rows.trials is None else rows.trials
    count, above, below = (
        np.bincount(rows.task, (rows.weights * counted).sum(axis=1))
        for counted in (True, rows.y > lowest, rows.y < highest)
    )
    events = np.minimum(above, below)[count > 0]
    num_tasks, total = processes.sum(np.array([len(events), (1 / (1 + events)).sum()]))
    return float(num_tasks / total)
