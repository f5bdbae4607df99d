"""Add rows to some tasks while the shared quantities stay as they are."""

import operator
from functools import partial

import jax

from mtl_ppl.data.layout import Rows
from mtl_ppl.inference.ascent import ROUNDING, Step, ascend
from mtl_ppl.inference.engine import StopReason
from mtl_ppl.joint import Shared
from mtl_ppl.kernels.potential import Gram, TaskGram
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.messages import warn

_MAX_STEPS = 500
_TOLERANCE = 1e-10


def add_rows(
    likelihood: BaseLikelihood, shared: Shared, seen: TaskGram, rows: Rows, bound: str
) -> Gram:
    """Return the Gram form of tasks that had `seen`, and now have these rows too.

    For an inexact likelihood the new rows' sites are fitted, and the earlier rows' are kept.
    """
    new = likelihood.summarise(rows, *seen.square.shape[:2])
    if not likelihood.exact:
        with jax.enable_x64(True):
            fixed = jax.device_put((shared, seen, rows))
            ascent = ascend(
                lambda state: _refit(likelihood, bound, *fixed, state[1]),
                ({}, new),
                _MAX_STEPS,
                _TOLERANCE,
            )
        if ascent.stop_reason != StopReason.CONVERGED:
            warn(f"Adapting to the new rows did not converge ({ascent.stop_reason}).")
        new = ascent.state[1]
    return _add(new, seen)


def _add(new: Gram, seen: TaskGram) -> Gram:
    return new._replace(tasks=jax.tree.map(operator.add, new.tasks, seen))


@partial(jax.jit, static_argnames=("likelihood", "bound"))
def _refit(
    likelihood: BaseLikelihood, bound: str, shared: Shared, seen: TaskGram, rows: Rows, new: Gram
) -> Step:
    family, common, params = shared
    both = likelihood.potential(_add(new, seen), params)
    posterior = family.absorb(both).posterior(family, common)
    expected, refitted = likelihood.expect(rows, new, params, posterior.moments, bound)
    # The earlier rows' total only shifts the objective by a constant.
    earlier = likelihood.potential(Gram(seen, 0 * new.total, 0 * new.count), params)
    earlier_term = earlier.expected_log(posterior.moments)
    objective = expected + earlier_term - posterior.divergence
    return Step(objective, ROUNDING * (abs(earlier_term) + new.count), ({}, refitted), None)
