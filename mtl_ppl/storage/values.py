"""The values of Python, NumPy, SciPy and pandas that a file can hold, such as users' labels."""

import datetime as dt
from collections.abc import Callable
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
from scipy import sparse

from mtl_ppl.storage.manifest import ValueType


def _as_text(
    cls: type, show: Callable[..., str] = str, parse: Callable[[str], object] | None = None
) -> ValueType:
    tag = cls.__name__.lower()
    return ValueType(tag, cls, lambda x: {"text": show(x)}, lambda text: (parse or cls)(text))


def _collection(cls: type, order: Callable[..., object] = list) -> ValueType:
    return ValueType(cls.__name__, cls, lambda x: {"items": order(x)}, lambda items: cls(items))


def _as_arguments(tag: str, cls: type, *names: str) -> ValueType:
    """Return the type of a class whose arguments are also its attributes."""
    return ValueType(tag, cls, lambda x: {name: getattr(x, name) for name in names}, cls)


def _zone(zone: dt.tzinfo | None) -> str | None:
    """Return a time zone's name. One that has none becomes UTC, which keeps the instants."""
    if zone is None or isinstance(zone, dt.timezone):
        return zone and str(dt.timezone(zone.utcoffset(None)))
    return getattr(zone, "key", None) or getattr(zone, "zone", "UTC")


def _split_time(time: pd.Timestamp) -> dict[str, object]:
    return {"ticks": int(time.asm8.view(np.int64)), "unit": time.unit, "zone": _zone(time.tz)}


def _time(ticks: int, unit: str, zone: str | None) -> pd.Timestamp:
    time = pd.Timestamp(np.int64(ticks).astype(f"M8[{unit}]"))
    return time if zone is None else time.tz_localize("UTC").tz_convert(zone)


def _split_scalar(scalar: np.generic) -> dict[str, object]:
    value = scalar.view(np.int64) if scalar.dtype.kind in "mM" else scalar
    return {"value": value.item(), "dtype": scalar.dtype.str}


def _split_index(index: pd.Index) -> dict[str, object]:
    dtype = index.dtype
    is_numeric = isinstance(dtype, np.dtype) and dtype.kind in "biuf"
    values = index.to_numpy() if is_numeric else index.tolist()
    if isinstance(dtype, pd.ArrowDtype | pd.DatetimeTZDtype | pd.IntervalDtype):
        dtype = None  # the values determine it, and pandas cannot always parse its name
    elif not isinstance(dtype, pd.CategoricalDtype):
        dtype = str(dtype)
    return {"values": values, "dtype": dtype, "name": index.name}


def _column(column: pd.Series) -> np.ndarray | pd.Categorical:
    return column.array if isinstance(column.dtype, pd.CategoricalDtype) else column.to_numpy()


def _frame(
    values: list[np.ndarray | pd.Categorical], index: pd.Index, columns: pd.Index
) -> pd.DataFrame:
    return pd.DataFrame(dict(enumerate(values)), index).set_axis(columns, axis=1)


def _sparse(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, shape: tuple[int, int]
) -> sparse.csr_array:
    matrix = sparse.csr_array((data, indices, indptr), shape)
    # SciPy's compiled code trusts the indices, and would read or write wherever they point.
    matrix.check_format(full_check=True)
    return matrix


TYPES = [
    _as_text(float),
    _as_text(Decimal),
    _as_text(UUID),
    _as_text(bytes, bytes.hex, bytes.fromhex),
    *(_as_text(cls, cls.isoformat, cls.fromisoformat) for cls in (dt.date, dt.datetime, dt.time)),
    _as_arguments("timedelta", dt.timedelta, "days", "seconds", "microseconds"),
    _collection(tuple),
    _collection(frozenset, sorted),
    ValueType(
        "dict",
        dict,
        lambda x: {"keys": list(x), "values": list(x.values())},
        lambda keys, values: dict(zip(keys, values, strict=True)),
        inherited=True,
    ),
    ValueType(
        "scalar",
        np.generic,
        _split_scalar,
        lambda value, dtype: np.array(value, dtype)[()],
        inherited=True,
    ),
    ValueType(
        "sparse",
        sparse.csr_array,
        lambda x: {"data": x.data, "indices": x.indices, "indptr": x.indptr, "shape": x.shape},
        _sparse,
    ),
    ValueType("missing", type(pd.NA), lambda _: {}, lambda: pd.NA),
    ValueType("no_time", type(pd.NaT), lambda _: {}, lambda: pd.NaT),
    ValueType("timestamp", pd.Timestamp, _split_time, _time),
    ValueType("duration", pd.Timedelta, lambda x: {"value": x.asm8}, pd.Timedelta),
    ValueType("period", pd.Period, lambda x: {"ordinal": x.ordinal, "freq": x.freqstr}, pd.Period),
    _as_arguments("interval", pd.Interval, "left", "right", "closed"),
    _as_arguments("categories", pd.CategoricalDtype, "categories", "ordered"),
    ValueType(
        "categorical",
        pd.Categorical,
        lambda x: {"codes": x.codes.astype(np.int64), "categories": x.dtype},
        lambda codes, categories: pd.Categorical.from_codes(codes, dtype=categories),
    ),
    _as_arguments("range_index", pd.RangeIndex, "start", "stop", "step", "name"),
    ValueType(
        "multi_index",
        pd.MultiIndex,
        lambda x: {"levels": list(x.levels), "codes": list(x.codes), "names": list(x.names)},
        pd.MultiIndex,
    ),
    ValueType(
        "index",
        pd.Index,
        _split_index,
        lambda values, dtype, name: pd.Index(values, dtype, name=name, tupleize_cols=False),
        inherited=True,
    ),
    ValueType(
        "frame",
        pd.DataFrame,
        lambda x: {
            "values": [_column(column) for _, column in x.items()],
            "index": x.index,
            "columns": x.columns,
        },
        _frame,
    ),
]
