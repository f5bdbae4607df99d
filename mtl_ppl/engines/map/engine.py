"""The `MAP` engine: the mode of the coefficients, with the variances held at EM's estimate."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np

from mtl_ppl.core.analysis import ModelAnalysis, analyse
from mtl_ppl.core.joint import Joint
from mtl_ppl.engines.base import Engine, GramProblem
from mtl_ppl.engines.em.engine import unidentified_warnings
from mtl_ppl.engines.em.integration import bound_for, find_mode_by_any_bound
from mtl_ppl.engines.em.run import EMSettings
from mtl_ppl.engines.em.scales import degenerate_warning
from mtl_ppl.engines.failures import not_converged
from mtl_ppl.engines.map.joint_mode import find_joint_mode
from mtl_ppl.optimize.lasso import Quadratic
from mtl_ppl.optimize.stopping import StopReason, rows_for_tolerance
from mtl_ppl.posteriors.mode.coordinates import Assignment
from mtl_ppl.posteriors.mode.newton import ModeProblem, NewtonState, mode_shape_of
from mtl_ppl.posteriors.mode.posterior import BOUND, PointPosterior, likeliest
from mtl_ppl.posteriors.outcome import Outcome, Run
from mtl_ppl.support.messages import progress_bar, require_choice, require_whole

# If there is no variance to learn, EM only provides a start, for which these steps are enough.
_STARTING_STEPS = 10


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
            works on the rows, and suits many terms. "penalised" is for `JointSparse`.
            "schur" and "factorised" are for several grouping factors, as under `EM`. None chooses
            by the model and the data's shape, and the fit prints the choice.
    """

    _: KW_ONLY
    max_steps: int = 5000
    tolerance: float = 1e-11
    solver: Literal["gram", "wide", "penalised", "schur", "factorised"] | None = None

    def __post_init__(self) -> None:
        solvers = None, "gram", "wide", "penalised", "schur", "factorised"
        require_choice("solver", self.solver, solvers)
        require_whole("max_steps", self.max_steps, 1)
        if not self.tolerance >= 0:
            raise ValueError(f"tolerance must not be negative, but is {self.tolerance!r}.")

    @property
    def integrates_tasks(self) -> bool:
        return False

    def run(self, problem: GramProblem, seed: int, progress: bool | None) -> Run:
        analysis = analyse(problem.joint)
        require_mode(problem.joint)
        has_variances = analysis.components > 1 or not all(site.linear for site in analysis.free)
        settings = EMSettings(
            hyperprior=True,
            bound=bound_for(problem) if has_variances else BOUND,
            max_steps=self.max_steps if has_variances else _STARTING_STEPS,
            tolerance=self.tolerance,
            exact_zeros=True,
        )
        em_mode, _ = find_mode_by_any_bound(settings, problem, seed, progress)
        joint, em_extras = em_mode.joint, em_mode.ascent.step.extras

        chosen = np.ones((1, joint.num_tasks))
        if em_extras.responsibilities is not None:
            chosen = likeliest(em_extras.responsibilities)
        assignment = Assignment(chosen, vacant=1 - chosen.max(axis=1))
        mode_problem = ModeProblem(joint, em_mode.values, problem.observed, assignment)
        tolerance = self.tolerance * rows_for_tolerance(float(problem.gram.count), problem.num_rows)
        with progress_bar("MAP", None, progress) as bar:
            mode = find_joint_mode(mode_problem, em_mode.state, self.max_steps, tolerance, bar)
        stop_reason, em_stop_reason = mode.stop_reason, em_mode.ascent.stop_reason
        if has_variances and not _is_finished(em_stop_reason, analysis, mode.newton_state):
            stop_reason = em_stop_reason

        estimate = mode.newton_state.estimate
        warnings = [joint.likelihood.warning(problem.gram, estimate.params)]
        if em_mode.scales.degenerate:
            stop_reason = StopReason.DEGENERATE
            warnings.append(degenerate_warning("MAP", em_mode.scales.degenerate))
        elif stop_reason != StopReason.CONVERGED:
            warnings.append(not_converged("MAP", stop_reason, problem))
        warnings += unidentified_warnings("MAP", problem, hyperprior=True)
        outcome = Outcome(
            stop_reason, np.array(mode.history), warnings=tuple(filter(None, warnings))
        )
        return Run(PointPosterior.at(joint, assignment, estimate), outcome)


def require_mode(joint: Joint) -> None:
    """Refuse a model whose mode cannot be found, or is too large, before any work."""
    if analyse(joint).discrete:
        raise ValueError(
            f"{joint.prior} has discrete local sites, which MAP() cannot move by "
            "gradients. Use EM(), which sums them out and gives their probabilities."
        )
    mode_shape_of(joint)


def _is_finished(reason: StopReason, analysis: ModelAnalysis, newton_state: NewtonState) -> bool:
    """Whether EM went as far as it can, which may be to a stall.

    The generic family averages over a fixed set of points. Its bound has a corner wherever one of
    them crosses a kink of the prior, and the maximum lies on such a corner.
    """
    step = newton_state.step
    has_corners = analysis.generic and isinstance(step, Quadratic) and bool(step.rates.any())
    return reason == StopReason.CONVERGED or (reason == StopReason.STALLED and has_corners)
