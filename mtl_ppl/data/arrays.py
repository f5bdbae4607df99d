"""Read matrices: a row per observation, or one design shared by all tasks."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import (
    Floats,
    as_column,
    as_floats,
    as_frame,
    require_columns,
    require_distinct,
    require_same_order,
)
from mtl_ppl.data.labels import code_labels, ordered_levels
from mtl_ppl.data.table import (
    INTERCEPT,
    Given,
    Mask,
    Purpose,
    Reader,
    Table,
    Terms,
    missing_values,
    read_numbers,
    read_trials,
    usable_rows,
)


@dataclass(frozen=True)
class _Matrix:
    """One matrix argument, whose columns are found by name if it was a frame."""

    argument: str
    names: tuple[Hashable, ...]
    source: tuple[Hashable, ...] | None

    @classmethod
    def learn(
        cls, values: Any, argument: str, prefix: str, names: Sequence[Hashable] | None = None
    ) -> "_Matrix":
        columns = tuple(as_frame(values, argument).columns)
        source = columns if isinstance(values, pd.DataFrame) else None
        if names is None:
            names = columns if _is_named(values) else [f"{prefix}{i}" for i in range(len(columns))]
        if isinstance(names, str) or len(names) != len(columns):
            raise ValueError(f"features must list a name for each of the {len(columns)} columns.")
        return cls(argument, tuple(names), source)

    def read(self, values: Any) -> dict[Hashable, Floats]:
        frame = as_frame(values, self.argument)
        if isinstance(values, pd.DataFrame):
            if self.source is not None:
                require_columns(frame, self.source)
                frame = frame[list(self.source)]
            elif frame.columns.isin(self.names).any():
                require_columns(frame, self.names)
                frame = frame[list(self.names)]
        if frame.shape[1] != len(self.names):
            raise ValueError(
                f"{self.argument} must have {len(self.names)} columns, as in training, but has "
                f"shape {np.shape(values)}. A single row has shape (1, {len(self.names)})."
            )
        advice = "Encode it as numbers, or use Tasks.from_formula, which codes categories."
        columns = zip(self.names, frame.items(), strict=True)
        return {name: as_floats(column, name, advice) for name, (_, column) in columns}


def _is_named(values: Any) -> bool:
    """Whether the user named the columns, as in a frame or a named series."""
    return isinstance(values, pd.DataFrame) or getattr(values, "name", None) is not None


def _terms(x: _Matrix, common: _Matrix | None, intercept: bool) -> Terms:
    varying = ((INTERCEPT,) if intercept else ()) + x.names
    if not varying:
        raise ValueError("Nothing varies by task: X has no columns and intercept=False.")
    names = varying + (common.names if common else ())
    require_distinct(names, "The intercept and the columns of X and common")
    return Terms(varying, names[len(varying) :], 0 if intercept else None, tuple(range(len(names))))


def _design(terms: Terms, columns: dict[Hashable, Floats], kept: Mask) -> Floats:
    design = np.ones((kept.sum(), len(terms.names)), order="F")
    for index, name in enumerate(terms.names):
        if index != terms.intercept:
            design[:, index] = columns[name][kept]
    return design


@dataclass(frozen=True)
class ArrayReader(Reader):
    """Reads `X, y, task=labels`."""

    terms: Terms
    x: _Matrix
    common: _Matrix | None
    has_offset: bool
    has_trials: bool
    description: str = "arrays"

    @classmethod
    def learn(
        cls, given: Given, intercept: bool, features: Sequence[Hashable] | None
    ) -> "ArrayReader":
        x = _Matrix.learn(given.data, "X", "x", features)
        common = None if given.common is None else _Matrix.learn(given.common, "common", "z")
        terms = _terms(x, common, intercept)
        return cls(terms, x, common, given.offset is not None, given.trials is not None)

    def read(self, given: Given, purpose: Purpose) -> Table:
        if given.task is None:
            raise ValueError("Pass task=, with the task label of each row.")
        had = {"common": bool(self.common), "offset": self.has_offset, "trials": self.has_trials}
        optional = "trials" if purpose is Purpose.PREDICT else None
        for name, needed in had.items():
            if not needed:
                given.refuse(name, because="the tasks were built without it")
            elif getattr(given, name) is None and name != optional:
                raise ValueError(f"The tasks were built with {name}=, so pass it here too.")
        require_same_order(X=given.data, **dict(zip(given._fields[1:], given[1:], strict=True)))

        columns = self.x.read(given.data)
        num_rows = np.shape(given.data)[0]
        if self.common is not None:
            columns |= self.common.read(given.common)
            if (found := np.shape(given.common)[0]) != num_rows:
                raise ValueError(f"common has {found:,} rows, but X has {num_rows:,}.")
        task = as_column(given.task, "task", num_rows)
        y = None if given.y is None else as_column(given.y, "y", num_rows)
        weights = read_numbers(given.weights, "weights", num_rows, 1.0)
        offset = read_numbers(given.offset, "offset", num_rows, 0.0)
        trials = read_trials(given.trials, "trials", num_rows)

        missing = {name: np.isnan(column) for name, column in columns.items()}
        others = {"y": y, "task": task, "weights": pd.Series(weights), "offset": pd.Series(offset)}
        if trials is not None and not optional:
            others["trials"] = pd.Series(trials)
        for name, column in others.items():
            if column is not None:
                missing[name] = missing.get(name, False) | missing_values(column, name)
        kept = usable_rows(missing, weights, purpose)
        codes, labels = code_labels([task[kept]])
        return Table(
            design=_design(self.terms, columns, kept),
            task=codes,
            labels=labels.rename("task" if task.name is None else task.name),
            y=None if y is None else y[kept],
            weights=weights[kept],
            offset=offset[kept],
            kept=kept,
            trials=None if trials is None else trials[kept],
            levels=ordered_levels(task),
        )


@dataclass(frozen=True, eq=False)
class MultiOutputReader(Reader):
    """Reads `X, Y`, with a task per column of Y."""

    terms: Terms
    x: _Matrix
    outputs: pd.Index
    description: str = "multi-output arrays"

    @classmethod
    def learn(
        cls, given: Given, intercept: bool, features: Sequence[Hashable] | None
    ) -> "MultiOutputReader":
        x = _Matrix.learn(given.data, "X", "x", features)
        return cls(_terms(x, None, intercept), x, _outputs(as_frame(given.y, "Y")))

    def read(self, given: Given, purpose: Purpose) -> Table:
        per_row = "task", "common", "offset", "weights", "trials"
        given.refuse(*per_row, because="the tasks are multi-output")
        require_same_order(X=given.data, Y=given.y)
        columns = self.x.read(given.data)
        num_rows = np.shape(given.data)[0]
        labels, y = self.outputs, None
        observed = np.ones((num_rows, len(labels)), dtype=bool)
        if given.y is not None:
            labels, y, observed = self._responses(given.y, num_rows)

        missing = {name: np.isnan(column) for name, column in columns.items()}
        complete = usable_rows(missing, np.ones(num_rows), purpose)
        kept = observed & complete[:, None]
        if purpose is Purpose.FIT and not kept.any():
            raise ValueError("Y has no observed values on the complete rows of X.")
        row, task = np.nonzero(kept[complete])
        return Table(
            design=_design(self.terms, columns, complete),
            task=task,
            labels=labels,
            y=None if y is None else pd.Series(y[kept], dtype=_shared_categories(given.y)),
            weights=np.broadcast_to(1.0, task.shape),
            offset=np.broadcast_to(0.0, task.shape),
            kept=kept,
            row=row,
            levels=ordered_levels(labels),
        )

    def with_tasks(self, labels: pd.Index) -> Reader:
        return replace(self, outputs=labels)

    def _responses(self, values: Any, num_rows: int) -> tuple[pd.Index, Any, Mask]:
        frame = as_frame(values, "Y")
        if len(frame) != num_rows:
            raise ValueError(f"Y has {len(frame):,} rows, but X has {num_rows:,}.")
        named = _is_named(values)
        if not named and frame.shape[1] != len(self.outputs):
            raise ValueError(
                f"Y has {frame.shape[1]} columns, but there are {len(self.outputs)} tasks. "
                "For other tasks, pass a data frame whose columns are their labels."
            )
        missing = np.column_stack([missing_values(column, name) for name, column in frame.items()])
        return _outputs(frame) if named else self.outputs, frame.to_numpy(), ~missing


def _shared_categories(values: Any) -> pd.CategoricalDtype | None:
    """Return the categorical type that all of a frame's columns have, which keeps their order."""
    first, *others = values.dtypes if isinstance(values, pd.DataFrame) else [None]
    shared = isinstance(first, pd.CategoricalDtype) and all(other == first for other in others)
    return first if shared else None


def _outputs(frame: pd.DataFrame) -> pd.Index:
    if frame.shape[1] == 0:
        raise ValueError("Y has no columns, so there are no tasks.")
    return frame.columns.to_flat_index().rename("task")
