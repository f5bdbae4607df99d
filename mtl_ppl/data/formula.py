"""Read a data frame through an lme4-style formula."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import (
    ColumnLike,
    Floats,
    as_floats,
    holds_numbers,
    require_columns,
    require_distinct,
    require_same_order,
)
from mtl_ppl.data.encoding import Encoding, EncodingState, columns_of
from mtl_ppl.data.labels import code_labels, ordered_levels
from mtl_ppl.data.syntax import ParsedFormula, column_name, parse
from mtl_ppl.data.table import (
    INTERCEPT,
    Given,
    Mask,
    Purpose,
    Reader,
    Table,
    Terms,
    missing_values,
    not_counts,
    read_numbers,
    require_counts,
    usable_rows,
)
from mtl_ppl.support.messages import gathering


@dataclass(frozen=True, eq=False)
class FormulaReader(Reader):
    """Reads frames with the transforms and category levels of the training frame."""

    formula: str
    terms: Terms
    groups: tuple[str, ...]  # the columns after the bar, which identify the task
    features: Encoding  # of the terms outside the bar, which include those inside it
    offsets: tuple[Encoding, ...]  # one for each offset() in the formula
    response: Encoding | str | None  # an expression, or the name of a column
    weights_column: str | None
    offset_column: str | None
    needs_offset_array: bool  # whether offset= was an array, so that new data needs one too
    failures: Encoding | None  # the second argument of cbind()
    trials_column: str | None
    needs_trials_array: bool
    bar: Encoding | None = None  # None if all of the bar's columns are also outside it
    only_in_bar: tuple[int, ...] = ()

    @classmethod
    def learn(cls, formula: str, arguments: Given) -> tuple["FormulaReader", Table]:
        """Learn the encodings from the training frame, and return the reader and its rows."""
        parsed = parse(formula)
        frame = _require_frame(arguments.data)
        response = parsed.response and column_name(parsed.response)
        expressions = _expressions(parsed)
        if expressions.failures:
            arguments.refuse("trials", because="cbind() already gives them")
        columns = [response] if response else []
        for text in [
            *expressions.response,
            *expressions.failures,
            parsed.outer,
            parsed.varying,
            *expressions.offsets,
        ]:
            columns += columns_of(text, frame)
        rows = _Rows.select(arguments, [*columns, *parsed.groups], Purpose.FIT)

        def encode(text: str) -> Encoding:
            encoding, _ = Encoding.learn(text, rows.frame)
            return encoding

        features, matrix = Encoding.learn(parsed.outer, rows.frame)
        with gathering():  # the outer terms have warned already
            bar, _ = Encoding.learn(parsed.varying, rows.frame)
        terms, only_in_bar = _split_terms(features, bar)
        reader = cls(
            bar=bar if only_in_bar else None,
            only_in_bar=only_in_bar,
            formula=formula,
            terms=terms,
            groups=parsed.groups,
            features=features,
            offsets=tuple(encode(text) for text in expressions.offsets),
            response=encode(expressions.response[0]) if expressions.response else response,
            weights_column=arguments.weights if isinstance(arguments.weights, str) else None,
            offset_column=arguments.offset if isinstance(arguments.offset, str) else None,
            needs_offset_array=arguments.offset is not None
            and not isinstance(arguments.offset, str),
            failures=encode(expressions.failures[0]) if expressions.failures else None,
            trials_column=arguments.trials if isinstance(arguments.trials, str) else None,
            needs_trials_array=arguments.trials is not None
            and not isinstance(arguments.trials, str),
        )
        return reader, reader._table(rows, matrix, Purpose.FIT)

    @property
    def description(self) -> str:  # type: ignore[override]
        return " ".join(self.formula.split())

    def read(self, arguments: Given, purpose: Purpose) -> Table:
        frame = _require_frame(arguments.data)
        arguments.refuse("y", "task", "common", because="the formula finds it in the frame")
        if arguments.offset is None:
            if self.needs_offset_array:
                raise ValueError("The fit used an offset, so pass offset= for these rows too.")
            arguments = arguments._replace(offset=self.offset_column)
        elif not (self.needs_offset_array or self.offset_column):
            arguments.refuse("offset", because="the tasks were built without offset=")
        if purpose is Purpose.FIT and arguments.weights is None and self.weights_column in frame:
            arguments = arguments._replace(weights=self.weights_column)

        encodings = filter(None, (self.features, self.bar, *self.offsets))
        columns = [name for encoding in encodings for name in encoding.numeric]
        if purpose is not Purpose.PREDICT:
            columns += self._response_columns
        arguments = arguments._replace(trials=self._find_trials(arguments, purpose))
        rows = _Rows.select(arguments, [*columns, *self.groups], purpose)
        return self._table(rows, self.features.matrix(rows.frame), purpose)

    @property
    def learned(self) -> list[EncodingState | None]:
        encodings = (self.features, self.bar, *self.offsets, self.response, self.failures)
        return [encoding.learned for encoding in encodings if isinstance(encoding, Encoding)]

    @property
    def _response_columns(self) -> list[str]:
        encodings = filter(None, (self.response, self.failures))
        return [
            name
            for encoding in encodings
            for name in ([encoding] if isinstance(encoding, str) else encoding.numeric)
        ]

    def _find_trials(self, arguments: Given, purpose: Purpose) -> ColumnLike | None:
        """Return the trials of new rows, or the name of their column.

        The result is None if there are none, or if `_table` will compute them from cbind().
        """
        if not (self.failures or self.trials_column or self.needs_trials_array):
            arguments.refuse("trials", because="the tasks were built without trials")
            return None
        if purpose is Purpose.PREDICT:
            return (
                self._available_trials(arguments.data)
                if arguments.trials is None
                else arguments.trials
            )
        if self.failures:
            arguments.refuse("trials", because="cbind() already gives them")
        elif arguments.trials is None and self.needs_trials_array:
            raise ValueError("The tasks were built with trials=, so pass it for these rows too.")
        return self.trials_column if arguments.trials is None else arguments.trials

    def _available_trials(self, frame: pd.DataFrame) -> Floats | None:
        """Return the trials that the frame holds, with NaN where they are missing or invalid.

        Predicting a probability needs no trials, so nothing here is an error.
        """
        columns = [self.trials_column] if self.trials_column else self._response_columns
        if self.needs_trials_array or not all(
            c in frame and holds_numbers(frame[c]) for c in columns
        ):
            return None
        complete = frame[columns].notna().all(axis=1).to_numpy()
        trials = np.full(len(frame), np.nan)
        known = frame.loc[complete, list(set(columns))]
        with suppress(ValueError):
            if self.failures:
                trials[complete] = self._successes(known) + _single_column(self.failures, known)
            else:
                trials[complete] = as_floats(known[columns[0]], columns[0])
        return np.where(not_counts(trials), np.nan, trials)

    def _successes(self, frame: pd.DataFrame) -> Floats:
        if isinstance(self.response, Encoding):
            return _single_column(self.response, frame)
        return as_floats(frame[self.response], self.response, "cbind() takes two counts.")

    def _table(self, rows: "_Rows", matrix: Floats, purpose: Purpose) -> Table:
        """Assemble the table from the usable rows and their design matrix, in formula order."""
        if purpose is Purpose.PREDICT or self.response is None:
            y = None
        elif isinstance(self.response, str):
            y = rows.frame[self.response]
        else:
            y = pd.Series(_single_column(self.response, rows.frame))
        trials = rows.trials
        if self.failures and y is not None:
            advice = "cbind() takes the successes and the failures, as in cbind(y, n - y)."
            trials = require_counts(self._successes(rows.frame), "The successes", advice)
            failures = _single_column(self.failures, rows.frame)
            trials = trials + require_counts(failures, "The failures", advice)
        groups = [rows.frame[name] for name in self.groups]
        task, labels = code_labels(groups)
        if self.bar:
            matrix = np.hstack([matrix, self.bar.matrix(rows.frame)[:, list(self.only_in_bar)]])
        order = np.argsort(self.terms.display_order)
        return Table(
            design=matrix if (np.diff(order) > 0).all() else matrix.T[order].T,
            task=task,
            labels=labels.rename(":".join(self.groups)),
            y=y,
            weights=rows.weights,
            offset=sum(
                (_single_column(encoding, rows.frame) for encoding in self.offsets), rows.offset
            ),
            kept=rows.kept,
            trials=trials,
            levels=ordered_levels(*groups),
        )


@dataclass(frozen=True)
class _Rows:
    """The usable rows of a frame, with their weights, offsets and trials."""

    frame: pd.DataFrame
    weights: Floats
    offset: Floats
    trials: Floats | None
    kept: Mask

    @classmethod
    def select(cls, arguments: Given, columns: list[str], purpose: Purpose) -> "_Rows":
        """Keep the rows that are complete in these columns and have a positive weight."""
        frame: pd.DataFrame = arguments.data
        require_same_order(
            frame=frame, weights=arguments.weights, offset=arguments.offset, trials=arguments.trials
        )
        require_columns(frame, columns)
        missing: dict[Hashable, Mask] = {c: missing_values(frame[c], c) for c in columns}

        def per_row(
            values: ColumnLike | None, name: str, default: float, needed: bool = True
        ) -> Floats:
            if isinstance(values, str):
                require_columns(frame, [values])
                name, values = values, frame[values]
            numbers = read_numbers(values, name, len(frame), default)
            missing[name] = missing.get(name, False) | (np.isnan(numbers) & needed)
            return numbers

        weights = per_row(arguments.weights, "weights", 1.0)
        offset = per_row(arguments.offset, "offset", 0.0)
        trials = None
        if arguments.trials is not None:
            trials = per_row(arguments.trials, "trials", 1.0, purpose is not Purpose.PREDICT)
            require_counts(trials, "trials")
        kept = usable_rows(missing, weights, purpose)
        if not kept.all():
            frame = frame.loc[kept, list(dict.fromkeys(columns))]
        # The user's arrays are copied by the mask, since they may be changed later. The defaults
        # are constant, so a slice of them is enough.
        return cls(
            frame=frame,
            weights=weights[: kept.sum()] if arguments.weights is None else weights[kept],
            offset=offset[: kept.sum()] if arguments.offset is None else offset[kept],
            trials=None if trials is None else trials[kept],
            kept=kept,
        )


def _require_frame(data: object) -> pd.DataFrame:
    if not isinstance(data, pd.DataFrame):
        raise TypeError(
            f"With a formula, the data must be a pandas or Polars frame, not {type(data).__name__}."
        )
    return data


def texts_of(formula: str) -> list[str]:
    """Return every bar-free formula that a reader of this formula evaluates."""
    parsed = parse(formula)
    return [
        parsed.outer,
        parsed.varying,
        *(text for texts in _expressions(parsed) for text in texts),
    ]


class _Expressions(NamedTuple):
    """A one-column formula for each expression that is not a term of the design."""

    response: list[str]  # empty if the response is absent or a plain column
    failures: list[str]  # empty without cbind()
    offsets: list[str]


def _expressions(parsed: ParsedFormula) -> _Expressions:
    computed = None if column_name(parsed.response or "") else parsed.response
    return _Expressions(
        response=[_one_column_formula(computed)] if computed else [],
        failures=[_one_column_formula(parsed.failures)] if parsed.failures else [],
        offsets=[_one_column_formula(text) for text in parsed.offsets if text],
    )


def _one_column_formula(text: str) -> str:
    """Return a formula whose one column is this arithmetic expression."""
    name = column_name(text)
    return f"0 + `{name}`" if name else f"0 + I({text})"


def _single_column(encoding: Encoding, frame: pd.DataFrame) -> Floats:
    if encoding.levels or len(encoding.names) != 1:
        raise ValueError(f"{str(encoding.formula)!r} must give one column of numbers.")
    return encoding.matrix(frame)[:, 0]


def _split_terms(outer: Encoding, bar: Encoding) -> tuple[Terms, tuple[int, ...]]:
    """Return the terms, and the bar's columns that are not also outside it."""
    require_distinct(outer.names, "The formula's terms")
    if not bar.names:
        raise ValueError(f"Nothing varies by task in '({bar.text} | ...)'.")
    outside = {frozenset(name.split(":")): index for index, name in enumerate(outer.names)}
    matches = [outside.get(frozenset(name.split(":"))) for name in bar.names]
    only_in_bar = tuple(index for index, match in enumerate(matches) if match is None)
    names = [*outer.names, *(bar.names[index] for index in only_in_bar)]
    zero_mean = range(len(outer.names), len(names))
    varying = sorted(
        [*(match for match in matches if match is not None), *zero_mean],
        key=lambda index: (names[index] != INTERCEPT, index),
    )
    common = [index for index in range(len(names)) if index not in varying]
    position = np.argsort(varying + common).tolist()
    terms = Terms(
        varying=tuple(names[index] for index in varying),
        common=tuple(names[index] for index in common),
        intercept=position[names.index(INTERCEPT)] if INTERCEPT in names else None,
        display_order=tuple(position),
        zero_mean=tuple(sorted(position[index] for index in zero_mean)),
    )
    return terms, only_in_bar
