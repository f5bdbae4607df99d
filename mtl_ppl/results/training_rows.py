"""The rows that a fit has seen: those that it was fitted to, then those that `adapt` added."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from mtl_ppl.data.alternatives import ABSENT
from mtl_ppl.data.columns import Floats, as_dense
from mtl_ppl.data.labels import Indices, locate
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.data.table import Grouping, Table
from mtl_ppl.likelihoods.base import BaseLikelihood


class Batch(NamedTuple):
    """The rows of one call of `fit` or `adapt`."""

    table: Table
    y: Floats  # as the likelihood codes it


class Added(NamedTuple):
    """Some of the observations that `adapt` added."""

    task: Indices
    num_rows: int  # in multi-output data, several observations have one row


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """Batches of rows, read as one list. The tables are shared with their `Tasks`, not copied."""

    batches: tuple[Batch, ...] = ()
    sizes_left_out: tuple[int, ...] = ()  # the sizes of earlier batches, which a file left out
    # The tasks that such a file kept, having checked their rows. Format 1 checked none.
    screened: pd.Index | None = None
    num_changed: int = (
        0  # the rows that the fitted tasks had gained, or that were lost, in that file
    )
    in_landmarks: bool = False  # whether a kernel's landmarks are training inputs, as in format 1

    def extended(self, table: Table, y: Floats) -> "TrainingRows":
        """Return the training rows with these added at the end."""
        batch = Batch(replace(table, y=None), np.array(y))
        return replace(self, batches=(*self.batches, batch))

    def without_rows(self, kept: pd.Index, num_dropped: int, num_changed: int) -> "TrainingRows":
        """Return only the size of each batch, less the rows of the tasks that are not kept."""
        sizes = list(self.sizes_left_out)
        for table in self.tables:
            sizes.append(int((locate(table.labels, kept) >= 0)[table.task].sum()))
        # The other dropped rows were in a batch that an earlier file left out.
        sizes[0] = max(sizes[0] + len(self) - sum(sizes) - num_dropped, 0)
        return TrainingRows(sizes_left_out=tuple(sizes), screened=kept, num_changed=num_changed)

    def added_to(self, labels: pd.Index) -> Added:
        """Return what has been added to these tasks, since the fit or since it was loaded."""
        tasks, num_rows = [np.zeros(0, np.intp)], 0
        for table in self.tables[0 if self.sizes_left_out else 1 :]:
            task = locate(table.labels, labels)[table.task]
            tasks.append(task[task >= 0])
            num_rows += len(tasks[-1] if table.row is None else np.unique(table.row[task >= 0]))
        return Added(np.concatenate(tasks), num_rows)

    def require_rows(self, asked: str) -> None:
        """Refuse what was asked if a file left the rows out."""
        if self.sizes_left_out:
            raise ValueError(
                f"{asked} needs the training rows, and this fit was saved without them. Save the "
                "original fit with rows=True."
            )

    @property
    def tables(self) -> list[Table]:
        return [batch.table for batch in self.batches]

    @property
    def _sizes(self) -> tuple[int, ...]:
        return (*self.sizes_left_out, *(len(batch.y) for batch in self.batches))

    def __len__(self) -> int:
        return sum(self._sizes)

    @property
    def num_added(self) -> int:
        """The number of rows after the first batch."""
        return sum(self._sizes[1:])

    @property
    def y(self) -> Floats:
        return np.concatenate([batch.y for batch in self.batches])

    @property
    def weights(self) -> Floats:
        return np.concatenate([table.weights for table in self.tables])

    @property
    def offset(self) -> Floats:
        return np.concatenate([table.offset for table in self.tables])

    @property
    def trials(self) -> Floats | None:
        trials = [table.trials for table in self.tables if table.trials is not None]
        return np.concatenate(trials) if trials else None

    @property
    def position(self) -> Indices:
        """Each row's position in the data that the user passed, counting any dropped rows."""
        return np.concatenate([np.nonzero(table.kept)[0] for table in self.tables])

    def responses(self, likelihood: BaseLikelihood) -> list[Floats]:
        """Return each batch's responses on the scale of the predictions, laid out as those are."""
        found = []
        for table, y in self.batches:
            if table.alternatives is not None:
                y = table.alternatives.is_chosen(y).astype(float)
            elif table.trials is not None and not likelihood.takes_precision:
                y = np.divide(y, table.trials, out=np.full(len(y), np.nan), where=table.trials > 0)
            found.append(table.laid_out(likelihood.decode(y)))
        return found

    def differs_from(self, other: "TrainingRows") -> bool:
        """Whether the responses are known to differ, other than in their order."""
        if self.sizes_left_out or other.sizes_left_out:
            return len(self) != len(other)
        return not np.array_equal(np.sort(self.y), np.sort(other.y))

    def task(self, labels: pd.Index) -> Indices:
        """Return the position of each row's task among these labels."""
        return np.concatenate([locate(table.labels, labels)[table.task] for table in self.tables])

    def as_table(self, labels: pd.Index, levels: Mapping[str, pd.Index]) -> Table:
        """Return the rows of a fit with further factors, among these tasks and their levels."""

        def grouping(name: str) -> Grouping:
            each = [table.groups[name] for table in self.tables]
            level = np.concatenate([locate(own.labels, levels[name])[own.level] for own in each])
            return Grouping(np.concatenate([own.design for own in each]), level, levels[name])

        task, groups = self.task(labels), {name: grouping(name) for name in levels}
        # These become the indices of sparse matrices, which SciPy's compiled code trusts.
        if any((level < 0).any() for level in (task, *(own.level for own in groups.values()))):
            raise ValueError("The fit's file was damaged: it has rows of levels that it lacks.")
        return Table(
            design=self.design(0, len(self)),
            task=task,
            labels=labels,
            y=None,
            weights=self.weights,
            offset=self.offset,
            kept=np.ones(len(task), bool),
            trials=self.trials,
            groups=groups,
        )

    def by_group(self, name: str) -> "TrainingRows":
        """Return the rows with the levels of this further factor as their tasks."""
        batches = (batch._replace(table=batch.table.by_group(name)) for batch in self.batches)
        return replace(self, batches=tuple(batches))

    def as_given(self) -> "TrainingRows":
        """Return the rows as the user gave them: one per alternative, and none per class."""
        marked = (
            batch.table.without_classes().with_chosen_marked(batch.y) for batch in self.batches
        )
        return replace(self, batches=tuple(Batch(table, y) for table, y in marked))

    @property
    def most_alternatives(self) -> int:
        """The size of the largest choice set, or 0 if the rows are not choices."""
        sets = [table.alternatives for table in self.tables if table.alternatives]
        return max((int(own.sizes.max()) for own in sets), default=0)

    def alternatives(self, start: int, stop: int) -> tuple[Floats, Floats]:
        """Return the design and the offsets of some choices, padded to `most_alternatives`."""
        designs, offsets = [], []
        for table in self.tables:
            assert table.alternatives is not None
            own = slice(max(start, 0), max(stop, 0))
            members = table.alternatives.members(own, self.most_alternatives)
            design = as_dense(table.design[members.ravel()])
            designs.append(design.reshape(*members.shape, design.shape[1]))
            offsets.append(np.where(members < 0, ABSENT, table.alternatives.offset[members]))
            start, stop = start - len(table.task), stop - len(table.task)
        return np.concatenate(designs), np.concatenate(offsets)

    def observations(self, labels: pd.Index) -> SparseRows:
        """Return the rows in the data's units, with their tasks' positions among these labels."""
        designs = [table.design for table in self.tables]
        starts = np.cumsum([0, *(design.shape[0] for design in designs[:-1])])
        rows = [
            np.arange(len(table.task)) if table.row is None else table.row for table in self.tables
        ]
        design = designs[0]
        if len(designs) > 1:
            design = (
                sparse.vstack(designs, "csr") if sparse.issparse(design) else np.vstack(designs)
            )
        return SparseRows(
            design=design,
            row=np.concatenate([start + row for start, row in zip(starts, rows, strict=True)]),
            task=self.task(labels),
            y=self.y,
            weights=self.weights,
            offset=self.offset,
            trials=self.trials,
            num_tasks=len(labels),
        )

    def design(self, start: int, stop: int) -> Floats:
        """Return some rows of the design. For multi-output tasks the whole could be huge."""
        designs = []
        for batch in self.batches:
            designs.append(batch.table.design_of(slice(max(start, 0), max(stop, 0))))
            start, stop = start - len(batch.y), stop - len(batch.y)
        return np.concatenate(designs)
