"""What is known of a model before any number is. Finding it out traces, and compiles nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from mtl_ppl.core.dependence import (
    has_one_centre,
    linear_sites,
    quadratic_sites,
    with_learned_scale,
    without_shape,
)
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.local_sites import LocalModel
from mtl_ppl.core.placement import Watched, placements
from mtl_ppl.core.traced import Ties, Traced, unconstrained_shape, value_at
from mtl_ppl.data.columns import Floats
from mtl_ppl.families.conditional import Conditional
from mtl_ppl.families.coordinates import is_laplace
from mtl_ppl.families.mixture import Path, component
from mtl_ppl.families.opaque import is_positive, is_real
from mtl_ppl.families.slots import Placement
from mtl_ppl.priors.parameters import Parameter
from mtl_ppl.priors.part import Part
from mtl_ppl.priors.sites import Dims, Site
from mtl_ppl.runtime import cache
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.runtime.shapes import on_shapes
from mtl_ppl.runtime.tracing import tracing, without_validation
from mtl_ppl.support.types import AnyArray, Values

_SOLVABLE = (dist.LowRankMultivariateNormal, dist.Normal, dist.MultivariateNormal, dist.Laplace)
# These are normal in unconstrained space.
_SCATTERED = (dist.LogNormal, dist.ZeroSumNormal)
# The number of tasks at which a model is traced, if that number changes nothing.
ANY_TASKS = 16
_BYTES_PER_KEY = 20_000


class FreeSite(NamedTuple):
    """A shared site that is learned."""

    name: str
    shape: tuple[int, ...]  # in unconstrained space
    of_prior: bool = False  # and not of the likelihood, or the common coefficients
    linear: bool = False  # it moves only means and common coefficients, and those linearly
    solvable: bool = False  # linear, and its prior is normal or Laplace
    kinked: bool = False  # solvable, and Laplace
    integrated: bool = False  # it holds a Dirichlet process's atoms, which EM integrates out
    sticks: bool = False  # it holds that process's stick fractions
    laplace: bool = False  # in any role, and under any transform
    positive: bool = False  # so its coordinates are logarithms
    scattered: bool = False  # its coordinates lie around a centre, and a scale can stretch them
    scaled: bool = False  # linear, with a learned scale
    effect: bool = False  # scaled, normal and solvable, so that even ML integrates it out
    parameter: bool = False  # it has no prior, so every engine holds it at EM's estimate


@dataclass(frozen=True)
class ModelTraits:
    """What a finished fit needs to know of its model, without running the prior's function."""

    dims: tuple[tuple[str, Dims], ...]
    reads: frozenset[str]  # the facts of the tasks that the prior asks for
    components: int
    copies: int  # of each task's matrices that are alive at once
    generic: bool  # some component has no kernel of its own
    exact: bool  # every component is Gaussian
    by_task: bool  # the distribution, or the weights, may differ from task to task
    coupled: bool  # a task's posterior depends on other tasks' rows, or on their number
    paddable: bool  # tasks with no rows may be added without changing the others
    extends: bool  # to new tasks
    learns_average: bool  # the prior's mean is learned, and the tasks scatter around it
    has_atoms: bool  # of a Dirichlet process, which EM integrates out


@dataclass(frozen=True)
class ModelAnalysis(ModelTraits):
    """The traits, and what the engines need to know besides."""

    free: tuple[FreeSite, ...]
    fixed: tuple[tuple[str, tuple[int, ...]], ...]  # the sites that `priors=` fixes, with shapes
    parts: tuple[tuple[Part, Placement], ...]
    paths: tuple[Path, ...]  # to each component
    exchangeable: bool  # any of the tasks have the same model in any order, and without the others
    has_local: bool  # the prior has sample statements in the plate over tasks
    combinations: int  # of a task's discrete local sites
    one_mean: bool  # the components differ, if at all, only in how the tasks scatter

    @property
    def discrete(self) -> bool:
        return self.combinations > 1

    @property
    def traits(self) -> ModelTraits:
        return ModelTraits(**{own.name: getattr(self, own.name) for own in fields(ModelTraits)})

    def sites(self, mark: str) -> tuple[FreeSite, ...]:
        return tuple(site for site in self.free if getattr(site, mark))

    def names(self, mark: str) -> tuple[str, ...]:
        return tuple(site.name for site in self.sites(mark))


def flatten(unconstrained: Values, sites: tuple[FreeSite, ...]) -> Array:
    """Join the sites' values into a vector, with zeros for those not given."""
    parts = [jnp.ravel(unconstrained.get(site.name, jnp.zeros(site.shape))) for site in sites]
    return jnp.concatenate([jnp.zeros(0), *parts])


def unflatten(point: Array | Floats, sites: tuple[FreeSite, ...]) -> Values:
    """Cut a vector into the sites' values."""
    values, start = {}, 0
    for site in sites:
        end = start + math.prod(site.shape)
        values[site.name], start = point[start:end].reshape(site.shape), end
    return values


def size_of(sites: tuple[FreeSite, ...]) -> int:
    return sum(math.prod(site.shape) for site in sites)


def coordinates_where(sites: tuple[FreeSite, ...], holds: Callable[[FreeSite], bool]) -> np.ndarray:
    """Return whether each entry of the sites' vector belongs to a site of which this holds."""
    sizes = [math.prod(site.shape) for site in sites]
    return np.repeat([holds(site) for site in sites], sizes).astype(bool)


def is_exchangeable(joint: Joint) -> bool:
    """Whether any of the tasks have the same model in any order, and without the others."""
    return analyse(joint).exchangeable


def analyse(joint: Joint) -> ModelAnalysis:
    """Describe the model. This traces it once per shape."""
    leaves, structure = jax.tree.flatten(joint)
    shapes = tuple(map(np.shape, leaves))

    def build() -> cache.Sized[ModelAnalysis]:
        return cache.Sized(_of_any_tasks(joint) or on_shapes(_examined, joint), _BYTES_PER_KEY)

    return cache.CACHE.get((analyse, structure, shapes), build, tracing)


def _of_any_tasks(joint: Joint) -> ModelAnalysis | None:
    """Return the analysis, if it is the same for any number of tasks and any names of terms."""
    if joint.prior.reads_time or joint.overrides or joint.terms.zero_mean or joint.terms.mapped:
        return None
    analysis = on_shapes(_examined, joint.of_block(ANY_TASKS))
    return analysis if analysis.exchangeable else None


def _examined(shapes: Joint) -> cache.Sized[ModelAnalysis]:
    found = []

    def run(joint: Joint) -> Watched:
        traced = joint.trace({})
        found.append((traced, _analysis(joint, traced)))
        return Watched.of(traced)

    graph, watched = jax.make_jaxpr(run, return_shape=True)(shapes)
    ((traced, analysis),) = found
    nodes = jax.tree.unflatten(jax.tree.structure(watched), map(id, graph.outvars))
    analysis = replace(analysis, parts=placements(traced, nodes, graph.eqns))
    return cache.Sized(analysis, cache.BYTES_PER_TRACED_OPERATION * cache.num_operations(graph))


def _analysis(joint: Joint, traced: Traced) -> ModelAnalysis:
    """Return all but the parts' places, which are known only when the trace has ended."""
    mixture = joint.shared_at({}).mixture
    families = [component(family) for family in mixture.families]
    traits = [family.traits for family in families]
    generic = any(isinstance(family, Conditional) for family in families)
    has_local = bool(traced.sampled(local=True))
    latent = traced.latent(local=False)
    linear = [name for name, site in latent.items() if site["infer"].get("linear")]
    quadratic = [name for name in linear if type(without_shape(latent[name]["fn"])) in _SOLVABLE]
    any_number, scaled = True, []
    if joint.prior.is_custom:
        any_number = _takes_another_task(joint, traced)
        linear = linear_sites(joint, traced)
        with without_validation():  # which makes a density depend on whether its value is finite
            quadratic = quadratic_sites(joint, traced, linear)
            scaled = with_learned_scale(joint, traced, linear)

    free = []
    for name, site in latent.items():
        marks, kind = site["infer"], type(without_shape(site["fn"]))
        integrated = marks.get("integrated", False) and not has_local
        is_linear = name in linear and not integrated
        solvable = is_linear and not generic and name in quadratic
        shape = unconstrained_shape(site)
        free.append(
            FreeSite(
                name,
                shape,
                of_prior=name in traced.sites.of_prior,
                linear=is_linear,
                solvable=solvable,
                kinked=solvable and kind is dist.Laplace,
                integrated=integrated,
                sticks=marks.get("sticks", False),
                laplace=is_laplace(site["fn"], shape),
                positive=is_positive(site["fn"].support),
                scattered=is_real(site["fn"].support) or kind in _SCATTERED,
                scaled=name in scaled,
                effect=solvable and kind is not dist.Laplace and name in scaled,
                parameter=isinstance(site["fn"], Parameter),
            )
        )

    coupled, paths = any(t.coupled for t in traits), mixture.paths
    separable = any_number and joint.ties is Ties.NONE
    has_mean = any(name.rpartition(".")[2] == "mean" for name in traced.sites.dims)
    if joint.prior.is_custom:
        has_mean |= any(name not in ("common", "common_std") for name in linear)
    paddable = separable and all(t.paddable for t in traits)
    fixed = [name for name in joint.overrides if name not in latent]
    return ModelAnalysis(
        free=tuple(free),
        fixed=tuple((name, jnp.shape(traced.trace[name]["value"])) for name in fixed),
        parts=(),
        paths=tuple(path for stack in paths for path in stack),
        exchangeable=paddable and not (coupled or traced.sites.reads or traced.sites.counts_tasks),
        has_local=has_local,
        combinations=LocalModel.of(joint, traced).num_combinations,
        one_mean=len(mixture.families) == len(mixture.families[0].mean) == 1
        and not any(site.integrated for site in free),
        has_atoms=any(site.integrated for site in free),
        dims=tuple(traced.sites.dims.items()),
        reads=frozenset(traced.sites.reads),
        components=sum(map(len, paths)),
        copies=max(sum(map(len, paths)), sum(t.copies for t in traits) // 4),
        generic=generic,
        exact=all(t.exact for t in traits),
        by_task=generic
        or has_local
        or mixture.log_weights.shape[1] > 1
        or any(t.by_task for t in traits),
        coupled=coupled or not separable,
        paddable=paddable,
        extends=any_number and not (coupled and generic),
        learns_average=has_mean
        and (all(t.centred for t in traits) or has_one_centre(joint, traced)),
    )


def _takes_another_task(joint: Joint, traced: Traced) -> bool:
    """Return whether the prior runs on one more task, and refuse shared sites that grow then."""

    def longer(values: AnyArray) -> Array:
        return jnp.concatenate([values, values[-1:]])

    facts = jax.tree.map(lambda x: longer(x) if x.ndim else x, joint.facts)
    larger = replace(joint, num_tasks=joint.num_tasks + 1, facts=facts)
    shapes: dict[str, tuple[int, ...]] = {}

    def note(site: Site) -> Array:
        shapes[site["name"]] = site["fn"].shape(site["kwargs"].get("sample_shape", ()))
        return value_at(site, jnp.zeros(unconstrained_shape(site)))

    try:
        trace = larger.trace_with(note).trace
        shapes |= {name: jnp.shape(trace[name]["value"]) for name in traced.sites.dims}
        runs = True
    except (AssertionError, IndexError, TypeError, ValueError):
        runs = False  # it holds arrays of its own, with a row for each fitted task
    for name in traced.sites.dims:
        shape = jnp.shape(traced.trace[name]["value"])
        if shapes.get(name, shape) != shape:
            raise ValueError(
                f"The site {name!r} has a value for each task, but is outside space.plate. Put it "
                "under `with space.plate:`, with the shape of one task's value."
            )
    return runs


def check_overrides(joint: Joint) -> None:
    """Refuse a fixed value or a distribution that leaves its site's support."""
    for name, valid in (_overrides_in_support(joint) if joint.overrides else {}).items():
        if not valid:
            raise ValueError(
                f"What was given for {name!r} goes outside the values it can take: a scale "
                "is positive, cutpoints increase, and a covariance is symmetric and positive "
                "semidefinite."
            )


@jit
def _overrides_in_support(joint: Joint) -> dict[str, Array]:
    """Test each override at two points far apart in unconstrained space."""
    valid = dict.fromkeys(joint.overrides, jnp.array(True))
    for probe in (-3.0, 3.0):
        point = {site.name: jnp.full(site.shape, probe) for site in analyse(joint).free}
        traced = joint.trace({}, point)
        for name, support in traced.sites.supports.items():
            valid[name] &= support(traced.trace[name]["value"]).all()
    return valid
