"""Give each class its own copy of the terms, which makes a row a choice among the classes.

With C classes, the term at position t has the positions t C to t C + C - 1.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from mtl_ppl.data.alternatives import Alternatives
from mtl_ppl.data.columns import Floats, as_dense
from mtl_ppl.data.features import Feature
from mtl_ppl.data.labels import Indices, label_text
from mtl_ppl.data.table import Given, Purpose, Reader, Table, Terms
from mtl_ppl.support.concurrency import cached_property


@dataclass(frozen=True, eq=False)
class ClassReader(Reader):
    """Reads rows as another reader does, and makes the classes their alternatives."""

    source: Reader
    classes: tuple[object, ...]
    rank: Indices  # of each class; see `class_ranks`

    @cached_property
    def terms(self) -> Terms:
        source, count = self.source.terms, len(self.classes)

        def names(terms: tuple[object, ...]) -> tuple[Feature | str, ...]:
            return tuple(
                replace(term, of_class=code) if isinstance(term, Feature) else f"{text}: {term}"
                for term in terms
                for code, text in enumerate(map(label_text, self.classes))
            )

        def copies(places: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(place * count + code for place in places for code in range(count))

        return Terms(
            varying=names(source.varying),
            common=names(source.common),
            intercept=None,
            display_order=copies(source.display_order),
            mapped=source.mapped,
            zero_mean=copies(source.zero_mean),
            bars=tuple(map(copies, source.bars)),
            of_each_class=source,
        )

    @property
    def description(self) -> str:  # type: ignore[override]
        return self.source.description

    @property
    def learned(self) -> object:
        return self.source.learned

    def read(self, arguments: Given, purpose: Purpose) -> Table:
        return self.expanded(self.source.read(arguments, purpose))

    def mapped(self, table: Table) -> Table:
        return self.expanded(self.source.mapped(table))

    def with_tasks(self, labels: pd.Index) -> Reader:
        return replace(self, source=self.source.with_tasks(labels))

    def expanded(self, table: Table) -> Table:
        """Return a table that the source has read, with a row of the design for each class."""
        count, num_rows = len(self.classes), len(table.task)
        design = sparse.csr_array(table.design)
        design = design if table.row is None else design[table.row]
        alternatives = Alternatives(
            sizes=np.full(num_rows, count),
            offset=np.zeros(num_rows * count),
            rank=np.tile(self.rank, num_rows),
            place=(count * np.flatnonzero(table.kept)[:, None] + np.arange(count)).ravel(),
            num_classes=count,
        )
        design = sparse.kron(design, sparse.eye_array(count, format="csr"), format="csr")
        return replace(table, design=design, row=None, alternatives=alternatives)


def class_ranks(table: Table, y: Floats, count: int) -> Indices:
    """Rank the classes by their rows, so that no approximation depends on what they are called."""
    row = np.arange(len(y)) if table.row is None else table.row
    members = sparse.csr_array((table.weights, (y.astype(int), row)), (count, row.max() + 1))
    totals = np.column_stack(
        [members.sum(axis=1), as_dense(members @ table.design[: members.shape[1]])]
    )
    # Rounding keeps the order of the rows from deciding between equal totals.
    return np.argsort(np.lexsort(totals.astype(np.float32).T[::-1]))
