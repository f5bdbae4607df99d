"""Statistics of each row's predictive distribution, for fitted tasks and new ones."""

from functools import partial
from typing import Literal, get_args

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Table
from mtl_ppl.data.undetermined import Undetermined
from mtl_ppl.data.units import Units
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.likelihoods.base import RowContext
from mtl_ppl.results.choices import Statistic, independent_utilities, joint_utilities, per_choice
from mtl_ppl.results.separated_rows import MOST_SEPARATED_VARIANCE, predictor_of
from mtl_ppl.results.task_index.base import Asked, TaskIndex
from mtl_ppl.results.task_index.grouped import GroupedTaskIndex
from mtl_ppl.support.messages import counted, listing, require_choice, warn

NewTasks = Literal["warn", "prior", "error"]

_VALUES_AT_ONCE = 1 << 23


def per_row(
    task_index: TaskIndex,
    table: Table,
    new_tasks: NewTasks,
    statistic: Statistic,
    asked: Asked,
    undetermined: Undetermined,
    chosen: Floats | None = None,
) -> Floats:
    """Return a statistic of each row's predictive distribution, laid out as the data was given.

    The rows are taken a few at a time, to bound the memory. `statistic` is given their linear
    predictor in the data's units, their context, and their places in the table. It returns an array
    whose last axis is those rows.

    For choices the rows are the alternatives, or with the coded response in `chosen`, the sets.
    """
    require_choice("new_tasks", new_tasks, get_args(NewTasks))
    posterior = task_index.posterior
    position = task_index.position_of(table.labels)
    unseen = table.labels[position < 0]
    if len(unseen) and new_tasks == "error":
        raise ValueError(f"{_describe(unseen)} Add rows with adapt, or pass new_tasks='prior'.")
    if isinstance(task_index, GroupedTaskIndex):
        _announce_levels(task_index, table, new_tasks)
    terms = posterior.joint.terms
    # A smooth density is that of one predictor, and `separated_rows` bounds only a normal's.
    if asked == "density" and (
        table.alternatives or undetermined.unseparated or undetermined.separates_all
    ):
        asked = "average"
    predict = partial(task_index.predictor, position=position, asked=asked)
    table = undetermined.within_span(table, terms)
    predictor = (
        predict(table) if table.alternatives else predictor_of(predict, undetermined, table, terms)
    )
    if len(unseen) and new_tasks == "warn" and not task_index.places_in_time:
        warn(
            f"{_describe(unseen)} New tasks are predicted from the prior; "
            "new_tasks='prior' silences this."
        )
    elif len(unseen) and new_tasks == "warn" and len(units := task_index.new_units(table)):
        warn(
            f"The fit has not seen {counted(len(units), 'unit')} of {units.name}: "
            f"{listing(units)}. New units are predicted from the prior; new_tasks='prior' "
            "silences this."
        )

    if table.alternatives is not None:
        if predictor.of_design is None:
            utilities = independent_utilities(table, predictor)
        else:
            most = MOST_SEPARATED_VARIANCE if undetermined.separates_all else np.inf
            units, size = posterior.joint.units, predictor.values_per_row
            utilities = joint_utilities(table, units, predictor.of_design, size, most)
        values = per_choice(table, utilities, statistic, chosen)
        return table.alternatives_as_given(values) if chosen is None else table.as_given(values)

    rows_at_once = max(1, _VALUES_AT_ONCE // predictor.values_per_row)
    results, places = [], []
    # An empty table still makes one pass, which gives the result its shape.
    for start in range(0, max(len(table.task), 1), rows_at_once):
        for predicted in predictor.of_rows(slice(start, start + rows_at_once)):
            rows = predicted.rows
            eta = in_data_units(predicted.eta, posterior.joint.units, table.offset[rows])
            context = RowContext(
                params=predicted.params,
                trials=None if table.trials is None else table.trials[rows],
                local_stats=predicted.local_stats,
            )
            results.append(statistic(eta, context, rows))
            places.append(rows)
    order = np.argsort(np.concatenate(places), kind="stable")
    return table.as_given(np.concatenate(results, axis=-1)[..., order])


def _announce_levels(task_index: GroupedTaskIndex, table: Table, new_tasks: NewTasks) -> None:
    """Treat the new levels of further grouping factors as `new_tasks` says."""
    if new_tasks == "prior":
        return
    for name, unseen in task_index.unseen_levels(table, in_time=new_tasks == "error").items():
        found = (
            f"The fit has not seen {counted(len(unseen), 'level')} of {name!r}: {listing(unseen)}."
        )
        if new_tasks == "error":
            raise ValueError(f"{found} Add rows with adapt, or pass new_tasks='prior'.")
        warn(f"{found} New levels are predicted from the prior; new_tasks='prior' silences this.")


def in_data_units(eta: NormalMixture, units: Units, offset: Floats) -> NormalMixture:
    """Convert some rows' linear predictor from standard units, and add their offset."""
    return NormalMixture(
        mean=units.predictor_to_data(eta.mean) + offset,
        variance=eta.variance * units.response**2,
        log_weights=eta.log_weights,
    )


def _describe(unseen: pd.Index) -> str:
    return f"The fit has not seen {counted(len(unseen), 'task')}: {listing(unseen)}."
