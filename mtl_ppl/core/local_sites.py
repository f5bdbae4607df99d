"""A prior at fixed shared sites, as a function of its local sites.

A task's local sites are one vector z of coordinates. A continuous site's are in unconstrained
space, and a discrete site's are the positions of its values among those that it can take.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float

from mtl_ppl.core.traced import Ties, Traced, log_density_of, unconstrained_shape, value_at
from mtl_ppl.data.context import Facts
from mtl_ppl.families.coordinates import place
from mtl_ppl.families.discrete import states_of
from mtl_ppl.families.distributions import core_of
from mtl_ppl.families.mixture import FamilyMixture
from mtl_ppl.priors.sites import Site
from mtl_ppl.support.types import Values

if TYPE_CHECKING:
    from mtl_ppl.core.joint import Joint


class LocalSite(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of one task's coordinates
    task_axis: int  # of its value
    states: int  # the number of values that each entry can take, or 0 if it is continuous

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def tasks_first(self, values: Array) -> Float[Array, "tasks size"]:
        """Return an array that has the shape of the site's value, with a row for each task."""
        values = jnp.moveaxis(values, self.task_axis, 0)
        return values.reshape(len(values), -1)


class GivenLocal(NamedTuple):
    """The prior at one value of z."""

    traced: Traced
    log_density: Float[Array, " tasks"]  # of z, with any factors in the plate
    local: Values  # of every site in the plate

    @property
    def mixture(self) -> FamilyMixture:
        return self.traced.shared.mixture


@dataclass(frozen=True)
class LocalModel:
    """The prior as a function of the coordinates of `sites`. Any other site is held."""

    joint: Joint
    traced: Traced  # at z = 0
    shared: Values
    sites: tuple[LocalSite, ...]
    held: tuple[
        tuple[LocalSite, Array], ...
    ] = ()  # each with coordinates for all tasks, or a row for each

    @classmethod
    def of(cls, joint: Joint, traced: Traced) -> LocalModel:
        sites = []
        for name, site in traced.latent(local=True).items():
            shape, axis = unconstrained_shape(site), traced.sites.task_axes[name]
            states = len(states_of(site["fn"])) if site["fn"].is_discrete else 0
            sites.append(LocalSite(name, shape[:axis] + shape[axis + 1 :], axis, states))
        shared = {name: site["value"] for name, site in traced.latent(local=False).items()}
        return cls(joint, traced, shared | traced.sites.learned, tuple(sites))

    @property
    def size(self) -> int:
        return sum(site.size for site in self.sites)

    @property
    def discrete(self) -> tuple[LocalSite, ...]:
        return tuple(site for site in self.sites if site.states)

    @property
    def continuous(self) -> tuple[LocalSite, ...]:
        return tuple(site for site in self.sites if not site.states)

    @property
    def num_combinations(self) -> int:
        """The number of values that a task's discrete sites can take together."""
        return math.prod(site.states**site.size for site in self.discrete)

    def combinations(self) -> np.ndarray:
        """Return the discrete sites' coordinates, with a row for each combination."""
        states = [site.states for site in self.discrete for _ in range(site.size)]
        return np.indices(states, dtype=float).reshape(len(states), -1).T

    def holding(self, combination: Array | np.ndarray) -> LocalModel:
        """Return the model of the continuous sites, with the discrete ones at these coordinates."""
        edges = np.cumsum([site.size for site in self.discrete])[:-1]
        held = tuple(zip(self.discrete, jnp.split(combination, edges, axis=-1), strict=True))
        return replace(self, sites=self.continuous, held=held)

    def of_one_task(self) -> LocalModel:
        """Return the model of a single task if that can stand for all, and otherwise this one."""
        joint, sites = self.joint, self.traced.sites
        if sites.reads or sites.counts_tasks or joint.ties is not Ties.NONE:
            return self
        single = replace(joint, num_tasks=1, facts=Facts())
        try:
            return replace(self, joint=single, traced=single.trace(self.shared))
        except (AssertionError, IndexError, TypeError, ValueError):
            return self  # it holds arrays of its own, with a row for each task

    def at(self, z: Float[Array, "#tasks size"], standardised: bool = False) -> GivenLocal:
        """Run the prior. If `standardised`, continuous sites have the coordinates of `place`."""
        edges = np.cumsum([site.size for site in self.sites], dtype=int)
        pieces = zip(self.sites, jnp.split(z, edges, axis=1), strict=False)
        point, num_tasks = {}, self.joint.num_tasks
        for local_site, own in (*pieces, *self.held):
            own = jnp.broadcast_to(own, (num_tasks, local_site.size)).reshape(
                num_tasks, *local_site.shape
            )
            point[local_site.name] = jnp.moveaxis(own, 0, local_site.task_axis)

        def value_of(site: Site) -> Array:
            if (name := site["name"]) not in point:
                return self.shared[name]
            if standardised and not site["fn"].is_discrete:
                return place(site["fn"], point[name]).value
            return value_at(site, point[name])

        traced = self.joint.trace_with(value_of, self.shared) if point else self.traced
        log_density, local = jnp.zeros(num_tasks), traced.per_task()
        for name, site in traced.sampled(local=True).items():
            if standardised and not site["fn"].is_discrete:
                continue
            terms = log_density_of(site, point.get(name))
            terms = jnp.moveaxis(terms, traced.sites.task_axes[name], 0)
            log_density += terms.reshape(num_tasks, -1).sum(axis=1)
            # The average of a class's number would mean nothing.
            if type(core_of(site["fn"])) in (dist.CategoricalProbs, dist.CategoricalLogits):
                local[name] = jax.nn.one_hot(local[name], len(states_of(site["fn"])))
        local = {name: jnp.asarray(value, float) for name, value in local.items()}
        return GivenLocal(traced, log_density, local)
