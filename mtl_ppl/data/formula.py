"""Read a data frame through an lme4-style formula."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import (
    Floats,
    as_floats,
    holds_numbers,
    require_columns,
    require_distinct,
    require_same_order,
)
from mtl_ppl.data.encoding import Encoding, columns_of, terms_of
from mtl_ppl.data.labels import code_labels, ordered_levels
from mtl_ppl.data.syntax import ParsedFormula, column_name, parse
from mtl_ppl.data.table import (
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
    groups: tuple[str, ...]
    features: Encoding
    offsets: tuple[Encoding, ...]
    response: Encoding | str | None  # an expression, or a column as it stands
    weights_column: str | None
    offset_column: str | None
    needs_offset_array: bool
    failures: Encoding | None  # the second part of cbind()
    trials_column: str | None
    needs_trials_array: bool

    @classmethod
    def learn(cls, formula: str, given: Given) -> tuple["FormulaReader", Table]:
        """Return the reader, and the training rows."""
        parsed = parse(formula)
        frame = _require_frame(given.data)
        response = parsed.response and column_name(parsed.response)
        computed, failures, offsets = _expressions(parsed)
        if failures:
            given.refuse("trials", because="cbind() already gives them")
        columns = [response] if response else []
        for text in [*computed, *failures, parsed.outer, *offsets]:
            columns += columns_of(text, frame)
        rows = _Rows.select(given, [*columns, *parsed.groups], Purpose.FIT)

        features, matrix = Encoding.learn(parsed.outer, rows.frame)
        reader = cls(
            formula=formula,
            terms=_split_terms(parsed, features, rows.frame),
            groups=parsed.groups,
            features=features,
            offsets=tuple(Encoding.learn(text, rows.frame)[0] for text in offsets),
            response=Encoding.learn(computed[0], rows.frame)[0] if computed else response,
            weights_column=given.weights if isinstance(given.weights, str) else None,
            offset_column=given.offset if isinstance(given.offset, str) else None,
            needs_offset_array=given.offset is not None and not isinstance(given.offset, str),
            failures=Encoding.learn(failures[0], rows.frame)[0] if failures else None,
            trials_column=given.trials if isinstance(given.trials, str) else None,
            needs_trials_array=given.trials is not None and not isinstance(given.trials, str),
        )
        return reader, reader._table(rows, matrix, Purpose.FIT)

    @property
    def description(self) -> str:  # type: ignore[override]
        return " ".join(self.formula.split())

    def read(self, given: Given, purpose: Purpose) -> Table:
        frame = _require_frame(given.data)
        given.refuse("y", "task", "common", because="the formula finds it in the frame")
        if given.offset is None:
            if self.needs_offset_array:
                raise ValueError("The fit used an offset, so pass offset= for these rows too.")
            given = given._replace(offset=self.offset_column)
        elif not (self.needs_offset_array or self.offset_column):
            given.refuse("offset", because="the tasks were built without offset=")
        if purpose is Purpose.FIT and given.weights is None and self.weights_column in frame:
            given = given._replace(weights=self.weights_column)

        columns = [name for part in (self.features, *self.offsets) for name in part.numeric]
        if purpose is not Purpose.PREDICT:
            columns += self._response_columns
        given = given._replace(trials=self._find_trials(given, purpose))
        rows = _Rows.select(given, [*columns, *self.groups], purpose)
        return self._table(rows, self.features.matrix(rows.frame), purpose)

    @property
    def learned(self) -> Any:
        parts = (self.features, *self.offsets, self.response, self.failures)
        return [part.learned for part in parts if isinstance(part, Encoding)]

    @property
    def _response_columns(self) -> list[str]:
        parts = filter(None, (self.response, self.failures))
        return [name for p in parts for name in ([p] if isinstance(p, str) else p.numeric)]

    def _find_trials(self, given: Given, purpose: Purpose) -> Any:
        """Return the trials of new rows, or their column's name, unless cbind() will add them."""
        if not (self.failures or self.trials_column or self.needs_trials_array):
            given.refuse("trials", because="the tasks were built without trials")
            return None
        if purpose is Purpose.PREDICT:
            return self._trials_at_hand(given.data) if given.trials is None else given.trials
        if self.failures:
            given.refuse("trials", because="cbind() already gives them")
        elif given.trials is None and self.needs_trials_array:
            raise ValueError("The tasks were built with trials=, so pass it for these rows too.")
        return self.trials_column if given.trials is None else given.trials

    def _trials_at_hand(self, frame: pd.DataFrame) -> Floats | None:
        """Return what trials the frame holds. A mean needs none, so nothing here is an error."""
        columns = [self.trials_column] if self.trials_column else self._response_columns
        if self.needs_trials_array or not all(
            c in frame and holds_numbers(frame[c]) for c in columns
        ):
            return None
        complete = frame[columns].notna().all(axis=1).to_numpy()
        trials, known = np.full(len(frame), np.nan), frame.loc[complete, list(set(columns))]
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
        (task, labels), order = code_labels(groups), np.argsort(self.terms.display_order)
        return Table(
            design=matrix if (np.diff(order) > 0).all() else matrix.T[order].T,
            task=task,
            labels=labels.rename(":".join(self.groups)),
            y=y,
            weights=rows.weights,
            offset=sum((_single_column(part, rows.frame) for part in self.offsets), rows.offset),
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
    def select(cls, given: Given, columns: list[str], purpose: Purpose) -> "_Rows":
        frame = given.data
        require_same_order(
            frame=frame, weights=given.weights, offset=given.offset, trials=given.trials
        )
        require_columns(frame, columns)
        missing: dict[Hashable, Mask] = {c: missing_values(frame[c], c) for c in columns}

        def per_row(values: Any, name: str, default: float, needed: bool = True) -> Floats:
            if isinstance(values, str):
                require_columns(frame, [values])
                name, values = values, frame[values]
            numbers = read_numbers(values, name, len(frame), default)
            missing[name] = missing.get(name, False) | (np.isnan(numbers) & needed)
            return numbers

        weights = per_row(given.weights, "weights", 1.0)
        offset = per_row(given.offset, "offset", 0.0)
        trials = None
        if given.trials is not None:
            trials = per_row(given.trials, "trials", 1.0, purpose is not Purpose.PREDICT)
            require_counts(trials, "trials")
        kept = usable_rows(missing, weights, purpose)
        if not kept.all():
            frame = frame.loc[kept, list(dict.fromkeys(columns))]
        # What the user gave is copied in any case, since it may be changed later.
        weights = weights[: kept.sum()] if given.weights is None else weights[kept]
        offset = offset[: kept.sum()] if given.offset is None else offset[kept]
        return cls(frame, weights, offset, None if trials is None else trials[kept], kept)


def _require_frame(data: Any) -> pd.DataFrame:
    if not isinstance(data, pd.DataFrame):
        raise TypeError(
            f"With a formula, the data must be a pandas or Polars frame, not {type(data).__name__}."
        )
    return data


def texts_of(formula: str) -> list[str]:
    """Return the bar-free formulas that a reader of this one evaluates."""
    parsed = parse(formula)
    return [parsed.outer, *(text for texts in _expressions(parsed) for text in texts)]


def _expressions(parsed: ParsedFormula) -> list[list[str]]:
    """Return the formulas of any computed response, any failures, and the offsets."""
    computed = None if column_name(parsed.response or "") else parsed.response
    parts = [computed], [parsed.failures], parsed.offsets
    return [[_expression(text) for text in texts if text] for texts in parts]


def _expression(text: str) -> str:
    """Return a formula whose one column is this arithmetic expression."""
    name = column_name(text)
    return f"0 + `{name}`" if name else f"0 + I({text})"


def _single_column(encoding: Encoding, frame: pd.DataFrame) -> Floats:
    if encoding.levels or len(encoding.names) != 1:
        raise ValueError(f"{str(encoding.formula)!r} must give one column of numbers.")
    return encoding.matrix(frame)[:, 0]


def _split_terms(parsed: ParsedFormula, outer: Encoding, frame: pd.DataFrame) -> Terms:
    """Find the bar's terms among the outer ones."""
    require_distinct(outer.names, "The formula's terms")
    columns = outer.term_columns
    bar = terms_of(parsed.varying)
    if not bar:
        raise ValueError(f"Nothing varies by task in '({parsed.varying} | ...)'.")
    for term in bar:
        if term == "1" and term not in columns:
            raise ValueError(
                "The intercept varies in the bar but is removed outside it. Keep it outside, or "
                f"write '(0 + {parsed.varying} | ...)'."
            )
        if term not in columns:
            raise ValueError(
                f"'{term}' is in the bar but not outside it. A varying term needs an average "
                f"too: write '... ~ {term} + ... + ({parsed.varying} | ...)'."
            )
    if any(factor.expr in outer.levels for term in bar for factor in term.factors):
        with gathering():  # the outer terms have warned already
            alone = Encoding.learn(parsed.varying, frame)[0].term_columns
        if clash := [term for term in bar if len(alone[term]) != len(columns[term])]:
            raise ValueError(
                f"'{clash[0]}' is coded with different columns inside and outside the bar. Give "
                "both the same intercept and lower-order terms: '0 +' in both or in neither."
            )
    varying = sorted(index for term in bar for index in columns[term])
    if not varying:
        raise ValueError(f"Nothing varies by task: '{parsed.varying}' has only one level.")
    common = [index for index in range(len(outer.names)) if index not in varying]
    position = np.argsort(varying + common).tolist()
    return Terms(
        varying=tuple(outer.names[index] for index in varying),
        common=tuple(outer.names[index] for index in common),
        intercept=position[0] if terms_of("1")[0] in columns else None,
        display_order=tuple(position),
    )
