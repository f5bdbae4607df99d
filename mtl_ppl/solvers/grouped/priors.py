"""What a factor's prior and the likelihood say at one value of their shared sites.

This is the only compiled code that the priors need. It gives their moments, and carries the
objective's derivatives in those back to the sites.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from mtl_ppl.core.analysis import FreeSite, analyse, flatten, unflatten
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.linear_block import Linearised, log_prior_bound
from mtl_ppl.core.traced import Shared
from mtl_ppl.data.columns import Floats
from mtl_ppl.families.mixture import component
from mtl_ppl.families.structure import Structure
from mtl_ppl.kernels.linalg import diagonal, from_diagonal
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import Values

# Each variance grows by these, relatively and absolutely, so that a covariance has an inverse.
_JITTER, _LEAST_VARIANCE = 1e-9, 1e-30


class Linear(NamedTuple):
    """The tasks' means and the common coefficients, which are linear in the block φ.

    φ is measured from the value at which these were taken.
    """

    mean: Float[Any, "#tasks features"]
    of_mean: Float[Any, "#tasks features linear"]
    common: Float[Any, " common"]
    of_common: Float[Any, "common linear"]
    log_density: Float[Any, ""]  # of the prior of φ
    slope: Float[Any, " linear"]
    hessian: Float[Any, "linear linear"]


class PriorMoments(NamedTuple):
    covariance: Float[Any, "#blocks size size"]  # of the effects; see `Factor.block_size`
    linear: Linear | None  # None for a further factor, whose mean is zero
    params: PyTree  # the likelihood's
    log_prior: Float[Any, ""]  # of the sites outside the linear block


class Surrogate(NamedTuple):
    """A normal prior for each task that stands in for one of another kind."""

    covariance: Float[np.ndarray, "tasks features features"]
    linear: Linear


class _Settings(NamedTuple):
    sites: tuple[FreeSite, ...]
    hyperprior: bool
    is_task: bool
    is_normal: bool


@dataclass(frozen=True, eq=False)
class FactorPrior:
    """A prior as a function of a point, which holds its searched sites, each in its `units`."""

    joint: Joint
    sites: tuple[FreeSite, ...]
    units: Floats
    held: Values  # the other sites, with the linear block where it is measured from
    hyperprior: bool
    is_task: bool
    surrogate: Surrogate | None = None

    @property
    def _arguments(self) -> tuple[_Settings, Joint, Values]:
        settings = _Settings(self.sites, self.hyperprior, self.is_task, self.surrogate is None)
        return settings, compact(self.joint), self.held

    def at(self, point: Floats) -> PriorMoments:
        moments = jax.tree.map(np.asarray, _moments(*self._arguments, self.units * point))
        return moments if self.surrogate is None else moments._replace(**self.surrogate._asdict())

    def pull_back(self, point: Floats, slopes: PriorMoments) -> Floats:
        """Return the gradient in the point, given that in the moments."""
        if not self.sites:
            return point
        if self.surrogate is not None:
            slopes = slopes._replace(covariance=None, linear=None)
        return self.units * np.asarray(_pull_back(*self._arguments, self.units * point, slopes))

    def values_at(self, point: Floats, block: Floats) -> Values:
        """Return every site, given the point and how far the linear block has moved."""
        values = dict(self.held)
        if self.sites:
            values |= _values(self.sites, compact(self.joint), self.held, self.units * point)
        if self.is_task:
            moved = unflatten(block, analyse(self.joint).sites("linear"))
            values |= {name: self.held[name] + step for name, step in moved.items()}
        return {name: np.asarray(value) for name, value in values.items()}


def compact(joint: Joint) -> Joint:
    """Return a joint whose compiled code other factors and other data can share, if possible."""
    return joint.of_block(1) if analyse(joint).exchangeable else joint


def is_normal(joint: Joint) -> bool:
    """Whether all the levels' effects are jointly normal, and smooth in the shared sites."""
    analysis = analyse(joint)
    is_smooth = not any(site.laplace or site.linear != site.solvable for site in analysis.free)
    return analysis.exact and analysis.components == 1 and not analysis.has_atoms and is_smooth


def ties_levels(joint: Joint) -> bool:
    """Whether a level's effects are correlated with other levels', given the shared sites."""
    return analyse(joint).coupled and bool(_ties_levels.eval_shape(joint).size)


@jit
def _ties_levels(joint: Joint) -> Array:
    """Return an array that is empty unless they are. It is only traced, for its shape."""
    families = joint.shared_at({}).mixture.families
    return jnp.zeros(sum(component(family).traits.coupled for family in families))


@partial(jit, static_argnames="sites")
def _values(sites: tuple[FreeSite, ...], joint: Joint, held: Values, point: Array) -> Values:
    trace = joint.trace(held, unflatten(point, sites)).trace
    return {site.name: trace[site.name]["value"] for site in sites}


def _moments_at(settings: _Settings, joint: Joint, held: Values, point: Array) -> PriorMoments:
    analysis, evaluation = analyse(joint), joint.evaluate(held, unflatten(point, settings.sites))
    shared, covariance, linear = evaluation.shared, None, None
    log_prior = jnp.zeros(())
    if settings.hyperprior:
        log_prior = evaluation.log_prior(without=analysis.names("linear"))
    if settings.is_normal:
        covariance = covariance_of(component(shared.mixture.families[0]), joint.num_tasks)
    if settings.is_normal and settings.is_task:
        widths: Values | None = {} if settings.hyperprior else None
        sites = analysis.sites("linear")
        linearised = Linearised.at(joint, evaluation.values, sites, flatten(held, sites), widths)
        log_density = log_prior_bound(joint, evaluation, widths) - log_prior
        linear = linear_of(linearised, jnp.ones((1, 1)), log_density)
    return PriorMoments(covariance, linear, shared.params, log_prior)


_moments = jit(_moments_at, static_argnames="settings")


@partial(jit, static_argnames="settings")
def _pull_back(
    settings: _Settings, joint: Joint, held: Values, point: Array, slopes: PriorMoments
) -> Array:
    _, pull_back = jax.vjp(partial(_moments_at, settings, joint, held), point)
    return pull_back(slopes)[0]


def linear_of(linearised: Linearised, responsibilities: Array, log_density: Array) -> Linear:
    """Return each task's mean and its Jacobian, averaged over the components.

    `responsibilities` is components by tasks. With one column, it serves all the tasks.
    """
    shared: Shared = linearised.shared
    mean, of_mean = jnp.zeros(()), jnp.zeros(())
    stacks = zip(
        shared.mixture.families,
        linearised.of_means,
        shared.mixture.split(responsibilities),
        strict=True,
    )
    for family, jacobian, weights in stacks:
        own = family.mean
        if own.ndim == 2:
            own, jacobian = own[:, None], jacobian[:, None]
        mean += (weights[:, :, None] * own).sum(axis=0)
        of_mean += (weights[:, :, None, None] * jacobian).sum(axis=0)
    return Linear(
        mean=mean,
        of_mean=of_mean,
        common=shared.common,
        of_common=linearised.of_common,
        log_density=log_density,
        slope=linearised.slope,
        hessian=linearised.hessian,
    )


def covariance_of(family: Structure, num_levels: int) -> Array:
    """Return the covariance of one level or of each, or one matrix for all if they are coupled."""
    size = family.mean.shape[-1]
    covariance = (family.factor @ family.factor.mT).reshape(-1, size, size)
    if family.sources is not None and not family.sources.coupled:
        covariance += family.basis @ family.basis.mT
    elif family.sources is not None:
        innovations = jnp.zeros((num_levels, family.basis.shape[-1]))
        of_sources = jax.jacfwd(family.sources.from_innovations)(innovations)
        root = family.basis @ of_sources.reshape(*innovations.shape, -1)
        root = root.reshape(num_levels * size, -1)
        of_noise = jnp.eye(num_levels)[:, None, :, None] * covariance[:, :, None, :]
        covariance = (root @ root.T + of_noise.reshape(len(root), -1))[None]
    return jittered(covariance)


def jittered(covariance: Array) -> Array:
    return covariance + from_diagonal(_JITTER * diagonal(covariance) + _LEAST_VARIANCE)
