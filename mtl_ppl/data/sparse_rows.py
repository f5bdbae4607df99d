"""The wide solver's form of the data: a design that may be sparse, and a list of observations."""

from dataclasses import dataclass, replace

import numpy as np

from mtl_ppl.data.columns import Design, Floats, stack_rows
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Mask, Table
from mtl_ppl.data.units import Units

_PER_OBSERVATION = ("row", "task", "y", "weights", "offset", "trials")


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Observations in standard units, each of which pairs a row of the design with a task.

    Several tasks may share a row, but no task has the same row twice. All arrays but the design
    have one entry per observation. Each alternative of a choice counts as one, with a `y` of 1 if
    it was chosen.
    """

    design: Design  # rows by terms, with the intercept's column, and the common terms last
    row: Indices
    task: Indices
    y: Floats
    weights: Floats
    offset: Floats
    trials: Floats | None  # or precision weights, as they were given
    num_tasks: int

    @classmethod
    def of(cls, table: Table, y: Floats, units: Units) -> "SparseRows":
        """Return the table's observations, with the numeric response `y`, in standard units."""
        table, y = table.with_chosen_marked(y)
        return cls(
            design=units.standard_design(table.design),
            row=np.arange(len(y)) if table.row is None else table.row,
            task=table.task,
            y=units.standard_response(y),
            weights=np.asarray(table.weights),
            offset=units.standard_offset(table.offset),
            trials=table.trials,
            num_tasks=len(table.labels),
        )

    @property
    def shared(self) -> bool:
        """Whether any row of the design is used by more than one task."""
        return bool(np.bincount(self.row, minlength=1).max() > 1)

    def select(self, chosen: Mask | Indices | slice) -> "SparseRows":
        """Return the chosen observations, with only the rows of the design that they use."""
        arrays = {
            name: x[chosen] for name in _PER_OBSERVATION if (x := getattr(self, name)) is not None
        }
        used, arrays["row"] = np.unique(arrays["row"], return_inverse=True)
        uses_all_rows = len(used) == self.design.shape[0]
        return replace(self, design=self.design if uses_all_rows else self.design[used], **arrays)

    def renumbered(self, position: Indices, num_tasks: int) -> "SparseRows":
        """Return the same observations with task k renumbered to `position[k]`, of `num_tasks`."""
        return replace(self, task=position[self.task], num_tasks=num_tasks)

    def joined(self, later: "SparseRows") -> "SparseRows":
        """Return these observations followed by `later`, which must number its tasks the same."""
        later = replace(later, row=later.row + self.design.shape[0])
        pairs = {name: (getattr(self, name), getattr(later, name)) for name in _PER_OBSERVATION}
        both = {name: np.concatenate(pair) for name, pair in pairs.items() if pair[0] is not None}
        return replace(self, design=stack_rows(self.design, later.design), **both)  # type: ignore[arg-type]
