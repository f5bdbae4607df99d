"""What is known of a task besides its rows: its time, and its covariates."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import Floats, as_floats, require_columns, require_distinct
from mtl_ppl.data.frames import in_pandas
from mtl_ppl.data.labels import kind_of, locate
from mtl_ppl.data.table import Table
from mtl_ppl.data.units import is_constant
from mtl_ppl.support.messages import counted, listing

_DAY = pd.Timedelta(days=1)


class Clock(NamedTuple):
    time: Any  # per task
    elapsed: Any  # since the first fitted task, in spans
    span: Any


class Facts(NamedTuple):
    """The context of some tasks, as arrays."""

    clock: Clock | None = None
    covariates: Any = None


@dataclass(frozen=True, eq=False)
class Context:
    """Remembers the fitted tasks' first time, span and units, to describe any task alike."""

    levels: pd.Index | None
    period: tuple[float, float] | None  # None if the labels are not times
    covariates: pd.DataFrame | None  # as given, with any rows for tasks still to come
    centre: Any = 0.0
    scale: Any = 1.0

    @classmethod
    def learn(cls, table: Table, covariates: Any) -> "Context":
        time = _times(table.labels, table.levels)
        period = None if time is None else (time.min(), np.ptp(time) or 1.0)
        if covariates is None:
            return cls(table.levels, period, None)
        context = cls(table.levels, period, _read(covariates, table.labels))
        values = context._covariates_of(table.labels)
        scale = [1.0 if is_constant(column) else column.std() for column in values.T]
        return replace(context, centre=values.mean(axis=0), scale=np.array(scale))

    @property
    def covariate_names(self) -> tuple[Hashable, ...] | None:
        return None if self.covariates is None else tuple(self.covariates.columns)

    def in_plain_time(self) -> "Context":
        """Return the context with time in its own units, whatever span the tasks cover."""
        return replace(self, period=self.period and (self.period[0], 1.0))

    def extended(self, covariates: Any, labels: pd.Index) -> "Context":
        """Return the context that also has these covariates, given the fitted tasks."""
        if covariates is None:
            return self
        if self.covariates is None:
            raise ValueError("covariates= has no meaning here: the tasks were built without it.")
        new = _read(covariates, labels)
        require_columns(new, self.covariates.columns)
        new = new[self.covariates.columns]
        old = locate(new.index, self.covariates.index)
        fitted = locate(new.index, labels) >= 0
        differs = ~np.isclose(new[fitted], self.covariates.iloc[old[fitted]], atol=0).all(axis=1)
        if differs.any():
            raise ValueError(
                f"The covariates of {listing(new.index[fitted][differs])} differ from those that "
                "were fitted. A task has one set of covariates; refit to change them."
            )
        others = np.delete(np.arange(len(self.covariates)), old[old >= 0])
        return replace(self, covariates=pd.concat([self.covariates.iloc[others], new]))

    def facts(self, labels: pd.Index, wanted: Collection[str]) -> Facts:
        """Describe these tasks, by their "time", their "covariates", both or neither."""
        clock = covariates = None
        if "time" in wanted and self.period is not None:
            time, (first, span) = _times(labels, self.levels), self.period
            if time is None:
                known = "" if self.levels is None else f" The categories: {listing(self.levels)}."
                raise ValueError(f"Not all of the tasks {listing(labels)} have a time.{known}")
            clock = Clock(time, (time - first) / span, np.float64(span))
        if "covariates" in wanted and self.covariates is not None:
            covariates = (self._covariates_of(labels) - self.centre) / self.scale
        return Facts(clock, covariates)

    def _covariates_of(self, labels: pd.Index) -> Floats:
        assert self.covariates is not None
        rows = locate(labels, self.covariates.index)
        values = self.covariates.to_numpy()[rows]
        if len(missing := labels[(rows < 0) | np.isnan(values).any(axis=1)]):
            raise ValueError(
                f"Covariates are missing for {counted(len(missing), 'task')}: {listing(missing)}. "
                "Pass covariates=, a data frame indexed by task with a complete row for each."
            )
        return values


def _read(covariates: Any, labels: pd.Index) -> pd.DataFrame:
    if (converted := in_pandas(covariates)) is not covariates:
        require_columns(converted := pd.DataFrame(converted), [labels.name])
        covariates = converted.set_index(labels.name)
    if not isinstance(covariates, pd.DataFrame | pd.Series) or covariates.empty:
        raise TypeError("covariates must be a data frame with a row per task, indexed by task.")
    frame = pd.DataFrame(covariates)
    index = pd.Index(np.asarray(frame.index)).infer_objects()
    require_distinct(tuple(frame.columns), "The columns of covariates")
    if index.has_duplicates:
        repeated = listing(index[index.duplicated()].unique())
        raise ValueError(f"covariates must have one row per task, but repeats {repeated}.")
    if kind_of(index) != kind_of(labels):
        raise ValueError(
            f"covariates must be indexed by the task labels, such as {listing(labels, 2)}, but "
            f"its index holds {kind_of(index)}. Use set_index with the task column."
        )
    advice = "Covariates are numeric; code categories with pandas.get_dummies."
    return pd.DataFrame({name: as_floats(x, name, advice) for name, x in frame.items()}, index)


def _times(labels: pd.Index, levels: pd.Index | None) -> Floats | None:
    """Return the labels as times, with dates in days, or None if they are not all times."""
    if isinstance(labels, pd.CategoricalIndex):
        labels = labels.astype(labels.categories.dtype)
    if levels is not None:
        position = levels.get_indexer(labels)
        return None if (position < 0).any() else position.astype(float)
    if isinstance(labels, pd.PeriodIndex):
        labels = labels.to_timestamp()
    kind = kind_of(labels)
    if kind.startswith("dates"):
        labels = pd.to_datetime(labels, utc=True) - pd.Timestamp(0, tz="UTC")
    if kind.startswith(("dates", "timedelta")):
        return np.asarray(pd.to_timedelta(labels) / _DAY, dtype=float)
    if kind == "numbers" and np.isfinite(time := np.asarray(labels, dtype=float)).all():
        return time
    return None
