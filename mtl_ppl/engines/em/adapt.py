"""Take some tasks up again, with more rows or none, while the shared quantities stay."""

import operator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mtl_ppl.core.e_step import (
    Factorisation,
    ObservedData,
    VariationalState,
    expect,
    first_state,
    next_state,
)
from mtl_ppl.core.joint import Joint, Shared
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.optimize.fixed_point import GENERIC_TOLERANCE, ROUNDING, Step, ascend
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.base import GramPosterior
from mtl_ppl.posteriors.mode.posterior import PointPosterior
from mtl_ppl.priors.base import Values
from mtl_ppl.support.messages import warn

_MAX_STEPS = 1000
_TOLERANCE = 1e-10


def revisit(
    posterior: GramPosterior, joint: Joint, source: Indices, rows: ChunkedRows | None
) -> tuple[ObservedData, VariationalState]:
    """Return what is known of the joint's tasks, and their variational state, fitted to that.

    `source` gives each task's position in the posterior, or -1 if it is new. For an inexact
    likelihood the new rows' sites are fitted, and the earlier rows' are kept.
    """
    likelihood, em_estimate, sufficient_stats, sites = (
        joint.likelihood,
        posterior.em_estimate,
        posterior.recall(source),
        None,
    )
    finds_modes = isinstance(posterior, PointPosterior) and rows is not None
    if rows is not None:
        sites = likelihood.summarise(rows, joint.num_tasks, len(joint.terms.varying))
        if likelihood.exact:
            sufficient_stats = sufficient_stats._replace(
                tasks=jax.tree.map(operator.add, sufficient_stats.tasks, sites.tasks)
            )
            rows = sites = None
    observed = sufficient_stats.observed(rows)
    if finds_modes and em_estimate.analysis.components == 1:
        return observed, VariationalState(
            None, None, None
        )  # a mode needs it only to choose a component
    with jax.enable_x64(True):
        state = first_state(joint, None, sites)
        if not jax.tree.leaves(state):
            return observed, state
        fixed = joint, em_estimate.values, observed
        tolerance = (
            GENERIC_TOLERANCE * joint.num_tasks if em_estimate.analysis.generic else _TOLERANCE
        )
        ascent = ascend(
            lambda both: _refit(em_estimate.bound, *fixed, both[1]),
            ((), state),
            _MAX_STEPS,
            tolerance,
        )
    if ascent.stop_reason != StopReason.CONVERGED:
        warn(f"Inferring the tasks from their new rows did not converge ({ascent.stop_reason}).")
    return observed, jax.tree.map(np.asarray, ascent.state[1])


@partial(jax.jit, static_argnames="bound")
def _refit(bound: str, joint: Joint, values: Values, observed: ObservedData, state: Any) -> Step:
    return step_at(bound, joint, joint.shared_at(values), observed, state)


def step_at(
    bound: str, joint: Joint, shared: Shared, observed: ObservedData, state: VariationalState
) -> Step:
    """Return one iteration of the variational state alone, with the log shares as its extra."""
    factorisation = Factorisation.of(joint, shared, observed, state)
    expected = expect(joint, shared, observed, factorisation, bound)
    rounding = 10 * ROUNDING * observed.total(jnp.abs(expected.fits) + 1)
    proposal = (), next_state(shared, observed, factorisation, expected)
    return Step(expected.log_evidence, rounding, proposal, expected.log_responsibilities)
