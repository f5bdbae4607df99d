"""An expression whose names are resolved: how it is learned, and how it is evaluated."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, cast

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import as_floats, holds_numbers
from mtl_ppl.data.formula.functions import FUNCTIONS, look_up
from mtl_ppl.data.formula.functions.base import (
    Learned,
    Settings,
    Summary,
    call,
    match_arguments,
    shown,
)
from mtl_ppl.data.formula.values import (
    Basis,
    Column,
    Fixed,
    Kind,
    Labels,
    Numbers,
    Times,
    Value,
    Vector,
)

# The frame's columns that are in use. They have one length, and their index is never read.
Columns: TypeAlias = Mapping[str, pd.Series]

_KINDS = {"boolean": Kind.LOGICAL, "integer": Kind.WHOLE}


@dataclass(frozen=True)
class Input:
    """A column of the frame."""

    name: str
    kind: Kind | None = None  # what it held in training; None takes it as it comes
    order: Vector | None = None  # its categories in training, if they were ordered

    def read(self, series: pd.Series) -> Column:
        kind, dtype = self.kind or _kind_of(series), series.dtype
        if kind is not Kind.OTHER:
            series = series.astype(object) if isinstance(dtype, pd.CategoricalDtype) else series
            values = as_floats(series, self.name, "It held numbers in the training data.")
            return Numbers(values, kind, source=series if kind is Kind.WHOLE else None)
        is_time = isinstance(dtype, np.dtype) and dtype.kind in "mM"
        if self.order is None and (
            is_time or isinstance(dtype, pd.DatetimeTZDtype | pd.PeriodDtype)
        ):
            return Times(pd.Index(series))
        return replace(Labels.of(series), levels=self.order, ordered=self.order is not None)


@dataclass(frozen=True)
class Constant:
    value: Fixed


@dataclass(frozen=True)
class Call:
    """A function of the table. Each argument has a keyword, or None if it is given by position."""

    function: str
    arguments: tuple["Expression", ...]
    keywords: tuple[str | None, ...]

    @classmethod
    def of(cls, function: str, *arguments: "Expression") -> "Call":
        return cls(function, arguments, (None,) * len(arguments))


Expression: TypeAlias = Input | Constant | Call


class Trained(NamedTuple):
    """An expression that no longer depends on the training rows, and its value on them."""

    expression: Expression
    value: Value


def walk(expression: Expression) -> Iterator[Expression]:
    """Yield the expression and all its parts."""
    yield expression
    if isinstance(expression, Call):
        for argument in expression.arguments:
            yield from walk(argument)


def inputs_of(expression: Expression) -> list[str]:
    """Return the names of the columns that an expression reads."""
    return list(dict.fromkeys(part.name for part in walk(expression) if isinstance(part, Input)))


def row_inputs_of(expression: Expression) -> set[str]:
    """Return the columns that an expression reads row by row, and not only in a summary."""
    if isinstance(expression, Call) and not isinstance(FUNCTIONS.get(expression.function), Summary):
        return {name for argument in expression.arguments for name in row_inputs_of(argument)}
    return {expression.name} if isinstance(expression, Input) else set()


def evaluate(expression: Expression, columns: Columns) -> Value:
    """Return the value of a learned expression. Only row-wise functions are ever called."""
    match expression:
        case Constant(value):
            return value
        case Input(name):
            return expression.read(columns[name])
    if (function := FUNCTIONS.get(expression.function)) is None:
        raise ValueError(
            f"The saved formula has {shown(expression.function)}, which depends on other rows or "
            "is Python code that is not run from a file. Compute it as a column, and fit again."
        )
    values = [evaluate(argument, columns) for argument in expression.arguments]
    if not isinstance(function, Summary):
        return call(expression.function, function.apply, values, expression.keywords)
    if any(isinstance(value, Column | Basis) for value in values):
        raise ValueError(
            f"{shown(expression.function)} depends on other rows, and the file does not hold its "
            "value on the training rows. Fit the model again, which learns that value."
        )
    return call(expression.function, function.learn, values, expression.keywords)


def train(expression: Expression, columns: Columns) -> Trained:
    """Replace all that an expression takes from these rows by constants, each in its own node."""
    if isinstance(expression, Input):
        return _train_input(expression.name, columns[expression.name])
    if isinstance(expression, Constant):
        return _constant(expression.value)
    name, keywords = expression.function, expression.keywords
    function = look_up(name)
    arguments = [train(argument, columns) for argument in expression.arguments]
    values = [argument.value for argument in arguments]
    if isinstance(function, Summary):
        return _constant(call(name, function.learn, values, keywords))
    if isinstance(function, Learned):
        settings = cast(Settings, call(name, function.learn, values, keywords))
        pairs = zip(match_arguments(name, function.learn, keywords), arguments, strict=True)
        arguments = [argument for parameter, argument in pairs if parameter.takes_rows]
        keywords = (None,) * len(arguments) + tuple(settings)
        arguments += map(_constant, settings.values())
    value = call(name, function.apply, [argument.value for argument in arguments], keywords)
    if not isinstance(value, Column | Basis):
        return _constant(value)
    return Trained(Call(name, tuple(each.expression for each in arguments), keywords), value)


def _constant(value: Value) -> Trained:
    if isinstance(value, Basis):
        raise ValueError("It must be given one column, and not several.")
    return Trained(Constant(value), value)


def _train_input(name: str, series: pd.Series) -> Trained:
    if not isinstance(series.dtype, pd.CategoricalDtype):
        trained = Input(name, _kind_of(series))
        return Trained(trained, trained.read(series))
    # The functions that need an unordered column's categories keep them, so it need not.
    levels, ordered = tuple(series.dtype.categories.tolist()), series.dtype.ordered
    value = replace(Labels.of(series), levels=levels, ordered=ordered)
    return Trained(Input(name, Kind.OTHER, levels if ordered else None), value)


def _kind_of(series: pd.Series) -> Kind:
    if not holds_numbers(series):
        return Kind.OTHER
    return _KINDS.get(pd.api.types.infer_dtype(series), Kind.REAL)
