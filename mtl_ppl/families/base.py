"""The interface between the engines and a family of distributions for a task's coefficients."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from jax import Array
from jaxtyping import Float, PyTree

from mtl_ppl.families.block_uncertainty import Variation
from mtl_ppl.families.sources import ComponentState, SourcePosterior
from mtl_ppl.kernels.potential import Moments, Potential


class EStepInputs(NamedTuple):
    """What a family is combined with in the E-step."""

    potential: Potential  # what the rows say of the coefficients
    common: Float[Array, " common"]  # the coefficients that do not vary by task
    component_state: ComponentState = ComponentState()


class NoiseVariation(NamedTuple):
    """How the noise varies with the linear block: the posterior mean of u is scale · Lᵀ slope."""

    slope: Variation  # of the log potential at the posterior mean of θ, without its scale
    scale: Array  # of the potential that gave the posterior
    total_cov: Float[Array, "features features"] | None  # of the slope, if there is one component


class NoisePosterior(NamedTuple):
    """The posterior of the standard normal u, where the noise is e = L u."""

    mean: Float[Array, "tasks noise"]
    cov: Float[Array, "tasks noise noise"]
    with_sources: Float[Array, "tasks noise sources"] | None  # the covariance of u and the sources
    block: NoiseVariation | None = None  # the fields above are at the linear block's estimate


class TaskPosterior(NamedTuple):
    """The posterior of every task under one family."""

    moments: Moments
    divergence: Float[Array, " tasks"]  # Kullback-Leibler, from the prior
    local: dict[str, Array]  # the posterior mean of each site that has a value per task
    shared_divergence: Array | float = 0.0  # of anything that the tasks share, such as an atom
    noise: NoisePosterior | None = None
    sources: SourcePosterior | None = None


class Draw(NamedTuple):
    """The draw of every task that some standard normal values map to."""

    coef: Float[Array, "tasks features"]
    log_density: Float[Array, " tasks"]  # the prior's, of those values, with the map's Jacobian
    local: dict[str, Array]


class Widths(NamedTuple):
    """How many standard normal values per task a family maps to a draw.

    The non-Gaussian ones come first. Given them the coefficients are Gaussian, so under a Gaussian
    potential the others are exactly standard normal, and a sampler can leave them out.
    """

    total: int
    non_gaussian: int


class FamilyTraits(NamedTuple):
    """The properties of a family that do not depend on the values of its parameters."""

    exact: bool  # it is Gaussian, so a Gaussian potential integrates in closed form
    coupled: bool  # a task's coefficients depend on other tasks'
    centred: bool  # each task's prior mean is `mean`
    paddable: bool  # tasks with no rows can be added to reach a round number
    by_task: bool  # its parameters differ from task to task
    copies: int  # how many copies of each task's matrices are in memory at once


class Family(ABC):
    """The prior distribution of a task's coefficients, in standard units. Subclasses are pytrees.

    The E-step has two stages. `absorb` does the work that does not depend on `mean` or on the
    common coefficients, so its result can be reused when only those change. The other methods take
    that result as `absorbed`. Its type, and that of the variational state, are up to the subclass.
    """

    mean: Float[Array, "*tasks features"]

    @property
    @abstractmethod
    def traits(self) -> FamilyTraits: ...

    @abstractmethod
    def start(self, num_tasks: int) -> PyTree:
        """Return the first variational state, whose arrays have tasks as their first axis."""

    @abstractmethod
    def absorb(self, inputs: EStepInputs) -> PyTree:
        """Return the factorisations that are needed to multiply the prior by the potential."""

    @abstractmethod
    def posterior(self, absorbed: PyTree, inputs: EStepInputs) -> TaskPosterior:
        """Return the tasks' posterior, or its variational approximation."""

    def responding(self, absorbed: PyTree, inputs: EStepInputs) -> PyTree:
        """Return `absorbed` for a `covary` that lets the variational state follow the means.

        EM's step for the linear block holds that state, which would understate its uncertainty.
        """
        return absorbed

    def posterior_mean(
        self, absorbed: PyTree, inputs: EStepInputs
    ) -> Float[Array, "tasks features"]:
        return self.posterior(absorbed, inputs).moments.mean

    def covary(
        self, absorbed: PyTree, inputs: EStepInputs, columns: Float[Array, "tasks features n"]
    ) -> Float[Array, "tasks features n"]:
        """Multiply columns by the joint posterior covariance of all the tasks' coefficients."""
        return self.posterior(absorbed, inputs).moments.cov @ columns

    def explained(
        self, absorbed: PyTree, inputs: EStepInputs, columns: Float[Array, "tasks features n"]
    ) -> Float[Array, "n n"]:
        """Return the weighted sum over tasks of columnsᵀ `covary`(columns)."""
        return inputs.component_state.contract(columns, self.covary(absorbed, inputs, columns))

    @abstractmethod
    def improve(
        self, absorbed: PyTree, inputs: EStepInputs, posterior: TaskPosterior, tangent: Potential
    ) -> PyTree:
        """Return a variational state whose bound is no lower.

        `tangent` is the potential that has the gradients of the expected log-likelihood at this
        posterior. Under an inexact likelihood, `inputs.potential` has those at the previous one.
        """

    def atom_sites(self, absorbed: PyTree, inputs: EStepInputs) -> tuple[PyTree, PyTree]:
        """Return `ComponentState.atom_sites` for the fitted tasks, and for a new task."""
        return None, None

    def atom_sensitivity(self, absorbed: PyTree, inputs: EStepInputs) -> Array | None:
        """Return minus the derivative of each task's posterior mean in [mean, common].

        Only the part that passes through `ComponentState.atom_sites` is counted, so the result
        is None if there are none.
        """
        return None

    def given_other_tasks(self, inputs: EStepInputs, since: Potential | None) -> "Family":
        """Return independent tasks, each with its distribution given the other tasks' rows.

        `since` holds the rows of later tasks. If it is given, a chain conditions each task only on
        the tasks before it, whether their rows are in `inputs` or in `since`.
        """
        return self

    def state_for_draws(self, inputs: EStepInputs) -> PyTree:
        """Return a state that gives the same draws here, and saves a sampler work at every step."""
        return inputs.component_state.state

    @abstractmethod
    def widths(self, component_state: ComponentState) -> Widths:
        """Return how many standard normal values per task `draw` and `log_normaliser` read."""

    @abstractmethod
    def draw(self, inputs: EStepInputs, standard_normal: Float[Array, "tasks total"]) -> Draw:
        """Map standard normal values to draws from the posterior, or from its approximation."""

    @abstractmethod
    def log_normaliser(
        self, inputs: EStepInputs, standard_normal: Float[Array, "tasks non_gaussian"]
    ) -> Float[Array, " tasks"]:
        """Return the log of the prior times the potential, at the non-Gaussian values.

        The potential is taken relative to its value at θ = 0. Everything Gaussian is integrated
        out, so for an exact family this is the log normalising constant.
        """
