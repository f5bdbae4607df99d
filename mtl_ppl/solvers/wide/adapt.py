"""Infer tasks from further rows under the wide solver, with the shared columns held fixed."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.data.table import Mask
from mtl_ppl.kernels.products import Products
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.optimize.fixed_point import ApproximateStep, State, find_fixed_point
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.solvers.wide import ep_sites, route, sources
from mtl_ppl.solvers.wide.coordinates import Coordinates
from mtl_ppl.solvers.wide.ep_sites import EPSites
from mtl_ppl.solvers.wide.form import Detail, Means, Normal, PosteriorCovariance, WideForm, over
from mtl_ppl.solvers.wide.layers import Layers
from mtl_ppl.solvers.wide.layout import TaskLayout, widened
from mtl_ppl.solvers.wide.relative import LocalStats, laplace
from mtl_ppl.support.messages import warn

_MAX_STEPS = 500
_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class OriginalFit:
    """What the original fit estimated, in standard units. `adapt` does not change it.

    In any later posterior, the original tasks and observations come before the added ones.
    """

    likelihood: BaseLikelihood
    layers: Layers
    coordinates: Coordinates  # in which all the arrays here are
    slopes: Mask  # the varying terms other than the intercept
    has_tails: Mask  # the terms that are Laplace in a Laplace layer
    at_mode: bool  # whether the sources are at their mode
    own_variance: Float[np.ndarray, "1 terms"]  # under the prior, be it normal or Laplace
    own_logs: Floats | None  # log ρ of each task's terms that have tails, if the layer is Laplace
    log_noise_sd: float | None
    spread: PosteriorCovariance
    sites: EPSites
    typical_precision: float  # the mean precision of those Gaussian sites
    shared: Floats  # the posterior means of the shared columns
    own: Floats  # the posterior means of the fitted tasks' own layers
    variance_share: float = 1.0  # that probabilities allow for; see `calibration`

    @property
    def new_task_weights(self) -> Floats:
        """A new task's weights on the shared columns, with its sources at zero."""
        return (np.arange(len(self.shared)) < len(self.shared) - self.layers.rank).astype(float)

    def predict_new_task(self, design: Design) -> tuple[Floats, Floats]:
        """Return the mean and variance of a new task's predictor for each row.

        The new task's sources have mean zero, and the mean squares of the fitted tasks' sources.
        """
        mean_weights, offset = self.new_task_weights, design @ self.coordinates.location
        design = self.coordinates.design(design)
        mean_squares = (self.spread.prior.weights**2).mean(axis=0)
        on_rows = design @ self.shared.T
        variance = (
            design**2 @ self.own_variance[0]
            + mean_squares @ self.spread.columns.variance(design)
            + on_rows**2 @ (mean_squares - mean_weights)
        )
        return offset + on_rows @ mean_weights, variance

    def draw_new_tasks(self, count: int, deviations: Floats, rng: np.random.Generator) -> Floats:
        """Draw tasks with the moments of `predict_new_task`, given the shared columns' errors."""
        mean_weights = self.new_task_weights
        of_sources = ((self.spread.prior.weights**2).mean(axis=0) - mean_weights).clip(0)
        shape = len(deviations), count
        weights = mean_weights + np.sqrt(of_sources) * rng.normal(size=(*shape, len(self.shared)))
        own = np.sqrt(self.own_variance) * rng.normal(size=(*shape, self.own_variance.shape[1]))
        return weights @ (self.shared + deviations) + own


class AdaptedTasks(NamedTuple):
    """The posterior of some tasks, given the shared columns."""

    form: WideForm
    own: Floats  # the posterior means of their own layers
    weights: Floats  # on the shared columns


def subset(observations: SparseRows, tasks: Indices) -> tuple[SparseRows, Indices]:
    """Return these tasks' observations, and the positions of those among all observations.

    The tasks are renumbered from zero, in the order given.
    """
    new_number = np.full(observations.num_tasks, -1)
    new_number[tasks] = np.arange(len(tasks))
    (positions,) = np.nonzero(new_number[observations.task] >= 0)
    return observations.select(positions).renumbered(new_number, len(tasks)), positions


def adapt_tasks(fitted: OriginalFit, all_observations: SparseRows, tasks: Indices) -> AdaptedTasks:
    """Return the posterior of these tasks, given both their original and their added rows.

    The original observations keep their Gaussian sites, and the original tasks their sources.
    """
    likelihood, layers = fitted.likelihood, fitted.layers
    observations, position = subset(all_observations, tasks)
    observations = fitted.coordinates.observations(observations)
    route.require_room(len(tasks), observations.design.shape[1], layers.rank)
    layout = TaskLayout(observations, fitted.slopes)
    form_class = route.route_of(layout, layers, 0, likelihood.exact).form
    fitted_weights = fitted.spread.prior.weights
    is_old_row = position < len(fitted.sites.shift)
    is_new_task = (tasks >= len(fitted_weights))[:, None]
    fitted_task = np.where(is_new_task[:, 0], 0, tasks)

    start: State = {
        "weights": np.where(is_new_task, fitted.new_task_weights, fitted_weights[fitted_task])
    }
    if fitted.own_logs is not None:
        start["own"] = np.where(is_new_task, 0.0, fitted.own_logs[fitted_task])
    if not likelihood.exact:
        start |= ep_sites.encode(ep_sites.first(likelihood, observations))
    column_variance = fitted.spread.columns.variance(observations.design).T
    last_form: WideForm | None = None
    last_mean: Floats | float = np.inf

    def sites_at(state: State) -> EPSites:
        if fitted.log_noise_sd is not None:
            return ep_sites.of_noise(observations, fitted.log_noise_sd)
        sites = ep_sites.decode(state)
        sites.precision[is_old_row] = fitted.sites.precision[position[is_old_row]]
        sites.shift[is_old_row] = fitted.sites.shift[position[is_old_row]]
        return sites

    def step_from(state: State) -> ApproximateStep[AdaptedTasks]:
        nonlocal last_form, last_mean
        weights = state["weights"]
        own_variance = fitted.own_variance
        if "own" in state:
            own_variance = own_variance * np.exp(widened(state["own"], fitted.has_tails))
        sites = sites_at(state)
        # The shared columns enter as an offset, so this prior has none.
        prior = Normal(
            shared=np.zeros((0, own_variance.shape[1])),
            own=own_variance,
            weights=np.zeros((len(tasks), 0)),
        )
        form = form_class(layout, prior, sites.precision, last_form)
        offset = layout.products.forward(weights @ fitted.shared)
        means = form.solve(sites.shift - sites.precision * offset, None, _TOLERANCE / 1000)
        mean = offset + layout.products.forward(means.own)
        assessment = form.assess(
            Detail(shared=False, own="own" in state, rows=not likelihood.exact)
        )

        proposal = dict(state)
        if not likelihood.exact:
            products = Products(column_variance, observations.row, observations.task, len(tasks))
            new_sites, _ = ep_sites.refit(
                likelihood,
                observations,
                sites,
                mean,
                assessment.predictor_variance,
                extra_variance=products.forward(weights**2),
            )
            proposal |= ep_sites.encode(new_sites)
        if "own" in state:
            stats = LocalStats.of(means.own, own_variance, assessment.own_information)
            proposal["own"] = laplace(state["own"], stats.select(fitted.has_tails)).logs
        if layers.rank:
            new_weights = _updated_weights(fitted, form, means, weights)
            proposal["weights"] = np.where(is_new_task, new_weights, weights)
        change = np.sqrt(np.mean((mean - last_mean) ** 2) / (np.mean(mean**2) + 1e-300))
        last_form, last_mean = form, mean
        return ApproximateStep(proposal, change, AdaptedTasks(form, means.own, weights))

    result = find_fixed_point(step_from, start, {}, _MAX_STEPS, _TOLERANCE)
    assert last_form is not None
    stop_reason = result.stop_reason if last_form.solved else StopReason.UNSOLVED
    if stop_reason != StopReason.CONVERGED:
        warn(f"Inferring the tasks from their new rows did not converge ({stop_reason}).")
    return result.step.extras


def _updated_weights(fitted: OriginalFit, form: WideForm, means: Means, weights: Floats) -> Floats:
    """Return the weights with new sources, from a regression on the basis's posterior mean."""
    layers = fitted.layers
    basis = fitted.shared[-layers.rank :]
    new_sources = sources.improved(
        weights[:, -layers.rank :],
        slope=over(means.own, form.prior.own) @ basis.T,
        curvature=form.curvature_along(basis),
        exponent=layers.exponent,
        at_mode=fitted.at_mode,
    )
    return np.hstack([weights[:, : -layers.rank], new_sources])
