"""EM for the Laplace sites that it does not solve for, such as a basis, with exact zeros.

A gradient search stalls beside a kink, and an extrapolated closed form stops a hair away from it.
"""

from functools import partial
from operator import attrgetter

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtl_ppl.core.analysis import FreeSite, flatten
from mtl_ppl.core.e_step import Factorisation, ObservedData, VariationalState, expect
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.em import objective as flat
from mtl_ppl.engines.em.run import EMPoint, EMResult, EMRunner, EMSettings
from mtl_ppl.optimize.fixed_point import Ascent
from mtl_ppl.optimize.proximal import Limits, Spot, ascend_to_kinks
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.mode.coordinates import SharedPoint, coordinates_of
from mtl_ppl.priors.base import Values

# Turning a basis leaves its zeros within this many scales of the kink.
_ROUNDING = 1e-10
# The slope is taken where the inner iteration stopped, so it may promise this much in vain.
_NEGLIGIBLE = 1e-3
_STEPS_PER_CURVATURE = 12
_RELAXED = 0.01


def land(runner: EMRunner, start: EMPoint, settings: EMSettings) -> EMResult:
    """Climb, and put every such site on its kink if that is where its mode lies."""
    plan = runner.plan
    if any(site.laplace for site in plan.searched):
        rough = settings._replace(max_steps=min(settings.max_steps, _STEPS_PER_CURVATURE))
        starts = [runner.climb(start, rough)]
        if any(site.laplace and not site.linear for site in plan.searched):
            # A basis of zeros is always a local mode, and a start near it would fall in.
            first = EMResult(start, runner.iterate(start, rough))
            starts.append(_search(runner, rough, first, _RELAXED))
        ends = [_search(runner, settings, own) for own in starts]
        result = max(ends, key=attrgetter("objective"))
    else:
        result = runner.climb(start, settings)
    stepped = tuple(site for site in runner.analysis.sites("laplace") if site.name in plan.by_prior)
    if not stepped:
        return result
    step = result.ascent.step
    plain = {site.name: step.proposal[0].values[site.name] for site in stepped}
    values = _rounded(stepped, runner.joint, step.extras.values | plain)
    extras = step.extras._replace(values=values)
    return result._replace(ascent=result.ascent._replace(step=step._replace(extras=extras)))


def _search(
    runner: EMRunner, settings: EMSettings, result: EMResult, share: float = 1.0
) -> EMResult:
    """Climb with this share of the Laplace sites' penalty."""
    sites, joint, tolerance = (
        runner.plan.searched,
        runner.problem.joint,
        runner.tolerance(settings),
    )
    fixed = sites, settings.bound, *jax.device_put((joint, runner.problem.observed))
    held = result.ascent.step.extras.values
    point, rates = map(np.asarray, _coordinates(sites, joint, held))

    def slope(ascent: Ascent, point: Floats) -> Floats:
        return np.asarray(_slope(*fixed, ascent.step.extras.values, ascent.state[1], point))

    def visit(point: Floats, previous: Spot | None) -> Spot:
        searched = np.asarray(_unconstrained(sites, joint, held, point))
        earlier = (previous.inner if previous else result).point
        ascent = runner.iterate(earlier._replace(searched=searched), settings)
        own = EMResult(EMPoint(searched, *ascent.state), ascent)
        rounding = max(float(own.ascent.step.rounding), tolerance)
        height = own.objective + (1 - share) * float(rates @ np.abs(point))
        return Spot(point, height, rounding, slope(own.ascent, point), own)

    end, reason = visit(point, None), StopReason.STEP_LIMIT
    history, limits = [end.height], Limits(_STEPS_PER_CURVATURE, tolerance, _NEGLIGIBLE)
    for _ in range(0, settings.max_steps, _STEPS_PER_CURVATURE):
        inverse = np.linalg.inv(flat.curvature_root(partial(slope, end.inner.ascent), end.point))
        end, heights, last = ascend_to_kinks(visit, end, inverse.T @ inverse, share * rates, limits)
        history += heights[1:]
        gain = heights[-1] - heights[0]
        if last != StopReason.STEP_LIMIT and gain <= max(tolerance, _NEGLIGIBLE):
            reason = last
            break
    # The inner iteration often ends in a stall if local sites have kinks too, and is then done.
    if (ascent := end.inner.ascent).stop_reason == StopReason.STEP_LIMIT:
        reason = StopReason.STEP_LIMIT
    return end.inner._replace(ascent=ascent._replace(history=history, stop_reason=reason))


@partial(jax.jit, static_argnames="sites")
def _coordinates(sites: tuple[FreeSite, ...], joint: Joint, values: Values) -> tuple[Array, Array]:
    point = coordinates_of(joint.evaluate(values), sites)
    return point, SharedPoint.at(joint, values, sites, point).rates


@partial(jax.jit, static_argnames="sites")
def _unconstrained(sites: tuple[FreeSite, ...], joint: Joint, held: Values, point: Array) -> Array:
    return flatten(SharedPoint.at(joint, held, sites, point).evaluation.unconstrained, sites)


@partial(jax.jit, static_argnames="sites")
def _rounded(sites: tuple[FreeSite, ...], joint: Joint, values: Values) -> Values:
    point = coordinates_of(joint.evaluate(values), sites)
    point = jnp.where(jnp.abs(point) > _ROUNDING, point, 0.0)
    return SharedPoint.at(joint, values, sites, point).evaluation.values


@partial(jax.jit, static_argnames=("sites", "bound"))
def _slope(
    sites: tuple[FreeSite, ...],
    bound: str,
    joint: Joint,
    observed: ObservedData,
    values: Values,
    state: VariationalState,
    point: Array,
) -> Array:
    """Return the gradient of EM's objective less its kinks, with the variational state held."""

    def objective(point: Array) -> Array:
        evaluation, smooth, _ = SharedPoint.at(joint, values, sites, point)
        factorisation = Factorisation.of(joint, evaluation.shared, observed, state)
        return (
            smooth + expect(joint, evaluation.shared, observed, factorisation, bound).log_evidence
        )

    return jax.grad(objective)(point)
