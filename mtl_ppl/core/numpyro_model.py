"""The whole model as plain NumPyro statements, for simulation and for NumPyro's own tools."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float, Int, PyTree
from numpyro import handlers
from numpyro.distributions.transforms import biject_to

from mtl_ppl.core import groups
from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.alternatives import ABSENT
from mtl_ppl.data.columns import as_dense
from mtl_ppl.data.table import Grouping, Table
from mtl_ppl.data.units import Units
from mtl_ppl.families.mixture import FamilyMixture, Path, choose, component, over, prefix_of
from mtl_ppl.families.opaque import Opaque
from mtl_ppl.families.structure import Structure
from mtl_ppl.kernels.linalg import transform
from mtl_ppl.priors.mean_sites import MEAN
from mtl_ppl.priors.sites import (
    TASK_PLATE,
    Site,
    any_value,
    is_variable,
    parameter_name,
    tasks_first,
)
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import AnyArray, Values

# A further factor's mean is subtracted from its effects, so these sites of its prior do nothing.
_CANCELLED = (MEAN, parameter_name(MEAN))


class FurtherFactor(NamedTuple):
    """A further grouping factor's prior and its columns, which are in standard units."""

    joint: Joint
    design: Float[AnyArray, "rows terms"]
    level: Int[AnyArray, " rows"]
    held: Float[AnyArray, "levels terms"] | None = None  # fixes the effects, in the data's units

    @classmethod
    def of(cls, joint: Joint, grouping: Grouping, held: AnyArray | None = None) -> "FurtherFactor":
        return cls(joint, joint.units.standard_design(grouping.design), grouping.level, held)


class Observations(NamedTuple):
    """The rows one by one, in the order given. Only the design is in standard units."""

    design: Float[AnyArray, "rows terms"]
    task: Int[AnyArray, " rows"]
    offset: Float[AnyArray, " rows"]
    weights: Float[AnyArray, " rows"]
    trials: Float[AnyArray, " rows"] | None
    # For choices the first three have a value per alternative. See `Alternatives.members`.
    members: Int[AnyArray, "rows alternatives"] | None = None

    @classmethod
    def of(cls, table: Table, units: Units) -> "Observations":
        rows = table.by_alternative()
        return cls(
            design=as_dense(units.standard_design(rows.design_of())),
            task=rows.task,
            offset=rows.offset,
            weights=table.weights,
            trials=table.trials,
            members=table.alternatives and table.alternatives.members(),
        )


def generate(
    joint: Joint,
    further: Mapping[str, FurtherFactor],
    observations: Observations,
    y: AnyArray | None,
    held: AnyArray | None = None,
) -> None:
    """Run the generative model. `held` fixes the coefficients, in the data's units."""
    task, weights = jnp.asarray(observations.task), observations.weights
    members = observations.members
    owner = task if members is None else task[members[:, 0]]
    shared = joint.sample_shared().shared
    mixture, common = shared.mixture, shared.common
    plate, units = numpyro.plate(TASK_PLATE, joint.num_tasks), joint.units.varying(common)
    params = joint.likelihood.sample_local(plate, shared.params, task)
    x, z = jnp.split(observations.design, [len(joint.terms.varying)], axis=1)
    rest = z @ common
    for name, _ in joint.terms.groups:
        own = further[name]
        rest += (own.design * _sample_effects(name, own.joint, own.held)[own.level]).sum(axis=1)

    def response(coef: Array) -> dist.Distribution:
        predictor = joint.units.predictor_to_data((x * coef[task]).sum(axis=1) + rest)
        predictor += observations.offset
        if members is not None:
            predictor = jnp.where(members < 0, ABSENT, predictor[members])
        return joint.likelihood.distribution(predictor, params, observations.trials)

    def log_likelihood(coef: Array) -> Array:
        return jax.ops.segment_sum(weights * response(coef).log_prob(y), owner, joint.num_tasks)

    if held is None:
        coef, local = _sample_tasks(mixture, plate, None if y is None else log_likelihood)
    else:
        coef, local = units.to_standard(jnp.asarray(held)), {}
    _report(plate, local | {"coef": units.to_data(coef)})
    with numpyro.plate("row", len(owner)), handlers.scale(scale=weights):
        numpyro.sample("y", response(coef), obs=y)


@jit
def simulate(
    joint: Joint,
    further: Mapping[str, FurtherFactor],
    observations: Observations,
    held: AnyArray | None,
    keys: Array,
) -> Values:
    """Draw every site and the response, once for each key."""
    model = partial(generate, joint, further, observations, None, held)
    return jax.lax.map(lambda key: _variables(_trace(model, key)), keys)


# This runs once, and optimising it would take far longer than it saves.
@partial(jit, optimise=False)
def draw_from_prior(joint: Joint, keys: Array, further: Sequence[Joint] = ()) -> Values:
    """Draw every site but the response, once for each key. `further` follows `Terms.groups`.

    Raises:
        NotImplementedError: If running the statements forward would not draw from the prior.
    """

    def model() -> None:
        shared = joint.sample_shared().shared
        plate = numpyro.plate(TASK_PLATE, joint.num_tasks)
        joint.likelihood.sample_local(plate, shared.params, jnp.arange(joint.num_tasks))
        coef, local = _sample_tasks(shared.mixture, plate, None)
        _report(plate, local | {"coef": joint.units.varying(shared.common).to_data(coef)})
        for (name, _), own in zip(joint.terms.groups, further, strict=True):
            _sample_effects(name, own, None)

    checked = handlers.substitute(model, substitute_fn=_require_drawable)
    return jax.lax.map(lambda key: _variables(_trace(checked, key)), keys)


class NewTasks(NamedTuple):
    """Draws of tasks that have no rows, in standard units."""

    coef: Float[AnyArray, "draws tasks features"]
    common: Float[AnyArray, "draws common"]
    params: PyTree  # the likelihood's


@jit
def draw_new_tasks(joint: Joint, shared_draws: Values, keys: Array) -> NewTasks:
    """Draw the tasks from their prior, once for each draw of the learned quantities.

    Raises:
        NotImplementedError: If running the statements forward would not draw from the prior.
    """
    shared_sites = {site.name: site for site in analyse(joint).free}

    def draw(values_and_key: tuple[Values, Array]) -> NewTasks:
        values, key = values_and_key
        key, of_sites = jax.random.split(key)
        count = itertools.count()

        def value_of(site: Site) -> Array:
            if (name := site["name"]) in values:
                return values[name]
            if name in shared_sites:  # it has no effect, since its quantity is among the values
                return biject_to(site["fn"].support)(jnp.zeros(shared_sites[name].shape))
            _require_drawable(site)
            shape = site["kwargs"].get("sample_shape", ())
            return site["fn"].sample(jax.random.fold_in(of_sites, next(count)), shape)

        traced = joint.trace_with(value_of, values)
        for site in traced.sampled(local=True).values():
            _require_drawable(site)
        shared = traced.shared
        with (
            handlers.block(),
            handlers.seed(rng_seed=key),
            handlers.substitute(substitute_fn=_require_drawable),
        ):
            plate = numpyro.plate(TASK_PLATE, joint.num_tasks)
            coef, _ = _sample_tasks(shared.mixture, plate, None)
        return NewTasks(coef, shared.common, shared.params)

    return jax.lax.map(draw, (shared_draws, keys))


def _trace(model: Callable[[], None], key: Array) -> Mapping[str, Site]:
    with handlers.block():
        return handlers.trace(handlers.seed(model, key)).get_trace()


def _variables(trace: Mapping[str, Site]) -> Values:
    return {name: tasks_first(site) for name, site in trace.items() if is_variable(site)}


def _require_drawable(site: Site) -> None:
    if site["type"] != "sample":
        return
    if site["is_observed"]:
        raise NotImplementedError(f"the site {site['name']!r} reweights the prior")
    distribution = site["fn"]
    while distribution is not None:
        # `mask(False)` is NumPyro's other way to write a flat prior.
        if isinstance(distribution, dist.ImproperUniform | dist.MaskedDistribution):
            raise NotImplementedError(f"the prior of {site['name']!r} is improper")
        distribution = getattr(distribution, "base_dist", None)


def _report(plate: numpyro.plate, values: Values) -> None:
    with plate:
        for name, value in values.items():
            numpyro.deterministic(name, value)


def _sample_effects(name: str, joint: Joint, held: AnyArray | None) -> Array:
    """Run a further factor's statements under its prefix. Return its effects in standard units."""

    def cancelled(site: Site) -> Array | None:
        return any_value(site) if site["type"] == "sample" and site["name"] in _CANCELLED else None

    with (
        handlers.scope(prefix=groups.prefix_of(name), divider=""),
        handlers.block(hide=list(_CANCELLED)),
        handlers.substitute(substitute_fn=cancelled),
    ):
        shared = joint.sample_shared().shared
        plate = numpyro.plate(TASK_PLATE, joint.num_tasks)
        units = joint.units.varying(shared.common)
        if held is None:
            effects, local = _sample_tasks(shared.mixture, plate, None)
        else:
            effects, local = units.to_standard(jnp.asarray(held)), {}
        _report(plate, local | {"coef": units.to_data(effects)})
    return effects


def _sample_tasks(
    mixture: FamilyMixture, plate: numpyro.plate, log_likelihood: Callable[[Array], Array] | None
) -> tuple[Array, Values]:
    """Return the coefficients, in standard units, and the local quantities."""
    stacks = zip(mixture.families, mixture.paths, strict=True)
    drawn, sources = zip(*(_sample(family, paths, plate) for family, paths in stacks), strict=True)
    candidates = mixture.join(drawn)
    if mixture.size == 1:
        return candidates[0], mixture.local(sources, jnp.zeros((1, plate.size)))
    # The labels are summed out, so that a sampler sees a smooth density. `pick` then draws each
    # one from its posterior, and the factor leaves `pick` uniform.
    fits = jnp.zeros(candidates.shape[:2])
    if log_likelihood is not None:
        fits = jax.vmap(log_likelihood)(candidates)
    log_odds = mixture.log_weights + fits
    with plate:
        chosen = choose(log_odds, numpyro.sample("pick", dist.Uniform()))
        if log_likelihood is not None:
            own = (chosen * fits).sum(axis=0)
            numpyro.factor("labels", jax.nn.logsumexp(log_odds, axis=0) - own)
    return (chosen[..., None] * candidates).sum(axis=0), mixture.local(sources, jnp.log(chosen))


def _sample(
    family: Structure | Opaque, paths: tuple[Path, ...], plate: numpyro.plate
) -> tuple[Array, Values]:
    """Return a stack's coefficients and sources, non-centred. Its components share the sites."""
    first, prefix = component(family), prefix_of(paths[0][: -1 if len(paths) > 1 else None])

    def site(name: str, distribution: dist.Distribution) -> Array:
        if distribution.event_shape[-1] == 0:
            return jnp.zeros((plate.size, 0))
        if distribution.event_dim == 2:
            return numpyro.sample(prefix + name, distribution)
        with plate:
            return numpyro.sample(prefix + name, distribution)

    if isinstance(first, Opaque):
        return first.given(site("coef_raw", first.distribution)).mean[None], {}
    if first.sources is not None:
        innovations = site("sources_raw", first.sources.innovation(first.basis.shape[-1]))
    standard_normal = site("coef_raw", dist.Normal().expand([first.factor.shape[-1]]).to_event(1))

    def draw(one: Structure) -> tuple[Array, Values]:
        noise = transform(one.factor, standard_normal)
        if one.sources is None:
            return one.mean + noise, {}
        sources = one.sources.from_innovations(innovations)
        return one.given(sources).mean + noise, one.shown(sources)

    return over(draw, family)
