"""Covariance matrices as the standard deviations and correlations that analysts report."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from mtl_ppl.core.groups import prefix_of
from mtl_ppl.results.task_index.base import TaskIndex
from mtl_ppl.support.deferred import xr

# The local quantities that do not change what a prior's `covariance` means.
_KNOWN_LOCAL = frozenset({"membership", "sources", "task_noise_sd"})


class Spread(NamedTuple):
    """A matrix among the shared quantities, and the names of what it becomes."""

    site: str
    stem: str  # the names are this followed by "sd" and "cor"
    factor: str | None = None  # the grouping factor, if its coefficients have this covariance
    basis: str | None = None  # a site whose standard normal sources add to it

    def of(self, values: xr.Dataset, pairs: np.ndarray) -> xr.Dataset:
        """Return the standard deviations, and the correlations of these pairs of terms."""
        matrix = values[self.site]
        *leading, terms, _ = matrix.dims
        covariance = matrix.values
        if self.basis is not None:
            covariance = covariance + values[self.basis].values @ values[self.basis].values.mT
        sd = np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1).clip(0))
        result = xr.Dataset({f"{self.stem}sd": ((*leading, terms), sd)}, matrix.coords)
        if pairs.size:
            first, second = pairs
            with np.errstate(invalid="ignore", divide="ignore"):
                correlation = covariance[..., first, second] / sd[..., first] / sd[..., second]
            names, dim = matrix[terms].values, f"{self.stem}pair"
            result[f"{self.stem}cor"] = (*leading, dim), correlation.clip(-1, 1)
            result.coords[dim] = [f"{names[i]}, {names[j]}" for i, j in pairs.T]
        return result.drop_vars([matrix.dims[-1]], errors="ignore")

    def pairs(self, estimates: xr.Dataset) -> np.ndarray:
        """Return the first and the second terms of the pairs that may be correlated."""
        size = estimates[self.site].shape[-1]
        is_used = estimates[self.site].values.reshape(-1, size, size).any(axis=0)
        return np.array(np.nonzero(np.triu(is_used | (self.basis is not None), 1)))


def spreads_of(index: TaskIndex, estimates: xr.Dataset) -> list[Spread]:
    """Return the covariances among the estimates, in which a further factor's have its prefix."""
    names, posterior = index.names, index.posterior
    prefixes = ["", *map(prefix_of, names[1:])]
    found = []
    for site, matrix in estimates.data_vars.items():
        match = re.fullmatch(r"(.*[\W_])?(covariance|drift)", str(site))
        if not match or matrix.ndim < 2 or not str(matrix.dims[-1]).endswith("feature_2"):
            continue
        scope, kind = match.group(1) or "", match.group(2)
        plain = Spread(str(site), f"{site}_")
        if kind == "drift" or scope not in prefixes:
            found.append(plain)
            continue
        place = prefixes.index(scope)
        name, joint, traits = names[place], index.joints[place], index.traits[place]
        basis = f"{scope}basis" if f"{scope}basis" in estimates else None
        if (traits and traits.coupled) or not (scope or _describes_tasks(index, matrix)):
            found.append(plain)
        elif basis is None:
            found.append(Spread(str(site), scope, name))
        else:
            if traits and traits.exact and not joint.prior.is_custom and matrix.ndim == 2:
                found.append(Spread(str(site), scope, name, basis))
            found.append(plain)
    taken = {*map(str, estimates.variables), *map(str, estimates.dims), *posterior.local}
    return [_apart_from(taken, spread) for spread in found]


def with_spreads(draws: xr.Dataset, index: TaskIndex, estimates: xr.Dataset) -> xr.Dataset:
    """Return the draws with the standard deviations and correlations of each covariance added."""
    for spread in spreads_of(index, estimates):
        if spread.site in draws:
            draws = draws.assign(spread.of(draws, spread.pairs(estimates)).data_vars)
    return draws


def _describes_tasks(index: TaskIndex, covariance: xr.DataArray) -> bool:
    """Whether it is the spread of the tasks around a learned mean.

    It is not known to be if the prior states no axes for it, or has local sites of its own, which
    might transform what it draws. Under a user's Student t, for one, it is only the scale.
    """
    posterior, traits = index.posterior, index.posterior.analysis
    if posterior.joint.prior.is_custom and not (traits and traits.exact):
        return False
    return (
        posterior.learns_average
        and _KNOWN_LOCAL.issuperset(posterior.local)
        and covariance.dims == posterior.dims["covariance"]
    )


def _apart_from(taken: set[str], spread: Spread) -> Spread:
    """Lengthen the stem until its names are not those of a user's sites."""
    while taken & {spread.stem + name for name in ("sd", "cor", "pair")}:
        spread = spread._replace(stem=f"{spread.stem}coef_")
    return spread
