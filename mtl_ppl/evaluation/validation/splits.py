"""Which observations each fold fits, and which it scores. No split depends on the rows' order."""

from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse

from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Mask, Table
from mtl_ppl.data.tasks import Tasks, data_of
from mtl_ppl.support.messages import counted

Over = Literal["tasks", "rows", "time"]


class Split(NamedTuple):
    fitted: Mask
    scored: Mask


class Splits(NamedTuple):
    """Each observation's fold. In time, a fold fits only earlier ones, and -1 is never scored."""

    over: Over
    folds: int
    fold: Indices
    turn: Indices  # each observation's place in a shuffled order, which keeps a task's together

    @classmethod
    def of(cls, tasks: Tasks, over: Over, count: int, seed: int) -> "Splits":
        table, rng = data_of(tasks).table, np.random.default_rng(seed)
        order = _canonical_order(table)
        first = np.unique(table.task[order], return_index=True)[1]
        place = rng.permutation(len(first))[_ranks(first)]
        shuffled = order[rng.permutation(len(order))]
        turn = _ranks_of(shuffled[np.argsort(place[table.task[shuffled]], kind="stable")])
        if over == "tasks":
            _require(count, len(place), "task")
            return cls(over, count, place[table.task] % count, turn)
        if over == "time":
            return cls(over, count, _periods(tasks, count)[table.task], turn)
        if table.row is None:
            _require(count, len(turn), "row")
            return cls(over, count, turn % count, turn)
        # All the outputs of a new row are unknown together.
        _, first, row = np.unique(table.row[order], return_index=True, return_inverse=True)
        _require(count, len(first), "row")
        fold = rng.permutation(len(first))[_ranks(first)][row] % count
        return cls(over, count, fold[_ranks_of(order)], turn)

    def each(self) -> list[Split]:
        fold = self.fold
        return [
            Split(fold < index if self.over == "time" else fold != index, fold == index)
            for index in range(self.folds)
        ]


def _periods(tasks: Tasks, count: int) -> Indices:
    """Return each task's fold: the later half of the times is cut into `count` periods."""
    clock = data_of(tasks).context.facts(data_of(tasks).table.labels, ["time"]).clock
    if clock is None:
        raise ValueError(
            "Validating forward in time needs task labels that are times: numbers, dates or "
            "ordered categories."
        )
    _require(count, tasks.num_tasks, "task", spare=2)
    scored = max(count, tasks.num_tasks // 2)
    position = _ranks(clock.time) - (tasks.num_tasks - scored)
    return np.maximum(position * count // scored, -1)


def _require(count: int, available: int, noun: str, spare: int = 0) -> None:
    if available < count + spare:
        otherwise = "" if noun == "row" else ", or use over='rows'"
        raise ValueError(
            f"{count} folds need at least {counted(count + spare, noun)}, but the data has "
            f"{available:,}. Ask for fewer folds{otherwise}."
        )


def _canonical_order(table: Table) -> Indices:
    """Return the observations in an order that their values decide, in any units."""
    keys = [table.task, table.offset, table.weights, _codes(table)]
    design = table.design
    if sparse.issparse(design):
        summary = design @ np.random.default_rng(0).random(design.shape[1])
    else:
        summary = _ranks_of(np.lexsort(design.T[::-1]), ties=design)
    return np.lexsort([*keys, summary if table.row is None else summary[table.row]])


def _codes(table: Table) -> Indices:
    assert table.y is not None
    return table.y.factorize(sort=True)[0]


def _ranks(values: Any) -> Indices:
    return _ranks_of(np.argsort(values, kind="stable"))


def _ranks_of(order: Indices, ties: Any = None) -> Indices:
    """Invert an order. Equal rows of `ties` get one rank."""
    ranks = np.empty_like(order)
    steps = np.ones(len(order) - 1) if ties is None else np.diff(ties[order], axis=0).any(axis=1)
    ranks[order] = np.append(0, np.cumsum(steps))
    return ranks
