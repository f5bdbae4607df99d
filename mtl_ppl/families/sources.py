"""The law of the sources s in θ = μ + Λ s + e, and its plainest case.

Once e is integrated out, a task's rows say exp(hᵀs - ½ sᵀ A s) of its sources. A law absorbs
that in two stages, because A does not depend on the linear quantities and h does.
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
from jaxtyping import Float

from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.linalg import (
    diagonal,
    invert,
    multiply,
    outer,
    scaled,
    transform,
)
from mtl_ppl.kernels.unwhiten import unwhiten_gaussian
from mtl_ppl.runtime.marks import over_all


class ComponentState(NamedTuple):
    """What a family is told besides the potential."""

    state: Any = None  # its variational parameters, if it has any
    responsibilities: Float[Array, " tasks"] | None = (
        None  # of a mixture's component, while EM fits it
    )
    frozen_sites: Any = None  # what `settle` left, after EM
    present: Float[Array, " tasks"] | None = None  # 0 for a task that only fills a block

    @property
    def _weights(self) -> Array | None:
        given = [part for part in (self.responsibilities, self.present) if part is not None]
        return reduce(jnp.multiply, given) if given else None

    def weigh(self, values: Array) -> Array:
        """Multiply each task's values by its share in the component."""
        return values if (weights := self._weights) is None else scaled(weights, values)

    def total(self, values: Array) -> Array:
        """Add up all tasks' values by their shares, without a weighted copy per component."""
        weights = self._weights
        return over_all(
            values.sum(axis=0) if weights is None else jnp.tensordot(weights, values, 1)
        )

    def moment(self, left: Float[Array, "tasks n"], right: Float[Array, "tasks m"]) -> Array:
        """Return the total of the outer products."""
        return over_all(left.T @ self.weigh(right))

    def contract(self, left: Array, right: Float[Array, "#tasks n m"]) -> Array:
        """Return the total of leftᵀ right."""
        if len(right) == 1:
            return self.total(left).T @ right[0]
        return over_all(jnp.einsum("kfa,kfb->ab", left, self.weigh(right)))


class SourcePosterior(NamedTuple):
    """A Gaussian posterior of the sources."""

    mean: Float[Array, "tasks sources"]
    cov: Float[Array, "#tasks sources sources"]
    divergence: Float[Array, " tasks"]  # from the prior
    # E[-∇ log p(s) sᵀ] for each independent draw. It averages to I if Λ has the right scale.
    strain: Float[Array, "draws sources sources"]
    stiffness: Float[Array, "tasks sources"] | None = None  # of -log p(s), unless that is 1
    shared_divergence: Any = 0.0  # of what all the tasks share


class Sources(ABC):
    """Subclasses are pytrees of the law's parameters."""

    exact: ClassVar[bool] = True
    """Whether the sources are jointly Gaussian, so that they integrate out exactly."""
    coupled: ClassVar[bool] = False
    """Whether a task's sources depend on other tasks'."""
    paddable: ClassVar[bool] = True
    """Whether repeats of a task, with no rows, can be added to reach a round number."""

    @property
    def centred(self) -> bool:
        """Whether the tasks scatter around s = 0."""
        return self.exact and not self.coupled

    def start(self, num_tasks: int, rank: int) -> Any:
        """Return the first variational state."""
        return None

    def resolve(self, setting: ComponentState, linear: Array) -> "Sources":
        """Return the law that holds in this setting, at these values of [mean, common, -1]."""
        return self

    @abstractmethod
    def factorise(self, A: Array, state: Any) -> Any:
        """Do the work that does not depend on h."""

    def solve(self, factors: Any, columns: Float[Array, "tasks sources n"]) -> Array:
        """Multiply by the posterior covariance of all the tasks' sources."""
        return multiply(factors.cov, columns)

    def mean(self, factors: Any, h: Array) -> Array:
        return self.solve(factors, h[:, :, None])[:, :, 0]

    def mean_innovations(self, factors: Any, h: Array) -> Array:
        """Return the values that `from_innovations` takes to `mean`."""
        return self.mean(factors, h)

    @abstractmethod
    def source_posterior(self, factors: Any, h: Array) -> SourcePosterior:
        """Return the posterior."""

    def improve(self, A: Array, h: Array, state: Any, source_posterior: SourcePosterior) -> Any:
        """Return a better variational state."""
        return None

    def settle(self, A: Array, H: Array) -> Any:
        """Return what to keep of anything that tasks share, per task and for a new one.

        h is -H [mean, common, -1], so that what is kept can follow those.
        """
        return None, None

    def alone(self, A: Array, h: Array, since: tuple[Array, Array] | None) -> Any:
        """Return each task's mean and covariance given the others, or None if they say nothing."""
        if not self.coupled:
            return None
        return cavity(self.source_posterior(self.factorise(A, None), h), A, h)

    def width(self, rank: int, setting: ComponentState) -> int:
        """Return how many standard normal values per task `unwhiten` reads."""
        return rank

    @abstractmethod
    def unwhiten(
        self, A: Array, h: Array, state: Any, standard_normal: Array
    ) -> tuple[Array, Array]:
        """Map standard normal values to posterior draws, or nearly so.

        Also returns each task's log prior density of `standard_normal` under that map, Jacobian included,
        so that `standard_normal` can stand in for s in a sampler even when the draws are approximate.
        """

    def log_normaliser(self, A: Array, h: Array, state: Any, standard_normal: Array) -> Array:
        """Return the log of the prior times the potential, at `standard_normal` or integrated if exact."""
        # Gaussian sources integrate out by Bayes's rule at any one value, here their mean.
        idle = jnp.zeros((len(h), h.shape[1] - standard_normal.shape[1]))
        sources, log_density = self.unwhiten(A, h, state, jnp.hstack([standard_normal, idle]))
        return gain(A, h, sources) + log_density - standard_log_density(idle)

    def innovation(self, rank: int) -> dist.Distribution:
        """Return the law of the independent values, per task, that sources are made from."""
        return dist.Normal().expand([rank]).to_event(1)

    def from_innovations(self, innovations: Array) -> Array:
        return innovations

    def reported(self, sources: Array) -> Array:
        """Return the sources in the units that `fit.local` has them in."""
        return sources


class Inverse(NamedTuple):
    cov: Float[Array, "tasks n n"]
    log_det: Float[Array, " tasks"]  # of the precision


def standard_log_density(values: Float[Any, "*batch size"]) -> Float[Any, "*batch"]:
    """Return the standard normal log density, summed over the last axis."""
    return -((values**2).sum(axis=-1) + values.shape[-1] * np.log(2 * np.pi)) / 2


def gain(A: Array, h: Array, sources: Array) -> Array:
    """Return each task's log potential."""
    return ((h - transform(A, sources) / 2) * sources).sum(axis=-1)


def absorbed(mean: Array, cov: Array, A: Array, h: Array) -> tuple[Array, Array]:
    """Return a Gaussian times a potential. Its covariance may be singular."""
    columns = jnp.concatenate([(mean + transform(cov, h))[..., None], cov], axis=-1)
    solved = lapack.solve(jnp.eye(A.shape[-1]) + multiply(cov, A), columns)
    return solved[..., 0], (solved[..., 1:] + solved[..., 1:].mT) / 2


def cavity(source_posterior: SourcePosterior, A: Array, h: Array) -> tuple[Array, Array]:
    """Return the belief with each task's own potential taken back out."""
    return absorbed(source_posterior.mean, jnp.broadcast_to(source_posterior.cov, A.shape), -A, -h)


def standard_divergence(mean: Array, cov: Array, log_det: Array) -> Array:
    """Return the divergence of each Gaussian from the standard one."""
    return ((diagonal(cov) + mean**2).sum(axis=-1) - mean.shape[-1] + log_det) / 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Standard(Sources):
    """Independent standard normal sources."""

    def factorise(self, A: Array, state: None) -> Inverse:
        return Inverse(*invert(jnp.eye(A.shape[-1]) + A))

    def source_posterior(self, factors: Inverse, h: Array) -> SourcePosterior:
        mean, cov = transform(factors.cov, h), factors.cov
        return SourcePosterior(
            mean, cov, standard_divergence(mean, *factors), cov + outer(mean, mean)
        )

    def unwhiten(
        self, A: Array, h: Array, state: None, standard_normal: Array
    ) -> tuple[Array, Array]:
        sources, log_jacobian = unwhiten_gaussian(jnp.eye(A.shape[-1]) + A, h, standard_normal)
        return sources, standard_log_density(sources) + log_jacobian
