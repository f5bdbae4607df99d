"""A bar-free formula as a matrix, by formulaic, guarded against its silent misreads."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from formulaic import Formula, ModelSpec
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.parser.types import Factor
from formulaic.transforms import C

from mtl_ppl.data.columns import MAX_DENSE_CELLS, Floats, as_floats, holds_numbers, require_columns
from mtl_ppl.data.syntax import names_in
from mtl_ppl.data.table import INTERCEPT
from mtl_ppl.data.text import check_categories
from mtl_ppl.support.messages import listing

# R's names for what formulaic lacks. Nothing from the caller's scope is visible.
_FUNCTIONS = {"factor": C, "sqrt": np.sqrt, "abs": np.abs, "log1p": np.log1p}
_WAS_NUMERIC = "It held numbers in the training data."


@dataclass(frozen=True, eq=False)
class Encoding:
    """The transforms and category levels that one formula learned from the training rows."""

    text: str
    numeric: dict[str, bool]  # for each column in use, whether it held numbers
    names: tuple[str, ...]
    term_columns: dict[Any, list[int]]  # for the reader that is being learned
    spec: ModelSpec | None  # None if every term is a numeric column as it stands

    @classmethod
    def learn(cls, text: str, frame: pd.DataFrame) -> tuple["Encoding", Floats]:
        """Return the encoding, and the matrix of these complete rows."""
        numeric = {name: holds_numbers(frame[name]) for name in columns_of(text, frame)}
        formula = _parse(text)
        # Formulaic takes milliseconds even to copy columns, which is much of a small fit.
        if all(_is_plain(term, numeric) for term in formula):
            names = tuple(INTERCEPT if term == "1" else term.factors[0].expr for term in formula)
            encoding = cls(text, numeric, names, {t: [i] for i, t in enumerate(formula)}, None)
            return encoding, encoding.matrix(frame)

        inputs = _inputs(formula, frame, numeric)
        _refuse_too_many_dummies(formula, inputs)
        for name in inputs.columns.difference(_declared_categories(formula)):
            if inputs[name].dtype == object:
                check_categories(inputs[name], name)
        with _explaining(text):
            matrix = _spec(formula).get_model_matrix(inputs, context=_FUNCTIONS)
        spec = matrix.model_spec
        encoding = cls(text, numeric, tuple(spec.column_names), dict(spec.term_indices), spec)
        values = encoding._finite(matrix)
        encoding._require_row_wise(frame, values)
        return encoding, values

    @classmethod
    def restore(cls, text: str, numeric: dict[str, bool], names: Any, learned: Any) -> "Encoding":
        """Return an encoding from what it `learned`, without evaluating anything."""
        if learned is None:
            return cls(text, numeric, names, {}, None)
        transforms, levels = learned
        encoders = {n: (Factor.Kind.CATEGORICAL, {"categories": x}) for n, x in levels.items()}
        spec = _spec(_parse(text)).update(transform_state=transforms, encoder_state=encoders)
        return cls(text, numeric, names, {}, spec)

    @property
    def learned(self) -> Any:
        """The transforms' state and the levels, as plain data."""
        return self.spec and (self.spec.transform_state, self.levels)

    @property
    def formula(self) -> Formula:
        return _parse(self.text)

    @property
    def levels(self) -> dict[str, list[Any]]:
        """The levels of each categorical factor."""
        states = self.spec.encoder_state.items() if self.spec else ()
        return {name: state["categories"] for name, (_, state) in states if "categories" in state}

    def matrix(self, frame: pd.DataFrame) -> Floats:
        """Return the matrix of new, complete rows."""
        if len(frame) == 0:
            return np.empty((0, len(self.names)))
        if self.spec is None:
            values = np.ones((len(frame), len(self.names)), order="F")
            for name in self.numeric:
                values[:, self.names.index(name)] = as_floats(frame[name], name, _WAS_NUMERIC)
            return values
        inputs = _inputs(self.formula, frame, self.numeric)
        for factor in _factors(self.formula):
            if factor.expr in self.levels:
                self._refuse_new_levels(factor, inputs, self.spec)
        with _explaining(str(self.formula)):
            return self._finite(self.spec.get_model_matrix(inputs, context=_FUNCTIONS))

    def _refuse_new_levels(self, factor: Any, inputs: pd.DataFrame, spec: ModelSpec) -> None:
        # Formulaic would code a new level as the reference level.
        if factor.eval_method.value == "lookup":
            found = inputs[factor.expr].unique()
        else:
            with _explaining(factor.expr):
                found = _evaluate_levels(factor, inputs, spec.transform_state)
        known = self.levels[factor.expr]
        if new := list(pd.Index(list(found), dtype=object).difference(known, sort=False)):
            raise ValueError(
                f"{factor.expr!r} has a level that the training data lacks: {listing(new)}. "
                f"The known levels are {listing(known)}."
            )

    def _finite(self, matrix: Any) -> Floats:
        values = np.asarray(matrix, dtype=np.float64)
        if not np.isfinite(values).all():
            names = np.array(self.names)[~np.isfinite(values).all(axis=0)]
            raise ValueError(
                f"{listing(names)} is NaN or infinite on rows whose inputs are finite. Check the "
                "transform's domain: the log of zero, say, or the scale of a constant."
            )
        return values

    def _require_row_wise(self, frame: pd.DataFrame, values: Floats) -> None:
        """Refuse a transform such as I(x - x.mean()), which new data would recompute."""
        if not code_in(self.text):
            return
        for row in (0, len(frame) - 1):
            alone = self.matrix(frame.iloc[[row]])[0]
            differs = np.abs(alone - values[row]) > 1e-9 * np.abs(values).max(axis=0)
            if differs.any():
                raise ValueError(
                    f"{listing(np.array(self.names)[differs])} depends on other rows, so it would "
                    "change at prediction. Use center() or scale(), or add it as a column."
                )


def columns_of(text: str, frame: pd.DataFrame) -> list[str]:
    """Return the frame's columns that a bar-free formula reads."""
    names = []
    for factor in _factors(_parse(text)):
        if factor.eval_method.value == "lookup":
            names.append(factor.expr)
        elif factor.eval_method.value == "python":
            names += [name for name in names_in(factor.expr) if name in frame.columns]
    require_columns(frame, names)
    return list(dict.fromkeys(names))


def terms_of(text: str) -> list[Any]:
    """Return formulaic's terms, which compare equal however their factors are ordered."""
    return list(_parse(text))


@lru_cache(maxsize=256)
def _parse(text: str) -> Formula:
    with _explaining(text):
        formula = Formula(text)
    if not hasattr(formula, "ordering"):
        raise ValueError(f"Cannot read {text!r}: a bar term must be added on its own, with '+'.")
    return formula


def code_in(text: str) -> list[str]:
    """Return the Python expressions that a bar-free formula would evaluate."""
    return [f.expr for f in _factors(_parse(text)) if f.eval_method.value == "python"]


def _spec(formula: Formula) -> ModelSpec:
    return ModelSpec(formula=formula, output="numpy", na_action="ignore")


def _factors(formula: Formula) -> list[Any]:
    return list(dict.fromkeys(factor for term in formula for factor in term.factors))


def _is_plain(term: Any, numeric: dict[str, bool]) -> bool:
    first, *others = term.factors
    return not others and (term == "1" or numeric.get(first.expr, False))


def _declared_categories(formula: Formula) -> list[str]:
    calls = [f.expr for f in _factors(formula) if f.expr.startswith(("factor(", "C("))]
    return [name for call in calls for name in names_in(call)]


def _inputs(formula: Formula, frame: pd.DataFrame, numeric: dict[str, bool]) -> pd.DataFrame:
    """Return the columns in use, in dtypes that formulaic reads as intended."""
    declared = _declared_categories(formula)
    columns: dict[str, Any] = {}
    for name, was_numeric in numeric.items():
        column = frame[name]
        if was_numeric and name in declared:
            columns[name] = pd.Series(column.tolist())
        elif was_numeric:
            # Powers and products of integer columns would overflow in silence.
            columns[name] = as_floats(column, name, _WAS_NUMERIC)
        elif isinstance(column.dtype, pd.CategoricalDtype):
            columns[name] = column.array.remove_unused_categories()
        else:
            columns[name] = pd.Series(column.to_numpy(dtype=object), dtype=object)
    return pd.DataFrame(columns, index=pd.RangeIndex(len(frame)), copy=False)


def _refuse_too_many_dummies(formula: Formula, inputs: pd.DataFrame) -> None:
    """Refuse a term, such as a column of identifiers, whose dummies would exhaust memory."""
    declared = _declared_categories(formula)
    levels = {n: c.nunique() for n, c in inputs.items() if n in declared or c.dtype != np.float64}
    for term in formula:
        names = {name for f in term.factors for name in (f.expr, *names_in(f.expr))}
        width = math.prod(levels.get(name, 1) for name in names)
        if width * len(inputs) > MAX_DENSE_CELLS:
            raise ValueError(
                f"'{term}' would become {width:,} dummy columns of {len(inputs):,} rows, and the "
                f"limit is {MAX_DENSE_CELLS:,} cells. Convert it to numbers, merge its levels, "
                "or make it the task."
            )


def _evaluate_levels(factor: Any, inputs: pd.DataFrame, transform_state: dict[str, Any]) -> Any:
    """Return the values that a categorical expression takes on these rows."""
    found = []

    def record(data: Any, *_: Any, **__: Any) -> Any:
        found.extend(pd.unique(pd.Series(data)))
        return np.zeros(len(inputs))

    spec = ModelSpec(
        formula=Formula(f"0 + {{{factor.expr}}}"),
        na_action="ignore",
        transform_state=dict(transform_state),
    )
    matrix = spec.get_model_matrix(inputs, context={**_FUNCTIONS, "factor": record, "C": record})
    return found or matrix.model_spec.encoder_state[factor.expr][1]["categories"]


@contextmanager
def _explaining(text: str) -> Iterator[None]:
    """Report formulaic's failures as a ValueError about the formula."""
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", DataMismatchWarning)
            yield
    except (FormulaicError, DataMismatchWarning, SyntaxError) as error:
        raise ValueError(
            f"Cannot evaluate {text!r}: {error}\nInside a function, write Python (x**2, not x^2) "
            "and put unusual column names in `backticks`."
        ) from error
