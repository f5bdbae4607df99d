"""Build the design matrix of a formula that has no bar term, with formulaic.

Formulaic accepts some input that it then misreads, such as a level that is new at prediction or
numbers stored as text. This module checks for those cases and raises an error.
"""

import math
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd
from formulaic import Formula, ModelSpec
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.parser.types import Factor, Term
from formulaic.transforms import C
from numpy.typing import ArrayLike

from mtl_ppl.data.columns import MAX_DENSE_VALUES, Floats, as_floats, holds_numbers, require_columns
from mtl_ppl.data.syntax import names_in
from mtl_ppl.data.table import INTERCEPT
from mtl_ppl.data.text import check_categories
from mtl_ppl.support.messages import listing

# R's names for what formulaic lacks. Nothing from the caller's scope is visible.
_FUNCTIONS = {"factor": C, "sqrt": np.sqrt, "abs": np.abs, "log1p": np.log1p}
_WAS_NUMERIC = "It held numbers in the training data."

# The state of each stateful transform, such as the mean in center(x), and each factor's levels.
EncodingState = tuple[dict[str, object], dict[str, list[Hashable]]]


@dataclass(frozen=True, eq=False)
class Encoding:
    """The transforms and category levels that one formula learned from the training rows."""

    text: str
    numeric: dict[str, bool]  # for each column in use, whether it held numbers
    names: tuple[str, ...]  # of the matrix's columns
    term_columns: dict[Term, list[int]]  # each term's columns; empty after `restore`
    spec: ModelSpec | None  # None if every term is the intercept or an untransformed number

    @classmethod
    def learn(cls, text: str, frame: pd.DataFrame) -> tuple["Encoding", Floats]:
        """Learn the encoding from rows with no missing values, and return it with their matrix."""
        numeric = {name: holds_numbers(frame[name]) for name in columns_of(text, frame)}
        formula = _parse(text)
        # Formulaic takes milliseconds even to copy columns, which is much of a small fit.
        if all(_is_plain(term, numeric) for term in formula):
            names = tuple(INTERCEPT if term == "1" else term.factors[0].expr for term in formula)
            term_columns = {term: [index] for index, term in enumerate(formula)}
            encoding = cls(text, numeric, names, term_columns, spec=None)
            return encoding, encoding.matrix(frame)

        inputs = _inputs(formula, frame, numeric)
        _refuse_too_many_dummies(formula, inputs)
        for name in inputs.columns.difference(_declared_categories(formula)):
            if inputs[name].dtype == object:
                check_categories(inputs[name], name)
        with _formula_errors(text):
            matrix = _spec(formula).get_model_matrix(inputs, context=_FUNCTIONS)
        spec = matrix.model_spec
        names = tuple(spec.column_names)
        encoding = cls(text, numeric, names, term_columns=dict(spec.term_indices), spec=spec)
        values = encoding._require_finite(matrix)
        encoding._require_row_wise(frame, values)
        return encoding, values

    @classmethod
    def restore(
        cls,
        text: str,
        numeric: dict[str, bool],
        names: tuple[str, ...],
        learned: EncodingState | None,
    ) -> "Encoding":
        """Rebuild a saved encoding from its `learned` state, without running the formula's code."""
        if learned is None:
            return cls(text, numeric, names, term_columns={}, spec=None)
        transforms, levels = learned
        encoders = {n: (Factor.Kind.CATEGORICAL, {"categories": x}) for n, x in levels.items()}
        spec = _spec(_parse(text)).update(transform_state=transforms, encoder_state=encoders)
        return cls(text, numeric, names, term_columns={}, spec=spec)

    @property
    def learned(self) -> EncodingState | None:
        """The state of the transforms and the levels of the factors, as plain data for saving."""
        return self.spec and (self.spec.transform_state, self.levels)

    @property
    def formula(self) -> Formula:
        return _parse(self.text)

    @property
    def levels(self) -> dict[str, list[Hashable]]:
        """The levels of each categorical factor."""
        states = self.spec.encoder_state.items() if self.spec else ()
        return {name: state["categories"] for name, (_, state) in states if "categories" in state}

    def matrix(self, frame: pd.DataFrame) -> Floats:
        """Return the design matrix of new rows, which must have no missing values."""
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
        with _formula_errors(str(self.formula)):
            return self._require_finite(self.spec.get_model_matrix(inputs, context=_FUNCTIONS))

    def _refuse_new_levels(self, factor: Factor, inputs: pd.DataFrame, spec: ModelSpec) -> None:
        # Formulaic would code a new level as the reference level.
        if factor.eval_method.value == "lookup":
            seen_levels = inputs[factor.expr].unique()
        else:
            with _formula_errors(factor.expr):
                seen_levels = _evaluate_levels(factor, inputs, spec.transform_state)
        known = self.levels[factor.expr]
        if new := list(pd.Index(list(seen_levels), dtype=object).difference(known, sort=False)):
            raise ValueError(
                f"{factor.expr!r} has a level that the training data lacks: {listing(new)}. "
                f"The known levels are {listing(known)}."
            )

    def _require_finite(self, matrix: ArrayLike) -> Floats:
        """Return formulaic's matrix as a float array, or raise if it holds NaN or infinity."""
        values = np.asarray(matrix, dtype=np.float64)
        if not np.isfinite(values).all():
            names = np.array(self.names)[~np.isfinite(values).all(axis=0)]
            raise ValueError(
                f"{listing(names)} is NaN or infinite on rows whose inputs are finite. Check the "
                "transform's domain: the log of zero, say, or the scale of a constant."
            )
        return values

    def _require_row_wise(self, frame: pd.DataFrame, values: Floats) -> None:
        """Raise for a transform such as I(x - x.mean()), whose value depends on the other rows.

        Formulaic would compute it afresh on new data. It is detected by encoding single rows.
        """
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


@lru_cache(maxsize=256)
def _parse(text: str) -> Formula:
    with _formula_errors(text):
        formula = Formula(text)
    if not hasattr(formula, "ordering"):
        raise ValueError(f"Cannot read {text!r}: a bar term must be added on its own, with '+'.")
    return formula


def code_in(text: str) -> list[str]:
    """Return the Python expressions that a bar-free formula would evaluate."""
    return [f.expr for f in _factors(_parse(text)) if f.eval_method.value == "python"]


def _spec(formula: Formula) -> ModelSpec:
    return ModelSpec(formula=formula, output="numpy", na_action="ignore")


def _factors(formula: Formula) -> list[Factor]:
    return list(dict.fromkeys(factor for term in formula for factor in term.factors))


def _is_plain(term: Term, numeric: dict[str, bool]) -> bool:
    """Whether the term is the intercept or a single numeric column with no transform."""
    first, *others = term.factors
    return not others and (term == "1" or numeric.get(first.expr, False))


def _declared_categories(formula: Formula) -> list[str]:
    """Return the columns that the formula wraps in factor() or C()."""
    calls = [f.expr for f in _factors(formula) if f.expr.startswith(("factor(", "C("))]
    return [name for call in calls for name in names_in(call)]


def _inputs(formula: Formula, frame: pd.DataFrame, numeric: dict[str, bool]) -> pd.DataFrame:
    """Return the columns in use, in dtypes that formulaic reads as intended."""
    declared = _declared_categories(formula)
    columns: dict[str, ArrayLike] = {}
    for name, was_numeric in numeric.items():
        column = frame[name]
        if was_numeric and name in declared:
            columns[name] = pd.Series(column.tolist())
        elif was_numeric:
            # Powers and products of integer columns would overflow without an error.
            columns[name] = as_floats(column, name, _WAS_NUMERIC)
        elif isinstance(column.dtype, pd.CategoricalDtype):
            columns[name] = column.array.remove_unused_categories()
        else:
            columns[name] = pd.Series(column.to_numpy(dtype=object), dtype=object)
    return pd.DataFrame(columns, index=pd.RangeIndex(len(frame)), copy=False)


def _refuse_too_many_dummies(formula: Formula, inputs: pd.DataFrame) -> None:
    """Raise for a term, such as a column of identifiers, whose dummies would exhaust memory."""
    declared = _declared_categories(formula)
    levels = {n: c.nunique() for n, c in inputs.items() if n in declared or c.dtype != np.float64}
    for term in formula:
        names = {name for f in term.factors for name in (f.expr, *names_in(f.expr))}
        width = math.prod(levels.get(name, 1) for name in names)
        if width * len(inputs) > MAX_DENSE_VALUES:
            raise ValueError(
                f"'{term}' would become {width:,} dummy columns of {len(inputs):,} rows, and the "
                f"limit is {MAX_DENSE_VALUES:,} values. Convert it to numbers, merge its levels, "
                "or make it the task."
            )


def _evaluate_levels(
    factor: Factor, inputs: pd.DataFrame, transform_state: dict[str, object]
) -> list[Hashable]:
    """Return the values that a categorical expression takes on these rows."""
    seen_levels = []

    def record(data: ArrayLike, *_: object, **__: object) -> Floats:
        seen_levels.extend(pd.unique(pd.Series(data)))
        return np.zeros(len(inputs))

    spec = ModelSpec(
        formula=Formula(f"0 + {{{factor.expr}}}"),
        na_action="ignore",
        transform_state=dict(transform_state),
    )
    matrix = spec.get_model_matrix(inputs, context={**_FUNCTIONS, "factor": record, "C": record})
    if seen_levels:
        return seen_levels
    _, state = matrix.model_spec.encoder_state[factor.expr]
    return state["categories"]


@contextmanager
def _formula_errors(text: str) -> Iterator[None]:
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
