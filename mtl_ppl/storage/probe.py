"""Numbers that tell whether the functions passed to `load` are those that were fitted.

They are log densities of the user's own code at one point. No change to an engine or to a default
hyperprior moves them.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers

from mtl_ppl.core.joint import Joint
from mtl_ppl.core.traced import unconstrained_shape
from mtl_ppl.families.distributions import core_of
from mtl_ppl.likelihoods.custom import Likelihood, untried_likelihood
from mtl_ppl.posteriors.base import in_double
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.space import Space
from mtl_ppl.runtime import backend
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.runtime.postponed import PostponedCheck
from mtl_ppl.support.messages import listing
from mtl_ppl.support.types import Values

# These and `_wave` are part of the file format, since saved densities were computed from them.
_RESPONSES = np.array([0.0, 0.4, 1.0, 2.0, 7.0])


def choose_point(joint: Joint) -> Values:
    """Return values of the quantities that the prior's parts learn, at which to probe it.

    The fitted values would not do, because a nearly singular covariance swamps every difference.
    """
    return in_double(_point, joint)


def log_densities(joint: Joint, point: Values, replaced: frozenset[str]) -> Values:
    """Return a number for each of the user's sites, for `coef`, and for a custom likelihood's `y`.

    Args:
        joint: The model.
        point: Values of the learned quantities. Any other site gets a fixed value.
        replaced: The library's sites whose priors the user replaced by code, which count too.
    """
    densities = in_double(_evaluate, joint, point, replaced)
    return {name: density for name, density in densities.items() if density is not None}


def checked(joint: Joint, point: Values, replaced: frozenset[str], saved: Values) -> Joint:
    """Return the joint after `require_same`, or with that postponed if JAX has not started."""
    if backend.is_ready():
        require_same(joint, point, replaced, saved)
        return joint
    check = PostponedCheck(partial(require_same, joint, point, replaced, saved))
    likelihood = joint.likelihood
    if isinstance(likelihood, Likelihood):
        # Predictions use the likelihood without the joint.
        likelihood = untried_likelihood(likelihood.function, check)
    return replace(joint, likelihood=likelihood, postponed=check)


def require_same(joint: Joint, point: Values, replaced: frozenset[str], saved: Values) -> None:
    """Refuse a model whose `log_densities` are not the saved ones.

    A file of format 1 also has densities of the library's own sites, which are ignored. Its
    migration puts None for any density that cannot be checked.
    """
    densities = in_double(_evaluate, joint, point, replaced)

    def differs(name: str) -> bool:
        if name not in densities:
            return True
        if densities[name] is None:
            return False
        if name not in saved:
            return True
        return saved[name] is not None and not np.allclose(
            saved[name], densities[name], rtol=1e-5, equal_nan=True
        )

    if differing := list(filter(differs, saved | densities)):
        raise ValueError(
            "What was passed to load is not the model that was fitted: they differ in the "
            f"distribution of {listing(differing)}. Pass the same functions, and check that the "
            "variables that they read have the same values."
        )


def _wave(shape: tuple[int, ...]) -> np.ndarray:
    """Return numbers between -½ and ½ that are all different."""
    return np.sin(1.0 + np.arange(math.prod(shape))).reshape(shape) / 2


@dataclass(frozen=True)
class _Wrapped(Prior):
    function: Callable[[Space], dist.Distribution]

    def __call__(self, space: Space) -> dist.Distribution:
        return self.function(space)


def _waves(joint: Joint, point: Values) -> Values:
    """Return fixed unconstrained values for the sites that the point does not give."""
    traced = joint.trace({})
    # Another function than the fitted one may have other sites, or sites of other shapes.
    return {
        name: jnp.asarray(_wave(unconstrained_shape(site)))
        for name, site in (traced.latent(local=False) | traced.latent(local=True)).items()
        if name not in point or jnp.shape(point[name]) != jnp.shape(site["value"])
    }


@jit
def _point(joint: Joint) -> Values:
    traced = joint.trace({}, _waves(joint, {}))
    point: Values = {}
    for part in traced.sites.parts:
        # A part has no sites if the user replaced the whole quantity.
        if traced.trace.keys() >= set(part.sites):
            point |= part.to_parameters({name: traced.trace[name]["value"] for name in part.sites})
    return point


@partial(jit, static_argnames="replaced")
def _evaluate(joint: Joint, point: Values, replaced: frozenset[str]) -> Mapping[str, Array | None]:
    """Return the log densities, with None for each site that is the library's own."""
    densities: dict[str, Array | None] = {}
    users_sites: set[str] = set()

    def prior(space: Space) -> dist.Distribution:
        with handlers.trace() as trace:
            distribution = joint.prior(space)
        if joint.prior.is_custom:
            users_sites.update(trace)
        coef = space.location + space.scale * _wave((space.num_tasks, space.num_features))
        if isinstance(core := core_of(distribution), dist.Delta):
            densities["coef"] = (core.v * coef).sum()
        elif joint.prior.is_custom:
            try:
                densities["coef"] = distribution.log_prob(coef).sum()
            except (NotImplementedError, TypeError):  # latent sources leave it with no density
                densities["coef"] = jnp.asarray(jnp.nan)
        return distribution

    traced = replace(joint, prior=_Wrapped(prior)).trace(point, _waves(joint, point))
    if isinstance(joint.likelihood, Likelihood):
        params = traced.shared.params
        users_sites.update(params.sites)
        eta = jnp.asarray(_wave(_RESPONSES.shape))
        densities["y"] = joint.likelihood.log_density(eta, jnp.asarray(_RESPONSES), params, None)
    probed = ((users_sites - traced.sites.of_parts) | replaced) - traced.sites.ingredients
    for name, site in (traced.sampled(local=False) | traced.sampled(local=True)).items():
        densities[name] = site["fn"].log_prob(site["value"]).sum() if name in probed else None
    return densities
