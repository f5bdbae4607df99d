"""Between rows and tasks: predictors from coefficients, and Gram matrices from row sites."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.kernels.potential import Gram, Moments, TaskGram
from mtl_ppl.runtime.marks import over_all
from mtl_ppl.runtime.threads import in_threads, shares_of

_CELLS_AT_ONCE = 1 << 16


class RowSites(NamedTuple):
    """The row form of a potential: exp(shift·η - ½ precision·η²) on each row's predictor η."""

    precision: Float[Array, "chunks slots"]
    shift: Float[Array, "chunks slots"]


def _axes(rows: ChunkedRows) -> str:
    """Return the einsum subscripts of the design's rows."""
    return "bs" if rows.design.ndim == 3 else "s"


def predictor(
    rows: ChunkedRows, coef: Float[Array, "tasks features"], common: Float[Array, " common"]
) -> Float[Array, "chunks slots"]:
    """Return each row's linear predictor, offset included."""
    everything = jnp.hstack([coef, jnp.broadcast_to(common, (len(coef), len(common)))])
    return jnp.einsum(f"{_axes(rows)}f,bf->bs", rows.design, everything[rows.task]) + rows.offset


def predictor_variance(rows: ChunkedRows, moments: Moments) -> Float[Array, "chunks slots"]:
    """Return the variance of each row's linear predictor."""
    x, axes = rows.design[..., : moments.mean.shape[1]], _axes(rows)
    cov = jnp.broadcast_to(moments.cov, (len(moments.mean), *moments.cov.shape[1:]))
    return jnp.maximum(jnp.einsum(f"{axes}f,bfg,{axes}g->bs", x, cov[rows.task], x), 0.0)


def sum_by_task(
    rows: ChunkedRows, values: Float[Array, "chunks slots"], num_tasks: int
) -> Float[Array, " tasks"]:
    """Return the weighted sum over each task's rows."""
    chunks = (rows.weights * values).sum(axis=1)
    return jax.ops.segment_sum(chunks, rows.task, num_tasks, indices_are_sorted=True)


def gram_of_sites(
    rows: ChunkedRows,
    sites: RowSites,
    num_tasks: int,
    num_features: int,
    shares: Array | None = None,
) -> Gram:
    """Return the Gram form of weighted row sites, up to a constant.

    `shares` weighs each task in the total, as a mixture's component does.
    """
    design, axes = rows.design, _axes(rows)
    precision = rows.weights * sites.precision
    shift = rows.weights * sites.shift - precision * rows.offset
    x, z = design[..., :num_features], design[..., num_features:]
    curvature = jnp.einsum(f"{axes}f,bs,{axes}g->bfg", x, precision, design)
    pull = jnp.einsum(f"{axes}f,bs->bf", design, shift)
    chunks = jnp.concatenate([curvature, pull[:, :num_features, None]], axis=2)
    task = jax.ops.segment_sum(chunks, rows.task, num_tasks, indices_are_sorted=True)

    counted = task
    if shares is not None:
        share = shares[rows.task, None]
        counted, pull, precision = shares[:, None, None] * task, share * pull, share * precision
    top, pull = counted.sum(axis=0)[:, :-1], pull.sum(axis=0)
    common = jnp.einsum(f"{axes}f,bs,{axes}g->fg", z, precision, z)
    square = jnp.block([[top], [top[:, num_features:].T, common]])
    total = jnp.block([[square, pull[:, None]], [pull[None], jnp.zeros((1, 1))]])
    return Gram(_split(task), *over_all((total, rows.weights.sum())))


def least_squares_gram(
    rows: ChunkedRows, target: Floats, num_tasks: int, num_features: int
) -> Gram:
    """Return the weighted Gram matrices of [X, Z, target].

    This runs once per fit, so it is NumPy: there is nothing to compile, and an exact
    likelihood's compiled code never sees the number of rows.
    """
    num_chunks, size = target.shape
    width = rows.design.shape[-1] + 1
    design = np.broadcast_to(rows.design, (num_chunks, size, width - 1))
    task = np.zeros((num_tasks, num_features, width))
    step = max(1, _CELLS_AT_ONCE // (width * max(size, num_features)))

    def add(tasks: range) -> Floats:
        """Fill in these tasks, and return their part of the total that has no X."""
        first, last = np.searchsorted(rows.task, [tasks.start, tasks.stop])
        rest = np.zeros((width - num_features, width))
        for start in range(first, last, step):
            part = slice(start, min(start + step, last))
            values = np.empty((part.stop - start, size, width))
            values[..., :-1], values[..., -1] = design[part], target[part]
            weighted = values * rows.weights[part, :, None]
            rest += weighted.reshape(-1, width)[:, num_features:].T @ values.reshape(-1, width)
            chunks, owner = weighted[:, :, :num_features].mT @ values, rows.task[part]
            (starts,) = np.nonzero(np.diff(owner, prepend=-1))
            if len(starts) < len(owner):
                chunks = np.add.reduceat(chunks, starts)
            task[owner[starts]] += chunks
        return rest

    rest = sum(
        in_threads(add, shares_of(num_tasks) if num_chunks > 2 * step else [range(num_tasks)])
    )
    return Gram(_split(task), np.vstack([task.sum(axis=0), rest]), rows.weights.sum())


def _split(task: Array | Floats) -> TaskGram:
    return TaskGram(task[:, :, : task.shape[1]], task[:, :, task.shape[1] :])
