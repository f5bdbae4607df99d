"""The three meanings of `weights=`, and what each does to a table of rows.

Frequencies stay in `Table.weights`, which multiply the rows' log-likelihoods. Precision weights
belong to a row's distribution, as a binomial row's trials do, and move to `Table.trials`. Sampling
weights are split into a weight for each task and one for each row within it.
"""

from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import (
    Floats,
    as_floats,
    holds_numbers,
    require_columns,
    require_same_order,
)
from mtl_ppl.data.row_checks import not_counts, read_numbers
from mtl_ppl.data.table import Given, Mask, Purpose, Reader, Table, Terms, WeightType
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.support.messages import require_choice, warn

# A continuous response seldom repeats exactly, so larger weights are unlikely to be frequencies.
_LARGEST_AVERAGE_FREQUENCY = 20

_MEANINGS = (
    'Say what they mean with weight_type=: "frequency" if a row stands for that many identical '
    'rows; "precision" if its noise variance is divided by its weight, as in lmer; or "sampling" '
    "for survey weights, of which only the ratios matter."
)


@dataclass(frozen=True, eq=False)
class WeightedReader(Reader):
    """Reads rows as another reader does, and gives their weights a stated meaning."""

    source: Reader
    weight_type: WeightType
    column: str | None  # of the weights, if a formula's frame has them

    def __post_init__(self) -> None:
        require_choice("weight_type", self.weight_type, get_args(WeightType))

    @property
    def terms(self) -> Terms:  # type: ignore[override]
        return self.source.terms

    @property
    def description(self) -> str:  # type: ignore[override]
        return f"{self.source.description}, with {self.weight_type} weights"

    @property
    def learned(self) -> object:
        return self.source.learned, self.weight_type

    def read(self, arguments: Given, purpose: Purpose) -> Table:
        if self.weight_type != "precision":
            return with_meaning(self.source.read(arguments, purpose), self.weight_type)
        if arguments.weights is None and self.column in getattr(arguments.data, "columns", ()):
            arguments = arguments._replace(weights=self.column)
        if purpose is Purpose.FIT:
            if arguments.weights is None:
                raise ValueError("The fit has precision weights, so pass weights= for these rows.")
            return with_meaning(self.source.read(arguments, purpose), self.weight_type)
        # A mean does not depend on the weight, so a row that lacks one is still read.
        table = self.source.read(arguments._replace(weights=None), purpose)
        return replace(table, weight_type="precision", trials=_known_weights(arguments, table.kept))


def with_stated_weights(reader: Reader, arguments: Given, weight_type: WeightType | None) -> Reader:
    """Return the reader for tasks that are built with these arguments."""
    if weight_type is None:
        return reader
    if arguments.weights is None:
        raise ValueError(f"weight_type={weight_type!r} needs weights=.")
    column = arguments.weights if isinstance(arguments.weights, str) else None
    return WeightedReader(reader, weight_type, column)


def _known_weights(arguments: Given, kept: Mask) -> Floats | None:
    """Return any weights of the kept rows, with NaN for those that are missing or not positive."""
    if (weights := arguments.weights) is None:
        return None
    if isinstance(weights, str) and isinstance(arguments.data, pd.DataFrame):
        require_columns(arguments.data, [weights])
        weights = arguments.data[weights]
    require_same_order(data=arguments.data, weights=weights)
    numbers = read_numbers(weights, "weights", len(kept), 1.0)[kept]
    return np.where(numbers > 0, numbers, np.nan)


def check_new_weights(arguments: Given, table: Table, needed: bool) -> None:
    """Check the weights of rows that are predicted. `needed` says that their noise matters."""
    if table.weight_type != "precision":
        arguments.refuse("weights", because="only precision weights change a prediction")
    elif needed and table.trials is None:
        warn(
            "The fit has precision weights and these rows have none, so each is taken to have "
            "weight 1. Pass weights= to give their own."
        )


def as_added(table: Table, weight_type: WeightType | None) -> Table:
    """Return rows that `adapt` has read, with the meaning that it was given for their weights."""
    if weight_type is None or weight_type == table.weight_type:
        return table
    require_choice("weight_type", weight_type, get_args(WeightType))
    if table.weight_type is not None:
        raise ValueError(
            f"The fit has {table.weight_type} weights, so new rows cannot have {weight_type} ones."
        )
    if weight_type == "precision":
        raise ValueError(
            "Precision weights change what noise_sd means, so they cannot be added to a fit that "
            'has none. Build the tasks with weight_type="precision", and fit again.'
        )
    return with_meaning(table, weight_type)


def with_meaning(table: Table, weight_type: WeightType) -> Table:
    """Return a table that was read with plain weights, with these given their meaning."""
    table = replace(table, weight_type=weight_type)
    if weight_type == "frequency" or not len(table.task):
        return table
    if weight_type == "sampling":
        return _with_sampling_weights(table)
    if table.trials is not None:
        raise ValueError(
            "Precision weights are for Gaussian(), and trials for Binomial(), so the data cannot "
            "have both."
        )
    return replace(table, weights=np.ones(len(table.task)), trials=table.weights)


def _with_sampling_weights(table: Table) -> Table:
    """Write each weight as its task's weight times a weight within the task.

    Those within a task add up to its effective number of rows, (Σw)² / Σw², so that its weighted
    average has the variance that the likelihood takes it to have.
    """
    task, largest = table.task, table.weights.max()
    relative = table.weights / largest  # or the squares might overflow
    task_weights = largest * np.bincount(task, relative**2) / np.bincount(task, relative)
    return replace(table, weights=table.weights / task_weights[task], task_weights=task_weights)


def require_plain_frequencies(table: Table, continuous: bool = False) -> None:
    """Refuse weights whose meaning was not stated, unless they can only be frequencies.

    `continuous` says that the likelihood is, which a response of whole numbers does not show.
    """
    weights = (table.whole or table).weights
    if table.weight_type is not None or (weights == 1).all():
        return
    if (fractional := not_counts(weights) | (weights < 0.5)).any():
        shown = ", ".join(f"{weight:.4g}" for weight in weights[fractional][:3])
        raise ValueError(f"The weights are not whole numbers ({shown}). {_MEANINGS}")
    average = weights.mean()
    if average > _LARGEST_AVERAGE_FREQUENCY and (continuous or _has_fractions(table.y)):
        raise ValueError(
            f"The weights average {average:,.0f}, which is large for frequencies of a continuous "
            f"response. {_MEANINGS}"
        )


def _has_fractions(y: pd.Series | None) -> bool:
    if y is None or not holds_numbers(y) or y.nunique() <= 2:
        return False
    return bool(not_counts(np.abs(as_floats(y, "y"))).any())


def for_measuring(table: Table, processes: ProcessGroup) -> tuple[Table, np.float64]:
    """Return the table as standard units are measured on it, and a typical precision weight.

    An imprecise row must not inflate the response's scale, nor a very precise one shrink it to
    nothing. So rows count by their precision, but by no more than its geometric mean.
    """
    if (precision := table.precision) is None:
        return table, np.float64(1)
    count, log_sum = processes.sum(np.array([len(precision), np.log(precision).sum()]))
    capped = np.minimum(precision, np.exp(log_sum / count))
    return replace(table, weights=capped), np.float64(processes.sum(capped.sum()) / count)
