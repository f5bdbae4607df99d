"""The mode on wide data: the thesis's Algorithm 3, with the variances and sources from EM."""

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
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.base import in_double
from mtl_ppl.posteriors.marginals import Estimate
from mtl_ppl.posteriors.outcome import Outcome, Run
from mtl_ppl.priors.base import Values
from mtl_ppl.solvers.wide import ep_sites as sites
from mtl_ppl.solvers.wide.adapt import Frozen, subset
from mtl_ppl.solvers.wide.empirical import WideSettings, fit_empirical
from mtl_ppl.solvers.wide.form import Means
from mtl_ppl.solvers.wide.gaussian import WideGaussian, locate
from mtl_ppl.solvers.wide.layers import LayerPrior
from mtl_ppl.solvers.wide.layout import TaskLayout, in_use, widened
from mtl_ppl.solvers.wide.posterior import RowPointPosterior
from mtl_ppl.support.messages import warn

_STEPS_FOR_VARIANCES = 2000


@dataclass(frozen=True, eq=False)
class WideMode(RowPointPosterior):
    empirical: WideGaussian  # which holds the sources
    frozen: Frozen  # with the columns at their mode
    average: Estimate
    settings: WideSettings

    @property
    def population(self) -> Estimate:  # type: ignore[override]
        return self.average

    @property
    def local(self) -> Values:
        return self.empirical.local

    def predictor(self, design: Design, row: Indices, task: Indices) -> tuple[Floats, Floats]:
        mean, variance, new = *np.zeros((2, len(row))), task < 0
        mean[~new] = super().predictor(design, row[~new], task[~new])[0]
        if new.any():
            mean[new], variance[new] = self.frozen.predict_tasks(design[row[new]])
        return mean, variance

    def adapted(self, cells: SparseRows, source: Indices, touched: Indices) -> "WideMode":
        empirical = self.empirical.adapted(cells, source, touched)
        centre, own = empirical.weights[touched] @ self.frozen.shared, subset(cells, touched)[0]
        offset = TaskLayout(own, self.frozen.variances.slopes).products.forward(centre)
        own, weights = replace(own, offset=own.offset + offset), np.zeros((len(touched), 0))
        means, found = _mode(self.frozen, own, weights, self.settings)
        if not found.converged:
            warn("Finding the tasks' mode with their new rows did not converge.")
        mean = self.mean[source]
        mean[touched] = centre + means.own
        return replace(self, cells=cells, mean=mean, empirical=empirical)

    def without_rows(self) -> "WideMode":
        empirical = self.empirical.without_rows()
        frozen = replace(empirical.frozen, shared=self.frozen.shared)
        return replace(self, cells=empirical.cells, empirical=empirical, frozen=frozen)


def fit_mode(problem: Problem, max_steps: int, tolerance: float, progress: bool | None) -> Run:
    """Return the mode of the mean, the basis and the tasks' own parts."""
    empirical, outcome = fit_empirical(
        problem, WideSettings(_STEPS_FOR_VARIANCES, 0.0, at_mode=True), progress
    )
    assert isinstance(empirical, WideGaussian)
    joint, settings = problem.joint, WideSettings(max_steps, tolerance)
    means, found = _mode(empirical.frozen, problem.cells, empirical.weights, settings)
    frozen, mean = replace(empirical.frozen, shared=means.shared), means.coef(empirical.weights)
    average = means.shared[0] if frozen.variances.layers.mean else mean.mean(axis=0)
    average = Estimate(joint.units.coefficients.to_data(average), np.zeros_like(average))
    reported = empirical.reported | locate(joint, frozen, means.shared)
    posterior = WideMode(
        joint, problem.cells, empirical.params, reported, mean, empirical, frozen, average, settings
    )
    reason, warnings = outcome.stop_reason, outcome.warnings
    if not found.converged:
        reason = StopReason.STEP_LIMIT if len(found.history) > max_steps else StopReason.STALLED
        warnings += (f"MAP did not converge ({reason}). Raise max_steps or the tolerance.",)
    return Run(posterior, Outcome(reason, -found.history, warnings=warnings))


def _mode(
    frozen: Frozen, cells: SparseRows, weights: Floats, settings: WideSettings
) -> tuple[Means, Minimum]:
    """Return the mode of the own parts, and of as many shared columns as there are weights."""
    variances, likelihood, count = frozen.variances, frozen.likelihood, weights.shape[1]
    layers, used = variances.layers, in_use(cells.design)
    layout = TaskLayout(
        replace(cells, design=cells.design[:, np.flatnonzero(used)]), variances.slopes[used]
    )
    shared, own, _ = variances.normal(variances.without_laplace(frozen.state))
    scale = np.sqrt(np.vstack([shared[:count], own.repeat(len(weights), axis=0)])[:, used])
    distributions = ([layers.mean] * (len(shared) - layers.rank) + [layers.basis] * layers.rank)[
        :count
    ]
    kinked = np.outer(
        [
            distribution is LayerPrior.LAPLACE
            for distribution in distributions + [layers.own] * len(weights)
        ],
        layout.slopes,
    )
    first = sites.of_noise(cells, frozen.state["noise_sd"]) if likelihood.exact else None

    def smooth(point: Floats) -> tuple[float, Floats]:
        standard_normal = point.reshape(scale.shape)
        eta = layout.products.forward(
            Means(*np.split(scale * standard_normal, [count])).coef(weights)
        )
        if first is None:
            loss, slope = in_double(
                _loss, likelihood, eta + cells.offset, cells.y, cells.weights, cells.trials
            )
        else:
            slope = first.precision * eta - first.shift
            loss = slope @ (eta + cells.offset - cells.y) / 2
        by_task, normal = layout.products.backward(slope), np.where(kinked, 0.0, standard_normal)
        gradient = scale * np.vstack([weights.T @ by_task, by_task]) + normal
        return float(loss) + np.vdot(normal, normal) / 2, gradient.ravel()

    typical = np.full(len(cells.y), frozen.typical_precision)
    by_task = layout.powers_by_task.squares.backward(typical)
    curvature = 1 + scale**2 * np.vstack([weights.T**2 @ by_task, by_task])
    tolerance = settings.tolerance * cells.weights.sum()
    found = minimise(
        smooth,
        np.zeros(scale.size),
        np.sqrt(2) * kinked.ravel(),
        curvature.ravel(),
        settings.max_steps,
        tolerance,
    )
    values = widened(scale * found.point.reshape(scale.shape), used)
    return Means(*np.split(values, [count])), found


@partial(jax.jit, static_argnames="likelihood")
@partial(jax.value_and_grad, argnums=1)
def _loss(
    likelihood: BaseLikelihood, eta: Array, y: Array, weights: Array, trials: Array | None
) -> Array:
    # NumPyro's Bernoulli has the wrong slope at exactly zero, which is where a search starts.
    eta += 1e-100
    return -weights @ likelihood.distribution(eta, None, trials).log_prob(y)
