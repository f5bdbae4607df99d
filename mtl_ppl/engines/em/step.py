"""One iteration of EM, written for a block of tasks."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mtl_ppl.core.analysis import analyse, flatten, unflatten
from mtl_ppl.core.e_step import (
    Factorisation,
    ObservedData,
    VariationalState,
    component_posteriors,
    expect,
    next_state,
    potential_of,
)
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.linear_block import Linearised, widths_at
from mtl_ppl.engines.em.plan import Plan, update_parts
from mtl_ppl.families.mixture import component
from mtl_ppl.optimize.fixed_point import ROUNDING, Step
from mtl_ppl.priors.base import Values


class Iterated(NamedTuple):
    """The shared values that the iteration moves."""

    values: Values
    widths: Values  # of the Laplace sites that are solved for


class Extras(NamedTuple):
    values: Values
    log_evidence: Array
    responsibilities: Array | None


def iterate(
    plan: Plan,
    joint: Joint,
    observed: ObservedData,
    held: Values,
    hold_responsibilities: bool,
    iterated: Iterated,
    state: VariationalState,
) -> Step:
    """Return the objective at these values and this state, and the next of each."""
    likelihood, hyperprior, values = joint.likelihood, plan.hyperprior, held | iterated.values
    factorisation = Factorisation.of(joint, joint.shared_at(values), observed, state)
    if plan.solved:
        widths = iterated.widths if hyperprior else None
        around = Linearised.at(joint, values, plan.solved, flatten({}, plan.solved), widths)
        values |= unflatten(around.solve(factorisation)[0], plan.solved)

    current = joint.evaluate(values)
    shared = current.shared
    expected = expect(joint, shared, observed, factorisation, plan.bound, hold_responsibilities)
    objective = expected.log_evidence
    if hyperprior:
        objective += current.log_prior(without=analyse(joint).names("integrated"))
    state = next_state(shared, observed, factorisation, expected)

    gram = state.gram or factorisation.potential.gram
    update: Values = {}
    if plan.by_likelihood:
        update |= likelihood.m_step(
            component(gram), shared.params, expected.log_likelihood, hyperprior
        )
    if plan.by_prior:
        potential = potential_of(joint, gram, joint.shared_at(values | update).params)
        components = component_posteriors(shared, observed, expected, potential, state)
        update |= update_parts(plan, joint, values, components)

    (_, total, count), scale, constant = component(factorisation.potential)
    size = (
        scale * total[-1, -1]
        + jnp.abs(constant)
        + count
        + observed.total(jnp.abs(expected.fits[:1]))
    )
    proposal = Iterated(update, widths_at(current, tuple(iterated.widths)))
    extras = Extras(values, expected.log_evidence, state.marked.responsibilities)
    return Step(objective, ROUNDING * size, (proposal, state.marked), extras)


def log_evidence_at(
    bound: str, joint: Joint, observed: ObservedData, values: Values, state: VariationalState
) -> Array:
    shared = joint.shared_at(values)
    factorisation = Factorisation.of(joint, shared, observed, state)
    return expect(joint, shared, observed, factorisation, bound).log_evidence
