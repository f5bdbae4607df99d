"""Which observations each fold fits, and which it scores.

The splits depend on the data's values and on the seed, and never on the order of the rows.
"""

from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Mask, Table
from mtl_ppl.data.tasks import Tasks, data_of
from mtl_ppl.support.messages import counted

Over = Literal["tasks", "rows", "time"]


class Split(NamedTuple):
    """The observations that one fold fits, and those that it scores."""

    fitted: Mask
    scored: Mask


class Splits(NamedTuple):
    """The fold that scores each observation.

    A fold fits all the other observations, except over "time". There it fits only those of earlier
    folds, and the earliest tasks are in fold -1, which is always fitted and never scored.
    """

    over: Over
    num_folds: int
    fold: Indices
    # Each observation's position in a random order that keeps a task's observations together.
    # Taken modulo a number, it divides every task evenly.
    shuffled_rank: Indices

    @classmethod
    def of(cls, tasks: Tasks, over: Over, num_folds: int, seed: int) -> "Splits":
        table = data_of(tasks).table
        rng = np.random.default_rng(seed)
        order = _canonical_order(table)
        _, first_of_task = np.unique(table.task[order], return_index=True)
        task_rank = rng.permutation(len(first_of_task))[_ranks(first_of_task)]
        shuffled = order[rng.permutation(len(order))]
        grouped = shuffled[np.argsort(task_rank[table.task[shuffled]], kind="stable")]
        shuffled_rank = _ranks_from_order(grouped)

        if over == "tasks":
            _require_enough(num_folds, len(task_rank), "task")
            fold = task_rank[table.task] % num_folds
        elif over == "time":
            fold = _folds_in_time(tasks, num_folds)[table.task]
        elif table.row is None:
            _require_enough(num_folds, len(shuffled_rank), "row")
            fold = shuffled_rank % num_folds
        else:
            # In multi-output data all the outputs of a new row are unknown, so they share a fold.
            _, first_of_row, row = np.unique(
                table.row[order], return_index=True, return_inverse=True
            )
            _require_enough(num_folds, len(first_of_row), "row")
            row_rank = rng.permutation(len(first_of_row))[_ranks(first_of_row)]
            fold = (row_rank[row] % num_folds)[_ranks_from_order(order)]
        return cls(over=over, num_folds=num_folds, fold=fold, shuffled_rank=shuffled_rank)

    def each(self) -> list[Split]:
        """Return the split of each fold."""
        return [
            Split(
                fitted=self.fold < index if self.over == "time" else self.fold != index,
                scored=self.fold == index,
            )
            for index in range(self.num_folds)
        ]


def _folds_in_time(tasks: Tasks, num_folds: int) -> Indices:
    """Return each task's fold: the later half of the tasks is cut into consecutive periods."""
    data = data_of(tasks)
    clock = data.context.facts(data.table.labels, ["time"]).clock
    if clock is None:
        raise ValueError(
            "Validating forward in time needs task labels that are times: numbers, dates or "
            "ordered categories."
        )
    _require_enough(num_folds, tasks.num_tasks, "task", unscored=2)
    num_scored = max(num_folds, tasks.num_tasks // 2)
    rank_among_scored = _ranks(clock.time) - (tasks.num_tasks - num_scored)
    return np.maximum(rank_among_scored * num_folds // num_scored, -1)


def _require_enough(num_folds: int, available: int, noun: str, unscored: int = 0) -> None:
    """Refuse unless there is a task or row for each fold, besides the `unscored` ones."""
    needed = num_folds + unscored
    if available < needed:
        otherwise = "" if noun == "row" else ", or use over='rows'"
        raise ValueError(
            f"{num_folds} folds need at least {counted(needed, noun)}, but the data has "
            f"{available:,}. Ask for fewer folds{otherwise}."
        )


def _canonical_order(table: Table) -> Indices:
    """Return the observations sorted by their values, so that the given order does not matter."""
    assert table.y is not None
    response_key, _ = table.y.factorize(sort=True)
    design = table.design
    if sparse.issparse(design):
        # Sorting by every column would make the design dense. A random projection tells rows apart.
        design_key = design @ np.random.default_rng(0).random(design.shape[1])
    else:
        design_key = _ranks_from_order(np.lexsort(design.T[::-1]), tied_by=design)
    if table.row is not None:
        design_key = design_key[table.row]
    return np.lexsort([table.task, table.offset, table.weights, response_key, design_key])


def _ranks(values: Floats | Indices) -> Indices:
    """Return each value's position among the sorted values."""
    return _ranks_from_order(np.argsort(values, kind="stable"))


def _ranks_from_order(order: Indices, tied_by: Floats | None = None) -> Indices:
    """Invert a sorting permutation. Equal rows of `tied_by` get the same rank."""
    # Whether each element, after the first, has a higher rank than the one before it.
    steps = np.ones(len(order) - 1, dtype=bool)
    if tied_by is not None:
        steps[:] = np.diff(tied_by[order], axis=0).any(axis=1)
    ranks = np.empty_like(order)
    ranks[order] = np.append(0, np.cumsum(steps))
    return ranks
