"""Statistics of each row's predictive distribution, for fitted tasks and new ones."""

from collections.abc import Callable
from typing import Literal, get_args

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import locate
from mtl_ppl.data.table import Table
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.likelihoods.base import Circumstances
from mtl_ppl.messages import counted, listing, warn
from mtl_ppl.roster import Roster

NewTasks = Literal["warn", "prior", "error"]

_CELLS_AT_ONCE = 1 << 23


def per_row(
    roster: Roster,
    table: Table,
    new_tasks: NewTasks,
    statistic: Callable[[NormalMixture, Circumstances, slice], Floats],
) -> Floats:
    """Apply a statistic to the predictor, a bounded number of rows at a time."""
    if new_tasks not in get_args(NewTasks):
        choices = listing(get_args(NewTasks))
        raise ValueError(f"new_tasks must be one of {choices}, not {new_tasks!r}.")
    posterior, position = roster.posterior, locate(table.labels, roster.labels)
    units, is_new, fresh = posterior.joint.units, position < 0, None
    if is_new.any():
        unseen = table.labels[is_new]
        if new_tasks == "error":
            raise ValueError(f"{_unseen(unseen)} Add rows with adapt, or pass new_tasks='prior'.")
        fresh, position[is_new] = roster.newcomers(unseen)
        outline = posterior.anchor.outline
        if new_tasks == "warn" and not (outline.coupled and "time" in outline.reads):
            warn(
                f"{_unseen(unseen)} New tasks are predicted from the prior; "
                "new_tasks='prior' silences this."
            )

    width, components = table.design.shape[1], len(posterior.tasks.mean)
    has_cov = fresh is not None or posterior.tasks.cov is not None
    step = max(1, _CELLS_AT_ONCE // (components * max(2 * width**2 if has_cov else width, 160)))
    parts = []
    for start in range(0, max(len(table.task), 1), step):
        rows = slice(start, start + step)
        design, task = units.standard_design(table.design_of(rows)), table.task[rows]
        eta = np.empty((3, components, len(task)))
        tally = np.empty((components, len(task), posterior.tasks.tally.shape[2]))
        for beliefs, own in [(posterior.tasks, ~is_new[task]), (fresh, is_new[task])]:
            if beliefs is not None:
                eta[:, :, own] = beliefs.predictor(
                    posterior.common, design[own], position[task[own]]
                )
                tally[:, own] = beliefs.tally[:, position[task[own]]]
        mean = units.predictor_to_data(eta[0]) + table.offset[rows]
        given = Circumstances(
            posterior.params, None if table.trials is None else table.trials[rows], tally
        )
        parts.append(
            statistic(NormalMixture(mean, eta[1] * units.response**2, eta[2]), given, rows)
        )
    return table.as_given(np.concatenate(parts, axis=-1))


def _unseen(labels: pd.Index) -> str:
    return f"The fit has not seen {counted(len(labels), 'task')}: {listing(labels)}."
