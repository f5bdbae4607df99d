"""The values that EM starts from."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from mtl_ppl.core.analysis import FreeSite, analyse, flatten, size_of, unflatten
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.traced import unconstrained_shape, value_at
from mtl_ppl.engines.em.search import Searched
from mtl_ppl.families.distributions import core_of
from mtl_ppl.families.opaque import is_real
from mtl_ppl.kernels.linalg import diagonal
from mtl_ppl.posteriors.mode.coordinates import coordinates_of
from mtl_ppl.priors.sites import Site
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import AnyArray, Values

_DRAWS = 101
# A site starts so many of its units from its prior's centre, which breaks any symmetry about that.
_JITTER = 0.12


def num_starts(joint: Joint) -> int:
    """Return how many starts the prior's parts ask for."""
    return max((part.num_starts(placement) for part, placement in analyse(joint).parts), default=1)


def starts_of_parts(joint: Joint, warm_start: WarmStart, rng: np.random.Generator | None) -> Values:
    """Return a first value for each site of the prior's parts. With no `rng` it is not random."""
    starts: Values = {}
    for part, placement in analyse(joint).parts:
        starts |= part.start(placement, warm_start, rng)
    return starts


def searched_start(
    sites: tuple[FreeSite, ...], joint: Joint, starts: Values, key: AnyArray | None
) -> Searched:
    """Return these sites at their `starts`, or else near their priors' centres.

    With no `key`, the starts are an earlier fit's and lack nothing.
    """
    if not sites:
        return Searched.nothing()
    noise = None
    if key is not None:
        rng = np.random.default_rng(np.asarray(key))
        noise = _JITTER * rng.standard_normal(size_of(analyse(joint).free))
    return Searched(*map(np.asarray, _point_and_units(sites, joint, starts, noise)))


# This runs once, and optimising it would take far longer than it saves.
@partial(jit, static_argnames="sites", optimise=False)
def _point_and_units(
    sites: tuple[FreeSite, ...], joint: Joint, starts: Values, noise: Array | None
) -> tuple[Array, Array]:
    if noise is not None and joint.prior.is_custom:
        starts = _typical_values(joint, starts, unflatten(noise, analyse(joint).free))
    elif noise is not None:
        default = replace(joint, overrides={}).evaluate(starts)
        starts = default.values | default.reported
    evaluation = joint.evaluate(starts)
    point = coordinates_of(evaluation, sites)
    units = {
        site.name: jnp.broadcast_to(
            1.0
            if site.laplace
            else _unit(evaluation.distributions[site.name], evaluation.values[site.name]),
            site.shape,
        )
        for site in sites
    }
    # A value outside its support becomes zero.
    return jnp.where(jnp.isfinite(point), point, 0.0), flatten(units, sites)


def _typical_values(joint: Joint, starts: Values, noise: Values) -> Values:
    """Return each site near the centre of its prior, which is in the units it was written in."""
    linear = analyse(joint).names("linear")

    def typical(site: Site) -> Array:
        name, distribution = site["name"], site["fn"]
        if name in starts:
            return jnp.asarray(starts[name])
        if name not in noise:  # it is local
            return value_at(site, jnp.zeros(unconstrained_shape(site)))
        centre = jnp.broadcast_to(_centre(site), unconstrained_shape(site))
        if name not in linear:
            centre += _unit(distribution, biject_to(distribution.support)(centre)) * noise[name]
        return biject_to(distribution.support)(centre)

    latent = joint.trace_with(typical).latent(local=False)
    return {name: site["value"] for name, site in latent.items()}


def _centre(site: Site) -> Array:
    """Return the median or the mean in unconstrained space, or zero where there is neither."""
    core = core_of(site["fn"])
    if type(core) in (dist.LKJ, dist.LKJCholesky):
        return jnp.zeros(())
    for find in (_centre_by_formula, _median_of_draws):  # samplers compile slowly
        with suppress(NotImplementedError):
            centre = biject_to(core.support).inv(jnp.asarray(find(core), float))
            return jnp.where(jnp.isfinite(centre), centre, 0.0)
    return jnp.zeros(())


def _centre_by_formula(distribution: dist.Distribution) -> Array:
    """Return the mean, or the median where the mean may be infinite or far out in a tail."""
    match distribution:
        case dist.StudentT() | dist.MultivariateStudentT():
            return distribution.loc
        case dist.Cauchy() | dist.HalfCauchy() | dist.LogNormal() | dist.LogUniform():
            return distribution.icdf(0.5)
        case _:
            return distribution.mean


def _median_of_draws(distribution: dist.Distribution) -> Array:
    bijection = biject_to(distribution.support)
    draws = distribution.sample(jax.random.key(0), (_DRAWS,))
    return bijection(jnp.median(bijection.inv(draws), axis=0))


def _unit(distribution: dist.Distribution, value: Array) -> Array | float:
    """Return a large step in unconstrained space, near this value. For a log or a logit it is 1."""
    core, support = core_of(distribution), core_of(distribution).support
    is_covariance = support in (constraints.positive_definite, constraints.positive_semidefinite)
    if is_covariance or support == constraints.lower_cholesky:
        # The entries below a factor's diagonal are in the units of their rows.
        variances = diagonal(value) if is_covariance else (value**2).sum(axis=-1)
        rows = jnp.sqrt(variances)[..., np.tril_indices(value.shape[-1], -1)[0]]
        return jnp.concatenate([jnp.where(rows > 0, rows, 1.0), jnp.ones_like(variances)], axis=-1)
    if not is_real(core.support):
        return 1.0
    with suppress(NotImplementedError):
        scale = core.scale if "scale" in core.arg_constraints else jnp.sqrt(core.variance)
        return jnp.where(jnp.isfinite(scale) & (scale > 0), scale, 1.0)
    return 1.0
