"""What a fit needs from a posterior, whichever engine made it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from mtl_ppl.core.analysis import ModelTraits
from mtl_ppl.core.e_step import ObservedData, SufficientStats, VariationalState
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.posteriors.marginals import Common, Estimate, TaskMarginals
from mtl_ppl.priors.base import Values
from mtl_ppl.priors.sites import Dims

Tree = TypeVar("Tree")

_CHAINS = (4, 250)


class EMEstimate(NamedTuple):
    """EM's mode, where the variational parameters of later rows are fitted under any engine."""

    analysis: ModelTraits
    values: Values  # the learned quantities; see `core.parameters`
    bound: str
    frozen_sites: Any  # for a new task


class Posterior(ABC):
    """What a fit presents. It holds NumPy arrays only."""

    joint: Joint
    params: Any
    population: Estimate
    reported: Values

    @property
    @abstractmethod
    def coef(self) -> Estimate: ...

    @property
    def coef_mean(self) -> Floats:
        """The mean of `coef`, for a posterior that has it sooner than the standard deviations."""
        return self.coef.mean

    @property
    @abstractmethod
    def local(self) -> Values:
        """The estimate of each site per task."""

    @property
    @abstractmethod
    def dims(self) -> Mapping[str, Dims]:
        """The dimensions of the shared quantities."""

    @property
    @abstractmethod
    def cells_per_draw(self) -> int: ...

    @property
    def analysis(self) -> ModelTraits | None:
        """What tracing the model revealed, if the engine traced it."""
        return None

    @property
    def evidence_relation(self) -> str:
        """How the log evidence relates to the figure that the engine gave."""
        return ">="

    @abstractmethod
    def draws(self, number: int, rng: np.random.Generator) -> Values:
        """Return draws of `coef`, of the local sites and of the shared quantities."""

    def chains(self) -> Values:
        """Return the same, with leading axes of chain and draw."""
        draws = self.draws(_CHAINS[0] * _CHAINS[1], np.random.default_rng(0))
        return {name: value.reshape(_CHAINS + value.shape[1:]) for name, value in draws.items()}


@dataclass(frozen=True, eq=False)
class GramPosterior(Posterior):
    """A posterior with a matrix of features by features for each task."""

    joint: Joint
    em_estimate: EMEstimate
    sufficient_stats: SufficientStats
    tasks: TaskMarginals
    common: Common
    params: Any  # the likelihood's, per component of `tasks`
    population: Estimate  # the average varying coefficients, then the common ones
    reported: Values  # the estimate of each shared quantity

    @cached_property
    def coef(self) -> Estimate:
        return self.tasks.coef(self.common, self.joint.units)

    @property
    def local(self) -> Values:
        return {name: draws.mean(axis=0) for name, draws in self.tasks.local.items()}

    @property
    def dims(self) -> Mapping[str, Dims]:
        return dict(self.em_estimate.analysis.dims)

    @property
    def cells_per_draw(self) -> int:
        return cells_per_draw(*self.tasks.mean.shape[1:])

    @property
    def analysis(self) -> ModelTraits:
        return self.em_estimate.analysis

    @property
    def evidence_relation(self) -> str:
        exact = self.joint.likelihood.exact and self.analysis.exact
        return "=" if exact and not self.analysis.has_atoms else ">="

    def recall(self, source: Indices) -> SufficientStats:
        """Return the memory of the tasks at these positions; -1 is a task with no rows."""

        def take(part: Any, blank: Any = 0.0) -> Any:
            known = (source >= 0).reshape(-1, *[1] * (part.ndim - 2))
            return np.where(known, part[:, source], blank)

        frozen_sites = jax.tree.map(
            take, self.sufficient_stats.frozen_sites, self.em_estimate.frozen_sites
        )
        return jax.tree.map(
            take, self.sufficient_stats._replace(frozen_sites=None, families=None)
        )._replace(frozen_sites=frozen_sites)

    @abstractmethod
    def infer(
        self, joint: Joint, observed: ObservedData, state: VariationalState, names: Sequence[str]
    ) -> tuple[SufficientStats, TaskMarginals]:
        """Return `sufficient_stats` and `tasks` for the joint's tasks, given the first ones' names."""

    @abstractmethod
    def predict_tasks(
        self, joint: Joint, observed: ObservedData, state: VariationalState, chosen: Indices
    ) -> TaskMarginals:
        """Return beliefs about some of the joint's tasks, for prediction alone."""


def cells_per_draw(num_tasks: int, num_features: int) -> int:
    """Return the size of one draw of every coefficient and of a covariance."""
    return (num_tasks + num_features) * num_features


def is_drawn(name: str) -> bool:
    """Whether a local quantity is a site. Memberships are chances, not draws."""
    return name.rpartition(".")[2] != "membership"


def in_double(function: Callable[..., Tree], *args: Any) -> Tree:
    """Call JAX code in float64, and return NumPy arrays, which stay float64 outside."""
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, function(*args))


def random_keys(rng: np.random.Generator, *shape: int) -> Any:
    """Return JAX keys as a NumPy array, which takes no compilation to make or to split."""
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)
