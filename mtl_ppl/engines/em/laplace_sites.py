"""EM with exact zeros in the Laplace sites outside the linear block, such as a sparse basis.

Plain EM does not give those zeros. Its gradient search stalls beside a kink, and its extrapolated
closed forms stop very near the kink but not on it.
"""

from functools import cache, partial
from operator import attrgetter

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtl_ppl.core.analysis import FreeSite, flatten
from mtl_ppl.core.e_step import ObservedData, VariationalState
from mtl_ppl.core.joint import Evaluation, Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.em.objective import Objective
from mtl_ppl.engines.em.run import EMPoint, EMResult, EMRunner, EMSettings
from mtl_ppl.optimize.curvature import curvature_matrix
from mtl_ppl.optimize.quasi_newton import (
    BACKTRACKING,
    SearchSettings,
    Trial,
    maximise_with_restarts,
)
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.mode.coordinates import SharedPoint, coordinates_of
from mtl_ppl.runtime.backend import device_put
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import Values

# Rotating a basis leaves its zeros within this many Laplace scales of the kink.
_ROUNDING = 1e-10
# In nats. The gradient is taken where EM stopped, short of its limit, so it may predict a gain of
# this size that is not there.
_NEGLIGIBLE = 1e-3
_STEPS_PER_CURVATURE = 12
# The fraction of the penalty under which a second start is found.
_RELAXED = 0.01


def maximise_with_zeros(runner: EMRunner, start: EMPoint, settings: EMSettings) -> EMResult:
    """Maximise the objective, and put each Laplace value on its kink if its mode lies there."""
    searched = [site for site in runner.plan.searched if site.laplace]
    if not searched:
        return _with_exact_zeros(runner, runner.maximise(start, settings))
    brief = settings._replace(max_steps=min(settings.max_steps, _STEPS_PER_CURVATURE))
    starts = [runner.maximise(start, brief)]
    if not all(site.linear for site in searched):
        # A basis of zeros is always a local mode, and the full penalty draws nearby starts to it.
        first = EMResult(start, runner.iterate(start, brief))
        starts.append(_penalised_search(runner, brief, first, _RELAXED, min_gain=np.inf))
    ends = [_penalised_search(runner, settings, result) for result in starts]
    return _with_exact_zeros(runner, max(ends, key=attrgetter("objective")))


def _with_exact_zeros(runner: EMRunner, result: EMResult) -> EMResult:
    """Give each Laplace site that has a closed form its last plain update, which has the zeros."""
    laplace = runner.analysis.sites("laplace")
    sites = tuple(site for site in laplace if site.name in runner.plan.by_prior)
    if not sites:
        return result
    step = result.ascent.step
    updates = {site.name: step.proposal.shared.values[site.name] for site in sites}
    values = _rounded(sites, runner.joint, step.extras.values | updates)
    step = step._replace(extras=step.extras._replace(values=values))
    return result._replace(ascent=result.ascent._replace(step=step))


def _penalised_search(
    runner: EMRunner,
    settings: EMSettings,
    start: EMResult,
    strength: float = 1.0,
    min_gain: float = _NEGLIGIBLE,
) -> EMResult:
    """Search over the sites with no closed form, treating Laplace priors as an l1 penalty.

    The penalty is multiplied by `strength`. The search restarts from a fresh curvature until a run
    gains no more than `min_gain`. Its points are in the coordinates of `SharedPoint`.
    """
    sites, joint = runner.plan.searched, runner.problem.joint
    tolerance = runner.tolerance(settings)
    objective = Objective(hyperprior=True, bound=settings.bound)
    on_device = device_put((joint, runner.problem.observed))
    held = start.ascent.step.extras.values
    origin, rates = map(np.asarray, _coordinates(sites, joint, held))

    def gradient_after(result: EMResult, point: Floats) -> Floats:
        values, state = result.ascent.step.extras.values, result.point.state
        return np.asarray(_smooth_gradient(objective, sites, *on_device, values, state, point))

    def trial_at(point: Floats, earlier: EMResult) -> Trial[EMResult]:
        searched = np.asarray(_unconstrained(sites, joint, held, point))
        ascent = runner.iterate(earlier.point._replace(searched=searched), settings)
        result = EMResult.of(searched, ascent)
        return Trial(
            point=point,
            value=result.objective + (1 - strength) * float(rates @ np.abs(point)),
            rounding=max(float(ascent.step.rounding), tolerance),
            gradient=cache(lambda: gradient_after(result, point)),
            inner=result,
        )

    maximum = maximise_with_restarts(
        lambda point, nearby, _: trial_at(point, nearby.inner),
        trial_at(origin, start),
        lambda trial: curvature_matrix(partial(gradient_after, trial.inner), trial.point),
        SearchSettings(BACKTRACKING, settings.max_steps, tolerance, _NEGLIGIBLE),
        strength * rates,
        steps_per_run=_STEPS_PER_CURVATURE,
        min_gain=max(tolerance, min_gain),
    )
    result, stop_reason = maximum.end.inner, maximum.stop_reason
    # EM often ends in a stall if local sites have kinks too, and has then gone as far as it can.
    # So only its step limit counts against the search.
    if result.ascent.stop_reason == StopReason.STEP_LIMIT:
        stop_reason = StopReason.STEP_LIMIT
    ascent = result.ascent._replace(history=maximum.history, stop_reason=stop_reason)
    return result._replace(ascent=ascent)


@partial(jit, static_argnames="sites")
def _coordinates(sites: tuple[FreeSite, ...], joint: Joint, values: Values) -> tuple[Array, Array]:
    """Return the point that has these values, and the rate of the penalty on each coordinate."""
    point = coordinates_of(joint.evaluate(values), sites)
    return point, SharedPoint.at(joint, values, sites, point).rates


@partial(jit, static_argnames="sites")
def _unconstrained(sites: tuple[FreeSite, ...], joint: Joint, held: Values, point: Array) -> Array:
    """Convert a point from the coordinates of `SharedPoint` to those of `EMPoint.searched`."""
    return flatten(SharedPoint.at(joint, held, sites, point).evaluation.unconstrained, sites)


@partial(jit, static_argnames="sites")
def _rounded(sites: tuple[FreeSite, ...], joint: Joint, values: Values) -> Values:
    """Return the values, with those that are within rounding of a kink put on it."""
    point = coordinates_of(joint.evaluate(values), sites)
    point = jnp.where(jnp.abs(point) > _ROUNDING, point, 0.0)
    return SharedPoint.at(joint, values, sites, point).evaluation.values


@partial(jit, static_argnames=("objective", "sites"))
def _smooth_gradient(
    objective: Objective,
    sites: tuple[FreeSite, ...],
    joint: Joint,
    observed: ObservedData,
    values: Values,
    state: VariationalState,
    point: Array,
) -> Array:
    """Return the objective's gradient without the l1 penalty, with the variational state held."""

    def value_at(point: Array) -> Array:
        def unpenalised(values: Values) -> Evaluation:
            return SharedPoint.at(joint, values, sites, point).evaluation

        return objective.given(sites, joint, unpenalised, values, observed, state)

    return jax.grad(value_at)(point)
