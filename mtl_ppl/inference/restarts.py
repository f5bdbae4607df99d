"""Find the mode: screen several starts where there are local optima, and finish the best."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from mtl_ppl.data.columns import Floats
from mtl_ppl.expectation import State, first_state
from mtl_ppl.inference.ascent import Ascent
from mtl_ppl.inference.climb import Climber, Point, Settings, Summit, make_plan
from mtl_ppl.inference.engine import Problem
from mtl_ppl.joint import Joint
from mtl_ppl.messages import progress_bar
from mtl_ppl.outline import outline_of
from mtl_ppl.pilot import Pilot
from mtl_ppl.posteriors.base import random_keys
from mtl_ppl.prior import Prior, Values

_HOLDING_STEPS = 4
_SCREENING_STEPS = 20
_SCREENING_TOLERANCE = 1e-6
_MOST_REVISIONS = 100
# A gain in nats that is not just a longer climb up the same hill.
_WORTHWHILE = 0.1


class Mode(NamedTuple):
    joint: Joint  # with more components, if the prior asked for them
    values: Values
    state: State
    ascent: Ascent


def find_mode(settings: Settings, problem: Problem, seed: int, progress: bool | None) -> Mode:
    """Maximise over the shared sites and the variational parameters."""
    pilot = Pilot(problem.gram, problem.spread, problem.joint.likelihood.exact)
    rng = np.random.default_rng(seed)
    with progress_bar("EM", None, progress) as bar:
        while isinstance(found := _attempt(settings, problem, pilot, rng, bar), Prior):
            problem = problem._replace(joint=replace(problem.joint, prior=found))
            problem.require_room()
    return found


def _attempt(
    settings: Settings, problem: Problem, pilot: Pilot, rng: np.random.Generator, bar: tqdm
) -> Mode | Prior:
    """Return the mode, or a larger prior if this one has too few components."""
    joint, prior = problem.joint, problem.joint.prior
    space, number = joint.space(np.zeros(len(joint.terms.common))), outline_of(joint).components
    shares = _distinct(prior._initial_shares(pilot, number, rng)) if number > 1 else [None]
    starts = [
        prior._initial_values(space, pilot, rng if index else None)
        for index in range(max(prior._num_starts, len(shares)))
    ]
    climber = Climber(make_plan(settings, problem, starts[0]), problem, bar)
    sites = None if problem.rows is None else problem.gram
    points = (
        climber.point(
            values, first_state(joint, shares[index % len(shares)], sites), random_keys(rng)
        )
        for index, values in enumerate(starts)
    )
    earlier: list[float] = []
    if len(starts) == 1 and number == 1:
        point = next(points)
    else:
        best = max(
            (_screen(climber, settings, point) for point in points), key=lambda s: s.objective
        )
        if number > 1:
            best = _revise(climber, settings, best, pilot)
            if larger := prior._enlarged(best.shares):
                return larger
        point, earlier = best.point, best.ascent.history
    ascent = climber.climb(point, settings).ascent
    history = [value for value in earlier if value < ascent.history[0]] + ascent.history
    return Mode(joint, ascent.step.extras.values, ascent.state[1], ascent._replace(history=history))


def _distinct(shares: list[Floats]) -> list[Floats | None]:
    return list({own.tobytes(): own for own in shares}.values())


def _screen(climber: Climber, settings: Settings, point: Point, hold: bool = True) -> Summit:
    """Climb a little. The shares are first held, so that wide components cannot blur them."""
    rough = settings._replace(tolerance=max(settings.tolerance, _SCREENING_TOLERANCE))
    if hold and point.state.shares is not None:
        point = climber.climb(point, rough._replace(max_steps=_HOLDING_STEPS), True).point
    return climber.climb(point, rough._replace(max_steps=min(settings.max_steps, _SCREENING_STEPS)))


def _revise(climber: Climber, settings: Settings, best: Summit, pilot: Pilot) -> Summit:
    """Take the prior's proposals for other shares, for as long as one of them gains."""
    for _ in range(_MOST_REVISIONS):
        for shares in climber.joint.prior._revisions(best.shares, pilot):
            point = best.point._replace(state=best.point.state._replace(shares=shares))
            trial = _screen(climber, settings, point, hold=False)
            if trial.objective > best.objective + _WORTHWHILE:
                best = trial
                break
        else:
            break
    return best
