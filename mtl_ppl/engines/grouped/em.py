"""EM for several grouping factors: from the mode to a posterior and its warnings."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.problem import Problem
from mtl_ppl.engines.em.engine import EM, require_restricted_likelihood
from mtl_ppl.engines.em.plan import learned_mean_scales
from mtl_ppl.engines.em.reml import log_jacobian
from mtl_ppl.engines.em.run import EMSettings
from mtl_ppl.engines.failures import Attempted, not_converged
from mtl_ppl.engines.grouped import uncertainty
from mtl_ppl.engines.grouped.mode import GroupedMode, find_mode
from mtl_ppl.engines.grouped.summary import joined, node_at, site_values_at
from mtl_ppl.engines.grouped.task_prior import Cavities, Tilted
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.base import in_double
from mtl_ppl.posteriors.outcome import Outcome, Run
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.solvers.grouped.posterior import FactorFit, GroupedPosterior
from mtl_ppl.solvers.grouped.priors import compact
from mtl_ppl.support.concurrency import Lazy
from mtl_ppl.support.types import Values


def run_em(
    problem: Problem,
    joints: Sequence[Joint],
    engine: EM,
    exact: bool,
    seed: int,
    progress: bool | None,
) -> Run:
    hyperprior, reml = bool(engine.hyperprior), bool(engine.reml)
    if reml:
        require_restricted_likelihood(joints[0])
    settings = EMSettings(hyperprior, engine.bound, engine.max_steps, engine.tolerance, reml=reml)
    mode = find_mode(problem, joints, settings, exact, seed, progress)
    outcome = Outcome(
        mode.stop_reason,
        np.array(mode.history),
        log_evidence=_log_evidence(mode, hyperprior, reml),
        warnings=warnings_of("EM", mode, hyperprior),
    )
    return Run(posterior_at(mode, hyperprior, engine.bound), outcome)


def posterior_at(mode: GroupedMode, hyperprior: bool, bound: str) -> GroupedPosterior:
    """Return the posterior at the mode, with the other sites' uncertainty left until it is used."""
    at, centre = mode.at, node_at(mode.at, mode.tilted)
    estimate, integrated = joined([centre], np.ones(1)), None
    if uncertainty.is_affordable(mode) and hyperprior:
        integrated = Lazy(partial(uncertainty.integrate, mode, centre))
    elif uncertainty.is_affordable(mode) and not at.objective.rows.likelihood.exact:
        integrated = Lazy(partial(uncertainty.with_wald_errors, mode, estimate))

    cavities = None if at.solution.factors[0].is_coupled else Cavities.of(at.solution)
    factors: list[FactorFit] = []
    for joint, values in zip(mode.joints, site_values_at(at), strict=True):
        reported, is_task = in_double(_reported, compact(joint), values), not factors
        if not is_task:
            reported.pop("mean", None)  # it is zero
        local = (
            local_sites(joint, values, cavities, mode.tilted, centre.local_stats) if is_task else {}
        )
        factors.append(FactorFit(joint, analyse(joint).traits, reported, local))
    relation = "~" if mode.tilted is not None else at.objective.rows.evidence_relation
    if not at.objective.system.is_exact and relation == "=":
        relation = ">="
    potentials = cavities and cavities.tasks
    return GroupedPosterior(tuple(factors), estimate, integrated, relation, bound, potentials)


@jit
def _reported(joint: Joint, values: Values) -> Values:
    return joint.evaluate(values).reported


def local_sites(
    joint: Joint,
    values: Values,
    cavities: Cavities | None,
    tilted: Tilted | None,
    local_stats: np.ndarray,
) -> Values:
    """Return the posterior mean of the sites that have a value per task."""
    analysis = analyse(joint)
    has_sources = any(placement.has_sources for _, placement in analysis.parts)
    if tilted is None and cavities is not None and (has_sources or joint.prior.is_custom):
        tilted = Tilted.of(joint, values, cavities)
    local = {} if tilted is None else tilted.local
    if local_stats.size:
        local = local | in_double(_of_likelihood, joint, values, local_stats)
    return local


@jit
def _of_likelihood(joint: Joint, values: Values, local_stats: jax.Array) -> Values:
    return joint.likelihood.local(joint.shared_at(values).params, local_stats, None)


def _log_evidence(mode: GroupedMode, hyperprior: bool, reml: bool) -> float:
    """Return it as the gram solver does; see `Plan.integrates_evidence`."""
    joint, analysis = mode.joints[0], analyse(mode.joints[0])
    is_shrunk = hyperprior and bool(learned_mean_scales(joint))
    if not reml and (mode.tilted is not None or not (is_shrunk or analysis.sites("effect"))):
        return mode.log_evidence
    log_evidence = mode.log_evidence + mode.at.solution.log_integral
    if reml:
        fixed = tuple(site for site in analysis.sites("linear") if not site.effect)
        log_evidence += float(log_jacobian(fixed, compact(joint), site_values_at(mode.at)[0]))
    return log_evidence


def warnings_of(engine_name: str, mode: GroupedMode, hyperprior: bool) -> tuple[str, ...]:
    at, joint = mode.at, mode.joints[0]
    rows, sites = at.objective.rows.rows, at.solution.sites
    total = np.array([[sites.precision @ rows.y[:, 0] ** 2]])
    gram = Gram(None, total, rows.weights.sum())  # type: ignore[arg-type]
    found = [joint.likelihood.warning(gram, at.moments[0].params)]
    if mode.stop_reason != StopReason.CONVERGED:
        attempted = Attempted(joint, None if joint.likelihood.exact else rows)
        found.append(not_converged(engine_name, mode.stop_reason, attempted, hyperprior))
    return tuple(filter(None, found))
