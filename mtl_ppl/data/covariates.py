"""The frame of the tasks' covariates, whose columns are floats or pandas categoricals."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import jax
import numpy as np
import pandas as pd
from jaxtyping import Int

from mtl_ppl.data.columns import Floats, as_floats, require_columns, require_distinct
from mtl_ppl.data.frames import in_pandas
from mtl_ppl.data.labels import kind_of, positions_in
from mtl_ppl.data.text import warn_of_lookalikes
from mtl_ppl.support.messages import listing
from mtl_ppl.support.types import AnyArray

Levels = tuple[Hashable, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Categories:
    """The categorical covariates of some tasks. The levels are static, since they size sites."""

    names: tuple[Hashable, ...] = field(metadata={"static": True})
    levels: tuple[Levels, ...] = field(metadata={"static": True})
    codes: Int[AnyArray, "tasks columns"]

    @classmethod
    def of(cls, frame: pd.DataFrame) -> "Categories | None":
        """Return those of a frame's rows, or None if it has no categorical column."""
        columns = {name: x.array for name, x in frame.items() if _is_categorical(x)}
        if not columns:
            return None
        return cls(
            names=tuple(columns),
            levels=tuple(tuple(x.categories.tolist()) for x in columns.values()),
            codes=np.column_stack([x.codes for x in columns.values()]).astype(np.int32),
        )


def numeric_part(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the columns that are not categorical."""
    return frame.select_dtypes(exclude="category")


def as_numbers(frame: pd.DataFrame) -> Floats:
    """Return the frame's values, with a code in place of each level."""
    return np.column_stack([x.array.codes if _is_categorical(x) else x for _, x in frame.items()])


def read_covariates(covariates: object, labels: pd.Index) -> pd.DataFrame:
    """Check the covariates that build some tasks, and find each categorical column's levels."""
    frame = _indexed_by_task(covariates, labels)
    return _with_columns(frame, [_read_column(x, name) for name, x in frame.items()])


def read_like(covariates: object, labels: pd.Index, fitted: pd.DataFrame) -> pd.DataFrame:
    """Check later covariates, and give them the columns and the levels of the fitted ones."""
    frame = _indexed_by_task(covariates, labels)
    require_columns(frame, fitted.columns)
    frame, advice = frame[fitted.columns], "It did when the tasks were built."
    columns = [
        _with_levels(x, name, old.dtype) if _is_categorical(old) else as_floats(x, name, advice)
        for (name, x), (_, old) in zip(frame.items(), fitted.items(), strict=True)
    ]
    return _with_columns(frame, columns)


def _is_categorical(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype)


def _with_columns(frame: pd.DataFrame, columns: list[Floats | pd.Categorical]) -> pd.DataFrame:
    return pd.DataFrame(dict(zip(frame.columns, columns, strict=True)), frame.index)


def _indexed_by_task(covariates: object, labels: pd.Index) -> pd.DataFrame:
    if (converted := in_pandas(covariates)) is not covariates:
        require_columns(converted := pd.DataFrame(converted), [labels.name])
        covariates = converted.set_index(labels.name)
    if not isinstance(covariates, pd.DataFrame | pd.Series) or covariates.empty:
        raise TypeError("covariates must be a data frame with a row per task, indexed by task.")
    frame = pd.DataFrame(covariates)
    index = pd.Index(np.asarray(frame.index)).infer_objects()
    require_distinct(tuple(frame.columns), "The columns of covariates")
    if index.has_duplicates:
        repeated = listing(index[index.duplicated()].unique())
        raise ValueError(f"covariates must have one row per task, but repeats {repeated}.")
    if kind_of(index) != kind_of(labels):
        raise ValueError(
            f"covariates must be indexed by the task labels, such as {listing(labels, 2)}, but "
            f"its index holds {kind_of(index)}. Use set_index with the task column."
        )
    return frame.set_axis(index)


def _read_column(column: pd.Series, name: Hashable) -> Floats | pd.Categorical:
    """Return a categorical as it is, text with sorted levels, and anything else as floats."""
    if _is_categorical(column):
        values = column.array.copy()
    elif pd.api.types.infer_dtype(text := column.dropna().astype(object)) == "string":
        values = _with_levels(column, name, pd.CategoricalDtype(sorted(set(text))))
    else:
        advice = 'If they are categories, make them all text, or use astype("category").'
        return as_floats(column, name, advice)
    warn_of_lookalikes(values.categories, f"values of the covariate {name!r}", "levels")
    return values


def _with_levels(column: pd.Series, name: Hashable, dtype: pd.CategoricalDtype) -> pd.Categorical:
    """Code a column by its values, since its own categories may be in another order."""
    values, is_given = pd.Index(column.astype(object), tupleize_cols=False), column.notna()
    codes = positions_in(dtype.categories.astype(object), values)
    if len(unknown := values[(codes < 0) & is_given.to_numpy()].unique()):
        raise ValueError(
            f"The fit has no level {listing(unknown)} of the covariate {name!r}. Its levels: "
            f"{listing(dtype.categories)}. To allow for a level that no fitted task has, build "
            "the tasks with it among the categories of a pandas categorical, or in the row of a "
            "task still to come, and fit again."
        )
    return pd.Categorical.from_codes(codes, dtype=dtype)
