"""The base classes for the posteriors of the wide and penalised solvers."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np
import pandas as pd

from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.kernels.products import Products
from mtl_ppl.likelihoods.gaussian import NoiseParams
from mtl_ppl.posteriors.base import Posterior
from mtl_ppl.posteriors.joint_draws import SharedDraws, repeated
from mtl_ppl.posteriors.marginals import Estimate
from mtl_ppl.priors.sites import Dims
from mtl_ppl.support.concurrency import cached_property
from mtl_ppl.support.types import Values

_DIMS = {
    "mean": ("feature",),
    "variance": ("feature",),
    "relevance": ("feature",),
    "covariance": ("feature", "feature_2"),
    "basis": ("feature", "source"),
    "common": ("common_term",),
}


@dataclass(frozen=True, eq=False)
class WidePosterior(Posterior):
    """A posterior that keeps its observations, where the gram solver keeps Gram matrices."""

    joint: Joint
    observations: SparseRows  # every observation that the fit has seen
    params: NoiseParams | None  # the likelihood's, with a leading axis of length 1
    reported: Values  # in the data's units

    @property
    def dims(self) -> Mapping[str, Dims]:
        return {name: _DIMS.get(name, ()) for name in self.reported}

    @property
    def values_per_draw(self) -> int:
        shared = sum(np.size(value) for value in self.reported.values())
        return self.observations.num_tasks * len(self.joint.terms.names) + shared

    def variance_share(self, task: Indices) -> Floats | float:
        """Return the share of each observation's variance that an average allows for."""
        return 1.0

    def require_prior_for(self, new: pd.Index) -> None:
        """Raise an error if the prior has no distribution for these new tasks."""
        return

    @abstractmethod
    def predictor(self, design: Design, row: Indices, task: Indices) -> tuple[Floats, Floats]:
        """Return the mean and variance of each observation's predictor. Task -1 is a new task."""

    @abstractmethod
    def draw_coefficients(self, position: Indices, number: int, rng: np.random.Generator) -> Floats:
        """Return joint draws by tasks by terms, in standard units. Position -1 is a new task."""

    def draw_params(self, number: int) -> NoiseParams | None:
        """Return the likelihood's parameters for so many draws. They are the same in all."""
        return jax.tree.map(lambda x: np.repeat(x, number), self.params)

    @abstractmethod
    def adapted(
        self, observations: SparseRows, source: Indices, touched: Indices
    ) -> "WidePosterior":
        """Return the posterior given `observations`, which include the old ones.

        For each of their tasks, `source` is its position in this posterior, or -1 if it is new.
        `touched` lists the tasks that have new rows.
        """


@dataclass(frozen=True, eq=False)
class RowPointPosterior(WidePosterior):
    """A point estimate of the coefficients, presented as a posterior with no spread."""

    mean: Floats  # tasks by terms, in standard units, with the common coefficients in every row

    @cached_property
    def _in_data_units(self) -> Floats:
        units = self.joint.units.coefficients
        return units.between_classes(units.to_data(self.mean))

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

    @property
    def is_point(self) -> bool:
        return True

    def draw_coefficients(self, position: Indices, number: int, rng: np.random.Generator) -> Floats:
        return np.repeat(self.mean[None, position], number, axis=0)

    def draw_shared(self, number: int, rng: np.random.Generator) -> SharedDraws:
        population = self.joint.units.coefficients.to_standard(self.population.mean)
        quantities, population = repeated(number, (self.reported, population))
        return SharedDraws(quantities, population, self.draw_params(number), np.zeros(number, int))

    def draws(self, number: int, rng: np.random.Generator) -> Values:
        values = {"coef": self.coef.mean, **self.local, **self.reported}
        return {name: np.broadcast_to(x, (number, *np.shape(x))) for name, x in values.items()}
