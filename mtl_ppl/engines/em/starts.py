"""The values that EM starts from."""

import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions.transforms import biject_to

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.joint import Joint, unconstrained_shape
from mtl_ppl.families.distributions import core_of
from mtl_ppl.priors.sites import Site
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import AnyArray, Values

_DRAWS = 101


def num_starts(joint: Joint) -> int:
    """Return how many starts the prior's parts ask for."""
    return max((part.num_starts(placement) for part, placement in analyse(joint).parts), default=1)


def starts_of_parts(joint: Joint, warm_start: WarmStart, rng: np.random.Generator | None) -> Values:
    """Return a first value for each site of the prior's parts. With no `rng` it is not random."""
    starts: Values = {}
    for part, placement in analyse(joint).parts:
        starts |= part.start(placement, warm_start, rng)
    return starts


@jit
def default_quantities(joint: Joint, starts: Values, key: AnyArray) -> Values:
    """Return a start for every site, replaced or not."""
    if joint.prior.is_custom:
        starts = _typical_values(joint, starts, key)
    else:
        joint = replace(joint, overrides={})
    evaluation = joint.evaluate(starts)
    return evaluation.values | evaluation.reported


def _typical_values(joint: Joint, starts: Values, key: AnyArray) -> Values:
    """Return each site near the median of its prior, which is in the units that it was written in.

    The median is that of some draws, and its error breaks any symmetry about zero.
    """
    linear, keys = analyse(joint).names("linear"), itertools.count()

    def typical(site: Site) -> Array:
        name, distribution = site["name"], site["fn"]
        bijection, shape = biject_to(distribution.support), site["kwargs"].get("sample_shape", ())
        if name in starts:
            return jnp.asarray(starts[name])
        if name in linear and hasattr(core_of(distribution), "loc"):
            centre = jnp.asarray(core_of(distribution).loc, float)
            return jnp.broadcast_to(centre, distribution.shape(shape))
        try:
            draws = distribution.sample(jax.random.fold_in(key, next(keys)), (_DRAWS, *shape))
        except NotImplementedError:  # an improper prior
            return bijection(jnp.zeros(unconstrained_shape(site)))
        return bijection(jnp.median(bijection.inv(draws), axis=0))

    latent = joint.trace_with(typical).latent(local=False)
    return {name: site["value"] for name, site in latent.items()}
