"""From a prior's trace to the families that the E-step works on, with its local sites taken in.

Discrete sites are summed out, with a component of the mixture for each of their combinations. What
becomes of the continuous ones is the joint's `local_step`, which `core.local_steps` has chosen.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from mtl_ppl.core import local_scales
from mtl_ppl.core.linear_sources import as_sources
from mtl_ppl.core.local_sites import LocalModel
from mtl_ppl.core.traced import LocalStep, Ties, Traced
from mtl_ppl.families.atoms import has_atoms
from mtl_ppl.families.conditional import Conditional, Conditioned
from mtl_ppl.families.distributions import core_of
from mtl_ppl.families.mixture import FamilyMixture, component, over, stacked
from mtl_ppl.families.opaque import Opaque, explicit, has_kernel
from mtl_ppl.families.sources import ComponentState
from mtl_ppl.families.structure import Structure
from mtl_ppl.support.messages import listing

if TYPE_CHECKING:
    from mtl_ppl.core.joint import Joint

# The most combinations of a task's discrete sites that are summed out, and the most if each of them
# needs the generic step, and so has code of its own.
MOST_COMBINATIONS, _MOST_GENERIC_COMBINATIONS = 256, 8


def families_of(joint: Joint, traced: Traced) -> FamilyMixture:
    """Return the prior of the tasks' coefficients at the trace's shared sites."""
    model, step = LocalModel.of(joint, traced), joint.local_step
    if not traced.sampled(local=True):
        return _with_kernels(model)
    too_many = model.num_combinations > MOST_COMBINATIONS
    if step is LocalStep.TERMWISE or (too_many and could_be_termwise(model)):
        return _single(local_scales.termwise(model))
    if step is LocalStep.ONE_SCALE:
        return _single(local_scales.one_scale(model))
    if not model.discrete:
        return as_sources(model.of_one_task()) if step is LocalStep.SOURCES else _generic(model)
    return _summed_out(model)


def is_plain_normal(traced: Traced) -> bool:
    """Whether the prior returns one normal, and has no factor or weight in its plate."""
    mixture, sites = traced.shared.mixture, traced.sampled(local=True).values()
    family = mixture.families[0]
    is_normal = mixture.size == 1 and isinstance(family, Structure) and family.sources is None
    return is_normal and not any(site["is_observed"] or site["scale"] is not None for site in sites)


def has_shapes_of_mixture(model: LocalModel, size: int) -> bool:
    """Whether the prior is normal given local sites that each have so many independent entries."""
    if not is_plain_normal(model.traced):
        return False
    cores = [core_of(model.traced.trace[site.name]["fn"]) for site in model.sites]
    has_noise = model.traced.shared.mixture.families[0].factor.shape[-1] > 0
    independent = all(not core.event_shape for core in cores)
    return has_noise and independent and all(site.size == size for site in model.sites)


def could_be_termwise(model: LocalModel) -> bool:
    """Whether the sites are all discrete or only one, with an entry for each term."""
    if (model.continuous and len(model.sites) > 1) or not is_plain_normal(model.traced):
        return False
    size = len(model.joint.terms.varying)
    at_nodes = [x.shape[1:2] for x in model.traced.per_task().values()]
    return has_shapes_of_mixture(model, size) and set(at_nodes) <= {(size,)}


def too_many_combinations(model: LocalModel, most: int = MOST_COMBINATIONS) -> ValueError:
    names = listing([site.name for site in model.discrete])
    beside = " beside sites that need the generic step" if most < MOST_COMBINATIONS else ""
    return ValueError(
        f"The discrete sites {names} have {model.num_combinations:,} combinations for each task, "
        f"and at most {most} are summed out{beside}. There is no limit if the prior has no other "
        "site in the plate, and returns a Normal in which each term's mean and scale depend on its "
        "own entry alone, as in Normal(mean, jnp.where(z, slab, spike))."
    )


def _single(family: Structure) -> FamilyMixture:
    return FamilyMixture(jnp.zeros((1, 1)), (stacked(family),), (((),),))


def with_multivariate_t(joint: Joint, traced: Traced) -> FamilyMixture:
    """Return the mixture that the prior returned, with any multivariate t as a scale mixture."""
    mixture = traced.shared.mixture
    if joint.local_step is not LocalStep.ONE_SCALE:
        return mixture

    def converted(family: Structure | Opaque) -> Structure | Opaque:
        scaled = isinstance(family, Opaque) and local_scales.multivariate_t(component(family))
        return stacked(scaled) if scaled else family

    return replace(mixture, families=tuple(map(converted, mixture.families)))


def _with_kernels(model: LocalModel) -> FamilyMixture:
    """Give each component of a prior with no local sites a kernel, or else the generic step."""
    mixture = with_multivariate_t(model.joint, model.traced)
    families, paths = [], []
    for stack, (family, own) in enumerate(zip(mixture.families, mixture.paths, strict=True)):
        if has_kernel(component(family)):
            families.append(family)
            paths.append(own)
        else:
            families += [stacked(_conditional(model, stack, place)) for place in range(len(own))]
            paths += [(path,) for path in own]
    return FamilyMixture(mixture.log_weights, tuple(families), tuple(paths))


def _generic(model: LocalModel) -> FamilyMixture:
    """Give every component the generic step. Its density has its weight, which may depend on z."""
    mixture = model.traced.shared.mixture
    places = [
        (stack, place) for stack, own in enumerate(mixture.paths) for place in range(len(own))
    ]
    return FamilyMixture(
        log_weights=jnp.zeros((mixture.size, 1)),
        families=tuple(stacked(_conditional(model, stack, place)) for stack, place in places),
        paths=tuple((mixture.paths[stack][place],) for stack, place in places),
    )


def _conditional(model: LocalModel, stack: int, place: int) -> Conditional:
    """Return the generic family of one component, which runs the prior again at each point."""
    mixture, joint = model.traced.shared.mixture, model.joint
    index = sum(map(len, mixture.paths[:stack])) + place
    rest = explicit(component(mixture.families[stack], place))

    def at_value(z: Array) -> Conditioned:
        if not model.traced.sampled(local=True):
            return rest.at_value(z)
        given = model.at(z[:, : model.size])
        family = component(given.mixture.families[stack], place)
        inner = explicit(family).at_value(z[:, model.size :])
        log_density = inner.log_density + given.log_density + given.mixture.log_weights[index]
        return Conditioned(inner.structure, log_density, inner.local | given.local)

    inner = rest.at_value(jnp.zeros((joint.num_tasks, rest.size))).structure
    return Conditional(
        mean=inner.mean,
        at_value=at_value,
        size=model.size + rest.size,
        inner_width=inner.widths(ComponentState()).total,
        coupled=rest.coupled or joint.ties is Ties.SITES,
    )


def _summed_out(model: LocalModel) -> FamilyMixture:
    """Return a mixture over the combinations of the discrete sites."""
    families = list(map(component, model.traced.shared.mixture.families))
    if any(isinstance(x, Structure) and (x.traits.coupled or has_atoms(x)) for x in families):
        raise ValueError(
            f"{model.joint.prior} links its tasks, so it cannot also have discrete local sites, "
            "which are summed out for each task on its own."
        )
    is_linear = model.joint.local_step is LocalStep.SOURCES
    is_generic = not is_linear and (bool(model.continuous) or not all(map(has_kernel, families)))
    most = _MOST_GENERIC_COMBINATIONS if is_generic else MOST_COMBINATIONS
    if model.num_combinations > most:
        raise too_many_combinations(model, most)
    if is_generic:
        each = [_generic(model.holding(combination)) for combination in model.combinations()]
        return FamilyMixture(
            log_weights=jnp.concatenate([mixture.log_weights for mixture in each]),
            families=tuple(family for mixture in each for family in mixture.families),
            paths=tuple(paths for mixture in each for paths in mixture.paths),
        )
    few = model.of_one_task()

    def given(combination: Array) -> FamilyMixture:
        if is_linear:
            return as_sources(few.holding(combination))
        own = few.holding(combination).at(jnp.zeros((1, 0)))
        log_weights = own.mixture.log_weights + own.log_density
        return replace(own.mixture, log_weights=log_weights, labels=stacked(own.local))

    return _flattened(over(given, jnp.asarray(model.combinations()), compact=True), model)


def _flattened(nested: FamilyMixture, model: LocalModel) -> FamilyMixture:
    """Join a first axis of combinations to the axis of components that follows it."""
    count = model.num_combinations

    def joined(size: int, leaf: Array) -> Array:
        if leaf.shape[:2] == (1, 1):
            return leaf[0]
        return jnp.broadcast_to(leaf, (count, size, *leaf.shape[2:])).reshape(-1, *leaf.shape[2:])

    def per_stack(trees: list) -> list:
        pairs = zip(nested.paths, trees, strict=True)
        return [jax.tree.map(lambda x, own=own: joined(len(own), x), tree) for own, tree in pairs]

    weights = [x.swapaxes(0, 1) for x in nested.split(nested.log_weights.swapaxes(0, 1))]
    paths = tuple(own * count for own in nested.paths)
    flat = FamilyMixture(jnp.zeros(0), tuple(per_stack(list(nested.families))), paths)
    labels = flat.join(per_stack([nested.labels] * len(paths)))
    return replace(flat, log_weights=flat.join(per_stack(weights)), labels=labels)
