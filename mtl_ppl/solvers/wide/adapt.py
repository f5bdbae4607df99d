"""Take some wide tasks up again, with more rows or none, while the shared columns stay."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.kernels.products import Products
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.optimize.fixed_point import ApproximateStep as Step
from mtl_ppl.optimize.fixed_point import State, settle
from mtl_ppl.solvers.wide import ep_sites as sites
from mtl_ppl.solvers.wide import route, sources
from mtl_ppl.solvers.wide.ep_sites import EPSites
from mtl_ppl.solvers.wide.form import Detail, Means, Normal, Spread, WideForm, over
from mtl_ppl.solvers.wide.layers import LayerPrior
from mtl_ppl.solvers.wide.layout import TaskLayout
from mtl_ppl.solvers.wide.relative import LocalStats, laplace
from mtl_ppl.solvers.wide.variances import Variances
from mtl_ppl.support.messages import warn

_MAX_STEPS = 500
_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class Frozen:
    """What the fit learned, in standard units. Its tasks and cells come first in any later ones."""

    likelihood: BaseLikelihood
    variances: Variances
    state: State
    spread: Spread
    sites: EPSites
    typical_precision: float  # of those sites
    shared: Floats  # the columns' means
    own: Floats  # the fitted tasks' means

    def without_rows(self) -> "Frozen":
        nothing = EPSites(np.zeros(0), np.zeros(0))
        return replace(self, spread=self.spread.without_rows(), sites=nothing)

    @cached_property
    def typical(self) -> Normal:
        """The prior of a new task, with its sources at zero."""
        shared, own, weights = self.variances.normal(self.variances.without_laplace(self.state))
        is_mean = np.arange(len(shared)) < len(shared) - self.variances.layers.rank
        return Normal(shared, own, np.ones_like(weights[:1]) * is_mean)

    def predict_tasks(self, design: Design) -> tuple[Floats, Floats]:
        """Return the mean and variance of a new task's predictor. Its sources vary as others do."""
        (_, own, (centre,)), squares = self.typical, (self.spread.prior.weights**2).mean(axis=0)
        on_rows, unknown = design @ self.shared.T, self.spread.columns.variance(design)
        variance = design**2 @ own[0] + squares @ unknown + on_rows**2 @ (squares - centre)
        return on_rows @ centre, variance


def subset(cells: SparseRows, tasks: Indices) -> tuple[SparseRows, Indices]:
    """Return the cells of these tasks, numbered in that order, and their positions among all."""
    place = np.full(cells.num_tasks, -1)
    place[tasks] = np.arange(len(tasks))
    (chosen,) = np.nonzero(place[cells.task] >= 0)
    return cells.select(chosen).renumbered(place, len(tasks)), chosen


def revisit(frozen: Frozen, cells: SparseRows, tasks: Indices) -> tuple[WideForm, Floats, Floats]:
    """Return these tasks' form, own means and weights, given all the cells.

    The fitted cells keep their sites, and the fitted tasks their sources.
    """
    likelihood, variances, fitted = frozen.likelihood, frozen.variances, frozen.spread.prior
    layers, (cells, position) = variances.layers, subset(cells, tasks)
    route.require_room(len(tasks), cells.design.shape[1], layers.rank)
    is_old, is_new = position < len(frozen.sites.shift), tasks >= len(fitted.weights)
    layout, kind = TaskLayout(cells, variances.slopes), route.form_for(cells, layers, 0)
    known = np.where(is_new, 0, tasks)
    weights = np.where(is_new[:, None], frozen.typical.weights, fitted.weights[known])
    state: State = {"weights": weights}
    if layers.own is LayerPrior.LAPLACE:
        state["own"] = np.where(is_new[:, None], 0.0, frozen.state["own"][known])
    if not likelihood.exact:
        state |= sites.encode(sites.first(likelihood, cells))
    unknown = frozen.spread.columns.variance(cells.design).T
    last: list[Any] = [None, None, np.inf]

    def step_from(state: State) -> Step:
        weights, proposal = state["weights"], dict(state)
        own = frozen.typical.own
        if "own" in state:
            own = variances.normal(frozen.state | {"own": state["own"]}).own
        if likelihood.exact:
            now = sites.of_noise(cells, frozen.state["noise_sd"])
        else:
            now = sites.decode(state)
            for values, old in zip(now, frozen.sites, strict=True):
                values[is_old] = old[position[is_old]]
        prior = Normal(np.zeros((0, own.shape[1])), own, np.zeros((len(tasks), 0)))
        form = kind(layout, prior, now.precision, last[0])
        centre = layout.products.forward(weights @ frozen.shared)
        means = form.solve(now.shift - now.precision * centre, None, _TOLERANCE / 1000)
        mean = centre + layout.products.forward(means.own)
        seen = form.assess(Detail(False, "own" in state))
        if not likelihood.exact:
            blur = Products(unknown, cells.row, cells.task, len(tasks)).forward(weights**2)
            better = sites.refit(likelihood, cells, now, mean, seen.cell_variance, blur)[0]
            proposal |= sites.encode(better)
        if "own" in state:
            local_stats = means.own * over(means.own, own), own * seen.own_information
            slopes = LocalStats(*(x[:, variances.slopes] for x in local_stats))
            proposal["own"] = laplace(state["own"], slopes).logs
        if layers.rank:
            proposal["weights"] = np.where(
                is_new[:, None], _weights(frozen, form, means, weights), weights
            )
        change = np.sqrt(np.mean((mean - last[2]) ** 2) / (np.mean(mean**2) + 1e-300))
        last[:] = form, means, mean
        return Step(proposal, change, (form, means.own, weights))

    settled = settle(step_from, state, {}, _MAX_STEPS, _TOLERANCE)
    if not (settled.converged and last[0].solved):
        warn("Inferring the tasks from their new rows did not converge (step limit reached).")
    return settled.step.found


def _weights(frozen: Frozen, form: WideForm, means: Means, weights: Floats) -> Floats:
    """Return better sources for each task, by a regression on the basis's posterior mean."""
    layers = frozen.variances.layers
    basis, now = frozen.shared[-layers.rank :], weights[:, -layers.rank :]
    slope, curvature = over(means.own, form.prior.own) @ basis.T, sources.curvature(form, basis)
    better = sources.improved(now, slope, curvature, layers.exponent, frozen.variances.at_mode)
    return np.hstack([weights[:, : -layers.rank], better])
