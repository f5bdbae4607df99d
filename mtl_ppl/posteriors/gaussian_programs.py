"""The compiled E-steps of `GaussianPosterior`: at the mode, at its nodes, and for its draws."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.draws import Sample, assemble, draw_each, widths
from mtl_ppl.core.e_step import (
    Factorisation,
    ObservedData,
    SufficientStats,
    VariationalState,
    remember,
)
from mtl_ppl.core.joint import Joint
from mtl_ppl.families.atoms import with_other_basis
from mtl_ppl.posteriors.linearised import LinearisedEStep
from mtl_ppl.posteriors.marginals import Common, TaskMarginals
from mtl_ppl.posteriors.strata import Stratum
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import AnyArray, Values


@partial(jit, static_argnames="bound")
def infer_tasks(
    bound: str,
    joint: Joint,
    values: Values,
    root: Array,
    common_root: Array,
    observed: ObservedData,
    state: VariationalState,
) -> tuple[SufficientStats, TaskMarginals]:
    e_step = LinearisedEStep.at(joint, values, observed, state, hyperprior=False, bound=bound)
    sufficient_stats = remember(e_step.factorisation, e_step.result, observed.atom_sites)
    return sufficient_stats, e_step.marginals(joint, root, common_root)


@jit
def loadings_of_tasks(
    joint: Joint,
    values: Values,
    root: Array,
    common_root: Array,
    observed: ObservedData,
    state: VariationalState,
) -> Array:
    e_step = LinearisedEStep.at(joint, values, observed, state, hyperprior=False, bound="")
    return e_step.loadings(root, common_root)[0]


@partial(jit, static_argnames="bound")
def tasks_at_nodes(
    bound: str,
    nodes: Values,
    root: Array,
    joint: Joint,
    observed: ObservedData,
    state: VariationalState,
    mode: Values,
) -> Stratum:
    """Return the tasks' posterior at each node, along a first axis."""

    def at_node(values: Values) -> Stratum:
        own = _with_atoms_at(joint, observed, mode, values)
        e_step = LinearisedEStep.at(joint, values, own, state, hyperprior=False, bound=bound)
        shared, common_root = e_step.linearised.shared, e_step.linearised.of_common @ root
        return Stratum(
            log_weight=0.0,
            tasks=e_step.marginals(joint, root, common_root)._replace(local={}),
            common=Common(shared.common[None], common_root),
            params=jax.tree.map(
                lambda x: jnp.broadcast_to(x, (shared.mixture.size, *jnp.shape(x))), shared.params
            ),
        )

    return jax.lax.map(at_node, nodes)


def _with_atoms_at(
    joint: Joint, observed: ObservedData, mode: Values, values: Values
) -> ObservedData:
    """Carry what the tasks know of any atoms, which is kept for the mode, over to these values."""
    if not analyse(joint).has_atoms or observed.atom_sites is None:
        return observed
    before, after = (joint.shared_at(own).mixture.families for own in (mode, values))
    sites = [
        own and with_other_basis(own, old.basis, new.basis)
        for own, old, new in zip(observed.atom_sites, before, after, strict=True)
    ]
    return observed._replace(atom_sites=sites)


class DrawInputs(NamedTuple):
    """What drawing needs of a posterior. It is copied to the device once, for all the calls."""

    joint: Joint
    observed: ObservedData
    state: VariationalState
    mode: Values
    log_responsibilities: AnyArray | None


@jit
def draw_tasks(inputs: DrawInputs, shared_draws: Values, keys: Array) -> tuple[Sample, PyTree]:
    """Draw the tasks, and return the likelihood's parameters, at each of the shared draws."""
    joint = inputs.joint

    def draw(values_and_key: tuple[Values, Array]) -> tuple[Sample, PyTree]:
        values, key = values_and_key
        normal_key, label_key, likelihood_key = jax.random.split(key, 3)
        evaluation = joint.evaluate(values)
        shared, observed = (
            evaluation.shared,
            _with_atoms_at(joint, inputs.observed, inputs.mode, values),
        )
        factorisation = Factorisation.pending(joint, shared, observed, inputs.state)
        e_step_inputs = factorisation.e_step_inputs(shared)
        width = max(total for total, _ in widths(shared.mixture, e_step_inputs))
        # A task is in one component, so they may share its noise. Two atoms must not share theirs.
        copies = (shared.mixture.size,) * analyse(joint).has_atoms
        standard_normal = jax.random.normal(normal_key, (*copies, joint.num_tasks, width))
        by_stack = (
            shared.mixture.split(standard_normal)
            if copies
            else [standard_normal] * len(e_step_inputs)
        )
        drawn = draw_each(shared.mixture, e_step_inputs, by_stack)
        sample = assemble(
            joint,
            evaluation,
            drawn,
            jnp.asarray(inputs.log_responsibilities),
            inputs.observed.local_stats,
            jax.random.uniform(label_key, (joint.num_tasks,)),
            likelihood_key,
        )
        return sample, shared.params

    return jax.lax.map(draw, (shared_draws, keys))
