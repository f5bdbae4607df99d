"""The coordinates in which MAP seeks a mode, for the shared sites and for each task.

A Laplace value is measured from its kink in units of its scale, so its log density is a constant
less the coordinate's absolute value. Any other value is in unconstrained space. Every log prior
here is therefore a smooth term less an l1 penalty, Σ rates · |coordinates|.

A task's coordinates are those of its local sites, then of its sources, then of its noise.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float
from numpyro.distributions.transforms import biject_to

from mtl_ppl.core.analysis import FreeSite, flatten, unflatten
from mtl_ppl.core.draws import pick
from mtl_ppl.core.joint import Evaluation, Joint
from mtl_ppl.core.traced import Traced, unconstrained_shape
from mtl_ppl.families.atoms import Atom, has_atoms
from mtl_ppl.families.coordinates import is_laplace, is_standardised, laplace_coordinates, place
from mtl_ppl.families.mixture import FamilyMixture, component, over
from mtl_ppl.families.opaque import Opaque
from mtl_ppl.families.sources import Standard, standard_log_density
from mtl_ppl.families.structure import Structure
from mtl_ppl.kernels.linalg import transform
from mtl_ppl.support.types import AnyArray, Values


class SharedPoint(NamedTuple):
    """The model at some coordinates of the shared sites."""

    evaluation: Evaluation  # its log priors leave the penalty out
    rates: Array  # of the penalty on each coordinate

    @classmethod
    def at(
        cls, joint: Joint, held: Values, sites: tuple[FreeSite, ...], point: Array
    ) -> "SharedPoint":
        """Put these sites at the point, and leave any other at its value in `held`.

        For a finished fit, `held` also has the learned quantities that replace some sites.
        """
        coordinates = unflatten(point, sites)
        log_priors_at_kinks: Values = {}

        def value_of(site: Mapping[str, Any]) -> Array:
            name, distribution = site["name"], site["fn"]
            z = coordinates.get(name, jnp.zeros(unconstrained_shape(site)))
            if name in coordinates and is_laplace(distribution, z.shape):
                kink = place(distribution, 0 * z).value
                log_priors_at_kinks[name] = distribution.log_prob(kink).sum()
                return place(distribution, z).value
            is_held = name in held and name not in coordinates
            return jnp.asarray(held[name]) if is_held else biject_to(distribution.support)(z)

        latent = joint.trace_with(value_of, held).latent(local=False)
        values = held | {name: site["value"] for name, site in latent.items()}
        unconstrained = {n: z for n, z in coordinates.items() if n not in log_priors_at_kinks}
        evaluation = joint.evaluate(values, unconstrained)
        evaluation = evaluation._replace(log_priors=evaluation.log_priors | log_priors_at_kinks)
        ones = {name: jnp.ones(coordinates[name].shape) for name in log_priors_at_kinks}
        return cls(evaluation, flatten(ones, sites))

    @property
    def smooth(self) -> Array:
        """The log prior without the penalty."""
        return self.evaluation.log_prior()


def coordinates_of(evaluation: Evaluation, sites: tuple[FreeSite, ...]) -> Array:
    """Return the point at which `SharedPoint` has these values."""
    point = dict(evaluation.unconstrained)
    for site in sites:
        if is_laplace(distribution := evaluation.distributions[site.name], site.shape):
            point[site.name] = laplace_coordinates(distribution, evaluation.values[site.name])
    return flatten(point, sites)


class Assignment(NamedTuple):
    """Which component of a mixture each task belongs to."""

    chosen: Float[np.ndarray, "components tasks"]  # 1 for each task's component, and otherwise 0
    vacant: Float[np.ndarray, " components"]  # 1 for a component that no fitted task belongs to


class TaskPoint(NamedTuple):
    """The tasks at some coordinates."""

    coef: Float[Array, "tasks features"]
    smooth: Float[Array, " tasks"]  # the log prior without the penalty
    rates: Float[Array, "tasks width"]  # of the penalty on each coordinate
    local: Values

    @classmethod
    def at(cls, joint: Joint, values: Values, assignment: Assignment, x: Array) -> "TaskPoint":
        """Return the tasks at the coordinates x, given these values of the shared sites."""
        traced, local_smooth, local_rates = _place_local_sites(joint, values, x)
        mixture, chosen = traced.shared.mixture, jnp.asarray(assignment.chosen)
        rest = x[:, local_rates.shape[1] :]
        # A stack sees zeros for the tasks of other stacks, whose coordinates mean nothing to it.
        by_stack = [rest[None]]
        if len(mixture.families) > 1:
            by_stack = [(rest * rows.sum(axis=0)[:, None])[None] for rows in mixture.split(chosen)]
        stacks = mixture.map(_place_family, by_stack, mixture.split(assignment.vacant))
        coef, smooth, rates = mixture.join([(s.coef, s.smooth, s.rates) for s in stacks])
        local = mixture.local([stack.local for stack in stacks], jnp.log(chosen))
        return cls(
            coef=pick(chosen, coef),
            smooth=local_smooth + pick(chosen, smooth + mixture.log_weights),
            rates=jnp.hstack([local_rates, pick(chosen, rates)]),
            local=local | traced.per_task(),
        )


def width_of(joint: Joint) -> int:
    """Return how many coordinates a task has."""
    traced = joint.trace({})
    local = sum(math.prod(unconstrained_shape(site)) for site in traced.latent(local=True).values())
    families = map(component, traced.shared.mixture.families)
    return local // joint.num_tasks + max(map(_family_width, families))


def with_known_atoms(mixture: FamilyMixture, vacant: AnyArray) -> FamilyMixture:
    """Add each atom's value to its component's mean. A vacant component's atom keeps its prior."""

    def known(family: Structure, vacant: Array) -> Structure:
        assert isinstance(family.sources, Atom)
        mean = family.mean + family.basis @ family.sources.value
        return replace(family, mean=mean, basis=vacant * family.basis, sources=Standard())

    families = (
        over(known, family, is_vacant, compact=True) if has_atoms(family) else family
        for family, is_vacant in zip(mixture.families, mixture.split(vacant), strict=True)
    )
    return replace(mixture, families=tuple(families))


def _place_local_sites(joint: Joint, values: Values, x: Array) -> tuple[Traced, Array, Array]:
    """Run the prior with its local sites at the first columns of x.

    Return the trace, then the smooth term of those sites' log prior, then their penalty's rates.
    """
    at_origin, num_tasks = joint.trace(values), len(x)
    task_axes = at_origin.sites.task_axes
    coordinates = {}
    for name, site in at_origin.latent(local=True).items():
        shape = list(unconstrained_shape(site))
        del shape[task_axes[name]]
        columns, x = jnp.split(x, [math.prod(shape)], axis=1)
        coordinates[name] = jnp.moveaxis(columns.reshape(num_tasks, *shape), 0, task_axes[name])

    placed = {}

    def value_of(site: Mapping[str, Any]) -> Array:
        if (name := site["name"]) not in coordinates:
            return jnp.asarray(values[name])
        placed[name] = place(site["fn"], coordinates[name])
        return placed[name].value

    def by_task(name: str, array: Array) -> Array:
        return jnp.moveaxis(array, task_axes[name], 0).reshape(num_tasks, -1)

    traced = joint.trace_with(value_of, values) if coordinates else at_origin
    smooth, rates = jnp.zeros(num_tasks), [jnp.zeros((num_tasks, 0))]
    for name, site in traced.sampled(local=True).items():
        weight = 1.0 if site["scale"] is None else site["scale"]
        terms = placed[name].smooth if name in placed else site["fn"].log_prob(site["value"])
        smooth += weight * by_task(name, terms).sum(axis=1)
        if name in placed:
            rates.append(jnp.reshape(weight, (-1, 1)) * by_task(name, placed[name].rates))
    return traced, smooth, jnp.hstack(rates)


def _family_width(family: Structure | Opaque) -> int:
    """Return how many coordinates a task needs in this component."""
    if isinstance(family, Opaque):
        bijection = biject_to(family.distribution.support)
        return bijection.inverse_shape(family.distribution.event_shape)[-1]
    return family.factor.shape[-1] + (0 if family.sources is None else family.basis.shape[-1])


def _place_family(family: Structure | Opaque, x: Array, vacant: Array) -> TaskPoint:
    """Return the tasks under one component. Coordinates that it leaves over are standard normal."""
    distribution: dist.Distribution | None = None
    if isinstance(family, Opaque):
        distribution, size = family.distribution, _family_width(family)
    else:
        size = _family_width(family) - family.factor.shape[-1]
        if family.sources is not None and not family.sources.exact:
            distribution = family.sources.innovation(size)
    z, rest = jnp.split(x, [size], axis=1)
    if isinstance(family, Opaque) and not is_standardised(family.distribution, z.shape):
        # The origin is a good start in standard units, whatever units the distribution is in.
        z = family.value_at(z)
    placed = place(distribution or dist.Normal(), z)
    value, terms = placed.value, placed.smooth
    # A joint density of all the tasks is divided evenly among them.
    smooth = terms.reshape(len(x), -1).sum(axis=1) if terms.ndim else terms / len(x)

    local = {}
    if isinstance(family, Opaque):
        family = family.given(value)
    elif family.sources is not None:
        value = family.sources.from_innovations(value) + (vacant * z if has_atoms(family) else 0)
        family, local = family.given(value), family.shown(value)
    noise, unused = jnp.split(rest, [family.factor.shape[-1]], axis=1)
    smooth += standard_log_density(noise) - (unused**2).sum(axis=1) / 2
    coef = family.mean + transform(family.factor, noise)
    return TaskPoint(coef, smooth, jnp.hstack([placed.rates, jnp.zeros_like(rest)]), local)
