"""The joint mode of the tasks and of the shared sites that only shift them, from EM's estimate.

The tasks are maximised out, which leaves a small problem in the shared sites. BFGS solves that,
starting from the curvature of EM's linear block.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from mtl_ppl.core.analysis import FreeSite, analyse, coordinates_where
from mtl_ppl.core.e_step import Factorisation, VariationalState
from mtl_ppl.core.linear_block import Linearised
from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.lasso import positive_definite
from mtl_ppl.optimize.quasi_newton import BACKTRACKING, Maximum, SearchSettings, Trial, maximise
from mtl_ppl.optimize.stopping import NotFiniteError, StopReason
from mtl_ppl.posteriors.mode.coordinates import SharedPoint, coordinates_of, with_known_atoms
from mtl_ppl.posteriors.mode.newton import ModeProblem, NewtonState, Smoothing
from mtl_ppl.posteriors.mode.task_modes import (
    BLURS,
    NEGLIGIBLE,
    ROUNDING,
    TaskModes,
    TaskModeSolver,
)
from mtl_ppl.runtime.compiled import jit


class JointMode(NamedTuple):
    end: Trial[TaskModes]
    history: list[float]
    stop_reason: StopReason
    sites: tuple[FreeSite, ...]  # the shared ones that were sought
    curvature: Floats  # in those, as it was guessed at the start

    @property
    def modes(self) -> TaskModes:
        return self.end.inner

    @property
    def newton_state(self) -> NewtonState:
        return self.modes.newton_state


def find_joint_mode(
    problem: ModeProblem,
    state: VariationalState | None,
    max_steps: int,
    tolerance: float,
    bar: tqdm,
) -> JointMode:
    """Maximise from the values that the problem holds. `tolerance` is in nats.

    `state` is EM's. If it is None, every shared site is held and only the tasks move.
    """
    sites: tuple[FreeSite, ...] = ()
    origin, curvature = np.zeros(0), np.zeros((0, 0))
    if state is not None:
        sites = tuple(
            site for site in analyse(problem.joint).free if site.linear or site.integrated
        )
        origin, curvature = _start(sites, problem, state)
    search = _Search(TaskModeSolver(sites, problem), sites, curvature, max_steps, tolerance, bar)
    modes, blurs = search.solver.first(origin)
    start = search.trial_of(origin, modes)
    if not np.isfinite(start.value):
        raise NotFiniteError("The density is not finite at the start of the search for its mode.")
    maximum = search.climb(start)
    if maximum.stop_reason == StopReason.STALLED and not blurs:
        # If the tasks have no coordinates, a kink in the likelihood shows only in this search.
        blurs = BLURS
    for blur in blurs:
        maximum = search.climb(search.trial_at(maximum.end.point, maximum.end, blur))
    return search.mode_at(maximum)


def joint_mode_near(
    problem: ModeProblem,
    earlier: JointMode,
    blur: float,
    max_steps: int,
    tolerance: float,
    bar: tqdm,
) -> JointMode:
    """Maximise from the mode of a like problem. The value is not finite if the start's is not."""
    solver = TaskModeSolver(earlier.sites, problem)
    search = _Search(solver, earlier.sites, earlier.curvature, max_steps, tolerance, bar)
    start = search.trial_at(earlier.end.point, earlier.end, blur)
    if not np.isfinite(start.value):
        return search.mode_at(Maximum(start, [], StopReason.STALLED))
    return search.mode_at(search.climb(start))


class _Search(NamedTuple):
    """The search in the shared sites."""

    solver: TaskModeSolver
    sites: tuple[FreeSite, ...]
    curvature: Floats
    max_steps: int
    tolerance: float
    bar: tqdm

    def trial_of(self, point: Floats, modes: TaskModes) -> Trial[TaskModes]:
        self.bar.update()
        at_modes = modes.newton_state
        of_shared = float(at_modes.shared_log_density)
        return Trial(
            point=point,
            value=of_shared + float(at_modes.log_densities.sum()),
            rounding=ROUNDING * (abs(of_shared) + float(at_modes.magnitudes.sum())),
            gradient=lambda: np.asarray(at_modes.shared_gradient),
            inner=modes,
        )

    def trial_at(self, point: Floats, nearby: Trial[TaskModes], blur: float) -> Trial[TaskModes]:
        return self.trial_of(
            point, self.solver.maximise(point, nearby.inner.x, Smoothing(blur=blur))
        )

    def climb(self, start: Trial[TaskModes]) -> Maximum[TaskModes]:
        def evaluate(point: Floats, nearby: Trial[TaskModes]) -> Trial[TaskModes]:
            return self.trial_at(point, nearby, nearby.inner.blur)

        settings = SearchSettings(BACKTRACKING, self.max_steps, self.tolerance, NEGLIGIBLE)
        rates = np.asarray(start.inner.newton_state.shared_rates)
        return maximise(evaluate, start, self.curvature, settings, rates)

    def mode_at(self, maximum: Maximum[TaskModes]) -> JointMode:
        stop_reason = maximum.stop_reason
        if stop_reason == StopReason.CONVERGED and not maximum.end.inner.converged:
            stop_reason = StopReason.STALLED
        return JointMode(maximum.end, maximum.history, stop_reason, self.sites, self.curvature)


def _start(
    sites: tuple[FreeSite, ...], problem: ModeProblem, state: VariationalState
) -> tuple[Floats, Floats]:
    """Return EM's estimate, with any atoms at their posterior means, and the curvature there."""
    if not sites:
        return np.zeros(0), np.zeros((0, 0))
    point, gradient, curvature = map(np.array, _quadratic_at_estimate(sites, problem, state))
    curvature = positive_definite(curvature[None])[0]
    is_atom = coordinates_where(sites, lambda site: site.integrated)
    point[is_atom] += np.linalg.solve(curvature[is_atom][:, is_atom], gradient[is_atom])
    return point, curvature


@partial(jit, static_argnames="sites")
def _quadratic_at_estimate(
    sites: tuple[FreeSite, ...], problem: ModeProblem, state: VariationalState
) -> tuple[Array, Array, Array]:
    """Return EM's estimate of these sites, and the linear block's gradient and curvature there."""
    joint, held = problem.joint, problem.held
    none_vacant = jnp.zeros_like(problem.assignment.vacant)

    def log_prior(point: Array) -> tuple[Array, tuple[list[Array], Array]]:
        at_point = SharedPoint.at(joint, held, sites, point)
        shared = at_point.evaluation.shared
        families = with_known_atoms(shared.mixture, none_vacant).families
        return at_point.smooth, ([family.mean for family in families], shared.common)

    evaluation = joint.evaluate(held)
    point = coordinates_of(evaluation, sites)
    # The first copy is differentiated again, and the second is passed through.
    (hessian, (of_means, of_common)), (slope, _) = jax.jacfwd(
        lambda point: (jax.grad(log_prior, has_aux=True)(point),) * 2, has_aux=True
    )(point)
    mixture = with_known_atoms(evaluation.shared.mixture, none_vacant)
    shared = evaluation.shared._replace(mixture=mixture)
    linearised = Linearised(
        shared=shared, of_means=of_means, of_common=of_common, slope=slope, hessian=hessian
    )
    factorisation = Factorisation.of(joint, shared, problem.observed, state)
    gradient, curvature = linearised.quadratic(factorisation)
    return point, gradient, curvature
