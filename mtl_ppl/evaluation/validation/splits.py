"""Which observations each fold fits, and which it scores.

The splits depend on the data's values and on the seed, and never on the order of the rows.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

from mtl_ppl.data.columns import Floats, holds_numbers
from mtl_ppl.data.context import Context
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Mask, Table
from mtl_ppl.data.tasks import Tasks, data_of, tasks_of
from mtl_ppl.support.messages import counted, listing

Over = Literal["tasks", "rows", "time"]


class Split(NamedTuple):
    """The observations that one fold fits, and those that it scores."""

    fitted: Mask
    scored: Mask
    scored_share: Floats  # of each observation's weight. Only a frequency is ever divided.

    def training(self, tasks: Tasks) -> Tasks:
        """Return the fitted observations, each with the part of its weight that is not scored."""
        data = data_of(tasks).only(self.fitted)
        weights = (1 - self.scored_share[self.fitted]) * data.table.weights
        return tasks_of(data._replace(table=replace(data.table, weights=weights)))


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
    # Folds by observations: the copies of each that a fold scores, if frequencies are divided.
    copies_by_fold: Indices | None = None
    time: Indices | None = None  # over "time", the rank of each observation's
    # The further grouping factor whose levels are those times, if the tasks are not.
    time_factor: str | None = None

    @classmethod
    def of(
        cls,
        tasks: Tasks,
        over: Over,
        num_folds: int,
        seed: int,
        reads: Collection[str] = (),
        time_factor: str | None = None,
    ) -> "Splits":
        """Split the tasks. In a panel, what the priors read says which column is the time."""
        table = data_of(tasks).table
        rng = np.random.default_rng(seed)
        order = _canonical_order(table)
        _, first_of_task = np.unique(table.task[order], return_index=True)
        task_rank = rng.permutation(len(first_of_task))[_ranks(first_of_task)]
        shuffled = order[rng.permutation(len(order))]
        grouped = shuffled[np.argsort(task_rank[table.task[shuffled]], kind="stable")]
        shuffled_rank = _ranks_from_order(grouped)

        copies = time = None
        if over == "tasks":
            _require_enough(num_folds, len(task_rank), "task")
            fold = task_rank[table.task] % num_folds
        elif over == "time":
            time = _ranks_in_time(tasks, num_folds, reads, time_factor)
            fold = _folds_in_time(time, num_folds)
        elif table.row is None:
            _require_enough(num_folds, len(shuffled_rank), "row")
            fold = shuffled_rank % num_folds
            if _is_tabulated(table):
                copies = _divided(table.weights, fold, order, num_folds, rng)
        else:
            # In multi-output data all the outputs of a new row are unknown, so they share a fold.
            _, first_of_row, row = np.unique(
                table.row[order], return_index=True, return_inverse=True
            )
            _require_enough(num_folds, len(first_of_row), "row")
            row_rank = rng.permutation(len(first_of_row))[_ranks(first_of_row)]
            fold = (row_rank[row] % num_folds)[_ranks_from_order(order)]
        return cls(
            over=over,
            num_folds=num_folds,
            fold=fold,
            shuffled_rank=shuffled_rank,
            copies_by_fold=copies,
            time=time,
            time_factor=time_factor,
        )

    @property
    def holds_out_tasks(self) -> bool:
        """Whether a task's observations are all scored by one fold."""
        return self.over != "rows" and self.time_factor is None

    @property
    def copies(self) -> Indices:
        """The number of separately held-out rows that each observation stands for."""
        if self.copies_by_fold is None:
            return np.ones_like(self.fold)
        return self.copies_by_fold.sum(axis=0)

    def each(self) -> list[Split]:
        """Return the split of each fold."""
        return [self._split(index) for index in range(self.num_folds)]

    def _split(self, index: int) -> Split:
        held = self.fold == index if self.copies_by_fold is None else self.copies_by_fold[index]
        share = held / self.copies
        fitted = self.fold < index if self.over == "time" else share < 1
        return Split(fitted=fitted, scored=share > 0, scored_share=share)


def _is_tabulated(table: Table) -> bool:
    """Return whether the weights count how often each value of a discrete response was seen.

    To hold out such a row whole would be to predict a task's successes from its failures alone.
    """
    assert table.y is not None
    if table.weight_type == "sampling" or table.weights.max() <= 1:
        return False
    return not holds_numbers(table.y) or table.y.nunique() <= 2 or not (table.y % 1).any()


def _divided(
    weights: Floats, fold: Indices, order: Indices, num_folds: int, rng: np.random.Generator
) -> Indices:
    """Return each fold's copies of each observation: one is in `fold`, and the rest go at random.

    An even deal would give every fold the same proportions, and so reward overfitting.
    """
    others = np.maximum(weights.round().astype(int) - 1, 0)
    copies = rng.multinomial(others[order], np.full(num_folds, 1 / num_folds))
    copies = copies[_ranks_from_order(order)]
    copies[np.arange(len(fold)), fold] += 1
    return copies.T


def _ranks_in_time(
    tasks: Tasks, num_folds: int, reads: Collection[str], factor: str | None
) -> Indices:
    """Return the rank of each observation's time: its task's, or that of its level of a factor."""
    data = data_of(tasks)
    if factor is not None:
        table = data.table.by_group(factor)
        data = data._replace(table=table, context=Context.learn(table, None))
        tasks = tasks_of(data)
    distinct, rank = np.unique(_times_of(tasks, reads), return_inverse=True)
    noun = "task" if len(distinct) == tasks.num_tasks and factor is None else "time"
    _require_enough(num_folds, len(distinct), noun, unscored=2)
    return rank[data.table.task]


def _folds_in_time(rank: Indices, num_folds: int) -> Indices:
    """Return each observation's fold: the later half of the times is cut into periods."""
    num_times = rank.max() + 1
    num_scored = max(num_folds, num_times // 2)
    rank_among_scored = rank - (num_times - num_scored)
    return np.maximum(rank_among_scored * num_folds // num_scored, -1)


def _times_of(tasks: Tasks, reads: Collection[str]) -> Floats:
    data = data_of(tasks)
    facts = data.context.facts(data.table.labels, ["time"])
    if facts.clock is not None:
        return facts.clock.time
    if (panel := facts.panel) is None or not panel.times:
        raise ValueError(
            "Validating forward in time needs task labels that are times: numbers, dates or "
            "ordered categories. If a further grouping factor has the times, give it a prior in "
            "time, as in groups={'week': Evolving()}."
        )
    if (time := panel.time_for(reads)) is None:
        raise ValueError(
            f"Validating forward in time cannot tell which of {listing(panel.times)} is the time. "
            f"Make the units text, or use compare_models with Evolving({panel.advice()})."
        )
    return panel.clock(time).time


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
    if (sets := table.alternatives) is not None:
        # Where a choice's row is listed means nothing.
        response_key = sets.rank[sets.is_chosen(table.y.to_numpy())]
        design_key = np.bincount(sets.observation, np.sqrt(sets.rank) + sets.offset).round(6)
    elif sparse.issparse(design):
        # Sorting by every column would make the design dense. A random projection tells rows apart.
        design_key = design @ np.random.default_rng(0).random(design.shape[1])
    else:
        design_key = _ranks_from_order(np.lexsort(design.T[::-1]), tied_by=design)
    if table.row is not None:
        design_key = design_key[table.row]
    of_groups = [key for own in table.groups.values() for key in (own.level, *own.design.T)]
    of_trials = [] if table.trials is None else [table.trials]
    return np.lexsort(
        [*of_trials, *of_groups, table.task, table.offset, table.weights, response_key, design_key]
    )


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
