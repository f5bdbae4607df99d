"""What a fit presents when the engine worked on the rows, and its plainest case: a point."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.kernels.products import Products
from mtl_ppl.posteriors.base import Posterior
from mtl_ppl.posteriors.marginals import Estimate
from mtl_ppl.priors.base import Values
from mtl_ppl.priors.sites import Dims

_DIMS = {
    "mean": ("feature",),
    "variance": ("feature",),
    "relevance": ("feature",),
    "basis": ("feature", "source"),
    "common": ("common_term",),
}


@dataclass(frozen=True, eq=False)
class WidePosterior(Posterior):
    joint: Joint
    cells: SparseRows  # all the rows seen
    params: Any  # the likelihood's, with a leading axis of length 1
    reported: Values  # in the data's units

    @property
    def dims(self) -> Mapping[str, Dims]:
        return {name: _DIMS.get(name, ()) for name in self.reported}

    @property
    def cells_per_draw(self) -> int:
        shared = sum(np.size(value) for value in self.reported.values())
        return self.cells.num_tasks * len(self.joint.terms.names) + shared

    def require_prior_for(self, new: pd.Index) -> None:
        """Refuse these new tasks, if the prior says nothing of them."""
        return

    @abstractmethod
    def predictor(self, design: Design, row: Indices, task: Indices) -> tuple[Floats, Floats]:
        """Return the mean and variance of each cell's predictor. The task -1 is a new one."""

    @abstractmethod
    def adapted(self, cells: SparseRows, source: Indices, touched: Indices) -> "WidePosterior":
        """Return the posterior given `cells`, which are all the rows, old and new.

        `source` has each of their tasks' position here, or -1. The touched tasks have new rows.
        """

    @abstractmethod
    def without_rows(self) -> "WidePosterior":
        """Return one that predicts alike, and whose cells are none or stand in for the rows."""


@dataclass(frozen=True, eq=False)
class RowPointPosterior(WidePosterior):
    mean: Floats  # tasks by terms, in standard units, with the common coefficients in every row

    @cached_property
    def _in_data_units(self) -> Floats:
        return self.joint.units.coefficients.to_data(self.mean)

    @property
    def coef(self) -> Estimate:
        coef = self._in_data_units[:, : len(self.joint.terms.varying)]
        return Estimate(coef, np.zeros_like(coef))

    @property
    def population(self) -> Estimate:  # type: ignore[override]
        average = self._in_data_units.mean(axis=0)
        return Estimate(average, np.zeros_like(average))

    @property
    def local(self) -> Values:
        return {}

    def predictor(self, design: Design, row: Indices, task: Indices) -> tuple[Floats, Floats]:
        return Products(design, row, task, len(self.mean)).forward(self.mean), np.zeros(len(row))

    def draws(self, number: int, rng: np.random.Generator) -> Values:
        values = {"coef": self.coef.mean, **self.local, **self.reported}
        return {name: np.broadcast_to(x, (number, *np.shape(x))) for name, x in values.items()}
