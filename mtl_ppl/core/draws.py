"""Draws of the tasks at given shared sites, from standard normal and uniform values."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from mtl_ppl.core.joint import Evaluation, Joint
from mtl_ppl.core.traced import Shared
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.families.base import Draw, EStepInputs, Family, Widths
from mtl_ppl.families.mixture import FamilyMixture, choose, component, over
from mtl_ppl.families.sources import standard_log_density
from mtl_ppl.support.types import AnyArray, Values


class Sample(NamedTuple):
    """One draw of everything, in standard units but for `reported` and `local`."""

    coef: Float[AnyArray, "tasks features"]
    local: Values
    local_stats: Float[AnyArray, "tasks statistics"]
    common: Float[AnyArray, " common"]
    reported: Values


def widths(mixture: FamilyMixture, e_step_inputs: list[EStepInputs]) -> list[Widths]:
    """Return `Family.widths` for each stack of components."""
    pairs = zip(mixture.families, e_step_inputs, strict=True)
    return [component(family).widths(component(inputs.component_state)) for family, inputs in pairs]


def draw_each(
    mixture: FamilyMixture, e_step_inputs: list[EStepInputs], standard_normal: list[Array]
) -> list[Draw]:
    """Draw every task under every component. A component ignores columns that it does not need.

    Each stack's `standard_normal` is tasks by columns, after a first axis if its components differ.
    """

    def draw(family: Family, inputs: EStepInputs, standard_normal: Array) -> Draw:
        own, idle = jnp.split(
            standard_normal, [family.widths(inputs.component_state).total], axis=1
        )
        drawn = family.draw(inputs, own)
        return drawn._replace(log_density=drawn.log_density + standard_log_density(idle))

    return mixture.map(
        draw, e_step_inputs, [own if own.ndim == 3 else own[None] for own in standard_normal]
    )


def log_normalisers(
    mixture: FamilyMixture, e_step_inputs: list[EStepInputs], standard_normal: Array
) -> Array:
    """Return each component's density of the values that matter, with the rest integrated out."""

    def log_normaliser(family: Family, inputs: EStepInputs) -> Array:
        own, idle = jnp.split(
            standard_normal, [family.widths(inputs.component_state).non_gaussian], axis=1
        )
        return family.log_normaliser(inputs, own) + standard_log_density(idle)

    return mixture.join(mixture.map(log_normaliser, e_step_inputs))


def densities(
    joint: Joint,
    shared: Shared,
    e_step_inputs: list[EStepInputs],
    rows: ChunkedRows | None,
    standard_normal: Array,
) -> tuple[Array, Array, list[Draw] | None]:
    """Return each task's exact log density under each component.

    The statistics of its rows come second, and any draws that were made third.
    With no rows the potential is exact, and whatever is Gaussian is integrated out.
    """
    mixture, common, params = shared.mixture, shared.common, shared.params
    if rows is None:
        log_odds = mixture.log_weights + log_normalisers(mixture, e_step_inputs, standard_normal)
        return log_odds, jnp.zeros((*log_odds.shape, 0)), None
    drawn = draw_each(mixture, e_step_inputs, [standard_normal] * len(mixture.families))
    coef, log_density = mixture.join([(own.coef, own.log_density) for own in drawn])
    fits = over(lambda coef: joint.likelihood.log_likelihood(rows, params, coef, common), coef)
    return mixture.log_weights + log_density + fits.values, fits.local_stats, drawn


def density_width(
    mixture: FamilyMixture, e_step_inputs: list[EStepInputs], rows: ChunkedRows | None
) -> int:
    """Return how many values per task `densities` reads."""
    each = widths(mixture, e_step_inputs)
    return max(width.non_gaussian if rows is None else width.total for width in each)


def pick(chosen: Float[Array, "components tasks"], values: Array) -> Array:
    """Return each task's values under its chosen component."""
    return jnp.where(jnp.expand_dims(chosen, range(2, values.ndim)) > 0, values, 0.0).sum(axis=0)


def assemble(
    joint: Joint,
    evaluation: Evaluation,
    drawn: list[Draw],
    log_odds: Array,
    local_stats: Array,
    uniform: Array,
    key: Array,
) -> Sample:
    """Choose each task's component by its odds, and gather the draw."""
    mixture, params = evaluation.shared.mixture, evaluation.shared.params
    chosen = choose(log_odds, uniform)
    sites = [own.local for own in drawn]
    local = mixture.local(sites, jnp.log(chosen))
    # The chances of a label average better than the label itself.
    log_responsibilities = jax.nn.log_softmax(log_odds, axis=0)
    local |= replace(mixture, labels={}).local([{}] * len(sites), log_responsibilities)
    local_stats = pick(chosen, local_stats)
    local |= joint.likelihood.local(params, local_stats, key) | evaluation.per_task
    return Sample(
        coef=pick(chosen, mixture.join([own.coef for own in drawn])),
        local=local,
        local_stats=local_stats,
        common=evaluation.shared.common,
        reported=evaluation.reported,
    )
