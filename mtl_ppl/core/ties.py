"""Find out whether a custom prior ties its tasks together in ways that its shapes do not show.

A prior may multiply its local sites by a matrix over tasks, or number the tasks. Treating those
tasks one by one would fit another model in silence, so the prior is probed with numbers.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtl_ppl.core.analysis import analyse, size_of, unflatten
from mtl_ppl.core.draws import draw_each, widths
from mtl_ppl.core.e_step import Factorisation, ObservedData, first_state
from mtl_ppl.core.joint import Joint, Ties
from mtl_ppl.data.context import Facts
from mtl_ppl.kernels.potential import Gram, TaskGram
from mtl_ppl.runtime.compiled import jit

_PROBES = 4


def with_ties(joint: Joint) -> Joint:
    """Return the joint with its ties found. The caller has switched float64 on."""
    analysis = analyse(joint)
    if not (joint.prior.is_custom and analysis.by_task) or joint.num_tasks < 3:
        return joint
    by_sites, by_position = map(bool, _probe(joint))
    if by_sites and analysis.components > 1:
        raise ValueError(
            f"The local sites of {joint.prior} make its tasks depend on each other, so they "
            "cannot be part of a mixture, which draws each task on its own. Use one or the other."
        )
    return replace(
        joint, ties=Ties.SITES if by_sites else Ties.POSITION if by_position else Ties.NONE
    )


def _signature(joint: Joint, tasks: Array, moved: Array) -> Array:
    """Return numbers per task that depend on all that the prior says of it."""
    K, F, sites = joint.num_tasks, len(joint.terms.varying), analyse(joint).free
    shared = joint.shared_at({}, unflatten(np.sin(1 + np.arange(size_of(sites))) / 2, sites))
    width = len(joint.terms.names) + 1
    nothing = TaskGram(jnp.zeros((1, K, F, F)), jnp.zeros((1, K, F, width - F)))
    observed = ObservedData(Gram(nothing, jnp.zeros((1, width, width)), jnp.zeros(1)))
    factorisation = Factorisation.pending(joint, shared, observed, first_state(joint, None, None))
    mixture, e_step_inputs = shared.mixture, factorisation.e_step_inputs(shared)
    standard_normal = jnp.sin(
        tasks[:, None] * 1.7 + np.arange(max(widths(mixture, e_step_inputs)).total) + moved[:, None]
    )
    drawn = draw_each(mixture, e_step_inputs, [standard_normal] * len(e_step_inputs))
    coef, log_density = mixture.join([(own.coef, own.log_density) for own in drawn])
    return jnp.dstack([coef, log_density + mixture.log_weights]).swapaxes(0, 1).reshape(K, -1)


@jit
def _probe(joint: Joint) -> tuple[Array, Array]:
    def differ(a: Array, b: Array) -> Array:
        return ~jnp.isclose(a, b, rtol=1e-7, atol=1e-9, equal_nan=True).all(axis=-1)

    analysis, tasks = analyse(joint), np.arange(joint.num_tasks)
    moved = np.random.default_rng(0).random((_PROBES + 1, len(tasks))) < 0.5
    moved[0] = False
    signatures = jax.vmap(lambda own: _signature(joint, jnp.asarray(tasks), own))(
        jnp.asarray(moved)
    )
    by_sites = analysis.generic & (differ(signatures, signatures[0]) & ~moved).any()
    if analysis.coupled:
        return by_sites, jnp.array(False)
    some = tasks[:0:-1]
    facts: Facts = jax.tree.map(lambda x: x[some] if x.ndim else x, joint.facts)
    fewer = _signature(
        replace(joint, num_tasks=len(some), facts=facts), jnp.asarray(some), jnp.zeros(len(some))
    )
    return by_sites, differ(fewer, signatures[0, some]).any()
