"""Find the shared sites that have a learned scale, and those scales.

Examples are Student-t effects of batches, and batches' effects on the logarithm of a spread. The
joint mode of such sites and their scale means nothing: the scale is too small if it is in their
prior, and far too large if it multiplies them. The prior is probed with numbers to find both forms.
"""

import math
from functools import partial
from itertools import compress, permutations
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtl_ppl.core.analysis import FreeSite, analyse, coordinates_where, size_of, unflatten
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.local_sites import LocalModel
from mtl_ppl.core.ties import signature
from mtl_ppl.core.traced import log_density_of
from mtl_ppl.runtime.compiled import jit

# A sum of a few values is taken for zero if it is this much smaller than they are.
_ROUNDING = 1e-10


class ScaledSites(NamedTuple):
    effects: tuple[FreeSite, ...] = ()
    scales: tuple[FreeSite, ...] = ()  # and whatever else shapes the effects' distribution
    is_centred: bool = True  # no scale multiplies its effects


class _Pair(NamedTuple):
    effect: FreeSite
    scale: FreeSite


def scaled_sites(joint: Joint, solvable: bool = False) -> ScaledSites:
    """Return a custom prior's effects and scales. The caller has switched float64 on.

    Effects that EM's iteration integrates out are left out, unless `solvable` is set.
    """
    analysis = analyse(joint)
    of_parts = {name for part, _ in analysis.parts for name in part.sites}
    # A parameter that is not positive may be a network's weights, which are no scale.
    own = [x for x in analysis.free if x.of_prior and (x.positive or not x.parameter)]
    pairs = tuple(
        _Pair(effect, scale)
        for effect, scale in permutations(own, 2)
        if _may_scale(scale, effect)
        and effect.name not in of_parts
        and (solvable or not effect.solvable)
    )
    if not (joint.prior.is_custom and pairs):
        return ScaledSites()
    in_prior, multiplies = map(np.asarray, _probe(pairs, joint))
    linked = list(compress(pairs, in_prior | multiplies))
    # With one effect for each of its entries, a scale is about where it should be.
    scales = tuple(
        site
        for site in own
        if size_of(tuple(x.effect for x in linked if x.scale == site)) > _size(site)
    )
    effects = {pair.effect for pair in linked if pair.scale in scales}
    return ScaledSites(
        effects=tuple(site for site in own if site in effects and site not in scales),
        scales=scales,
        is_centred=not any(pair.scale in scales for pair in compress(pairs, multiplies)),
    )


def _may_scale(scale: FreeSite, effect: FreeSite) -> bool:
    is_other_kind = _size(scale) == _size(effect) and not scale.scattered
    return effect.scattered and not scale.linear and (_size(scale) < _size(effect) or is_other_kind)


def _size(site: FreeSite) -> int:
    return math.prod(site.shape)


# This runs once for a fit, and optimising it would take far longer than it saves.
@partial(jit, static_argnames="pairs", optimise=False)
def _probe(pairs: tuple[_Pair, ...], joint: Joint) -> tuple[Array, Array]:
    """Return whether each pair's scale is in the prior of its effects, and if it multiplies them.

    It multiplies them if it changes what they do, and does nothing once all effects are zero.
    """
    sites = analyse(joint).free
    arbitrary, move = np.random.default_rng(0).uniform(-0.5, 0.5, (2, size_of(sites)))

    def points_of(effect: FreeSite, scale: FreeSite) -> list[np.ndarray]:
        of_effect = move * coordinates_where(sites, lambda site: site == effect)
        of_scale = move * coordinates_where(sites, lambda site: site == scale)
        is_zero = coordinates_where(sites, partial(_may_scale, scale))
        corners = [arbitrary + x + y for x in (0, of_effect) for y in (0, of_scale)]
        return [*corners, *(point * ~is_zero for point in corners[:2])]

    points = jnp.array([points_of(*pair) for pair in pairs])
    log_prior, of_tasks = jax.vmap(jax.vmap(partial(_sums_at, joint)))(points)
    mixed, alone = np.array([1, -1, -1, 1, 0, 0]), np.array([0, 0, 0, 0, 1, -1])

    def differs(values: Array, contrast: np.ndarray) -> Array:
        return jnp.abs(values @ contrast) > _ROUNDING * jnp.abs(values).max(axis=1)

    return differs(log_prior, mixed), differs(of_tasks, mixed) & ~differs(of_tasks, alone)


def _sums_at(joint: Joint, point: Array) -> tuple[Array, Array]:
    """Return the log prior, and a number that depends on all that the prior says of the tasks."""
    traced = joint.trace({}, unflatten(point, analyse(joint).free))
    log_priors = [log_density_of(x, None).sum() for x in traced.sampled(local=False).values()]
    tasks = np.arange(joint.num_tasks)
    numbers = signature(LocalModel.of(joint, traced), tasks, jnp.zeros(len(tasks))).ravel()
    finite = jnp.where(jnp.isfinite(numbers), numbers, 0.0)
    return jnp.array(log_priors).sum(), finite @ np.sin(1 + np.arange(len(numbers)))
