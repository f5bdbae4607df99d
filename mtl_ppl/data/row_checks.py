"""Check the numbers that come with each row, and decide which rows can be used."""

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import ColumnLike, Floats, as_column, as_floats, holds_numbers
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Mask, Purpose
from mtl_ppl.support.messages import counted, listing, warn

# Arithmetic such as p * n misses a whole number by about 1e-16 of n, or by 1e-7 in float32.
_RELATIVE_ROUNDING = 2e-7
_MOST_ROUNDING = 1e-2


def read_numbers(values: ColumnLike | None, name: str, num_rows: int, default: float) -> Floats:
    """Read an optional argument that has a number per row."""
    if values is None:
        # Zeros take no memory until they are written.
        return np.full(num_rows, default) if default else np.zeros(num_rows)
    return as_floats(as_column(values, name, num_rows), name)


def not_counts(values: Floats) -> Mask:
    """Mark the values that are negative or fractional, beyond rounding. NaN is neither."""
    whole = np.rint(values)
    tolerance = min(_RELATIVE_ROUNDING * np.nanmax(whole, initial=1), _MOST_ROUNDING)
    return (whole < 0) | (np.abs(values - whole) > tolerance)


def require_counts(values: Floats, name: str, advice: str = "") -> Floats:
    """Return the values, rounded, if they are all whole numbers from 0, or missing."""
    if (wrong := not_counts(values)).any():
        raise ValueError(
            f"{name} must be counts (0, 1, 2, ...), but there are others in "
            f"{counted(int(wrong.sum()), 'row')}, such as {listing(np.unique(values[wrong])[:3])}. "
            f"{advice}".rstrip()
        )
    return np.abs(np.rint(values))


def read_trials(values: ColumnLike | None, num_rows: int) -> Floats | None:
    """Read the number of trials of each row, if it was given."""
    if values is None:
        return None
    return require_counts(read_numbers(values, "trials", num_rows, 1.0), "trials")


def missing_values(column: pd.Series, name: Hashable) -> Mask:
    """Mark the missing values of a column of any type, and refuse infinite ones."""
    return np.isnan(as_floats(column, name)) if holds_numbers(column) else column.isna().to_numpy()


def usable_rows(
    missing: Mapping[Hashable, Mask], weights: Floats, purpose: Purpose, sets: Indices | None = None
) -> Mask:
    """Mark the rows that are complete and have a positive weight.

    If `sets` gives each row's choice set, a set is usable whole or not at all.
    """
    if (weights < 0).any():
        raise ValueError(f"weights must not be negative, but the least is {np.nanmin(weights)}.")
    counts = {name: count for name, mask in missing.items() if (count := int(mask.sum()))}
    complete = np.ones(len(weights), dtype=bool)
    for name in counts:
        complete &= ~missing[name]
    if sets is not None:
        complete = (np.bincount(sets, ~complete) == 0)[sets]
        _require_one_weight(sets[complete], weights[complete])
    usable = complete & (weights > 0)
    if purpose is Purpose.FIT:
        by_column = ", ".join(f"{name}: {count:,}" for name, count in counts.items())
        if not len(usable):
            raise ValueError("The data has no rows.")
        if not usable.any():
            reason = f"missing values by column: {by_column}" if counts else "or every weight is 0"
            raise ValueError(f"There are no complete rows to fit ({reason}).")
        if counts and sets is not None:
            dropped = counted(len(np.unique(sets[~complete])), "whole choice set")
            warn(
                f"Dropped {dropped} of {sets.max() + 1:,} for rows with missing values "
                f"({by_column}). If an alternative was not on offer, leave its row out."
            )
        elif counts:
            dropped = counted(int((~complete).sum()), "row")
            warn(f"Dropped {dropped} of {len(weights):,} with missing values ({by_column}).")
    return usable


def _require_one_weight(sets: Indices, weights: Floats) -> None:
    of_set = np.zeros(sets.max(initial=0) + 1)
    of_set[sets] = weights
    if len(differing := np.unique(sets[~np.isclose(weights, of_set[sets], atol=0)])):
        raise ValueError(
            f"A weight belongs to a whole choice, but the rows of {counted(len(differing), 'set')} "
            "have different ones. Give all the rows of a choice set the same weight."
        )
