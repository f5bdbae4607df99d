"""Decide whether a fit needs adaptive quadrature.

A task's posterior is nearly normal once it has many events, and the variational bound is then
tight. So the responses decide, except under the mixtures that `_suits_rule` names.
"""

import numpy as np

from mtl_ppl.core.analysis import ModelAnalysis, analyse
from mtl_ppl.engines.base import GramProblem
from mtl_ppl.engines.em.restarts import Mode, find_mode
from mtl_ppl.engines.em.run import EMSettings
from mtl_ppl.families.slots import Role
from mtl_ppl.kernels.tilted_quadrature import MOST_DIMENSIONS
from mtl_ppl.likelihoods.adaptive import ADAPTIVE, NORMAL
from mtl_ppl.likelihoods.events import typical_events
from mtl_ppl.likelihoods.rowwise import RowWise
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.last_e_step import Settings, summary_at
from mtl_ppl.runtime.processes import ProcessGroup

# The typical number of events per task from which the bound will do, with one varying term, with a
# few, and with more. The rule for one term costs little, and the rule for each row gains little.
_ENOUGH_FOR_ONE, _ENOUGH_FOR_FEW, _ENOUGH_FOR_MORE = 100.0, 15.0, 10.0
# From this sd between the tasks' predictors, the normal bound misses much of their spread.
_WIDE_SPREAD = 3.0


def bound_for(problem: GramProblem, asked: str = NORMAL) -> str:
    """Return how EM is to integrate the tasks' coefficients out, given `EM(bound=)`."""
    likelihood, size = problem.joint.likelihood, len(problem.joint.terms.varying)
    if asked != NORMAL or not (
        isinstance(likelihood, RowWise) and likelihood.is_smooth_and_concave
    ):
        return asked
    if problem.rows is not None and problem.rows.rivals is not None:
        return NORMAL  # the softmax's kernel closes the bound's gap itself
    enough = _ENOUGH_FOR_FEW if size <= MOST_DIMENSIONS else _ENOUGH_FOR_MORE
    if size > 1 and _has_one_row_each(problem):
        # The rule's small error would be all that there is to say how the terms vary.
        return NORMAL
    if size and _typical_events(problem) < (_ENOUGH_FOR_ONE if size == 1 else enough):
        return ADAPTIVE if _suits_rule(analyse(problem.joint), size) else NORMAL
    return NORMAL


def find_mode_by_any_bound(
    settings: EMSettings, problem: GramProblem, seed: int, progress: bool | None
) -> tuple[Mode, EMSettings]:
    """Return `find_mode` and the settings that found it.

    If the classes are separated, a likelihood can be a step on the scale of the posterior. The
    adaptive rule cannot follow that, and stalls. The normal bound then takes its place, unless
    tasks differ enormously, where it finds half of their spread. The two objectives cannot decide
    this, because a stalled rule's can be far too high.
    """
    mode = find_mode(settings, problem, seed, progress)
    if settings.bound == ADAPTIVE and mode.ascent.stop_reason == StopReason.STALLED:
        normal = settings._replace(bound=NORMAL, precompile=None)
        by_bound = find_mode(normal, problem, seed, progress)
        if _spread_of_tasks(by_bound, normal, problem.processes) < _WIDE_SPREAD:
            return by_bound, normal
    return mode, settings


def _spread_of_tasks(mode: Mode, settings: EMSettings, processes: ProcessGroup) -> float:
    """Return the sd between the tasks' estimated predictors, if the terms were uncorrelated."""
    last = Settings(settings.hyperprior, settings.bound)
    coef = summary_at(mode.blocks, last, mode.values, mode.state, None).marginals.overall_mean
    num_tasks = processes.sum(len(coef))
    centre = processes.sum(coef.sum(axis=0)) / num_tasks
    return float(np.sqrt(processes.sum(((coef - centre) ** 2).sum()) / num_tasks))


def _suits_rule(analysis: ModelAnalysis, size: int) -> bool:
    """Whether adaptive quadrature is worth its time under this prior, with so many terms.

    Tasks that only repeat an atom share its posterior, and have none of their own to integrate.
    Under a component that a task does not belong to, its rows' predictors are so uncertain that
    the rule for each row takes twenty times as long as the bound.
    """
    has_noise = any(placement.role is Role.NOISE for _, placement in analysis.parts)
    if analysis.has_atoms and not has_noise:
        return False
    return analysis.components == 1 or size <= MOST_DIMENSIONS


def _has_one_row_each(problem: GramProblem) -> bool:
    rows = problem.rows
    assert rows is not None
    most = np.bincount(rows.task, rows.weights.sum(axis=1)).max()
    return rows.trials is None and bool(problem.processes.gather(most).max() <= 1)


def _typical_events(problem: GramProblem) -> float:
    assert problem.rows is not None
    return typical_events(problem.rows, problem.processes)
