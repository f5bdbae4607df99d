"""A prior and a likelihood bound to the sizes and units of some tasks.

This is the only place where their NumPyro statements run. `Model.__call__` runs them under the
user's handlers and the engines run them under `evaluate`, so all fit the same model.
"""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions.transforms import biject_to

from mtl_ppl.core import zero_mean
from mtl_ppl.core.task_families import families_of
from mtl_ppl.core.traced import (
    LocalStep,
    Shared,
    Statements,
    Ties,
    Traced,
    log_density_of,
    unconstrained_shape,
    value_at,
)
from mtl_ppl.data.context import Facts
from mtl_ppl.data.table import Terms
from mtl_ppl.data.units import Units
from mtl_ppl.families.recognise import recognise
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.linear_prior import LinearPrior, common_distribution
from mtl_ppl.priors.mean_sites import MeanSites
from mtl_ppl.priors.parameters import Parameters
from mtl_ppl.priors.sites import Override, Site, SiteHandler, require_outside_scan
from mtl_ppl.priors.space import Space
from mtl_ppl.runtime.postponed import PostponedCheck
from mtl_ppl.runtime.tracing import without_validation
from mtl_ppl.support.messages import listing
from mtl_ppl.support.refusals import no_coefficients
from mtl_ppl.support.types import AnyArray, Values

_RESERVED = frozenset(
    {"coef", "coef_raw", "sources_raw", "pick", "y", "common", "membership"}
    | {"task", "row", "feature", "chain", "draw"}
)


class Evaluation(NamedTuple):
    """The shared part of the model at one point."""

    shared: Shared
    log_priors: Values  # of each site, in unconstrained space, Jacobian included
    values: Values  # of the free sites, and of any learned quantities that were given
    unconstrained: Values  # of the free sites, in unconstrained space
    reported: Values  # the quantities that users see, in the data's units
    per_task: Values  # those in the plate over tasks that the shared sites determine
    distributions: dict[str, dist.Distribution]  # of the free sites

    def log_prior(self, without: tuple[str, ...] = ()) -> Array:
        return sum((x for name, x in self.log_priors.items() if name not in without), jnp.zeros(()))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Joint:
    """A pytree whose leaves are the numbers, so new data of the same shape never retraces."""

    prior: Prior = field(metadata={"static": True})
    likelihood: BaseLikelihood = field(metadata={"static": True})
    terms: Terms = field(metadata={"static": True})
    num_tasks: int = field(metadata={"static": True})
    covariate_names: tuple[Hashable, ...] | None = field(metadata={"static": True})
    facts: Facts
    units: Units
    overrides: dict[str, Override]
    # None gives each common coefficient, and each of the mean's, an independent prior.
    linear_prior: LinearPrior | None = None
    # Whether the default prior of the mean's slopes has a learned scale; see `data.many_terms`.
    many_terms: bool = field(default=False, metadata={"static": True})
    ties: Ties = field(default=Ties.NONE, metadata={"static": True})
    local_step: LocalStep = field(default=LocalStep.GENERIC, metadata={"static": True})
    # The number of sticks that each Dirichlet process has grown to, by the name of its site.
    truncations: tuple[tuple[str, int], ...] = field(default=(), metadata={"static": True})
    # That a loaded model's functions are the fitted ones. It runs when the joint is given to JAX.
    postponed: PostponedCheck | None = None

    def of_block(self, num_tasks: int) -> "Joint":
        """Return the model of so many exchangeable tasks, which any data of this shape share.

        It lacks the terms' names, unless the prior may read them.
        """
        terms = self.terms
        if not (self.prior.is_custom or terms.mapped):
            varying, common = tuple(range(len(terms.varying))), tuple(terms.common_places)
            terms = replace(terms, varying=varying, common=common, display_order=())
        return replace(self, num_tasks=num_tasks, terms=terms, facts=Facts())

    def space(
        self,
        common: AnyArray,
        sites: SiteHandler | None = None,
        mean_sites: MeanSites | None = None,
    ) -> Space:
        """Return what the prior is told, given the common coefficients."""
        return Space(
            num_tasks=self.num_tasks,
            features=self.terms.varying,
            intercepts=self.terms.intercepts,
            bars=self.terms.bars,
            covariate_names=self.covariate_names,
            facts=self.facts,
            units=self.units.varying(common),
            mean_prior=self.linear_prior and self.linear_prior.mean,
            many_terms=self.many_terms,
            common=common,
            slope_unit=self.units.slope,
            sites=sites or SiteHandler({}),
            mean_sites=mean_sites or MeanSites(self.terms.zero_mean),
        )

    def _run_prior(self, space: Space, common: AnyArray) -> dist.Distribution:
        def rehearse() -> None:
            sites = SiteHandler({}, truncations=dict(self.truncations))
            with sites:
                self.prior(self.space(common, sites))

        with Parameters(rehearse):
            return self.prior(space)

    def call_prior(self, common: AnyArray) -> dist.Distribution:
        """Run the prior's statements alone, and return its distribution in the data's units."""
        sites = SiteHandler(self.overrides, truncations=dict(self.truncations))
        mean_sites = MeanSites(self.terms.zero_mean)
        with mean_sites, sites:
            distribution = self._run_prior(self.space(common, sites, mean_sites), common)
        if not self.terms.zero_mean:
            return distribution
        called = zero_mean.Called(self.prior, distribution, sites, mean_sites)
        centred = zero_mean.centred(called, self.terms, self.units, common)
        return zero_mean.shifted(distribution, centred.shift)

    def sample_shared(self, parameters: Values | None = None) -> Statements:
        """Run the NumPyro statements of the prior, and of every other shared site.

        Any learned quantity in `parameters` takes the place of the sites that it is built from.
        """
        given = sorted(self.overrides.keys() & {"mean", "covariance"})
        if self.terms.mapped and given:
            raise no_coefficients(f"{listing(given)} cannot be given")
        sites = SiteHandler(self.overrides, parameters, dict(self.truncations))
        mean_sites = MeanSites(self.terms.zero_mean)
        mean_sites.names |= {"common"} - self.overrides.keys()
        with mean_sites, sites:
            common = jnp.zeros(0)
            if self.terms.common:
                units = self.units.common(len(self.terms.varying))
                distribution = common_distribution(self.linear_prior, len(self.terms.common))
                common = sites.coefficients("common", ("common_term",), units, distribution)
            space, before = self.space(common, sites, mean_sites), set(sites.dims)
            sites.reserved |= _RESERVED
            with nullcontext() if self.prior.is_custom else without_validation():
                distribution = self._run_prior(space, common)
            sites.of_prior = sites.dims.keys() - before
            params = self.likelihood.sample_shared(self.units.noise)
        if unknown := sorted(self.overrides.keys() - sites.replaceable):
            names = [name for name in sites.dims if name in sites.replaceable]
            raise ValueError(
                f"This model has no site {listing(unknown)} that can be replaced. Those that can: "
                f"{listing(names, 20)}."
            )
        if not self.terms.zero_mean:
            recognised = recognise(distribution, self.units.varying(common))
            shared = Shared(recognised.mixture, common, params)
            return Statements(shared, sites, recognised.slots, shifted={})

        called = zero_mean.Called(self.prior, distribution, sites, mean_sites)
        centred = zero_mean.centred(called, self.terms, self.units, common)
        if "common" not in self.overrides:
            common += centred.common_shift
        gain = self.units.common(len(self.terms.varying)).gain
        shifted = mean_sites.report(centred.shift, gain * centred.common_shift)
        shared = Shared(centred.recognised.mixture, common, params)
        return Statements(shared, sites, centred.recognised.slots, shifted)

    def trace(self, values: Values, unconstrained: Values | None = None) -> Traced:
        """Set each site from `unconstrained`, else `values`, else unconstrained zero."""
        unconstrained = unconstrained or {}

        def value_of(site: Site) -> Array:
            name = site["name"]
            if name in values and name not in unconstrained:
                return jnp.asarray(values[name])
            origin = jnp.zeros(unconstrained_shape(site))
            return value_at(site, unconstrained.get(name, origin))

        return self.trace_with(value_of, values)

    def trace_with(
        self, value_of: Callable[[Site], Array], parameters: Values | None = None
    ) -> Traced:
        """Run the statements out of sight of the user's handlers, with a value for each site."""

        def substitute(site: Site) -> Array | None:
            if site["type"] != "sample" or site["is_observed"]:
                return None
            require_outside_scan(site)
            return value_of(site)

        with (
            handlers.block(),
            handlers.trace() as trace,
            handlers.substitute(substitute_fn=substitute),
        ):
            statements = self.sample_shared(parameters)
        return Traced(
            statements.shared, statements.sites, statements.slots, statements.shifted, trace
        )

    def shared_at(self, values: Values, unconstrained: Values | None = None) -> Shared:
        """Return `evaluate(...).shared`, without the time that tracing the densities takes."""
        return self._shared(self.trace(values, unconstrained))

    def evaluate(self, values: Values, unconstrained: Values | None = None) -> Evaluation:
        """Return the model at these shared sites, with a family for whatever is local."""
        unconstrained = unconstrained or {}
        traced = self.trace(values, unconstrained)
        latent, sites = traced.latent(local=False), traced.sites
        free = {name: site["value"] for name, site in latent.items()}
        inverse = {
            name: unconstrained.get(name, biject_to(site["fn"].support).inv(free[name]))
            for name, site in latent.items()
        }
        log_priors = {
            name: log_density_of(site, inverse.get(name)).sum()
            for name, site in traced.sampled(local=False).items()
        }
        shown = [name for name in sites.dims if name not in sites.ingredients]
        return Evaluation(
            shared=self._shared(traced),
            log_priors=log_priors,
            values=free | sites.learned,
            unconstrained=inverse,
            reported={name: traced.trace[name]["value"] for name in shown} | traced.shifted,
            per_task={} if traced.sampled(local=True) else traced.per_task(),
            distributions={name: site["fn"] for name, site in latent.items()},
        )

    def _shared(self, traced: Traced) -> Shared:
        return traced.shared._replace(mixture=families_of(self, traced))
