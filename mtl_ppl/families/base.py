"""What the engines need from a family of task distributions."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from jax import Array
from jaxtyping import Float

from mtl_ppl.families.sources import ComponentState, SourcePosterior
from mtl_ppl.kernels.potential import Moments, Potential


class EStepInputs(NamedTuple):
    """Everything that a family is combined with."""

    potential: Potential
    common: Float[Array, " common"]
    setting: ComponentState = ComponentState()


class NoisePosterior(NamedTuple):
    """The posterior of the standard normal u in e = L u."""

    mean: Float[Array, "tasks noise"]
    cov: Float[Array, "tasks noise noise"]
    with_sources: Float[Array, "tasks noise sources"] | None  # their covariance


class TaskPosterior(NamedTuple):
    moments: Moments
    divergence: Float[Array, " tasks"]  # from the prior
    local: dict[str, Array]  # the posterior mean of each site per task
    shared_divergence: Any = 0.0
    noise: NoisePosterior | None = None
    sources: SourcePosterior | None = None


class Draw(NamedTuple):
    """The tasks at one value of their standard normal stand-ins."""

    coef: Float[Array, "tasks features"]
    log_density: Float[Array, " tasks"]  # the prior's, of those stand-ins
    local: dict[str, Array]


class FamilyTraits(NamedTuple):
    """What is known of a family before any number is."""

    exact: bool  # Gaussian, so that a Gaussian potential integrates in closed form
    coupled: bool  # a task's coefficients depend on other tasks'
    centred: bool  # every task scatters around the one `mean`
    paddable: bool
    by_task: bool  # its parameters differ from task to task
    copies: int = 1  # of each task's matrices that are alive at once


class Family(ABC):
    """The law of a task's coefficients in standard units. Subclasses are pytrees.

    `absorb` does the work that does not depend on `mean` or the common coefficients, so its
    result serves any family that differs from this one in those alone.
    """

    mean: Float[Array, "*tasks features"]

    @property
    @abstractmethod
    def traits(self) -> FamilyTraits: ...

    @abstractmethod
    def start(self, num_tasks: int) -> Any:
        """Return the first variational state: a pytree with a leading axis of tasks."""

    @abstractmethod
    def absorb(self, at: EStepInputs) -> Any:
        """Multiply the prior by the potential. This is the E-step."""

    @abstractmethod
    def posterior(self, absorbed: Any, at: EStepInputs) -> TaskPosterior: ...

    def posterior_mean(self, absorbed: Any, at: EStepInputs) -> Float[Array, "tasks features"]:
        return self.posterior(absorbed, at).moments.mean

    def covary(self, absorbed: Any, at: EStepInputs, columns: Array) -> Array:
        """Multiply columns, tasks by features by any, by the covariance of all coefficients."""
        return self.posterior(absorbed, at).moments.cov @ columns

    def explained(self, absorbed: Any, at: EStepInputs, columns: Array) -> Array:
        """Return the total of columnsᵀ `covary`(columns)."""
        return at.setting.contract(columns, self.covary(absorbed, at, columns))

    @abstractmethod
    def improve(
        self, absorbed: Any, at: EStepInputs, posterior: TaskPosterior, tangent: Potential
    ) -> Any:
        """Return a variational state that is no worse.

        `tangent` has the expected log-likelihood's slopes at this posterior. Under an inexact
        likelihood, the potential in `at` had them at the one before.
        """

    def settle(self, absorbed: Any, at: EStepInputs) -> Any:
        """Return `ComponentState.frozen_sites` for these tasks, and for a new one."""
        return None, None

    def recoil(self, absorbed: Any, at: EStepInputs) -> Array | None:
        """Return how each posterior mean falls with [mean, common] through `ComponentState.frozen_sites`."""
        return None

    def alone(self, at: EStepInputs, since: Potential | None) -> "Family":
        """Return the family of independent tasks, each with its law given the others' rows.

        `since` holds the rows of later tasks. A chain then gives each task its law given the
        tasks before it, of both kinds.
        """
        return self

    @abstractmethod
    def widths(self, setting: ComponentState) -> tuple[int, int]:
        """Return how many standard normal values per task make a draw, and how many matter.

        The values that matter come first. Given them, the coefficients are Gaussian, so under a
        Gaussian potential the others are exactly standard normal and need no sampler.
        """

    @abstractmethod
    def draw(self, at: EStepInputs, standard_normal: Float[Array, "tasks white"]) -> Draw:
        """Map standard normal values to draws from the prior times the potential, or nearly."""

    @abstractmethod
    def log_normaliser(self, at: EStepInputs, standard_normal: Array) -> Float[Array, " tasks"]:
        """Return the log of the prior times the potential's gain, given the values that matter.

        Everything else is integrated out, so for an exact family this is log Z.
        """
