"""One iteration of EM, written for a block of tasks."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mtl_ppl.core.analysis import analyse, unflatten
from mtl_ppl.core.block_posterior import with_borrowed_sites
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
from mtl_ppl.core.linear_block import offset
from mtl_ppl.engines.em.objective import Solved, widths_name
from mtl_ppl.engines.em.plan import Plan, update_parts
from mtl_ppl.engines.em.scoring import Information
from mtl_ppl.engines.em.search import evaluate_at
from mtl_ppl.families.mixture import component, over
from mtl_ppl.kernels.potential import Potential
from mtl_ppl.optimize.fixed_point import ROUNDING, SplitState, Step
from mtl_ppl.priors.part import ComponentsByPath
from mtl_ppl.runtime.marks import gradient_over_all
from mtl_ppl.support.types import Values


class Iterated(NamedTuple):
    """The shared values that each iteration updates."""

    values: Values  # of the sites that have a closed-form M-step
    widths: Values  # of the normal bounds on the Laplace sites in the linear block


class EMExtras(NamedTuple):
    """What an iteration reports besides its objective and its proposal."""

    values: Values  # of the shared sites at which the objective was computed, and the widths
    # See `Plan.integrates_evidence`. At the estimate of a block that EM integrates out, it is exact
    # for normal noise and one normal component, and is otherwise right to second order.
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
    searched: Array | None = None,
) -> Step[EMExtras]:
    """Return the objective at these values and this variational state, and the next of each.

    The linear block's posterior is found first. Then come the E-step, the likelihood's M-step
    and the prior's. The sites in `held` do not move. Those in `plan.searched` are among them, or
    else at the point `searched`, where the proposal then has the objective's gradient.
    """
    values = held | iterated.values | {widths_name(n): x for n, x in iterated.widths.items()}
    if searched is not None:
        at_point = evaluate_at(joint, plan.searched, searched, values).values
        values |= {site.name: at_point[site.name] for site in plan.searched}
    solved = plan.objective.solve(
        plan.solved, joint, joint.evaluate, values, observed, state, hold_responsibilities
    )
    values, shared = solved.values, solved.evaluation.shared

    def objective_at(point: Array) -> Array:
        evaluate = partial(evaluate_at, joint, plan.searched, point)
        return plan.objective.given(
            plan.searched, joint, evaluate, values, observed, state, hold_responsibilities
        )

    gradient = None if searched is None else gradient_over_all(objective_at, searched)
    factorisation, expected = solved.factorisation, with_borrowed_sites(solved.expected, observed)
    state = next_state(shared, observed, factorisation, expected)

    gram = state.gram or factorisation.potential.gram
    update: Values = {}
    if plan.by_likelihood:
        spent = _degrees_of_freedom(observed, factorisation, expected)
        update |= joint.likelihood.m_step(
            component(gram), shared.params, expected.log_likelihood, spent, plan.hyperprior
        )
    if plan.by_prior:
        potential = potential_of(joint, gram, joint.shared_at(values | update).params)
        components = component_posteriors(shared, observed, expected, potential, state)
        update |= update_parts(plan, joint, solved, _with_block(components, factorisation))

    proposal = Iterated(update, _best_widths(plan, joint, solved, tuple(iterated.widths)))
    return Step(
        objective=solved.objective,
        rounding=_rounding(observed, solved),
        proposal=SplitState(proposal, state.marked, gradient),
        extras=EMExtras(values, _log_evidence(plan, joint, solved), state.marked.responsibilities),
    )


def inform(
    plan: Plan, joint: Joint, observed: ObservedData, values: Values, state: VariationalState
) -> Step[EMExtras]:
    """Return what `iterate` does, but with what Fisher scoring needs in place of a proposal."""
    solved = plan.objective.solve(plan.solved, joint, joint.evaluate, values, observed, state)
    shared, expected = solved.evaluation.shared, solved.expected
    potential = solved.factorisation.potential
    components = component_posteriors(shared, observed, expected, potential, state)
    (tasks,), rows = components.values(), component(potential)
    squares = 2 * (rows.constant - expected.log_likelihood)
    return Step(
        objective=solved.objective,
        rounding=_rounding(observed, solved),
        proposal=Information.of(component(tasks), squares, rows.gram.count),
        extras=EMExtras(solved.values, _log_evidence(plan, joint, solved), responsibilities=None),
    )


def _degrees_of_freedom(
    observed: ObservedData, factorisation: Factorisation, expected: EStepResult
) -> Array:
    """Return the effective number of the tasks' coefficients: the trace of the hat matrix."""
    potential = factorisation.potential
    traces = over(Potential.trace, potential, expected.moments)
    weights = jnp.exp(expected.log_responsibilities) if len(traces) > 1 else 1.0
    return component(potential).scale * observed.total(weights * traces)


def _with_block(components: ComponentsByPath, factorisation: Factorisation) -> ComponentsByPath:
    """Give the M-steps the uncertainty of the linear block that the E-step had."""
    result = {}
    for (paths, stack), own in zip(components.items(), factorisation.component_states, strict=True):
        state = stack.inputs.component_state._replace(block=own.block)
        result[paths] = stack._replace(inputs=stack.inputs._replace(component_state=state))
    return result


def _best_widths(plan: Plan, joint: Joint, solved: Solved, names: tuple[str, ...]) -> Values:
    """Return how many scales from its kink each of these sites lies, in root mean square."""
    if not names:
        return {}
    block, widths = solved.block, {}
    assert block is not None

    def offsets(point: Array) -> Values:
        evaluation = joint.evaluate(solved.values, unflatten(point, plan.solved))
        return {name: offset(evaluation, name) for name in names}

    for name, jacobian in jax.jacfwd(offsets)(block.mean).items():
        variance = ((jacobian @ block.cov) * jacobian).sum(axis=-1)
        widths[name] = jnp.sqrt(offset(solved.evaluation, name) ** 2 + variance)
    return widths


def _log_evidence(plan: Plan, joint: Joint, solved: Solved) -> Array:
    """Return `EMExtras.log_evidence`."""
    if solved.block is None or solved.at_zero is None:
        return solved.expected.log_evidence
    if not plan.hyperprior:
        return solved.objective
    if plan.integrates_evidence:
        in_evidence = analyse(joint).names("integrated") + tuple(s.name for s in plan.solved)
        return solved.objective - solved.evaluation.log_prior(without=in_evidence)
    # Averaging over the block has cost half a nat for each direction that the rows determine.
    determined = solved.block.rank - solved.block.prior_share(solved.at_zero)
    return solved.expected.log_evidence + determined / 2


def _rounding(observed: ObservedData, solved: Solved) -> Array:
    """Return the objective's rounding error, from the size of the terms that it adds up."""
    potential = component(solved.factorisation.potential)
    size = potential.scale * potential.gram.total[-1, -1]
    size += observed.total(jnp.abs(solved.expected.fits.max(axis=0, keepdims=True)))
    if solved.block is not None:
        size += solved.block.inflation
    return ROUNDING * (size + jnp.abs(potential.constant) + potential.gram.count)


def log_evidence_at(
    plan: Plan, joint: Joint, observed: ObservedData, values: Values, state: VariationalState
) -> Array:
    """Return the `log_evidence` that `iterate` gives, without taking its steps."""
    solved = plan.objective.solve(plan.solved, joint, joint.evaluate, values, observed, state)
    return _log_evidence(plan, joint, solved)
