"""Empirical Bayes by EM."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np

from mtl_ppl.families.blend import component
from mtl_ppl.inference.climb import Settings, unidentified
from mtl_ppl.inference.engine import Engine, Problem
from mtl_ppl.inference.restarts import find_mode
from mtl_ppl.kernels.logistic import BOUNDS
from mtl_ppl.messages import counted, require_choice, require_flag, require_whole
from mtl_ppl.outcome import Outcome, Run, StopReason
from mtl_ppl.posteriors.gaussian import GaussianPosterior
from mtl_ppl.refusals import Refusal
from mtl_ppl.wide import empirical
from mtl_ppl.wide.problem import WideProblem

_FEWEST_TASKS = 5
_ADVICE = {
    StopReason.STEP_LIMIT: "Raise max_steps, keep the hyperprior, or let fewer terms vary.",
    StopReason.STALLED: (
        "The mode may not exist, or may lie at a kink in a prior such as Laplace. Try NUTS()."
    ),
}


@dataclass(frozen=True)
class EM(Engine):
    """Empirical Bayes: integrate the coefficients out, and find the mode of what tasks share.

    This is the fast engine. Its intervals include the uncertainty of the average and common
    coefficients but not of the variances, so with few tasks prefer `NUTS`.

    Args:
        hyperprior: Whether the shared quantities keep their priors, which regularise the
            covariance. False is maximum likelihood, as lme4's `REML=FALSE`.
        bound: How a logistic likelihood is bounded. "jaakkola_jordan" is the thesis's bound
            (Zhang 2006, 4.27); it is looser, and underestimates how much tasks differ.
        max_steps: The most iterations, after which the fit warns.
        tolerance: The change in the objective, in nats per row, that counts as none.
    """

    hyperprior: bool = True
    bound: Literal["quadrature", "jaakkola_jordan"] = "quadrature"
    _: KW_ONLY
    max_steps: int = 2000
    tolerance: float = 1e-11

    def __post_init__(self) -> None:
        require_flag("hyperprior", self.hyperprior)
        require_choice("bound", self.bound, tuple(BOUNDS))
        require_whole("max_steps", self.max_steps, 1)
        if not self.tolerance >= 0:
            raise ValueError(f"tolerance must not be negative, but is {self.tolerance!r}.")

    @property
    def _uses_hyperprior(self) -> bool:
        return self.hyperprior

    def _run_wide(self, problem: WideProblem, seed: int, progress: bool | None) -> Run | None:
        if problem.joint.prior._penalty is not None:
            raise Refusal.EVIDENCE.error(
                f"The prior is {problem.joint.prior}, and the engine EM()."
            )
        if problem.layers is None or self.bound != "quadrature":
            return None
        settings = empirical.Settings(self.max_steps, self.tolerance, bool(self.hyperprior))
        return empirical.fit_empirical(problem, settings, progress)

    def _run(self, problem: Problem, seed: int, progress: bool | None) -> Run:
        settings = Settings(bool(self.hyperprior), self.bound, self.max_steps, self.tolerance)
        joint, values, state, ascent = find_mode(settings, problem, seed, progress)
        posterior = GaussianPosterior.at(joint, values, problem.observed, state, *settings[:2])
        log_evidence = float(ascent.step.extras.log_evidence)
        warnings = [
            joint.likelihood.caveat(problem.gram, component(posterior.params), log_evidence)
        ]
        if ascent.stop_reason != StopReason.CONVERGED:
            reason = ascent.stop_reason
            warnings.append(f"EM did not converge ({reason}). {_ADVICE[reason]}")
        for name, value in unidentified(problem).items():
            warnings.append(
                f"There are no more rows than terms, so EM cannot estimate {name} and holds it at "
                f"{value:.3g}. Fix it with priors={{{name!r}: ...}}, or use NUTS()."
            )
        if joint.num_tasks < _FEWEST_TASKS:
            warnings.append(
                f"With only {counted(joint.num_tasks, 'task')}, EM's estimate of what tasks share "
                "is weak, and its intervals ignore that. NUTS() accounts for it."
            )
        outcome = Outcome(
            ascent.stop_reason,
            np.array(ascent.history),
            log_evidence=log_evidence,
            warnings=tuple(filter(None, warnings)),
        )
        return Run(posterior, outcome)
