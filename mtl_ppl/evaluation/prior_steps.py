"""Say which steps EM takes under a prior, and how the prior could be written to get faster ones."""

from mtl_ppl.core.analysis import ModelAnalysis, analyse
from mtl_ppl.core.scaled_sites import scaled_sites
from mtl_ppl.core.traced import LocalStep
from mtl_ppl.engines.base import GramProblem
from mtl_ppl.engines.em.plan import Plan, make_plan
from mtl_ppl.engines.em.scales import can_integrate
from mtl_ppl.support.messages import listing

_STEPS = {
    LocalStep.SOURCES: "the local sites are linear sources",
    LocalStep.ONE_SCALE: "quadrature over one scale for each task",
    LocalStep.TERMWISE: "a bound that treats each term's local site apart",
}


def describe_steps(problem: GramProblem) -> dict[str, str]:
    """Return the lines of `check_prior`'s report that concern speed."""
    analysis, plan = analyse(problem.joint), make_plan(True, "quadrature", problem)
    of_prior = {site.name for site in analysis.free if site.of_prior}
    scaled = scaled_sites(problem.joint)
    approximated = scaled.effects if can_integrate(scaled) else ()
    updates = {
        "integrated out": [site.name for site in plan.solved],
        "closed form": plan.by_prior,
        "integrated out approximately, which is slow": [site.name for site in approximated],
        "gradient steps": [site.name for site in plan.searched if site not in approximated],
    }
    shown = {kind: [x for x in names if x in of_prior] for kind, names in updates.items()}
    return {
        "path": "generic variational step" if analysis.generic else "fast kernels",
        "E-step": _e_step(problem.joint.local_step, analysis),
        "shared sites": "; ".join(f"{kind}: {listing(x, 8)}" for kind, x in shown.items() if x),
        "to be faster": _advice(analysis, plan),
    }


def _e_step(step: LocalStep, analysis: ModelAnalysis) -> str:
    steps = []
    if analysis.discrete and step is not LocalStep.TERMWISE:
        steps.append(f"a sum over {analysis.combinations} combinations of the discrete sites")
    if step in _STEPS:
        steps.append(_STEPS[step])
    if analysis.generic:
        steps.append("a normal for each task's unknowns, averaged over fixed points")
    return ", and ".join(steps) or ("exact" if analysis.exact else "the best normal, by quadrature")


def _advice(analysis: ModelAnalysis, plan: Plan) -> str:
    if analysis.generic and analysis.has_local:
        return (
            "return one Normal or MultivariateNormal, and let the local sites be discrete, or move "
            "its mean linearly, or be one scale for the task or for each term"
        )
    if analysis.generic:
        return (
            "return a Normal, MultivariateNormal, StudentT, MultivariateStudentT, Laplace, Cauchy "
            "or Logistic, or a mixture of them"
        )
    is_searched = any(site.of_prior and not site.parameter for site in plan.searched)
    if is_searched and analysis.exact and not analysis.has_local:
        return "little is to gain; mtl.parts has closed forms for covariances, bases and weights"
    return "nothing to change"
