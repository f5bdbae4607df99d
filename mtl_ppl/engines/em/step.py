"""One iteration of EM, written for a block of tasks."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mtl_ppl.core.analysis import flatten, unflatten
from mtl_ppl.core.e_step import (
    EStepResult,
    Factorisation,
    ObservedData,
    VariationalState,
    component_posteriors,
    next_state,
    potential_of,
)
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.linear_block import Linearised, widths_at
from mtl_ppl.engines.em.objective import Objective, e_step
from mtl_ppl.engines.em.plan import Plan, update_parts
from mtl_ppl.families.mixture import component
from mtl_ppl.optimize.fixed_point import ROUNDING, SplitState, Step
from mtl_ppl.support.types import Values


class Iterated(NamedTuple):
    """The shared values that each iteration updates."""

    values: Values  # of the sites that have a closed-form M-step
    widths: Values  # of the normal bounds on the Laplace sites in the linear block


class EMExtras(NamedTuple):
    """What an iteration reports besides its objective and its proposal."""

    values: Values  # of the shared sites at which the objective was computed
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
) -> Step[EMExtras]:
    """Return the objective at these values and this variational state, and the next of each.

    The linear block is solved for first. Then come the E-step, the likelihood's M-step and the
    prior's. The sites in `held` do not move.
    """
    values = held | iterated.values
    factorisation = Factorisation.of(joint, joint.shared_at(values), observed, state)
    if plan.solved:
        widths = iterated.widths if plan.hyperprior else None
        at_zero = Linearised.at(joint, values, plan.solved, flatten({}, plan.solved), widths)
        solution, _ = at_zero.solve(factorisation)
        values |= unflatten(solution, plan.solved)

    evaluation = joint.evaluate(values)
    shared = evaluation.shared
    objective, expected = Objective(plan.hyperprior, plan.bound).evaluate(
        joint, evaluation, observed, factorisation, hold_responsibilities
    )
    state = next_state(shared, observed, factorisation, expected)

    gram = state.gram or factorisation.potential.gram
    update: Values = {}
    if plan.by_likelihood:
        update |= joint.likelihood.m_step(
            component(gram), shared.params, expected.log_likelihood, plan.hyperprior
        )
    if plan.by_prior:
        potential = potential_of(joint, gram, joint.shared_at(values | update).params)
        components = component_posteriors(shared, observed, expected, potential, state)
        update |= update_parts(plan, joint, values, components)

    proposal = Iterated(update, widths_at(evaluation, tuple(iterated.widths)))
    return Step(
        objective=objective,
        rounding=_rounding(observed, factorisation, expected),
        proposal=SplitState(proposal, state.marked),
        extras=EMExtras(values, expected.log_evidence, state.marked.responsibilities),
    )


def _rounding(observed: ObservedData, factorisation: Factorisation, expected: EStepResult) -> Array:
    """Return the objective's rounding error, from the size of the terms that it adds up."""
    potential = component(factorisation.potential)
    of_response = potential.scale * potential.gram.total[-1, -1]
    of_tasks = observed.total(jnp.abs(expected.fits[:1]))
    return ROUNDING * (of_response + jnp.abs(potential.constant) + potential.gram.count + of_tasks)


def log_evidence_at(
    bound: str, joint: Joint, observed: ObservedData, values: Values, state: VariationalState
) -> Array:
    return e_step(joint, joint.shared_at(values), observed, state, bound).log_evidence
