"""Choose the rows of a frame that a formula can use."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from mtl_ppl.data.choice_sets import code_sets
from mtl_ppl.data.columns import ColumnLike, Floats, as_column, require_columns, require_same_order
from mtl_ppl.data.formula.expressions import Columns
from mtl_ppl.data.formula.variables import Variable
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.row_checks import missing_values, read_numbers, require_counts, usable_rows
from mtl_ppl.data.table import Given, Mask, Purpose


class Rows(NamedTuple):
    """The usable rows of a frame, with their weights, offsets and trials."""

    columns: Columns
    weights: Floats
    offset: Floats
    trials: Floats | None
    kept: Mask
    # For choices, these have the code and the `choice_set` of every row of the frame.
    sets: Indices | None = None
    set_labels: pd.Series | None = None

    @property
    def size(self) -> int:
        return len(self.weights)


class GivenRows:
    """All the rows of a frame, and which of them lack what."""

    def __init__(
        self,
        arguments: Given,
        variables: Sequence[Variable],
        other_columns: Sequence[str],
        purpose: Purpose,
    ) -> None:
        frame: pd.DataFrame = arguments.data
        require_same_order(
            frame=frame,
            weights=arguments.weights,
            offset=arguments.offset,
            trials=arguments.trials,
            choice_set=arguments.choice_set,
        )
        names = [name for variable in variables for name in variable.inputs] + [*other_columns]
        require_columns(frame, names)
        self._arguments, self._purpose = arguments, purpose
        self._columns = {name: frame[name] for name in dict.fromkeys(names)}
        needed = set(other_columns).union(*(variable.needed for variable in variables))
        self._missing: dict[Hashable, Mask] = {
            name: missing_values(column, name)
            for name, column in self._columns.items()
            if name in needed
        }
        self._weights = self._numbers(arguments.weights, "weights", 1.0)
        self._offset = self._numbers(arguments.offset, "offset", 0.0)
        self._trials = None
        if arguments.trials is not None:
            trials = self._numbers(arguments.trials, "trials", 1.0, purpose is not Purpose.PREDICT)
            self._trials = require_counts(trials, "trials")
        self._sets, self._set_labels = None, None
        if (given := arguments.choice_set) is not None:
            label = "choice_set"
            if isinstance(given, str):
                require_columns(frame, [given])
                label, given = given, frame[given]
            self._set_labels = as_column(given, label, len(frame))
            of_tasks = {name: frame[name] for name in other_columns}
            self._sets = code_sets({**of_tasks, label: self._set_labels})

    def _numbers(
        self, values: ColumnLike | None, name: str, default: float, needed: bool = True
    ) -> Floats:
        frame: pd.DataFrame = self._arguments.data
        if isinstance(values, str):
            require_columns(frame, [values])
            name, values = values, frame[values]
        numbers = read_numbers(values, name, len(frame), default)
        self._missing[name] = self._missing.get(name, False) | (np.isnan(numbers) & needed)
        return numbers

    def for_training(self) -> Columns:
        """Return the rows that have every needed column and a positive weight."""
        complete = self._complete()
        if not complete.any():
            # This says why there are none.
            usable_rows(self._missing, self._weights, Purpose.FIT, self._sets)
        return self._only(complete)

    def usable(self, variables: Iterable[Variable]) -> Rows:
        """Return those of the complete rows for which each of these variables has a result."""
        missing = dict(self._missing)
        if uncertain := [each for each in variables if each.optional or each.gives_missing]:
            complete = self._complete()
            columns = self._only(complete)
            for variable in uncertain if complete.any() else ():
                missing[variable.name] = np.zeros_like(complete)
                missing[variable.name][complete] = variable.missing(columns)
        kept = usable_rows(missing, self._weights, self._purpose, self._sets)
        # The user's arrays are copied by the mask, since they may be changed later. The defaults
        # are constant, so a slice of them is enough.
        first = slice(kept.sum())
        return Rows(
            columns=self._only(kept),
            weights=self._weights[first if self._arguments.weights is None else kept],
            offset=self._offset[first if self._arguments.offset is None else kept],
            trials=None if self._trials is None else self._trials[kept],
            kept=kept,
            sets=self._sets,
            set_labels=self._set_labels,
        )

    def _complete(self) -> Mask:
        return usable_rows(self._missing, self._weights, Purpose.SCORE, self._sets)

    def _only(self, kept: Mask) -> Columns:
        if kept.all():
            return self._columns
        return {name: column[kept] for name, column in self._columns.items()}
