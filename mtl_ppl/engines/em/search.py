"""A quasi-Newton search over the shared sites that have no closed-form M-step.

Each point that it tries is a run of EM over everything else, started from a nearby run.
"""

from collections.abc import Callable
from functools import cache

from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.em.step import EMExtras
from mtl_ppl.optimize.curvature import curvature_matrix
from mtl_ppl.optimize.fixed_point import Ascent
from mtl_ppl.optimize.quasi_newton import GOLDSTEIN, SearchSettings, Trial, maximise_with_restarts
from mtl_ppl.optimize.stopping import StopReason

_STEPS_PER_CURVATURE = 15
# Far from the mode, a run of EM need only converge to this fraction of the step's predicted gain,
# or to so many nats if that is less.
_SLACK, _MAX_SLACK = 1e-3, 1.0
# In nats. A search that stops with a larger gain predicted has stalled, as at a kink in a prior.
_NEGLIGIBLE = 5e-4

EMAscent = Ascent[EMExtras]


def search(
    run_em: Callable[[Floats, EMAscent | None, float], EMAscent],
    gradient_after: Callable[[EMAscent], Callable[[Floats], Floats]],
    start: Floats,
    max_steps: int,
    tolerance: float,
) -> tuple[Floats, EMAscent]:
    """Return the best point, and EM's run there with the whole search's history and stop reason.

    Args:
        run_em: Runs EM with the searched sites held at a point. It is also given an earlier run to
            start from, if there is one, and a gain in nats that is too small to pursue.
        gradient_after: Returns the gradient in the searched sites, as a function of them, with
            everything else held where a run left it.
        start: The searched sites' first unconstrained values.
        max_steps: The most quasi-Newton steps.
        tolerance: The gain in nats that counts as none.
    """

    def trial_of(point: Floats, ascent: EMAscent) -> Trial[EMAscent]:
        return Trial(
            point=point,
            value=ascent.history[-1],
            rounding=float(ascent.step.rounding),
            gradient=cache(lambda: gradient_after(ascent)(point)),
            inner=ascent,
        )

    def evaluate(point: Floats, nearby: Trial[EMAscent], predicted_gain: float) -> Trial[EMAscent]:
        slack = min(_SLACK * predicted_gain, _MAX_SLACK)
        return trial_of(point, run_em(point, nearby.inner, slack))

    def curvature_at(trial: Trial[EMAscent]) -> Floats:
        return curvature_matrix(gradient_after(trial.inner), trial.point)

    first = trial_of(start, run_em(start, None, 0.0))
    tolerance = max(tolerance, first.rounding)
    maximum = maximise_with_restarts(
        evaluate,
        first,
        curvature_at,
        SearchSettings(GOLDSTEIN, max_steps, tolerance, _NEGLIGIBLE),
        steps_per_run=_STEPS_PER_CURVATURE,
        min_gain=tolerance,
    )
    last_run, stop_reason = maximum.end.inner, maximum.stop_reason
    if stop_reason == StopReason.CONVERGED:
        stop_reason = last_run.stop_reason
    history = first.inner.history + maximum.history[1:]
    return maximum.end.point, last_run._replace(history=history, stop_reason=stop_reason)
