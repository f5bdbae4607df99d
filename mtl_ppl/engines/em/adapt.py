"""Take some tasks up again, with more rows or none, while the shared quantities stay."""

import operator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mtl_ppl.core.e_step import Absorption, Observed, State, expect, first_state, next_state
from mtl_ppl.core.joint import Joint, Shared
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.layout import Rows
from mtl_ppl.optimize.fixed_point import GENERIC_TOLERANCE, ROUNDING, Step, ascend
from mtl_ppl.posteriors.base import Posterior
from mtl_ppl.posteriors.mode.posterior import PointPosterior
from mtl_ppl.posteriors.outcome import StopReason
from mtl_ppl.priors.base import Values
from mtl_ppl.support.messages import warn

_MAX_STEPS = 1000
_TOLERANCE = 1e-10


def revisit(
    posterior: Posterior, joint: Joint, source: Indices, rows: Rows | None
) -> tuple[Observed, State]:
    """Return what is known of the joint's tasks, and their variational state, fitted to that.

    `source` gives each task's position in the posterior, or -1 if it is new. For an inexact
    likelihood the new rows' sites are fitted, and the earlier rows' are kept.
    """
    likelihood, anchor, memory, sites = (
        joint.likelihood,
        posterior.anchor,
        posterior.recall(source),
        None,
    )
    finds_modes = isinstance(posterior, PointPosterior) and rows is not None
    if rows is not None:
        sites = likelihood.summarise(rows, joint.num_tasks, len(joint.terms.varying))
        if likelihood.exact:
            memory = memory._replace(tasks=jax.tree.map(operator.add, memory.tasks, sites.tasks))
            rows = sites = None
    observed = memory.observed(rows)
    if finds_modes and anchor.outline.components == 1:
        return observed, State(None, None, None)  # a mode needs it only to choose a component
    with jax.enable_x64(True):
        state = first_state(joint, None, sites)
        if not jax.tree.leaves(state):
            return observed, state
        fixed = joint, anchor.values, observed
        tolerance = GENERIC_TOLERANCE * joint.num_tasks if anchor.outline.generic else _TOLERANCE
        ascent = ascend(
            lambda both: _refit(anchor.bound, *fixed, both[1]), ((), state), _MAX_STEPS, tolerance
        )
    if ascent.stop_reason != StopReason.CONVERGED:
        warn(f"Inferring the tasks from their new rows did not converge ({ascent.stop_reason}).")
    return observed, jax.tree.map(np.asarray, ascent.state[1])


@partial(jax.jit, static_argnames="bound")
def _refit(bound: str, joint: Joint, values: Values, observed: Observed, state: Any) -> Step:
    return step_at(bound, joint, joint.shared_at(values), observed, state)


def step_at(bound: str, joint: Joint, shared: Shared, observed: Observed, state: State) -> Step:
    """Return one iteration of the variational state alone, with the log shares as its extra."""
    absorption = Absorption.of(joint, shared, observed, state)
    expected = expect(joint, shared, observed, absorption, bound)
    rounding = 10 * ROUNDING * observed.total(jnp.abs(expected.fits) + 1)
    proposal = (), next_state(shared, observed, absorption, expected)
    return Step(expected.log_evidence, rounding, proposal, expected.log_shares)
