"""The joint mode of the tasks' coefficients and the further factors' effects.

Given the effects, the tasks and the linear block go to their mode as they do with one factor, with
any exact zeros. What is left is smooth in the effects, and EM's normal posterior of those is a good
guess at its curvature.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.e_step import ObservedData, VariationalState, first_state
from mtl_ppl.core.groups import without_likelihood
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.traced import LocalStep
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import ChunkedRows, lay_out
from mtl_ppl.data.table import Table
from mtl_ppl.engines.em.adapt import settled_state, step_at
from mtl_ppl.engines.grouped.given_effects import gram_at, in_slots, sites_in_slots
from mtl_ppl.engines.grouped.task_prior import Cavities
from mtl_ppl.engines.map.joint_mode import JointMode, find_joint_mode, joint_mode_near
from mtl_ppl.kernels.potential import Moments
from mtl_ppl.kernels.rows import predictor
from mtl_ppl.likelihoods.adaptive import NORMAL
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.optimize.preconditioned import maximise_preconditioned
from mtl_ppl.optimize.quasi_newton import BACKTRACKING, SearchSettings, Trial
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.marginals import Estimate
from mtl_ppl.posteriors.mode.coordinates import Assignment
from mtl_ppl.posteriors.mode.newton import ModeEstimate, ModeProblem
from mtl_ppl.posteriors.mode.posterior import BOUND, PointPosterior, likeliest
from mtl_ppl.posteriors.mode.task_modes import BLURS, NEGLIGIBLE
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.solvers.grouped.components import Components, in_data_units
from mtl_ppl.solvers.grouped.objective import Point
from mtl_ppl.solvers.grouped.system import Solution
from mtl_ppl.support.types import Values


class ModeSettings(NamedTuple):
    max_steps: int
    tolerance: float  # in nats
    moves_shared: bool  # whether the linear block and any atoms go to their mode, or are held


class EffectsMode(NamedTuple):
    tasks: PointPosterior  # given the effects
    effects: Floats  # of the further factors
    history: list[float]
    stop_reason: StopReason

    def placed_in(self, estimate: Components, joints: list[Joint]) -> Components:
        """Return one component with its coefficients at this mode, and with no uncertainty."""
        tasks = self.tasks
        mean = np.concatenate([tasks.tasks.mean[0].ravel(), self.effects, tasks.common.mean[0]])
        further = (Estimate(x, np.zeros_like(x)) for x in in_data_units(joints, mean)[1:])
        return estimate._replace(
            mean=mean[None],
            covariances=(),
            local_stats=tasks.tasks.local_stats[:1],
            coef=(tasks.coef, *further),
        )


def joint_for_modes(joint: Joint) -> Joint:
    """Return the joint with its local sites as they were written, and none integrated out."""
    return replace(joint, local_step=LocalStep.GENERIC)


def find_effects_mode(
    at: Point, values: Values, table: Table, y: Floats, settings: ModeSettings, bar: tqdm
) -> EffectsMode:
    """Maximise from EM's posterior, with the tasks' shared quantities at `values`."""
    solution, fitted = at.solution, at.objective.priors[0].joint
    joint, assignment = joint_for_modes(fitted), _assignment(fitted, values, solution)
    rows = lay_out(table, y, joint.units, compiled=False, num_common=len(joint.terms.common))
    search = _Search(solution, joint, values, assignment, rows, settings, bar)

    effects = solution.effects[search.further]
    problem = search.problem_at(effects)
    state = search.state_at(effects, problem) if settings.moves_shared else None
    first = find_joint_mode(problem, state, settings.max_steps, settings.tolerance, bar)
    end = search.trial_of(effects, first)
    # A likelihood with a kink has been blurred, and is sharpened by stages here too.
    for blur in BLURS if first.modes.blur else (0.0,):
        evaluate = partial(search.trial_at, blur)
        maximum = maximise_preconditioned(
            evaluate,
            evaluate(end.point, end) if blur else end,
            search.times_covariance,
            SearchSettings(BACKTRACKING, settings.max_steps, settings.tolerance, NEGLIGIBLE),
        )
        end = maximum.end
    reason = maximum.stop_reason
    return EffectsMode(
        tasks=PointPosterior.at(joint, assignment, end.inner.newton_state.estimate),
        effects=end.point,
        history=maximum.history,
        stop_reason=end.inner.stop_reason if reason == StopReason.CONVERGED else reason,
    )


def _assignment(joint: Joint, values: Values, solution: Solution) -> Assignment:
    """Put each task in its likeliest component, with the further effects integrated out."""
    chosen = np.ones((1, joint.num_tasks))
    if analyse(joint).components > 1:
        joint, observed = without_likelihood(joint), Cavities.of(solution).observed
        state = settled_state(joint, values, observed, first_state(joint, None, None), NORMAL)
        chosen = likeliest(np.asarray(_log_responsibilities(joint, values, observed, state)))
    return Assignment(chosen, vacant=1 - chosen.max(axis=1))


@jit
def _log_responsibilities(
    joint: Joint, values: Values, observed: ObservedData, state: VariationalState
) -> Array:
    return step_at(NORMAL, joint, joint.shared_at(values), observed, state).extras


class _Search(NamedTuple):
    """The log density as a function of the further effects, with the rest at its mode."""

    solution: Solution
    joint: Joint
    values: Values
    assignment: Assignment
    rows: ChunkedRows
    settings: ModeSettings
    bar: tqdm

    @property
    def further(self) -> slice:
        """Where they are among all the effects."""
        return slice(self.solution.factors[0].size, None)

    def _padded(self, vector: Floats) -> Floats:
        """Return a column of all the effects, with zeros for the tasks."""
        return np.pad(vector, (self.further.start, 0))[:, None]

    def _rows_at(self, effects: Floats) -> ChunkedRows:
        added = (self.solution.system.design @ self._padded(effects))[:, 0]
        return self.rows._replace(offset=self.rows.offset + in_slots(self.rows, added))

    def problem_at(self, effects: Floats) -> ModeProblem:
        joint, rows = self.joint, self._rows_at(effects)
        observed = ObservedData(None, rows)
        if joint.likelihood.exact:
            gram = joint.likelihood.summarise(rows, joint.num_tasks, len(joint.terms.varying))
            observed = ObservedData(jax.tree.map(lambda x: np.asarray(x)[None], gram))
        return ModeProblem(joint, self.values, observed, self.assignment)

    def state_at(self, effects: Floats, problem: ModeProblem) -> VariationalState:
        """Return a variational state, from which the linear block's curvature is guessed."""
        joint, chosen, gram = self.joint, self.assignment.chosen, None
        if not joint.likelihood.exact:
            sites = sites_in_slots(self.rows, self.solution.sites)
            gram = gram_at(joint, self._rows_at(effects), sites)
            gram = jax.tree.map(lambda x: np.asarray(x)[0], gram)
        state = first_state(joint, chosen if len(chosen) > 1 else None, gram)
        if analyse(joint).exact:
            return state
        return settled_state(joint, self.values, problem.observed, state, BOUND)

    def trial_at(self, blur: float, effects: Floats, nearby: Trial[JointMode]) -> Trial[JointMode]:
        max_steps, tolerance = self.settings.max_steps, self.settings.tolerance
        problem = self.problem_at(effects)
        mode = joint_mode_near(problem, nearby.inner, blur, max_steps, tolerance, self.bar)
        return self.trial_of(effects, mode)

    def trial_of(self, effects: Floats, mode: JointMode) -> Trial[JointMode]:
        pull = self.solution.times_precision(self._padded(effects))[self.further, 0]

        def gradient() -> Floats:
            rows, estimate = self._rows_at(effects), mode.newton_state.estimate
            slopes = _row_slopes(self.joint.likelihood, rows, estimate, mode.modes.blur)
            of_rows = self.solution.system.design.T @ np.asarray(slopes)[rows.weights > 0]
            return of_rows[self.further] - pull

        value = mode.end.value - float(effects @ pull) / 2
        return Trial(effects, value, mode.end.rounding, gradient, mode)

    def times_covariance(self, vector: Floats) -> Floats:
        """Multiply by EM's posterior covariance of the further effects."""
        solution, column = self.solution, self._padded(vector)
        root, follows = solution.block.root, solution.follows
        of_block = follows @ (root @ (root.T @ (follows.T @ column)))
        return (solution.given.solve(column) + of_block)[self.further, 0]


@partial(jit, static_argnames="likelihood")
def _row_slopes(
    likelihood: BaseLikelihood, rows: ChunkedRows, estimate: ModeEstimate, blur: float
) -> Array:
    """Return the derivative of each row's weighted log-likelihood in its predictor."""
    coef, common = jnp.asarray(estimate.coef), jnp.asarray(estimate.common)
    moments = Moments(coef, blur * jnp.eye(coef.shape[1])[None], common)
    earlier = jnp.zeros((len(coef), likelihood.local_stats_size))
    sites = likelihood.expect(rows, estimate.params, moments, BOUND, earlier).sites
    assert sites is not None
    return rows.weights * (sites.shift - sites.precision * predictor(rows, coef, common))
