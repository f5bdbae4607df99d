"""The rows that a fit has seen: those that it was fitted to, then those that `adapt` added."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices, locate
from mtl_ppl.data.table import Table


class Batch(NamedTuple):
    table: Table
    y: Floats  # as the likelihood codes it


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """Batches of rows, read as one list. The tables are shared with their `Tasks`, not copied."""

    batches: tuple[Batch, ...] = ()
    forgotten: tuple[int, ...] = ()  # the sizes of earlier batches, which a file left out

    def extended(self, table: Table, y: Floats) -> "TrainingRows":
        """Return the record that ends with these rows."""
        batch = Batch(replace(table, y=None), np.array(y))
        return replace(self, batches=(*self.batches, batch))

    def without_rows(self) -> "TrainingRows":
        return TrainingRows((), self._sizes)

    def require_rows(self, asked: str) -> None:
        if self.forgotten:
            raise ValueError(
                f"{asked} needs the training rows, and this fit was saved without them. Save the "
                "original fit with rows=True."
            )

    @property
    def _sizes(self) -> tuple[int, ...]:
        return (*self.forgotten, *(len(batch.y) for batch in self.batches))

    def __len__(self) -> int:
        return sum(self._sizes)

    @property
    def num_added(self) -> int:
        """The number of rows after the first batch."""
        return sum(self._sizes[1:])

    @property
    def y(self) -> Floats:
        return _joined(y for _, y in self.batches)

    @property
    def weights(self) -> Floats:
        return _joined(table.weights for table, _ in self.batches)

    @property
    def offset(self) -> Floats:
        return _joined(table.offset for table, _ in self.batches)

    @property
    def trials(self) -> Floats | None:
        if self.batches[0].table.trials is None:
            return None
        return _joined(table.trials for table, _ in self.batches)

    @property
    def position(self) -> Indices:
        """Each row's position in the data that brought it, dropped rows counted."""
        return _joined(np.nonzero(table.kept)[0] for table, _ in self.batches)

    def differs_from(self, other: "TrainingRows") -> bool:
        """Whether the responses are surely not the same, in any order."""
        if self.forgotten or other.forgotten:
            return len(self) != len(other)
        return not np.array_equal(np.sort(self.y), np.sort(other.y))

    def task(self, labels: pd.Index) -> Indices:
        """Return the position of each row's task among these labels."""
        return _joined(locate(table.labels, labels)[table.task] for table, _ in self.batches)

    def design(self, start: int, stop: int) -> Floats:
        """Return some rows of the design. For multi-output tasks the whole could be huge."""
        parts = []
        for table, y in self.batches:
            parts.append(table.design_of(slice(max(start, 0), max(stop, 0))))
            start, stop = start - len(y), stop - len(y)
        return _joined(parts)


def _joined(parts: Iterable[Any]) -> Any:
    return np.concatenate(list(parts))
