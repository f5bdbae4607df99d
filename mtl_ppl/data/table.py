"""`Table`, the common form of all input, and `Reader`, the interface that produces it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from mtl_ppl.data.alternatives import Alternatives
from mtl_ppl.data.columns import ColumnLike, Design, Floats, MatrixLike, as_dense
from mtl_ppl.data.frames import in_pandas
from mtl_ppl.data.labels import Indices

INTERCEPT = "Intercept"

Mask = NDArray[np.bool_]
Bars = tuple[tuple[int, ...], ...]
WeightType = Literal["frequency", "precision", "sampling"]


class Purpose(Enum):
    """Why rows are read, which decides what they must hold."""

    PREDICT = auto()  # needs no response or trials; an incomplete row gives NaN
    SCORE = auto()  # needs a response; an incomplete row gives NaN
    FIT = auto()  # needs a response and uses weights; an incomplete row is dropped with a warning


class Given(NamedTuple):
    """The data arguments of a public call, as the user passed them."""

    data: MatrixLike  # X, or the frame of a formula
    y: ColumnLike | MatrixLike | None = None
    task: ColumnLike | None = None
    common: MatrixLike | None = None
    offset: ColumnLike | None = None
    weights: ColumnLike | None = None
    trials: ColumnLike | None = None
    groups: Mapping[str, ColumnLike] | pd.DataFrame | None = None
    choice_set: ColumnLike | None = None
    # If False, all the rows are read as those of one task, and of one level of each further factor.
    has_labels: bool = True

    @classmethod
    def of(cls, *positional: Any, **named: Any) -> "Given":
        """Collect the arguments, converting other libraries' frames and series to pandas."""
        return cls._make(map(in_pandas, cls(*positional, **named)))

    def refuse(self, *names: str, because: str) -> None:
        """Raise if one of these arguments was passed, since it would be ignored."""
        for name in names:
            if getattr(self, name) is not None:
                raise ValueError(f"{name}= has no meaning here: {because}.")


@dataclass(frozen=True)
class Terms:
    """The names of the design's columns: the varying ones, then the common ones."""

    varying: tuple[Hashable, ...]
    common: tuple[Hashable, ...]
    intercept: int | None  # its position among `names`
    display_order: tuple[int, ...]  # positions among `names`, in the order that the user wrote
    mapped: bool = False  # whether the varying terms are kernel features of the user's columns
    zero_mean: tuple[int, ...] = ()  # positions of the varying terms that are only in the bar
    # The positions of each factor that has a column for every level. Such columns add up to 1.
    indicators: tuple[tuple[int, ...], ...] = ()
    # The positions of the varying terms of each bar, if `||` or a second bar has split them. Terms
    # of different bars are uncorrelated.
    bars: Bars = ()
    # The name and the terms of each further grouping factor. Its terms all vary around zero.
    groups: tuple[tuple[str, "Terms"], ...] = ()
    # The terms of which these are a copy for each class; see `data.classes`.
    of_each_class: "Terms | None" = None
    # Whether a choice's bar had only the intercept. That cancels, and so the other terms are held
    # as varying ones, which only `Pooled()` may fit.
    are_pooled: bool = False

    @property
    def num_classes(self) -> int:
        """The number of copies of each term."""
        return len(self.names) // len((self.of_each_class or self).names)

    @property
    def intercepts(self) -> tuple[int, ...]:
        """The positions of the varying intercepts: none, one, or one for each class."""
        if (place := (self.of_each_class or self).varying_intercept) is None:
            return ()
        return tuple(range(place * self.num_classes, (place + 1) * self.num_classes))

    @property
    def constant(self) -> tuple[int, ...]:
        """The positions of columns that add up to 1 and have means: the intercept or a factor's."""
        return next((own for own in self._constants if own[0] not in self.zero_mean), ())

    @property
    def varying_constant(self) -> tuple[int, ...]:
        """The positions of varying columns that add up to 1."""
        return next((own for own in self._constants if max(own) < len(self.varying)), ())

    @property
    def centred(self) -> tuple[int, ...]:
        """The positions of the varying terms in the bar of `varying_constant`.

        Centring any other would correlate its coefficient with the constant's.
        """
        if not (constant := self.varying_constant):
            return ()
        return next(
            bar for bar in self.bars or [tuple(range(len(self.varying)))] if constant[0] in bar
        )

    @property
    def _constants(self) -> tuple[tuple[int, ...], ...]:
        return self.indicators if self.intercept is None else ((self.intercept,), *self.indicators)

    @property
    def names(self) -> tuple[Hashable, ...]:
        return self.varying + self.common

    @property
    def varying_intercept(self) -> int | None:
        """The intercept's position, or None if it is common or absent."""
        return self.intercept if self.intercept in range(len(self.varying)) else None

    @property
    def inputs(self) -> list[int]:
        """The positions of the varying terms other than the intercept."""
        return np.delete(np.arange(len(self.varying)), self.intercepts).tolist()

    @property
    def common_places(self) -> list[int]:
        """The positions of the common terms."""
        return list(range(len(self.varying), len(self.names)))


def in_one_bar(bars: Bars) -> Mask:
    """Mark the pairs of varying terms that share a bar, and so may be correlated."""
    size = sum(map(len, bars))
    shared = np.zeros((size, size), dtype=bool)
    for bar in bars:
        shared[np.ix_(bar, bar)] = True
    return shared


def all_apart(bars: Bars) -> bool:
    """Whether there are several bars, and each has one column."""
    return bool(bars) and all(len(bar) == 1 for bar in bars)


class Grouping(NamedTuple):
    """The observations as a further grouping factor divides them. See `Table` for the fields."""

    design: Floats  # observations by the factor's terms
    level: Indices  # each observation's position in `labels`
    labels: pd.Index
    levels: pd.Index | None = None
    label_parts: pd.DataFrame | None = None


@dataclass(frozen=True, eq=False)
class Table:
    """The observations that have no missing values, in the order that the user gave them.

    For multi-output data, all tasks share the rows of the design, which is stored once. A choice is
    one observation, which has a row of the design for each of its `alternatives`. Among the input
    rows it is kept at the chosen one.
    """

    design: Design  # rows by terms, in the data's units
    task: Indices  # each observation's position in `labels`
    labels: pd.Index
    y: pd.Series | None
    weights: Floats  # these multiply the log-likelihoods of the rows
    offset: Floats
    kept: Mask  # which input rows are here; for multi-output data, rows by tasks
    row: Indices | None = None  # for multi-output data, each observation's row of the design
    # A binomial row's trials, or a normal row's precision weight, which gives it the variance of an
    # average of that many. It may be NaN in rows that are only predicted.
    trials: Floats | None = None
    levels: pd.Index | None = None  # all the categories, if the labels are an ordered categorical
    whole: "Table | None" = None  # the full table, if this one is a subset made by `only`
    weight_type: WeightType | None = None  # None if the user did not say
    task_weights: Floats | None = None  # each task's sampling weight, up to a factor
    # For labels such as "a:b", the value of each column, indexed by `labels`.
    label_parts: pd.DataFrame | None = None
    groups: Mapping[str, Grouping] = field(default_factory=dict)  # as in `Terms.groups`
    alternatives: Alternatives | None = None

    @property
    def precision(self) -> Floats | None:
        """The rows' precision weights, if they have any."""
        return self.trials if self.weight_type == "precision" else None

    @property
    def num_predictors(self) -> int:
        """The number of observations, or of their alternatives if they have any."""
        return len(self.task if self.alternatives is None else self.alternatives.place)

    def only(self, chosen: Mask) -> "Table":
        """Return the chosen observations. Every task keeps its label, even if it has none left."""
        kept = np.zeros_like(self.kept)
        kept[self.kept] = chosen
        of_design = chosen if self.alternatives is None else chosen[self.alternatives.observation]
        return replace(
            self,
            design=self.design[of_design] if self.row is None else self.design,
            alternatives=self.alternatives and self.alternatives.only(chosen),
            task=self.task[chosen],
            y=None if self.y is None else self.y[chosen],
            weights=self.weights[chosen],
            offset=self.offset[chosen],
            kept=kept,
            row=None if self.row is None else self.row[chosen],
            trials=None if self.trials is None else self.trials[chosen],
            whole=self.whole or self,
            groups={
                name: own._replace(design=own.design[chosen], level=own.level[chosen])
                for name, own in self.groups.items()
            },
        )

    def by_group(self, name: str) -> "Table":
        """Return the observations with the levels of this further factor as their tasks."""
        own = self.groups[name]
        return replace(
            self,
            design=own.design,
            task=own.level,
            labels=own.labels,
            levels=own.levels,
            label_parts=own.label_parts,
            whole=None,
            task_weights=None,
            groups={},
        )

    def of_one_task(self) -> "Table":
        """Return the rows as those of a single task, and of one level of each further factor."""
        zeros, labels = np.zeros_like(self.task), pd.RangeIndex(1)
        groups = {name: Grouping(own.design, zeros, labels) for name, own in self.groups.items()}
        return replace(
            self, task=zeros, labels=labels, levels=None, label_parts=None, groups=groups
        )

    def by_alternative(self) -> "Table":
        """Return the table with each alternative as an observation, and with no response."""
        if (alternatives := self.alternatives) is None:
            return self
        return replace(
            self,
            task=self.task[alternatives.observation],
            y=None,
            weights=self.weights[alternatives.observation],
            offset=alternatives.offset,
            kept=np.ones(len(alternatives.place), dtype=bool),
            alternatives=None,
        )

    def with_chosen_marked(self, y: Floats) -> tuple["Table", Floats]:
        """Return `by_alternative` and the coded response, which is then 1 at each chosen row."""
        if self.alternatives is None:
            return self, y
        return self.by_alternative(), self.alternatives.is_chosen(y).astype(float)

    def as_compared(self) -> "Table":
        """Return `by_alternative`, with only what the likelihood sees of each row.

        For a choice that is its difference from its set's mean. It is scaled to the size of a
        difference between two alternatives, and a set's weight is divided among its rows.
        """
        rows = self.by_alternative()
        if (alternatives := self.alternatives) is None or alternatives.num_classes:
            return rows
        own, count = alternatives.observation, len(alternatives.place)
        sizes, shape = alternatives.sizes[own], (len(alternatives.sizes), count)
        members = sparse.csr_array((np.ones(count), (own, np.arange(count))), shape)
        # In this order, a column that is constant in a set is exactly zero, and a dummy's values
        # are the same in all sets of one size.
        moved = self.design - self.design[alternatives.starts[own]]
        centred = sparse.diags_array(sizes * 1.0, format="csr") @ moved - (members @ moved)[own]
        design = sparse.diags_array(alternatives.stretch / sizes, format="csr") @ centred
        return replace(rows, design=design, weights=rows.weights * (sizes > 1) / sizes)

    def without_classes(self) -> "Table":
        """Return the rows as they were before each class had a copy of the terms."""
        if self.alternatives is None or not (count := self.alternatives.num_classes):
            return self
        return replace(self, design=self.design[::count][:, ::count], alternatives=None)

    def design_of(self, observations: slice = slice(None)) -> Floats:
        """Return a dense row of the design for each of these observations."""
        return as_dense(self.design[observations if self.row is None else self.row[observations]])

    def as_given(self, values: Floats) -> Floats:
        """Arrange a value per observation (last axis) like the input, with NaN for dropped rows."""
        result = np.full(values.shape[:-1] + self.kept.shape, np.nan)
        result[..., self.kept] = values
        return result

    def laid_out(self, values: Floats) -> Floats:
        """Do the same with a value per predictor, which for a choice is one per alternative."""
        is_choice = self.alternatives is not None
        return self.alternatives_as_given(values) if is_choice else self.as_given(values)

    def alternatives_as_given(self, values: Floats) -> Floats:
        """Do the same with a value per alternative. Classes get a last axis."""
        assert self.alternatives is not None
        count, leading = self.alternatives.num_classes, values.shape[:-1]
        result = np.full((*leading, self.kept.size * (count or 1)), np.nan)
        result[..., self.alternatives.place] = values
        return result.reshape(leading + self.kept.shape + (count,) * bool(count))


class Reader(ABC):
    """Remembers how the training data was read, and reads new data in the same way."""

    terms: Terms
    description: str

    @abstractmethod
    def read(self, arguments: Given, purpose: Purpose) -> Table:
        """Return the usable rows."""

    @property
    def learned(self) -> object:
        """What the reader learned from the training rows besides the terms, as plain data."""
        return None

    def mapped(self, table: Table) -> Table:
        """Apply this reader's feature map, if it has one, to a table that was read without it."""
        return table

    def with_tasks(self, labels: pd.Index) -> "Reader":
        """Return the reader for a fit that now has these tasks."""
        return self
