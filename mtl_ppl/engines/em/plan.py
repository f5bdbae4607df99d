"""Which update each shared site gets in an iteration of EM."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from mtl_ppl.core.analysis import FreeSite, analyse, size_of
from mtl_ppl.core.joint import Joint
from mtl_ppl.engines.base import GramProblem
from mtl_ppl.priors.base import ComponentsByPath, Values


class Plan(NamedTuple):
    """Which update each free site gets."""

    hyperprior: bool
    bound: str
    solved: tuple[FreeSite, ...]  # linear: generalised least squares
    by_prior: tuple[str, ...]  # the prior's M-step
    by_likelihood: tuple[str, ...]  # the likelihood's M-step
    searched: tuple[FreeSite, ...]  # no closed form: gradient steps, outside the iteration


def unidentified(problem: GramProblem) -> Values:
    """Return the likelihood's sites, at their starts, if the rows cannot determine them.

    With as many shared coefficients as rows, a perfect fit has unbounded density, so the mode
    would have no noise at all.
    """
    joint = problem.joint
    if size_of(analyse(joint).sites("linear")) < problem.processes.sum(problem.num_rows):
        return {}
    names = set(joint.likelihood.closed_forms) - joint.overrides.keys()
    return {name: problem.likelihood_start[name] for name in names}


def make_plan(hyperprior: bool, bound: str, problem: GramProblem, prior_start: Values) -> Plan:
    joint, analysis = problem.joint, analyse(problem.joint)
    apart = {*unidentified(problem), *analysis.names("integrated")}
    free = tuple(site for site in analysis.free if site.name not in apart)
    untouched = {site.name for site in free} - joint.overrides.keys()

    def usable(groups: Any) -> tuple[str, ...]:
        # A closed form is derived for all of its sites under their default priors, or for none.
        return tuple(name for group in groups if set(group) <= untouched for name in group)

    by_prior = () if analysis.generic else usable(joint.prior._closed_forms(list(prior_start)))
    by_likelihood = usable([joint.likelihood.closed_forms])
    solved = tuple(site for site in free if site.solvable and site.name not in by_prior)
    covered = {*by_prior, *by_likelihood, *(site.name for site in solved)}
    searched = tuple(site for site in free if site.name not in covered)
    return Plan(hyperprior, bound, solved, by_prior, by_likelihood, searched)


def update_parts(plan: Plan, joint: Joint, values: Values, components: ComponentsByPath) -> Values:
    """Return new values of the sites in `plan.by_prior`, by their closed forms."""
    own = {name: values[name] for name in plan.by_prior}
    space = joint.space(jnp.zeros(len(joint.terms.common)))
    return joint.prior._m_step(space, own, components, plan.hyperprior)
