"""What a custom prior computes from each of its sites. This traces, and computes no number."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jaxtyping import PyTree

from mtl_ppl.core.joint import Joint
from mtl_ppl.core.local_sites import LocalModel
from mtl_ppl.core.task_families import MOST_COMBINATIONS, with_multivariate_t
from mtl_ppl.core.traced import LocalStep, Traced, log_density_of, unconstrained_shape
from mtl_ppl.families.distributions import core_of
from mtl_ppl.families.mixture import component
from mtl_ppl.families.opaque import is_real
from mtl_ppl.families.structure import Structure
from mtl_ppl.priors.parameters import Parameter
from mtl_ppl.priors.sites import Site
from mtl_ppl.support.types import Values


def without_shape(distribution: dist.Distribution) -> dist.Distribution:
    """Return a distribution's core, however its values are arranged."""
    distribution = core_of(distribution)
    steps = distribution.transforms if type(distribution) is dist.TransformedDistribution else ()
    reshaped = steps and all(isinstance(step, dist.transforms.ReshapeTransform) for step in steps)
    return without_shape(distribution.base_dist) if reshaped else distribution


def linear_sites(joint: Joint, traced: Traced) -> list[str]:
    """Find real sites that, together, move only means and locations, and those only linearly."""

    def outputs(local: Values, values: Values) -> tuple[list[Array], list[Array]]:
        again = joint.trace(values, local)
        mixture, params = with_multivariate_t(joint, again), again.shared.params
        moving = [again.shared.common, *(family.mean for family in mixture.families)]
        still = [params, mixture.log_weights, *(replace(f, mean=None) for f in mixture.families)]
        still += [site["fn"] for site in again.sampled(local=True).values()]
        for site in again.sampled(local=False).values():
            distribution = without_shape(site["fn"])
            if "loc" in distribution.arg_constraints:
                moving += [jnp.asarray(x, float) for x in (distribution.loc, site["value"])]
                distribution = [
                    getattr(distribution, key)
                    for key in distribution.arg_constraints
                    if key != "loc"
                ]
            still.append(distribution)
        return moving, jax.tree.leaves(still)

    def slopes(point: tuple[Values, Values]) -> list[Array]:
        local, values = summed | point[0], point[1]
        return _slope(lambda values: outputs(local, values)[0])(values)

    local = _origins(traced.latent(local=True))
    # Each combination of the sites that are summed out is a component, with slopes of its own.
    model = LocalModel.of(joint, traced)
    is_summed = (
        joint.local_step is not LocalStep.TERMWISE and model.num_combinations <= MOST_COMBINATIONS
    )
    summed = {site.name: local.pop(site.name) for site in model.discrete if is_summed}
    found: Values = {}
    for name, site in traced.latent(local=False).items():
        is_apart = site["infer"].get("integrated") or isinstance(site["fn"], Parameter)
        if is_real(site["fn"].support) and not is_apart:
            trial = found | {name: jnp.zeros(unconstrained_shape(site))}
            moves_only_means = is_constant(lambda values: outputs(summed | local, values)[1], trial)
            if moves_only_means and is_constant(slopes, (local, trial)):
                found = trial
    return list(found)


def quadratic_sites(joint: Joint, traced: Traced, linear: list[str]) -> list[str]:
    """Return the linear sites in which the log prior is a parabola, but for Laplace kinks.

    So a normal site counts however it is written, as a random walk or a field on a graph is, unless
    it is the centre of a site that is not normal.
    """
    latent = traced.latent(local=False)
    kinked = [name for name in linear if type(without_shape(latent[name]["fn"])) is dist.Laplace]
    origin = _origins({name: latent[name] for name in linear})

    def log_priors(values: Values) -> Array:
        sites = joint.trace(values).sampled(local=False)
        return jnp.array([log_density_of(sites[x], None).sum() for x in sites if x not in kinked])

    def is_parabola(names: list[str]) -> bool:
        def curvature(values: Values) -> Array:
            own = {name: values[name] for name in names}
            return _slope(_slope(lambda own: log_priors(values | own)))(own)

        return is_constant(curvature, origin)

    proper = [x for x in linear if not is_constant(_slope(latent[x]["fn"].log_prob), origin[x])]
    return proper if is_parabola(proper) else [name for name in proper if is_parabola([name])]


def _slope(function: Callable[[PyTree], PyTree]) -> Callable[[PyTree], PyTree]:
    """Return the function's derivative along a direction in which all of its argument moves."""
    return lambda point: jax.jvp(function, (point,), (jax.tree.map(_ones, point),))[1]


def with_learned_scale(joint: Joint, traced: Traced, linear: list[str]) -> list[str]:
    """Return the user's linear sites whose prior, or whose pull on the means, is learned.

    There are none unless each task has a mean of its own.
    """
    if all(component(family).mean.ndim == 1 for family in traced.shared.mixture.families):
        return []
    latent = traced.latent(local=False)
    others = _origins({name: site for name, site in latent.items() if name not in linear})

    def is_fixed(name: str) -> bool:
        def spread(others: Values) -> PyTree:
            def means_and_pull(value: Array) -> tuple[list[Array], Array]:
                again = joint.trace({name: value}, others)
                pull = _slope(again.trace[name]["fn"].log_prob)(value)
                return [family.mean for family in again.shared.mixture.families], pull

            ones = jnp.ones(unconstrained_shape(latent[name]))
            return jax.jvp(means_and_pull, (ones,), (ones,), has_aux=True)[1:]

        return is_constant(spread, others)

    own = [name for name in linear if name in traced.sites.of_prior - traced.sites.of_parts]
    return [name for name in own if others and not is_fixed(name)]


def has_one_centre(joint: Joint, traced: Traced) -> bool:
    """Whether the prior is one distribution around a mean that its local sites do not move."""
    mixture, local = traced.shared.mixture, _origins(traced.latent(local=True))
    family = component(mixture.families[0])
    if not (
        local and mixture.size == 1 and isinstance(family, Structure) and family.traits.centred
    ):
        return False
    return is_constant(lambda local: joint.trace({}, local).shared.mixture.families[0].mean, local)


def _ones(like: Array) -> Array:
    return jnp.ones(like.shape)  # unlike `ones_like`, this takes nothing from a traced value


def _origins(sites: dict[str, Site]) -> Values:
    return {name: jnp.zeros(unconstrained_shape(site)) for name, site in sites.items()}


def is_constant(function: Callable[[PyTree], PyTree], point: PyTree) -> bool:
    """Return whether nothing that the function returns is computed from its argument."""
    twice = jax.tree.map(lambda value: jnp.stack([value, value]), point)
    try:
        jax.vmap(function, out_axes=None)(twice)
    except ValueError:
        return False
    return True
