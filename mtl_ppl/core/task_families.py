"""From a prior's trace to the families that the E-step works on, with its local sites taken in.

Discrete sites are summed out, with a component of the mixture for each of their combinations. What
becomes of the continuous ones is the joint's `local_step`, which `core.local_steps` has chosen.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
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
MOST_COMBINATIONS, MOST_GENERIC_COMBINATIONS = 256, 8


def families_of(joint: Joint, traced: Traced) -> FamilyMixture:
    """Return the prior of the tasks' coefficients at the trace's shared sites."""
    model, step = LocalModel.of(joint, traced), joint.local_step
    if not traced.sampled(local=True):
        return _with_kernels(model)
    too_many = model.num_combinations > MOST_COMBINATIONS
    if step is LocalStep.TERMWISE or (
        too_many and could_be_mixture(model, len(joint.terms.varying))
    ):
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


def could_be_mixture(model: LocalModel, size: int) -> bool:
    """Whether the prior has the shape of a `NormalMixture` with so many independent local values.

    Those are its discrete sites, beside which any others must be normal, or else its only site.
    """
    traced = model.traced
    if not (is_plain_normal(traced) and all(site.size == size for site in model.sites)):
        return False
    cores = {site: core_of(traced.trace[site.name]["fn"]) for site in model.sites}
    if model.discrete and model.continuous:
        return all(site.states or type(core) is dist.Normal for site, core in cores.items())
    has_noise = traced.shared.mixture.families[0].factor.shape[-1] > 0
    has_shapes = size == 1 or all(x.shape[1:2] == (size,) for x in traced.per_task().values())
    are_single = all(not core.event_shape for core in cores.values())
    return has_noise and has_shapes and are_single and len(model.continuous) <= 1


def too_many_combinations(model: LocalModel, most: int = MOST_COMBINATIONS) -> ValueError:
    names = listing([site.name for site in model.discrete])
    beside = " beside sites that need the generic step" if most < MOST_COMBINATIONS else ""
    return ValueError(
        f"The discrete sites {names} have {model.num_combinations:,} combinations for each task, "
        f"and at most {most} are summed out{beside}. There is no limit if the prior is normal "
        "given them, and each term's mean and scale depend on its own entry alone, as in "
        "Normal(mean, jnp.where(z, slab, spike))."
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
    if model.num_combinations > MOST_COMBINATIONS:
        raise too_many_combinations(model)
    if not is_linear and (model.continuous or not all(map(has_kernel, families))):
        combinations = model.combinations()
        if len(combinations) > MOST_GENERIC_COMBINATIONS:
            # `core.local_steps` will find a step for these or refuse them. Until then, one will do.
            combinations = combinations[:1]
        each = [_generic(model.holding(combination)) for combination in combinations]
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
