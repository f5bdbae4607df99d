"""Make the terms that are only in the bar vary around zero, under any prior.

The prior describes every varying term as usual, and its own mean in those terms is then subtracted.
A mixture's mean is the weighted average of its components', so clusters still differ, and the
common terms are those of the whole population (Verbeke and Lesaffre 1996).
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import AffineTransform

from mtl_ppl.data.table import Mask, Terms
from mtl_ppl.data.units import Units
from mtl_ppl.families.distributions import core_of
from mtl_ppl.families.elementwise import Elementwise
from mtl_ppl.families.mixture import over
from mtl_ppl.families.opaque import Opaque
from mtl_ppl.families.recognise import Recognised, recognise
from mtl_ppl.families.structure import Structure
from mtl_ppl.kernels.linalg import transform
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.mean_sites import MEAN, MeanSites
from mtl_ppl.priors.sites import Override, SiteHandler
from mtl_ppl.support.messages import listing
from mtl_ppl.support.types import AnyArray


class Called(NamedTuple):
    """A prior that has been called."""

    prior: Prior
    distribution: dist.Distribution  # that it returned, in the data's units
    sites: SiteHandler
    mean_sites: MeanSites


class Centred(NamedTuple):
    """A prior whose mean is zero in the terms that are only in the bar."""

    recognised: Recognised
    shift: Array  # what was added to every task's coefficients, in the data's units
    common_shift: Array  # in standard units; see `standard_shifts`


def centred(called: Called, terms: Terms, units: Units, common: AnyArray) -> Centred:
    """Return the prior's families in standard units, less their mean in those terms.

    The mean is subtracted in the units that the prior was written in, where it cancels exactly. In
    any others, rounding would leave a trace of it for maximum likelihood to magnify.
    """
    varying = units.varying(common)
    if called.mean_sites.in_standard_units:
        recognised = recognise(called.distribution, varying)
        shift, common_shift = standard_shifts(_mean_of(called, recognised, terms), terms, units)
        return Centred(
            _moved(recognised, shift), varying.differences().to_data(shift), common_shift
        )

    as_written = recognise(called.distribution, Units.identity(len(terms.varying)).coefficients)
    mean = _mean_of(called, as_written, terms)
    shift = -mean * _is_zero(terms)
    _, common_shift = standard_shifts((mean + shift) / varying.gain, terms, units)
    return Centred(recognise(shifted(called.distribution, shift), varying), shift, common_shift)


def standard_shifts(mean: Array, terms: Terms, units: Units) -> tuple[Array, Array]:
    """Return what to add to the tasks' and the common coefficients, given the prior's mean.

    All are in standard units. An intercept that is only in the bar is to average zero where the
    columns are zero, and not at their centres. The common coefficients make up the difference, so
    that their default prior remains one for centred columns.
    """
    size, full, is_zero = len(mean), units.coefficients, _is_zero(terms)
    shifts = jnp.zeros(len(full.gain))
    if full.bar is not None:
        at_centres = full.total(mean * ~is_zero * full.gain[:size], full.bar.centre[:size])
        shifts = full.spread(at_centres, full.bar.pivot - full.pivot) / full.gain
    return shifts[:size] - mean * is_zero, shifts[size:]


def _is_zero(terms: Terms) -> Mask:
    return np.isin(np.arange(len(terms.varying)), terms.zero_mean)


def shifted(distribution: dist.Distribution, shift: Array) -> dist.Distribution:
    return dist.TransformedDistribution(distribution, AffineTransform(shift, 1.0))


def _moved(recognised: Recognised, shift: Array) -> Recognised:
    """Shift the families' means alone, so that their other arrays keep their closed-form steps."""
    mixture = recognised.mixture
    families = tuple(replace(family, mean=family.mean + shift) for family in mixture.families)
    return recognised._replace(mixture=replace(mixture, families=families))


def require_zero(overrides: Mapping[str, Override], terms: Terms) -> None:
    """Refuse a fixed `mean` that is not zero in a term that is only in the bar."""
    given = overrides.get(MEAN)
    if not isinstance(given, np.ndarray) or given.shape not in [(), (len(terms.varying),)]:
        return
    values = np.broadcast_to(given, len(terms.varying))
    if names := [terms.varying[place] for place in terms.zero_mean if values[place]]:
        raise ValueError(
            f"{MEAN!r} must be 0 for {listing(names)}: a term that is only in the bar varies "
            "around zero. To give it another mean, write it outside the bar too."
        )


def _mean_of(called: Called, recognised: Recognised, terms: Terms) -> Array:
    """Return the mean of a task's coefficients, in the units of the recognised families."""
    sites, means = called.sites, called.mean_sites.means
    if not (means or called.prior.is_custom):
        return jnp.zeros(len(terms.varying))
    if (sites.reads or sites.task_axes or sites.counts_tasks) and len(means) == 1:
        # Each task may have a mean of its own, and they scatter around the part's.
        ((name, mean),) = means.items()
        is_of_all = "." not in name or recognised.mixture.size == 1
        if called.mean_sites.in_standard_units and mean.ndim == 1 and is_of_all:
            return mean
    try:
        mean = _weighted_mean(recognised)
    except NotImplementedError:
        mean = None
    if mean is None:
        names = listing([terms.varying[place] for place in terms.zero_mean])
        raise ValueError(
            f"A term that is only in the bar varies around zero, but {called.prior} has no one "
            f"mean that could be set to zero for {names}: its mean is unknown, or differs from "
            "task to task. Write every term of the bar outside it too, as in y ~ f + x + (x | g), "
            "or build the prior around one mtl.parts.mean(space)."
        )
    return mean


def _weighted_mean(recognised: Recognised) -> Array | None:
    """Return the average of the components' means, or None if it differs from task to task."""
    mixture = recognised.mixture
    weights, means = [], []
    stacks = zip(
        mixture.families, mixture.split(mixture.log_weights), recognised.log_shares, strict=True
    )
    for family, log_weights, log_share in stacks:
        own = over(_component_mean, family, compact=True)
        # Weights within a stack that has one mean are left out, and so keep their closed form.
        weights.append(jnp.exp(jnp.ravel(log_share) if len(own) == 1 else log_weights[:, 0]))
        means.append(own)
    if any(own.ndim > 2 for own in means):
        return None
    first, *others = (mean for own in means for mean in own)
    if not others:
        return first
    if mixture.log_weights.shape[1] > 1:
        return None
    # Unlike the plain sum, this is exact if the components have the same mean.
    return first + jnp.concatenate(weights)[1:] @ (jnp.stack(others) - first)


def _component_mean(family: Structure | Opaque) -> Array:
    """Return the mean, with that of a Dirichlet process taken over its atoms' prior."""
    if isinstance(family, Opaque):
        distribution = family.distribution
        mean = jnp.broadcast_to(_centre_of(distribution), distribution.shape())
        return family.mean + transform(family.matrix, mean[0] if mean.shape[:-1] == (1,) else mean)
    if isinstance(family.sources, Elementwise) and not family.sources.symmetric:
        mean = jnp.broadcast_to(_centre_of(family.sources.distribution), family.basis.shape[-1])
        return family.mean + transform(family.basis, mean)
    return family.mean


def _centre_of(distribution: dist.Distribution) -> Array:
    """Return the mean, or the location if the tails are too heavy for one."""
    mean, core = distribution.mean, core_of(distribution)
    return jnp.where(jnp.isfinite(mean), mean, getattr(core, "loc", 0.0))
