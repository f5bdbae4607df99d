"""The public container for the data of many related tasks."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from mtl_ppl.data.arrays import ArrayReader, MultiOutputReader
from mtl_ppl.data.columns import ColumnLike, MatrixLike, as_dense
from mtl_ppl.data.context import Context
from mtl_ppl.data.features import FeatureMap, MappedReader
from mtl_ppl.data.formula import FormulaReader
from mtl_ppl.data.inputs import Inputs
from mtl_ppl.data.table import Given, Mask, Purpose, Reader, Table, WeightType
from mtl_ppl.data.text import warn_of_lookalikes
from mtl_ppl.data.weights import (
    WeightedReader,
    require_plain_frequencies,
    with_meaning,
    with_stated_weights,
)
from mtl_ppl.support.messages import counted, listing, warn


class TaskData(NamedTuple):
    """The contents of a `Tasks`: how its data was read, its rows, and its task-level inputs."""

    reader: Reader
    table: Table
    context: Context

    def only(self, chosen: Mask) -> "TaskData":
        """Return the same tasks with only these observations."""
        return self._replace(table=self.table.only(chosen))

    def mapped(self, features: FeatureMap) -> "TaskData":
        """Return the same tasks, with these features as their varying terms."""
        reader = MappedReader(_with_inputs(self.reader, self.table), features)
        return TaskData(reader, features(self.table), self.context)


def _with_inputs(reader: Reader, table: Table) -> Reader:
    """Return the reader with a record of the table's columns. That of a formula has one already."""
    if isinstance(reader, WeightedReader):
        return replace(reader, source=_with_inputs(reader.source, table))
    if not isinstance(reader, ArrayReader | MultiOutputReader):
        return reader
    frame = pd.DataFrame(as_dense(table.design), copy=False)
    columns = {name: frame[place] for place, name in enumerate(reader.terms.names)}
    return replace(reader, inputs=Inputs.of(columns))


class Tasks:
    """The rows of many related prediction problems.

    Tasks are ordered by sorted label, or in category order. Rows with a missing value are
    dropped with one warning. Use `from_formula` for a data frame with categories or transforms,
    and `from_multioutput` when all tasks share the same rows.

    Args:
        X: An array, a pandas or Polars frame, or a SciPy sparse matrix. Each task has its own
            coefficient for every column.
        y: The response, or None for tasks that are only simulated.
        task: The task label of each row.
        intercept: Whether to put a varying `Intercept` before the columns of `X`.
        common: Further columns, each with one coefficient for all tasks.
        groups: Further grouping factors, each with a varying intercept: a dictionary or a data
            frame that has, under each factor's name, the label of each row.
        features: Names for the columns of `X`.
        weights: A weight for each row. 0 leaves the row out.
        weight_type: What a weight w means. "frequency": the row stands for w identical rows.
            "precision": its noise variance is `noise_sd`² / w, as in `lmer`. "sampling": w is a
            survey weight, so only ratios matter, and the standard errors allow for them. None
            means frequencies if that is plain, and is otherwise an error: they must be whole
            numbers, and for a continuous response must average at most 20.
        offset: A known part of each row's linear predictor.
        trials: For `Binomial`, the number of trials that each response is out of.
        covariates: A data frame indexed by task, for a custom prior to read. Its columns hold
            numbers, text or categories. A Polars frame has no index, so it needs a column of task
            labels.
        choice_set: For `DiscreteChoice`, the choice that each row is an alternative of. Rows of
            one task with the same value are one choice, and `y` marks the chosen one. There is then
            no intercept, and a set that has a missing value is dropped whole.
    """

    def __init__(
        self,
        X: MatrixLike,
        y: ColumnLike | None = None,
        task: ColumnLike | None = None,
        intercept: bool = True,
        *,
        common: MatrixLike | None = None,
        groups: Mapping[str, ColumnLike] | MatrixLike | None = None,
        features: Sequence[Hashable] | None = None,
        weights: ColumnLike | None = None,
        weight_type: WeightType | None = None,
        offset: ColumnLike | None = None,
        trials: ColumnLike | None = None,
        covariates: MatrixLike | None = None,
        choice_set: ColumnLike | None = None,
    ) -> None:
        arguments = Given.of(
            X,
            y,
            task,
            common=common,
            offset=offset,
            weights=weights,
            trials=trials,
            groups=groups,
            choice_set=choice_set,
        )
        reader: Reader = ArrayReader.learn(arguments, intercept, features)
        reader = with_stated_weights(reader, arguments, weight_type)
        self._set_data(reader, reader.read(arguments, Purpose.FIT), covariates)

    @classmethod
    def from_formula(
        cls,
        formula: str,
        frame: MatrixLike,
        task: str | None = None,
        *,
        weights: ColumnLike | None = None,
        weight_type: WeightType | None = None,
        offset: ColumnLike | None = None,
        trials: ColumnLike | None = None,
        covariates: MatrixLike | None = None,
        choice_set: ColumnLike | None = None,
    ) -> "Tasks":
        """Build tasks from an lme4-style formula, such as `y ~ x + z + (x | user) + (1 | item)`.

        `task` names the grouping factor that gets the model's prior. By default it is that of the
        first bar, and of `a/b` the inner one. Terms in its bars vary by task, and the others
        outside the bars are common. The effects of further factors vary around zero.

        Transforms and category levels are remembered for new data. `weights`, `offset`, `trials`
        and `choice_set` are arrays or column names, and mean what they do for `Tasks`, as does
        `weight_type`. Leave the response out (`~ x + (x | task)`) for tasks that are only
        simulated.
        """
        arguments = Given.of(
            frame, offset=offset, weights=weights, trials=trials, choice_set=choice_set
        )
        reader, table = FormulaReader.learn(formula, arguments, task)
        tasks = cls.__new__(cls)
        tasks._set_data(
            with_stated_weights(reader, arguments, weight_type),
            table if weight_type is None else with_meaning(table, weight_type),
            covariates,
        )
        return tasks

    @classmethod
    def from_multioutput(
        cls,
        X: MatrixLike,
        Y: MatrixLike,
        intercept: bool = True,
        *,
        features: Sequence[Hashable] | None = None,
        covariates: MatrixLike | None = None,
    ) -> "Tasks":
        """Build one task per column of `Y`, in that order, all on the rows of `X`.

        NaN in `Y` marks a value that was not observed. In a sparse `Y`, an absent entry is an
        observed 0. `X` is stored once, however many tasks there are.
        """
        arguments = Given.of(X, Y)
        reader = MultiOutputReader.learn(arguments, intercept, features)
        tasks = cls.__new__(cls)
        tasks._set_data(reader, reader.read(arguments, Purpose.FIT), covariates)
        return tasks

    def _set_data(self, reader: Reader, table: Table, covariates: MatrixLike | None) -> None:
        warn_of_lookalikes(table.labels)
        for name, grouping in table.groups.items():
            warn_of_lookalikes(grouping.labels, f"labels of {name!r}", "levels")
        require_plain_frequencies(table)
        if table.weight_type == "frequency":
            _warn_of_proportions(table)
        self._data = TaskData(reader, table, Context.learn(table, covariates))

    @property
    def labels(self) -> pd.Index:
        """The task labels, in the order of every result."""
        return self._data.table.labels.copy()

    @property
    def features(self) -> tuple[Hashable, ...]:
        """The names of the varying terms."""
        return self._data.reader.terms.varying

    @property
    def num_tasks(self) -> int:
        """The number of tasks."""
        return len(self._data.table.labels)

    @property
    def num_features(self) -> int:
        """The number of varying terms, the intercept included."""
        return len(self.features)

    @property
    def num_rows(self) -> int:
        """The number of observations in use. A choice is one, however many its alternatives."""
        return len(self._data.table.task)

    def __repr__(self) -> str:
        noun = "row" if self._data.table.alternatives is None else "choice"
        sizes = f"{counted(self.num_tasks, 'task')}, {counted(self.num_rows, noun)}"
        common = listing(self._data.reader.terms.common) or "none"
        text = f"{sizes}; varying: {listing(self.features)}; common: {common}"
        groups = ", ".join(
            f"{name!r} ({counted(len(grouping.labels), 'level')})"
            for name, grouping in self._data.table.groups.items()
        )
        return f"Tasks({text}; groups: {groups})" if groups else f"Tasks({text})"


def _warn_of_proportions(table: Table) -> None:
    if table.weights.max() < 1 and table.weights.sum() < len(table.labels) + 1e-6:
        warn(
            f"The weights add up to {table.weights.sum():.3g}, so the data counts as that many "
            'rows. If only their ratios matter, use weight_type="sampling".'
        )


def data_of(tasks: Tasks) -> TaskData:
    """Return the contents of the tasks, for the library's other packages."""
    return tasks._data


def tasks_of(data: TaskData) -> Tasks:
    """Wrap the contents as a `Tasks`. This is the inverse of `data_of`."""
    tasks = Tasks.__new__(Tasks)
    tasks._data = data
    return tasks
