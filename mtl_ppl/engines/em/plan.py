"""Which update each shared site gets in an iteration of EM."""

from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mtl_ppl.core.analysis import FreeSite, analyse, size_of, unflatten
from mtl_ppl.core.joint import Joint
from mtl_ppl.engines.base import GramProblem
from mtl_ppl.engines.em.objective import Objective, Solved
from mtl_ppl.families.slots import Role
from mtl_ppl.posteriors.base import EMEstimate
from mtl_ppl.priors.part import SLOPE_UNIT, ComponentsByPath
from mtl_ppl.priors.parts.mean_scale import MeanScale
from mtl_ppl.support.types import Values


class Plan(NamedTuple):
    """Which update each free site gets."""

    hyperprior: bool
    bound: str
    solved: tuple[FreeSite, ...]  # linear: generalised least squares
    by_prior: tuple[str, ...]  # the closed forms of the prior's parts
    by_likelihood: tuple[str, ...]  # the likelihood's M-step
    searched: tuple[FreeSite, ...]  # no closed form: quasi-Newton steps
    reml: bool = False
    # Whether `log_evidence` has the linear block integrated out, and not at its estimate.
    integrates_evidence: bool = False

    @property
    def objective(self) -> Objective:
        return Objective(self.hyperprior, self.bound, self.reml)

    def recorded_in(self, estimate: EMEstimate) -> EMEstimate:
        """Return the estimate with what a fit must know of how the linear block was treated."""
        is_normal = estimate.analysis.components == 1 and not any(s.kinked for s in self.solved)
        return estimate._replace(
            restricted=self.objective.is_restricted and bool(self.solved),
            averaged_evidence=self.integrates_evidence and not (is_normal or self.reml),
        )


def unidentified(problem: GramProblem, hyperprior: bool) -> Values:
    """Return the likelihood's sites, at their starts, if the rows cannot determine them.

    With as many shared coefficients as rows, a perfect fit has unbounded density, so the mode
    would have no noise at all. Coefficients that are integrated out under their prior count
    only if some rows are repeated, and random effects not at all.
    """
    joint = problem.joint
    linear = tuple(site for site in analyse(joint).sites("linear") if not site.effect)
    maximised = tuple(site for site in linear if not (hyperprior and site.solvable))
    num_rows, gram = problem.processes.sum(problem.num_rows), problem.gram
    if size_of(linear) < num_rows or not joint.likelihood.closed_forms:
        return {}
    if size_of(maximised) < num_rows and np.linalg.matrix_rank(gram.total) > gram.count - 1:
        return {}
    names = set(joint.likelihood.closed_forms) - joint.overrides.keys()
    return {name: problem.likelihood_start[name] for name in names}


def make_plan(hyperprior: bool, bound: str, problem: GramProblem, reml: bool = False) -> Plan:
    """Give each free site the quickest update that is right for it."""
    joint, analysis = problem.joint, analyse(problem.joint)
    apart = {*unidentified(problem, hyperprior), *analysis.names("integrated")}
    free = tuple(site for site in analysis.free if site.name not in apart)
    untouched = {site.name for site in free} - joint.overrides.keys()

    def usable(groups: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
        # A closed form is derived for all of its sites under their default priors, or for none.
        return tuple(name for group in groups if set(group) <= untouched for name in group)

    closed = (part.sites for part, place in analysis.parts if part.has_closed_form(place))
    by_prior = () if analysis.generic or analysis.has_local else usable(closed)
    by_likelihood = usable([joint.likelihood.closed_forms])
    solved = tuple(site for site in free if site.solvable and site.name not in by_prior)
    # The scale of a mean that is maximised over would collapse, so it stays at its start.
    integrated = {site.name for site in solved if hyperprior}
    by_prior += tuple(
        part.name
        for part in learned_mean_scales(joint)
        if part.name in untouched or part.of_site not in integrated
    )
    covered = {*by_prior, *by_likelihood, *(site.name for site in solved)}
    searched = tuple(site for site in free if site.name not in covered)
    is_shrunk = any(isinstance(p, MeanScale) and p.of_site in integrated for p, _ in analysis.parts)
    return Plan(
        hyperprior=hyperprior,
        bound=bound,
        solved=solved,
        by_prior=by_prior,
        by_likelihood=by_likelihood,
        searched=searched,
        reml=reml,
        integrates_evidence=reml or is_shrunk or any(site.effect for site in solved),
    )


def learned_mean_scales(joint: Joint) -> list[MeanScale]:
    """Return the parts that give a mean's slopes a scale which `priors=` does not fix."""
    analysis = analyse(joint)
    free = {site.name for site in analysis.free}
    return [part for part, _ in analysis.parts if isinstance(part, MeanScale) and part.name in free]


def update_parts(plan: Plan, joint: Joint, solved: Solved, components: ComponentsByPath) -> Values:
    """Return new values of the sites in `plan.by_prior`, by their closed forms."""
    update: Values = {}
    values = solved.values | {SLOPE_UNIT: joint.units.slope}
    # A basis goes first, because the noise around it is fitted to what it leaves.
    parts = sorted(analyse(joint).parts, key=lambda placed: placed[1].role is not Role.BASIS)
    for part, placement in parts:
        if set(part.sites).isdisjoint(plan.by_prior):
            continue
        if isinstance(part, MeanScale):
            update[part.name] = _mean_scale_step(plan, part, solved, values)
        else:
            step = part.m_step(values, components, placement, plan.hyperprior)
            update, components = update | step.values, step.components
    return update


def _mean_scale_step(plan: Plan, part: MeanScale, solved: Solved, values: Values) -> Array:
    scale, block, at_zero = jnp.asarray(values[part.name]), solved.block, solved.at_zero
    is_solved = any(site.name == part.of_site for site in plan.solved)
    if not (plan.hyperprior and is_solved) or block is None or at_zero is None:
        return scale
    squares = -block.mean * (at_zero.slope + at_zero.hessian @ block.mean)
    determined = 1 + (at_zero.hessian * block.cov).sum(axis=1)
    return part.block_step(
        scale,
        values[SLOPE_UNIT],
        squares=unflatten(squares, plan.solved)[part.of_site],
        determined=unflatten(determined, plan.solved)[part.of_site],
    )
