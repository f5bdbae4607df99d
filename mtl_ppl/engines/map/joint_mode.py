"""The joint mode of the tasks and of the shared sites that locate them, from EM's estimate.

The tasks are maximised out, which leaves a short problem in the shared sites. Its curvature
starts as that of EM's linear block, and is corrected by BFGS.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from mtl_ppl.core.analysis import FreeSite, analyse, flatten
from mtl_ppl.core.e_step import Factorisation, VariationalState
from mtl_ppl.core.linear_block import Linearised
from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.lasso import positive_definite
from mtl_ppl.optimize.proximal import Limits, Spot, ascend_to_kinks
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.mode.coordinates import SharedPoint, coordinates_of, with_known_atoms
from mtl_ppl.posteriors.mode.newton import ModeProblem, NewtonState, Smoothing
from mtl_ppl.posteriors.mode.task_modes import BLURS, NEGLIGIBLE, ROUNDING, Peak, Peaks


class JointMode(NamedTuple):
    newton_state: NewtonState
    history: list[float]
    stop_reason: StopReason


def find_joint_mode(
    mode_problem: ModeProblem, state: VariationalState, max_steps: int, tolerance: float, bar: tqdm
) -> JointMode:
    """Climb from the values that the scene holds. `state` is EM's, and `tolerance` is in nats."""
    sites = tuple(
        site for site in analyse(mode_problem.joint).free if site.linear or site.integrated
    )
    peaks = Peaks(sites, mode_problem)
    point, curvature = _start(sites, mode_problem, state)

    def spot(point: Floats, peak: Peak) -> Spot:
        bar.update()
        heights, base, sizes, _, slope, *_ = peak.newton_state
        rounding = ROUNDING * float(sizes.sum() + abs(base))
        return Spot(point, float(base + heights.sum()), rounding, slope, peak)

    def visit(point: Floats, previous: Spot) -> Spot:
        return spot(
            point, peaks.climb(point, previous.inner.x, Smoothing(blur=previous.inner.blur))
        )

    peak, blurs = peaks.first(point)
    if not np.isfinite(spot(point, peak).height):
        raise FloatingPointError(
            "The density is not finite at the start of the search for its mode. Check that the "
            "prior has a density for every value of its sites, or use EM()."
        )
    limits, rates = Limits(max_steps, tolerance, NEGLIGIBLE), peak.newton_state.rates
    end, history, reason = ascend_to_kinks(visit, spot(point, peak), curvature, rates, limits)
    if reason == StopReason.STALLED and not blurs:
        blurs = BLURS  # tasks with nothing of their own leave any kinks to the shared sites
    for blur in blurs:
        start = spot(end.point, peaks.climb(end.point, end.inner.x, Smoothing(blur=blur)))
        end, history, reason = ascend_to_kinks(visit, start, curvature, rates, limits)
    if reason == StopReason.CONVERGED and not end.inner.converged:
        reason = StopReason.STALLED
    return JointMode(end.inner.newton_state, history, reason)


def _start(
    sites: tuple[FreeSite, ...], mode_problem: ModeProblem, state: VariationalState
) -> tuple[Floats, Floats]:
    """Return EM's estimate, with any atoms at their posterior means, and its curvature."""
    if not sites:
        return np.zeros(0), np.zeros((0, 0))
    point, gradient, curvature, is_atom = map(np.array, _around(sites, mode_problem, state))
    curvature, atoms = positive_definite(curvature[None])[0], is_atom > 0
    point[atoms] += np.linalg.solve(curvature[atoms][:, atoms], gradient[atoms])
    return point, curvature


@partial(jax.jit, static_argnames="sites")
def _around(
    sites: tuple[FreeSite, ...], mode_problem: ModeProblem, state: VariationalState
) -> tuple[Array, ...]:
    joint, held, observed, choice = mode_problem

    def parts(point: Array) -> tuple[Array, Any]:
        evaluation, smooth, _ = SharedPoint.at(joint, held, sites, point)
        mixture = with_known_atoms(evaluation.shared.mixture, 0 * choice.vacant)
        return smooth, ([family.mean for family in mixture.families], evaluation.shared.common)

    evaluation = joint.evaluate(held)
    point, shared = coordinates_of(evaluation, sites), evaluation.shared
    (hessian, (of_means, of_common)), (slope, _) = jax.jacfwd(
        lambda point: (jax.grad(parts, has_aux=True)(point),) * 2, has_aux=True
    )(point)
    shared = shared._replace(mixture=with_known_atoms(shared.mixture, 0 * choice.vacant))
    around = Linearised(shared, of_means, of_common, slope, hessian)
    is_atom = flatten({site.name: jnp.ones(site.shape) for site in sites if site.integrated}, sites)
    return point, *around.quadratic(Factorisation.of(joint, shared, observed, state)), is_atom
