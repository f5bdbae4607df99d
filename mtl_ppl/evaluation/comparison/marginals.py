"""One fit's marginal posteriors, and how far they are from another's, with Monte Carlo errors."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.engines import checks
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.posteriors.marginals import Estimate
from mtl_ppl.support.deferred import xr

# The probability of the central intervals that are compared.
LEVEL = 0.9

# A fit that keeps no draws is asked for as many as hold this many values, within these bounds.
_MAX_DRAWN_VALUES = 10_000_000
_MIN_DRAWS = 200
_MAX_DRAWS = 4000
# A difference this small, relative to the values themselves, is rounding error.
_ROUNDING = 1e-12
# How far one mean may move, in standard deviations. This alone takes 90% coverage to 86%.
LARGE_SHIFT = 0.5
# A difference counts only if it is so many Monte Carlo standard errors in size.
STANDARD_ERRORS = 3.0


class Coverage(NamedTuple):
    """The probability that one posterior gives to another's central intervals, on average."""

    value: float
    error: float  # its Monte Carlo standard error


class Contrast(NamedTuple):
    """How posterior a differs from posterior b, for each quantity."""

    shift: Floats  # a's mean less b's, in b's standard deviations
    sd_ratio: Floats  # a's standard deviation over b's


@dataclass(frozen=True, eq=False)
class Marginals:
    """Some quantities' means and standard deviations, and draws that give their shapes."""

    mean: Floats
    sd: Floats
    draws: Floats  # draws by quantities, each chain in its order
    sampled: bool  # whether the moments come from the draws, and so have Monte Carlo error

    @classmethod
    def of(cls, fit: Fit, estimate: Estimate, draws: Floats) -> Marginals:
        """Shift and scale the draws to the fit's moments, which EM knows without sampling error."""
        mean = np.ravel(estimate.mean)
        sd = without_rounding(np.ravel(estimate.sd), mean)
        draws = draws.reshape(len(draws), -1)
        sample_sd = draws.std(axis=0)
        scale = np.divide(sd, sample_sd, out=np.zeros_like(sd), where=sample_sd > 0)
        matched = mean + scale * (draws - draws.mean(axis=0))
        return cls(mean=mean, sd=sd, draws=matched, sampled=state_of(fit).engine.num_draws > 0)

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.mean, self.sd)


def draws_of(fit: Fit) -> xr.Dataset:
    """Return all the draws that the fit kept, chain after chain, or fresh ones if it kept none."""
    state = state_of(fit)
    num_tasks, num_features = state.posterior.coef.mean.shape
    if num_kept := state.engine.num_draws:
        checks.require_room_for_draws(2 * num_kept, num_tasks, num_features)
        chains = state.posterior.chains()
        count = math.prod(chains["coef"].shape[:2])
        draws = {name: x.reshape(count, *x.shape[2:]) for name, x in chains.items()}
        return state.axes.dataset(draws, ("draw",))
    num_effects = sum(own.coef.size for own in fit.groups.values())
    affordable = _MAX_DRAWN_VALUES // ((num_tasks + num_features) * num_features + num_effects)
    return fit.draws(min(max(affordable, _MIN_DRAWS), _MAX_DRAWS))


def population_draws(fit: Fit, draws: xr.Dataset) -> Floats:
    """Return draws with the shape of each population term's posterior, varying terms first.

    With few tasks, the posterior of the population's mean has heavier tails than that of the tasks'
    average. So a shared site whose estimate is the population's mean is used if there is one, and
    the tasks' average only otherwise.
    """
    num_features = draws.sizes["feature"]
    population = state_of(fit).posterior.population
    mean, sd = population.mean[:num_features], population.sd[:num_features]
    varying = draws["coef"].values.mean(axis=1)
    for name, estimate in fit.shared.items():
        if estimate.shape == mean.shape and (np.abs(estimate.values - mean) <= 1e-6 * sd).all():
            varying = draws[name].values
            break
    return np.hstack([varying, draws["common"].values]) if "common" in draws else varying


def without_rounding(differences: Floats, values: Floats) -> Floats:
    """Return differences or deviations, with 0 for those that are only the values' rounding."""
    return np.where(np.abs(differences) > _ROUNDING * np.abs(values), differences, 0.0)


def contrast(a: Estimate, b: Estimate) -> Contrast:
    """Compare two estimates. Where b is a point, the results are infinite unless a matches it."""
    gap = without_rounding(a.mean - b.mean, b.mean)
    is_point = b.sd == 0
    unit = np.where(is_point, 1.0, b.sd)
    return Contrast(
        shift=np.where(is_point & (gap != 0), np.copysign(np.inf, gap), gap / unit),
        sd_ratio=np.where(is_point, np.where(a.sd > 0, np.inf, 1.0), a.sd / unit),
    )


def shift_lower_bound(a: Marginals, b: Marginals) -> Floats:
    """Return the size of each shift, less `STANDARD_ERRORS` of its Monte Carlo errors."""
    variance = sum(standard_error(each.draws) ** 2 for each in (a, b) if each.sampled)
    gap = np.maximum(np.abs(a.mean - b.mean) - STANDARD_ERRORS * np.sqrt(variance), 0.0)
    return contrast(Estimate(b.mean + gap, a.sd), b.estimate).shift


def coverage(a: Marginals, b: Marginals) -> Coverage:
    """Return the fraction of b's draws that fall in a's central intervals."""
    # Where both are points there is no interval to judge. Any difference shows as a shift.
    judged = (a.sd > 0) | (b.sd > 0)
    if not judged.any():
        return Coverage(LEVEL, 0.0)
    # Weibull's quantiles are those whose coverage is unbiased, however few the draws.
    low, high = np.quantile(a.draws, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0, method="weibull")

    def fraction_inside(draws: Floats) -> Floats:
        # Averaging within each draw first keeps the quantities' correlation in the error.
        return ((low <= draws) & (draws <= high))[:, judged].mean(axis=1)

    # The error of the intervals' ends shows in how unevenly a's own draws fall between them.
    inside_a, inside_b = fraction_inside(a.draws), fraction_inside(b.draws)
    error = np.hypot(standard_error(inside_a), standard_error(inside_b))
    return Coverage(float(inside_b.mean()), float(error))


def standard_error(draws: Floats) -> Floats:
    """Return the mean's standard error by batch means, which allow for autocorrelation."""
    num_batches = math.isqrt(len(draws))
    num_used = len(draws) // num_batches * num_batches
    batches = draws[:num_used].reshape(num_batches, -1, *draws.shape[1:])
    return batches.mean(axis=1).std(axis=0, ddof=1) / np.sqrt(num_batches)
