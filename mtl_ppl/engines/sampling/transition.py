"""The compiled loop of a chain: Gibbs steps, and then a trajectory of NumPyro's NUTS."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree
from numpyro.infer import hmc_util

from mtl_ppl.engines.sampling.integrator import Leaf, halving_step
from mtl_ppl.engines.sampling.kernel import Kernel, Point
from mtl_ppl.engines.sampling.metric import Metric
from mtl_ppl.engines.sampling.target import DRAWS_PER_CALL
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import AnyArray, Values

MAX_TREE_DEPTH = 10
# A potential energy that stands for one not yet computed. Any true one is lower.
_UNKNOWN = 1e100


class StepSize(NamedTuple):
    """The state of NumPyro's dual averaging, in its order."""

    log_next: AnyArray
    log_average: AnyArray
    mean_error: AnyArray
    num_updates: AnyArray
    centre: AnyArray

    @classmethod
    def around(cls, size: float) -> "StepSize":
        """Start a search at this size."""
        log_size = np.log(np.float64(size))
        return cls(log_size, log_size, np.zeros(()), np.zeros((), int), log_size + np.log(2))

    @property
    def size(self) -> float:
        return float(np.exp(self.log_average))


class Plan(NamedTuple):
    """What one call of `advance` does."""

    num_steps: int  # at most `DRAWS_PER_CALL`
    target_accept: float = 0.0  # 0 holds the step size
    depth: int = MAX_TREE_DEPTH  # 0 moves nothing, and only records the log density
    may_halve: bool = True  # see `integrator`


class Record(NamedTuple):
    """One step, or along a first axis several."""

    point: Point
    gradient: AnyArray  # in the metric's coordinates
    stats: Values  # under ArviZ's names


@jit
def advance(
    kernel: Kernel, metric: Metric, step_size: StepSize, point: Point, plan: Plan, key: Array
) -> tuple[StepSize, Record]:
    """Take the plan's steps. The data are arguments, so one compilation serves every fit."""
    _, update_step_size = hmc_util.dual_averaging()
    is_tuning, size = plan.target_accept > 0, len(metric.root) + len(metric.scales)

    def step(index: Array, last: Record, step_size: StepSize) -> tuple[Record, StepSize]:
        for_gibbs, for_nuts = jax.random.split(jax.random.fold_in(key, index))
        point, leaf = last.point, Leaf(-last.stats["lp"], last.gradient)
        if kernel.has_gibbs:
            point = jax.lax.cond(plan.depth > 0, kernel.gibbs, lambda x, _: x, point, for_gibbs)
        length = jnp.exp(jnp.where(is_tuning, step_size.log_next, step_size.log_average))
        is_known = (index > 0) & (not kernel.has_gibbs)
        record = _trajectory(kernel, metric, point, leaf, is_known, length, plan, for_nuts)
        error = plan.target_accept - record.stats["acceptance_rate"]
        tuned = StepSize(*update_step_size(error, step_size))
        return record, jax.tree.map(lambda *both: jnp.where(is_tuning, *both), tuned, step_size)

    def recorded(
        index: Array, carry: tuple[Record, StepSize, Record]
    ) -> tuple[Record, StepSize, Record]:
        last, step_size, records = carry
        last, step_size = step(index, last, step_size)
        return last, step_size, jax.tree.map(lambda old, x: old.at[index].set(x), records, last)

    first = Record(point, jnp.zeros(size), _no_stats())
    empty = jax.tree.map(lambda x: jnp.zeros((DRAWS_PER_CALL, *x.shape), x.dtype), first)
    _, step_size, records = jax.lax.fori_loop(
        0, plan.num_steps, recorded, (first, step_size, empty)
    )
    return step_size, records


def _no_stats() -> Values:
    stats = dict.fromkeys(("lp", "energy", "acceptance_rate", "step_size"), jnp.zeros(()))
    return stats | {"diverging": jnp.array(False), "n_steps": jnp.zeros((), int)}


def _trajectory(
    kernel: Kernel,
    metric: Metric,
    point: Point,
    leaf: Leaf,
    is_known: Array,
    length: Array,
    plan: Plan,
    key: Array,
) -> Record:
    """Return one transition of NUTS, which first finds the slope at the point unless it is known.

    It finds it by a tree of one step of no length, from an energy so high that the step is always
    accepted. So the gradient, which is most of the code, is compiled only once.
    """
    density, zeros = kernel.given(point.labels), jnp.zeros_like(leaf.gradient)

    def position_at(whitened: Array) -> Array:
        return jnp.add(point.position, _spread(metric.unwhiten(whitened), kernel.held))

    def potential_energy(whitened: Array) -> Array:
        return -density.log_density(position_at(whitened))

    for_momentum, for_tree = jax.random.split(key)
    momentum = jax.random.normal(for_momentum, zeros.shape)

    def grow(stage: Array, carry: tuple[Array, Leaf, Values]) -> tuple[Array, Leaf, Values]:
        _, leaf, _ = carry
        moves = stage == 1
        tree = hmc_util.build_tree(
            halving_step(potential_energy, moves & plan.may_halve),
            hmc_util.euclidean_kinetic_energy,
            hmc_util.IntegratorState(zeros, momentum, leaf.potential_energy, leaf),
            jnp.ones_like(zeros),
            jnp.where(moves, length, 0.0),
            for_tree,
            max_tree_depth=(jnp.where(moves, plan.depth, 1), MAX_TREE_DEPTH),
        )
        left, right = tree.z_left_grad, tree.z_right_grad
        stats = {
            "lp": jnp.where(tree.z_proposal_pe < _UNKNOWN, -tree.z_proposal_pe, -jnp.inf),
            "energy": tree.z_proposal_energy,
            "acceptance_rate": tree.sum_accept_probs / jnp.maximum(tree.num_proposals, 1),
            "step_size": length,
            "diverging": tree.diverging & left.is_valid & right.is_valid,
            "n_steps": left.num_gradients + right.num_gradients,
        }
        return tree.z_proposal, Leaf(tree.z_proposal_pe, tree.z_proposal_grad.gradient), stats

    leaf = jax.tree.map(lambda *x: jnp.where(is_known, *x), leaf, Leaf(_UNKNOWN, zeros))
    start = zeros, leaf, _no_stats()
    whitened, leaf, stats = jax.lax.fori_loop(is_known.astype(int), 2, grow, start)
    return Record(point._replace(position=position_at(whitened)), leaf.gradient, stats)


def _spread(values: AnyArray, held: list[slice]) -> AnyArray:
    """Return the values with zeros put in for the coordinates that are held."""
    for own in held:
        pieces = values[: own.start], jnp.zeros(own.stop - own.start), values[own.start :]
        values = jnp.concatenate([piece for piece in pieces if len(piece)])
    return values


@jit
def draws_at(kernel: Kernel, points: Point, keys: Array) -> PyTree:
    """Return the model's unknowns at each point."""
    return jax.lax.map(lambda point_and_key: kernel.draw(*point_and_key), (points, keys))


@jit
def task_terms_at(kernel: Kernel, points: Point) -> Array:
    return jax.lax.map(kernel.task_terms, points)
