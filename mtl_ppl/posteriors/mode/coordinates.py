"""The model at a point: coordinates for some shared sites, and for all that is a task's own.

A task's coordinates are those of its local sites, then of its sources, then of its noise.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float
from numpyro.distributions.transforms import biject_to

from mtl_ppl.core.analysis import FreeSite, flatten, unflatten
from mtl_ppl.core.draws import pick
from mtl_ppl.core.joint import Evaluation, Joint, Traced, unconstrained_shape
from mtl_ppl.families.atoms import Atom, has_atoms
from mtl_ppl.families.coordinates import is_laplace, is_standardised, laplace_coordinates, place
from mtl_ppl.families.mixture import FamilyMixture, component, over
from mtl_ppl.families.opaque import Opaque
from mtl_ppl.families.sources import Standard, standard_log_density
from mtl_ppl.families.structure import Structure
from mtl_ppl.kernels.linalg import transform
from mtl_ppl.priors.base import Values


class SharedPoint(NamedTuple):
    """The shared sites, whose log prior is `smooth` less Σ rates · |point|."""

    evaluation: Evaluation
    smooth: Array
    rates: Array

    @classmethod
    def at(
        cls, joint: Joint, held: Values, sites: tuple[FreeSite, ...], point: Array
    ) -> "SharedPoint":
        """A Laplace site is measured from its kink, and any other in unconstrained space."""
        moved, at_kinks = unflatten(point, sites), {}

        def value_of(site: Mapping[str, Any]) -> Array:
            name, distribution = site["name"], site["fn"]
            z = moved.get(name, jnp.zeros(unconstrained_shape(site)))
            if name in moved and is_laplace(distribution, z.shape):
                at_kinks[name] = distribution.log_prob(place(distribution, 0 * z).value).sum()
                return place(distribution, z).value
            stays = name in held and name not in moved
            return jnp.asarray(held[name]) if stays else biject_to(distribution.support)(z)

        latent = joint.trace_with(value_of).latent(local=False)
        values = {name: site["value"] for name, site in latent.items()}
        evaluation = joint.evaluate(values, {n: z for n, z in moved.items() if n not in at_kinks})
        smooth = evaluation.log_prior(without=tuple(at_kinks)) + sum(at_kinks.values())
        rates = flatten({name: jnp.ones(moved[name].shape) for name in at_kinks}, sites)
        return cls(evaluation, smooth, rates)


def coordinates_of(evaluation: Evaluation, sites: tuple[FreeSite, ...]) -> Array:
    """Return the point at which `SharedPoint` has these values."""
    point = dict(evaluation.unconstrained)
    for site in sites:
        if is_laplace(distribution := evaluation.distributions[site.name], site.shape):
            point[site.name] = laplace_coordinates(distribution, evaluation.values[site.name])
    return flatten(point, sites)


class Assignment(NamedTuple):
    """Each task's component, and the components that no fitted task has."""

    chosen: Float[Any, "components tasks"]
    vacant: Float[Any, " components"]


class TaskPoint(NamedTuple):
    """The tasks, whose log prior is `smooth` less Σ rates · |x|."""

    coef: Float[Array, "tasks features"]
    smooth: Float[Array, " tasks"]
    rates: Float[Array, "tasks width"]
    local: Values

    @classmethod
    def at(cls, joint: Joint, values: Values, choice: Assignment, x: Array) -> "TaskPoint":
        traced, smooth, rates = _trace(joint, values, x)
        mixture, rest = traced.shared.mixture, x[:, rates.shape[1] :]
        # A block sees zeros for the tasks of other blocks, whose coordinates mean nothing to it.
        own = [
            (rest * chosen.sum(axis=0)[:, None])[None] for chosen in mixture.split(choice.chosen)
        ]
        own = own if len(own) > 1 else [rest[None]]
        blocks = mixture.map(_place_family, own, mixture.split(choice.vacant))
        coef, density, more = mixture.join([block[:3] for block in blocks])
        coef, density, more = (
            pick(choice.chosen, each) for each in (coef, density + mixture.log_weights, more)
        )
        local = mixture.local([block.local for block in blocks], jnp.log(choice.chosen))
        return cls(coef, smooth + density, jnp.hstack([rates, more]), local | traced.per_task())


def width_of(joint: Joint) -> int:
    """Return how many coordinates a task has."""
    traced = joint.trace({})
    local = sum(math.prod(unconstrained_shape(site)) for site in traced.latent(True).values())
    families = map(component, traced.shared.mixture.families)
    return local // joint.num_tasks + max(map(_family_width, families))


def with_known_atoms(mixture: FamilyMixture, vacant: Array) -> FamilyMixture:
    """Make each atom part of its component's mean. A vacant one keeps its prior."""

    def known(family: Structure, vacant: Array) -> Structure:
        assert isinstance(family.sources, Atom)
        mean = family.mean + family.basis @ family.sources.value
        return replace(family, mean=mean, basis=vacant * family.basis, sources=Standard())

    blocks = zip(mixture.families, mixture.split(vacant), strict=True)
    families = (over(known, f, own, compact=True) if has_atoms(f) else f for f, own in blocks)
    return replace(mixture, families=tuple(families))


def _trace(joint: Joint, values: Values, x: Array) -> tuple[Traced, Array, Array]:
    """Run the prior with its local sites placed, and return their `smooth` and `rates` too."""
    outlined, K = joint.trace(values), len(x)
    axes, point, placed = outlined.sites.task_axes, {}, {}
    for name, site in outlined.latent(local=True).items():
        shape = list(unconstrained_shape(site))
        del shape[axes[name]]
        own, x = jnp.split(x, [math.prod(shape)], axis=1)
        point[name] = jnp.moveaxis(own.reshape(K, *shape), 0, axes[name])

    def value_of(site: Mapping[str, Any]) -> Array:
        if (name := site["name"]) not in point:
            return jnp.asarray(values[name])
        placed[name] = place(site["fn"], point[name])
        return placed[name].value

    traced = joint.trace_with(value_of) if point else outlined
    smooth, rates = jnp.zeros(K), [jnp.zeros((K, 0))]
    for name, site in traced.sampled(local=True).items():
        weight = 1.0 if site["scale"] is None else site["scale"]
        terms = placed[name].smooth if name in placed else site["fn"].log_prob(site["value"])
        smooth += weight * jnp.moveaxis(terms, axes[name], 0).reshape(K, -1).sum(axis=1)
        if name in placed:
            own = jnp.moveaxis(placed[name].rates, axes[name], 0).reshape(K, -1)
            rates.append(jnp.reshape(weight, (-1, 1)) * own)
    return traced, smooth, jnp.hstack(rates)


def _family_width(family: Structure | Opaque) -> int:
    if isinstance(family, Opaque):
        return biject_to(family.distribution.support).inverse_shape(
            family.distribution.event_shape
        )[-1]
    return family.factor.shape[-1] + (0 if family.sources is None else family.basis.shape[-1])


def _place_family(family: Structure | Opaque, x: Array, vacant: Array) -> TaskPoint:
    """Place one component. Coordinates that it does not need are standard normal."""
    distribution: dist.Distribution | None = None
    if isinstance(family, Opaque):
        distribution, size = family.distribution, _family_width(family)
    else:
        size = _family_width(family) - family.factor.shape[-1]
        if family.sources is not None and not family.sources.exact:
            distribution = family.sources.innovation(size)
    z, rest = jnp.split(x, [size], axis=1)
    if isinstance(family, Opaque) and not is_standardised(family.distribution, z.shape):
        # Standard units suit a first guess, whatever units the law is written in.
        z = family.value_at(z)
    value, terms, rates = place(distribution or dist.Normal(), z)
    # A density of all the tasks at once is shared out evenly.
    smooth = terms.reshape(len(x), -1).sum(axis=1) if terms.ndim else terms / len(x)

    local = {}
    if isinstance(family, Opaque):
        family = family.given(value)
    elif family.sources is not None:
        value = family.sources.from_innovations(value) + (vacant * z if has_atoms(family) else 0)
        family, local = family.given(value), family.shown(value)
    noise, idle = jnp.split(rest, [family.factor.shape[-1]], axis=1)
    smooth += standard_log_density(noise) - (idle**2).sum(axis=1) / 2
    coef = family.mean + transform(family.factor, noise)
    return TaskPoint(coef, smooth, jnp.hstack([rates, jnp.zeros_like(rest)]), local)
