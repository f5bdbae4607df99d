"""Find out whether a custom prior ties its tasks together in ways that its shapes do not show.

A prior may multiply its local sites by a matrix over tasks, or number the tasks. Treating those
tasks one by one would fit another model in silence, so the prior is probed with numbers.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtl_ppl.core.analysis import analyse, size_of, unflatten
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.local_sites import LocalModel
from mtl_ppl.core.traced import Ties
from mtl_ppl.data.context import Facts
from mtl_ppl.families.mixture import component
from mtl_ppl.families.opaque import explicit
from mtl_ppl.kernels.linalg import transform
from mtl_ppl.runtime.compiled import jit

_PROBES = 4


def with_ties(joint: Joint) -> Joint:
    """Return the joint with its ties found. The caller has switched float64 on."""
    analysis = analyse(joint)
    if not (joint.prior.is_custom and analysis.by_task) or joint.num_tasks < 3:
        return joint
    by_sites, by_position = map(bool, _probe(joint))
    if by_sites and (analysis.components > 1 or analysis.discrete):
        raise ValueError(
            f"The local sites of {joint.prior} make its tasks depend on each other, so they "
            "cannot be discrete or part of a mixture, which draws each task on its own."
        )
    return replace(
        joint, ties=Ties.SITES if by_sites else Ties.POSITION if by_position else Ties.NONE
    )


def arbitrary_model(joint: Joint) -> LocalModel:
    """Return the prior at values of the shared sites that have nothing special about them."""
    sites = analyse(joint).free
    point = unflatten(np.sin(1 + np.arange(size_of(sites))) / 2, sites)
    return LocalModel.of(joint, joint.trace({}, point))


def signature(model: LocalModel, tasks: np.ndarray, moved: Array) -> Array:
    """Return numbers per task that depend on all that the prior says of it."""

    def waves(size: int) -> Array:
        return 2 * jnp.sin(tasks[:, None] * 1.7 + np.arange(size) + moved[:, None])

    given = model.at(waves(model.size))
    mixture, columns = given.mixture, [given.log_density[:, None]]
    for family, paths in zip(mixture.families, mixture.paths, strict=True):
        for place in range(len(paths)):
            rest = explicit(component(family, place))
            inner = rest.at_value(waves(rest.size))
            normal = inner.structure
            coef = normal.mean + transform(normal.factor, waves(normal.factor.shape[-1]))
            if normal.sources is not None:
                coef += transform(normal.basis, waves(normal.basis.shape[-1]))
            columns += [coef, inner.log_density[:, None]]
    return jnp.hstack(
        [*columns, jnp.broadcast_to(mixture.log_weights.T, (len(tasks), mixture.size))]
    )


# This runs once for a fit, and optimising it would take far longer than it saves.
@partial(jit, optimise=False)
def _probe(joint: Joint) -> tuple[Array, Array]:
    def differ(a: Array, b: Array) -> Array:
        return ~jnp.isclose(a, b, rtol=1e-7, atol=1e-9, equal_nan=True).all(axis=-1)

    analysis, tasks = analyse(joint), np.arange(joint.num_tasks)
    moved = np.random.default_rng(0).random((_PROBES + 1, len(tasks))) < 0.5
    moved[0] = False
    signatures = jax.vmap(partial(signature, arbitrary_model(joint), tasks))(jnp.asarray(moved))
    by_sites = (differ(signatures, signatures[0]) & ~moved).any()
    if analysis.coupled:
        return by_sites, jnp.array(False)
    some = tasks[:0:-1]
    facts: Facts = jax.tree.map(lambda x: x[some] if x.ndim else x, joint.facts)
    smaller = arbitrary_model(replace(joint, num_tasks=len(some), facts=facts))
    fewer = signature(smaller, some, jnp.zeros(len(some)))
    return by_sites, differ(fewer, signatures[0, some]).any()
