"""The interface for distributions of the sources s in θ = μ + Λ s + e, and the standard normal.

Once e is integrated out, a task's rows give its sources the Gaussian potential exp(hᵀs - ½ sᵀ A s).
A distribution is combined with that in two stages, `factorise` and then the rest, because A does
not depend on the mean or the common coefficients, and h does.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float, PyTree

from mtl_ppl.families.block_uncertainty import BlockUncertainty, Variation
from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.linalg import diagonal, invert, multiply, outer, scaled, transform
from mtl_ppl.kernels.unwhiten import unwhiten_gaussian
from mtl_ppl.runtime.marks import over_all
from mtl_ppl.support.types import ArrayT

# What other tasks say of an atom s: a precision P and a matrix H, for the Gaussian site
# exp(hᵀs - ½ sᵀ P s) with h = -H [mean, common, -1].
AtomSites = tuple[Array, Array]


class ComponentState(NamedTuple):
    """One mixture component's inputs to the E-step, besides the potential."""

    state: PyTree = None  # the family's variational parameters, if it has any
    # The probability that each task is in this component. It is given only while EM fits a mixture.
    responsibilities: Float[Array, " tasks"] | None = None
    # What the other fitted tasks say of the component's atom. It is given only after EM.
    atom_sites: AtomSites | None = None
    present: Float[Array, " tasks"] | None = None  # 0 for the padding of a block of tasks
    block: BlockUncertainty | None = None  # given only while EM integrates the linear block out

    @property
    def _weights(self) -> Array | None:
        factors = [x for x in (self.responsibilities, self.present) if x is not None]
        return reduce(jnp.multiply, factors) if factors else None

    def weigh(self, values: Array) -> Array:
        """Multiply each task's values by its responsibility, and those of padding by zero."""
        return values if (weights := self._weights) is None else scaled(weights, values)

    def total(self, values: Array) -> Array:
        """Return the sum over all tasks of `weigh(values)`, without making that copy."""
        weights = self._weights
        return over_all(
            values.sum(axis=0) if weights is None else jnp.tensordot(weights, values, 1)
        )

    def moment(self, left: Float[Array, "tasks n"], right: Float[Array, "tasks m"]) -> Array:
        """Return the weighted sum over tasks of the outer products."""
        return over_all(left.T @ self.weigh(right))

    def contract(self, left: Array, right: Float[Array, "#tasks n m"]) -> Array:
        """Return the weighted sum over tasks of leftᵀ right."""
        if len(right) == 1:
            return self.total(left).T @ right[0]
        return over_all(jnp.einsum("kfa,kfb->ab", left, self.weigh(right)))

    def total_cov(self, derivative: Array, other: Variation) -> Array:
        """Return the weighted sum over tasks of a vector's covariance with the other.

        The vector has this derivative in the coordinates of the linear block.
        """
        return self.contract(derivative.mT, other.with_block.mT)


class SourcePosterior(NamedTuple):
    """A Gaussian posterior of the sources."""

    mean: Float[Array, "tasks sources"]
    cov: Float[Array, "#tasks sources sources"]
    divergence: Float[Array, " tasks"]  # Kullback-Leibler, from the prior
    # E[-∇ log p(s) sᵀ] for each independent draw, which is E[s sᵀ] if p is standard normal. It
    # averages to I if Λ has the right scale. Only the closed forms of parts read it.
    score_moment: Float[Any, "draws sources sources"] = None
    # The absolute expected curvature of -log p(s). None stands for 1.
    prior_curvature: Float[Array, "tasks sources"] | None = None
    shared_divergence: Array | float = 0.0  # of an atom, which the tasks share
    # How `mean` varies with the linear block. If that is given, `cov` is the covariance at the
    # block's estimate, and the divergences and `score_moment` are averages over the block.
    block: Variation | None = None
    local: dict[str, Array] | None = None  # the means of the local sites that they are built from
    proposal: PyTree = None  # the next variational state, or what `improve` needs for it

    @property
    def marginal_cov(self) -> Float[Array, "#tasks sources sources"]:
        """The covariance with the linear block's uncertainty included."""
        return self.cov if self.block is None else self.cov + self.block.cov


class SourceDraw(NamedTuple):
    sources: Float[Array, "tasks sources"]
    log_density: Float[Array, " tasks"]  # see `Sources.unwhiten`
    local: dict[str, Array]  # the local sites that they were built from


class Sources(ABC):
    """The prior distribution of the sources. Subclasses are pytrees of its parameters.

    The types of the variational `state`, and of the `factors` that `factorise` returns, are up to
    the subclass.
    """

    exact: ClassVar[bool] = True
    """Whether the sources are jointly Gaussian, so that they integrate out exactly."""
    coupled: ClassVar[bool] = False
    """Whether a task's sources depend on other tasks'."""
    paddable: ClassVar[bool] = True
    """Whether tasks with no rows can be added to reach a round number."""
    restates_rows: ClassVar[bool] = False
    """Whether the state is a function of the potential, so that `improve` needs the next one."""
    copies: ClassVar[int] = 1
    """How many copies of each task's matrices are in memory at once."""

    @property
    def centred(self) -> bool:
        """Whether the tasks are centred on s = 0, and are not a path through time."""
        return self.exact and not self.coupled

    def start(self, num_tasks: int, rank: int) -> PyTree:
        """Return the first variational state."""
        return None

    def resolve(self, component_state: ComponentState, linear: Array) -> "Sources":
        """Return the distribution to use in this setting, where `linear` is [mean, common, -1]."""
        return self

    @abstractmethod
    def factorise(self, A: Array, state: PyTree) -> PyTree:
        """Do the work that does not depend on h, such as inverting the posterior precision."""

    def solve(self, factors: PyTree, columns: Float[Array, "tasks sources n"]) -> Array:
        """Multiply by the posterior covariance of all the tasks' sources."""
        return multiply(factors.cov, columns)

    def mean(self, factors: PyTree, h: Array) -> Array:
        """Return the posterior mean."""
        return self.solve(factors, h[:, :, None])[:, :, 0]

    def mean_innovations(self, factors: PyTree, h: Array) -> Array:
        """Return the innovations that `from_innovations` maps to the posterior mean."""
        return self.mean(factors, h)

    @abstractmethod
    def source_posterior(self, factors: PyTree, h: Array) -> SourcePosterior:
        """Return the posterior, or its variational approximation."""

    def posterior_under_block(
        self, factors: PyTree, A: Array, h: Array, of_h: Array, block: BlockUncertainty
    ) -> SourcePosterior:
        """Return the posterior when h varies with the linear block, with the derivative `of_h`."""
        of_mean = self.solve(factors, of_h)
        of_slope = of_h - multiply(A, of_mean)
        return self.averaged_posterior(factors, h, block.variation(of_mean), of_slope)

    def responding(self, factors: PyTree, h: Array) -> PyTree:
        """Return factors whose `solve` is the mean's derivative in h with nothing held."""
        return factors

    def averaged_posterior(
        self, factors: PyTree, h: Array, block: Variation, of_slope: Array
    ) -> SourcePosterior:
        """Return the posterior when its mean varies with the linear block.

        `of_slope` is the derivative of h - A s at that mean, which the prior's slope balances.
        """
        posterior = self.source_posterior(factors, h)
        return posterior._replace(
            divergence=posterior.divergence + block.trace_with(of_slope) / 2,
            score_moment=posterior.score_moment + multiply(of_slope, block.with_block.mT),
            block=block,
        )

    def improve(self, A: Array, h: Array, state: PyTree, posterior: SourcePosterior) -> PyTree:
        """Return a variational state whose bound is no lower."""
        return posterior.proposal

    def atom_sites(self, A: Array, H: Array) -> tuple[AtomSites | None, AtomSites | None]:
        """Return what the other tasks say of any atom: for each fitted task, and for a new one.

        Here h = -H [mean, common, -1]. Keeping H lets the result follow later changes in those.
        """
        return None, None

    def given_other_tasks(
        self, A: Array, h: Array, since: tuple[Array, Array] | None
    ) -> tuple[Array, Array] | None:
        """Return the mean and covariance of each task's sources given the other tasks' rows.

        It is None if the tasks are independent. For `since`, see `Family.given_other_tasks`.
        """
        if not self.coupled:
            return None
        return cavity(self.source_posterior(self.factorise(A, None), h), A, h)

    def width(self, rank: int, component_state: ComponentState) -> int:
        """Return how many standard normal values per task `unwhiten` reads."""
        return rank

    def non_gaussian_width(self, rank: int) -> int:
        """Return how many of those come first, and leave the sources Gaussian given them."""
        return 0 if self.exact else rank

    def state_for_draws(self, A: Array, h: Array, state: PyTree) -> PyTree:
        """See `Family.state_for_draws`."""
        return state

    @abstractmethod
    def unwhiten(
        self, A: Array, h: Array, state: PyTree, standard_normal: Array
    ) -> tuple[Array, Array]:
        """Map standard normal values to draws from the posterior, or from its approximation.

        Also returns each task's log prior density of `standard_normal` under that map, Jacobian
        included. A sampler can thus work on those values in place of s, and still be exact.
        """

    def draw(self, A: Array, h: Array, state: PyTree, standard_normal: Array) -> SourceDraw:
        """Return the result of `unwhiten`, with any local sites that were drawn on the way."""
        return SourceDraw(*self.unwhiten(A, h, state, standard_normal), local={})

    def log_normaliser(self, A: Array, h: Array, state: PyTree, standard_normal: Array) -> Array:
        """Return the log of the prior times the potential, at these standard normal values.

        Gaussian sources are given no values, and are integrated out.
        """
        # The integral is prior × potential / posterior at any one point, and here at the mean.
        zeros = jnp.zeros(
            (len(h), self.width(h.shape[1], ComponentState()) - standard_normal.shape[1])
        )
        sources, log_density = self.unwhiten(A, h, state, jnp.hstack([standard_normal, zeros]))
        return _log_potential(A, h, sources) + log_density - standard_log_density(zeros)

    def innovation(self, rank: int) -> dist.Distribution:
        """Return the distribution of a task's innovations, which are independent across tasks."""
        return dist.Normal().expand([rank]).to_event(1)

    def from_innovations(self, innovations: Array) -> Array:
        """Return the sources that these innovations give."""
        return innovations

    def reported(self, sources: Array) -> Array:
        """Return the sources in the units that `fit.local` has them in."""
        return sources


class Inverse(NamedTuple):
    """An inverted precision matrix for each task."""

    cov: Float[Array, "tasks n n"]
    log_det: Float[Array, " tasks"]  # of the precision


def standard_log_density(values: Float[ArrayT, "*batch size"]) -> Float[ArrayT, "*batch"]:
    """Return the standard normal log density, summed over the last axis."""
    return -((values**2).sum(axis=-1) + values.shape[-1] * np.log(2 * np.pi)) / 2


def _log_potential(A: Array, h: Array, sources: Array) -> Array:
    return ((h - transform(A, sources) / 2) * sources).sum(axis=-1)


def times_potential(mean: Array, cov: Array, A: Array, h: Array) -> tuple[Array, Array]:
    """Return the mean and covariance of a Gaussian times a potential. `cov` may be singular."""
    columns = jnp.concatenate([(mean + transform(cov, h))[..., None], cov], axis=-1)
    solved = lapack.solve(jnp.eye(A.shape[-1]) + multiply(cov, A), columns)
    return solved[..., 0], (solved[..., 1:] + solved[..., 1:].mT) / 2


def cavity(posterior: SourcePosterior, A: Array, h: Array) -> tuple[Array, Array]:
    """Return the posterior mean and covariance with each task's own potential divided out."""
    return times_potential(posterior.mean, jnp.broadcast_to(posterior.cov, A.shape), -A, -h)


def standard_divergence(mean: Array, cov: Array, log_det: Array) -> Array:
    """Return each Gaussian's divergence from N(0, I). `log_det` is that of its precision."""
    return ((diagonal(cov) + mean**2).sum(axis=-1) - mean.shape[-1] + log_det) / 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Standard(Sources):
    """Independent standard normal sources."""

    def factorise(self, A: Array, state: None) -> Inverse:
        return Inverse(*invert(jnp.eye(A.shape[-1]) + A))

    def source_posterior(self, factors: Inverse, h: Array) -> SourcePosterior:
        mean = transform(factors.cov, h)
        divergence = standard_divergence(mean, factors.cov, factors.log_det)
        return SourcePosterior(
            mean, factors.cov, divergence, score_moment=factors.cov + outer(mean, mean)
        )

    def unwhiten(
        self, A: Array, h: Array, state: None, standard_normal: Array
    ) -> tuple[Array, Array]:
        sources, log_jacobian = unwhiten_gaussian(jnp.eye(A.shape[-1]) + A, h, standard_normal)
        return sources, standard_log_density(sources) + log_jacobian
