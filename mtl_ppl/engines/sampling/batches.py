"""A target's tasks in fixed random batches, each of which costs only its own rows."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from mtl_ppl.core.e_step import VariationalState
from mtl_ppl.data.layout import ChunkedRows, round_up
from mtl_ppl.engines.sampling.target import Target
from mtl_ppl.kernels.potential import Gram


class Windows(NamedTuple):
    """Where each batch's blocks of rows are."""

    blocks: Int[Any, " chunks"]  # batch after batch
    places: Int[Any, " chunks"]  # of their tasks in the batch
    edges: Int[Any, " edges"]
    reach: Int[Any, " widest"]  # counts from zero


class Batches(NamedTuple):
    tasks: Int[Any, "batches size"]
    real: Bool[Any, "batches size"]  # the last batch is filled up with repeats
    windows: Windows | None
    # Each batch's value and gradient at the mode, less the average batch's: a control variate.
    values: Float[Any, " batches"]
    slopes: Float[Any, "batches shared"]

    @classmethod
    def of(cls, target: Target, size: int, rng: np.random.Generator) -> "Batches":
        order, rows = rng.permutation(target.joint.num_tasks), target.observed.rows
        shape = -(-len(order) // size), size
        real = np.arange(shape[0] * size).reshape(shape) < len(order)
        windows = None if rows is None else _windows(rows, np.argsort(order), *shape)
        zeros = np.zeros(shape[0]), np.zeros((shape[0], target.num_shared))
        batches = cls(np.resize(order, shape), real, windows, *zeros)
        at_mode = map(np.asarray, _at_mode(batches, target, np.zeros((size, target.width))))
        return jax.device_put(cls(*batches[:3], *(x - x.mean(axis=0) for x in at_mode)))

    def terms(self, target: Target, index: Array, shared: Array, standard_normal: Array) -> Any:
        """Return `Target.terms` for a batch. Its tasks stand for all once multiplied by `len`."""
        once, per_task = self._part(target, index).terms(shared, standard_normal)
        excess = self.values[index] + self.slopes[index] @ shared
        return once - len(self.tasks) * excess, jnp.where(self.real[index], per_task, 0.0)

    def _part(self, target: Target, index: Array) -> Target:
        tasks, (joint, observed, state) = self.tasks[index], target[:3]

        def own(tree: Any) -> Any:
            return jax.tree.map(lambda x: x if x.shape[1] == 1 else x[:, tasks], tree)

        def own_gram(gram: Gram | None) -> Gram | None:
            return gram and gram._replace(tasks=own(gram.tasks))

        facts = jax.tree.map(lambda x: x[tasks] if x.ndim else x, joint.facts)
        rows = observed.rows and self._rows(observed.rows, index)
        return target._replace(
            joint=replace(joint, num_tasks=len(tasks), facts=facts),
            observed=observed._replace(gram=own_gram(observed.gram), rows=rows),
            state=VariationalState(None, own_gram(state.gram), own(state.families)),
        )

    def _rows(self, rows: ChunkedRows, index: Array) -> ChunkedRows:
        assert self.windows is not None
        blocks, places, edges, reach = self.windows
        wanted = edges[index] + reach
        inside, at = wanted < edges[index + 1], jnp.minimum(wanted, len(blocks) - 1)
        own = jax.tree.map(lambda x: x[blocks[at]], rows._replace(design=None))
        return own._replace(
            design=rows.design[blocks[at]] if rows.design.ndim == 3 else rows.design,
            weights=own.weights * inside[:, None],
            task=jnp.where(inside, places[at], self.tasks.shape[1] - 1),
        )


def _windows(rows: ChunkedRows, rank: Any, count: int, size: int) -> Windows:
    (used,) = np.nonzero(np.asarray(rows.weights).any(axis=1))
    ranks = rank[np.asarray(rows.task)[used]]
    order = np.argsort(ranks, kind="stable")
    edges = np.searchsorted(ranks[order], size * np.arange(count + 1))
    # Rounded shapes let other data of this size share the compilation.
    blocks, places = (np.resize(x[order], len(rows.task)) for x in (used, ranks % size))
    return Windows(blocks, places, edges, np.arange(round_up(int(np.diff(edges).max()))))


@jax.jit
def _at_mode(batches: Batches, target: Target, standard_normal: Array) -> tuple[Array, Array]:
    def total(shared: Array, index: Array) -> Array:
        return batches.terms(target, index, shared, standard_normal)[1].sum()

    zero = jnp.zeros(target.num_shared)
    return lax.map(lambda i: jax.value_and_grad(total)(zero, i), jnp.arange(len(batches.tasks)))
