"""What a fit needs from a posterior, whichever engine made it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from mtl_ppl.core.analysis import Outline
from mtl_ppl.core.e_step import Memory, Observed, State
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.posteriors.marginals import Beliefs, Common, Estimate
from mtl_ppl.priors.base import Values
from mtl_ppl.priors.sites import Dims

Tree = TypeVar("Tree")

_CHAINS = (4, 250)


class Anchor(NamedTuple):
    """EM's mode, where the variational parameters of later rows are fitted under any engine."""

    outline: Outline
    values: Values
    bound: str
    kept: Any  # for a new task


class Findings(ABC):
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
    def outline(self) -> Outline | None:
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
class Posterior(Findings):
    """A posterior with a matrix of features by features for each task."""

    joint: Joint
    anchor: Anchor
    memory: Memory
    tasks: Beliefs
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
        return dict(self.anchor.outline.dims)

    @property
    def cells_per_draw(self) -> int:
        return cells_per_draw(*self.tasks.mean.shape[1:])

    @property
    def outline(self) -> Outline:
        return self.anchor.outline

    @property
    def evidence_relation(self) -> str:
        exact = self.joint.likelihood.exact and self.outline.exact
        return "=" if exact and not self.outline.sites("integrated") else ">="

    def recall(self, source: Indices) -> Memory:
        """Return the memory of the tasks at these positions; -1 is a task with no rows."""

        def take(part: Any, blank: Any = 0.0) -> Any:
            known = (source >= 0).reshape(-1, *[1] * (part.ndim - 2))
            return np.where(known, part[:, source], blank)

        kept = jax.tree.map(take, self.memory.kept, self.anchor.kept)
        return jax.tree.map(take, self.memory._replace(kept=None, families=None))._replace(
            kept=kept
        )

    @abstractmethod
    def infer(
        self, joint: Joint, observed: Observed, state: State, names: Sequence[str]
    ) -> tuple[Memory, Beliefs]:
        """Return `memory` and `tasks` for the joint's tasks, given the first ones' names."""

    @abstractmethod
    def foresee(self, joint: Joint, observed: Observed, state: State, chosen: Indices) -> Beliefs:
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
