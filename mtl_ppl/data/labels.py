"""Task labels: coding them as integers, and finding them again in new data."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mtl_ppl.support.concurrency import Lock
from mtl_ppl.support.messages import listing

Indices = NDArray[np.intp]

# pandas builds the hash table of an index at its first lookup, and is not thread-safe meanwhile.
_LOOKUP = Lock()

_KINDS = {
    "string": "text",
    "boolean": "booleans",
    **dict.fromkeys(["integer", "floating", "mixed-integer-float", "decimal"], "numbers"),
    **dict.fromkeys(["date", "datetime", "datetime64"], "dates"),
}


def code_labels(
    columns: Sequence[pd.Series], subject: str = "Task labels"
) -> tuple[Indices, pd.Index]:
    """Return each row's task as an integer, and the labels, sorted or in category order.

    Several columns give labels of the form "a:b", as in lme4. `subject` is for errors.
    """
    codes, labels = _code_column(columns[0], subject)
    for column in columns[1:]:
        inner_codes, inner = _code_column(column, subject)
        codes, pairs = pd.factorize(codes * len(inner) + inner_codes, sort=True)
        names = zip(labels[pairs // len(inner)], inner[pairs % len(inner)], strict=True)
        labels = pd.Index([f"{label_text(a)}:{label_text(b)}" for a, b in names])
        if labels.has_duplicates:
            raise ValueError(
                f"Different combinations would share the label {labels[labels.duplicated()][0]!r}. "
                f"Remove the colons from the values of {listing(each.name for each in columns)}."
            )
    return codes, labels


def one_label(num_rows: int) -> pd.Series:
    """Return the labels of rows that are all taken to be of one task."""
    return pd.Series(np.zeros(num_rows, np.intp))


def label_parts(
    columns: Sequence[pd.Series], codes: Indices, labels: pd.Index
) -> pd.DataFrame | None:
    """Return each label's value in each column, if `code_labels` has joined several."""
    if len(columns) == 1:
        return None
    one_row = np.zeros(len(labels), np.intp)
    one_row[codes] = np.arange(len(codes))
    return pd.concat([column.iloc[one_row].set_axis(labels) for column in columns], axis=1)


def _code_column(column: pd.Series, subject: str) -> tuple[Indices, pd.Index]:
    if column.dtype == object and pd.api.types.infer_dtype(column) in ("mixed", "mixed-integer"):
        examples = {type(label).__name__: label for label in column}
        description = ", ".join(f"{kind} ({listing([label])})" for kind, label in examples.items())
        if list(examples) != ["UUID"]:
            raise ValueError(
                f"{subject} must be all numbers, all text or all dates, but they are {description}."
            )
    if isinstance(column.dtype, pd.ArrowDtype):
        # pandas cannot infer the type of an Arrow index of time-zoned dates or of dictionaries.
        codes, arrow_labels = pd.factorize(column)
        order, labels = _code_column(pd.Series(arrow_labels.tolist()), subject)
        return order[codes], labels
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iu":
        # Given a Series of integers, pandas changes the filters of `warnings`, which threads share.
        codes, integers = pd.factorize(column.to_numpy(), sort=True)
        return codes, pd.Index(integers)
    codes, labels = pd.factorize(column, sort=True)
    if isinstance(labels, pd.CategoricalIndex):
        labels = labels.astype(labels.categories.dtype)
    return codes, labels.infer_objects()


def ordered_levels(*columns: pd.Series | pd.Index) -> pd.Index | None:
    """Return all the categories, used or not, if the labels are one ordered categorical."""
    dtype = columns[0].dtype
    if len(columns) == 1 and isinstance(dtype, pd.CategoricalDtype) and dtype.ordered:
        return dtype.categories
    return None


def label_text(label: Hashable) -> str:
    """Return a label as text, the same for 3 and 3.0."""
    if isinstance(label, float | np.floating) and label.is_integer():
        return str(int(label))
    return str(label)


def locate(labels: pd.Index, known: pd.Index) -> Indices:
    """Return the position of each label among the known ones, or -1."""
    if len(labels) == 0 or len(known) == 0:
        return np.full(len(labels), -1, dtype=np.intp)
    if kind_of(labels) != kind_of(known):
        raise ValueError(
            f"The fitted task labels are {_describe(known)}, but these are {_describe(labels)}. "
            "Convert them to the fitted type."
        )
    if kind_of(known) == "dates":
        # A converted index would have to build its hash table again.
        labels = pd.to_datetime(labels)
        known = known if isinstance(known, pd.DatetimeIndex) else pd.to_datetime(known)
    return positions_in(known, labels)


def positions_in(index: pd.Index, labels: pd.Index) -> Indices:
    """Return `index.get_indexer(labels)`, for an index that other threads may be reading."""
    with _LOOKUP:
        return index.get_indexer(labels)


def kind_of(labels: pd.Index) -> str:
    """Return "text", "numbers", "dates" or the like."""
    if getattr(labels, "tz", None) is not None:
        return "dates with a time zone"
    return _KINDS.get(labels.inferred_type, labels.inferred_type)


def _describe(labels: pd.Index) -> str:
    example = labels[:1].tolist()
    return f"{kind_of(labels)} ({type(example[0]).__name__}, such as {listing(example)})"


def extend(
    labels: pd.Index, num_fixed: int, incoming: pd.Index, known: Indices, in_order: bool
) -> tuple[pd.Index, Indices, Indices]:
    """Add the new labels among `incoming` to `labels`.

    `known` is each incoming label's position in `labels`, or -1 if it is new. The first `num_fixed`
    labels keep their positions. Unless `in_order`, all later ones are sorted, so that the result
    does not depend on the order in which tasks arrived.

    Returns the extended labels, the old position of each (0 if it is new), and the new position of
    each incoming label.
    """
    (new,) = np.nonzero(known < 0)
    if len(new) == 0:
        return labels, np.arange(len(labels)), known
    joined, later = appended(labels, num_fixed, incoming[new], in_order)
    order = np.concatenate([np.arange(num_fixed), later])
    position = known.copy()
    position[new] = len(labels) + np.arange(len(new))
    return joined, np.where(order < len(labels), order, 0), np.argsort(order)[position]


def appended(
    labels: pd.Index, num_fixed: int, added: pd.Index, in_order: bool
) -> tuple[pd.Index, Indices]:
    """Append `added` to `labels`, and unless `in_order` sort all but the first `num_fixed`.

    Also returns, for each label after the fixed ones, its position before the sorting.
    """
    if kind_of(labels) == "dates":
        added = pd.to_datetime(added)
        added = pd.Index(added.date) if labels.inferred_type == "date" else added
    elif labels.dtype.kind in "iu" and (added.to_numpy() % 1 == 0).all():
        added = pd.Index(added.to_numpy().astype(np.int64), name=added.name)
    fixed, later = labels, added
    if num_fixed < len(labels):
        # Slicing an index of Arrow's text would turn all of it into Python strings.
        fixed, later = map(labels.take, np.split(np.arange(len(labels)), [num_fixed]))
        later = later.append(added)
    order = np.arange(len(later))
    if not in_order and len(later) > 1:
        order = later.argsort()
        later = later.take(order)
    return fixed.append(later).rename(labels.name), num_fixed + order
