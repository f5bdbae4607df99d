"""What a fit needs from a posterior, whichever engine made it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree
from numpy.typing import NDArray

from mtl_ppl.core.analysis import ANY_TASKS, ModelTraits, analyse
from mtl_ppl.core.e_step import ObservedData, SufficientStats, VariationalState
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.population import averages_a_sample
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.likelihoods.adaptive import ADAPTIVE
from mtl_ppl.posteriors.joint_draws import (
    Described,
    JointDraws,
    SharedDraws,
    TasksToDraw,
    describe,
)
from mtl_ppl.posteriors.marginals import Common, Estimate, TaskMarginals
from mtl_ppl.posteriors.strata import Stratum
from mtl_ppl.priors.sites import Dims
from mtl_ppl.support.concurrency import cached_property
from mtl_ppl.support.types import Values

Tree = TypeVar("Tree")

# The chains and draws per chain that ArviZ is given, if the engine ran no chains.
_CHAINS = (4, 250)


class EMEstimate(NamedTuple):
    """The point estimate of the shared quantities, which every engine makes.

    The variational parameters for rows that arrive after the fit are fitted at this estimate.
    """

    analysis: ModelTraits
    values: Values  # the learned quantities; see `core.parameters`
    bound: str  # how an inexact likelihood's expectation is approximated
    atom_sites: PyTree  # per stack, the `ComponentState.atom_sites` of a new task
    restricted: bool = False  # whether EM integrated any of the linear block out
    averaged_evidence: bool = False  # whether the evidence has that integral, and only as a bound


class Posterior(ABC):
    """The posterior that a fit presents. It holds only NumPy arrays, which stay float64."""

    joint: Joint
    params: PyTree
    population: Estimate
    reported: Values

    @property
    @abstractmethod
    def coef(self) -> Estimate:
        """Each task's varying coefficients."""

    @property
    def coef_mean(self) -> Floats:
        """The mean of `coef`. Some posteriors find it faster than the standard deviations."""
        return self.coef.mean

    @property
    def population_sd(self) -> Floats:
        """The standard errors of `population`, with any part that waits until it is asked for."""
        return self.population.sd

    @property
    @abstractmethod
    def local(self) -> Values:
        """The estimate of each site that has a value per task."""

    @property
    @abstractmethod
    def dims(self) -> Mapping[str, Dims]:
        """The dimensions of the shared quantities."""

    @property
    @abstractmethod
    def values_per_draw(self) -> int:
        """Roughly how many values one draw takes, for limits on memory."""

    @property
    def analysis(self) -> ModelTraits | None:
        """What tracing the model revealed, if the engine traced it."""
        return None

    @property
    def evidence_relation(self) -> str:
        """How the log evidence is known: "=" exactly, ">=" by a bound, "~" approximately."""
        return ">="

    @property
    def is_point(self) -> bool:
        """Whether it is a mode, which says nothing of its own uncertainty."""
        return False

    @property
    def kept_shape(self) -> tuple[int, int] | None:
        """The number of chains and of draws in each, if it is made of a sampler's draws."""
        return None

    @property
    def integrates(self) -> bool:
        """Whether it has EM's integral over the variances."""
        return False

    @property
    def draws_shared_quantities(self) -> bool:
        """Whether any shared quantity but the population may differ between draws."""
        if self.integrates or self.kept_shape is not None:
            return True
        # With the variances plugged in, only what is linear varies: in the zoo, that is the means.
        traits = self.analysis
        is_population = traits is not None and traits.learns_average and traits.components == 1
        return not self.is_point and (
            self.joint.prior.is_custom
            or (not is_population and any(name.endswith("mean") for name in self.reported))
        )

    @property
    def learns_average(self) -> bool:
        """Whether the prior's mean is learned, and the tasks scatter around it."""
        return "mean" in self.reported if self.analysis is None else self.analysis.learns_average

    @property
    def population_is_of_a_sample(self) -> bool:
        return self.analysis is not None and averages_a_sample(self.analysis, self.joint.prior)

    @property
    def all_reported(self) -> Values:
        """`reported`, and that of each further grouping factor under its prefix."""
        return self.reported

    def plugged_in(self) -> "Posterior":
        """Return the posterior without any of EM's integral over the variances."""
        return self

    @abstractmethod
    def draw_shared(self, number: int, rng: np.random.Generator) -> SharedDraws:
        """Return draws of the shared quantities, in a time that does not grow with the tasks."""

    @abstractmethod
    def draws(self, number: int, rng: np.random.Generator) -> Values:
        """Return draws of `coef`, of the local sites and of the shared quantities."""

    def chains(self) -> Values:
        """Return what `draws` does, with leading axes of chain and draw."""
        draws = self.draws(math.prod(_CHAINS), np.random.default_rng(0))
        return {name: value.reshape(_CHAINS + value.shape[1:]) for name, value in draws.items()}


@dataclass(frozen=True, eq=False)
class GramPosterior(Posterior):
    """A posterior of the gram solver, which keeps each task's Gram matrix in place of its rows."""

    joint: Joint
    em_estimate: EMEstimate
    sufficient_stats: SufficientStats
    tasks: TaskMarginals
    common: Common
    params: PyTree  # the likelihood's, per component of `tasks`
    population: Estimate  # the average varying coefficients, then the common ones
    reported: Values  # the estimate of each shared quantity

    @cached_property
    def coef(self) -> Estimate:
        return self.tasks.coef(self.common, self.joint.units)

    def as_stratum(self, tasks: TaskMarginals) -> Stratum:
        """Return some tasks' marginals with the shared quantities that they were inferred at."""
        return Stratum(0.0, tasks, self.common, self.params)

    def strata(self, chosen: Indices) -> list[Stratum]:
        """Return the chosen tasks' posterior, with all the uncertainty that intervals allow for."""
        return [self.as_stratum(self.tasks).of_tasks(chosen)]

    def shared_draws(self, number: int, rng: np.random.Generator) -> Values:
        """Return draws of the learned quantities. A point estimate is repeated."""
        values = self.em_estimate.values
        return {name: np.broadcast_to(x, (number, *np.shape(x))) for name, x in values.items()}

    @property
    def own_tasks(self) -> TasksToDraw:
        """All the tasks of the posterior, as `draw_tasks` takes them."""
        stats, source = self.sufficient_stats, np.arange(self.joint.num_tasks)
        state = VariationalState(None, None, stats.families)
        return TasksToDraw(self.joint, stats.observed(), state, source, names=None)

    @abstractmethod
    def draw_tasks(
        self, tasks: TasksToDraw, number: int, rng: np.random.Generator
    ) -> Iterator[tuple[JointDraws, Values]]:
        """Yield batches of joint draws, each with the learned quantities that it was drawn at."""

    @property
    def local(self) -> Values:
        return {name: draws.mean(axis=0) for name, draws in self.tasks.local.items()}

    @property
    def dims(self) -> Mapping[str, Dims]:
        return dict(self.em_estimate.analysis.dims)

    @property
    def values_per_draw(self) -> int:
        return values_per_draw(*self.tasks.mean.shape[1:]) + len(self.joint.terms.common)

    @property
    def analysis(self) -> ModelTraits:
        return self.em_estimate.analysis

    @property
    def evidence_relation(self) -> str:
        if self.em_estimate.bound == ADAPTIVE or not self.joint.likelihood.gives_bound:
            return "~"
        exact = self.joint.likelihood.exact and self.analysis.exact
        exact &= not self.em_estimate.averaged_evidence
        return "=" if exact and not self.analysis.has_atoms else ">="

    def recall(self, source: Indices) -> SufficientStats:
        """Return the sufficient statistics of the tasks at these positions; -1 is a new task."""

        def take(fitted: np.ndarray, for_new: np.ndarray | float = 0.0) -> np.ndarray:
            known = (source >= 0).reshape(-1, *[1] * (fitted.ndim - 2))
            return np.where(known, fitted[:, source], for_new)

        stats = self.sufficient_stats
        atom_sites = jax.tree.map(take, stats.atom_sites, self.em_estimate.atom_sites)
        others = jax.tree.map(take, stats._replace(atom_sites=None, families=None))
        return others._replace(atom_sites=atom_sites)

    @abstractmethod
    def infer(
        self, joint: Joint, observed: ObservedData, state: VariationalState, names: Sequence[str]
    ) -> tuple[SufficientStats, TaskMarginals]:
        """Return `sufficient_stats` and `tasks` for the joint's tasks, given the shared quantities.

        `names` are the labels of the first tasks. Any further tasks are padding.
        """

    @abstractmethod
    def predict_tasks(
        self, joint: Joint, observed: ObservedData, state: VariationalState, chosen: Indices
    ) -> TaskMarginals:
        """Return the marginals of the chosen tasks, with only what prediction needs."""

    def predict_strata(
        self, joint: Joint, observed: ObservedData, state: VariationalState, chosen: Indices
    ) -> list[Stratum]:
        """Return `predict_tasks`, with all the uncertainty that intervals allow for."""
        return [self.as_stratum(self.predict_tasks(joint, observed, state, chosen))]


def values_per_draw(num_tasks: int, num_features: int) -> int:
    """Return the number of values in one draw of every coefficient and of a covariance matrix."""
    return (num_tasks + num_features) * num_features


def is_drawn(name: str) -> bool:
    """Whether a local quantity has draws. Memberships do not, since they are probabilities."""
    return name.rpartition(".")[2] != "membership"


def in_double(function: Callable[..., Tree], *args: object) -> Tree:
    """Call JAX code in float64, and return NumPy arrays, which stay float64 outside."""
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, function(*args))


def described(joint: Joint, values: Values, number: int) -> Described:
    """Return what follows from so many draws of the learned quantities."""
    if analyse(joint).exchangeable:
        joint = joint.of_block(ANY_TASKS)  # so that other data share the compiled code
    return in_double(describe, joint, values, np.arange(number))


def random_keys(rng: np.random.Generator, *shape: int) -> NDArray[np.uint32]:
    """Return JAX keys as a NumPy array, which takes no compilation to make or to split."""
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)
