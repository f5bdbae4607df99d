"""What running a model's NumPyro statements gives, and the coordinates of its sites."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree
from numpyro.distributions.transforms import biject_to

from mtl_ppl.families.discrete import states_of
from mtl_ppl.families.mixture import FamilyMixture
from mtl_ppl.families.slots import Slot
from mtl_ppl.priors.parameters import Parameter
from mtl_ppl.priors.sites import Site, SiteHandler, is_variable, tasks_first
from mtl_ppl.support.types import Values


class Ties(Enum):
    """How a custom prior's tasks depend on one another, beyond what its distribution declares."""

    NONE = auto()
    POSITION = auto()  # a task's distribution depends on its place, or on the others' facts
    SITES = auto()  # or on their local sites


class LocalStep(Enum):
    """How the E-step treats what is not normal in a custom prior, in order of choice."""

    ONE_SCALE = "one scale"  # a normal is scaled by one number for each task
    TERMWISE = "termwise"  # each term is normal given local values of its own
    SOURCES = "sources"  # the continuous local sites move the mean linearly
    GENERIC = "generic"  # any discrete sites are summed out, and `Conditional` has the rest


class Shared(NamedTuple):
    """What the shared sites amount to, in standard units."""

    mixture: FamilyMixture
    common: Array
    params: PyTree  # the likelihood's


class Statements(NamedTuple):
    """The outcome of running the NumPyro statements of the prior and the likelihood."""

    shared: Shared
    sites: SiteHandler
    slots: tuple[Slot, ...]
    shifted: Values  # sampled sites that are reported with the shift of `core.zero_mean`


class Traced(NamedTuple):
    """The same, with NumPyro's trace of the statements."""

    shared: Shared
    sites: SiteHandler
    slots: tuple[Slot, ...]
    shifted: Values
    trace: Mapping[str, Site]

    def sampled(self, local: bool) -> dict[str, Site]:
        """Return the sample statements inside the plate over tasks, or those outside it."""
        return {
            name: site
            for name, site in self.trace.items()
            if site["type"] == "sample" and (name in self.sites.task_axes) == local
        }

    def latent(self, local: bool) -> dict[str, Site]:
        return {name: site for name, site in self.sampled(local).items() if not site["is_observed"]}

    def per_task(self) -> Values:
        """Return the values of the sites in the plate, with tasks first."""
        sites = {name: self.trace[name] for name in self.sites.task_axes}
        return {name: tasks_first(site) for name, site in sites.items() if is_variable(site)}


def unconstrained_shape(site: Site) -> tuple[int, ...]:
    shape = site["fn"].shape(site["kwargs"].get("sample_shape", ()))
    if site["fn"].is_discrete:
        return tuple(shape)
    return tuple(biject_to(site["fn"].support).inverse_shape(shape))


def value_at(site: Site, unconstrained: Array) -> Array:
    """Return a site's value at these coordinates. A discrete one counts round its states."""
    if site["fn"].is_discrete:
        states = states_of(site["fn"])
        return states.start + jnp.floor(unconstrained).astype(int) % len(states)
    return biject_to(site["fn"].support)(unconstrained)


def log_density_of(site: Site, unconstrained: Array | None) -> Array:
    """Return a site's log density per batch element, in unconstrained space if it is latent."""
    terms = site["fn"].log_prob(site["value"])
    terms = terms if site["scale"] is None else site["scale"] * terms
    if unconstrained is None or site["fn"].is_discrete or isinstance(site["fn"], Parameter):
        return terms
    jacobian = biject_to(site["fn"].support).log_abs_det_jacobian(unconstrained, site["value"])
    return terms + jnp.sum(jacobian, axis=tuple(range(jnp.ndim(terms), jnp.ndim(jacobian))))
