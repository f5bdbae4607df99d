"""What an expression evaluates to: a constant, or a value for each row.

A column's class and kind follow from the expression and the training data, and never from the
values in the frame at hand. Otherwise one row could change how another is read.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from numbers import Integral, Real
from typing import TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.formula.contrasts import Contrast
from mtl_ppl.data.labels import Indices, label_text
from mtl_ppl.data.table import Mask
from mtl_ppl.support.messages import listing

Vector: TypeAlias = tuple[Hashable, ...]

_TIME_TYPES = ("date", "datetime", "datetime64", "timedelta", "timedelta64", "period")


class Kind(Enum):
    """What a column holds. All numbers are computed as floats, and their kind is how they print."""

    REAL = auto()
    WHOLE = auto()
    LOGICAL = auto()
    OTHER = auto()


@dataclass(frozen=True, eq=False)
class Numbers:
    """Numbers or truth values, with NaN for the missing ones."""

    values: Floats
    kind: Kind = Kind.REAL
    source: pd.Series | None = None  # a column of integers, which floats might round

    @classmethod
    def logical(cls, values: ArrayLike, missing: Mask | bool = False) -> "Numbers":
        return cls(np.where(missing, np.nan, np.asarray(values, dtype=float)), Kind.LOGICAL)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def missing(self) -> Mask:
        return np.isnan(self.values)

    def take(self, rows: Indices) -> "Numbers":
        return Numbers(self.values[rows], self.kind)

    def tolist(self) -> list[Hashable]:
        return [self.typed(value) for value in self.values.tolist()]

    def typed(self, value: float) -> float:
        """Return a value as a bool or an int, if the kind says so and nothing is lost."""
        if self.kind is Kind.LOGICAL and value in (0, 1):
            return bool(value)
        if self.kind is Kind.REAL:
            return float(value)
        return int(value) if value % 1 == 0 else value


@dataclass(frozen=True, eq=False)
class Labels:
    """Text or categories."""

    codes: Indices  # each row's position in `distinct`, or -1 if it is missing
    distinct: Vector
    levels: Vector | None = None  # their declared order, which new rows' values may be outside
    ordered: bool = False
    contrast: Contrast = field(default_factory=Contrast)

    @classmethod
    def of(cls, values: pd.Series | pd.Index | NDArray[np.object_]) -> "Labels":
        # From a series of integers pandas would build an index, inside `warnings.catch_warnings`.
        is_plain = isinstance(values.dtype, np.dtype) and values.dtype.kind not in "mM"
        codes, distinct = pd.factorize(np.asarray(values) if is_plain else values)
        return cls(codes, tuple(distinct.tolist()))

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def missing(self) -> Mask:
        return self.codes < 0

    @property
    def values(self) -> NDArray[np.object_]:
        return _objects([*self.distinct, None])[self.codes]

    def take(self, rows: Indices) -> "Labels":
        return replace(self, codes=self.codes[rows])

    def tolist(self) -> list[Hashable]:
        return self.values.tolist()

    def relabelled(self, function: Callable[..., Hashable]) -> "Labels":
        """Apply a function to each label. It may return None for a missing value."""
        results = Labels.of(_objects([*map(function, self.distinct), None]))
        return results.take(self.codes)

    def measured(self, function: Callable[..., float], kind: Kind = Kind.REAL) -> Numbers:
        """Compute a number from each label."""
        results = np.array([*map(function, self.distinct), np.nan], dtype=float)
        return Numbers(results[self.codes], kind)

    def positions(self, levels: Vector) -> Indices:
        """Return each row's position among the levels, or -1 if it is missing."""
        position = {level: index for index, level in enumerate(levels)}
        if new := [label for label in self.distinct if label not in position]:
            raise NewLevelError(
                f"has a level that the training data lacks: {listing(new)}. "
                f"The known levels are {listing(levels)}."
            )
        return np.array([*map(position.get, self.distinct), -1])[self.codes]

    def all_levels(self) -> Vector:
        """Return the declared levels, or else the sorted labels. This is for training rows only."""
        if self.levels is not None:
            return self.levels
        return tuple(pd.Categorical(_objects(self.distinct)).categories.tolist())

    def used_levels(self) -> Vector:
        """Return those of `all_levels` that some row has."""
        used = set(self.distinct)
        return tuple(level for level in self.all_levels() if level in used)


@dataclass(frozen=True, eq=False)
class Times:
    """Dates, periods or durations."""

    values: pd.Index

    def __len__(self) -> int:
        return len(self.values)

    @property
    def missing(self) -> Mask:
        return self.values.isna()

    def take(self, rows: Indices) -> "Times":
        return Times(self.values[rows])

    def tolist(self) -> list[Hashable]:
        return self.values.tolist()


@dataclass(frozen=True, eq=False)
class Basis:
    """Several columns of numbers, such as a spline's."""

    values: Floats  # rows by fields
    fields: Vector
    spans_intercept: bool = False  # if so, the first column is left out beside an intercept

    def __len__(self) -> int:
        return len(self.values)

    @property
    def missing(self) -> Mask:
        return np.asarray(np.isnan(self.values).any(axis=1))

    @property
    def columns(self) -> list[Numbers]:
        return [Numbers(column) for column in self.values.T]


class NewLevelError(ValueError):
    """A row has an unknown level. The message lacks its subject, which the variable supplies."""


Column: TypeAlias = Numbers | Labels | Times
# A number, text, a date, None, a tuple or a dictionary of those, or a `Contrast`.
Fixed: TypeAlias = Hashable | Mapping[Hashable, Hashable]
Value: TypeAlias = Column | Basis | Fixed


def _objects(items: Sequence[Hashable]) -> NDArray[np.object_]:
    return np.fromiter(items, dtype=object, count=len(items))


def column_of(items: Sequence[Hashable]) -> Column:
    """Return constants as a column of the narrowest kind. None and NaN are missing values."""
    present = [item for item in items if item is not None and item == item]
    for cls, kind in ((bool, Kind.LOGICAL), (Integral, Kind.WHOLE), (Real, Kind.REAL)):
        if all(isinstance(item, cls) for item in present):
            return Numbers(np.array(items, dtype=float), kind)
    if all(isinstance(item, pd.Timestamp | pd.Timedelta | pd.Period) for item in present):
        return Times(pd.Index(items))
    return Labels.of(_objects(items))


def common_kind(*operands: Numbers) -> Kind:
    """Return the kind that can hold the values of all the operands."""
    return min((operand.kind for operand in operands), key=lambda kind: kind.value)


def as_numbers(column: Column) -> Numbers:
    """Return the column if it holds numbers. Nothing else is converted in silence."""
    if isinstance(column, Numbers):
        return column
    raise ValueError(
        f"It needs numbers, but has values such as {listing(as_labels(column).distinct[:3])}. "
        "Convert them with as.numeric(), or compare them, as in (f == 'a')."
    )


def as_labels(column: Column) -> Labels:
    """Return the column with each distinct value as a label."""
    if isinstance(column, Labels):
        return column
    if isinstance(column, Times):
        return Labels.of(column.values)
    labels = Labels.of(column.values if column.source is None else column.source)
    return replace(labels, distinct=tuple(map(column.typed, labels.distinct)))  # type: ignore[arg-type]


def as_times(column: Column, pattern: str | None = None) -> Times:
    """Return dates. Text is read by the pattern or as ISO 8601, and never by a guess."""
    if isinstance(column, Times):
        return column
    labels = as_labels(column)
    kind = pd.api.types.infer_dtype(labels.distinct)
    if kind.startswith("timedelta"):
        times = pd.to_timedelta([*labels.distinct, None])
    elif kind == "period":
        times = pd.PeriodIndex([*labels.distinct, None])
    elif kind in (*_TIME_TYPES, "empty"):
        times = pd.to_datetime([*labels.distinct, None])
    else:
        texts = [*map(as_text, labels.distinct), None]
        times = pd.to_datetime(texts, format=pattern or "ISO8601", errors="coerce")
        if times[:-1].hasnans:
            wrong = _objects(labels.distinct)[times[:-1].isna()]
            raise ValueError(
                f"It needs dates, but has values such as {listing(wrong[:3])}. Write dates as "
                "2024-03-31, or give their format, as in as.Date(x, '%d/%m/%Y')."
            )
    return Times(times[labels.codes])


def holds_times(column: Column) -> bool:
    """Whether the values are dates or durations, whatever their dtype was."""
    if isinstance(column, Labels):
        return pd.api.types.infer_dtype(column.distinct) in _TIME_TYPES
    return isinstance(column, Times)


def as_python_text(column: Column) -> Labels:
    """Return `str` of each value. Only a column that held floats in training shows a ".0"."""
    return as_labels(column).relabelled(str if isinstance(column, Numbers) else label_text)


def as_text(label: Hashable) -> str:
    """Return a label as R's `as.character` writes it, the same for 3 and 3.0."""
    if isinstance(label, bool | np.bool_):
        return str(label).upper()
    if isinstance(label, float) and not label.is_integer():
        return f"{label:.15g}"
    if isinstance(label, pd.Timestamp) and label == label.normalize():
        return str(label.date())
    return label_text(label)
