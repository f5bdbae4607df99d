"""A prior and a likelihood bound to the sizes and units of some tasks.

This is the only place where their NumPyro statements run. `Model.__call__` runs them under the
user's handlers and the engines run them under `evaluate`, so all fit the same model.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions.transforms import biject_to

from mtl_ppl.data.table import Table, Terms
from mtl_ppl.data.units import Units
from mtl_ppl.families.gaussian import GaussianFamily
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.messages import listing
from mtl_ppl.prior import Prior, Values
from mtl_ppl.sites import Dims, Sites
from mtl_ppl.space import Space


class Shared(NamedTuple):
    """What the shared sites amount to, in standard units."""

    family: GaussianFamily
    common: Array
    params: Any  # the likelihood's

    @property
    def linear(self) -> Array:
        """γ, the quantities that enter every predictor linearly."""
        return jnp.concatenate([self.family.mean, self.common])


class Evaluation(NamedTuple):
    """The shared part of the model at one point."""

    shared: Shared
    log_prior: Array  # in unconstrained space, Jacobian included
    values: Values  # of the free sites
    unconstrained: Values  # the same, in unconstrained space
    reported: Values  # the quantities that users see, in the data's units


class Observations(NamedTuple):
    """The rows one by one, in the order given. Only the design is in standard units."""

    design: Any
    task: Any
    offset: Any
    weights: Any

    @classmethod
    def of(cls, table: Table, units: Units) -> "Observations":
        design = units.standard_design(table.design_of())
        return cls(design, table.task, table.offset, table.weights)


class FreeSite(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in unconstrained space
    linear: bool
    normal: bool


@jax.tree_util.register_static
@dataclass(frozen=True)
class Outline:
    """What is known of a model before any number is."""

    free: tuple[FreeSite, ...]
    dims: tuple[tuple[str, Dims], ...]
    rank: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Joint:
    """A pytree whose leaves are the numbers, so new data of the same shape never retraces."""

    prior: Prior = field(metadata={"static": True})
    likelihood: BaseLikelihood = field(metadata={"static": True})
    terms: Terms = field(metadata={"static": True})
    num_tasks: int = field(metadata={"static": True})
    units: Units
    overrides: dict[str, Any]

    def space(self, common: Any, sites: Sites | None = None) -> Space:
        """Return what the prior is told, given the common coefficients."""
        features, intercept = self.terms.varying, self.terms.varying_intercept
        units = self.units.varying(common)
        return Space(self.num_tasks, features, intercept, units, sites or Sites({}))

    def sample_shared(self) -> tuple[Shared, Sites]:
        """Run the NumPyro statements of every shared site."""
        sites = Sites(self.overrides)
        with sites:
            common = jnp.zeros(0)
            if self.terms.common:
                units = self.units.common(len(self.terms.varying))
                common = sites.coefficients("common", "common_term", units)
            in_data_units = self.prior(self.space(common, sites))
            params = self.likelihood.sample_shared(self.units.response)
        if unknown := sorted(self.overrides.keys() - sites.dims.keys()):
            raise ValueError(
                f"This model has no site {listing(unknown)}. Its sites: {listing(sites.dims, 20)}."
            )
        return Shared(GaussianFamily.of(in_data_units.base_dist), common, params), sites

    def generate(self, observations: Observations, y: Any, held: Any = None) -> None:
        """Run the whole generative model. `held` fixes the coefficients, in the data's units."""
        design, task, offset, weights = observations
        (family, common, params), _ = self.sample_shared()
        plate, units = numpyro.plate("task", self.num_tasks), self.units.varying(common)
        coef = family.sample(plate) if held is None else units.to_standard(held)
        with plate:
            numpyro.deterministic("coef", units.to_data(coef))
        x, z = jnp.split(design, [len(self.terms.varying)], axis=1)
        predictor = self.units.predictor_to_data((x * coef[task]).sum(axis=1) + z @ common)
        with numpyro.plate("row", len(task)), handlers.scale(scale=weights):
            numpyro.sample("y", self.likelihood.distribution(predictor + offset, params), obs=y)

    def evaluate(self, values: Values, unconstrained: Values | None = None) -> Evaluation:
        """Set each free site from `unconstrained`, else `values`, else unconstrained zero."""
        shared, sites, trace = self._trace(values, unconstrained or {})
        log_prior, free, inverse = jnp.zeros(()), {}, {}
        for name, site in _free(trace).items():
            free[name], transform = site["value"], biject_to(site["fn"].support)
            inverse[name] = (unconstrained or {}).get(name, transform.inv(free[name]))
            log_prior += site["fn"].log_prob(free[name]).sum()
            log_prior += jnp.sum(transform.log_abs_det_jacobian(inverse[name], free[name]))
        shown = [name for name in sites.dims if name not in sites.ingredients]
        return Evaluation(shared, log_prior, free, inverse, {n: trace[n]["value"] for n in shown})

    def outline(self) -> Outline:
        """Describe the sites. This traces the model once per shape, and compiles nothing."""
        return _outline.eval_shape(self)

    def check_overrides(self) -> None:
        """Refuse a fixed value or a distribution that leaves its site's support."""
        for name, valid in (_overrides_in_support(self) if self.overrides else {}).items():
            if not valid:
                raise ValueError(
                    f"What was given for {name!r} goes outside the values it can take: a scale "
                    "is positive, and a covariance symmetric and positive semidefinite."
                )

    def _trace(self, values: Values, unconstrained: Values) -> tuple[Shared, Sites, Any]:
        def value_of(site: Mapping[str, Any]) -> Any:
            name = site["name"]
            if site["type"] != "sample":
                return None
            if name in values and name not in unconstrained:
                return jnp.asarray(values[name])
            transform = biject_to(site["fn"].support)
            origin = jnp.zeros(transform.inverse_shape(site["fn"].shape()))
            return transform(unconstrained.get(name, origin))

        with (
            handlers.block(),
            handlers.trace() as trace,
            handlers.substitute(substitute_fn=value_of),
        ):
            shared, sites = self.sample_shared()
        return shared, sites, trace


def _free(trace: Mapping[str, Any]) -> dict[str, Any]:
    return {name: site for name, site in trace.items() if site["type"] == "sample"}


def _is_normal(law: dist.Distribution) -> bool:
    while isinstance(law, dist.Independent | dist.ExpandedDistribution):
        law = law.base_dist
    return type(law) in (dist.Normal, dist.MultivariateNormal)


@jax.jit
def _outline(joint: Joint) -> Outline:
    shared, sites, trace = joint._trace({}, {})
    free = tuple(
        FreeSite(
            name,
            tuple(biject_to(site["fn"].support).inverse_shape(site["fn"].shape())),
            site["infer"].get("linear", False),
            _is_normal(site["fn"]),
        )
        for name, site in _free(trace).items()
    )
    return Outline(free, tuple(sites.dims.items()), shared.family.rank)


@jax.jit
def _overrides_in_support(joint: Joint) -> dict[str, Array]:
    """Test each override at two points far apart in unconstrained space."""
    valid = dict.fromkeys(joint.overrides, jnp.array(True))
    for probe in (-3.0, 3.0):
        point = {site.name: jnp.full(site.shape, probe) for site in joint.outline().free}
        _, sites, trace = joint._trace({}, point)
        for name, support in sites.supports.items():
            valid[name] &= support(trace[name]["value"]).all()
    return valid
