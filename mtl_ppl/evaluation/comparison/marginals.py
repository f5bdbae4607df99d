"""One fit's marginal posteriors, and how far they are from another's, with Monte Carlo errors."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.engines import checks
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.support.deferred import xr

LEVEL = 0.9

# An engine that keeps no draws is asked for as many as fill these cells, within these bounds.
_CELLS, _FEWEST_DRAWS, _MOST_DRAWS = 10_000_000, 200, 4000
# Differences this small, as a share of the values, are rounding.
_ROUNDING = 1e-12


class Coverage(NamedTuple):
    """The probability that one posterior gives to another's central intervals, on average."""

    value: float
    error: float  # its Monte Carlo standard error


@dataclass(frozen=True, eq=False)
class Marginals:
    """Some quantities' means and standard deviations, and draws that give their shapes."""

    mean: Floats
    sd: Floats
    draws: Floats  # draws by quantities, each chain in its order
    sampled: bool  # whether the moments come from the draws, and so have Monte Carlo error

    @classmethod
    def of(cls, fit: Fit, mean: Any, sd: Any, draws: Floats) -> Marginals:
        """Move and stretch the draws to these moments, which EM knows without sampling error."""
        mean = np.ravel(mean)
        sd, draws = visible(np.ravel(sd), mean), draws.reshape(len(draws), -1)
        spread = draws.std(axis=0)
        stretch = np.divide(sd, spread, out=np.zeros_like(sd), where=spread > 0)
        matched = mean + stretch * (draws - draws.mean(axis=0))
        return cls(mean, sd, matched, state_of(fit).engine.num_draws > 0)


def draws_of(fit: Fit) -> xr.Dataset:
    """Return all the draws that the fit kept, chain after chain, or fresh ones if it kept none."""
    num_tasks, num_features = state_of(fit).posterior.coef.mean.shape
    if kept := state_of(fit).engine.num_draws:
        checks.require_room_for_draws(2 * kept, num_tasks, num_features)
        chains = state_of(fit).posterior.chains()
        count = math.prod(chains["coef"].shape[:2])
        draws = {name: x.reshape(count, *x.shape[2:]) for name, x in chains.items()}
        return state_of(fit).axes.dataset(draws, ("draw",))
    affordable = _CELLS // ((num_tasks + num_features) * num_features)
    return fit.draws(min(max(affordable, _FEWEST_DRAWS), _MOST_DRAWS))


def population_draws(fit: Fit, draws: xr.Dataset) -> Floats:
    """Return draws with the shape of each population term's posterior, varying terms first.

    With few tasks the average's tails are heavy, so the site that holds it is used if there is
    one. Otherwise the tasks' own average stands in.
    """
    average, size = draws["coef"].values.mean(axis=1), draws.sizes["feature"]
    mean, sd = (part[:size] for part in state_of(fit).posterior.population)
    for name, estimate in fit.shared.items():
        if estimate.shape == (size,) and (np.abs(estimate.values - mean) <= 1e-6 * sd).all():
            average = draws[name].values
            break
    return np.hstack([average, draws["common"].values]) if "common" in draws else average


def visible(size: Floats, beside: Floats) -> Floats:
    """Return differences or deviations, with 0 for those that are only the rounding of `beside`."""
    return np.where(np.abs(size) > _ROUNDING * np.abs(beside), size, 0.0)


def contrast(mean_a: Floats, sd_a: Floats, mean_b: Floats, sd_b: Floats) -> dict[str, Floats]:
    """Return `shift` and `sd_ratio`. Where b is a point they are infinite, unless a is that too."""
    gap, is_point = visible(mean_a - mean_b, mean_b), sd_b == 0
    unit = np.where(is_point, 1.0, sd_b)
    return {
        "shift": np.where(is_point & (gap != 0), np.copysign(np.inf, gap), gap / unit),
        "sd_ratio": np.where(is_point, np.where(sd_a > 0, np.inf, 1.0), sd_a / unit),
    }


def sure_shift(a: Marginals, b: Marginals, errors: float) -> Floats:
    """Return the size of each shift, less so many of its Monte Carlo standard errors."""
    noise = errors * np.sqrt(sum(_error_of_mean(x.draws) ** 2 for x in (a, b) if x.sampled))
    gap = np.maximum(np.abs(a.mean - b.mean) - noise, 0.0)
    return contrast(b.mean + gap, a.sd, b.mean, b.sd)["shift"]


def coverage(a: Marginals, b: Marginals) -> Coverage:
    """Return the share of b's draws that fall in a's central intervals."""
    # Where both are points there is no interval to judge, and `sure_shift` sees any difference.
    judged = (a.sd > 0) | (b.sd > 0)
    if not judged.any():
        return Coverage(LEVEL, 0.0)
    # Weibull's quantiles are those whose coverage is unbiased, however few the draws.
    low, high = np.quantile(a.draws, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0, method="weibull")
    # Averaging within a draw first keeps the quantities' correlation in the error. The error of
    # the intervals' ends shows in how unevenly a's own draws fall between them.
    own, other = (((low <= x.draws) & (x.draws <= high))[:, judged].mean(axis=1) for x in (a, b))
    return Coverage(float(other.mean()), float(np.hypot(*map(_error_of_mean, (own, other)))))


def _error_of_mean(draws: Floats) -> Floats:
    """Return standard errors by batch means, which allow for a chain's autocorrelation."""
    count = math.isqrt(len(draws))
    batches = draws[: len(draws) // count * count].reshape(count, -1, *draws.shape[1:])
    return batches.mean(axis=1).std(axis=0, ddof=1) / np.sqrt(count)
