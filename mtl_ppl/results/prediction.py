"""Statistics of each row's predictive distribution, for fitted tasks and new ones."""

from collections.abc import Callable
from typing import Literal, get_args

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Table
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.likelihoods.base import RowContext
from mtl_ppl.results.task_index.base import TaskIndex
from mtl_ppl.support.messages import counted, listing, require_choice, warn

NewTasks = Literal["warn", "prior", "error"]

_CELLS_AT_ONCE = 1 << 23


def per_row(
    task_index: TaskIndex,
    table: Table,
    new_tasks: NewTasks,
    statistic: Callable[[NormalMixture, RowContext, slice], Floats],
) -> Floats:
    """Apply a statistic to the predictor, a bounded number of rows at a time."""
    require_choice("new_tasks", new_tasks, get_args(NewTasks))
    posterior, position = task_index.posterior, task_index.position_of(table.labels)
    units, unseen = posterior.joint.units, table.labels[position < 0]
    if len(unseen) and new_tasks == "error":
        raise ValueError(f"{_unseen(unseen)} Add rows with adapt, or pass new_tasks='prior'.")
    predictor, cells_per_row = task_index.predictor(table, position)
    if len(unseen) and new_tasks == "warn" and not task_index.places_in_time:
        warn(
            f"{_unseen(unseen)} New tasks are predicted from the prior; "
            "new_tasks='prior' silences this."
        )

    step, parts = max(1, _CELLS_AT_ONCE // cells_per_row), []
    for start in range(0, max(len(table.task), 1), step):
        rows = slice(start, start + step)
        (mean, variance, log_weights), local_stats = predictor(rows)
        mean = units.predictor_to_data(mean) + table.offset[rows]
        given = RowContext(
            posterior.params, None if table.trials is None else table.trials[rows], local_stats
        )
        eta = NormalMixture(mean, variance * units.response**2, log_weights)
        parts.append(statistic(eta, given, rows))
    return table.as_given(np.concatenate(parts, axis=-1))


def _unseen(labels: pd.Index) -> str:
    return f"The fit has not seen {counted(len(labels), 'task')}: {listing(labels)}."
