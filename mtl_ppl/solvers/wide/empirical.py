"""Empirical Bayes on wide data: the sites and the variances, iterated to their fixed point."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from mtl_ppl.core.joint import Joint
from mtl_ppl.core.problem import Problem
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.optimize.iteration import settle
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.outcome import Outcome, Run
from mtl_ppl.solvers.wide import choose_df as tails
from mtl_ppl.solvers.wide import ep_sites as sites
from mtl_ppl.solvers.wide import route
from mtl_ppl.solvers.wide.form import Means
from mtl_ppl.solvers.wide.gaussian import WideGaussian
from mtl_ppl.solvers.wide.hyperpriors import Hyperpriors
from mtl_ppl.solvers.wide.layers import LayerPrior, layers_of
from mtl_ppl.solvers.wide.layout import TaskLayout, in_use, widened
from mtl_ppl.solvers.wide.posterior import WidePosterior
from mtl_ppl.solvers.wide.step import Stepper
from mtl_ppl.solvers.wide.variances import Variances
from mtl_ppl.support.messages import progress_bar

_LEAST_TOLERANCE, _LEAST_GAIN = 1e-6, 3e-5
_STEPS_BEFORE_BASIS = 3
_TRIAL_STEPS, _TRIAL_TOLERANCE = 25, 4e-4


class WideSettings(NamedTuple):
    max_steps: int
    tolerance: float  # in nats per row
    hyperprior: bool = True
    at_mode: bool = False  # of the sources


def fit_empirical(problem: Problem, settings: WideSettings, progress: bool | None) -> Run:
    """Return the posterior of the coefficients at the estimate of their variances."""
    joint, cells = problem.joint, problem.cells
    layers = layers_of(joint.prior)
    assert layers is not None
    route.require_room(joint.num_tasks, len(joint.terms.names), layers.rank)
    places = np.arange(len(joint.terms.names))
    intercept = places == joint.terms.varying_intercept
    slopes = (places < len(joint.terms.varying)) & ~intercept
    hyperpriors = Hyperpriors.of(problem, layers, slopes, not settings.hyperprior)
    # A row's labels go together for more reasons than its features, and signs are easy to fit.
    # So a basis left free explains them all, at too low a rank to tell the tasks apart.
    capped = cells.shared and not joint.likelihood.exact
    variances = Variances(
        layers,
        hyperpriors,
        slopes,
        intercept,
        joint.num_tasks,
        capped,
        settings.at_mode,
        hyperpriors.df or tails.LIGHT,
    )
    with progress_bar("EM", None, progress) as bar:

        def trial(some: SparseRows, df: float) -> WidePosterior:
            rough = settings._replace(max_steps=_TRIAL_STEPS, tolerance=_TRIAL_TOLERANCE)
            return _estimate(joint, some, replace(variances, df=df), rough, bar)[0]

        if layers.own is LayerPrior.VARIED and hyperpriors.df is None:
            variances = replace(variances, df=tails.choose(cells, trial))
        return Run(*_estimate(joint, cells, variances, settings, bar))


def _estimate(
    joint: Joint, cells: SparseRows, whole: Variances, settings: WideSettings, bar: tqdm
) -> tuple[WidePosterior, Outcome]:
    # A feature that no row has keeps its prior, so the iteration leaves it out.
    used, likelihood = in_use(cells.design) | ~whole.slopes, joint.likelihood
    variances = replace(whole, slopes=whole.slopes[used], intercept=whole.intercept[used])
    layout = TaskLayout(
        replace(cells, design=cells.design[:, np.flatnonzero(used)]), variances.slopes
    )
    state = variances.start()
    kind = route.form_for(layout.cells, whole.layers, len(variances.normal(state).shared))
    if not likelihood.exact:
        state |= sites.encode(sites.first(likelihood, cells), variances.scale(state))

    stepper = Stepper(likelihood, layout, variances, kind, bar)
    if whole.layers.rank:
        for _ in range(_STEPS_BEFORE_BASIS):
            state, _, found, _ = stepper(state)
        state = variances.with_loadings(state, found.means)
    units = {name: _typical(state[name]) for name in ("loadings", *sites.KEYS) if name in state}
    tolerance = np.sqrt(max(settings.tolerance, _LEAST_TOLERANCE))
    # Many sources or variances go on trading places long after the evidence has stopped rising.
    least_gain = max(settings.tolerance, _LEAST_GAIN) * cells.weights.sum()
    state, step, converged = settle(
        stepper, state, units, settings.max_steps, tolerance, least_gain
    )

    state, (means, now, log_evidence) = variances.feasible(state), step.found
    form = kind(layout, variances.normal(state), now.precision, stepper.form)
    means = Means(*(widened(x, used) for x in form.solve(now.shift, means, tolerance**3)))
    converged &= form.solved
    state = variances.widened(state, used, whole.slopes)
    form = kind(TaskLayout(cells, whole.slopes), whole.normal(state), now.precision, form)
    jacobian = cells.weights.sum() * np.log(joint.units.response)
    reason, warnings = StopReason.CONVERGED if converged else StopReason.STEP_LIMIT, []
    if not converged:
        warnings.append(f"EM did not converge ({reason}). Raise max_steps, or fix some scales.")
    if (noise := whole.hyperpriors.learned.get("noise_sd")) and state[
        "noise_sd"
    ] < noise.low + 0.01:
        warnings.append(
            "noise_sd is at its lower limit, so intervals may be too narrow. With more features "
            "than rows, repeated rows or weights above 1 look like a response with no noise. "
            "Fix it with priors={'noise_sd': ...}."
        )
    history = np.array(stepper.history) - jacobian
    outcome = Outcome(reason, history, float(log_evidence - jacobian), warnings=tuple(warnings))
    return WideGaussian.at(joint, whole, state, form, now, means), outcome


def _typical(values: Floats) -> float:
    return float(np.sqrt((values**2).sum() / max(values.size, 1))) or 1.0
