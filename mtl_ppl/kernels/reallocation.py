"""A proposal that splits, merges or redivides groups of tasks that share an atom.

The slots are paired at random, and the tasks of each pair are dealt out again between its two
slots, each by how well it suits those dealt before it. Dealing all to one
slot merges two groups, and dealing some to an empty slot splits one. All the pairs are dealt at
once, and in rounds that each take half as many tasks again, so the work is a few matrix products.

Symbols: task k gives its atom s the potential exp(hᵀs - ½ sᵀ A s), and s is standard normal.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from mtl_ppl.kernels.linalg import diagonal, invert, log_integral, outer, transform

_GROWTH = 1.5
# A task's best fit is found under this much of a ridge, relative to its mean curvature.
_RIDGE = 1e-3


class AtomPotentials(NamedTuple):
    """What each task's rows say of its atom."""

    A: Float[Array, "tasks sources sources"]
    h: Float[Array, "tasks sources"]

    def pooled(self, members: Float[Array, "slots tasks"]) -> tuple[Array, Array]:
        """Return the posterior precision and shift of each slot's atom."""
        size = self.h.shape[1]
        curvature = (members @ self.A.reshape(-1, size**2)).reshape(-1, size, size)
        return jnp.eye(size) + curvature, members @ self.h

    def traces(self, matrices: Float[Array, "slots sources sources"]) -> Array:
        """Return the trace of each matrix times each task's A."""
        return matrices.reshape(len(matrices), -1) @ self.A.reshape(len(self.A), -1).T

    def at(self, atoms: Float[Array, "slots sources"]) -> Float[Array, "slots tasks"]:
        """Return each task's log potential at each atom."""
        return atoms @ self.h.T - self.traces(outer(atoms, atoms)) / 2


class TaskFits(NamedTuple):
    """Three numbers for each task, from which its fit to any group is approximated."""

    alone: Float[Array, " tasks"]  # the log of its potential's integral over the prior
    best: Float[Array, " tasks"]  # the highest log potential
    rank: Float[Array, " tasks"]  # the effective number of directions that its rows inform

    @classmethod
    def of(cls, potentials: AtomPotentials) -> "TaskFits":
        A, h = potentials
        identity, total = jnp.eye(h.shape[1]), diagonal(A).sum(axis=1)
        ridge = _RIDGE * total / len(identity) + 1e-12
        cov, _ = invert(A + ridge[:, None, None] * identity)
        rank = jnp.maximum(total**2 / ((A**2).sum(axis=(1, 2)) + 1e-300), 1.0)
        return cls(log_integral(identity + A, h), (h * transform(cov, h)).sum(axis=1) / 2, rank)

    def log_predictive(self, at_mean: Array, trace: Array) -> Array:
        """Return the log integral of the potential over a normal atom, roughly.

        It is exact if the atom's covariance times A, which has this trace, is a multiple of I.
        """
        widening = 1 + trace / self.rank
        return self.best - (self.best - at_mean) / widening - self.rank / 2 * jnp.log(widening)


class Proposal(NamedTuple):
    labels: Int[Array, " tasks"]
    pairs: Float[Array, "slots slots"]  # 1 where two slots are of the same pair, or are the same
    # For each slot, the log chance of proposing its present tasks, less that of its new ones.
    log_ratios: Float[Array, " slots"]


def memberships(labels: Int[Array, "*batch tasks"], slots: int) -> Array:
    """Return indicators, slots by tasks. A task whose label is out of range is in no slot."""
    return (labels[..., None, :] == jnp.arange(slots)[:, None]).astype(float)


def propose(
    key: Array,
    potentials: AtomPotentials,
    fits: TaskFits,
    labels: Int[Array, " tasks"],
    slots: int,
    log_factors: Callable[[Array], Array],
) -> Proposal:
    """Deal the tasks out again. `log_factors` gives the prior's term for each slot's count."""
    num_tasks = len(labels)
    for_slots, for_order, for_sides = jnp.split(
        jax.random.uniform(key, (slots + 2 * num_tasks,)), [slots, slots + num_tasks]
    )
    place = (for_slots < for_slots[:, None]).sum(axis=1)
    pairs = (place[:, None] // 2 == place // 2).astype(float)
    in_pair = pairs @ memberships(labels, slots)
    sides = jnp.stack([in_pair * (place % 2 == side)[:, None] for side in (0, 1)])
    first, second = jnp.einsum("sck,c->sk", sides, jnp.arange(slots, dtype=float)).astype(int)
    has_second = sides[1].any(axis=0)  # an odd number of slots leaves one without a partner
    rounds = _rounds(for_order, jnp.where(in_pair.any(axis=0), first, -1))

    def deal(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # The first axis has the present labels, whose chance is only measured, and the new ones.
        both, log_chances = carry
        members = memberships(both, slots) * (rounds < index)
        counts = members.sum(axis=2)
        precision, shift = potentials.pooled(members.reshape(-1, num_tasks))
        cov, _ = invert(precision)

        def of_sides(values: Array) -> Array:
            return (values.reshape(2, 1, slots, -1) * sides).sum(axis=2)

        at_mean, trace = map(
            of_sides, (potentials.at(transform(cov, shift)), potentials.traces(cov))
        )
        scores = jnp.where(of_sides(counts) > 0, fits.log_predictive(at_mean, trace), fits.alone)
        scores += of_sides(log_factors(counts + 1) - log_factors(counts))
        log_odds = jnp.where(has_second, scores[:, 1] - scores[:, 0], -jnp.inf)
        is_due = rounds == index
        drawn = jnp.where(for_sides < jax.nn.sigmoid(log_odds[1]), second, first)
        both = jnp.stack([labels, jnp.where(is_due, drawn, both[1])])
        chances = jax.nn.log_sigmoid(jnp.where(has_second & (both == second), log_odds, -log_odds))
        return both, jnp.where(is_due, chances, log_chances)

    start = jnp.stack([labels, labels]), jnp.zeros((2, num_tasks))
    both, log_chances = jax.lax.fori_loop(0, rounds.max() + 1, deal, start)
    present, new = jnp.einsum("bck,bk->bc", memberships(both, slots), log_chances)
    return Proposal(both[1], pairs, present - new)


def _rounds(uniform: Array, pair: Int[Array, " tasks"]) -> Int[Array, " tasks"]:
    """Return the round in which each task is dealt, or -1 if it is in no pair."""
    order = jnp.sort(pair + uniform)
    rank = jnp.searchsorted(order, pair + uniform) - jnp.searchsorted(order, 1.0 * pair)
    ends = np.unique(np.ceil(_GROWTH ** np.arange(np.log(len(pair)) / np.log(_GROWTH) + 1)))
    return jnp.where(pair < 0, -1, (rank[:, None] >= ends).sum(axis=1))
