"""The mean of the learned distribution of tasks, which a fit reports as `population`.

Where the prior has a mean for each task, those are averaged. Shared effects that set some tasks
apart from others, such as those of batches, count at their prior mean, as they do in lme4.

Where the prior's mean has no formula, the fitted tasks estimate it, as any sample does.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.sparse.linalg import cg
from jaxtyping import Float

from mtl_ppl.core.analysis import ModelTraits, analyse
from mtl_ppl.core.joint import Evaluation, Joint
from mtl_ppl.core.traced import unconstrained_shape, value_at
from mtl_ppl.families.distributions import core_of
from mtl_ppl.families.mixture import FamilyMixture
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.sites import Site
from mtl_ppl.support.types import Values


def component_means(
    joint: Joint, values: Values, hyperprior: bool = True
) -> Float[Array, "components features"]:
    """Return each component's mean, for a prior that `learns_average`.

    Without `hyperprior`, effects that are not normal have no prior, and count as they were fitted.
    """
    if effects := analyse(joint).names("scaled" if hyperprior else "effect"):
        values = _with_effects_centred(joint, values, effects)
    mixture = joint.shared_at(values).mixture
    means, log_weights = jnp.broadcast_arrays(
        _means_by_task(mixture), jnp.maximum(mixture.log_weights, -700.0)[:, :, None]
    )
    return (jax.nn.softmax(log_weights, axis=1) * means).sum(axis=1)


def learned_average(joint: Joint, evaluation: Evaluation) -> Float[Array, " features"]:
    """Return the `component_means`, averaged by the prior's weights."""
    weights = jax.nn.softmax(evaluation.shared.mixture.log_weights, axis=0).mean(axis=1)
    return weights @ component_means(joint, evaluation.values)


def averages_a_sample(traits: ModelTraits, prior: Prior) -> bool:
    """Whether the population is estimated by the fitted tasks, and they are a sample from it.

    Tasks in time are no sample. Nor is there a learned mean if the slopes are drawn toward zero.
    """
    return not (traits.learns_average or traits.coupled) and prior.learns_slopes


def _means_by_task(mixture: FamilyMixture) -> Float[Array, "components tasks features"]:
    """Return the means. The axis of tasks has length 1 if no mean differs by task."""
    means = [x.mean if x.mean.ndim == 3 else x.mean[:, None] for x in mixture.families]
    num_tasks = max(mean.shape[1] for mean in means)
    return mixture.join([jnp.repeat(x, num_tasks // x.shape[1], axis=1) for x in means])


def _with_effects_centred(joint: Joint, values: Values, effects: tuple[str, ...]) -> Values:
    def means_at(name: str, value: Array) -> Array:
        return _means_by_task(joint.shared_at(values | {name: value}).mixture)

    def moves_all_alike(name: str) -> Array:
        origin = jnp.zeros(jnp.shape(values[name]))
        direction = np.sin(1.0 + np.arange(origin.size)).reshape(origin.shape)
        _, moved = jax.jvp(partial(means_at, name), (origin,), (direction,))
        return jnp.ptp(moved, axis=1).max() < 1e-9 * jnp.abs(moved).max()

    is_kept = {name: moves_all_alike(name) for name in effects}

    def value_of(site: Site) -> Array:
        if (name := site["name"]) in effects:
            return jnp.where(is_kept[name], values[name], _centre(site))
        if name in values:
            return jnp.asarray(values[name])
        return value_at(site, jnp.zeros(unconstrained_shape(site)))

    trace = joint.trace_with(value_of, values).trace
    return values | {name: trace[name]["value"] for name in effects}


def _centre(site: Site) -> Array:
    """Return a site's prior mean, or its peak if it has none or NumPyro knows none."""
    distribution = site["fn"]
    try:
        mean = distribution.mean
    except NotImplementedError:
        slope_at = jax.grad(lambda value: distribution.log_prob(value).sum())
        slope, times_hessian = jax.linearize(slope_at, jnp.zeros(unconstrained_shape(site)))
        return cg(lambda step: -times_hessian(step), slope, tol=1e-10)[0]  # exact for a normal
    return jnp.where(jnp.isfinite(mean), mean, getattr(core_of(distribution), "loc", 0.0))
