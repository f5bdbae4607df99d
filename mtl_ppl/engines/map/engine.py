"""The mode of the coefficients, with the variances held at EM's estimate."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from mtl_ppl.core.analysis import Outline, outline_of
from mtl_ppl.core.problem import WideProblem
from mtl_ppl.engines.base import Engine, Problem
from mtl_ppl.engines.em.restarts import find_mode
from mtl_ppl.engines.em.run import Settings, unidentified
from mtl_ppl.engines.map.joint_mode import find_joint_mode
from mtl_ppl.optimize.lasso import Quadratic
from mtl_ppl.posteriors.mode.coordinates import Choice
from mtl_ppl.posteriors.mode.newton import Scene, Survey, terrain_of
from mtl_ppl.posteriors.mode.posterior import BOUND, PointPosterior, likeliest
from mtl_ppl.posteriors.outcome import Outcome, Run, StopReason
from mtl_ppl.solvers.penalised.fitting import fit_penalised
from mtl_ppl.solvers.wide.mode import fit_mode
from mtl_ppl.support.messages import progress_bar, require_whole

# Enough for a start, which is all that EM gives if it has no variance to learn.
_STARTING_STEPS = 10
_ADVICE = {
    StopReason.STEP_LIMIT: "Raise max_steps, or let fewer terms vary.",
    StopReason.STALLED: (
        "The mode may not exist, or may lie at a kink of a law other than Laplace. Try NUTS()."
    ),
}


@dataclass(frozen=True)
class MAP(Engine):
    """A point estimate, with exact zeros under Laplace priors (Zhang 2006, 4.2 and 5.2).

    EM first learns the variances, any basis and any weights, because a joint mode would collapse
    them. With those held, the coefficients, the local sites and the shared means go to their
    joint mode. A fit has no uncertainty, so for intervals prefer `EM`.

    Args:
        max_steps: The most iterations of each stage, after which the fit warns. `JointSparse`
            gets ten times as many of its cheaper steps.
        tolerance: The change in the log density, in nats per row, that counts as none.
            `JointSparse` stops by its duality gap instead.
    """

    _: KW_ONLY
    max_steps: int = 5000
    tolerance: float = 1e-11

    def __post_init__(self) -> None:
        require_whole("max_steps", self.max_steps, 1)
        if not self.tolerance >= 0:
            raise ValueError(f"tolerance must not be negative, but is {self.tolerance!r}.")

    def _run_wide(self, problem: WideProblem, seed: int, progress: bool | None) -> Run | None:
        if problem.joint.prior._penalty is not None:
            return fit_penalised(problem, seed, progress, 10 * self.max_steps)
        if not problem.layers:
            return None
        return fit_mode(problem, self.max_steps, self.tolerance, progress)

    def _run(self, problem: Problem, seed: int, progress: bool | None) -> Run:
        terrain_of(problem.joint)  # which refuses a model that is too large
        outline = outline_of(problem.joint)
        learns = outline.components > 1 or not all(site.linear for site in outline.free)
        steps = self.max_steps if learns else _STARTING_STEPS
        settings = Settings(True, BOUND, steps, self.tolerance, exact_zeros=True)
        joint, values, state, ascent, _ = find_mode(settings, problem, seed, progress)

        shares = ascent.step.extras.shares
        chosen = np.ones((1, joint.num_tasks)) if shares is None else likeliest(shares)
        choice = Choice(chosen, 1 - chosen.max(axis=1))
        scene = Scene(joint, values, problem.observed, choice)
        with progress_bar("MAP", None, progress) as bar:
            tolerance = self.tolerance * float(problem.gram.count)
            survey, history, reason = find_joint_mode(scene, state, self.max_steps, tolerance, bar)
        if learns and not _is_finished(ascent.stop_reason, outline, survey):
            reason = ascent.stop_reason

        found, log_evidence = survey.found, float(ascent.step.extras.log_evidence)
        warnings = [joint.likelihood.caveat(problem.gram, found.params, log_evidence)]
        if reason != StopReason.CONVERGED:
            warnings.append(f"MAP did not converge ({reason}). {_ADVICE[reason]}")
        for name, value in unidentified(problem).items():
            warnings.append(
                f"There are no more rows than terms, so MAP cannot estimate {name} and holds it at "
                f"{value:.3g}. Fix it with priors={{{name!r}: ...}}, or use NUTS()."
            )
        outcome = Outcome(reason, np.array(history), warnings=tuple(filter(None, warnings)))
        return Run(PointPosterior.at(joint, choice, found), outcome)


def _is_finished(reason: StopReason, outline: Outline, survey: Survey) -> bool:
    """Whether EM went as far as it can.

    The generic family averages over fixed points. Where those cross a kink its bound has
    corners, and the maximum is on one.
    """
    has_corners = outline.generic and isinstance(survey.step, Quadratic) and survey.step.rates.any()
    return reason == StopReason.CONVERGED or (reason == StopReason.STALLED and bool(has_corners))
