"""The last run of EM, for a model that may have Laplace sites, such as a sparse basis.

A basis of zeros is always a local mode, so it needs a second start. And extrapolated closed forms
stop very near a kink but not on it, whereas `MAP` promises exact zeros.
"""

from functools import partial
from operator import attrgetter

import jax.numpy as jnp

from mtl_ppl.core.analysis import FreeSite
from mtl_ppl.core.joint import Joint
from mtl_ppl.engines.em.run import EMPoint, EMResult, EMRunner, EMSettings
from mtl_ppl.posteriors.mode.coordinates import SharedPoint, coordinates_of
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import Values

# Rotating a basis leaves its zeros within this many Laplace scales of the kink.
_ROUNDING = 1e-10
# The second start is found under this fraction of the penalty, in so many steps.
_RELAXED, _RELAXED_STEPS = 0.01, 40


def finish(runner: EMRunner, start: EMPoint, settings: EMSettings) -> EMResult:
    """Maximise the objective, and put each Laplace value on its kink if its mode lies there."""
    result = runner.maximise(start, settings)
    is_sparse = any(site.laplace and not site.linear for site in runner.plan.searched)
    if is_sparse and settings.hyperprior and runner.problem.init is None:
        brief = settings._replace(max_steps=min(settings.max_steps, _RELAXED_STEPS))
        relaxed = runner.maximise(start, brief, penalty=_RELAXED).point
        result = max(result, runner.maximise(relaxed, settings), key=attrgetter("objective"))
    return _with_exact_zeros(runner, result) if settings.exact_zeros else result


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


@partial(jit, static_argnames="sites")
def _rounded(sites: tuple[FreeSite, ...], joint: Joint, values: Values) -> Values:
    """Return the values, with those that are within rounding of a kink put on it."""
    point = coordinates_of(joint.evaluate(values), sites)
    point = jnp.where(jnp.abs(point) > _ROUNDING, point, 0.0)
    return SharedPoint.at(joint, values, sites, point).evaluation.values
