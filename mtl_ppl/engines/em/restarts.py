"""Find the mode: screen several starts where there are local optima, and finish the best."""

from collections.abc import Iterable
from dataclasses import replace
from heapq import nlargest
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from mtl_ppl.core.analysis import outline_of
from mtl_ppl.core.blocks import Blocks
from mtl_ppl.core.e_step import State, first_state
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.base import Problem
from mtl_ppl.engines.em.laplace_sites import land
from mtl_ppl.engines.em.resume import resumed
from mtl_ppl.engines.em.run import Climber, Point, Settings, Summit, make_plan
from mtl_ppl.optimize.fixed_point import Ascent
from mtl_ppl.posteriors.base import random_keys
from mtl_ppl.priors.base import Prior, Values
from mtl_ppl.priors.warm_start import Pilot
from mtl_ppl.runtime.processes import Team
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
    state: State
    ascent: Ascent
    blocks: Blocks


def find_mode(settings: Settings, problem: Problem, seed: int, progress: bool | None) -> Mode:
    """Maximise over the shared sites and the variational parameters."""
    pilot = Pilot(problem.gram, problem.spread, problem.joint.likelihood.exact, problem.team)
    rng = np.random.default_rng(seed)
    with progress_bar("EM", None, progress) as bar:
        while isinstance(found := _attempt(settings, problem, pilot, rng, bar), Prior):
            problem = problem._replace(joint=replace(problem.joint, prior=found))
            problem.require_room()
    return found


def find_modes(
    settings: Settings, problem: Problem, seed: int, progress: bool | None, count: int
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
    return joint.prior._num_starts > 1 or joint.prior._is_custom or outline_of(joint).components > 1


def _attempt(
    settings: Settings, problem: Problem, pilot: Pilot, rng: np.random.Generator, bar: tqdm
) -> Mode | Prior:
    """Return the mode, or a larger prior if this one has too few components."""
    joint, prior = problem.joint, problem.joint.prior
    space, number = joint.space(np.zeros(len(joint.terms.common))), outline_of(joint).components
    is_fresh = problem.init is None
    shares: list[Any] = [None]
    if is_fresh and number > 1:
        shares = _distinct(prior._initial_shares(pilot, number, rng), problem.team)
    starts = [
        prior._initial_values(space, pilot, rng if index else None)
        for index in range(max(prior._num_starts, len(shares)) if is_fresh else 1)
    ]
    climber = Climber(make_plan(settings, problem, starts[0]), problem, bar, settings)
    sites = None if problem.rows is None else problem.gram
    points = (
        climber.point(
            values, first_state(joint, shares[index % len(shares)], sites), random_keys(rng)
        )
        for index, values in enumerate(starts)
    )
    earlier: list[float] = []
    if problem.init is not None:
        point = resumed(climber, settings, problem.init, first_state(joint, None, sites))
    elif len(starts) == 1 and number == 1:
        point = next(points)
    else:
        best = _best_of(climber, settings, points)
        if number > 1:
            best = _revise(climber, settings, best, pilot)
            if larger := prior._enlarged(problem.team.sum(best.shares.sum(axis=1))):
                return larger
        point, earlier = best.point, best.ascent.history
    finish = land if settings.exact_zeros else Climber.climb
    ascent = finish(climber, point, settings).ascent
    history = [value for value in earlier if value < ascent.history[0]] + ascent.history
    ascent = ascent._replace(history=history)
    return Mode(joint, ascent.step.extras.values, ascent.state[1], ascent, climber.blocks)


def _distinct(shares: list[Floats], team: Team) -> list[Floats]:
    differs = team.sum(np.array([[not np.array_equal(a, b) for b in shares] for a in shares]))
    return [own for index, own in enumerate(shares) if differs[index, :index].all()]


def _briefly(
    climber: Climber, settings: Settings, point: Point, steps: int, hold: bool = False
) -> Summit:
    tolerance = max(settings.tolerance, _SCREENING_TOLERANCE)
    rough = settings._replace(tolerance=tolerance, max_steps=min(settings.max_steps, steps))
    return climber.climb(point, rough, hold)


def _height(summit: Summit) -> float:
    """Starts that differ only in their labels tie, and the first wins however the sums round."""
    return round(summit.objective, 6)


def _best_of(climber: Climber, settings: Settings, points: Iterable[Point]) -> Summit:
    """Climb a little from each point, and further from the best few."""

    def first_leg(point: Point) -> Summit:
        if point.state.shares is not None:
            # The components start wide, and would blur the shares before they fitted them.
            point = _briefly(climber, settings, point, _HOLDING_STEPS, hold=True).point
        return _briefly(climber, settings, point, _FIRST_STEPS)

    finalists = nlargest(_FINALISTS, map(first_leg, points), key=_height)
    return max(
        (_briefly(climber, settings, own.point, _FURTHER_STEPS) for own in finalists), key=_height
    )


def _revise(climber: Climber, settings: Settings, best: Summit, pilot: Pilot) -> Summit:
    """Take the prior's proposals for other shares, for as long as one of them gains."""
    for _ in range(_MOST_REVISIONS):
        for shares in climber.joint.prior._revisions(best.shares, pilot):
            point = best.point._replace(state=best.point.state._replace(shares=shares))
            point = _briefly(climber, settings, point, 1, hold=True).point
            trial = _briefly(climber, settings, point, 1)
            if trial.objective > best.objective + _WORTHWHILE:
                best = _briefly(climber, settings, trial.point, _FURTHER_STEPS)
                break
        else:
            break
    return best
