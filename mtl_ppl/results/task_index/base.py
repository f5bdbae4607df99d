"""What a fit needs of its tasks, whatever the posterior keeps of their rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.context import Context
from mtl_ppl.data.labels import Indices, locate
from mtl_ppl.data.table import Table
from mtl_ppl.kernels.mixtures import NormalMixture

# About how many values a likelihood holds to average over one normal predictor.
QUADRATURE_CELLS = 160

# From some of a table's observations: their predictor in standard units, and their tasks' tallies.
Predictor = Callable[[slice], tuple[NormalMixture, Floats]]


@dataclass(frozen=True, eq=False)
class TaskIndex(ABC):
    posterior: Any  # the kind of `Posterior` that the subclass names
    context: Context
    labels: pd.Index
    num_fitted: int  # the tasks after these were added by `adapt`

    @property
    def places_in_time(self) -> bool:
        """Whether a new task is placed in time, so that predicting it needs no warning."""
        return False

    @property
    def settled(self) -> "TaskIndex":
        """The roster whose posterior holds every task, in the order of the labels."""
        return self

    def position_of(self, labels: pd.Index) -> Indices:
        """Return where `predictor` finds each of these tasks, or -1 if it is new."""
        return locate(labels, self.labels)

    def with_covariates(self, covariates: Any) -> "TaskIndex":
        if covariates is None:
            return self
        return replace(self, context=self.context.extended(covariates, self.labels))

    def without_rows(self) -> "TaskIndex":
        """Return a roster that predicts alike, and holds only summaries of the rows."""
        return self

    @abstractmethod
    def predictor(self, table: Table, position: Indices) -> tuple[Predictor, int]:
        """Return the table's predictor, and about how many values it holds per observation.

        `position` is `position_of` the table's labels.
        """

    @abstractmethod
    def adapted(self, table: Table, y: Floats) -> tuple["TaskIndex", pd.Index]:
        """Return the roster that has seen these rows too, and their tasks as it labels them."""
