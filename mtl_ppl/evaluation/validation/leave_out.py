"""Each task's evidence under a fit to all the others, from the one fit to all."""

import warnings
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import special

from mtl_ppl.core.e_step import VariationalState
from mtl_ppl.core.parameters import site_values
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import lay_out
from mtl_ppl.evaluation.validation.evidence import (
    FEWEST_EFFECTIVE,
    Evidence,
    FoldEstimate,
    evidence_at,
)
from mtl_ppl.evaluation.validation.held_out import Responses
from mtl_ppl.evaluation.validation.influence import FitAtMode, pulls
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.posteriors.base import GramPosterior, in_double
from mtl_ppl.posteriors.gaussian import GaussianPosterior
from mtl_ppl.posteriors.sampled.posterior import SampledPosterior
from mtl_ppl.priors.base import Values
from mtl_ppl.priors.zoo.joint_sparse import JointSparse
from mtl_ppl.results.labelled import to_arviz
from mtl_ppl.support.deferred import xr
from mtl_ppl.support.refusals import no_task_scores

# Under EM a task is flagged if its influence exceeds both: so many nats, and so many medians.
_LARGE, _UNUSUAL = 1.0, 5.0
_LARGEST_PARETO_K = 0.7
# If each draw needs an importance sampler: how many draws, and half as many points as it has.
_MOST_DRAWS, _POINTS = 1000, 32


def leave_one_task_out(fit: Fit) -> pd.DataFrame:
    """Return each task's log evidence under a fit to the other tasks, with no refits.

    After EM the estimate takes Newton steps away from each task. After NUTS or SVI the draws are
    reweighted by Pareto-smoothed importance sampling (Vehtari et al. 2017), with the task's own
    coefficients integrated out.

    Returns:
        A frame indexed by task. `score` is as in `cross_validate`. `influence` is how many nats
        the task's evidence gains from its being in the fit. `unreliable` marks the tasks whose
        score is rough, because they move the fit so much: these are the ones that do not belong.
        After NUTS or SVI there is also `pareto_k`.
    """
    posterior = _require_posterior(fit)
    with jax.enable_x64(True):
        at_mode = _at_mode(fit, posterior)
        if isinstance(posterior, SampledPosterior):
            columns = _by_reweighting(at_mode, posterior.values)
        else:
            columns = _by_newton(
                at_mode, state_of(fit).engine.uses_hyperprior, posterior.em_estimate.bound
            )
    columns["unreliable"] |= ~np.isfinite(columns["score"])
    return pd.DataFrame(columns, state_of(fit).task_index.labels.copy())


def _require_posterior(fit: Any) -> GramPosterior:
    if not isinstance(fit, Fit):
        raise TypeError(f"fit must be a Fit, from model.fit(tasks), not {type(fit).__name__}.")
    posterior = state_of(fit).posterior
    is_selection = isinstance(posterior.joint.prior, JointSparse)
    if is_selection or not (posterior.analysis and posterior.analysis.extends):
        raise no_task_scores(posterior.joint.prior, is_wide=fit.solver == "wide")
    if not isinstance(posterior, GaussianPosterior | SampledPosterior):
        raise ValueError(
            f"{state_of(fit).engine.name} does not integrate the tasks' coefficients out, so its fit has "
            "no evidence to leave a task out of. Fit by EM() or NUTS()."
        )
    state_of(fit).training_rows.require_rows("leave_one_task_out")
    if state_of(fit).training_rows.num_added:
        raise ValueError(
            "This fit has rows from adapt, which the shared quantities have not seen. Pass the "
            "fit from before adapt, or refit to all the rows."
        )
    if len(state_of(fit).task_index.labels) < 2:
        raise ValueError("The fit has one task, so there is no other to learn from.")
    return posterior


def _at_mode(fit: Fit, posterior: GramPosterior) -> FitAtMode:
    joint, sufficient_stats, ((table, y),) = (
        posterior.joint,
        posterior.sufficient_stats,
        state_of(fit).training_rows.batches,
    )
    gram, responsibilities = sufficient_stats.observed().gram, None
    assert gram is not None
    if (
        posterior.em_estimate.analysis.has_atoms
        and posterior.tasks.log_responsibilities is not None
    ):
        responsibilities = np.exp(posterior.tasks.log_responsibilities)
    return FitAtMode(
        FoldEstimate(
            joint, site_values(joint, posterior.em_estimate.values), gram, responsibilities
        ),
        Responses.of(joint, lay_out(table, y, joint.units, compiled=True)),
        VariationalState(None, None if joint.likelihood.exact else gram, sufficient_stats.families),
    )


def _by_newton(at_mode: FitAtMode, hyperprior: bool, bound: str) -> dict[str, Any]:
    fall, settled = pulls(at_mode, hyperprior, bound)
    log, effective = in_double(evidence_at, *at_mode)
    unusual = fall > max(_LARGE, _UNUSUAL * np.median(fall))
    unreliable = unusual | ~settled | (effective < FEWEST_EFFECTIVE)
    return {"score": log - fall, "influence": fall, "unreliable": unreliable}


def _by_reweighting(at_mode: FitAtMode, draws: Values) -> dict[str, Any]:
    fitted, count = in_double(evidence_at, *at_mode), max(map(len, draws.values()), default=0)
    if not count:
        return _by_newton(at_mode, False, "") | {"pareto_k": 0.0}  # every shared site is fixed
    step = 1 if np.isinf(fitted.effective).all() else -(-count // _MOST_DRAWS)
    log, effective = in_double(_at_draws, at_mode, {n: x[::step] for n, x in draws.items()})
    score, pareto_k = _smoothed(log)
    return {
        "score": score,
        "influence": special.logsumexp(log, axis=0) - np.log(len(log)) - score,
        "unreliable": ~(pareto_k <= _LARGEST_PARETO_K)
        | (np.median(effective, axis=0) < FEWEST_EFFECTIVE),
        "pareto_k": pareto_k,
    }


@jax.jit
def _at_draws(at_mode: FitAtMode, draws: Values) -> Evidence:
    fold_estimate, *rest = at_mode
    return jax.lax.map(
        lambda values: evidence_at(fold_estimate._replace(values=values), *rest, _POINTS), draws
    )


def _smoothed(log_evidence: Floats) -> tuple[Floats, Floats]:
    """Return ArviZ's leave-one-out scores and Pareto k, from draws by tasks."""
    import arviz  # noqa: PLC0415 (it takes seconds to import)

    group = xr.Dataset({"y": (("chain", "draw", "task"), log_evidence[None])})
    with warnings.catch_warnings():
        # The frame says which tasks have a large k.
        warnings.filterwarnings("ignore", "Estimated shape parameter")
        found = arviz.loo(to_arviz({"log_likelihood": group}), pointwise=True, reff=1.0)
    scores = found.loo_i if arviz.__version__.startswith("0.") else found.elpd_i
    return np.asarray(scores), np.asarray(found.pareto_k)
