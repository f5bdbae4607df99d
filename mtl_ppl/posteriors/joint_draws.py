"""Joint draws of what rows depend on, as every kind of posterior hands them to predictions."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.e_step import ObservedData, VariationalState
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.population import learned_average
from mtl_ppl.data.labels import Indices
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import Values

_VALUES_AT_ONCE = 1 << 22


class JointDraws(NamedTuple):
    """Draws of some tasks, and of some levels of each further factor, in standard units."""

    effects: tuple[Float[np.ndarray, "draws levels terms"], ...]  # of each factor, the task first
    common: Float[np.ndarray, "draws common"]
    params: PyTree  # the likelihood's
    local_stats: Float[np.ndarray, "draws tasks statistics"]

    def select(self, draws: slice | Indices) -> "JointDraws":
        return jax.tree.map(lambda x: x[draws], self)

    def of_tasks(self, tasks: Indices) -> "JointDraws":
        effects = self.effects[0][:, tasks], *self.effects[1:]
        return self._replace(effects=effects, local_stats=self.local_stats[:, tasks])


class SharedDraws(NamedTuple):
    """Draws of what the tasks share, with no task drawn."""

    quantities: Values  # as users see them. A further factor's have its prefix.
    # The population's coefficients in standard units, or None if they are the tasks' average.
    population: Float[np.ndarray, "draws terms"] | None
    params: PyTree  # the likelihood's
    # Among the draws of one stratum the population is about normal. A sampler's have no strata.
    stratum: Indices | None


class TasksToDraw(NamedTuple):
    """A model bound to some tasks, known or new, and what is known of those."""

    joint: Joint
    observed: ObservedData
    state: VariationalState
    source: Indices  # each task's position in the posterior, or -1 if it is new or only padding
    names: Sequence[str] | None  # of the tasks before any padding; None for the posterior's own


def batches(number: int, values_per_draw: int) -> list[slice]:
    """Divide so many draws into batches that take a bounded amount of memory."""
    size = max(1, _VALUES_AT_ONCE // max(values_per_draw, 1))
    return [slice(start, min(start + size, number)) for start in range(0, number, size)]


def kept_draws(count: int, number: int, rng: np.random.Generator) -> Indices:
    """Choose among a sampler's `count` draws. If all are wanted, they stay in their order."""
    return np.arange(count) if number == count else np.resize(rng.permutation(count), number)


def repeated(count: int, tree: PyTree) -> PyTree:
    """Return each array with a first axis of so many equal draws."""
    return jax.tree.map(lambda x: np.broadcast_to(x, (count, *np.shape(x))), tree)


class Described(NamedTuple):
    """What follows from draws of one factor's learned quantities."""

    reported: Values
    population: Float[Any, "draws terms"] | None  # see `SharedDraws`
    params: PyTree


# This is a small program, and optimising it would take longer than it saves.
@partial(jit, optimise=False)
def describe(joint: Joint, draws: Values, count: Array) -> Described:
    """Run the model's shared statements at each draw. `count` has an entry for each."""

    def at_draw(values_and_count: tuple[Values, Array]) -> Described:
        values, _ = values_and_count
        evaluation = joint.evaluate(values)
        shared, population = evaluation.shared, None
        if analyse(joint).learns_average:
            population = jnp.concatenate([learned_average(joint, evaluation), shared.common])
        return Described(evaluation.reported, population, shared.params)

    return jax.lax.map(at_draw, (draws, count))
