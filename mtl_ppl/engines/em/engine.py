"""The `EM` engine: its settings, and the run that turns a mode into a posterior with warnings."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.blocks import Blocks
from mtl_ppl.core.joint import Joint
from mtl_ppl.engines.base import Engine, GramProblem
from mtl_ppl.engines.em.integration import bound_for, find_mode_by_any_bound
from mtl_ppl.engines.em.plan import make_plan, unidentified
from mtl_ppl.engines.em.posterior import posterior_at
from mtl_ppl.engines.em.reml import log_jacobian
from mtl_ppl.engines.em.run import EMSettings
from mtl_ppl.engines.em.scales import degenerate_warning, unlearned_warning
from mtl_ppl.engines.em.step import log_evidence_at
from mtl_ppl.engines.failures import not_converged
from mtl_ppl.families.mixture import component
from mtl_ppl.kernels.logistic import BOUNDS
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.last_e_step import Settings, prepare_summary
from mtl_ppl.posteriors.outcome import Outcome, Run
from mtl_ppl.support.messages import counted, listing, require_choice, require_flag, require_whole

# With fewer tasks than this, a point estimate of what they share deserves a warning.
_FEWEST_TASKS = 5
# In nats per row. If float32 misjudges the log evidence by more, it may have misled the fit.
_SINGLE_ERROR = 1e-5


@dataclass(frozen=True)
class EM(Engine):
    """Empirical Bayes: integrate the coefficients out, and find the mode of what tasks share.

    This is the fast engine. The average and common coefficients are integrated out too while the
    variances are learned, as in REML. Estimates and predictions are those at the mode. Standard
    deviations, intervals and draws also average over the variances and all else that is shared,
    which is done when one of them is first asked for.

    Args:
        hyperprior: Whether the shared quantities keep their priors, which regularise the
            covariance. False is maximum likelihood, as lme4's `REML=FALSE`.
        bound: How a logistic likelihood is integrated. "quadrature" is a variational bound, or
            adaptive quadrature if tasks have few events. "jaakkola_jordan" is the thesis's bound
            (Zhang 2006, 4.27); it is looser, and underestimates how much tasks differ.
        max_steps: The most iterations, after which the fit warns.
        tolerance: The change in the objective, in nats per row, that counts as none.
        dtype: "float32" runs the iterations' work on each task in single precision, which is
            faster and less exact. Shared quantities and the final posterior stay in float64.
        solver: "gram" keeps a matrix of terms by terms for each task, and fits any model. "wide"
            works on the rows, and suits many terms. With several grouping factors, "schur" is
            exact, and "factorised" takes time linear in the rows. None chooses by the model and
            the data's shape, and the fit prints the choice.
        reml: With `hyperprior=False`, whether to maximise the restricted likelihood, as lme4 does
            by default. `log_evidence` is then the restricted log-likelihood, which cannot compare
            models with different terms.
    """

    hyperprior: bool = True
    bound: Literal["quadrature", "jaakkola_jordan"] = "quadrature"
    _: KW_ONLY
    max_steps: int = 2000
    tolerance: float = 1e-11
    dtype: Literal["float64", "float32"] = "float64"
    solver: Literal["gram", "wide", "schur", "factorised"] | None = None
    reml: bool = False

    def __post_init__(self) -> None:
        require_flag("hyperprior", self.hyperprior)
        require_flag("reml", self.reml)
        if self.reml and self.hyperprior:
            raise ValueError(
                "reml=True has no priors, so write EM(hyperprior=False, reml=True). EM() already "
                "integrates the average and common coefficients out, under their priors."
            )
        require_choice("bound", self.bound, tuple(BOUNDS))
        require_choice("dtype", self.dtype, ("float64", "float32"))
        require_choice("solver", self.solver, (None, "gram", "wide", "schur", "factorised"))
        require_whole("max_steps", self.max_steps, 1)
        if not self.tolerance >= 0:
            raise ValueError(f"tolerance must not be negative, but is {self.tolerance!r}.")

    @property
    def uses_hyperprior(self) -> bool:
        return self.hyperprior

    @property
    def distributes(self) -> bool:
        return True

    def run(self, problem: GramProblem, seed: int, progress: bool | None) -> Run:
        hyperprior, reml = bool(self.hyperprior), bool(self.reml)
        if reml:
            require_restricted_likelihood(problem.joint)
        bound = bound_for(problem, self.bound)
        settings = EMSettings(
            hyperprior=hyperprior,
            bound=bound,
            max_steps=self.max_steps,
            tolerance=self.tolerance,
            dtype=self.dtype,
            precompile=partial(prepare_summary, Settings(hyperprior, bound)),
            reml=reml,
        )
        mode, settings = find_mode_by_any_bound(settings, problem, seed, progress)
        joint, blocks, stop_reason = mode.joint, mode.blocks, mode.ascent.stop_reason
        plan = make_plan(hyperprior, settings.bound, problem._replace(joint=joint), reml)
        log_evidence = as_iterated = float(mode.ascent.step.extras.log_evidence)
        if blocks.is_float32:
            blocks = Blocks.of(joint, problem.observed, problem.processes)
            in_double = blocks.run(log_evidence_at, plan, mode.values, mode.state.marked)
            log_evidence = float(in_double)
        posterior = posterior_at(problem, mode._replace(blocks=blocks), settings)
        posterior = replace(posterior, em_estimate=plan.recorded_in(posterior.em_estimate))

        params = component(posterior.params)
        warnings = [joint.likelihood.warning(problem.gram, params)]
        if not (error := abs(log_evidence - as_iterated)) <= _SINGLE_ERROR * problem.gram.count:
            warnings.append(
                "float32 is too coarse for this data: it misjudges the log evidence by "
                f"{error:.3g}, so the estimate may be poor. Leave dtype out."
            )
        if reml:
            fixed = tuple(site for site in plan.solved if not site.effect)
            log_evidence += float(log_jacobian(fixed, joint, mode.values))
        elif posterior.em_estimate.restricted and not plan.integrates_evidence:
            log_evidence = posterior.log_evidence  # the iteration's is right only to second order
        if mode.scales.degenerate:
            stop_reason = StopReason.DEGENERATE
            warnings.append(degenerate_warning("EM", mode.scales.degenerate))
        elif stop_reason != StopReason.CONVERGED:
            warnings.append(not_converged("EM", stop_reason, problem, hyperprior))
        warnings += unidentified_warnings("EM", problem, hyperprior)
        if not hyperprior:
            warnings.append(unlearned_warning(joint))
        num_tasks = int(problem.processes.sum(joint.num_tasks))
        if not hyperprior and 1 < num_tasks < _FEWEST_TASKS:
            warnings.append(
                f"With only {counted(num_tasks, 'task')}, maximum likelihood's estimate of what "
                "tasks share is weak, and its intervals ignore that. EM() accounts for it."
            )
        outcome = Outcome(
            stop_reason,
            np.array(mode.ascent.history),
            log_evidence=log_evidence,
            warnings=tuple(filter(None, warnings)),
        )
        return Run(posterior, outcome)


def require_restricted_likelihood(joint: Joint) -> None:
    """Refuse a model whose linear sites cannot be integrated out under a flat prior."""
    analysis = analyse(joint)
    if analysis.components > 1:
        cause = "is a mixture, and the flat prior of an empty cluster's mean has no finite integral"
    elif others := sorted(set(analysis.names("linear")) - set(analysis.names("solvable"))):
        cause = f"has sites that EM cannot integrate out: {listing(others)}"
    else:
        return
    raise ValueError(
        f"reml=True is refused, because {joint.prior} {cause}. Use EM() or EM(hyperprior=False)."
    )


def unidentified_warnings(engine_name: str, problem: GramProblem, hyperprior: bool) -> list[str]:
    """Return a warning for each site that was held fixed because the rows cannot determine it."""
    return [
        f"There are no more rows than terms, so {engine_name} cannot estimate {name} and holds it "
        f"at {value:.3g}. Fix it with priors={{{name!r}: ...}}, or use NUTS()."
        for name, value in unidentified(problem, hyperprior).items()
    ]
