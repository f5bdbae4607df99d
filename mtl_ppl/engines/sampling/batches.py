"""Fixed random batches of tasks for SVI, so that a step reads only the rows of one batch."""

from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from mtl_ppl.core.e_step import VariationalState
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.layout import ChunkedRows, round_up
from mtl_ppl.engines.sampling.target import Target
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.runtime.backend import device_put
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import AnyArray

Tree = TypeVar("Tree")


class ChunkIndex(NamedTuple):
    """Which chunks of rows belong to each batch."""

    chunks: Int[AnyArray, " chunks"]  # their numbers, batch after batch
    task_in_batch: Int[AnyArray, " chunks"]  # the position of each one's task in its batch
    edges: Int[AnyArray, " edges"]  # batch i has chunks[edges[i] : edges[i + 1]]
    offsets: Int[AnyArray, " longest"]  # 0, 1, 2, ..., enough for the batch with the most chunks


class Batches(NamedTuple):
    """A partition of the tasks into batches of one size.

    `excess_value` and `excess_gradient` are each batch's log density and its gradient at the mode,
    less those of the average batch. They make a control variate: subtracting them takes most of
    the noise out of a batch's estimate of the whole log density, and leaves it unbiased.
    """

    tasks: Int[AnyArray, "batches size"]
    present: Bool[AnyArray, "batches size"]  # False for the repeats that pad the last batch
    chunk_index: ChunkIndex | None  # None if the Gram form is exact, so that no row is read
    excess_value: Float[AnyArray, " batches"]
    excess_gradient: Float[AnyArray, "batches shared"]

    @classmethod
    def of(cls, target: Target, size: int, rng: np.random.Generator) -> "Batches":
        """Divide the target's tasks at random into batches of this size."""
        order = rng.permutation(target.num_tasks)
        num_batches = -(-len(order) // size)
        chunk_index = None
        if (rows := target.observed.rows) is not None:
            chunk_index = _index_chunks(rows, np.argsort(order), num_batches, size)
        batches = cls(
            tasks=np.resize(order, (num_batches, size)),
            present=np.arange(num_batches * size).reshape(num_batches, size) < len(order),
            chunk_index=chunk_index,
            excess_value=np.zeros(num_batches),
            excess_gradient=np.zeros((num_batches, target.num_shared)),
        )
        at_mode = _value_and_gradient_at_mode(batches, target, np.zeros((size, target.width)))
        value, gradient = map(np.asarray, at_mode)
        batches = batches._replace(
            excess_value=value - value.mean(axis=0),
            excess_gradient=gradient - gradient.mean(axis=0),
        )
        return device_put(batches)

    def terms(
        self, target: Target, batch: Array, shared: Array, standard_normal: Array
    ) -> tuple[Array, Array]:
        """Return `Target.terms` for one batch.

        The sum of the tasks' terms, times the number of batches, estimates that of all the tasks.
        """
        shared_term, task_terms = self._restricted(target, batch).terms(shared, standard_normal)
        excess = self.excess_value[batch] + self.excess_gradient[batch] @ shared
        shared_term -= len(self.tasks) * excess
        return shared_term, jnp.where(self.present[batch], task_terms, 0.0)

    def _restricted(self, target: Target, batch: Array) -> Target:
        """Return the target with only the tasks of this batch."""
        tasks = self.tasks[batch]
        observed = target.observed

        def select(tree: Tree) -> Tree:
            return jax.tree.map(lambda x: x if x.shape[1] == 1 else x[:, tasks], tree)

        def select_gram(gram: Gram | None) -> Gram | None:
            return gram and gram._replace(tasks=select(gram.tasks))

        facts = jax.tree.map(lambda x: x[tasks] if x.ndim else x, target.joint.facts)
        rows = observed.rows and self._select_rows(observed.rows, batch)
        return target._replace(
            joint=replace(target.joint, num_tasks=len(tasks), facts=facts),
            observed=observed._replace(gram=select_gram(observed.gram), rows=rows),
            state=VariationalState(
                None, select_gram(target.state.gram), select(target.state.families)
            ),
        )

    def _select_rows(self, rows: ChunkedRows, batch: Array) -> ChunkedRows:
        """Return the batch's chunks, padded with chunks of no weight to one size for all."""
        index = self.chunk_index
        assert index is not None
        positions = index.edges[batch] + index.offsets
        in_batch = positions < index.edges[batch + 1]
        positions = jnp.minimum(positions, len(index.chunks) - 1)

        def select(values: AnyArray) -> AnyArray:
            return values[index.chunks[positions]]

        return ChunkedRows(
            y=select(rows.y),
            offset=select(rows.offset),
            trials=None if rows.trials is None else select(rows.trials),
            rivals=jax.tree.map(select, rows.rivals),
            # A design that all the tasks share has no axis of chunks.
            design=select(rows.design) if rows.design.ndim == 3 else rows.design,
            weights=select(rows.weights) * in_batch[:, None],
            task=jnp.where(in_batch, index.task_in_batch[positions], self.tasks.shape[1] - 1),
        )


def _index_chunks(rows: ChunkedRows, task_rank: Indices, num_batches: int, size: int) -> ChunkIndex:
    """Sort the chunks by batch. `task_rank` is each task's position in the shuffled order."""
    (used,) = np.nonzero(np.asarray(rows.weights).any(axis=1))
    ranks = task_rank[np.asarray(rows.task)[used]]
    order = np.argsort(ranks, kind="stable")
    edges = np.searchsorted(ranks[order], size * np.arange(num_batches + 1))
    # Rounded shapes let other data of this size share the compilation.
    return ChunkIndex(
        chunks=np.resize(used[order], len(rows.task)),
        task_in_batch=np.resize(ranks[order] % size, len(rows.task)),
        edges=edges,
        offsets=np.arange(round_up(int(np.diff(edges).max()))),
    )


@jit
def _value_and_gradient_at_mode(
    batches: Batches, target: Target, standard_normal: Array
) -> tuple[Array, Array]:
    """Return the sum of each batch's task terms, and its gradient in the shared coordinates."""

    def total(shared: Array, batch: Array) -> Array:
        _, task_terms = batches.terms(target, batch, shared, standard_normal)
        return task_terms.sum()

    mode = jnp.zeros(target.num_shared)
    return lax.map(
        lambda batch: jax.value_and_grad(total)(mode, batch), jnp.arange(len(batches.tasks))
    )
