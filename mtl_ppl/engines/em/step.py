"""One iteration of EM, written for a block of tasks."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mtl_ppl.core.analysis import FreeSite, flatten, outline_of, unflatten
from mtl_ppl.core.e_step import (
    Absorption,
    Observed,
    State,
    expect,
    next_state,
    parts_of,
    potential_of,
)
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.linear_block import Linearised, widths_at
from mtl_ppl.families.mixture import component
from mtl_ppl.optimize.fixed_point import ROUNDING, Step
from mtl_ppl.priors.base import Values


class Plan(NamedTuple):
    """Which update each free site gets."""

    hyperprior: bool
    bound: str
    solved: tuple[FreeSite, ...]  # linear: generalised least squares
    by_prior: tuple[str, ...]  # the prior's M-step
    by_likelihood: tuple[str, ...]  # the likelihood's M-step
    searched: tuple[FreeSite, ...]  # no closed form: gradient steps, outside the iteration


class Iterated(NamedTuple):
    """The shared values that the iteration moves."""

    values: Values
    widths: Values  # of the Laplace sites that are solved for


class Extras(NamedTuple):
    values: Values
    log_evidence: Array
    shares: Array | None


def iterate(
    plan: Plan,
    joint: Joint,
    observed: Observed,
    held: Values,
    hold_shares: bool,
    iterated: Iterated,
    state: State,
) -> Step:
    """Return the objective at these values and this state, and the next of each."""
    likelihood, hyperprior, values = joint.likelihood, plan.hyperprior, held | iterated.values
    absorption = Absorption.of(joint, joint.shared_at(values), observed, state)
    if plan.solved:
        widths = iterated.widths if hyperprior else None
        around = Linearised.at(joint, values, plan.solved, flatten({}, plan.solved), widths)
        values |= unflatten(around.solve(absorption)[0], plan.solved)

    current = joint.evaluate(values)
    shared = current.shared
    expected = expect(joint, shared, observed, absorption, plan.bound, hold_shares)
    objective = expected.log_evidence
    if hyperprior:
        objective += current.log_prior(without=outline_of(joint).names("integrated"))
    state = next_state(shared, observed, absorption, expected)

    gram = state.gram or absorption.potential.gram
    update: Values = {}
    if plan.by_likelihood:
        update |= likelihood.m_step(
            component(gram), shared.params, expected.log_likelihood, hyperprior
        )
    if plan.by_prior:
        potential = potential_of(joint, gram, joint.shared_at(values | update).params)
        own = {name: values[name] for name in plan.by_prior}
        parts = parts_of(shared, observed, expected, potential, state)
        space = joint.space(shared.common)
        update |= joint.prior._m_step(space, own, parts, hyperprior)

    (_, total, count), scale, constant = component(absorption.potential)
    size = (
        scale * total[-1, -1]
        + jnp.abs(constant)
        + count
        + observed.total(jnp.abs(expected.fits[:1]))
    )
    proposal = Iterated(update, widths_at(current, tuple(iterated.widths)))
    extras = Extras(values, expected.log_evidence, state.marked.shares)
    return Step(objective, ROUNDING * size, (proposal, state.marked), extras)


def log_evidence_at(
    bound: str, joint: Joint, observed: Observed, values: Values, state: State
) -> Array:
    shared = joint.shared_at(values)
    absorption = Absorption.of(joint, shared, observed, state)
    return expect(joint, shared, observed, absorption, bound).log_evidence
