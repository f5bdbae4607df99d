"""The distribution of the coefficients of levels that a fit has not seen.

It is the prior given the known levels, which matter only if the prior ties levels together. The
E-step finds it, with each known level's coefficients taken as a very precise observation.
"""

from contextlib import suppress
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from mtl_ppl.core.analysis import ModelTraits, analyse, flatten, unflatten
from mtl_ppl.core.draws import pick
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.numpyro_model import draw_new_tasks
from mtl_ppl.data.labels import Indices
from mtl_ppl.families.base import EStepInputs, Family
from mtl_ppl.families.mixture import choose
from mtl_ppl.families.sources import ComponentState
from mtl_ppl.kernels.potential import Gram, Potential, TaskGram
from mtl_ppl.posteriors.base import in_double, random_keys
from mtl_ppl.posteriors.new_tasks import is_drawn
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.solvers.grouped.components import Components
from mtl_ppl.support.types import AnyArray, Values

_PRECISION = 1e9  # of a known level's coefficients, in standard units
_MOST_MEMBERS, _DRAWS = 4096, 2000


class NewLevels(NamedTuple):
    """A mixture for each new level. Its members refine the posterior's components."""

    source: Indices  # each member's component
    log_weights: Float[np.ndarray, "members levels"]  # with the component's weight included
    mean: Float[np.ndarray, "members levels terms"]
    cov: Float[np.ndarray, "members levels terms terms"]
    # The derivatives of the mean, if the components have covariances.
    of_known: Float[np.ndarray, "levels terms known"] | None
    of_block: Float[np.ndarray, "levels terms linear"] | None


class _Normals(NamedTuple):
    log_weights: Float[AnyArray, "*components members levels"]
    mean: Float[AnyArray, "*components members levels terms"]
    cov: Float[AnyArray, "*components members levels terms terms"]


def new_levels(
    joint: Joint,
    traits: ModelTraits,
    components: Components,
    values: Values,
    known: Float[np.ndarray, "components known terms"],
) -> NewLevels:
    """Return the distribution of the joint's levels after the known ones, given its `values`."""
    normals = in_double(_in_each_component, joint, values, known)
    count, size = normals.log_weights.shape[:2]
    of_known = of_block = None
    if components.covariances:
        heaviest = components.log_weights.argmax()
        own = jax.tree.map(lambda x: x[heaviest], (values, known))
        of_known, of_block = in_double(_derivatives, joint, *own)
    log_weights = components.log_weights[:, None, None] + normals.log_weights
    exact = NewLevels(
        source=np.repeat(np.arange(count), size),
        log_weights=np.concatenate(log_weights),
        mean=np.concatenate(normals.mean),
        cov=np.concatenate(normals.cov),
        of_known=of_known,
        of_block=of_block,
    )
    if not (is_drawn(traits) or (size > 1 and count * size > _MOST_MEMBERS)):
        return exact
    rng = np.random.default_rng(0)
    source = components.resampled(_DRAWS, rng)
    draws = {name: x[source] for name, x in values.items()}
    try:
        coef = in_double(draw_new_tasks, joint, draws, random_keys(rng, _DRAWS)).coef
    except NotImplementedError:
        return exact
    # The draws give the shape, and their average is moved to the mean that is known.
    coef = coef - coef.mean(axis=0) + np.einsum("mk,mkf->kf", np.exp(exact.log_weights), exact.mean)
    return exact._replace(
        source=source,
        log_weights=np.full(coef.shape[:2], -np.log(_DRAWS)),
        mean=coef,
        cov=np.zeros((1, *exact.cov.shape[1:])),
    )


def draw_new_levels(
    joint: Joint,
    traits: ModelTraits,
    values: Values,
    known: Float[np.ndarray, "draws known terms"],
    rng: np.random.Generator,
) -> Float[np.ndarray, "draws levels terms"]:
    """Draw the joint's levels after the known ones, together, at each draw of its `values`."""
    keys = random_keys(rng, len(known))
    if is_drawn(traits):
        with suppress(NotImplementedError):
            return np.asarray(in_double(draw_new_tasks, joint, values, keys).coef)
    return np.asarray(in_double(_draw_given_known, joint, values, known, keys))


def _observing(joint: Joint, family: Family, known: Array) -> EStepInputs:
    """Return the inputs of an E-step in which the known levels are precise observations."""
    num_known, size = known.shape
    new = ((0, joint.num_tasks - num_known), (0, 0), (0, 0))
    square = jnp.pad(jnp.broadcast_to(_PRECISION * jnp.eye(size), (num_known, size, size)), new)
    gram = Gram(TaskGram(square, jnp.pad(_PRECISION * known[:, :, None], new)), None, 0.0)
    return EStepInputs(Potential(gram), jnp.zeros(0), ComponentState(family.start(joint.num_tasks)))


@jit
def _draw_given_known(joint: Joint, values: Values, known: Array, keys: Array) -> Array:
    def draw(own: tuple[Values, Array, Array]) -> Array:
        values, known, key = own
        normal_key, label_key = jax.random.split(key)
        mixture = joint.shared_at(values).mixture

        def of_component(family: Family) -> Array:
            inputs = _observing(joint, family, known)
            shape = joint.num_tasks, family.widths(inputs.component_state).total
            return family.draw(inputs, jax.random.normal(normal_key, shape)).coef

        each = mixture.join(mixture.map(of_component))
        log_odds = jnp.broadcast_to(mixture.log_weights, each.shape[:2])
        chosen = choose(log_odds, jax.random.uniform(label_key, (joint.num_tasks,)))
        return pick(chosen, each)[len(known) :]

    return jax.lax.map(draw, (values, known, keys))


def _given_known(joint: Joint, values: Values, known: Array) -> _Normals:
    mixture, (num_known, size) = joint.shared_at(values).mixture, known.shape

    def moments(family: Family) -> tuple[Array, Array]:
        inputs = _observing(joint, family, known)
        own = family.posterior(family.absorb(inputs), inputs).moments
        return own.mean, jnp.broadcast_to(own.cov, (joint.num_tasks, size, size))

    mean, cov = mixture.join(mixture.map(moments))
    log_weights = jax.nn.log_softmax(jnp.broadcast_to(mixture.log_weights, mean.shape[:2]), axis=0)
    return _Normals(*(x[:, num_known:] for x in (log_weights, mean, cov)))


@jit
def _in_each_component(joint: Joint, values: Values, known: Array) -> _Normals:
    return jax.lax.map(lambda own: _given_known(joint, *own), (values, known))


@jit
def _derivatives(joint: Joint, values: Values, known: Array) -> tuple[Array, Array]:
    sites = analyse(joint).sites("linear")

    def average(known: Array, block: Array) -> Array:
        normals = _given_known(joint, values | unflatten(block, sites), known)
        return jnp.einsum("mk,mkf->kf", jnp.exp(normals.log_weights), normals.mean)

    block = flatten(values, sites)
    of_block = jax.jacfwd(average, 1)(known, block)
    of_known = jax.jacrev(average)(known, block) if known.size else of_block[:, :, :0]
    return of_known.reshape(*of_block.shape[:2], known.size), of_block
