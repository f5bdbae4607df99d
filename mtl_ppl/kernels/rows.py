"""Compute the rows' predictors from the tasks' coefficients, and Gram matrices from the rows."""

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
from mtl_ppl.runtime.threads import in_threads, split_range

_VALUES_AT_ONCE = 1 << 16


class RowSites(NamedTuple):
    """A Gaussian site for each row: exp(shift·η - ½ precision·η²), where η is its predictor."""

    precision: Float[Array, "chunks slots"]
    shift: Float[Array, "chunks slots"]


def _axes(rows: ChunkedRows) -> str:
    """Return the einsum subscripts of the design's rows."""
    return "bs" if rows.design.ndim == 3 else "s"


def predictor(
    rows: ChunkedRows, coef: Float[Array, "tasks features"], common: Float[Array, " common"]
) -> Float[Array, "chunks slots"]:
    """Return each row's linear predictor, offset included."""
    all_coef = jnp.hstack([coef, jnp.broadcast_to(common, (len(coef), len(common)))])
    return jnp.einsum(f"{_axes(rows)}f,bf->bs", rows.design, all_coef[rows.task]) + rows.offset


def predictor_variance(rows: ChunkedRows, moments: Moments) -> Float[Array, "chunks slots"]:
    """Return the variance of each row's linear predictor."""
    x = rows.design[..., : moments.mean.shape[1]]
    axes = _axes(rows)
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
    responsibilities: Array | None = None,
) -> Gram:
    """Return the Gram matrices of the rows' weighted Gaussian sites, up to a constant.

    For a component of a mixture, `responsibilities` weight the tasks in the total.
    """
    design = rows.design
    axes = _axes(rows)
    precision = rows.weights * sites.precision
    shift = rows.weights * sites.shift - precision * rows.offset
    x, z = design[..., :num_features], design[..., num_features:]
    curvature = jnp.einsum(f"{axes}f,bs,{axes}g->bfg", x, precision, design)
    linear = jnp.einsum(f"{axes}f,bs->bf", design, shift)
    chunks = jnp.concatenate([curvature, linear[:, :num_features, None]], axis=2)
    task = jax.ops.segment_sum(chunks, rows.task, num_tasks, indices_are_sorted=True)

    weighted = task
    if responsibilities is not None:
        of_chunks = responsibilities[rows.task, None]
        weighted = responsibilities[:, None, None] * task
        linear = of_chunks * linear
        precision = of_chunks * precision
    top = weighted.sum(axis=0)[:, :-1]
    linear = linear.sum(axis=0)
    common = jnp.einsum(f"{axes}f,bs,{axes}g->fg", z, precision, z)
    square = jnp.block([[top], [top[:, num_features:].T, common]])
    total = jnp.block([[square, linear[:, None]], [linear[None], jnp.zeros((1, 1))]])
    total, count = over_all((total, rows.weights.sum()))
    return Gram(_split(task), total, count)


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
    step = max(1, _VALUES_AT_ONCE // (width * max(size, num_features)))

    def add(tasks: range) -> Floats:
        """Fill in these tasks, and return their sum of the Gram matrix's rows for Z and y."""
        first, last = np.searchsorted(rows.task, [tasks.start, tasks.stop])
        rest = np.zeros((width - num_features, width))
        for start in range(first, last, step):
            span = slice(start, min(start + step, last))
            values = np.empty((span.stop - start, size, width))
            values[..., :-1], values[..., -1] = design[span], target[span]
            weighted = values * rows.weights[span, :, None]
            rest += weighted.reshape(-1, width)[:, num_features:].T @ values.reshape(-1, width)
            chunks = weighted[:, :, :num_features].mT @ values
            owner = rows.task[span]
            (starts,) = np.nonzero(np.diff(owner, prepend=-1))
            if len(starts) < len(owner):
                chunks = np.add.reduceat(chunks, starts)
            task[owner[starts]] += chunks
        return rest

    pieces = split_range(num_tasks) if num_chunks > 2 * step else [range(num_tasks)]
    rest = sum(in_threads(add, pieces))
    return Gram(_split(task), np.vstack([task.sum(axis=0), rest]), rows.weights.sum())


def _split(task: Array | Floats) -> TaskGram:
    return TaskGram(task[:, :, : task.shape[1]], task[:, :, task.shape[1] :])
