"""Convert frames and series from Polars, or any library that narwhals reads, to pandas."""

from typing import Any

import narwhals
import narwhals.stable.v2 as nw
import pandas as pd


def in_pandas(values: object) -> Any:
    """Convert another library's frame or series to pandas, and return anything else unchanged."""
    if values is None or isinstance(values, pd.DataFrame | pd.Series | pd.Index):
        return values
    wrapped = nw.from_native(values, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError("The data is a lazy frame, which has no rows yet. Call .collect() on it.")
    if isinstance(wrapped, nw.DataFrame):
        return pd.DataFrame({column.name: _column(column) for column in wrapped.iter_columns()})
    return _column(wrapped) if isinstance(wrapped, nw.Series) else values


def _column(column: narwhals.Series) -> pd.Series:
    """Convert one column.

    `to_pandas` is avoided for two reasons. It turns integers with missing values into floats, which
    rounds long identifiers, and it orders a categorical's levels by their first appearance.
    """
    column_type, name = column.dtype, column.name or None
    if isinstance(column_type, nw.Enum):
        ordered = pd.CategoricalDtype(column_type.categories, ordered=True)
        return pd.Series(column.to_list(), dtype=ordered, name=name)
    if isinstance(column_type, nw.Datetime) and column_type.time_zone:
        instants = _column(column.dt.convert_time_zone("UTC").dt.replace_time_zone(None))
        return instants.dt.tz_localize("UTC").dt.tz_convert(column_type.time_zone)
    is_plain_integer = (
        column_type.is_integer()
        and not column.null_count()
        and column_type not in (nw.Int128, nw.UInt128)
    )
    if (
        is_plain_integer
        or column_type.is_float()
        or column_type in (nw.Date, nw.Datetime, nw.Duration)
    ):
        return pd.Series(column.to_numpy(), name=name)
    return pd.Series(column.to_list(), dtype=object, name=name)
