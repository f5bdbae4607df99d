"""Whom rows are predicted for: their own tasks, a new task, or the typical one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from mtl_ppl.data.labels import locate
from mtl_ppl.data.table import Table
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.posteriors.gaussian import GaussianPosterior
from mtl_ppl.posteriors.joint_draws import JointDraws
from mtl_ppl.results.combinations import Combinations
from mtl_ppl.results.task_index.base import Asked, Predictor, TaskIndex, Wanted, by_factor
from mtl_ppl.results.task_index.grouped import GroupedTaskIndex
from mtl_ppl.support.messages import counted, listing, warn

At = Literal["task", "typical", "new"]
NewTasks = Literal["warn", "prior", "error"]


@dataclass(frozen=True, eq=False)
class Source(ABC):
    """The posterior of the coefficients that some rows are multiplied by."""

    index: TaskIndex

    @abstractmethod
    def predictor(self, table: Table, asked: Asked) -> Predictor:
        """Return the distribution of each observation's linear predictor, taken separately."""

    @abstractmethod
    def draws(
        self, wanted: Sequence[Wanted], number: int, rng: np.random.Generator
    ) -> Iterator[JointDraws]:
        """Yield batches of joint draws of these levels of each factor."""

    def distribution_of(
        self, combinations: Combinations, wanted: Sequence[Wanted]
    ) -> NormalMixture | None:
        """Return the distribution of each combination, or None if it has to be drawn."""
        return None

    def wanted_by(self, tables: Sequence[Table]) -> list[Wanted]:
        """Return the levels of each factor that any of these tables has."""
        of_factors = zip(*map(by_factor, tables), strict=True)
        return [_levels_of(own) for own in of_factors]

    @contextmanager
    def announcing(self, tables: Sequence[Table], new_tasks: NewTasks) -> Iterator[None]:
        """Refuse labels that the fit has not seen, or warn of them after the work, as asked."""
        yield


class OwnTasks(Source):
    """Each row's task, and its level of each further factor. Those that are unseen are new."""

    def predictor(self, table: Table, asked: Asked) -> Predictor:
        return self.index.predictor(table, self.index.positions_of(table), asked)

    def draws(
        self, wanted: Sequence[Wanted], number: int, rng: np.random.Generator
    ) -> Iterator[JointDraws]:
        index = self.index.merged
        pairs = zip(wanted, index.labels_by_factor, strict=True)
        found = [own._replace(position=locate(own.labels, known)) for own, known in pairs]
        return index.draws(found, number, rng)

    def distribution_of(
        self, combinations: Combinations, wanted: Sequence[Wanted]
    ) -> NormalMixture | None:
        index = self.index.merged
        posterior, position = index.posterior, locate(wanted[0].labels, index.labels)
        if not (isinstance(posterior, GaussianPosterior) and posterior.is_normal):
            return None
        return None if (position < 0).any() else combinations.under_normal(posterior, position)

    @contextmanager
    def announcing(self, tables: Sequence[Table], new_tasks: NewTasks) -> Iterator[None]:
        found: dict[str, str] = {}
        for table in tables if new_tasks != "prior" else ():
            found |= self._unseen(table, in_time=new_tasks == "error")
        if found and new_tasks == "error":
            raise ValueError(f"{next(iter(found))} Add rows with adapt, or pass new_tasks='prior'.")
        yield
        for sentence, noun in found.items():
            warn(
                f"{sentence} New {noun}s are predicted from the prior; new_tasks='prior' "
                "silences this."
            )

    def _unseen(self, table: Table, in_time: bool) -> dict[str, str]:
        """Describe the new labels, each sentence with the noun for them.

        Those that are interpolated or forecast count only if `in_time`.
        """
        index, found = self.index, {}

        def add(noun: str, labels: pd.Index, of: str = "") -> None:
            if len(labels):
                count = counted(len(labels), noun)
                found[f"The fit has not seen {count}{of}: {listing(labels)}."] = noun

        unseen = table.labels[index.position_of(table.labels) < 0]
        if in_time or not index.places_in_time:
            add("task", unseen)
        elif len(unseen):
            units = index.new_units(table)
            add("unit", units, f" of {units.name}")
        if isinstance(index, GroupedTaskIndex):
            for name, levels in index.unseen_levels(table, in_time).items():
                add("level", levels, f" of {name!r}")
        return found


class NewTask(Source):
    """Every label is taken to be new, whether or not the fit has seen it."""

    def predictor(self, table: Table, asked: Asked) -> Predictor:
        positions = [np.full(len(own.labels), -1) for own in by_factor(table)]
        return self.index.predictor(table, positions, asked)

    def draws(
        self, wanted: Sequence[Wanted], number: int, rng: np.random.Generator
    ) -> Iterator[JointDraws]:
        return self.index.merged.draws(wanted, number, rng)


def _levels_of(tables: Sequence[Table]) -> Wanted:
    """Return the tasks of the first table and then the others' further ones, all marked as new."""
    labels, parts = tables[0].labels, tables[0].label_parts
    for table in tables[1:]:
        if (is_further := locate(table.labels, labels) < 0).any():
            labels = labels.append(table.labels[is_further]) if len(labels) else table.labels
            if table.label_parts is not None:
                parts = pd.concat([parts, table.label_parts[is_further]])
    return Wanted(labels, np.full(len(labels), -1), parts)
