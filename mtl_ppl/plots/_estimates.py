"""What the plots read from a fit: its terms, its coefficients' sizes and their intervals."""

from collections.abc import Hashable, Iterable
from numbers import Real
from typing import Any

import numpy as np
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.posteriors.base import GramPosterior
from mtl_ppl.support.messages import counted, listing
from mtl_ppl.support.refusals import no_coefficients

Terms = Hashable | Iterable[Hashable] | None

# Tasks that differ by less than this, in standard units, differ by rounding.
ROUNDING = 1e-9


def require_fit(fit: Any, plot: str) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(f"{plot} takes a Fit, as from model.fit(tasks), not {type(fit).__name__}.")


def require_coefficients(fit: Any, plot: str) -> None:
    require_fit(fit, plot)
    if state_of(fit).reader.terms.mapped:
        raise no_coefficients(f"plots.{plot} has nothing to draw; task_map needs none")


def require_level(level: Any) -> None:
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must be a number between 0 and 1, such as 0.9, not {level!r}.")


def in_standard_units(fit: Fit, differences: Floats) -> Floats:
    """Convert differences between varying coefficients, which are on the last axis."""
    units = state_of(fit).posterior.joint.units.coefficients
    return units.part(slice(differences.shape[-1])).differences().to_standard(differences)


def departures(fit: Fit) -> Floats:
    """Return each task's coefficients less the tasks' average, in standard units."""
    coef = state_of(fit).posterior.coef_mean
    return in_standard_units(fit, coef - coef.mean(axis=0))


def choose_terms(fit: Fit, terms: Terms, default: int, most: int) -> list[int]:
    """Return the named terms' positions, or those of the terms in which tasks differ most."""
    varying, common = state_of(fit).reader.terms.varying, state_of(fit).reader.terms.common
    if terms is None:
        spread = np.maximum(departures(fit).std(axis=0), ROUNDING)
        return sorted(np.argsort(-spread, kind="stable")[:default].tolist())
    is_one = isinstance(terms, str) or (isinstance(terms, tuple) and terms in varying + common)
    names = list(terms) if isinstance(terms, Iterable) and not is_one else [terms]
    if not 0 < len(names) <= most:
        allowed = "one term" if most == 1 else f"from 1 to {most} terms"
        raise ValueError(f"This plot draws {allowed}, but was given {counted(len(names), 'term')}.")
    for name in names:
        if name not in varying:
            fault = "is common to all tasks: see fit.population" if name in common else "is no term"
            raise ValueError(f"{name!r} {fault}. The varying terms are {listing(varying)}.")
    return [varying.index(name) for name in names]


def interval(fit: Fit, term: int, level: float) -> Floats | None:
    """Return the lower and upper ends for each task, or None if the fit is a point."""
    posterior, tails = state_of(fit).posterior, np.array([1 - level, 1 + level]) / 2
    mean, sd = (part[:, term] for part in posterior.coef)
    if not sd.any():
        return None
    if not isinstance(posterior, GramPosterior):
        return mean + special.ndtri(tails)[:, None] * sd
    # A coefficient is the predictor of one row, so mixtures and draws keep their skew.
    units, tasks = posterior.joint.units.coefficients, np.arange(len(mean))
    rows = np.tile(units.matrix[term], (len(tasks), 1))
    distribution = posterior.tasks.predictor(posterior.common, rows, tasks)
    return (
        np.stack([distribution.quantile(tail) for tail in tails]) + units.pivot[term] * units.level
    )


def percent(level: float) -> str:
    return f"{100 * level:g}%"


def sites_named(sites: Iterable[str], name: str) -> list[str]:
    """Return the site of this name, then those of a mixture's members."""
    return sorted((site for site in sites if site.rpartition(".")[2] == name), key=len)
