"""Each task's evidence, log p(yₖ | what the other tasks taught), never a bound on it.

It is in closed form if the likelihood and every component are Gaussian. Otherwise the variational
posterior becomes the proposal of an importance sampler, on one fixed set of points.
"""

from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.draws import densities, density_width
from mtl_ppl.core.e_step import (
    Factorisation,
    ObservedData,
    VariationalState,
    expect,
    first_state,
    potential_of,
)
from mtl_ppl.core.joint import Joint, Shared
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.em.adapt import step_at
from mtl_ppl.evaluation.validation.held_out import HeldOutData, Responses
from mtl_ppl.families.conditional import even_points
from mtl_ppl.families.sources import standard_log_density
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.optimize.fixed_point import Step, ascend
from mtl_ppl.posteriors.base import in_double
from mtl_ppl.posteriors.marginals import TaskMarginals
from mtl_ppl.priors.base import Values

BOUND = "quadrature"
# The state only shapes a proposal, so it need not settle. The tolerance is in nats per task.
_MAX_STEPS, _TOLERANCE = 200, 1e-6
_POINTS = 256
# A variational posterior has thin tails, so a fifth of the points lie this much further out.
_WIDER = 2.0
_CELLS_AT_ONCE = 1 << 20
# An estimate that rests on fewer points than this, in effect, may be off by half a nat.
FEWEST_EFFECTIVE = 5.0


class Evidence(NamedTuple):
    log: Float[Any, " tasks"]
    effective: Float[Any, " tasks"]  # the number of points that it rests on; infinite if exact


class FoldEstimate(NamedTuple):
    """An estimate of what tasks share, and the rows that gave it."""

    joint: Joint
    values: Values
    gram: Gram  # per component
    responsibilities: Any = None  # of the tasks in the components, if atoms are integrated out
    since: Gram | None = None  # of later tasks' rows, which a chain takes in one by one

    def alone(self, shared: Shared | None = None) -> Shared:
        """Return the shared part with independent tasks, each given the other tasks' rows."""
        joint, analysis = self.joint, analyse(self.joint)
        shared = shared or joint.shared_at(self.values)
        if not (analysis.coupled or analysis.sites("integrated")):
            return shared
        known = ObservedData(self.gram), VariationalState(self.responsibilities, None, None)
        mixture, e_step_inputs = (
            shared.mixture,
            Factorisation.pending(joint, shared, *known).e_step_inputs(shared),
        )
        since = mixture.split(self.since and potential_of(joint, self.since, shared.params))
        families = mixture.map(lambda family, *given: family.alone(*given), e_step_inputs, since)
        return shared._replace(mixture=replace(mixture, families=tuple(families)))

    def forward_through(self, later: Responses) -> "FoldEstimate":
        """Return the background in which each of these later tasks follows the ones before it."""
        if not analyse(self.joint).coupled:
            return self
        since = jax.tree.map(lambda part: np.asarray(part)[None], later.gram)
        nothing = self._replace(since=jax.tree.map(np.zeros_like, since))
        return self._replace(since=nothing.settle(later).gram or since)

    def settle(self, held_out_data: HeldOutData) -> VariationalState:
        """Return the variational state of tasks of which this is known."""
        state = first_state(self.joint, None, held_out_data.first_sites(self.joint))
        if not jax.tree.leaves(state):
            return state
        fixed, tolerance = jax.device_put((self, held_out_data)), _TOLERANCE * self.joint.num_tasks
        ascent = ascend(lambda both: _step(*fixed, both[1]), ((), state), _MAX_STEPS, tolerance)
        return ascent.state[1]

    def evidence(self, held_out_data: HeldOutData) -> Evidence:
        return in_double(evidence_at, self, held_out_data, self.settle(held_out_data))

    def marginals(self, responses: Responses) -> tuple[TaskMarginals, Floats, Any]:
        """Return the tasks' posteriors, the common coefficients and the likelihood's `params`."""
        return in_double(_marginals, self, responses, self.settle(responses))


@jax.jit
def _step(fold_estimate: FoldEstimate, held_out_data: HeldOutData, state: VariationalState) -> Step:
    joint, shared = fold_estimate.joint, fold_estimate.alone()
    return step_at(BOUND, joint, shared, held_out_data.observed(joint, shared), state)


@jax.jit
def _marginals(fold_estimate: FoldEstimate, responses: Responses, state: VariationalState) -> Any:
    joint, shared = fold_estimate.joint, fold_estimate.alone()
    observed = responses.observed(joint, shared)
    found = expect(joint, shared, observed, Factorisation.of(joint, shared, observed, state), BOUND)
    (mean, cov, _), size = found.moments, shared.mixture.size
    params = jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *jnp.shape(x))), shared.params)
    return (
        TaskMarginals(found.log_responsibilities, mean, cov, None, found.local_stats, {}),
        shared.common,
        params,
    )


@partial(jax.jit, static_argnames="points")
def evidence_at(
    fold_estimate: FoldEstimate,
    held_out_data: HeldOutData,
    state: VariationalState,
    points: int = _POINTS,
) -> Evidence:
    """Return the evidence, with this state for a proposal."""
    joint, shared = fold_estimate.joint, fold_estimate.alone()
    observed, constant = (
        held_out_data.observed(joint, shared),
        held_out_data.constant(joint, shared),
    )
    e_step_inputs = Factorisation.pending(joint, shared, observed, state).e_step_inputs(shared)
    width = density_width(shared.mixture, e_step_inputs, observed.rows)

    def log_density(standard_normal: Array) -> Array:
        standard_normal = jnp.broadcast_to(standard_normal, (joint.num_tasks, width))
        log_odds = densities(joint, shared, e_step_inputs, observed.rows, standard_normal)[0]
        return jax.nn.logsumexp(log_odds, axis=0) + constant

    if not width:
        return Evidence(log_density(jnp.zeros(0)), jnp.full(joint.num_tasks, jnp.inf))
    standard_normal, log_weights = _weighted_points(width, points)
    cells = joint.num_tasks * width + (0 if observed.rows is None else observed.rows.y.size)
    # A batch that divides the points evenly leaves no remainder to compile.
    batch = np.gcd(
        len(standard_normal), 1 << (_CELLS_AT_ONCE // (cells * shared.mixture.size)).bit_length()
    )
    terms = jax.lax.map(log_density, standard_normal, batch_size=int(batch)) + log_weights[:, None]
    total = jax.nn.logsumexp(terms, axis=0)
    return Evidence(total, jnp.exp(2 * total - jax.nn.logsumexp(2 * terms, axis=0)))


@cache
def _weighted_points(width: int, count: int) -> tuple[Floats, Floats]:
    """Return points, and log weights under which the standard normal integrates to exactly 1."""
    near, far = even_points(width, count), _WIDER * even_points(width, count // 4)
    standard_normal = np.vstack([near, far])
    narrow = standard_log_density(standard_normal)
    wide = standard_log_density(standard_normal / _WIDER) - width * np.log(_WIDER)
    proposal = np.logaddexp(narrow + np.log(len(near)), wide + np.log(len(far)))
    return standard_normal, -proposal - np.logaddexp.reduce(narrow - proposal)
