"""Numbers that tell whether the functions passed to `load` are those that were fitted.

They are densities of the user's own model at a fixed point, so no change to the engines moves them.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.transforms import biject_to

from mtl_ppl.core.joint import Joint, unconstrained_shape
from mtl_ppl.families.distributions import core_of
from mtl_ppl.likelihoods.custom import Likelihood
from mtl_ppl.posteriors.base import in_double
from mtl_ppl.priors.base import Prior, Values
from mtl_ppl.priors.space import Space
from mtl_ppl.support.messages import listing

_RESPONSES = np.array([0.0, 0.4, 1.0, 2.0, 7.0])


def probe(joint: Joint) -> Values:
    """Return a number for each site, for the coefficients, and for a custom likelihood's `y`."""
    return in_double(_probe, joint)


def require_same(joint: Joint, saved: Values) -> None:
    """Refuse a model whose probe is not the saved one."""
    found = probe(joint)
    differing = [
        name
        for name in saved | found
        if not (name in saved and name in found)
        or not np.allclose(saved[name], found[name], rtol=1e-5, equal_nan=True)
    ]
    if differing:
        raise ValueError(
            f"What was passed to load is not the model that was fitted: they differ in the law of "
            f"{listing(differing)}. Pass the same functions, reading the same values."
        )


def _wave(shape: tuple[int, ...]) -> Any:
    return np.sin(1.0 + np.arange(math.prod(shape))).reshape(shape) / 2


@dataclass(frozen=True)
class _Probing(Prior):
    function: Callable[[Space], dist.Distribution]

    def __call__(self, space: Space) -> dist.Distribution:
        return self.function(space)


@jax.jit
def _probe(joint: Joint) -> Values:
    numbers: Values = {}

    def prior(space: Space) -> dist.Distribution:
        distribution = joint.prior(space)
        coef = space.location + space.scale * _wave((space.num_tasks, space.num_features))
        if isinstance(point := core_of(distribution), dist.Delta):
            numbers["coef"] = (point.v * coef).sum()
        elif joint.prior.is_custom:
            try:
                numbers["coef"] = distribution.log_prob(coef).sum()
            except (NotImplementedError, TypeError):  # its sources are latent
                numbers["coef"] = jnp.nan
        return distribution

    def value_of(site: Mapping[str, Any]) -> Any:
        return biject_to(site["fn"].support)(jnp.asarray(_wave(unconstrained_shape(site))))

    traced = replace(joint, prior=_Probing(prior)).trace_with(value_of)
    for name, site in (traced.sampled(local=False) | traced.sampled(local=True)).items():
        # The zoo's ingredients are its own affair, and may be renamed.
        if name not in traced.sites.ingredients:
            numbers[name] = site["fn"].log_prob(site["value"]).sum()
    if isinstance(likelihood := joint.likelihood, Likelihood):
        eta, y = jnp.asarray(_wave(_RESPONSES.shape)), jnp.asarray(_RESPONSES)
        numbers["y"] = likelihood.log_density(eta, y, traced.shared.params, None)
    return numbers
