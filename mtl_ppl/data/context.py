"""Task-level inputs: each task's time, which is read from its label, and its covariates."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.covariates import Categories, as_numbers, numeric_part, read_covariates, read_like
from mtl_ppl.data.labels import locate
from mtl_ppl.data.panel import LabelColumns, PanelFacts, time_column
from mtl_ppl.data.scales import is_constant
from mtl_ppl.data.table import Table
from mtl_ppl.data.times import Clock, Period, period_of, times_of
from mtl_ppl.support.messages import counted, listing
from mtl_ppl.support.types import AnyArray


class Facts(NamedTuple):
    """The times and covariates of some tasks, where the prior uses them."""

    clock: Clock | None = None
    covariates: Float[AnyArray, "tasks covariates"] | None = None  # numeric, and standardised
    categories: Categories | None = None
    panel: PanelFacts | None = None  # in place of `clock`, if the labels have several columns

    def clock_for(self, reads: Collection[str]) -> Clock | None:
        """Return the clock that a prior follows, given what it reads."""
        time = time_column(reads)
        return self.clock if time is None or self.panel is None else self.panel.clock(time)


@dataclass(frozen=True, eq=False)
class Context:
    """Gives any task's time and covariates on the scale that the fitted tasks set."""

    levels: pd.Index | None  # all the categories, if the labels are an ordered categorical
    period: Period | None  # if the labels are times
    covariates: pd.DataFrame | None  # unscaled, and may have rows for tasks that are not fitted
    centre: Floats | float = 0.0  # of each numeric covariate
    scale: Floats | float = 1.0
    label_columns: LabelColumns | None = None  # if the labels have several

    @classmethod
    def learn(cls, table: Table, covariates: object) -> "Context":
        """Measure the time span of the table's tasks, and standardise their covariates."""
        context = cls(table.levels, period_of(times_of(table.labels, table.levels)), None)
        if table.label_parts is not None:
            context = replace(context, label_columns=LabelColumns.learn(table.label_parts))
        if covariates is None:
            return context
        context = replace(context, covariates=read_covariates(covariates, table.labels))
        values = numeric_part(context._covariates_of(table.labels)).to_numpy(dtype=float)
        scale = [1.0 if is_constant(column) else column.std() for column in values.T]
        return replace(context, centre=values.mean(axis=0), scale=np.array(scale))

    @property
    def covariate_names(self) -> tuple[Hashable, ...] | None:
        """The names of the numeric covariates, or None if there are none."""
        return None if self.covariates is None else tuple(numeric_part(self.covariates)) or None

    def in_plain_time(self) -> "Context":
        """Return a context that does not divide times by the span of the fitted tasks."""
        return replace(
            self,
            period=self.period and (self.period[0], 1.0),
            label_columns=self.label_columns and self.label_columns.in_plain_time(),
        )

    def with_tasks_of(self, table: Table) -> "Context":
        """Return a context that also knows the columns of the labels of this table's tasks."""
        return self.with_label_parts(table.label_parts)

    def with_label_parts(self, parts: pd.DataFrame | None) -> "Context":
        """Do the same, given a table's `label_parts`."""
        if self.label_columns is None or parts is None:
            return self
        return replace(self, label_columns=self.label_columns.extended(parts))

    def extended(self, covariates: object, labels: pd.Index) -> "Context":
        """Return a context that also holds these covariates. `labels` are the fitted tasks."""
        if covariates is None:
            return self
        if self.covariates is None:
            raise ValueError("covariates= has no meaning here: the tasks were built without it.")
        new = read_like(covariates, labels, self.covariates)
        old_position = locate(new.index, self.covariates.index)
        fitted = locate(new.index, labels) >= 0
        given, old = new[fitted], self.covariates.iloc[old_position[fitted]]
        differs = ~np.isclose(as_numbers(given), as_numbers(old), atol=0).all(axis=1)
        if differs.any():
            raise ValueError(
                f"The covariates of {listing(new.index[fitted][differs])} differ from those that "
                "were fitted. A task has one set of covariates; refit to change them."
            )
        others = np.delete(np.arange(len(self.covariates)), old_position[old_position >= 0])
        return replace(self, covariates=pd.concat([self.covariates.iloc[others], new]))

    def facts(self, labels: pd.Index, wanted: Collection[str]) -> Facts:
        """Return the inputs of these tasks. `wanted` may hold "time", "covariates" or both."""
        clock = covariates = categories = panel = None
        if "time" in wanted and self.period is not None:
            time = times_of(labels, self.levels)
            if time is None:
                known = "" if self.levels is None else f" The categories: {listing(self.levels)}."
                raise ValueError(f"Not all of the tasks {listing(labels)} have a time.{known}")
            clock = Clock.of(time, self.period)
        if "time" in wanted and self.label_columns is not None:
            panel = self.label_columns.facts(labels, time_column(wanted))
        if "covariates" in wanted and self.covariates is not None:
            frame = self._covariates_of(labels)
            categories = Categories.of(frame)
            if len((numeric := numeric_part(frame)).columns):
                covariates = (numeric.to_numpy() - self.centre) / self.scale
        return Facts(clock, covariates, categories, panel)

    def _covariates_of(self, labels: pd.Index) -> pd.DataFrame:
        """Return the unscaled covariates of these tasks, all of which must be present."""
        assert self.covariates is not None
        rows = locate(labels, self.covariates.index)
        frame = self.covariates.iloc[rows[rows >= 0]]
        is_missing = rows < 0
        is_missing[rows >= 0] = frame.isna().to_numpy().any(axis=1)
        if len(missing := labels[is_missing].unique()):
            raise ValueError(
                f"Covariates are missing for {counted(len(missing), 'task')}: {listing(missing)}. "
                "Pass covariates=, a data frame indexed by task with a complete row for each."
            )
        return frame
