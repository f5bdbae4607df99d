"""Priors that are normal given a scale for each task, or given a local value for each term.

Each becomes a `Structure` whose sources are a `NormalMixture`. Its basis is the normal's factor at
a typical z, and the sources' scales say how much longer the factor's columns are at any other.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float

from mtl_ppl.core.linear_sources import as_sources
from mtl_ppl.core.local_sites import LocalModel
from mtl_ppl.core.traced import value_at
from mtl_ppl.families.distributions import core_of
from mtl_ppl.families.mixture import component, over
from mtl_ppl.families.normal_mixture import NormalGiven
from mtl_ppl.families.opaque import Opaque, is_real
from mtl_ppl.families.scale_mixture import ScaleMixture
from mtl_ppl.families.structure import Structure
from mtl_ppl.families.termwise import Termwise
from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.linalg import transform
from mtl_ppl.priors.sites import Site
from mtl_ppl.support.types import Values

_NODES_FOR_A_TERM = 33
# A grid covers so many of the prior's sds on each side, and at most so much of a log or a logit.
_REACH_IN_SDS, _LONGEST_REACH = 16.0, 9.5
# The prior's mean and sd in unconstrained space are measured on this grid.
_COARSE = np.linspace(-30, 30, 241)
# Relative to a term's largest scale. A spike of no width is given this one.
_LEAST_SCALE = 1e-6


class Normal(NamedTuple):
    """The prior at a value of z, or along a first axis at each node."""

    mean: Float[Array, "#tasks features"]
    # The factor of its own noise, and of each normal site that is integrated out with that.
    factors: Float[Array, "#tasks blocks features features"]
    log_density: Float[Array, "#tasks size"]  # for a termwise prior, of each term's z
    local: Values


def normal_at(model: LocalModel, z: Array) -> Normal:
    """Run a prior whose local sites all have one shape.

    z has the coordinates of the discrete ones side by side, or else of the only one.
    """
    sites = model.discrete or model.sites
    if sites == model.sites:
        given = model.at(z)
        family, local = component(given.mixture.families[0]), given.local
        columns = [family.factor]
    else:
        rest = model.holding(z)
        given, family = rest.at(jnp.zeros((1, rest.size))), component(as_sources(rest).families[0])
        local = {site.name: given.local[site.name] for site in sites}
        columns = [family.factor, *jnp.split(family.basis, len(rest.sites), axis=-1)]
    factors = jnp.broadcast_arrays(*(_by_task(x, 2) for x in columns if x.size))
    log_density = jnp.zeros(())
    for site, own in zip(sites, jnp.split(z, len(sites), axis=1), strict=True):
        log_density += _log_densities(model, given.traced.trace[site.name], own)
    return Normal(_by_task(family.mean, 1), jnp.stack(factors, axis=1), log_density, local)


def multivariate_t(family: Opaque) -> Structure | None:
    """Return the family as a scale mixture, if it is a multivariate t."""
    core = core_of(family.distribution)
    if type(core) is not dist.MultivariateStudentT:
        return None
    half = jnp.reshape(core.df, (-1, 1)) / 2

    def given(z: Array) -> NormalGiven:  # z is the log of a gamma variable that divides Σ
        log_density = half * (jnp.log(half) + z - jnp.exp(z)) - jax.scipy.special.gammaln(half)
        return NormalGiven(z, log_density, jnp.zeros((1, 1)), jnp.exp(-z / 2), {})

    grid = _grid(
        lambda z: given(z).log_density, (len(half), 1), _nodes_for(family.mean.shape[-1] / 4)
    )
    nodes = given(grid)
    nodes = nodes._replace(log_density=jax.nn.log_softmax(nodes.log_density, axis=0))
    mean = family.mean + transform(family.matrix, _by_task(core.loc, 1))
    basis = family.matrix @ _by_task(core.scale_tril, 2)
    return _structure(mean, basis, ScaleMixture(nodes, given))


def one_scale(model: LocalModel) -> Structure:
    """Return a prior whose one local number multiplies the factor of a normal."""
    few = model.of_one_task()
    grid = _grid_of_site(few, _nodes_for(len(model.joint.terms.varying)))
    at_nodes = over(partial(normal_at, few), grid, compact=True)
    log_weights = jax.nn.log_softmax(at_nodes.log_density, axis=0)
    basis = at_nodes.factors[len(at_nodes.factors) // 2, :, 0]

    def sources_at(z: Array, normal: Normal) -> NormalGiven:
        scale = (normal.factors[..., 0, :, :] * basis).sum(axis=(-2, -1))
        scale /= (basis**2).sum(axis=(-2, -1))
        return NormalGiven(z, normal.log_density, jnp.zeros((1, 1)), scale[..., None], normal.local)

    nodes = sources_at(grid, at_nodes._replace(log_density=log_weights))
    sources = ScaleMixture(nodes, lambda z: sources_at(z, normal_at(model, z)))
    return _structure(at_nodes.mean[0], basis, sources)


def termwise(model: LocalModel) -> Structure:
    """Return a normal prior in which each term's mean and scale follow local values of its own."""
    few, size = model.of_one_task(), model.sites[0].size
    if model.discrete:
        states = [site.states for site in model.discrete]
        grid = jnp.repeat(np.indices(states, float).reshape(len(states), -1).T[:, None], size, 2)
    else:
        grid = _grid_of_site(few, _NODES_FOR_A_TERM)
    at_nodes = over(partial(normal_at, few), grid, compact=True)
    # A node of no weight would make the divergence zero times infinity.
    log_weights = jnp.maximum(jax.nn.log_softmax(at_nodes.log_density, axis=0), -700.0)
    basis = at_nodes.factors.sum(axis=(0, 2))
    basis /= jnp.linalg.norm(basis, axis=1, keepdims=True)

    def variance_of(normal: Normal) -> Array:
        return ((normal.factors * basis[:, None]).sum(axis=-2) ** 2).sum(axis=-2)

    least = _LEAST_SCALE**2 * variance_of(at_nodes).max(axis=0) if model.discrete else 0.0
    mean, inverse = at_nodes.mean[0], None
    if len(at_nodes.mean) > 1:
        inverse = lapack.inverse(basis)
        moves = transform(inverse, at_nodes.mean - mean)
        mean += transform(basis, (jnp.exp(log_weights) * moves).sum(axis=0))

    def sources_at(z: Array, normal: Normal) -> NormalGiven:
        location = jnp.zeros((1, 1)) if inverse is None else transform(inverse, normal.mean - mean)
        scale = jnp.sqrt(variance_of(normal) + least)
        return NormalGiven(z, normal.log_density, location, scale, normal.local)

    nodes = sources_at(grid[:, :, :size], at_nodes._replace(log_density=log_weights))
    between = None if model.discrete else lambda z: sources_at(z, normal_at(model, z))
    return _structure(mean, basis, Termwise(nodes, between))


def _nodes_for(information: float) -> int:
    """Return an odd number of nodes that are about one posterior sd apart.

    Each term tells of a task's one scale. It gives 1 unit of `information` on the log of an sd,
    and a quarter on the log of a variance.
    """
    return 1 + 2 * max(20, math.ceil(12 * math.sqrt(information)))


def _structure(mean: Array, basis: Array, sources: ScaleMixture | Termwise) -> Structure:
    mean, basis = (x[0] if len(x) == 1 else x for x in (mean, basis))
    return Structure(mean, jnp.zeros((mean.shape[-1], 0)), basis, sources)


def _by_task(values: Array, event_dim: int) -> Array:
    return values if values.ndim > event_dim else values[None]


def _log_densities(model: LocalModel, site: Site, z: Array) -> Float[Array, "tasks size"]:
    """Return the log density of each of a site's coordinates."""
    (own,) = (own for own in model.sites if own.name == site["name"])
    num_tasks, core = model.joint.num_tasks, core_of(site["fn"])
    z = jnp.broadcast_to(z, (num_tasks, own.size)).reshape(num_tasks, *own.shape)
    z = jnp.moveaxis(z, 0, own.task_axis)
    value = value_at(site, z)
    terms = core.log_prob(value)
    if not own.states:
        terms += dist.biject_to(core.support).log_abs_det_jacobian(z, value)
    return own.tasks_first(terms)


def _grid_of_site(model: LocalModel, number: int) -> Float[Array, "nodes tasks size"]:
    """Return nodes for the model's one site, which is normal or else has a bounded side."""
    (own,) = model.sites
    site = model.traced.trace[own.name]
    if not is_real(site["fn"].support):
        sizes = model.joint.num_tasks, own.size
        return _grid(jax.vmap(partial(_log_densities, model, site)), sizes, number)
    core, shape = core_of(site["fn"]), jnp.shape(site["value"])
    loc, scale = (own.tasks_first(jnp.broadcast_to(x, shape)) for x in (core.loc, core.scale))
    return loc + scale * np.linspace(-7, 7, number)[:, None, None]


def _grid(log_density: Callable[[Array], Array], shape: tuple[int, int], number: int) -> Array:
    """Return evenly spaced nodes that cover a density, as a smooth function of its parameters."""
    coarse = jnp.broadcast_to(_COARSE[:, None, None], (len(_COARSE), *shape))
    weights = jax.nn.softmax(jnp.nan_to_num(log_density(coarse), nan=-jnp.inf), axis=0)
    mean = (weights * coarse).sum(axis=0)
    variance = (weights * (coarse - mean) ** 2).sum(axis=0) + (_COARSE[1] - _COARSE[0]) ** 2 / 4
    reach = ((_REACH_IN_SDS**2 * variance) ** -2 + _LONGEST_REACH**-4) ** -0.25
    return mean + reach * np.linspace(-1, 1, number)[:, None, None]
