"""Choose the quickest E-step that is right for a custom prior's local sites.

The sites' shapes and distributions say which steps could apply. Each of those describes the prior
by its values at a few points, and is taken only if it also gives the prior's values at others.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import PyTree

from mtl_ppl.core import local_scales, task_families
from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.dependence import is_constant
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.linear_sources import as_sources, could_be_source
from mtl_ppl.core.local_sites import LocalModel
from mtl_ppl.core.ties import arbitrary_model
from mtl_ppl.core.traced import LocalStep, Ties
from mtl_ppl.families.distributions import core_of
from mtl_ppl.families.mixture import component
from mtl_ppl.families.normal_mixture import NormalGiven, NormalMixture
from mtl_ppl.families.opaque import Opaque, is_real
from mtl_ppl.kernels.linalg import transform
from mtl_ppl.runtime.compiled import jit

# Up to this many combinations, summing them out exactly is about as quick as the termwise bound.
_FEW_COMBINATIONS = 32
_PROBES = 8
# Nodes may be so many posterior sds apart in the log of the scale, unless their log weight is low.
_WIDEST_GAP, _UNLIKELY = 1.6, -12.0


def with_local_step(joint: Joint) -> Joint:
    """Return the joint with its step chosen. Its ties are known, and float64 is switched on."""
    analysis = analyse(joint)
    if not (joint.prior.is_custom and (analysis.generic or analysis.discrete)):
        return joint
    verdicts = {} if joint.ties is Ties.SITES else _verdicts(joint)
    for step in LocalStep:
        if verdicts.get(step.value, False):
            return replace(joint, local_step=step)
    most = task_families.MOST_COMBINATIONS
    if analysis.generic and analysis.combinations <= most:
        most = task_families.MOST_GENERIC_COMBINATIONS
    if analysis.combinations > most:
        _refuse.eval_shape(joint, most)
    return joint


@partial(jit, static_argnames="most")
def _refuse(joint: Joint, most: int) -> None:
    raise task_families.too_many_combinations(LocalModel.of(joint, joint.trace({})), most)


# This runs once for a fit, and optimising it would take far longer than it saves.
@partial(jit, optimise=False)
def _verdicts(joint: Joint) -> dict[str, Array]:
    """Return whether each step that could apply does."""
    model = arbitrary_model(joint)
    traced = model.traced
    if not traced.sampled(local=True):
        opaque = [x for x in traced.shared.mixture.families if isinstance(x, Opaque)]
        kinds = [type(core_of(family.distribution)) for family in opaque]
        return {LocalStep.ONE_SCALE.value: jnp.array(dist.MultivariateStudentT in kinds)}
    if not task_families.is_plain_normal(traced):
        return {}

    verdicts = {}
    continuous = [traced.trace[site.name] for site in model.continuous]
    if continuous and all(map(could_be_source, continuous)):
        verdicts[LocalStep.SOURCES.value] = _is_linear(model)
    cores = [core_of(site["fn"]) for site in continuous]
    has_grid = all(type(core) is dist.Normal or not is_real(core.support) for core in cores)
    if has_grid and not model.discrete and task_families.could_be_mixture(model, 1):
        verdicts[LocalStep.ONE_SCALE.value] = _is_mixture(model, LocalStep.ONE_SCALE)
    is_many = not model.discrete or model.num_combinations > _FEW_COMBINATIONS
    if has_grid and is_many and task_families.could_be_mixture(model, len(joint.terms.varying)):
        verdicts[LocalStep.TERMWISE.value] = _is_mixture(model, LocalStep.TERMWISE)
    return verdicts


def _is_linear(model: LocalModel) -> Array:
    """Whether the continuous sites move the mean linearly, whatever the discrete ones are."""
    if model.num_combinations > task_families.MOST_COMBINATIONS:
        return jnp.array(False)
    if model.discrete:
        return jax.vmap(lambda own: _is_linear(model.holding(own)))(model.combinations()).all()

    def described(z: Array) -> PyTree:
        given = model.at(z, standardised=True)
        family = component(given.mixture.families[0])
        sites = [core_of(given.traced.trace[site.name]["fn"]) for site in model.sites]
        shapes = [getattr(site, "df", 0.0) for site in sites]
        return (family.mean, given.local), (family.factor, given.log_density, shapes)

    # A function with a bend far from the probes, such as a clip, still shows it in its graph.
    z = jnp.asarray(np.random.default_rng(0).normal(0, 3, (model.joint.num_tasks, model.size)))
    slopes = partial(jax.jvp, lambda z: described(z)[0], tangents=(z,))
    if not (
        is_constant(lambda z: slopes((z,))[1], z) and is_constant(lambda z: described(z)[1], z)
    ):
        return jnp.array(False)
    family = component(as_sources(model).families[0])
    expected = family.mean + transform(family.basis, z), family.shown(z)
    return _are_close(described(z)[0], expected)


def _is_mixture(model: LocalModel, step: LocalStep) -> Array:
    """Whether the nodes give the prior wherever each coordinate is at a node of its own."""
    build = local_scales.termwise if step is LocalStep.TERMWISE else local_scales.one_scale
    family, num_tasks = build(model), model.joint.num_tasks
    assert isinstance(family.sources, NormalMixture)
    nodes = family.sources.nodes
    count, _, size = nodes.coordinates.shape

    def agrees(chosen: Array) -> Array:
        weights = jax.nn.one_hot(chosen, count, axis=0)
        z = (weights * nodes.coordinates).sum(axis=0)
        if model.discrete:
            z = jnp.hstack(jnp.unravel_index(chosen, [site.states for site in model.discrete]))
        given = local_scales.normal_at(model, z.astype(float))
        location, scale = ((weights * x).sum(axis=0) for x in (nodes.location, nodes.scale))
        location = jnp.broadcast_to(location, (num_tasks, family.mean.shape[-1]))
        assert isinstance(family.sources, NormalMixture)
        expected = (
            family.mean + transform(family.basis, location),
            (family.basis * scale[:, None] ** 2) @ family.basis.mT,
            family.sources.local_means(weights),
        )
        covariance = (given.factors @ given.factors.mT).sum(axis=1)
        same = _are_close((given.mean, covariance, given.local), expected)
        if model.discrete and model.continuous:
            same &= _is_linear(model.holding(z.astype(float)))
        if model.discrete:  # a term's chances may depend on another term's value
            chances = jnp.exp((weights * nodes.log_density).sum(axis=0))
            same &= _are_close(jnp.exp(given.log_density), chances)
        return same

    chosen = np.random.default_rng(0).integers(count, size=(_PROBES, num_tasks, size))
    is_fine = bool(model.discrete) or _is_fine_enough(nodes, family.mean.shape[-1] // size)
    return jax.lax.map(agrees, chosen).all() & is_fine


def _is_fine_enough(nodes: NormalGiven, num_terms: int) -> Array:
    """Whether a sum over the nodes is as good as the integral, if so many terms share a scale.

    The rows may fix a location to any precision, so no grid will do for that.
    """
    gaps = jnp.abs(jnp.diff(jnp.log(nodes.scale) + 0 * nodes.coordinates, axis=0))
    is_narrow = gaps < _WIDEST_GAP / np.sqrt(2 * num_terms)
    return (is_narrow | (nodes.log_density[1:] < _UNLIKELY)).all() & (nodes.location == 0).all()


def _are_close(first: PyTree, second: PyTree) -> Array:
    """Whether the arrays agree, to a small fraction of each task's largest entry."""

    def are_close(first: Array, second: Array) -> Array:
        first, second = jnp.broadcast_arrays(first, second)
        size = jnp.abs(first).max(axis=range(1, first.ndim), keepdims=True, initial=0.0)
        return (jnp.abs(first - second) <= 1e-5 * (size + jnp.median(size)) + 1e-12).all()

    return jnp.array(jax.tree.leaves(jax.tree.map(are_close, first, second))).all()
