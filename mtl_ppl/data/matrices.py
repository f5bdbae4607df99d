"""Read a dense or sparse matrix argument, in time proportional to its stored entries."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from mtl_ppl.data.columns import (
    Design,
    MatrixLike,
    as_dense,
    as_floats,
    as_frame,
    infinite_error,
    require_columns,
)
from mtl_ppl.data.table import Mask

_ADVICE = "Encode it as numbers, or use Tasks.from_formula, which codes categories."


@dataclass(frozen=True)
class Matrix:
    """Remembers the columns of one matrix argument, to read new data in the same way."""

    argument: str  # its name in error messages, such as "X"
    names: tuple[Hashable, ...]  # of the terms that its columns become
    source: tuple[Hashable, ...] | None  # the training frame's columns, matched by name later
    is_sparse: bool
    advice: str = _ADVICE  # ends the error for a column that is not numeric

    @classmethod
    def learn(
        cls,
        values: MatrixLike,
        argument: str,
        prefix: str,
        names: Sequence[Hashable] | None = None,
        advice: str = _ADVICE,
    ) -> "Matrix":
        """Record the training columns. Unnamed ones are called `prefix` and their position."""
        is_sparse = sparse.issparse(values)
        columns = (
            range(_as_csr(values, argument).shape[1])
            if is_sparse
            else tuple(as_frame(values, argument).columns)
        )
        source = tuple(columns) if isinstance(values, pd.DataFrame) else None
        if names is None:
            names = columns if is_named(values) else [f"{prefix}{i}" for i in range(len(columns))]
        if isinstance(names, str) or len(names) != len(columns):
            raise ValueError(f"features must list a name for each of the {len(columns)} columns.")
        return cls(argument, tuple(names), source, is_sparse, advice)

    def read(self, values: MatrixLike) -> tuple[Design, dict[Hashable, Mask]]:
        """Return the matrix, sparse if it was in training, and a mask of missing rows by column."""
        if sparse.issparse(values):
            matrix = _as_csr(values, self.argument)
            self._require_width(matrix.shape[1], values)
        else:
            matrix = self._read_frame(values)
        missing = self._missing(matrix)
        return sparse.csr_array(matrix) if self.is_sparse else as_dense(matrix), missing

    def _read_frame(self, values: MatrixLike) -> Design:
        """Return dense input as floats, with a frame's columns in the training order."""
        frame = as_frame(values, self.argument)
        if isinstance(values, pd.DataFrame):
            if self.source is not None:
                require_columns(frame, self.source)
                frame = frame[list(self.source)]
            elif frame.columns.isin(self.names).any():
                require_columns(frame, self.names)
                frame = frame[list(self.names)]
        self._require_width(frame.shape[1], values)
        if all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in set(frame.dtypes)):
            return frame.to_numpy(dtype=np.float64)
        columns = zip(self.names, frame.items(), strict=True)
        return np.column_stack(
            [as_floats(column, name, self.advice) for name, (_, column) in columns]
        )

    def _require_width(self, width: int, values: MatrixLike) -> None:
        if width != len(self.names):
            raise ValueError(
                f"{self.argument} must have {len(self.names)} columns, as in training, but has "
                f"shape {np.shape(values)}. A single row has shape (1, {len(self.names)})."
            )

    def _missing(self, matrix: Design) -> dict[Hashable, Mask]:
        """Return a mask of missing rows for each column that has any, and raise for infinities."""
        if np.isfinite(matrix.data if sparse.issparse(matrix) else matrix).all():
            return {}
        entries = sparse.coo_array(matrix)
        if (infinite := np.isinf(entries.data)).any():
            raise infinite_error(self.names[entries.col[infinite][0]], entries.row[infinite][0])
        absent = np.isnan(entries.data)
        rows = pd.Series(entries.row[absent]).groupby(entries.col[absent])
        return {self.names[c]: np.bincount(r, minlength=matrix.shape[0]) > 0 for c, r in rows}


def is_named(values: object) -> bool:
    """Whether the user named the columns, as in a frame or a named series."""
    return isinstance(values, pd.DataFrame) or getattr(values, "name", None) is not None


def _as_csr(values: sparse.sparray, name: str) -> sparse.csr_array:
    """Return a float64 copy with no repeated entries and no stored zeros."""
    if values.dtype.kind not in "biuf" or values.ndim > 2:
        raise ValueError(
            f"{name} must be rows by columns of real numbers, but has dtype {values.dtype} and "
            f"shape {values.shape}."
        )
    values = values.reshape(-1, 1) if values.ndim == 1 else values
    matrix = sparse.csr_array(values.astype(np.float64))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix
