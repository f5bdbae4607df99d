"""Empirical Bayes by the wide solver: EP sites and variances, iterated to their fixed point."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from mtl_ppl.core.joint import Joint
from mtl_ppl.core.problem import Problem
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.optimize.fixed_point import FixedPoint, State, find_fixed_point
from mtl_ppl.optimize.stopping import StopReason, rows_for_tolerance
from mtl_ppl.posteriors.outcome import Outcome, Run
from mtl_ppl.solvers.wide import choose_df, ep_sites, route
from mtl_ppl.solvers.wide.form import Means
from mtl_ppl.solvers.wide.gaussian import WideGaussian
from mtl_ppl.solvers.wide.hyperpriors import Hyperpriors
from mtl_ppl.solvers.wide.layers import LayerPrior, layers_of
from mtl_ppl.solvers.wide.layout import TaskLayout, in_use, widened
from mtl_ppl.solvers.wide.posterior import WidePosterior
from mtl_ppl.solvers.wide.step import Stepper, WideIterate
from mtl_ppl.solvers.wide.variances import Variances
from mtl_ppl.support.messages import progress_bar

# In nats per row, lower limits on the tolerance: for the change in the fit, and for a step's gain.
_MIN_TOLERANCE, _MIN_GAIN = 1e-6, 3e-5
# A basis starts from the tasks' coefficients after this many steps without one.
_STEPS_BEFORE_BASIS = 3
# For the rough fits that compare degrees of freedom.
_TRIAL_STEPS, _TRIAL_TOLERANCE = 25, 4e-4
# A log scale within this distance of its lower limit counts as being at the limit.
_AT_LIMIT = 0.01


class WideSettings(NamedTuple):
    max_steps: int
    tolerance: float  # in nats per row
    hyperprior: bool = True
    at_mode: bool = False  # whether the sources go to their mode, as under `MAP`


def fit_empirical(problem: Problem, settings: WideSettings, progress: bool | None) -> Run:
    """Return the posterior of the coefficients at the estimate of their variances."""
    joint, observations = problem.joint, problem.observations
    layers = layers_of(joint.prior)
    assert layers is not None
    route.require_room(joint.num_tasks, len(joint.terms.names), layers.rank)
    positions = np.arange(len(joint.terms.names))
    intercept = positions == joint.terms.varying_intercept
    slopes = (positions < len(joint.terms.varying)) & ~intercept
    hyperpriors = Hyperpriors.of(problem, layers, slopes, not settings.hyperprior)
    # When tasks share their rows, a row's labels are correlated for more reasons than its features,
    # and binary labels are easy to fit. A basis with no cap on its size would then explain them
    # all, at too low a rank to tell the tasks apart.
    capped = observations.shared and not joint.likelihood.exact
    variances = Variances(
        layers=layers,
        hyperpriors=hyperpriors,
        slopes=slopes,
        intercept=intercept,
        num_tasks=joint.num_tasks,
        capped=capped,
        at_mode=settings.at_mode,
        df=hyperpriors.df or choose_df.LIGHT,
    )
    with progress_bar("EM", None, progress) as bar:

        def rough_fit(training: SparseRows, df: float) -> WidePosterior:
            rough = settings._replace(max_steps=_TRIAL_STEPS, tolerance=_TRIAL_TOLERANCE)
            posterior, _ = _estimate(joint, training, replace(variances, df=df), rough, bar)
            return posterior

        if layers.own is LayerPrior.VARIED and hyperpriors.df is None:
            variances = replace(variances, df=choose_df.choose(observations, rough_fit))
        posterior, outcome = _estimate(joint, observations, variances, settings, bar)
    return Run(posterior, outcome)


def _estimate(
    joint: Joint, observations: SparseRows, variances: Variances, settings: WideSettings, bar: tqdm
) -> tuple[WidePosterior, Outcome]:
    """Fit the model to these observations, with the degrees of freedom that `variances` has."""
    # A feature that is zero in every row keeps its prior, so the iteration leaves it out.
    used = in_use(observations.design) | ~variances.slopes
    reduced = replace(variances, slopes=variances.slopes[used], intercept=variances.intercept[used])
    design = observations.design[:, np.flatnonzero(used)]
    layout = TaskLayout(replace(observations, design=design), reduced.slopes)
    state = reduced.start()
    columns = len(reduced.normal(state).shared)
    form_type, is_rough = route.route_of(layout, variances.layers, columns, joint.likelihood.exact)
    stepper = Stepper(
        likelihood=joint.likelihood, layout=layout, variances=reduced, form_type=form_type, bar=bar
    )
    if not joint.likelihood.exact:
        sites = ep_sites.first(joint.likelihood, observations)
        state |= ep_sites.encode(sites, stepper.site_scale(state))

    tolerance = np.sqrt(max(settings.tolerance, _MIN_TOLERANCE))
    count = observations.weights.sum()
    # With many sources or variances, the state goes on changing long after the evidence has
    # stopped rising.
    min_gain = max(settings.tolerance, _MIN_GAIN) * rows_for_tolerance(count, len(observations.y))
    fixed_point = _iterate(stepper, state, settings.max_steps, tolerance, min_gain)

    # The steps solved for the means roughly. Solve exactly, and put the unused features back.
    state, last = reduced.feasible(fixed_point.state), fixed_point.step.extras
    form = form_type(layout, reduced.normal(state), last.sites.precision, stepper.form)
    means = form.solve(last.sites.shift, last.means, tolerance**3)
    stop_reason = fixed_point.stop_reason if form.solved else StopReason.UNSOLVED
    means = Means(shared=widened(means.shared, used), own=widened(means.own, used))
    state = reduced.widened(state, used, variances.slopes)
    layout = TaskLayout(observations, variances.slopes)
    form = form_type(layout, variances.normal(state), last.sites.precision, form)

    log_jacobian = count * np.log(joint.units.response)
    outcome = Outcome(
        stop_reason,
        np.array(stepper.history) - log_jacobian,
        log_evidence=float(last.log_evidence - log_jacobian),
        warnings=_warnings(stop_reason, variances, state, is_rough),
    )
    return WideGaussian.at(joint, variances, state, form, last.sites, means), outcome


def _iterate(
    stepper: Stepper, state: State, max_steps: int, tolerance: float, min_gain: float
) -> FixedPoint[WideIterate]:
    """Give any basis its start, and iterate to the fixed point."""
    if stepper.variances.layers.rank:
        for _ in range(_STEPS_BEFORE_BASIS):
            step = stepper(state)
            state = step.proposal
        state = stepper.variances.with_loadings(state, step.extras.means)
    # The other arrays of the state are logarithms, whose natural unit is 1.
    scaled = [name for name in ("loadings", *ep_sites.KEYS) if name in state]
    units = {name: _root_mean_square(state[name]) or 1.0 for name in scaled}
    return find_fixed_point(stepper, state, units, max_steps, tolerance, min_gain)


def _warnings(
    stop_reason: StopReason, variances: Variances, state: State, is_rough: bool
) -> tuple[str, ...]:
    warnings = []
    if is_rough:
        warnings.append(
            "The features are correlated, and too many for their exact covariance, so intervals "
            "and the learned scales may be far off. Use fewer features, such as their leading "
            "principal components, or lower any rank."
        )
    if stop_reason != StopReason.CONVERGED:
        advice = "Fix some scales with priors=."
        if stop_reason == StopReason.UNSOLVED:
            advice = (
                "The rows are so precise that the system for the coefficients is ill-conditioned. "
                "Drop nearly collinear features, or use solver='gram'."
            )
        elif not variances.at_mode:  # MAP's max_steps does not limit this stage
            advice = "Raise max_steps, or fix some scales with priors=."
        warnings.append(f"EM did not converge ({stop_reason}). {advice}")
    noise = variances.hyperpriors.learned.get("noise_sd")
    if noise is not None and state["noise_sd"] < noise.low + _AT_LIMIT:
        warnings.append(
            "noise_sd is at its lower limit, so intervals may be too narrow. With more features "
            "than rows, repeated rows or weights above 1 look like a response with no noise. "
            "Fix it with priors={'noise_sd': ...}."
        )
    return tuple(warnings)


def _root_mean_square(values: Floats) -> float:
    return float(np.sqrt((values**2).sum() / max(values.size, 1)))
