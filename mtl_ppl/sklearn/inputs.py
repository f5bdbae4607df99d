"""Split scikit-learn's one `X` into task labels, varying columns and common ones.

A pipeline may rescale, move or rename the task column on its way here, and the result is still a
valid table. So whatever does not look like task labels is reported.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import check_array

from mtl_ppl.data.columns import Design, Floats, as_dense, as_floats, require_distinct
from mtl_ppl.data.frames import in_pandas
from mtl_ppl.support.messages import counted, listing, warn

Column = str | int

_ENCODE = "Encode it as numbers in an earlier step, or give it as task= if it holds the tasks."
_PASS_THROUGH = (
    "In a Pipeline, pass the task column through unchanged, call set_output(transform='pandas'), "
    "and give task= as its name."
)


class Inputs(NamedTuple):
    """The rows of `X`, in the parts that `Tasks` takes."""

    varying: Design
    common: pd.DataFrame | None
    task: pd.Series | None

    @property
    def num_rows(self) -> int:
        return self.varying.shape[0]

    def stacked(self, labels: pd.Index, wanted: Any = True) -> "Inputs":
        """Return a row for each wanted cell of a table of rows by these tasks, row by row."""
        row, task = np.broadcast_to(wanted, (self.num_rows, len(labels))).nonzero()
        common = None if self.common is None else self.common.iloc[row].reset_index(drop=True)
        return Inputs(self.varying[row], common, pd.Series(labels[task]))


@dataclass(frozen=True, eq=False)
class ColumnRoles:
    """The part that each column of `X` plays."""

    task: int | None
    task_name: str
    features: pd.Index  # the names of the other columns
    is_common: Any  # for each of those

    @classmethod
    def learn(
        cls, X: Any, task: Column | None, common: Column | Sequence[Column] | None
    ) -> "ColumnRoles":
        width = X.shape[1]
        names = list(X.columns) if _has_names(X) else [f"x{place}" for place in range(width)]
        require_distinct(names, "The columns of X")
        place = None if task is None else _locate(X, task, "task")
        listed: Any = [] if common is None else common
        listed = listed if pd.api.types.is_list_like(listed) else [listed]
        shared = [_locate(X, column, "common") for column in listed]
        if place in shared:
            raise ValueError(f"The task column, {task!r}, cannot also be in common.")
        others = np.flatnonzero(np.arange(width) != place)
        task_name = "task" if place is None else names[place]
        return cls(place, task_name, pd.Index(names)[others], np.isin(others, shared))

    @property
    def varying_names(self) -> list[str]:
        return self.features[~self.is_common].tolist()

    def read(self, X: Any, estimator: Any) -> Inputs:
        """Return the parts of a table of the fitted width. Nothing in it may be missing."""
        task = None
        if self.task is not None:
            task = _labels(X, self.task).rename(self.task_name)
            others = np.delete(np.arange(X.shape[1]), self.task)
            X = X.iloc[:, others] if isinstance(X, pd.DataFrame) else X[:, others]
        values = _numbers(X, self.features, estimator)
        if not self.is_common.any():
            return Inputs(values, None, task)
        common = as_dense(values[:, self.is_common])
        frame = pd.DataFrame(common, columns=self.features[self.is_common])
        return Inputs(values[:, ~self.is_common], frame, task)


def as_table(X: Any, estimator: Any) -> Any:
    """Return a pandas frame, an array or a CSR matrix, with each value's type kept."""
    X = in_pandas(X)
    if isinstance(X, pd.DataFrame) and X.size:
        return X
    if isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U":
        X = np.array(X, dtype=object)  # or text labels would turn the numbers into text too
    return check_array(
        X, "csr", dtype=None, ensure_all_finite=False, estimator=estimator, input_name="X"
    )


def check_labels(task: pd.Series, by_position: bool, are_times: bool) -> None:
    """Report training labels that are more likely a feature, or that rounding has merged."""
    if task.dtype.kind != "f":
        return
    labels = np.unique(task.to_numpy())
    fractions, column = labels[labels % 1 != 0], f"The task column, {task.name!r},"
    if np.spacing(largest := np.abs(labels).max()) > 1 and not are_times:
        raise ValueError(
            f"{column} holds numbers such as {largest:.3g}, which {labels.dtype} rounds, so "
            f"different tasks may have been merged. {_PASS_THROUGH}"
        )
    if are_times or not len(fractions):
        return
    found = f"{column} holds fractions such as {listing(fractions[:3].round(3))}"
    advice = f"{_PASS_THROUGH} If these are the labels, convert them to text."
    if 2 * len(labels) > len(task):
        raise ValueError(
            f"{found}, with {len(labels):,} values in {counted(len(task), 'row')}: it looks like a "
            f"feature. {advice}"
        )
    # A name cannot have moved to another column, and rescaled codes stay on a grid.
    if by_position or not _on_a_grid(labels):
        warn(
            f"{found}. An earlier step may have rescaled it, which is harmless, or mixed or "
            f"swapped it with a feature. {advice}"
        )


def _on_a_grid(labels: Floats) -> bool:
    gaps = np.diff(labels)
    steps = gaps / gaps.min(initial=np.inf)
    return np.allclose(steps, steps.round(), rtol=0, atol=1e-2)


def _has_names(X: Any) -> bool:
    return isinstance(X, pd.DataFrame) and all(isinstance(name, str) for name in X.columns)


def _locate(X: Any, column: Any, argument: str) -> int:
    """Return a column's position. As in `ColumnTransformer`, an integer is one already."""
    if isinstance(column, str):
        return _locate_name(X, column, argument)
    if not isinstance(column, Integral) or isinstance(column, bool):
        raise TypeError(
            f"{argument} takes a column of X by its name or position, not a "
            f"{type(column).__name__}. The values themselves belong in X, where cross-validation "
            "splits them with the rows."
        )
    width, place = X.shape[1], int(column)
    if not -width <= place < width:
        raise ValueError(
            f"{argument} is at position {place}, but X has {counted(width, 'column')}."
        )
    if isinstance(X, pd.DataFrame) and place in X.columns and X.columns[place] != place:
        raise ValueError(
            f"{argument} is at position {place}, but another column of X is labelled {place}. "
            "Give the columns text names, and use one of those."
        )
    return place % width


def _locate_name(X: Any, name: str, argument: str) -> int:
    if not _has_names(X):
        raise ValueError(
            f"{argument} names the column {name!r}, but X has no column names. Pass a data frame, "
            "or the column's position. In a Pipeline, set_output(transform='pandas') keeps names."
        )
    if name in X.columns:
        return X.columns.get_loc(name)
    advice = f"Its columns: {listing(X.columns, 20)}."
    if renamed := [other for other in X.columns if other.endswith(f"__{name}")]:
        advice = (
            f"It has {listing(renamed)}: use that name, or give the ColumnTransformer "
            "verbose_feature_names_out=False."
        )
    raise ValueError(f"{argument} names the column {name!r}, which X lacks. {advice}")


def _labels(X: Any, place: int) -> pd.Series:
    if isinstance(X, pd.DataFrame):
        labels = X.iloc[:, place].reset_index(drop=True)
    else:
        labels = pd.Series(as_dense(X[:, [place]])[:, 0])
    labels = labels.infer_objects()
    missing = labels.isna() | (np.isinf(labels) if labels.dtype.kind == "f" else False)
    if missing.any():
        raise ValueError(
            f"The task label is missing or infinite in {counted(int(missing.sum()), 'row')} of X, "
            f"first at position {missing.argmax()}. Drop those rows, or give them a label."
        )
    return labels


def _numbers(X: Any, names: pd.Index, estimator: Any) -> Design:
    """Return finite float64 values. `check_array` alone would read dates and codes as numbers."""
    if not len(names):
        return np.empty(X.shape)
    if isinstance(X, pd.DataFrame) or (not sparse.issparse(X) and X.dtype.kind not in "biuf"):
        X = pd.DataFrame(X).set_axis(names, axis=1)
        for name in names[[dtype.kind not in "biufc" for dtype in X.dtypes]]:
            if not _holds_objects(X[name]):
                X[name] = as_floats(X[name], name, _ENCODE)
    return check_array(X, "csr", dtype=np.float64, estimator=estimator, input_name="X")


def _holds_objects(column: pd.Series) -> bool:
    """Whether it has values such as lists, for which scikit-learn's own `TypeError` is right."""
    is_mixed = pd.api.types.infer_dtype(column) == "mixed"
    return is_mixed and not all(map(pd.api.types.is_scalar, column))
