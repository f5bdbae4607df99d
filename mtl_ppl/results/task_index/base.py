"""The interface of a task index: a posterior, with the label of each of its tasks.

A fit uses its task index to find a task by label, to predict rows of known or new tasks, and to
take in more rows. How that is done depends on what the posterior keeps of the rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import PyTree

from mtl_ppl.core.analysis import ModelTraits
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.context import Context
from mtl_ppl.data.labels import Indices, locate
from mtl_ppl.data.panel import time_column
from mtl_ppl.data.table import Mask, Table
from mtl_ppl.data.times import period_of
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.posteriors.base import Posterior
from mtl_ppl.posteriors.joint_draws import JointDraws

# About how many values a likelihood holds in memory to average over one normal predictor.
QUADRATURE_VALUES = 160

# What a prediction is for.
Asked = Literal["average", "density", "interval"]


class PredictedRows(NamedTuple):
    """What a posterior says about some observations."""

    rows: Indices  # their places in the table
    eta: NormalMixture  # their linear predictor, in standard units and without any offset
    local_stats: Floats  # of each one's task: components by observations by statistics
    params: PyTree  # the likelihood's, for each component


class Predictor(NamedTuple):
    """Predicts a table's observations, a slice at a time."""

    of_rows: Callable[[slice], list[PredictedRows]]  # in groups, whose components may differ
    values_per_row: int  # about how many are held in memory for each observation in the slice
    # For some observations and their standard design, which may have several predictors for each.
    # It is None if the posterior keeps no covariance between predictors.
    of_design: Callable[[Indices, Floats], list[PredictedRows]] | None = None


class Wanted(NamedTuple):
    """The levels of one grouping factor that are to be drawn."""

    labels: pd.Index
    position: Indices  # in the posterior, or -1 for a new level
    label_parts: pd.DataFrame | None  # see `Table`


def by_factor(table: Table) -> list[Table]:
    """Return the table, and then the same rows with each further factor's levels as the tasks."""
    return [table, *map(table.by_group, table.groups)]


@dataclass(frozen=True, eq=False)
class TaskIndex(ABC):
    """A posterior and the labels of its tasks. It is immutable: `adapted` returns a new one."""

    posterior: Posterior
    context: Context
    labels: pd.Index
    num_fitted: int  # the tasks after these were added by `adapt`

    @property
    def names(self) -> list[str]:
        """Of each grouping factor. Here and in the next three lists, the task comes first."""
        return [str(self.labels.name or "task")]

    @property
    def labels_by_factor(self) -> list[pd.Index]:
        return [self.labels]

    @property
    def joints(self) -> list[Joint]:
        return [self.posterior.joint]

    @property
    def traits(self) -> Sequence[ModelTraits | None]:
        return [self.posterior.analysis]

    @property
    def places_in_time(self) -> bool:
        """Whether a new task is interpolated or forecast in time, and so needs no warning."""
        return False

    def new_units(self, table: Table) -> pd.Index:
        """Return the table's units that have no chain yet, if the prior follows a panel."""
        analysis = self.posterior.analysis
        if analysis is None or (time := time_column(analysis.reads)) is None:
            return table.labels[:0]
        columns = self.context.with_tasks_of(table).label_columns
        assert columns is not None
        units = columns.units(table.labels, time).unique()
        return units[~units.isin(columns.units(self.labels, time))]

    @property
    def merged(self) -> "TaskIndex":
        """An equivalent index whose posterior holds every task, in the order of the labels."""
        return self

    def position_of(self, labels: pd.Index) -> Indices:
        """Return where `predictor` finds each of these tasks, or -1 if it is new."""
        return locate(labels, self.labels)

    def positions_of(self, table: Table) -> list[Indices]:
        """Return `position_of` the table's tasks, and the same for each further factor's levels."""
        further = zip(table.groups.values(), self.labels_by_factor[1:], strict=True)
        return [self.position_of(table.labels), *(locate(x.labels, own) for x, own in further)]

    def with_covariates(self, covariates: object) -> "TaskIndex":
        """Return an index that also knows these covariates, which are as the user gave them."""
        if covariates is None:
            return self
        return replace(self, context=self.context.extended(covariates, self.labels))

    def _context_of(self, kept: Mask, reads: Collection[str] = ()) -> Context:
        """Return the context with no trace of the other tasks, beyond what the prior `reads`."""
        context, dropped = self.context, self.labels[~kept]
        if len(dropped) and (covariates := context.covariates) is not None:
            context = replace(context, covariates=covariates[locate(covariates.index, dropped) < 0])
        if len(dropped) and (columns := context.label_columns) is not None:
            columns = columns.only(self.labels[kept], time_column(reads))
            context = replace(context, label_columns=columns)
        if len(dropped) and "time" not in reads:
            levels = context.levels
            levels = None if levels is None else levels[~levels.isin(dropped)]
            context = replace(context, levels=levels)
            clock = context.facts(self.labels[kept], ["time"]).clock if kept.any() else None
            period = period_of(clock and clock.time)
            context = replace(context, period=period)
        return context

    @abstractmethod
    def without_rows(self, kept: Mask) -> "TaskIndex":
        """Return an index that predicts the kept tasks from summaries, and the others as new."""

    @abstractmethod
    def predictor(self, table: Table, positions: Sequence[Indices], asked: Asked) -> Predictor:
        """Return the predictor of a table's observations, given `positions_of` its labels.

        Intervals allow for all that is uncertain. Other predictions may plug some of it in.
        A density also needs the tails of a new task's prior.
        """

    @abstractmethod
    def draws(
        self, wanted: Sequence[Wanted], number: int, rng: np.random.Generator
    ) -> Iterator[JointDraws]:
        """Yield batches of joint draws of these levels of each factor. The index is `merged`."""

    @abstractmethod
    def adapted(self, table: Table, y: Floats) -> tuple["TaskIndex", pd.Index]:
        """Return an index that has seen these rows too, and its labels for the table's tasks."""
