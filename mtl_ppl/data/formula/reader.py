"""`FormulaReader`, which turns a frame into a `Table`."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd

from mtl_ppl.data.choice_sets import as_choices
from mtl_ppl.data.columns import ColumnLike, Floats, as_floats, holds_numbers
from mtl_ppl.data.factors import grouping_by
from mtl_ppl.data.formula.bars import grouping_factors
from mtl_ppl.data.formula.coding import learn_choice_design, learn_designs
from mtl_ppl.data.formula.design import Design
from mtl_ppl.data.formula.expressions import Columns, Input
from mtl_ppl.data.formula.rows import GivenRows, Rows
from mtl_ppl.data.formula.terms import Formula
from mtl_ppl.data.formula.variables import Variable
from mtl_ppl.data.inputs import Inputs
from mtl_ppl.data.labels import code_labels, label_parts, one_label, ordered_levels
from mtl_ppl.data.row_checks import not_counts, require_counts
from mtl_ppl.data.table import Given, Grouping, Purpose, Reader, Table, Terms


class FurtherFactor(NamedTuple):
    """How to read a grouping factor other than the task."""

    columns: tuple[str, ...]  # after its bars
    design: Design

    def read(self, name: str, terms: Terms, rows: Rows, has_labels: bool) -> Grouping:
        design = None
        if terms.inputs:
            design = self.design.matrix(rows.columns, rows.size, terms.names, may_be_sparse=False)
        return grouping_by(name, _label_columns(rows, self.columns, has_labels), design)


@dataclass(frozen=True, eq=False)
class FormulaReader(Reader):
    """Reads frames with the transforms and category levels of the training frame."""

    formula: str
    terms: Terms
    task_columns: tuple[str, ...]  # after the task's bars
    design: Design
    offsets: tuple[Variable, ...]  # one for each offset() in the formula
    response: Variable | None
    failures: Variable | None  # the second argument of cbind()
    weights_column: str | None
    offset_column: str | None
    trials_column: str | None
    needs_offset_array: bool  # whether offset= was an array, so that new data needs one too
    needs_trials_array: bool
    further: tuple[FurtherFactor, ...] = ()  # in the order of `terms.groups`
    choice_column: str | None = None
    needs_choice_array: bool = False
    inputs: Inputs | None = None  # of the training frame. A loaded fit has none.

    @classmethod
    def learn(
        cls, text: str, arguments: Given, task: str | None = None
    ) -> tuple["FormulaReader", Table]:
        """Learn from the training frame, and return the reader and the frame's rows."""
        frame = _named_frame(arguments.data)
        arguments = arguments._replace(data=frame)
        weights, offset, trials, choice_set = (
            given if isinstance(given, str) else None
            for given in (
                arguments.weights,
                arguments.offset,
                arguments.trials,
                arguments.choice_set,
            )
        )
        reserved = [name for name in (weights, offset, trials, choice_set) if name]
        formula = Formula.read(text, dict.fromkeys(frame.columns), reserved)
        factors = grouping_factors(formula.bars, task, text)
        if formula.failures:
            arguments.refuse("trials", because="cbind() already gives them")

        left = [side for side in (formula.response, formula.failures) if side]
        all_terms = chain(formula.terms, *(factor.terms for factor in factors))
        in_terms = [variable for term in all_terms for variable in term]
        variables = list(dict.fromkeys(left + in_terms + formula.offsets))
        labels = [column for factor in factors for column in factor.columns]
        given_rows = GivenRows(arguments, variables, labels, Purpose.FIT)
        columns = given_rows.for_training()
        trained = {variable: variable.trained(columns) for variable in variables}
        rows = given_rows.usable(trained.values())
        learn = learn_designs if rows.sets is None else learn_choice_design
        (design, terms), *others = learn(formula.terms, factors, trained, rows.columns, rows.size)
        further = list(zip(factors[1:], others, strict=True))

        # A plain column is passed on as it is, since the likelihood reads and checks its classes.
        response = formula.response
        if response and not isinstance(response.expression, Input):
            response = trained[response]
        reader = cls(
            formula=text,
            terms=replace(terms, groups=tuple((factor.name, own) for factor, (_, own) in further)),
            task_columns=factors[0].columns,
            design=design,
            offsets=tuple(trained[variable] for variable in formula.offsets),
            response=response,
            failures=formula.failures and trained[formula.failures],
            weights_column=weights,
            offset_column=offset,
            trials_column=trials,
            needs_offset_array=arguments.offset is not None and offset is None,
            needs_trials_array=arguments.trials is not None and trials is None,
            further=tuple(FurtherFactor(factor.columns, own) for factor, (own, _) in further),
            choice_column=choice_set,
            needs_choice_array=arguments.choice_set is not None and choice_set is None,
        )
        table = reader._table(rows, Purpose.FIT)
        return replace(reader, inputs=reader.inputs_in(rows.columns)), table

    @property
    def description(self) -> str:  # type: ignore[override]
        return " ".join(self.formula.split())

    @property
    def learned(self) -> list[object]:
        return [each.learned for each in (*self._left, *self._right)]

    @property
    def _left(self) -> list[Variable]:
        return [side for side in (self.response, self.failures) if side]

    @property
    def _right(self) -> list[Variable]:
        of_further = (factor.design.variables for factor in self.further)
        return list(chain(self.design.variables, *of_further, self.offsets))

    @property
    def input_names(self) -> list[str]:
        """The columns that a prediction reads, other than labels."""
        return list(dict.fromkeys(name for variable in self._right for name in variable.inputs))

    @property
    def in_factors(self) -> set[str]:
        """The columns that categories are made from, as by `factor(x)` or `cut(x, 3)`."""
        return {name for each in self._right if each.levels is not None for name in each.inputs}

    def inputs_in(self, columns: Columns) -> Inputs:
        """Return a record of the columns that a prediction reads."""
        return Inputs.of({name: columns[name] for name in self.input_names}, self.in_factors)

    def inputs_of_frame(self, data: object) -> Inputs:
        """Return that record of a frame's complete rows."""
        given = GivenRows(Given(_named_frame(data)), self._right, [], Purpose.PREDICT)
        return self.inputs_in(given.usable(self._right).columns)

    def read(self, arguments: Given, purpose: Purpose) -> Table:
        frame = _named_frame(arguments.data)
        arguments = arguments._replace(data=frame)
        arguments.refuse(
            "y", "task", "common", "groups", because="the formula finds it in the frame"
        )
        if arguments.offset is None:
            if self.needs_offset_array:
                raise ValueError("The fit used an offset, so pass offset= for these rows too.")
            arguments = arguments._replace(offset=self.offset_column)
        elif not (self.needs_offset_array or self.offset_column):
            arguments.refuse("offset", because="the tasks were built without offset=")
        if purpose is Purpose.FIT and arguments.weights is None and self.weights_column in frame:
            arguments = arguments._replace(weights=self.weights_column)
        arguments = arguments._replace(
            trials=self._find_trials(arguments, purpose), choice_set=self._find_sets(arguments)
        )

        variables = self._right
        if purpose is not Purpose.PREDICT:
            variables += self._left
        labels = list(chain(self.task_columns, *(factor.columns for factor in self.further)))
        if not arguments.has_labels:
            # Two tasks may number their choice sets alike, so any labels still tell those apart.
            labels = [name for name in labels if name in frame and arguments.choice_set is not None]
        rows = GivenRows(arguments, variables, labels, purpose).usable(variables)
        return self._table(rows, purpose, arguments.has_labels)

    def _find_sets(self, arguments: Given) -> ColumnLike | None:
        """Return the choice sets of new rows, or the name of their column."""
        if not (self.choice_column or self.needs_choice_array):
            arguments.refuse("choice_set", because="the tasks were built without it")
        elif arguments.choice_set is None and self.needs_choice_array:
            raise ValueError("The tasks were built with choice_set=, so pass it here too.")
        return self.choice_column if arguments.choice_set is None else arguments.choice_set

    def _find_trials(self, arguments: Given, purpose: Purpose) -> ColumnLike | None:
        """Return the trials of new rows, or the name of their column.

        The result is None if there are none, or if `_table` will compute them from cbind().
        """
        if not (self.failures or self.trials_column or self.needs_trials_array):
            arguments.refuse("trials", because="the tasks were built without trials")
            return None
        if purpose is Purpose.PREDICT:
            given = arguments.trials
            return self._available_trials(arguments.data) if given is None else given
        if self.failures:
            arguments.refuse("trials", because="cbind() already gives them")
        elif arguments.trials is None and self.needs_trials_array:
            raise ValueError("The tasks were built with trials=, so pass it for these rows too.")
        return self.trials_column if arguments.trials is None else arguments.trials

    def _available_trials(self, frame: pd.DataFrame) -> Floats | None:
        """Return the trials that the frame holds, with NaN where they are missing or invalid.

        Predicting a probability needs no trials, so nothing here is an error.
        """
        column = self.trials_column
        summands = [Variable(column, Input(column))] if column else self._left
        names = {name for summand in summands for name in summand.inputs}
        if self.needs_trials_array or not all(
            name in frame and holds_numbers(frame[name]) for name in names
        ):
            return None
        columns = {name: frame[name].mask(frame[name].isin([np.inf, -np.inf])) for name in names}
        trials = np.full(len(frame), np.nan)
        with suppress(ValueError):
            trials = np.sum([summand.numbers(columns, len(frame)) for summand in summands], axis=0)
        trials[np.isinf(trials)] = np.nan
        return np.where(not_counts(trials), np.nan, np.rint(trials))

    def _table(self, rows: Rows, purpose: Purpose, has_labels: bool = True) -> Table:
        y, trials = None, rows.trials
        if self.response and purpose is not Purpose.PREDICT:
            if self.failures:
                successes = _counts(self.response, rows, "The successes")
                y = pd.Series(successes, name=self.response.name)
                trials = successes + _counts(self.failures, rows, "The failures")
            else:
                y = _response(self.response, rows)
        columns = _label_columns(rows, self.task_columns, has_labels)
        task, labels = code_labels(columns)
        labels = labels.rename(":".join(self.task_columns))
        offsets = (offset.finite_numbers(rows.columns, rows.size) for offset in self.offsets)
        table = Table(
            design=self.design.matrix(
                rows.columns, rows.size, self.terms.names, may_be_sparse=purpose is not Purpose.FIT
            ),
            task=task,
            labels=labels,
            y=y,
            weights=rows.weights,
            offset=sum(offsets, rows.offset),
            kept=rows.kept,
            trials=trials,
            levels=ordered_levels(*columns),
            label_parts=label_parts(columns, task, labels),
            groups={
                name: factor.read(name, terms, rows, has_labels)
                for (name, terms), factor in zip(self.terms.groups, self.further, strict=True)
            },
        )
        if rows.sets is None:
            return table
        return as_choices(table, rows.sets, rows.set_labels, purpose)


def _label_columns(rows: Rows, names: tuple[str, ...], has_labels: bool) -> list[pd.Series]:
    return [rows.columns[name] for name in names] if has_labels else [one_label(rows.size)]


def _named_frame(data: object) -> pd.DataFrame:
    """Check that the data is a frame, and give its columns the names that a formula can spell."""
    if not isinstance(data, pd.DataFrame):
        raise TypeError(
            f"With a formula, the data must be a pandas or Polars frame, not {type(data).__name__}."
        )
    if data.columns.inferred_type == "string":
        return data
    return data.set_axis(list(map(str, data.columns)), axis=1)


def _response(variable: Variable, rows: Rows) -> pd.Series:
    if isinstance(variable.expression, Input):
        return rows.columns[variable.expression.name]
    if variable.levels is None or not rows.size:
        return pd.Series(variable.finite_numbers(rows.columns, rows.size))
    labels = variable.labels(variable.evaluate(rows.columns))
    codes = variable.codes(labels)
    return pd.Series(pd.Categorical.from_codes(codes, list(variable.levels), labels.ordered))


def _counts(variable: Variable, rows: Rows, subject: str) -> Floats:
    if isinstance(source := variable.expression, Input):
        values = as_floats(rows.columns[source.name], source.name, "cbind() takes two counts.")
    else:
        values = variable.finite_numbers(rows.columns, rows.size)
    advice = "cbind() takes the successes and the failures, as in cbind(y, n - y)."
    return require_counts(values, subject, advice)
