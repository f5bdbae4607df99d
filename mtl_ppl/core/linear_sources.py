"""Local sites that move a normal prior's mean linearly. They are sources under another name."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from mtl_ppl.core.local_sites import LocalModel, LocalSite
from mtl_ppl.families.distributions import core_of
from mtl_ppl.families.elementwise import Elementwise
from mtl_ppl.families.mixture import FamilyMixture, component, over, stacked
from mtl_ppl.families.recognise import LOCATION_SCALE
from mtl_ppl.families.side_by_side import SideBySide
from mtl_ppl.families.sources import Standard
from mtl_ppl.families.structure import AffineMap
from mtl_ppl.priors.sites import Site

_NORMAL = (dist.Normal, dist.MultivariateNormal)


def could_be_source(site: Site) -> bool:
    """Whether the site is a shifted and scaled copy of independent values with a kernel."""
    return type(core_of(site["fn"])) in _NORMAL + LOCATION_SCALE


def as_sources(model: LocalModel) -> FamilyMixture:
    """Return the prior as one `Structure`, whose sources are the standardised local sites."""
    at_zero = model.at(jnp.zeros((1, model.size)), standardised=True)
    (family,) = map(component, at_zero.mixture.families)

    def moved(z: Array) -> tuple[Array, dict[str, Array]]:
        given = model.at(z[None], standardised=True)
        return component(given.mixture.families[0]).mean, given.local

    def slopes(at_units: Array, origin: Array) -> Array:
        change = jnp.broadcast_to(at_units - origin, (model.size, *origin.shape))
        return jnp.moveaxis(change, 0, -1)

    means, local = over(moved, jnp.eye(model.size))
    runs = [_standard(site, at_zero.traced.trace[site.name]) for site in model.sites]
    is_normal = all(type(run) is dist.Normal for run in runs)
    sources = SideBySide(runs, [site.size for site in model.sites])
    family = replace(
        family,
        basis=slopes(means, family.mean),
        sources=Standard() if is_normal else Elementwise(sources),
        local={name: AffineMap(x, slopes(local[name], x)) for name, x in at_zero.local.items()},
    )
    return FamilyMixture(at_zero.log_density[None], (stacked(family),), at_zero.mixture.paths)


def _standard(local_site: LocalSite, site: Site) -> dist.Distribution:
    """Return the distribution of a site's standardised entries, with a row for each task."""
    core, shape = core_of(site["fn"]), np.shape(site["value"])
    if type(core) in _NORMAL:
        return dist.Normal()
    others = {
        name: local_site.tasks_first(jnp.broadcast_to(getattr(core, name), shape))
        for name in core.arg_constraints.keys() - {"loc", "scale"}
    }
    return type(core)(loc=0.0, scale=1.0, **others)
