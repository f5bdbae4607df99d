"""Empirical Bayes by the wide solver: EP sites and variances, iterated to their fixed point."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mtl_ppl.core.problem import Problem
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.optimize.fixed_point import FixedPoint, State, find_fixed_point
from mtl_ppl.optimize.stopping import StopReason, rows_for_tolerance
from mtl_ppl.posteriors.outcome import Outcome
from mtl_ppl.solvers.wide import ep_sites, route
from mtl_ppl.solvers.wide.adapt import OriginalFit
from mtl_ppl.solvers.wide.calibration import variance_share
from mtl_ppl.solvers.wide.coordinates import Coordinates, coordinates_of
from mtl_ppl.solvers.wide.form import Means, Normal
from mtl_ppl.solvers.wide.gaussian import WideGaussian
from mtl_ppl.solvers.wide.layout import TaskLayout, in_use, widened
from mtl_ppl.solvers.wide.reading import TracedPrior, outline_of
from mtl_ppl.solvers.wide.reporting import reported_values
from mtl_ppl.solvers.wide.scales import Scales
from mtl_ppl.solvers.wide.step import Stepper, WideIterate
from mtl_ppl.solvers.wide.variances import Variances
from mtl_ppl.support.messages import progress_bar

# In nats per row, lower limits on the tolerance: for the change in the fit, and for a step's gain.
_MIN_TOLERANCE, _MIN_GAIN = 1e-6, 3e-5
# A basis starts from the tasks' coefficients after this many steps without one.
_STEPS_BEFORE_BASIS = 3
# A log scale within this distance of its lower limit counts as being at the limit.
_AT_LIMIT = 0.01


class WideSettings(NamedTuple):
    max_steps: int
    tolerance: float  # in nats per row
    hyperprior: bool = True
    at_mode: bool = False  # whether the sources go to their mode, as under `MAP`


class Empirical(NamedTuple):
    posterior: WideGaussian
    outcome: Outcome
    entries: Normal  # the variances of the layers' entries, be they normal or Laplace


def fit_empirical(problem: Problem, settings: WideSettings, progress: bool | None) -> Empirical:
    """Return the posterior of the coefficients at the estimate of their variances."""
    joint, likelihood = problem.joint, problem.joint.likelihood
    route.require_room(joint.num_tasks, len(joint.terms.names), outline_of(joint).layers.rank)
    coordinates, observations, variances = _prepared(problem, settings)
    used, prior = variances.used, variances.scales.prior
    design = observations.design[:, np.flatnonzero(used)]
    layout = TaskLayout(replace(observations, design=design), variances.slopes[used])
    columns = variances.has_mean_column + variances.layers.rank
    form_type, is_rough = route.route_of(layout, variances.layers, columns, likelihood.exact)
    count = observations.weights.sum()
    tolerance = np.sqrt(max(settings.tolerance, _MIN_TOLERANCE))
    # With many sources or variances, the state goes on changing long after the evidence has
    # stopped rising.
    min_gain = max(settings.tolerance, _MIN_GAIN) * rows_for_tolerance(count, len(observations.y))
    with progress_bar("EM", None, progress) as bar:
        stepper = Stepper(likelihood, layout, variances, form_type, bar)
        fixed_point = _iterate(stepper, settings.max_steps, tolerance, min_gain)

    # The steps solved for the means roughly. Solve exactly, and put the unused features back.
    state, last = variances.scales.feasible(fixed_point.state), fixed_point.step.extras
    # An extrapolated state has rounding error where the sources' mode is exactly zero.
    state["loadings"] = state["loadings"] * (fixed_point.step.proposal["loadings"] != 0)
    values = prior(state)
    form = form_type(layout, variances.normal(state, values), last.sites.precision, stepper.form)
    means = form.solve(last.sites.shift, last.means, tolerance**3)
    stop_reason = fixed_point.stop_reason if form.solved else StopReason.UNSOLVED
    log_evidence = last.log_evidence
    if "mean_scale" not in values.scalars and variances.has_mean_column:
        # As under the gram solver, only a mean that has a scale is integrated out of the evidence.
        log_evidence += form.gain_at_mean(means)
    share, diagnostics = 1.0, {}
    if (num_classes := joint.terms.num_classes) > 1 and not settings.at_mode:
        share = variance_share(likelihood, form, last.sites, means, num_classes)
        diagnostics = {"share of variance in probabilities": share}
    means = Means(shared=widened(means.shared, used), own=widened(means.own, used))
    variances, state = variances.widened(state)
    layout = TaskLayout(observations, variances.slopes)
    form = form_type(layout, variances.normal(state, values), last.sites.precision, form)

    entries = variances.normal(variances.without_laplace(state), values)
    fitted = OriginalFit(
        likelihood=likelihood,
        layers=variances.layers,
        coordinates=coordinates,
        slopes=variances.slopes,
        has_tails=np.arange(coordinates.size) < coordinates.num_varying,
        at_mode=settings.at_mode,
        own_variance=entries.own,
        own_logs=variances.own_logs(state),
        log_noise_sd=float(np.log(values.noise) / 2) if likelihood.exact else None,
        spread=form.spread(),
        sites=last.sites,
        typical_precision=float(last.sites.precision.mean()),
        shared=means.shared,
        own=means.own,
        variance_share=share,
    )
    reported = reported_values(joint, prior.outline, values, fitted)
    log_jacobian = count * np.log(joint.units.response)
    outcome = Outcome(
        stop_reason,
        np.array(stepper.history) - log_jacobian,
        log_evidence=float(log_evidence - log_jacobian),
        warnings=_warnings(stop_reason, variances, state, is_rough),
        diagnostics=diagnostics,
    )
    return Empirical(
        WideGaussian.of(joint, problem.observations, fitted, reported), outcome, entries
    )


def _prepared(
    problem: Problem, settings: WideSettings
) -> tuple[Coordinates, SparseRows, Variances]:
    """Return the solver's coordinates, the observations in them, and the prior's variances."""
    joint, terms = problem.joint, problem.joint.terms
    prior = TracedPrior(joint, settings.hyperprior)
    values = prior(prior.origin())
    coordinates, fixed_mean = coordinates_of(
        len(terms.varying), values.location, *prior.block_root()
    )
    observations = coordinates.observations(problem.observations)
    positions = np.arange(coordinates.size)
    slopes = np.isin(positions, terms.inputs)
    squared_lengths = (observations.design**2 @ slopes.astype(float))[observations.row]
    norm = np.sqrt(np.average(squared_lengths, weights=observations.weights)) or 1.0
    layers = replace(prior.outline.layers, exponent=float(values.exponent))
    variances = Variances(
        layers=layers,
        scales=Scales(problem, prior, norm),
        slopes=slopes,
        # A feature that is zero in every row keeps its prior, so the iteration leaves it out.
        used=in_use(observations.design) | ~slopes,
        fixed_mean=fixed_mean,
        has_mean_column=bool(layers.mean or terms.common or prior.outline.block),
        num_tasks=joint.num_tasks,
        norm=norm,
        # When tasks share their rows, a row's labels are correlated for more reasons than its
        # features, and binary labels are easy to fit. A basis with no cap on its size would then
        # explain them all, at too low a rank to tell the tasks apart.
        capped=observations.shared and not joint.likelihood.exact,
        at_mode=settings.at_mode,
    )
    return coordinates, observations, variances


def _iterate(
    stepper: Stepper, max_steps: int, tolerance: float, min_gain: float
) -> FixedPoint[WideIterate]:
    """Start the sites and any basis, and iterate to the fixed point."""
    variances = stepper.variances
    state = variances.start()
    if not stepper.likelihood.exact:
        sites = ep_sites.first(stepper.likelihood, stepper.layout.observations)
        state |= ep_sites.encode(sites, stepper.site_scale(state, variances.scales.prior(state)))
    if variances.layers.rank:
        for _ in range(_STEPS_BEFORE_BASIS):
            step = stepper(state)
            state = step.proposal
        state = variances.with_loadings(state, step.extras.means)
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
    floor = variances.scales.floors.get("noise_sd")
    if floor is not None and state["noise_sd"] < floor + _AT_LIMIT:
        warnings.append(
            "noise_sd is at its lower limit, so intervals may be too narrow. With more features "
            "than rows, repeated rows or weights above 1 look like a response with no noise. "
            "Fix it with priors={'noise_sd': ...}."
        )
    return tuple(warnings)


def _root_mean_square(values: Floats) -> float:
    return float(np.sqrt((values**2).sum() / max(values.size, 1)))
