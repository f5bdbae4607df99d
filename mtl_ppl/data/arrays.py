"""Readers for array input: one row per observation, or one design shared by all tasks."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from mtl_ppl.data.choice_sets import as_choices, code_sets
from mtl_ppl.data.columns import (
    ColumnLike,
    Design,
    MatrixLike,
    as_column,
    as_dense,
    as_frame,
    require_distinct,
    require_same_order,
)
from mtl_ppl.data.factors import grouping_by
from mtl_ppl.data.inputs import Inputs
from mtl_ppl.data.labels import code_labels, locate, one_label, ordered_levels
from mtl_ppl.data.matrices import Matrix, is_named
from mtl_ppl.data.row_checks import missing_values, read_numbers, read_trials, usable_rows
from mtl_ppl.data.table import INTERCEPT, Given, Mask, Purpose, Reader, Table, Terms
from mtl_ppl.support.messages import listing

# The terms of each factor in `groups=`.
_INTERCEPT_ALONE = Terms((INTERCEPT,), common=(), intercept=0, display_order=(0,), zero_mean=(0,))


def _terms(x: Matrix, common: Matrix | None, intercept: bool) -> Terms:
    """Return the terms: any intercept and the columns of X vary, and those of `common` do not."""
    varying = ((INTERCEPT,) if intercept else ()) + x.names
    if not varying:
        raise ValueError("Nothing varies by task: X has no columns and intercept=False.")
    names = varying + (common.names if common else ())
    require_distinct(names, "The intercept and the columns of X and common")
    return Terms(
        varying=varying,
        common=names[len(varying) :],
        intercept=0 if intercept else None,
        display_order=tuple(range(len(names))),
    )


def _design(terms: Terms, matrices: list[Design], kept: Mask) -> Design:
    """Return the intercept's column and the matrices side by side, sparse if X is."""
    selected = [matrix if kept.all() else matrix[kept] for matrix in matrices]
    ones = np.ones((kept.sum(), int(terms.intercept is not None)))
    if sparse.issparse(selected[0]):
        return sparse.hstack([sparse.csr_array(x) for x in (ones, *selected)], format="csr")
    return np.hstack([ones, *map(as_dense, selected)])


def _group_labels(arguments: Given) -> dict[str, ColumnLike]:
    """Return each further factor's labels, as they were given."""
    groups = {} if arguments.groups is None else arguments.groups
    if not isinstance(groups, Mapping | pd.DataFrame):
        raise TypeError(
            "groups must be a data frame, or a dictionary such as {'movie': labels}, not a "
            f"{type(groups).__name__}."
        )
    if unnamed := [name for name in groups if not isinstance(name, str)]:
        raise TypeError(f"The names in groups must be text, not {listing(unnamed)}.")
    require_distinct(groups, "The columns of groups")
    return dict(groups.items())


def _group_terms(arguments: Given) -> tuple[tuple[str, Terms], ...]:
    """Return the name and the terms of each further factor of the training data."""
    groups = _group_labels(arguments)
    if (name := _task_name(arguments.task)) in groups:
        raise ValueError(
            f"{name!r} is the name of the task, and so cannot also be in groups. Leave it out, or "
            "rename it if it is another factor."
        )
    for name, labels in groups.items():
        if pd.api.types.is_scalar(labels):
            raise ValueError(f"groups[{name!r}] must hold a label for each row, not {labels!r}.")
    return tuple((name, _INTERCEPT_ALONE) for name in groups)


def _task_name(task: ColumnLike | None) -> Hashable:
    is_frame = isinstance(task, pd.DataFrame) and task.shape[1] == 1
    name = task.columns[0] if is_frame else getattr(task, "name", None)  # type: ignore[union-attr]
    return "task" if name is None else name


@dataclass(frozen=True)
class ArrayReader(Reader):
    """Reads `X, y, task=labels`, where each row is one observation of one task."""

    terms: Terms
    x: Matrix
    common: Matrix | None
    has_offset: bool
    has_trials: bool
    has_choice_sets: bool = False
    description: str = "arrays"
    inputs: Inputs | None = None  # only if kernel features have replaced the columns

    @classmethod
    def learn(
        cls, arguments: Given, intercept: bool, features: Sequence[Hashable] | None
    ) -> "ArrayReader":
        """Return a reader for data with the same columns as this training data."""
        x = Matrix.learn(arguments.data, "X", "x", features)
        common = None if arguments.common is None else Matrix.learn(arguments.common, "common", "z")
        has_choice_sets = arguments.choice_set is not None
        terms = _terms(x, common, intercept and not has_choice_sets)
        return cls(
            terms=replace(terms, groups=_group_terms(arguments)),
            x=x,
            common=common,
            has_offset=arguments.offset is not None,
            has_trials=arguments.trials is not None,
            has_choice_sets=has_choice_sets,
        )

    def read(self, arguments: Given, purpose: Purpose) -> Table:
        if arguments.task is None and arguments.has_labels:
            raise ValueError("Pass task=, with the task label of each row.")
        self._require_same_arguments(arguments, purpose)
        given_groups = self._same_groups(arguments) if arguments.has_labels else {}
        require_same_order(
            X=arguments.data,
            y=arguments.y,
            task=arguments.task,
            common=arguments.common,
            offset=arguments.offset,
            weights=arguments.weights,
            trials=arguments.trials,
            choice_set=arguments.choice_set,
            **{f"groups[{name!r}]": labels for name, labels in given_groups.items()},
        )

        x, missing = self.x.read(arguments.data)
        matrices = [x]
        num_rows = x.shape[0]
        if self.common is not None:
            z, missing_in_common = self.common.read(arguments.common)
            matrices.append(z)
            missing |= missing_in_common
            if z.shape[0] != num_rows:
                raise ValueError(f"common has {z.shape[0]:,} rows, but X has {num_rows:,}.")
        # Two tasks may number their choice sets alike, so any labels still tell those apart.
        reads_task = arguments.has_labels or (self.has_choice_sets and arguments.task is not None)
        task = as_column(arguments.task, "task", num_rows) if reads_task else one_label(num_rows)
        groups = {
            name: as_column(labels, f"groups[{name!r}]", num_rows)
            for name, labels in given_groups.items()
        }
        y = None if arguments.y is None else as_column(arguments.y, "y", num_rows)
        weights = read_numbers(arguments.weights, "weights", num_rows, 1.0)
        offset = read_numbers(arguments.offset, "offset", num_rows, 0.0)
        trials = read_trials(arguments.trials, num_rows)

        others = {"y": y, "task": task, "weights": pd.Series(weights), "offset": pd.Series(offset)}
        if trials is not None and purpose is not Purpose.PREDICT:
            others["trials"] = pd.Series(trials)
        for name, column in [*others.items(), *groups.items()]:
            if column is not None:
                missing[name] = missing.get(name, False) | missing_values(column, name)
        sets = None
        if self.has_choice_sets:
            choice_set = as_column(arguments.choice_set, "choice_set", num_rows)
            sets = code_sets({"task": task, "choice_set": choice_set})
        kept = usable_rows(missing, weights, purpose, sets)
        if not arguments.has_labels:
            task = one_label(num_rows)
            groups = {name: task for name, _ in self.terms.groups}
        if not kept.all():
            task, groups = task[kept], {name: column[kept] for name, column in groups.items()}
        codes, labels = code_labels([task])
        table = Table(
            design=_design(self.terms, matrices, kept),
            task=codes,
            labels=labels.rename("task" if task.name is None else task.name),
            y=None if y is None else y[kept],
            weights=weights[kept],
            offset=offset[kept],
            kept=kept,
            trials=None if trials is None else trials[kept],
            levels=ordered_levels(task),
            groups={name: grouping_by(name, [column]) for name, column in groups.items()},
        )
        return table if sets is None else as_choices(table, sets, choice_set, purpose)

    def _same_groups(self, arguments: Given) -> dict[str, ColumnLike]:
        """Return the labels of the further factors, which must be those of the training data."""
        given, names = _group_labels(arguments), [name for name, _ in self.terms.groups]
        if given and not names:
            arguments.refuse("groups", because="the tasks were built without it")
        if given.keys() != set(names):
            raise ValueError(
                f"The tasks were built with groups= for {listing(names)}, so pass the same here"
                + (f", not {listing(given)}." if given else ".")
            )
        return {name: given[name] for name in names}

    def _require_same_arguments(self, arguments: Given, purpose: Purpose) -> None:
        """Raise unless new data has the same optional arguments as the training data."""
        used_in_training = {
            "common": bool(self.common),
            "offset": self.has_offset,
            "trials": self.has_trials,
            "choice_set": self.has_choice_sets,
        }
        for name, was_used in used_in_training.items():
            # A predicted probability does not depend on the number of trials.
            is_optional = name == "trials" and purpose is Purpose.PREDICT
            if not was_used:
                arguments.refuse(name, because="the tasks were built without it")
            elif getattr(arguments, name) is None and not is_optional:
                raise ValueError(f"The tasks were built with {name}=, so pass it here too.")


@dataclass(frozen=True, eq=False)
class MultiOutputReader(Reader):
    """Reads `X, Y`, with a task per column of Y."""

    terms: Terms
    x: Matrix
    outputs: pd.Index
    description: str = "multi-output arrays"
    inputs: Inputs | None = None  # only if kernel features have replaced the columns

    @classmethod
    def learn(
        cls, arguments: Given, intercept: bool, features: Sequence[Hashable] | None
    ) -> "MultiOutputReader":
        """Return a reader for data with the same columns as this training data."""
        x = Matrix.learn(arguments.data, "X", "x", features)
        return cls(_terms(x, None, intercept), x, _outputs(as_frame(arguments.y, "Y")))

    def read(self, arguments: Given, purpose: Purpose) -> Table:
        per_row = "task", "common", "offset", "weights", "trials", "groups", "choice_set"
        arguments.refuse(*per_row, because="the tasks are multi-output")
        require_same_order(X=arguments.data, Y=arguments.y)
        x, missing = self.x.read(arguments.data)
        num_rows = x.shape[0]
        labels = self.outputs
        y = None
        observed = np.ones((num_rows, len(labels)), dtype=bool)
        if arguments.y is not None:
            labels, y, observed = self._responses(arguments.y, num_rows)

        complete = usable_rows(missing, np.ones(num_rows), purpose)
        kept = observed & complete[:, None]
        if purpose is Purpose.FIT and not kept.any():
            raise ValueError("Y has no observed values on the complete rows of X.")
        row, task = np.nonzero(kept[complete])
        return Table(
            design=_design(self.terms, [x], complete),
            task=task,
            labels=labels,
            y=None if y is None else pd.Series(y[kept], dtype=_shared_categories(arguments.y)),
            weights=np.broadcast_to(1.0, task.shape),
            offset=np.broadcast_to(0.0, task.shape),
            kept=kept,
            row=row,
            levels=ordered_levels(labels),
        )

    def with_tasks(self, labels: pd.Index) -> Reader:
        # A task that a file left out keeps its column of Y, so the columns only ever grow.
        new = labels[locate(labels, self.outputs) < 0]
        return (
            replace(self, outputs=self.outputs.append(new).rename(self.outputs.name))
            if len(new)
            else self
        )

    def _responses(self, values: MatrixLike, num_rows: int) -> tuple[pd.Index, np.ndarray, Mask]:
        """Return the task labels, the values of Y, and a mask of the observed ones."""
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


def _shared_categories(values: object) -> pd.CategoricalDtype | None:
    """Return the categorical dtype that all columns share, if any, so that its order is kept."""
    first, *others = values.dtypes if isinstance(values, pd.DataFrame) else [None]
    shared = isinstance(first, pd.CategoricalDtype) and all(other == first for other in others)
    return first if shared else None


def _outputs(frame: pd.DataFrame) -> pd.Index:
    """Return the column names of Y as task labels."""
    if frame.shape[1] == 0:
        raise ValueError("Y has no columns, so there are no tasks.")
    return frame.columns.to_flat_index().rename("task")
