"""Bring the frames and series of Polars, and of whatever else narwhals reads, into pandas."""

from typing import Any

import narwhals.stable.v2 as nw
import pandas as pd


def in_pandas(values: Any) -> Any:
    """Return another library's frame or series as pandas's, and anything else as it is."""
    if values is None or isinstance(values, pd.DataFrame | pd.Series | pd.Index):
        return values
    wrapped = nw.from_native(values, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError("The data is a lazy frame, which has no rows yet. Call .collect() on it.")
    if isinstance(wrapped, nw.DataFrame):
        return pd.DataFrame({column.name: _column(column) for column in wrapped.iter_columns()})
    return _column(wrapped) if isinstance(wrapped, nw.Series) else values


def _column(column: Any) -> pd.Series:
    """Convert one column.

    `to_pandas` would round long identifiers that have gaps, and order a categorical's classes by
    whichever row came first.
    """
    kind, name = column.dtype, column.name or None
    if isinstance(kind, nw.Enum):
        ordered = pd.CategoricalDtype(kind.categories, ordered=True)
        return pd.Series(column.to_list(), dtype=ordered, name=name)
    if isinstance(kind, nw.Datetime) and kind.time_zone:
        instants = _column(column.dt.convert_time_zone("UTC").dt.replace_time_zone(None))
        return instants.dt.tz_localize("UTC").dt.tz_convert(kind.time_zone)
    is_whole = kind.is_integer() and not column.null_count() and kind not in (nw.Int128, nw.UInt128)
    if is_whole or kind.is_float() or kind in (nw.Date, nw.Datetime, nw.Duration):
        return pd.Series(column.to_numpy(), name=name)
    return pd.Series(column.to_list(), dtype=object, name=name)
