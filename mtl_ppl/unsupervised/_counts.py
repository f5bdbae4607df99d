"""Read word counts, documents by words, and refuse what is not counts."""

from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse

from mtl_ppl.data.columns import ColumnLike, MatrixLike, as_column, require_distinct
from mtl_ppl.data.frames import in_pandas
from mtl_ppl.data.labels import Indices, code_labels
from mtl_ppl.data.matrices import Matrix
from mtl_ppl.support.messages import counted, listing

# Documents by words, in float64, with sorted indices and no stored zeros.
Counts: TypeAlias = sparse.csr_array

ADVICE = "Count the words first, as scikit-learn's CountVectorizer does."
# Beyond this, float64 sums of log-gamma terms lose the digits that tell topics apart.
_LARGEST_COUNT = 1e9


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The columns that a fit was given, which later counts must have too."""

    words: pd.Index
    columns: Matrix

    @classmethod
    def learn(cls, counts: MatrixLike, words: Iterable[Hashable] | None = None) -> "Vocabulary":
        """Return the vocabulary of these counts. Its names are `words`, or a frame's columns."""
        counts = in_pandas(counts)
        size = _num_columns(counts)
        if size < 2:
            raise ValueError(f"counts must have a column for each of 2 words or more, not {size}.")
        if isinstance(words, Mapping | Set | str):
            raise TypeError(
                f"words must list the columns' names in order, and not be a {type(words).__name__}."
                " From a CountVectorizer, pass get_feature_names_out()."
            )
        if words is None:
            words = counts.columns if isinstance(counts, pd.DataFrame) else range(size)
        index = pd.Index(list(words), name="word", tupleize_cols=False)
        if len(index) != size:
            raise ValueError(f"words has {len(index):,} names, but counts has {size:,} columns.")
        require_distinct(index, "The words")
        return cls(index, Matrix.learn(counts, "counts", "", tuple(index), ADVICE))

    def read(self, counts: MatrixLike) -> Counts:
        """Return the counts, with a frame's columns found by name."""
        counts = in_pandas(counts)
        if (size := _num_columns(counts)) != len(self.words):
            raise ValueError(
                f"counts has {counted(size, 'column')}, but the vocabulary has "
                f"{len(self.words):,} words. Count new documents with the same vocabulary, as a "
                "fitted CountVectorizer's transform does."
            )
        values, missing = self.columns.read(counts)
        if missing:
            raise ValueError(
                f"counts has missing values for the words {listing(missing)}. If they mean that "
                "the word is absent, replace them with 0."
            )
        values = sparse.csr_array(values)
        for wrong, rule in (
            (values.data < 0, "must not be negative"),
            (values.data % 1 != 0, "must be whole numbers, not weights such as TF-IDF"),
            (values.data > _LARGEST_COUNT, f"must be at most {_LARGEST_COUNT:,.0f}"),
        ):
            if wrong.any():
                entry = wrong.argmax()
                row = np.searchsorted(values.indptr, entry, side="right") - 1
                raise ValueError(
                    f"counts {rule}, but the word {listing([self.words[values.indices[entry]]])} "
                    f"has {values.data[entry]:g} at row position {row}."
                )
        return values


def _num_columns(counts: MatrixLike) -> int:
    shape = np.shape(counts)
    if len(shape) != 2:
        raise ValueError(
            f"counts must be documents by words, but has shape {shape}. One document is a matrix "
            f"of one row. Is it text? {ADVICE}"
        )
    return shape[1]


def document_labels(counts: MatrixLike, first: int = 0) -> pd.Index:
    """Return a frame's index, or else the positions counted from `first`."""
    if isinstance(counts, pd.DataFrame):
        return counts.index.copy()
    return pd.RangeIndex(first, first + np.shape(counts)[0], name="document")


def read_labels(labels: ColumnLike, num_documents: int) -> Indices:
    """Number the labels in order of first appearance, with -1 where one is missing."""
    column = as_column(labels, "labels", num_documents)
    codes = np.full(num_documents, -1)
    known = column.notna().to_numpy()
    codes[known] = pd.factorize(code_labels([column[known]])[0])[0]
    return codes


def without_unused_words(counts: Counts) -> tuple[Counts, Indices]:
    """Return the columns that hold a count, and their positions."""
    used, columns = np.unique(counts.indices, return_inverse=True)
    shape = counts.shape[0], len(used)
    return sparse.csr_array((counts.data, columns, counts.indptr), shape), used
