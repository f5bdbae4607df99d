"""What a fit's training rows leave open, and how later rows are read in view of that."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from mtl_ppl.data.columns import Design
from mtl_ppl.data.labels import locate
from mtl_ppl.data.span import Span
from mtl_ppl.data.table import Mask, Table, Terms
from mtl_ppl.support.messages import counted, listing, warn

# A move of fewer standard deviations than this, as after rounding, deserves no warning.
_SLIGHT = 1e-3


@dataclass(frozen=True, eq=False)
class Undetermined:
    """The combinations of the terms whose coefficients the training rows do not determine."""

    # Of the training rows, if the terms are collinear or constant there.
    span: Span | None = None
    # Of the rows that the terms do not separate, if they separate some.
    unseparated: Span | None = None
    separates_all: bool = False
    # The tasks that have learned their own slopes outside `span`, from rows given to `adapt`.
    informed: pd.Index | None = None

    @property
    def is_separated(self) -> bool:
        """Whether the terms separate any of the training rows."""
        return self.unseparated is not None or self.separates_all

    def within_span(self, table: Table, terms: Terms) -> Table:
        """Return the table with each row that the fit cannot determine moved to one that it can."""
        if self.span is None:
            return table
        moves = self.span.moves(table.as_compared().design, terms)
        if moves.nnz and self.informed is not None:
            is_informed = (locate(table.labels, self.informed) >= 0)[table.by_alternative().task]
            if table.row is not None:  # the tasks share these rows, but not their moves
                moves = moves[table.row]
                table = replace(table, design=table.design[table.row], row=None)
            varying = np.arange(len(terms.names)) < len(terms.varying)
            moves = moves - sparse.diags_array(is_informed.astype(float)) @ (moves * varying)
        if not moves.count_nonzero():
            return table
        if table.alternatives is not None:
            moves = sparse.diags_array(1 / table.alternatives.stretch, format="csr") @ moves
        if table.whole is None:  # A fold is expected to lack what is rare.
            _warn_of_moves(self.span, moves, terms)
        return replace(table, design=moved(table.design, moves))

    def informed_by(self, table: Table, terms: Terms) -> "Undetermined":
        """Return this with the tasks marked whose rows here have new values of varying terms."""
        if self.span is None:
            return self
        table = table.as_compared()
        moves = self.span.moves(table.design, terms)[:, : len(terms.varying)]
        is_new = np.diff(moves.indptr) > 0
        labels = table.labels[
            np.unique(table.task[is_new if table.row is None else is_new[table.row]])
        ]
        if not len(labels):
            return self
        return replace(
            self,
            informed=labels if self.informed is None else self.informed.union(labels, sort=False),
        )

    def of_tasks(self, labels: pd.Index) -> "Undetermined":
        """Return this with no trace of any task but these."""
        if self.informed is None:
            return self
        kept = self.informed[locate(self.informed, labels) >= 0]
        return replace(self, informed=kept if len(kept) else None)


def moved(design: Design, moves: sparse.csr_array) -> Design:
    """Return the design plus the moves, stored as it was."""
    return (design + moves).tocsr() if sparse.issparse(design) else design + moves.toarray()


def _warn_of_moves(span: Span, moves: sparse.csr_array, terms: Terms) -> None:
    is_far = abs(moves[:, span.places] @ sparse.diags_array(1 / span.scale)) > _SLIGHT
    rows: Mask = is_far.sum(axis=1) > 0
    if rows.any():
        names = [terms.names[place] for place in span.places[is_far.sum(axis=0) > 0]]
        warn(
            f"The fit cannot determine the effect of {listing(names)} in "
            f"{counted(int(rows.sum()), 'row')}, because in the training rows those terms were "
            "constant or collinear with others, and here they are not. That effect is taken to be "
            "zero, and intervals do not allow for it. To learn it, fit again with such rows."
        )
