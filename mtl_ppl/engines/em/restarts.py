"""Find the mode: screen several starts where there are local optima, and finish the best."""

from collections.abc import Iterable
from dataclasses import replace
from heapq import nlargest
from itertools import chain
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from mtl_ppl.core.analysis import analyse, coordinates_where
from mtl_ppl.core.blocks import Blocks
from mtl_ppl.core.e_step import VariationalState, first_state
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.scaled_sites import ScaledSites, scaled_sites
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.base import GramProblem
from mtl_ppl.engines.em import grouping
from mtl_ppl.engines.em.laplace_sites import finish
from mtl_ppl.engines.em.plan import make_plan
from mtl_ppl.engines.em.resume import resumed
from mtl_ppl.engines.em.run import EMPoint, EMResult, EMRunner, EMSettings
from mtl_ppl.engines.em.scales import Scales, held_from_start, with_scales
from mtl_ppl.engines.em.starts import num_starts, searched_start, starts_of_parts
from mtl_ppl.likelihoods.adaptive import ADAPTIVE, NORMAL
from mtl_ppl.optimize.fixed_point import Ascent
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.base import random_keys
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.support.messages import progress_bar
from mtl_ppl.support.types import Values

_HOLDING_STEPS = 3
_FIRST_STEPS = 6
_FINALISTS = 3
_FURTHER_STEPS = 20
_SCREENING_TOLERANCE = 1e-6
_MOST_REVISIONS = 100
# A gain in nats that is too large to come from more steps toward the same optimum.
WORTHWHILE = 0.1


class Mode(NamedTuple):
    """Where EM stopped."""

    joint: Joint  # with more atoms, if a Dirichlet process needed them
    values: Values
    state: VariationalState
    ascent: Ascent
    blocks: Blocks
    scales: Scales

    @property
    def objective(self) -> float:
        return self.ascent.history[-1]


class _Outgrown(NamedTuple):
    """A model with more atoms, and the groups that had filled the last one's."""

    joint: Joint
    responsibilities: Floats


def find_mode(
    settings: EMSettings,
    problem: GramProblem,
    seed: int,
    progress: bool | None,
    groups: Floats | None = None,
) -> Mode:
    """Maximise over the shared sites and the variational parameters.

    A mixture starts from `groups`, which are responsibilities, or else from several groupings.
    """
    warm_start, rng = warm_start_of(problem), np.random.default_rng(seed)
    with progress_bar("EM", None, progress) as bar:
        found = _attempt(settings, problem, warm_start, rng, bar, groups)
        while isinstance(found, _Outgrown):
            problem = problem._replace(joint=found.joint)
            problem.require_room()
            found = _attempt(settings, problem, warm_start, rng, bar, found.responsibilities)
    return found


def mode_near(settings: EMSettings, problem: GramProblem, earlier: Mode) -> Mode:
    """Go on from the mode of the same tasks and model, whose rows have changed a little."""
    plan = make_plan(settings.hyperprior, settings.bound, problem, settings.reml)
    with progress_bar("EM", None, progress=False) as bar:
        runner = EMRunner(plan, problem, bar, settings)
        held = coordinates_where(plan.searched, lambda site: site.name in earlier.scales.held)
        searched = searched_start(plan.searched, runner.joint, earlier.values, None)
        point = EMPoint(searched, earlier.ascent.state.shared, earlier.state)
        ascent = finish(runner.holding(held), point, settings).ascent
    values, state = ascent.step.extras.values, ascent.state.variational
    return earlier._replace(values=values, state=state, ascent=ascent, blocks=runner.blocks)


def warm_start_of(problem: GramProblem) -> WarmStart:
    return WarmStart(
        gram=problem.unweighted.gram,
        spread=problem.spread,
        noise_unknown=problem.joint.likelihood.exact,
        processes=problem.processes,
        clock=problem.joint.facts.clock_for(analyse(problem.joint).reads),
    )


def _attempt(
    settings: EMSettings,
    problem: GramProblem,
    warm_start: WarmStart,
    rng: np.random.Generator,
    bar: tqdm,
    groups: Floats | None,
) -> Mode | _Outgrown:
    """Return the mode, or a larger model if a Dirichlet process has too few atoms.

    A model that has just grown goes on from its `groups`, since each step now costs twice as much.
    """
    joint, analysis = problem.joint, analyse(problem.joint)
    is_fresh, is_mixture = problem.init is None, analysis.components > 1
    responsibilities: list[Floats | None] = [None]
    if groups is not None:
        responsibilities = [groups]
    elif is_fresh and is_mixture:
        are_alike = joint.prior.has_alike_components and not joint.overrides
        responsibilities = [*grouping.first_responsibilities(analysis, warm_start, rng, are_alike)]
    count = max(num_starts(joint), len(responsibilities)) if is_fresh else 0
    starts = [starts_of_parts(joint, warm_start, rng if index else None) for index in range(count)]
    plan = make_plan(settings.hyperprior, settings.bound, problem, settings.reml)
    runner = EMRunner(plan, problem, bar, settings)
    scaled = scaled_sites(joint) if settings.hyperprior else ScaledSites()
    runner = runner.holding(held_from_start(runner, scaled))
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
        first = point = resumed(runner, settings, problem.init, first_state(joint, None, sites))
    elif count == 1 and (not is_mixture or analysis.discrete):
        first = point = next(points)
    else:
        # A mixture's search takes most of its steps, and does not need the costlier quadrature.
        scout = runner.with_bound(NORMAL) if is_mixture and plan.bound == ADAPTIVE else runner
        first = next(points)
        best = _best_of(scout, settings, chain([first], points))
        if is_mixture:
            best = _revise(scout, settings, best, warm_start)
            if larger := _larger_truncations(scout, best):
                truncations = sorted((dict(joint.truncations) | larger).items())
                grown = replace(joint, truncations=tuple(truncations))
                return _Outgrown(
                    grown, grouping.among(analyse(grown), analysis, best.responsibilities)
                )
        point, earlier = best.point, best.ascent.history
    result, scales = with_scales(runner, settings, scaled, first, point)
    ascent = result.ascent
    history = [value for value in earlier if value < ascent.history[0]] + ascent.history
    ascent = ascent._replace(history=history)
    return Mode(
        joint, ascent.step.extras.values, ascent.state.variational, ascent, runner.blocks, scales
    )


def _briefly(
    runner: EMRunner, settings: EMSettings, point: EMPoint, steps: int, hold: bool = False
) -> EMResult:
    tolerance = max(settings.tolerance, _SCREENING_TOLERANCE)
    rough = settings._replace(tolerance=tolerance, max_steps=min(settings.max_steps, steps))
    return runner.maximise(point, rough, hold)


def _score(result: EMResult) -> float:
    """Starts that differ only in their labels tie, and the first wins however the sums round."""
    return round(result.objective, 6)


def _prospect(result: EMResult) -> float:
    """Return where the objective may get to, since a start that is behind may be rising fast."""
    earlier, *_ = result.ascent.history[-2:]
    return round(result.objective + _FURTHER_STEPS / 2 * (result.objective - earlier), 4)


def _best_of(runner: EMRunner, settings: EMSettings, points: Iterable[EMPoint]) -> EMResult:
    """Run EM briefly from each point, and for longer from the best and the most promising."""

    def screened(point: EMPoint) -> EMResult:
        if point.state.responsibilities is not None:
            # The components start wide, and would blur the first groups before they fitted them.
            point = _briefly(runner, settings, point, _HOLDING_STEPS, hold=True).point
        return _briefly(runner, settings, point, _FIRST_STEPS)

    def continued(result: EMResult) -> EMResult:
        if result.ascent.stop_reason == StopReason.CONVERGED:
            return result
        return _briefly(runner, settings, result.point, _FURTHER_STEPS)

    finalists: list[EMResult] = []
    for result in map(screened, points):
        best, *others = sorted([*finalists, result], key=_score, reverse=True)
        finalists = [best, *nlargest(_FINALISTS - 1, others, key=_prospect)]
    return max(map(continued, finalists), key=_score)


def _revise(
    runner: EMRunner, settings: EMSettings, best: EMResult, warm_start: WarmStart
) -> EMResult:
    """Try other groupings of the tasks, until none gains or one has used up the atoms."""
    analysis = analyse(runner.problem.joint)
    for _ in range(_MOST_REVISIONS):
        for responsibilities in grouping.proposals(analysis, best.responsibilities, warm_start):
            point = best.point._replace(
                state=best.point.state._replace(responsibilities=responsibilities)
            )
            point = _briefly(runner, settings, point, 1, hold=True).point
            trial = _briefly(runner, settings, point, 1)
            if trial.objective > best.objective + WORTHWHILE:
                best = _briefly(runner, settings, trial.point, _FURTHER_STEPS)
                break
        else:
            break
        if _larger_truncations(runner, best):
            break
    return best


def _larger_truncations(runner: EMRunner, result: EMResult) -> dict[str, int]:
    counts = runner.problem.processes.sum(result.responsibilities.sum(axis=1))
    return grouping.larger_truncations(runner.analysis, counts)
