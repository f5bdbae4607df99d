"""Prepare the wide solver's posterior for a file from which no row can be worked out."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.data.table import Mask
from mtl_ppl.solvers.wide.adapt import OriginalFit, subset
from mtl_ppl.solvers.wide.diagonal_form import DiagonalCovariance
from mtl_ppl.solvers.wide.dual_covariance import Correction, DualCovariance
from mtl_ppl.solvers.wide.ep_sites import EPSites
from mtl_ppl.solvers.wide.form import PosteriorCovariance
from mtl_ppl.solvers.wide.gaussian import CovarianceIndex, WideGaussian
from mtl_ppl.solvers.wide.mode import WideMode
from mtl_ppl.solvers.wide.row_summaries import Summariser
from mtl_ppl.solvers.wide.term_covariance import TermCovariance
from mtl_ppl.solvers.wide.term_summaries import TermSummariser
from mtl_ppl.support.saving import FEWEST_ROWS

WideFit = WideGaussian | WideMode


def _gaussian_of(posterior: WideFit) -> WideGaussian:
    return posterior.empirical if isinstance(posterior, WideMode) else posterior


def without_rows(posterior: WideFit, kept: Mask) -> WideFit:
    """Return the posterior of the kept tasks, with summary rows in place of the real ones."""
    gaussian = _with_summary_rows(_of_tasks(_gaussian_of(posterior), kept))
    if isinstance(posterior, WideGaussian):
        return gaussian
    mean, average = posterior.mean[kept], posterior.average
    if not kept.all() and gaussian.original.layers.mean is None:
        units = gaussian.joint.units.coefficients
        average = average._replace(mean=units.to_population(mean.mean(axis=0)))
    return replace(
        posterior,
        joint=gaussian.joint,
        observations=gaussian.observations,
        mean=mean,
        average=average,
        empirical=gaussian,
        original=replace(gaussian.original, shared=posterior.original.shared),
    )


def summary_error(posterior: WideFit) -> float:
    """Return the typical relative error that `without_rows` gives the sd of a new row's predictor.

    It is NaN if the rows that are needed to measure it were mixed by a file of format 1.
    """
    gaussian = _gaussian_of(posterior)
    summarisers = list(_summarisers(gaussian))
    if any(_has_mixed_rows(gaussian, each.spread) for each in summarisers):
        return np.nan
    # At a mode, only new tasks have a variance.
    errors = [each.typical_error(posterior is gaussian) for each in summarisers]
    return max(errors, default=0.0)


def task_weights(posterior: WideFit) -> Floats:
    """Return a value per task that is roughly in proportion to its number of rows."""
    index = _gaussian_of(posterior).covariance_index
    result = np.zeros(len(index.spread))
    for task, (number, place) in enumerate(zip(index.spread, index.place, strict=True)):
        match index.spreads[number]:
            case DualCovariance(views=views) if place in views:
                result[task] = np.linalg.matrix_rank(views[place].middle, hermitian=True)
            case TermCovariance(roots=roots) if place in roots:
                result[task] = np.linalg.matrix_rank(roots[place])
            case DiagonalCovariance(kept=kept):
                result[task] = (1 / kept[place] - 1).sum()
    return result


def _has_mixed_rows(posterior: WideGaussian, spread: PosteriorCovariance) -> bool:
    """Whether the covariance comes from a file of format 1 that had no observations."""
    if not isinstance(spread, DualCovariance):
        return False
    index = posterior.covariance_index
    numbers = [number for number, each in enumerate(index.spreads) if each is spread]
    tasks = np.flatnonzero(np.isin(index.spread, numbers))
    has_rows = np.isin(tasks, posterior.observations.task).any()
    return not (has_rows or len(posterior.original.sites.shift))


def _barely_adapted(posterior: WideGaussian) -> Mask:
    """Mark the fitted tasks that have since had so few rows that the change would show them."""
    fitted = posterior.original
    added = posterior.observations.task[len(fitted.sites.shift) :]
    counts = np.bincount(added, minlength=len(fitted.own))[: len(fitted.own)]
    return (counts > 0) & (counts < FEWEST_ROWS)


def _summarisers(posterior: WideGaussian) -> Iterator[Summariser | TermSummariser]:
    """Yield one for each covariance that holds rows, the fit's first."""
    fitted, index = posterior.original.spread, posterior.covariance_index
    weights_of = {fitted: fitted.prior.weights.copy()}
    for number, spread in enumerate(index.spreads):
        shape = len(spread.prior.weights), posterior.weights.shape[1]
        weights = weights_of.setdefault(spread, np.zeros(shape))
        weights[index.place[index.spread == number]] = posterior.weights[index.spread == number]
    for spread, weights in weights_of.items():
        is_outdated = spread is fitted and _barely_adapted(posterior).any()
        if isinstance(spread, TermCovariance):
            observations = _observations_of(posterior, spread)
            yield TermSummariser(spread, fitted.columns, weights, observations, not is_outdated)
        elif isinstance(spread, DualCovariance) and spread.correction is None:
            yield Summariser(
                spread=spread,
                columns=fitted.columns,
                weights=weights,
                intercept=posterior.joint.terms.varying_intercept,
                may_be_exact=not (is_outdated or _has_mixed_rows(posterior, spread)),
            )


def _observations_of(posterior: WideGaussian, spread: PosteriorCovariance) -> SparseRows:
    """Return the observations that a covariance was made from, with its numbers for the tasks."""
    fitted, index = posterior.original, posterior.covariance_index
    if spread is fitted.spread:
        observations = posterior.observations.select(slice(len(fitted.sites.shift)))
    else:
        in_spread = index.spread == index.spreads.index(spread)
        observations = posterior.observations.select(in_spread[posterior.observations.task])
        observations = replace(observations, task=index.place[observations.task])
    return replace(observations, num_tasks=len(spread.prior.weights))


def _with_summary_rows(posterior: WideGaussian) -> WideGaussian:
    fitted, index = posterior.original, posterior.covariance_index
    saved = {spread: spread for spread in (fitted.spread, *index.spreads)}
    for summariser in _summarisers(posterior):
        is_fitted = summariser.spread is fitted.spread
        saved_columns = None if is_fitted else saved[fitted.spread].columns
        saved[summariser.spread] = summariser.summarised(saved_columns)
    own = fitted.own
    if (outdated := _barely_adapted(posterior)).any():
        own = np.where(outdated[:, None], posterior.own[: len(own)], own)
        saved[fitted.spread] = _without_variances(saved[fitted.spread], outdated)
    no_sites = EPSites(np.zeros(0), np.zeros(0))
    return replace(
        posterior,
        observations=posterior.observations.select(slice(0)),
        original=replace(fitted, spread=saved[fitted.spread], own=own, sites=no_sites),
        covariance_index=index._replace(spreads=tuple(saved[each] for each in index.spreads)),
    )


def _without_variances(spread: PosteriorCovariance, tasks: Mask) -> PosteriorCovariance:
    """Return the covariance without what it knows of each single coefficient of these tasks."""
    if isinstance(spread, DiagonalCovariance):
        return replace(spread, kept=np.where(tasks[:, None], 1.0, spread.kept))
    assert isinstance(spread, DualCovariance)
    assert spread.correction is not None
    marginal, excess = spread.correction
    removed = tasks[:, None] * excess
    return replace(spread, correction=Correction(marginal + removed, excess - removed))


def _of_tasks(posterior: WideGaussian, kept: Mask) -> WideGaussian:
    """Return the posterior of the kept tasks. The shared columns stay as they are."""
    old, index = posterior.original, posterior.covariance_index
    (tasks,) = np.nonzero(kept)
    observations, positions = subset(posterior.observations, tasks)
    fitted = old
    if not kept[: len(old.own)].all():
        fitted = _fitted_to(old, tasks[tasks < len(old.own)])
        of_fitted = positions[positions < len(old.sites.shift)]
        fitted = replace(fitted, sites=EPSites._make(each[of_fitted] for each in old.sites))
    numbers, number_of_task = np.unique(index.spread[kept], return_inverse=True)
    spreads, place = [], np.zeros(len(tasks), np.intp)
    for new_number, number in enumerate(numbers):
        own = number_of_task == new_number
        if index.spreads[number] is old.spread:
            spreads.append(fitted.spread)
            place[own] = np.flatnonzero(own)
        else:
            # This also drops the tasks that were adapted again, and so are in a later covariance.
            spreads.append(index.spreads[number].of_tasks(index.place[tasks[own]]))
            place[own] = np.arange(own.sum())
    return replace(
        posterior,
        joint=replace(posterior.joint, num_tasks=len(fitted.own)),
        observations=observations,
        original=fitted,
        own=fitted.own if posterior.own is old.own else posterior.own[kept],
        weights=posterior.weights[kept],
        covariance_index=CovarianceIndex(tuple(spreads), number_of_task, place),
    )


def _fitted_to(fitted: OriginalFit, tasks: Indices) -> OriginalFit:
    """Return what the fit estimated of these tasks, with the same prior for a new task.

    That prior depends on the mean squares of the sources, which each task is therefore given here.
    """
    sizes = np.sqrt((fitted.spread.prior.weights**2).mean(axis=0))
    spread = fitted.spread.of_tasks(tasks)
    prior = spread.prior._replace(weights=np.tile(sizes, (len(tasks), 1)))
    return replace(
        fitted,
        own_logs=None if fitted.own_logs is None else fitted.own_logs[tasks],
        spread=replace(spread, prior=prior),
        own=fitted.own[tasks],
    )
