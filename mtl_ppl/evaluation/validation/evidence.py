"""Each task's evidence, log p(yₖ | what was learned from the other tasks).

Unlike EM's objective, this is never a lower bound. It is in closed form if the likelihood and
every component of the prior are Gaussian. Otherwise it is estimated by importance sampling on one
fixed set of points, with the variational posterior as the proposal.
"""

from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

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
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.traced import Shared
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.em.adapt import step_at
from mtl_ppl.evaluation.validation.held_out import HeldOutData, Responses
from mtl_ppl.families.sources import standard_log_density
from mtl_ppl.kernels.points import even_points
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.optimize.fixed_point import SplitState, Step, ascend
from mtl_ppl.posteriors.base import in_double
from mtl_ppl.posteriors.marginals import TaskMarginals
from mtl_ppl.runtime.backend import device_put
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import AnyArray, Values

BOUND = "quadrature"
# An estimate whose effective sample size is below this may be off by half a nat.
MIN_EFFECTIVE_SIZE = 5.0

# The variational state only shapes a proposal, so it need not converge fully.
_MAX_STEPS = 200
_TOLERANCE = 1e-6  # in nats per task
_NUM_POINTS = 256
# A variational posterior has thin tails, so a fifth of the points lie this much further out.
_TAIL_SCALE = 2.0
_VALUES_AT_ONCE = 1 << 20


class Evidence(NamedTuple):
    """Each task's log evidence, and the importance sampler's effective sample size for it."""

    log_evidence: Float[AnyArray, " tasks"]
    effective_size: Float[AnyArray, " tasks"]  # infinite if the evidence is exact


class HeldOutPosterior(NamedTuple):
    """What is needed to predict more rows of the held-out tasks."""

    tasks: TaskMarginals
    common: Float[AnyArray, " common"]
    params: PyTree  # the likelihood's, repeated for each component


class FoldEstimate(NamedTuple):
    """EM's estimate of the shared quantities in one fold, and a summary of the rows it fitted."""

    joint: Joint
    values: Values
    gram: Gram  # of the fitted rows, per component
    # These are needed only if the prior's atoms are integrated out.
    responsibilities: Float[AnyArray, "components tasks"] | None = None
    # The rows of the tasks after the fitted ones, which a prior in time absorbs one task at a time.
    later_gram: Gram | None = None

    def given_other_tasks(self, shared: Shared | None = None) -> Shared:
        """Return a prior of independent tasks, each distributed as it is given the others' rows.

        If the model's tasks are independent already, this returns `shared` itself, which by
        default is the model at `values`.
        """
        joint = self.joint
        analysis = analyse(joint)
        shared = shared or joint.shared_at(self.values)
        if not (analysis.coupled or analysis.sites("integrated")):
            return shared
        mixture = shared.mixture
        state = VariationalState(responsibilities=self.responsibilities, gram=None, families=None)
        factorisation = Factorisation.pending(joint, shared, ObservedData(self.gram), state)
        e_step_inputs = factorisation.e_step_inputs(shared)
        later_potential = self.later_gram and potential_of(joint, self.later_gram, shared.params)
        families = mixture.map(
            lambda family, inputs, later: family.given_other_tasks(inputs, later),
            e_step_inputs,
            mixture.split(later_potential),
        )
        return shared._replace(mixture=replace(mixture, families=tuple(families)))

    def forward_through(self, later: Responses) -> "FoldEstimate":
        """Return the estimate that predicts each of these later tasks from all earlier ones."""
        if not analyse(self.joint).coupled:
            return self
        gram = jax.tree.map(lambda array: np.asarray(array)[None], later.gram.without_total())
        # Under an inexact likelihood, the later rows' Gaussian sites have to be fitted first.
        without_later_rows = self._replace(later_gram=jax.tree.map(np.zeros_like, gram))
        return self._replace(later_gram=without_later_rows.variational_state(later).gram or gram)

    def variational_state(self, held_out: HeldOutData) -> VariationalState:
        """Fit the held-out tasks' variational parameters, with the shared quantities fixed."""
        gram = held_out.initial_gram(self.joint)
        start = first_state(self.joint, None, gram and gram.without_total())
        if not jax.tree.leaves(start):
            return start
        estimate, held_out = device_put((self, held_out))

        # `ascend` iterates on shared values and a variational state. Here there are no values.
        def step(state: SplitState) -> Step:
            return _variational_step(estimate, held_out, state.variational)

        ascent = ascend(step, ((), start), _MAX_STEPS, _TOLERANCE * self.joint.num_tasks)
        return ascent.state.variational

    def evidence(self, held_out: HeldOutData) -> Evidence:
        """Return the evidence of each held-out task."""
        return in_double(evidence_at, self, held_out, self.variational_state(held_out))

    def posterior(self, responses: HeldOutData) -> HeldOutPosterior:
        """Return the held-out tasks' posterior, given these rows of theirs."""
        return in_double(_posterior_at, self, responses, self.variational_state(responses))


@partial(jit, optimise="if large")
def _variational_step(
    estimate: FoldEstimate, held_out: HeldOutData, state: VariationalState
) -> Step:
    joint, shared = estimate.joint, estimate.given_other_tasks()
    return step_at(BOUND, joint, shared, held_out.observed(joint, shared), state)


@partial(jit, optimise="if large")
def _posterior_at(
    estimate: FoldEstimate, responses: HeldOutData, state: VariationalState
) -> HeldOutPosterior:
    joint, shared = estimate.joint, estimate.given_other_tasks()
    observed = responses.observed(joint, shared)
    factorisation = Factorisation.of(joint, shared, observed, state)
    expected = expect(joint, shared, observed, factorisation, BOUND)
    marginals = TaskMarginals(
        log_responsibilities=expected.log_responsibilities,
        mean=expected.moments.mean,
        cov=expected.moments.cov,
        with_common=None,
        local_stats=expected.local_stats,
        local={},
    )
    params = jax.tree.map(
        lambda array: jnp.broadcast_to(array, (shared.mixture.size, *jnp.shape(array))),
        shared.params,
    )
    return HeldOutPosterior(tasks=marginals, common=shared.common, params=params)


@partial(jit, static_argnames="num_points", optimise="if large")
def evidence_at(
    estimate: FoldEstimate,
    held_out: HeldOutData,
    state: VariationalState,
    num_points: int = _NUM_POINTS,
) -> Evidence:
    """Return each task's evidence, with this variational state as the sampler's proposal."""
    joint, shared = estimate.joint, estimate.given_other_tasks()
    observed = held_out.observed(joint, shared)
    constant = held_out.constant(joint, shared)
    e_step_inputs = Factorisation.pending(joint, shared, observed, state).e_step_inputs(shared)
    # The number of values per task that cannot be integrated out in closed form.
    width = density_width(shared.mixture, e_step_inputs, observed.rows)

    def log_density(point: Array) -> Array:
        standard_normal = jnp.broadcast_to(point, (joint.num_tasks, width))
        log_odds = densities(joint, shared, e_step_inputs, observed.rows, standard_normal)[0]
        return jax.nn.logsumexp(log_odds, axis=0) + constant

    if not width:
        return Evidence(log_density(jnp.zeros(0)), jnp.full(joint.num_tasks, jnp.inf))
    points, log_weights = _weighted_points(width, num_points)
    num_responses = 0 if observed.rows is None else observed.rows.y.size
    values_per_point = (joint.num_tasks * width + num_responses) * shared.mixture.size
    # A batch that divides the points evenly leaves no remainder to compile.
    batch_size = int(np.gcd(len(points), 1 << (_VALUES_AT_ONCE // values_per_point).bit_length()))
    log_terms = jax.lax.map(log_density, points, batch_size=batch_size) + log_weights[:, None]
    log_evidence = jax.nn.logsumexp(log_terms, axis=0)
    effective_size = jnp.exp(2 * log_evidence - jax.nn.logsumexp(2 * log_terms, axis=0))
    return Evidence(log_evidence, effective_size)


@cache
def _weighted_points(width: int, count: int) -> tuple[Floats, Floats]:
    """Return points, and log weights under which the standard normal integrates to exactly 1."""
    central = even_points(width, count)
    tail = _TAIL_SCALE * even_points(width, count // 4)
    points = np.vstack([central, tail])
    log_central = standard_log_density(points)
    log_tail = standard_log_density(points / _TAIL_SCALE) - width * np.log(_TAIL_SCALE)
    log_proposal = np.logaddexp(log_central + np.log(len(central)), log_tail + np.log(len(tail)))
    return points, -log_proposal - np.logaddexp.reduce(log_central - log_proposal)
