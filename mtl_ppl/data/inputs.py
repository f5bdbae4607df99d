"""A small record of the user's columns, from which a plot takes their ranges and typical values.

A design cannot give back a column that it holds only as `log(x)` or `bs(x)`. The record has some of
the training rows, and so it is never written to a file.
"""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import holds_numbers
from mtl_ppl.data.labels import Indices

_MOST_ROWS, _FEWEST_ROWS, _MOST_VALUES = 5000, 200, 1_000_000
# The whole of a column is searched for rare categories only if its sample has no more than these.
_MOST_CATEGORIES = 200


@dataclass(frozen=True, eq=False)
class Inputs:
    """Some complete rows of the columns that a model reads."""

    sample: Mapping[Hashable, pd.Series]  # the same rows of each column, in their order
    # What a sample can miss: each column's lowest and highest value, or all of its categories.
    extremes: Mapping[Hashable, pd.Series]
    is_whole: bool  # whether the sample has every row

    @classmethod
    def of(
        cls, columns: Mapping[Hashable, pd.Series], in_factors: Collection[str] = ()
    ) -> "Inputs":
        """Record columns of one length. Those `in_factors` may be categories, even if numbers."""
        size = len(next(iter(columns.values()), ()))
        most = int(np.clip(_MOST_VALUES // max(len(columns), 1), _FEWEST_ROWS, _MOST_ROWS))
        rows = some_of(size, most)
        sample = {name: _at(column, rows) for name, column in columns.items()}
        if len(rows) == size:
            return cls(sample, {}, is_whole=True)
        extremes = {
            name: _extremes(column, sample[name], name in in_factors)
            for name, column in columns.items()
        }
        return cls(sample, extremes, is_whole=False)

    def values(self, name: Hashable) -> pd.Series:
        """Return a column's sample and its extremes, less any missing values."""
        extremes = [self.extremes[name]] if name in self.extremes else []
        return pd.concat([self.sample[name], *extremes], ignore_index=True).dropna()


def _at(column: pd.Series, rows: Indices) -> pd.Series:
    """Return `column.iloc[rows]` with a new index, in a third of the time."""
    return pd.Series(column.array.take(rows), dtype=column.dtype, name=column.name, copy=False)


def some_of(size: int, most: int) -> Indices:
    """Return up to `most` of so many positions, ascending. They are the same at every call."""
    if size <= most:
        return np.arange(size)
    return np.sort(np.random.default_rng(0).choice(size, most, replace=False))


def is_quantity(column: pd.Series) -> bool:
    """Whether a column holds numbers, dates or durations, and not categories."""
    if isinstance(column.dtype, pd.CategoricalDtype) or pd.api.types.is_bool_dtype(column):
        return False
    return column.dtype.kind in "mM" or holds_numbers(column)


def _extremes(column: pd.Series, sample: pd.Series, is_in_factor: bool) -> pd.Series:
    has_range = is_quantity(sample)
    if (is_in_factor or not has_range) and sample.nunique() <= _MOST_CATEGORIES:
        return column.drop_duplicates().iloc[: 10 * _MOST_CATEGORIES].reset_index(drop=True)
    if not has_range or sample.array.isna().all():
        return sample.iloc[:0]
    ends = (
        [column.argmin(), column.argmax()] if column.dtype != object else _ends_of_objects(column)
    )
    return _at(column, np.array(ends))


def _ends_of_objects(column: pd.Series) -> list[np.intp]:
    numbers = column.to_numpy(dtype=float, na_value=np.nan)
    return [np.nanargmin(numbers), np.nanargmax(numbers)]
