"""Read matrices: a row per observation, or one design shared by all tasks."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mtl_ppl.data.columns import (
    Design,
    as_column,
    as_dense,
    as_frame,
    require_distinct,
    require_same_order,
)
from mtl_ppl.data.labels import code_labels, ordered_levels
from mtl_ppl.data.matrices import Matrix, is_named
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


def _terms(x: Matrix, common: Matrix | None, intercept: bool) -> Terms:
    varying = ((INTERCEPT,) if intercept else ()) + x.names
    if not varying:
        raise ValueError("Nothing varies by task: X has no columns and intercept=False.")
    names = varying + (common.names if common else ())
    require_distinct(names, "The intercept and the columns of X and common")
    return Terms(varying, names[len(varying) :], 0 if intercept else None, tuple(range(len(names))))


def _design(terms: Terms, matrices: list[Design], kept: Mask) -> Design:
    """Return the intercept's column and the matrices side by side, sparse if X is."""
    parts = [matrix if kept.all() else matrix[kept] for matrix in matrices]
    ones = np.ones((kept.sum(), int(terms.intercept is not None)))
    if sparse.issparse(parts[0]):
        return sparse.hstack([sparse.csr_array(part) for part in (ones, *parts)], format="csr")
    return np.hstack([ones, *map(as_dense, parts)])


@dataclass(frozen=True)
class ArrayReader(Reader):
    """Reads `X, y, task=labels`."""

    terms: Terms
    x: Matrix
    common: Matrix | None
    has_offset: bool
    has_trials: bool
    description: str = "arrays"

    @classmethod
    def learn(
        cls, given: Given, intercept: bool, features: Sequence[Hashable] | None
    ) -> "ArrayReader":
        x = Matrix.learn(given.data, "X", "x", features)
        common = None if given.common is None else Matrix.learn(given.common, "common", "z")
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

        x, missing = self.x.read(given.data)
        matrices, num_rows = [x], x.shape[0]
        if self.common is not None:
            z, of_common = self.common.read(given.common)
            matrices, missing = [x, z], missing | of_common
            if z.shape[0] != num_rows:
                raise ValueError(f"common has {z.shape[0]:,} rows, but X has {num_rows:,}.")
        task = as_column(given.task, "task", num_rows)
        y = None if given.y is None else as_column(given.y, "y", num_rows)
        weights = read_numbers(given.weights, "weights", num_rows, 1.0)
        offset = read_numbers(given.offset, "offset", num_rows, 0.0)
        trials = read_trials(given.trials, "trials", num_rows)

        others = {"y": y, "task": task, "weights": pd.Series(weights), "offset": pd.Series(offset)}
        if trials is not None and not optional:
            others["trials"] = pd.Series(trials)
        for name, column in others.items():
            if column is not None:
                missing[name] = missing.get(name, False) | missing_values(column, name)
        kept = usable_rows(missing, weights, purpose)
        codes, labels = code_labels([task[kept]])
        return Table(
            design=_design(self.terms, matrices, kept),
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
    x: Matrix
    outputs: pd.Index
    description: str = "multi-output arrays"

    @classmethod
    def learn(
        cls, given: Given, intercept: bool, features: Sequence[Hashable] | None
    ) -> "MultiOutputReader":
        x = Matrix.learn(given.data, "X", "x", features)
        return cls(_terms(x, None, intercept), x, _outputs(as_frame(given.y, "Y")))

    def read(self, given: Given, purpose: Purpose) -> Table:
        per_row = "task", "common", "offset", "weights", "trials"
        given.refuse(*per_row, because="the tasks are multi-output")
        require_same_order(X=given.data, Y=given.y)
        x, missing = self.x.read(given.data)
        num_rows = x.shape[0]
        labels, y = self.outputs, None
        observed = np.ones((num_rows, len(labels)), dtype=bool)
        if given.y is not None:
            labels, y, observed = self._responses(given.y, num_rows)

        complete = usable_rows(missing, np.ones(num_rows), purpose)
        kept = observed & complete[:, None]
        if purpose is Purpose.FIT and not kept.any():
            raise ValueError("Y has no observed values on the complete rows of X.")
        row, task = np.nonzero(kept[complete])
        return Table(
            design=_design(self.terms, [x], complete),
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
        named = is_named(values)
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
