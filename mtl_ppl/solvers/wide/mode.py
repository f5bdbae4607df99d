"""`MAP()` in the wide solver: the thesis's Algorithm 3, with variances and sources from EM."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
from jax import Array

from mtl_ppl.core.problem import Problem
from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.optimize.owlqn import Minimum, minimise
from mtl_ppl.optimize.stopping import StopReason, rows_for_tolerance
from mtl_ppl.posteriors.base import in_double
from mtl_ppl.posteriors.marginals import Estimate
from mtl_ppl.posteriors.outcome import Outcome, Run
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.solvers.wide.adapt import OriginalFit, subset
from mtl_ppl.solvers.wide.empirical import WideSettings, fit_empirical
from mtl_ppl.solvers.wide.ep_sites import of_noise
from mtl_ppl.solvers.wide.form import Means, Normal, over
from mtl_ppl.solvers.wide.gaussian import WideGaussian
from mtl_ppl.solvers.wide.layers import LayerPrior
from mtl_ppl.solvers.wide.layout import TaskLayout, in_use, widened
from mtl_ppl.solvers.wide.posterior import RowPointPosterior
from mtl_ppl.solvers.wide.reporting import columns_by_name
from mtl_ppl.support.messages import warn
from mtl_ppl.support.types import Values

_STEPS_FOR_VARIANCES = 2000


@dataclass(frozen=True, eq=False)
class WideMode(RowPointPosterior):
    """The posterior mode of the coefficients, and the EM fit that supplied their variances."""

    empirical: WideGaussian  # the EM fit, which holds the sources
    original: OriginalFit  # that of the EM fit, but with the shared columns at their mode
    average: Estimate  # the population's coefficients
    settings: WideSettings

    @property
    def population(self) -> Estimate:  # type: ignore[override]
        return self.average

    @property
    def local(self) -> Values:
        return self.empirical.local

    def predictor(self, design: Design, row: Indices, task: Indices) -> tuple[Floats, Floats]:
        mean, variance = np.zeros((2, len(row)))
        new = task < 0
        mean[~new], _ = super().predictor(design, row[~new], task[~new])
        if new.any():
            mean[new], variance[new] = self.original.predict_new_task(design[row[new]])
        return mean, variance

    def draw_coefficients(self, position: Indices, number: int, rng: np.random.Generator) -> Floats:
        fitted, is_new = self.original, position < 0
        new = fitted.draw_new_tasks(int(is_new.sum()), np.zeros((number, 1, 1)), rng)
        coef = np.empty((number, len(position), self.mean.shape[1]))
        coef[:, ~is_new], coef[:, is_new] = (
            self.mean[position[~is_new]],
            fitted.coordinates.to_standard(new),
        )
        return coef

    def adapted(self, observations: SparseRows, source: Indices, touched: Indices) -> "WideMode":
        empirical = self.empirical.adapted(observations, source, touched)
        # The shared columns stay fixed, so their contribution becomes an offset.
        centre = empirical.weights[touched] @ self.original.shared
        of_touched, _ = subset(observations, touched)
        of_touched = self.original.coordinates.observations(of_touched)
        offset = TaskLayout(of_touched, self.original.slopes).products.forward(centre)
        of_touched = replace(of_touched, offset=of_touched.offset + offset)
        own = self.original.own_variance
        entries = Normal(shared=own[:0], own=own, weights=np.zeros((len(touched), 0)))
        means, minimum = _mode(self.original, of_touched, entries, self.settings)
        if not minimum.converged:
            warn("The search for the mode of the tasks that have new rows did not converge.")
        mean = self.mean[source]
        mean[touched] = self.original.coordinates.to_standard(centre + means.own)
        return replace(self, observations=observations, mean=mean, empirical=empirical)


def fit_mode(problem: Problem, max_steps: int, tolerance: float, progress: bool | None) -> Run:
    """Return the joint mode of the mean, the basis and the tasks' own layers."""
    empirical, outcome, entries = fit_empirical(
        problem, WideSettings(_STEPS_FOR_VARIANCES, 0.0, at_mode=True), progress
    )
    joint = problem.joint
    settings = WideSettings(max_steps, tolerance)
    shared = empirical.original.shared
    near = Means(shared=shared, own=empirical.mean - empirical.weights @ shared)
    coordinates = empirical.original.coordinates
    observations = coordinates.observations(problem.observations)
    means, minimum = _mode(empirical.original, observations, entries, settings, near)
    original = replace(empirical.original, shared=means.shared)
    mean = coordinates.to_standard(means.coef(empirical.weights))
    average = (
        coordinates.to_standard(means.shared[0]) if original.layers.mean else mean.mean(axis=0)
    )
    average = Estimate(joint.units.coefficients.to_population(average), np.zeros_like(average))
    reported = empirical.reported | columns_by_name(joint, original, means.shared)
    posterior = WideMode(
        joint=joint,
        observations=problem.observations,
        params=empirical.params,
        reported=reported,
        mean=mean,
        empirical=empirical,
        original=original,
        average=average,
        settings=settings,
    )
    reason, warnings = outcome.stop_reason, outcome.warnings
    if not minimum.converged:
        reason = StopReason.STEP_LIMIT if len(minimum.history) > max_steps else StopReason.STALLED
        setting = "max_steps" if reason == StopReason.STEP_LIMIT else "the tolerance"
        warnings += (f"MAP did not converge ({reason}). Raise {setting}.",)
    return Run(posterior, Outcome(reason, -minimum.history, warnings=warnings))


def _mode(
    original: OriginalFit,
    observations: SparseRows,
    prior: Normal,
    settings: WideSettings,
    near: Means | None = None,
) -> tuple[Means, Minimum]:
    """Return the mode of the own layers, and of any shared columns that `prior` has.

    The search is over the coefficients divided by their prior standard deviations. A Laplace layer
    is an l1 penalty there, and a normal layer is part of the smooth objective. Large counts make
    that ill-conditioned, so with no penalty and a likelihood that is not normal, the search starts
    from `near`, if that is given.
    """
    layers, likelihood, weights = original.layers, original.likelihood, prior.weights
    num_tasks, num_shared = weights.shape
    used = in_use(observations.design)
    design = observations.design[:, np.flatnonzero(used)]
    layout = TaskLayout(replace(observations, design=design), original.slopes[used])
    prior_variance = np.vstack([prior.shared, prior.own.repeat(num_tasks, axis=0)])
    scale = np.sqrt(prior_variance[:, used])
    of_columns = [layers.mean] * (num_shared - layers.rank) + [layers.basis] * layers.rank
    layer_priors = of_columns[:num_shared] + [layers.own] * num_tasks
    is_laplace = np.outer(
        [kind is LayerPrior.LAPLACE for kind in layer_priors], original.has_tails[used]
    )
    log_noise_sd = original.log_noise_sd
    gaussian_sites = None if log_noise_sd is None else of_noise(observations, log_noise_sd)

    def as_means(values: Floats) -> Means:
        return Means(shared=values[:num_shared], own=values[num_shared:])

    def smooth(point: Floats) -> tuple[float, Floats]:
        standardised = point.reshape(scale.shape)
        eta = layout.products.forward(as_means(scale * standardised).coef(weights))
        if gaussian_sites is None:
            loss, slope = in_double(
                _loss,
                likelihood,
                eta + observations.offset,
                observations.y,
                observations.weights,
                observations.trials,
            )
        else:
            slope = gaussian_sites.precision * eta - gaussian_sites.shift
            loss = slope @ (eta + observations.offset - observations.y) / 2
        by_task = layout.products.backward(slope)
        normal = np.where(is_laplace, 0.0, standardised)
        gradient = scale * np.vstack([weights.T @ by_task, by_task]) + normal
        return float(loss) + np.vdot(normal, normal) / 2, gradient.ravel()

    typical = np.full(len(observations.y), original.typical_precision)
    by_task = layout.by_task.squares.backward(typical)
    curvature = 1 + scale**2 * np.vstack([weights.T**2 @ by_task, by_task])
    tolerance = settings.tolerance * rows_for_tolerance(
        observations.weights.sum(), len(observations.y)
    )
    start = np.zeros(scale.shape)
    if near is not None and not (likelihood.exact or is_laplace.any()):
        start = over(np.vstack([near.shared, near.own])[:, used], scale)
    minimum = minimise(
        smooth,
        start.ravel(),
        np.sqrt(2) * is_laplace.ravel(),
        curvature.ravel(),
        settings.max_steps,
        tolerance,
    )
    values = widened(scale * minimum.point.reshape(scale.shape), used)
    return as_means(values), minimum


@partial(jit, static_argnames="likelihood")
@partial(jax.value_and_grad, argnums=1)
def _loss(
    likelihood: BaseLikelihood, eta: Array, y: Array, weights: Array, trials: Array | None
) -> Array:
    return -weights @ likelihood.log_likelihood_of_rows(eta, y, trials)
