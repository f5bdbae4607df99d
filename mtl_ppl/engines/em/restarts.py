"""Find the mode: screen several starts where there are local optima, and finish the best."""

from collections.abc import Iterable
from dataclasses import replace
from heapq import nlargest
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.blocks import Blocks
from mtl_ppl.core.e_step import VariationalState, first_state
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.base import GramProblem
from mtl_ppl.engines.em.laplace_sites import land
from mtl_ppl.engines.em.plan import make_plan
from mtl_ppl.engines.em.resume import resumed
from mtl_ppl.engines.em.run import EMPoint, EMResult, EMRunner, EMSettings
from mtl_ppl.optimize.fixed_point import Ascent
from mtl_ppl.posteriors.base import random_keys
from mtl_ppl.priors.base import Prior, Values
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.support.messages import progress_bar

_HOLDING_STEPS = 3
_FIRST_STEPS = 6
_FINALISTS = 3
_FURTHER_STEPS = 20
_SCREENING_TOLERANCE = 1e-6
_MOST_REVISIONS = 100
# A gain in nats that is not just a longer climb up the same hill.
_WORTHWHILE = 0.1
# A mode this many nats below another holds no share of the posterior that a sampler could see.
_NEGLIGIBLE = 10.0


class Mode(NamedTuple):
    joint: Joint  # with more components, if the prior asked for them
    values: Values
    state: VariationalState
    ascent: Ascent
    blocks: Blocks


def find_mode(settings: EMSettings, problem: GramProblem, seed: int, progress: bool | None) -> Mode:
    """Maximise over the shared sites and the variational parameters."""
    warm_start = WarmStart(
        problem.gram, problem.spread, problem.joint.likelihood.exact, problem.processes
    )
    rng = np.random.default_rng(seed)
    with progress_bar("EM", None, progress) as bar:
        while isinstance(found := _attempt(settings, problem, warm_start, rng, bar), Prior):
            problem = problem._replace(joint=replace(problem.joint, prior=found))
            problem.require_room()
    return found


def find_modes(
    settings: EMSettings, problem: GramProblem, seed: int, progress: bool | None, count: int
) -> list[Mode]:
    """Return the highest mode first, then one from each other search that found any mass.

    There are `count` searches, each with restarts of its own, unless the prior has one mode.
    """
    modes = [find_mode(settings, problem, seed, progress)]
    joint = modes[0].joint
    if has_local_optima(joint):
        for own in np.random.default_rng(seed).integers(2**32, size=count - 1):
            modes.append(
                find_mode(settings, problem._replace(joint=joint, init=None), int(own), progress)
            )
    modes.sort(key=lambda mode: -mode.ascent.history[-1])
    floor, prior = modes[0].ascent.history[-1] - _NEGLIGIBLE, modes[0].joint.prior
    return [m for m in modes if m.ascent.history[-1] >= floor and m.joint.prior == prior]


def has_local_optima(joint: Joint) -> bool:
    """Whether searches from other seeds may end elsewhere."""
    return joint.prior._num_starts > 1 or joint.prior.is_custom or analyse(joint).components > 1


def _attempt(
    settings: EMSettings,
    problem: GramProblem,
    warm_start: WarmStart,
    rng: np.random.Generator,
    bar: tqdm,
) -> Mode | Prior:
    """Return the mode, or a larger prior if this one has too few components."""
    joint, prior = problem.joint, problem.joint.prior
    space, number = joint.space(np.zeros(len(joint.terms.common))), analyse(joint).components
    is_fresh = problem.init is None
    responsibilities: list[Any] = [None]
    if is_fresh and number > 1:
        responsibilities = _distinct(
            prior._initial_shares(warm_start, number, rng), problem.processes
        )
    starts = [
        prior._initial_values(space, warm_start, rng if index else None)
        for index in range(max(prior._num_starts, len(responsibilities)) if is_fresh else 1)
    ]
    runner = EMRunner(
        make_plan(settings.hyperprior, settings.bound, problem, starts[0]), problem, bar, settings
    )
    sites = None if problem.rows is None else problem.gram
    points = (
        runner.point(
            values,
            first_state(joint, responsibilities[index % len(responsibilities)], sites),
            random_keys(rng),
        )
        for index, values in enumerate(starts)
    )
    earlier: list[float] = []
    if problem.init is not None:
        point = resumed(runner, settings, problem.init, first_state(joint, None, sites))
    elif len(starts) == 1 and number == 1:
        point = next(points)
    else:
        best = _best_of(runner, settings, points)
        if number > 1:
            best = _revise(runner, settings, best, warm_start)
            if larger := prior._enlarged(problem.processes.sum(best.responsibilities.sum(axis=1))):
                return larger
        point, earlier = best.point, best.ascent.history
    finish = land if settings.exact_zeros else EMRunner.climb
    ascent = finish(runner, point, settings).ascent
    history = [value for value in earlier if value < ascent.history[0]] + ascent.history
    ascent = ascent._replace(history=history)
    return Mode(joint, ascent.step.extras.values, ascent.state[1], ascent, runner.blocks)


def _distinct(responsibilities: list[Floats], processes: ProcessGroup) -> list[Floats]:
    differs = processes.sum(
        np.array([[not np.array_equal(a, b) for b in responsibilities] for a in responsibilities])
    )
    return [own for index, own in enumerate(responsibilities) if differs[index, :index].all()]


def _briefly(
    runner: EMRunner, settings: EMSettings, point: EMPoint, steps: int, hold: bool = False
) -> EMResult:
    tolerance = max(settings.tolerance, _SCREENING_TOLERANCE)
    rough = settings._replace(tolerance=tolerance, max_steps=min(settings.max_steps, steps))
    return runner.climb(point, rough, hold)


def _height(result: EMResult) -> float:
    """Starts that differ only in their labels tie, and the first wins however the sums round."""
    return round(result.objective, 6)


def _best_of(runner: EMRunner, settings: EMSettings, points: Iterable[EMPoint]) -> EMResult:
    """Climb a little from each point, and further from the best few."""

    def first_leg(point: EMPoint) -> EMResult:
        if point.state.responsibilities is not None:
            # The components start wide, and would blur the shares before they fitted them.
            point = _briefly(runner, settings, point, _HOLDING_STEPS, hold=True).point
        return _briefly(runner, settings, point, _FIRST_STEPS)

    finalists = nlargest(_FINALISTS, map(first_leg, points), key=_height)
    return max(
        (_briefly(runner, settings, own.point, _FURTHER_STEPS) for own in finalists), key=_height
    )


def _revise(
    runner: EMRunner, settings: EMSettings, best: EMResult, warm_start: WarmStart
) -> EMResult:
    """Take the prior's proposals for other shares, for as long as one of them gains."""
    for _ in range(_MOST_REVISIONS):
        for responsibilities in runner.joint.prior._revisions(best.responsibilities, warm_start):
            point = best.point._replace(
                state=best.point.state._replace(responsibilities=responsibilities)
            )
            point = _briefly(runner, settings, point, 1, hold=True).point
            trial = _briefly(runner, settings, point, 1)
            if trial.objective > best.objective + _WORTHWHILE:
                best = _briefly(runner, settings, trial.point, _FURTHER_STEPS)
                break
        else:
            break
    return best
