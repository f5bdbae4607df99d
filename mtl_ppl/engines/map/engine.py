"""The mode of the coefficients, with the variances held at EM's estimate."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np

from mtl_ppl.core.analysis import ModelAnalysis, analyse
from mtl_ppl.engines.base import Engine, GramProblem
from mtl_ppl.engines.em.plan import unidentified
from mtl_ppl.engines.em.restarts import find_mode
from mtl_ppl.engines.em.run import EMSettings
from mtl_ppl.engines.map.joint_mode import find_joint_mode
from mtl_ppl.optimize.lasso import Quadratic
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.mode.coordinates import Assignment
from mtl_ppl.posteriors.mode.newton import ModeProblem, NewtonState, mode_shape_of
from mtl_ppl.posteriors.mode.posterior import BOUND, PointPosterior, likeliest
from mtl_ppl.posteriors.outcome import Outcome, Run
from mtl_ppl.support.messages import progress_bar, require_choice, require_whole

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
        solver: "gram" keeps a matrix of terms by terms for each task, and fits any model. "wide"
            works on the rows, and suits many terms. "penalised" is for `JointSparse`. None
            chooses by the model and the data's shape, and the fit prints the choice.
    """

    _: KW_ONLY
    max_steps: int = 5000
    tolerance: float = 1e-11
    solver: Literal["gram", "wide", "penalised"] | None = None

    def __post_init__(self) -> None:
        require_choice("solver", self.solver, (None, "gram", "wide", "penalised"))
        require_whole("max_steps", self.max_steps, 1)
        if not self.tolerance >= 0:
            raise ValueError(f"tolerance must not be negative, but is {self.tolerance!r}.")

    def run(self, problem: GramProblem, seed: int, progress: bool | None) -> Run:
        mode_shape_of(problem.joint)  # which refuses a model that is too large
        analysis = analyse(problem.joint)
        learns = analysis.components > 1 or not all(site.linear for site in analysis.free)
        steps = self.max_steps if learns else _STARTING_STEPS
        settings = EMSettings(True, BOUND, steps, self.tolerance, exact_zeros=True)
        joint, values, state, ascent, _ = find_mode(settings, problem, seed, progress)

        responsibilities = ascent.step.extras.responsibilities
        chosen = (
            np.ones((1, joint.num_tasks))
            if responsibilities is None
            else likeliest(responsibilities)
        )
        choice = Assignment(chosen, 1 - chosen.max(axis=1))
        mode_problem = ModeProblem(joint, values, problem.observed, choice)
        with progress_bar("MAP", None, progress) as bar:
            tolerance = self.tolerance * float(problem.gram.count)
            newton_state, history, reason = find_joint_mode(
                mode_problem, state, self.max_steps, tolerance, bar
            )
        if learns and not _is_finished(ascent.stop_reason, analysis, newton_state):
            reason = ascent.stop_reason

        found, log_evidence = newton_state.found, float(ascent.step.extras.log_evidence)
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


def _is_finished(reason: StopReason, analysis: ModelAnalysis, newton_state: NewtonState) -> bool:
    """Whether EM went as far as it can.

    The generic family averages over fixed points. Where those cross a kink its bound has
    corners, and the maximum is on one.
    """
    has_corners = (
        analysis.generic
        and isinstance(newton_state.step, Quadratic)
        and newton_state.step.rates.any()
    )
    return reason == StopReason.CONVERGED or (reason == StopReason.STALLED and bool(has_corners))
