"""A variable: one of the expressions that terms are made of, such as `f` or `log(x)`."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.formula.expressions import (
    Call,
    Columns,
    Constant,
    Expression,
    Input,
    evaluate,
    inputs_of,
    row_inputs_of,
    train,
    walk,
)
from mtl_ppl.data.formula.functions import look_up
from mtl_ppl.data.formula.functions.base import Learned, RowWise
from mtl_ppl.data.formula.values import (
    Basis,
    Column,
    Labels,
    NewLevelError,
    Numbers,
    Times,
    Value,
    Vector,
    as_labels,
)
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Mask
from mtl_ppl.support.concurrency import cached_property
from mtl_ppl.support.messages import listing


@dataclass(frozen=True, eq=False)
class Variable:
    """An expression and its name.

    A row that lacks one of its columns is missing. The exceptions are `optional` columns, which
    the expression tests, as in `ifelse(is.na(x), 0, x)`. Then the result decides.
    """

    name: str
    expression: Expression
    levels: Vector | None = None  # if it is a factor
    optional: tuple[str, ...] = ()
    gives_missing: bool = False  # whether a complete row may have no result, as with cut() or NA

    @classmethod
    def of(cls, name: str, expression: Expression) -> "Variable":
        """Return a variable that has yet to be trained."""
        optional, gives_missing = [], False
        for part in walk(expression):
            if isinstance(part, Constant):
                gives_missing |= isinstance(part.value, float) and math.isnan(part.value)
            elif isinstance(part, Call):
                function = look_up(part.function)
                gives_missing |= isinstance(function, Learned) and function.gives_missing
                if isinstance(function, RowWise) and function.reads_missing:
                    optional += inputs_of(part)
        return cls(name, expression, None, tuple(dict.fromkeys(optional)), gives_missing)

    @cached_property
    def inputs(self) -> list[str]:
        return inputs_of(self.expression)

    @cached_property
    def needed(self) -> set[str]:
        """The columns without which a row is missing."""
        return row_inputs_of(self.expression).difference(self.optional)

    @property
    def learned(self) -> tuple[object, ...]:
        """The constants and the levels, which include all that it took from the training rows."""
        parts = walk(self.expression)
        return self.levels, *(part.value for part in parts if isinstance(part, Constant))

    def trained(self, columns: Columns) -> "Variable":
        """Return the variable with what it learns from these rows."""
        with naming_errors(self.name):
            expression, value = train(self.expression, columns)
            levels = as_labels(value).all_levels() if isinstance(value, Labels | Times) else None
        return replace(self, expression=expression, levels=levels)

    def evaluate(self, columns: Columns) -> Value:
        if isinstance(self.expression, Input):  # its own errors name it
            return evaluate(self.expression, columns)
        with naming_errors(self.name):
            return evaluate(self.expression, columns)

    def missing(self, columns: Columns) -> Mask | bool:
        """Mark the rows that have no result, because of an optional column, cut() or NA."""
        value = self.evaluate(columns)
        if not isinstance(value, Column | Basis):
            return False
        gaps = [columns[name].isna().to_numpy() for name in self.optional if name in columns]
        return value.missing & (self.gives_missing | np.any(gaps, axis=0))

    def numbers(self, columns: Columns, num_rows: int) -> Floats:
        """Return the value as one column of numbers, which may hold NaN or infinity."""
        value = self.evaluate(columns) if num_rows else 0.0
        if isinstance(value, Numbers):
            return value.values
        if isinstance(value, Basis) and len(value.fields) == 1:
            return value.values[:, 0]
        if isinstance(value, int | float):
            return np.full(num_rows, float(value))
        raise ValueError(f"{self.name!r} must give one column of numbers.")

    def finite_numbers(self, columns: Columns, num_rows: int) -> Floats:
        values = self.numbers(columns, num_rows)
        if not np.isfinite(values).all():
            raise not_finite_error([self.name])
        return values

    def labels(self, value: Value) -> Labels:
        """Return the value of a variable that is a factor."""
        if not isinstance(value, Column):
            raise ValueError(f"{self.name!r} must give one column of categories.")
        return as_labels(value)

    def codes(self, labels: Labels) -> Indices:
        """Return each row's position among the factor's levels."""
        with naming_errors(self.name):
            codes = labels.positions(self.levels or ())
        if (codes < 0).any():
            raise not_finite_error([self.name])
        return codes


def not_finite_error(names: list[str]) -> ValueError:
    return ValueError(
        f"{listing(names)} is NaN or infinite on rows whose inputs are finite. Check the "
        "transform's domain: the log of zero, say, the scale of a constant, or a key that a "
        "dictionary lacks."
    )


@contextmanager
def naming_errors(name: str) -> Iterator[None]:
    """Report a failure as one of this variable. NumPy's warnings are left to the check for NaN."""
    try:
        with np.errstate(all="ignore"):
            yield
    except NewLevelError as error:
        raise ValueError(f"{name!r} {error}") from None
    except (ArithmeticError, LookupError, TypeError, ValueError, re.error) as error:
        raise ValueError(f"Cannot evaluate {name!r}. {error}") from error
