"""Empirical Bayes by EM."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.inference import flat
from mtl_ppl.inference.ascent import Ascent, Step, ascend
from mtl_ppl.inference.em_step import Plan, conclude, iterate
from mtl_ppl.inference.engine import Engine, Problem, Run, StopReason, require_whole
from mtl_ppl.inference.search import Trial, search
from mtl_ppl.joint import Joint
from mtl_ppl.kernels.logistic import BOUNDS
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.messages import counted, listing, progress_bar
from mtl_ppl.posteriors.base import in_double
from mtl_ppl.posteriors.gaussian import GaussianPosterior
from mtl_ppl.prior import Values

_FEWEST_TASKS = 5
_ADVICE = {
    StopReason.STEP_LIMIT: "Raise max_steps, keep the hyperprior, or let fewer terms vary.",
    StopReason.STALLED: (
        "The mode may not exist, or may lie at a kink in a prior such as Laplace. Try NUTS()."
    ),
}


class Mode(NamedTuple):
    """Where EM stopped."""

    values: Values
    gram: Gram
    ascent: Ascent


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
        if self.hyperprior not in (True, False):
            raise ValueError(f"hyperprior must be True or False, not {self.hyperprior!r}.")
        if self.bound not in BOUNDS:
            raise ValueError(f"bound must be one of {listing(BOUNDS)}, not {self.bound!r}.")
        require_whole("max_steps", self.max_steps, 1)
        if not self.tolerance >= 0:
            raise ValueError(f"tolerance must not be negative, but is {self.tolerance!r}.")

    @property
    def _uses_hyperprior(self) -> bool:
        return self.hyperprior

    @property
    def _bound(self) -> str:
        return self.bound

    def _run(self, problem: Problem, seed: int, progress: bool | None) -> Run:
        joint = problem.joint
        values, gram, ascent = find_mode(self, problem, progress)
        shared, root, reported, beliefs = in_double(conclude, self.hyperprior, joint, values, gram)
        log_evidence = float(ascent.step.extras.log_evidence)
        warnings = [joint.likelihood.caveat(problem.gram, shared.params, log_evidence)]
        if ascent.stop_reason != StopReason.CONVERGED:
            reason = ascent.stop_reason
            warnings.append(f"EM did not converge ({reason}). {_ADVICE[reason]}")
        for name, value in _unidentified(problem).items():
            warnings.append(
                f"There are no more rows than terms, so EM cannot estimate {name} and holds it at "
                f"{value:.3g}. Fix it with priors={{{name!r}: ...}}, or use NUTS()."
            )
        if joint.num_tasks < _FEWEST_TASKS:
            warnings.append(
                f"With only {counted(joint.num_tasks, 'task')}, EM's estimate of what tasks share "
                "is weak, and its intervals ignore that. NUTS() accounts for it."
            )
        return Run(
            GaussianPosterior(joint.likelihood, joint.units, shared, root, reported, beliefs),
            gram,
            ascent.stop_reason,
            np.array(ascent.history),
            log_evidence=log_evidence,
            warnings=tuple(filter(None, warnings)),
        )


def find_mode(settings: EM, problem: Problem, progress: bool | None) -> Mode:
    """Maximise over the shared sites and, for an inexact likelihood, the variational ones."""
    plan = _plan(settings, problem)
    joint, exact_gram, rows = jax.device_put((problem.joint, problem.gram, problem.rows))
    starts = problem.prior_start | problem.likelihood_start
    unidentified, tolerance = _unidentified(problem), settings.tolerance * problem.gram.count
    iterated = {name: starts[name] for name in plan.by_prior + plan.by_likelihood}

    def mode_of(ascent: Ascent) -> Mode:
        return Mode(ascent.step.extras.values, ascent.state[1] or problem.gram, ascent)

    def climb(held: Values, state: Any) -> Ascent:
        def step_from(state: Any) -> Step:
            step = iterate(
                plan, joint, unidentified | held | state[0], state[1] or exact_gram, rows
            )
            if bar.n == 0:
                bar.unpause()  # compiling does not make a run long
            bar.update()
            return step

        return ascend(step_from, state, settings.max_steps, tolerance)

    def visit(point: Floats, previous: Trial | None) -> Trial:
        held = flat.to_values(plan.searched, joint, point)
        inner = climb(held, previous.inner.state if previous else state)
        values, gram, _ = mode_of(inner)
        fixed = plan.searched, plan.hyperprior, joint, values, jax.device_put(gram)
        return Trial(point, inner, lambda at: np.asarray(flat.collapsed_gradient(*fixed, at)))

    state = iterated, None if rows is None else problem.gram
    with progress_bar("EM", None, progress) as bar:
        if not plan.searched:
            return mode_of(climb({}, state))
        first = flat.to_point(plan.searched, joint, _default_quantities(joint, starts))
        start = visit(np.asarray(first), None)
        return mode_of(search(visit, start, settings.max_steps, tolerance))


def _unidentified(problem: Problem) -> Values:
    """Return the likelihood's sites, at their starts, if the rows cannot determine them.

    With as many shared coefficients as rows, a perfect fit has unbounded density, so the mode
    would have no noise at all.
    """
    linear = sum(math.prod(site.shape) for site in problem.joint.outline().free if site.linear)
    starts = problem.likelihood_start.items() if linear >= problem.num_rows else ()
    return {name: value for name, value in starts if name not in problem.joint.overrides}


def _plan(settings: EM, problem: Problem) -> Plan:
    unidentified = _unidentified(problem)
    free = tuple(site for site in problem.joint.outline().free if site.name not in unidentified)
    untouched = {site.name for site in free} - problem.joint.overrides.keys()
    # A closed form is derived for all of its sites under their default priors, or for none.
    by_prior, by_likelihood = (
        tuple(start) if start.keys() <= untouched else ()
        for start in (problem.prior_start, problem.likelihood_start)
    )
    solved = tuple(site for site in free if site.linear and site.normal)
    covered = {*by_prior, *by_likelihood, *(site.name for site in solved)}
    searched = tuple(site for site in free if site.name not in covered)
    return Plan(
        bool(settings.hyperprior), settings.bound, solved, by_prior, by_likelihood, searched
    )


@jax.jit
def _default_quantities(joint: Joint, starts: Values) -> Values:
    """Return where every site would have started, had none been replaced."""
    evaluation = replace(joint, overrides={}).evaluate(starts)
    return evaluation.values | evaluation.reported
