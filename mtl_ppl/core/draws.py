"""Draws of the tasks at given shared sites, from standard normal and uniform values."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from mtl_ppl.core.joint import Evaluation, Joint, Shared
from mtl_ppl.data.layout import Rows
from mtl_ppl.families.base import Draw, Situation
from mtl_ppl.families.mixture import Blend, choose, component, over
from mtl_ppl.families.sources import standard_log_density
from mtl_ppl.priors.base import Values


class Sample(NamedTuple):
    """One draw of everything, in standard units but for `reported` and `local`."""

    coef: Float[Any, "tasks features"]
    local: Values
    tally: Float[Any, "tasks statistics"]
    common: Any
    reported: Values
    shares: Float[Any, " components"]  # of all the tasks


def widths(blend: Blend, situations: list[Situation]) -> list[tuple[int, int]]:
    """Return `Family.widths` for each block."""
    pairs = zip(blend.families, situations, strict=True)
    return [component(family).widths(component(at.setting)) for family, at in pairs]


def draw_each(blend: Blend, situations: list[Situation], white: list[Array]) -> list[Draw]:
    """Draw every task under every component. A block leaves the columns it needs no more of."""

    def draw(family: Any, at: Situation, white: Array) -> Draw:
        own, idle = jnp.split(white, [family.widths(at.setting)[0]], axis=1)
        drawn = family.draw(at, own)
        return drawn._replace(log_density=drawn.log_density + standard_log_density(idle))

    return blend.map(draw, situations, [own[None] for own in white])


def log_normalisers(blend: Blend, situations: list[Situation], white: Array) -> Array:
    """Return each component's density of the values that matter, with the rest integrated out."""

    def log_normaliser(family: Any, at: Situation) -> Array:
        own, idle = jnp.split(white, [family.widths(at.setting)[1]], axis=1)
        return family.log_normaliser(at, own) + standard_log_density(idle)

    return blend.join(blend.map(log_normaliser, situations))


def densities(
    joint: Joint, shared: Shared, situations: list[Situation], rows: Rows | None, white: Array
) -> tuple[Array, Array, list[Draw] | None]:
    """Return each task's exact log density under each component, its tally, and any draws made.

    With no rows the potential is exact, and whatever is Gaussian is integrated out.
    """
    blend, common, params = shared
    if rows is None:
        log_odds = blend.log_weights + log_normalisers(blend, situations, white)
        return log_odds, jnp.zeros((*log_odds.shape, 0)), None
    drawn = draw_each(blend, situations, [white] * len(blend.families))
    coef, log_density = blend.join([own[:2] for own in drawn])
    fits = over(lambda coef: joint.likelihood.log_likelihood(rows, params, coef, common), coef)
    return blend.log_weights + log_density + fits.values, fits.tally, drawn


def density_width(blend: Blend, situations: list[Situation], rows: Rows | None) -> int:
    """Return how many values per task `densities` reads."""
    return max(some if rows is None else every for every, some in widths(blend, situations))


def pick(chosen: Float[Array, "components tasks"], values: Array) -> Array:
    """Return each task's values under its chosen component."""
    return jnp.where(jnp.expand_dims(chosen, range(2, values.ndim)) > 0, values, 0.0).sum(axis=0)


def assemble(
    joint: Joint,
    evaluation: Evaluation,
    drawn: list[Draw],
    log_odds: Array,
    tally: Array,
    uniform: Array,
    key: Array,
) -> Sample:
    """Choose each task's component by its odds, and gather the draw."""
    (blend, common, params), chosen = evaluation.shared, choose(log_odds, uniform)
    sites = [own.local for own in drawn]
    local = blend.local(sites, jnp.log(chosen))
    # The chances of a label average better than the label itself.
    log_shares = jax.nn.log_softmax(log_odds, axis=0)
    local |= blend.local([{}] * len(sites), log_shares)
    tally = pick(chosen, tally)
    local |= joint.likelihood.local(params, tally, key) | evaluation.per_task
    coef = pick(chosen, blend.join([own.coef for own in drawn]))
    return Sample(coef, local, tally, common, evaluation.reported, jnp.exp(log_shares).mean(axis=1))
