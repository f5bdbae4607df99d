"""What the plots read from a fit: its terms, its coefficients' sizes and their intervals."""

import re
from collections.abc import Hashable, Iterable

import numpy as np
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.plots._factor import Factor
from mtl_ppl.posteriors.base import GramPosterior
from mtl_ppl.posteriors.strata import predictor_of
from mtl_ppl.results.intervals import tails_of
from mtl_ppl.solvers.grouped.components import coef_estimates, in_data_units
from mtl_ppl.solvers.grouped.posterior import GroupedPosterior
from mtl_ppl.support.messages import counted, listing

Terms = Hashable | Iterable[Hashable] | None

# Tasks that differ by less than this, in standard units, differ by rounding.
ROUNDING = 1e-9


def in_standard_units(factor: Factor, differences: Floats) -> Floats:
    """Convert differences between varying coefficients, which are on the last axis."""
    units = factor.joint.units.coefficients
    return units.part(slice(differences.shape[-1])).differences().to_standard(differences)


def deviations(factor: Factor) -> Floats:
    """Return each task's coefficients less the tasks' average, in standard units."""
    coef = factor.coef_mean
    return in_standard_units(factor, coef - coef.mean(axis=0))


def choose_terms(factor: Factor, terms: Terms, default: int, most: int) -> list[int]:
    """Return the positions of the named terms, of which there may be up to `most`.

    If none is named, return those of the `default` terms in which the tasks differ most.
    """
    varying, common = factor.joint.terms.varying, factor.joint.terms.common
    if terms is None:
        spread = np.maximum(deviations(factor).std(axis=0), ROUNDING)
        return sorted(np.argsort(-spread, kind="stable")[:default].tolist())
    is_one = isinstance(terms, str) or (isinstance(terms, tuple) and terms in varying + common)
    names = list(terms) if isinstance(terms, Iterable) and not is_one else [terms]
    if not 0 < len(names) <= most:
        allowed = "one term" if most == 1 else f"from 1 to {most} terms"
        raise ValueError(f"This plot draws {allowed}, but was given {counted(len(names), 'term')}.")
    for name in names:
        if name not in varying:
            fault = "is common to all tasks: see fit.population" if name in common else "is no term"
            fault = f"does not vary by {factor.noun}" if factor.place else fault
            raise ValueError(f"{name!r} {fault}. The varying terms are {listing(varying)}.")
    return [varying.index(name) for name in names]


def coef_sd(factor: Factor) -> Floats:
    """Return the posterior sd of each task's coefficients, which is zero for a point estimate."""
    posterior = factor.posterior
    if isinstance(posterior, GroupedPosterior):
        return posterior.uncertain.coef[factor.place].sd
    return posterior.coef.sd


def interval(factor: Factor, term: int, level: float) -> Floats | None:
    """Return the lower and upper ends for each task, or None for a point estimate."""
    posterior = factor.posterior
    tails = tails_of(level)
    if isinstance(posterior, GroupedPosterior):
        if not coef_sd(factor)[:, term].any():
            return None
        mixture = _mixture_of(posterior, factor.place, term)
        return np.stack([mixture.quantile(tail) for tail in tails])
    coef = posterior.coef
    mean, sd = coef.mean[:, term], coef.sd[:, term]
    if not sd.any():
        return None
    if not isinstance(posterior, GramPosterior):
        return mean + special.ndtri(tails)[:, None] * sd
    # A coefficient is the linear predictor of one particular row. The quantiles of that predictor
    # keep the skew of a mixture or of draws.
    units = posterior.joint.units.coefficients
    tasks = np.arange(len(mean))
    rows = np.tile(units.matrix[term], (len(tasks), 1))
    distribution = predictor_of(posterior.strata(tasks), rows, tasks)
    quantiles = np.stack([distribution.quantile(tail) for tail in tails])
    return quantiles + units.pivot[term] * units.level


def _mixture_of(posterior: GroupedPosterior, place: int, term: int) -> NormalMixture:
    """Return the distribution of one coefficient of each level of a factor, in the data's units."""
    components, joints = posterior.uncertain, posterior.joints
    mean = in_data_units(joints, components.mean)[place][..., term]
    variance = np.zeros_like(mean)
    for covariance, span in components.by_covariance():
        sd = coef_estimates(joints, components.mean[0], covariance)[place].sd
        variance[span] = sd[:, term] ** 2
    return NormalMixture(
        mean, variance, np.broadcast_to(components.log_weights[:, None], mean.shape)
    )


def percent(level: float) -> str:
    return f"{100 * level:g}%"


def sites_named(sites: Iterable[str], name: str) -> list[str]:
    """Return the site of this name, then those under a scope, such as a mixture's members'."""
    return sorted((site for site in sites if re.fullmatch(rf"(.*[\W_])?{name}", site)), key=len)
