"""Which update each shared site gets in an iteration of EM."""

from collections.abc import Iterable
from typing import NamedTuple

from mtl_ppl.core.analysis import FreeSite, analyse, size_of
from mtl_ppl.core.joint import Joint
from mtl_ppl.engines.base import GramProblem
from mtl_ppl.engines.em.objective import Objective
from mtl_ppl.families.slots import Role
from mtl_ppl.priors.part import SLOPE_UNIT, ComponentsByPath
from mtl_ppl.support.types import Values


class Plan(NamedTuple):
    """Which update each free site gets."""

    hyperprior: bool
    bound: str
    solved: tuple[FreeSite, ...]  # linear: generalised least squares
    by_prior: tuple[str, ...]  # the closed forms of the prior's parts
    by_likelihood: tuple[str, ...]  # the likelihood's M-step
    searched: tuple[FreeSite, ...]  # no closed form: gradient steps, outside the iteration
    reml: bool = False

    @property
    def objective(self) -> Objective:
        return Objective(self.hyperprior, self.bound, self.reml)


def unidentified(problem: GramProblem, hyperprior: bool) -> Values:
    """Return the likelihood's sites, at their starts, if the rows cannot determine them.

    With as many shared coefficients as rows, a perfect fit has unbounded density, so the mode
    would have no noise at all. Coefficients that are integrated out under their prior do not count.
    """
    joint = problem.joint
    linear = analyse(joint).sites("linear")
    maximised = tuple(site for site in linear if not (hyperprior and site.solvable))
    if size_of(maximised) < problem.processes.sum(problem.num_rows):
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
    by_prior = () if analysis.generic else usable(closed)
    by_likelihood = usable([joint.likelihood.closed_forms])
    solved = tuple(site for site in free if site.solvable and site.name not in by_prior)
    covered = {*by_prior, *by_likelihood, *(site.name for site in solved)}
    searched = tuple(site for site in free if site.name not in covered)
    return Plan(hyperprior, bound, solved, by_prior, by_likelihood, searched, reml)


def update_parts(plan: Plan, joint: Joint, values: Values, components: ComponentsByPath) -> Values:
    """Return new values of the sites in `plan.by_prior`, by their closed forms."""
    update: Values = {}
    values = values | {SLOPE_UNIT: joint.units.slope}
    # A basis goes first, because the noise around it is fitted to what it leaves.
    parts = sorted(analyse(joint).parts, key=lambda placed: placed[1].role is not Role.BASIS)
    for part, placement in parts:
        if not set(part.sites).isdisjoint(plan.by_prior):
            step = part.m_step(values, components, placement, plan.hyperprior)
            update, components = update | step.values, step.components
    return update
