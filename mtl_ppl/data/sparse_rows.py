"""Observations as cells of a table of rows by tasks, over a design that may be sparse."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mtl_ppl.data.columns import Design, Floats, stack_rows
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Table
from mtl_ppl.data.units import Units

_PER_CELL = ("row", "task", "y", "weights", "offset", "trials")


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Everything is in standard units. No row is seen twice by one task."""

    design: Design  # rows by terms, the intercept's ones included and the common terms last
    row: Indices
    task: Indices
    y: Floats
    weights: Floats
    offset: Floats
    trials: Floats | None
    num_tasks: int

    @classmethod
    def of(cls, table: Table, y: Floats, units: Units) -> "SparseRows":
        return cls(
            units.standard_design(table.design),
            np.arange(len(y)) if table.row is None else table.row,
            table.task,
            (y - units.coefficients.level) / units.response,
            np.asarray(table.weights),
            table.offset / units.response,
            table.trials,
            len(table.labels),
        )

    @property
    def shared(self) -> bool:
        """Whether some row serves several tasks."""
        return bool(np.bincount(self.row, minlength=1).max() > 1)

    def select(self, chosen: Any) -> "SparseRows":
        """Return these cells, by a mask or by positions, with only the rows that they use."""
        own = {name: x[chosen] for name in _PER_CELL if (x := getattr(self, name)) is not None}
        used, own["row"] = np.unique(own["row"], return_inverse=True)
        whole = len(used) == self.design.shape[0]
        return replace(self, design=self.design if whole else self.design[used], **own)

    def renumbered(self, position: Indices, num_tasks: int) -> "SparseRows":
        """Return the cells with each task moved to its position among so many."""
        return replace(self, task=position[self.task], num_tasks=num_tasks)

    def joined(self, later: "SparseRows") -> "SparseRows":
        """Return the cells of both, whose tasks are numbered alike."""
        later = replace(later, row=later.row + self.design.shape[0])
        parts = {name: (getattr(self, name), getattr(later, name)) for name in _PER_CELL}
        both = {name: np.concatenate(pair) for name, pair in parts.items() if pair[0] is not None}
        return replace(self, design=stack_rows(self.design, later.design), **both)  # type: ignore[arg-type]
