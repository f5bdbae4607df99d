"""Convert array-like arguments to pandas columns and frames, with clear errors for bad input."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from mtl_ppl.data.frames import in_pandas
from mtl_ppl.support.messages import listing

Floats = NDArray[np.float64]
# A design matrix, rows by terms: a NumPy array or a `scipy.sparse.csr_array`. A union would not
# type-check, because `sparse.issparse` does not narrow it.
Design = Any
# What a user may pass for a matrix, and for one value per row. Polars objects are `ArrayLike`.
MatrixLike: TypeAlias = ArrayLike | pd.DataFrame | sparse.sparray | sparse.spmatrix
ColumnLike: TypeAlias = ArrayLike | pd.Series | Sequence[Hashable]

_NUMBER_KINDS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}
MAX_DENSE_VALUES = 250_000_000


def holds_numbers(column: pd.Series) -> bool:
    """Whether the values are real numbers or booleans, whatever the dtype."""
    return pd.api.types.infer_dtype(column, skipna=True) in _NUMBER_KINDS


def as_floats(column: pd.Series, name: Hashable, advice: str = "Convert it first.") -> Floats:
    """Return float64 values, with NaN for the missing ones."""
    if isinstance(column.dtype, pd.CategoricalDtype) or not holds_numbers(column):
        raise ValueError(
            f"{name!r} must hold numbers, but has dtype {column.dtype} and values such as "
            f"{listing(_least_numeric(column))}. {advice}"
        )
    if column.dtype == np.float64:
        values = column.to_numpy()
    else:
        values = column.to_numpy(dtype=np.float64, na_value=np.nan)
    if np.isinf(values).any():
        raise infinite_error(name, np.isinf(values).argmax())
    return values


def infinite_error(name: Hashable, row: int | np.integer) -> ValueError:
    """Return the error for a column that holds an infinite value."""
    return ValueError(
        f"{name!r} is infinite at row position {row}. "
        "Remove such rows, or set the values to NaN to have them dropped."
    )


def _least_numeric(column: pd.Series) -> pd.Series:
    """Return a few values to show in an error, preferring those that do not parse as numbers."""
    distinct = column.dropna().drop_duplicates().astype(object)
    not_numbers = distinct[pd.to_numeric(distinct.astype(str), errors="coerce").isna()]
    return (not_numbers if len(not_numbers) else distinct).head(3)


def as_column(column_like: ColumnLike, name: str, num_rows: int) -> pd.Series:
    """Return a series with one value per row. A scalar is repeated, and any index is dropped."""
    values = in_pandas(column_like)
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    elif isinstance(values, np.ndarray) and values.shape[1:] == (1,):
        values = values[:, 0]
    if pd.api.types.is_scalar(values):
        values = [values] * num_rows
    if getattr(values, "ndim", 1) != 1:
        raise ValueError(
            f"{name} must have one value per row, but has shape {values.shape}. "
            "For a task per column of a response matrix, use Tasks.from_multioutput."
        )
    column = pd.Series(values).reset_index(drop=True)
    if len(column) != num_rows:
        raise ValueError(f"{name} has {len(column):,} values, but there are {num_rows:,} rows.")
    return column


def as_dense(values: Design) -> Floats:
    """Return a sparse matrix as an array, and anything else as it is."""
    if not sparse.issparse(values):
        return values
    if values.shape[0] * values.shape[-1] > MAX_DENSE_VALUES:
        raise ValueError(
            f"A sparse matrix of shape {values.shape} would have to be made dense here, which is "
            f"limited to {MAX_DENSE_VALUES:,} values. Pass fewer rows or columns at a time."
        )
    return values.toarray()


def stack_rows(first: Design, second: Design) -> Design:
    """Return the rows of `first` followed by those of `second`, sparse if `first` is."""
    if sparse.issparse(first):
        return sparse.vstack([first, second], format="csr")
    return np.vstack([first, second])


def as_frame(values: MatrixLike, name: str) -> pd.DataFrame:
    """Return a matrix, a vector or a frame as a frame with distinct column names."""
    values = as_dense(values)
    if not isinstance(values, pd.DataFrame | pd.Series):
        if hasattr(values, "num_tasks"):
            raise TypeError(f"{name} must be rows in the form that built the tasks, not a Tasks.")
        if hasattr(values, "columns"):
            raise TypeError(f"{name} is a {type(values)}; convert it to a pandas or Polars frame.")
        values = values if isinstance(values, list | np.ndarray) else np.asarray(values)
        if np.ndim(values) not in (1, 2):
            raise ValueError(f"{name} must be rows by columns, but has shape {np.shape(values)}.")
    frame = pd.DataFrame(values, copy=False)
    if frame.columns.has_duplicates:
        require_distinct(frame.columns, f"The columns of {name}")
    return frame


def require_distinct(names: Iterable[Hashable], what: str) -> None:
    """Raise if a name is repeated. `what` is the subject of the error message."""
    index = pd.Index(list(names), dtype=object)
    if index.has_duplicates:
        repeated = listing(index[index.duplicated()].unique())
        raise ValueError(f"{what} need distinct names; repeated: {repeated}.")


def require_columns(frame: pd.DataFrame, names: Iterable[Hashable]) -> None:
    """Raise if the frame lacks one of these columns, or has it twice."""
    names = list(dict.fromkeys(names))
    if absent := [name for name in names if name not in frame.columns]:
        raise ValueError(
            f"The data has no column {listing(absent)}. Its columns: {listing(frame.columns, 20)}."
        )
    if frame.columns.has_duplicates:
        require_distinct(frame.columns[frame.columns.isin(names)], "The columns in use")


def require_same_order(**arguments: object) -> None:
    """Raise if two pandas arguments have the same index values in different orders.

    Rows are matched by position, which would silently pair the wrong ones.
    """
    indexes = [
        (name, value.index)
        for name, value in arguments.items()
        if isinstance(value, pd.DataFrame | pd.Series)
    ]
    for name, index in indexes[1:]:
        first_name, first = indexes[0]
        if len(index) == len(first) and not index.equals(first) and index.isin(first).all():
            raise ValueError(
                f"{first_name} and {name} have the same index in different orders, so it is "
                "unclear which rows belong together. Reindex one by the other, or pass "
                ".to_numpy() to match them by position."
            )
