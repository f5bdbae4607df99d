"""The labels of a truncated stick-breaking process, with the sticks integrated out.

With n tasks in each of the slots, and a concentration α, the labels have the probability

    α^(slots - 1) Γ(α + n_last) / Γ(α + tasks) ∏ n! / (α + n in this slot and later ones),

with the product over all slots but the last. It depends on the slots' order, which means nothing,
and would keep a chain from moving a large group. But it is also the chance of an order in a race:
give each slot a time, after gaps that are exponential with the denominators as their rates. Given
the last time, the *horizon*, the order of the other slots sums out, and leaves one factor for each.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln
from jaxtyping import Float, Int

from mtl_ppl.kernels.gamma import log_gamma_draws

Counts = Float[Array, "*batch slots"]


def _rates(counts: Counts, concentration: Array) -> Array:
    return concentration + jnp.cumsum(counts[::-1])[::-1]


def log_probability(counts: Counts, concentration: Array) -> Array:
    """Return the log probability of any one labelling with these numbers of tasks in the slots."""
    rates = _rates(counts, concentration)
    each = jnp.log(concentration / rates[:-1]) + gammaln(counts[:-1] + 1)
    return each.sum() + gammaln(rates[-1]) - gammaln(rates[0])


def draw_logits(key: Array, counts: Counts, concentration: Array) -> Float[Array, " sticks"]:
    """Draw the logits of the sticks' fractions, given the labels."""
    shapes = jnp.stack([counts[:-1] + 1, _rates(counts, concentration)[1:]])
    taken, left = log_gamma_draws(key, shapes)
    return taken - left


def log_weights(logits: Float[Array, " sticks"]) -> Float[Array, " slots"]:
    """Return the log weights that sticks with these logits give."""
    log_left = jnp.append(0.0, jnp.cumsum(jax.nn.log_sigmoid(-logits)))
    return log_left + jnp.append(jax.nn.log_sigmoid(logits), 0.0)


def draw_horizon(key: Array, counts: Counts, concentration: Array) -> Array:
    """Draw the last slot's time, given the labels in their order."""
    return (jax.random.exponential(key, counts.shape) / _rates(counts, concentration)).sum()


def log_factors(counts: Counts, concentration: Array, horizon: Array) -> Array:
    """Return each slot's term of the labels' log probability, with the order summed out."""
    is_last = jnp.arange(counts.shape[-1]) == counts.shape[-1] - 1
    as_last, as_other = _as_last(counts, concentration, horizon), _as_other(counts, horizon)
    return jnp.where(is_last, as_last, as_other)


def _as_last(counts: Counts, concentration: Array, horizon: Array) -> Array:
    return gammaln(concentration + counts + 1) - counts * horizon


def _as_other(counts: Counts, horizon: Array) -> Array:
    some = jnp.maximum(counts, 1)
    of_used = gammaln(some) + jnp.log(-jnp.expm1(-some * horizon))
    return jnp.where(counts > 0, of_used, jnp.log(horizon))


def draw_order(
    key: Array, counts: Counts, concentration: Array, horizon: Array
) -> Int[Array, " slots"]:
    """Draw a new place for each slot, given the horizon."""
    for_last, for_times = jax.random.uniform(key, (2, len(counts)))
    log_odds = _as_last(counts, concentration, horizon) - _as_other(counts, horizon)
    last = jnp.argmax(log_odds - jnp.log(-jnp.log(for_last)))
    # The others' times are exponential, with their counts as rates, and cut off at the horizon.
    some = jnp.maximum(counts, 1)
    of_used = -jnp.log1p(for_times * jnp.expm1(-some * horizon)) / some
    times = jnp.where(counts > 0, of_used, for_times * horizon)
    times = jnp.where(jnp.arange(len(counts)) == last, jnp.inf, times)
    return (times < times[:, None]).sum(axis=1)
