"""Compute the rows' predictors from the tasks' coefficients, and Gram matrices from the rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.kernels.linalg import scaled
from mtl_ppl.kernels.potential import BlockMoments, Gram, Moments, TaskGram
from mtl_ppl.runtime.marks import over_all
from mtl_ppl.runtime.threads import in_threads, split_range

_VALUES_AT_ONCE = 1 << 16
# With fewer rows per term, the threads' sums would take as much memory as the design.
_LEAST_ROWS_PER_TERM = 32


class RowSites(NamedTuple):
    """A Gaussian site for each row: exp(shift·η - ½ precision·η²), where η is its predictor.

    If an observation has several predictors, its precision is a matrix, of which each slot has a
    row. So is the covariance that `predictor_variance` returns.
    """

    precision: Float[Array, "chunks slots *predictors"]
    shift: Float[Array, "chunks slots"]

    def times(self, values: Float[Array, "chunks slots ..."]) -> Float[Array, "chunks slots ..."]:
        """Multiply the values of each observation's slots by its precision."""
        if self.precision.ndim == 2:
            return scaled(self.precision, values)
        size = self.precision.shape[2]
        precision, by_slot = _by_observation(self.precision, size), _by_observation(values, size)
        return jnp.einsum("bspq,bsq...->bsp...", precision, by_slot).reshape(values.shape)

    def scaled(self, factors: Float[Array, "chunks slots_or_1"]) -> "RowSites":
        return RowSites(scaled(factors, self.precision), factors * self.shift)


def _by_observation(values: Array, num_predictors: int) -> Array:
    """Split the axis of slots into observations by their predictors."""
    num_chunks, num_slots, *rest = values.shape
    return values.reshape(num_chunks, num_slots // num_predictors, num_predictors, *rest)


def _axes(rows: ChunkedRows) -> str:
    """Return the einsum subscripts of the design's rows."""
    return "bs" if rows.design.ndim == 3 else "s"


def predictor(
    rows: ChunkedRows, coef: Float[Array, "tasks features"], common: Float[Array, " common"]
) -> Float[Array, "chunks slots"]:
    """Return each row's linear predictor, offset included."""
    all_coef = jnp.hstack([coef, jnp.broadcast_to(common, (len(coef), len(common)))])
    return jnp.einsum(f"{_axes(rows)}f,bf->bs", rows.design, all_coef[rows.task]) + rows.offset


def predictor_variance(rows: ChunkedRows, moments: Moments) -> Float[Array, "chunks slots ..."]:
    """Return the variance of each row's linear predictor, with any share of the linear block."""
    num_tasks, num_features = moments.mean.shape
    x, z = rows.design[..., :num_features], rows.design[..., num_features:]
    axes, block = _axes(rows), moments.block
    cov = moments.cov if block is None else moments.cov + block.cov
    cov = jnp.broadcast_to(cov, (num_tasks, *cov.shape[1:]))
    if rows.rivals is not None:
        return _joint_cov(rows, cov, block)
    variance = jnp.einsum(f"{axes}f,bfg,{axes}g->bs", x, cov[rows.task], x)
    if block is not None and z.size:
        between = jnp.einsum(f"{axes}f,bfg,{axes}g->bs", x, block.with_common[rows.task], z)
        variance += 2 * between + ((z @ block.common_cov) * z).sum(axis=-1)
    return jnp.maximum(variance, 0.0)


def _joint_cov(
    rows: ChunkedRows, cov: Array, block: BlockMoments | None
) -> Float[Array, "chunks slots predictors"]:
    """Return the covariance of each predictor with those of its observation."""
    x, z = jnp.split(rows.design, [cov.shape[-1]], axis=2)
    with_terms = x @ cov[rows.task]
    if block is not None and z.size:
        between = block.with_common[rows.task]
        with_terms = jnp.dstack([with_terms + z @ between.mT, x @ between + z @ block.common_cov])
    left, right = (
        _by_observation(each, rows.num_predictors)
        for each in (with_terms, rows.design[..., : with_terms.shape[2]])
    )
    return (left @ right.mT).reshape(*rows.weights.shape, rows.num_predictors)


def sum_by_task(
    rows: ChunkedRows, values: Float[Array, "chunks slots"], num_tasks: int
) -> Float[Array, " tasks"]:
    """Return the weighted sum over each task's rows."""
    chunks = (rows.weights * values).sum(axis=1)
    return jax.ops.segment_sum(chunks, rows.task, num_tasks, indices_are_sorted=True)


def gram_of_sites(rows: ChunkedRows, sites: RowSites, num_tasks: int, num_features: int) -> Gram:
    """Return the Gram matrices of the rows' weighted Gaussian sites, up to a constant."""
    tasks = task_gram_of_sites(rows, sites, num_tasks, num_features)
    total = total_of_sites(rows, sites, jax.tree.map(lambda part: part.sum(axis=0), tasks))
    return Gram(tasks, total, over_all(rows.weights.sum()))


def task_gram_of_sites(
    rows: ChunkedRows, sites: RowSites, num_tasks: int, num_features: int
) -> TaskGram:
    """Return the `tasks` of `gram_of_sites`."""
    axes, x = _axes(rows), rows.design[..., :num_features]
    precision, shift = sites = _weighted(rows, sites)
    if rows.rivals is None:
        curvature = jnp.einsum(f"{axes}f,bs,{axes}g->bfg", x, precision, rows.design)
    else:
        curvature = sites.times(x).mT @ rows.design
    linear = jnp.einsum(f"{axes}f,bs->bf", x, shift)
    chunks = jnp.concatenate([curvature, linear[:, :, None]], axis=2)
    return _split(jax.ops.segment_sum(chunks, rows.task, num_tasks, indices_are_sorted=True))


def total_of_sites(rows: ChunkedRows, sites: RowSites, summed: TaskGram) -> Array:
    """Return the `total` of `gram_of_sites`, given the sum of its `tasks`."""
    z = rows.design[..., len(summed.square) :]
    precision, shift = sites = _weighted(rows, sites)
    if z.ndim == 2:
        precision, shift = precision.sum(axis=0), shift.sum(axis=0)
    axes = _axes(rows)
    if rows.rivals is None:
        square = jnp.einsum(f"{axes}f,{axes},{axes}g->fg", z, precision, z)
    else:
        square = jnp.einsum("bsf,bsg->fg", sites.times(z), z)
    linear = jnp.einsum(f"{axes}f,{axes}->f", z, shift)
    summed, square, linear = over_all((summed, square, linear))
    rest = jnp.block([[square, linear[:, None]], [linear[None], jnp.zeros((1, 1))]])
    return jnp.block([[summed.square, summed.cross], [summed.cross.T, rest]])


def _weighted(rows: ChunkedRows, sites: RowSites) -> RowSites:
    """Return the sites of the predictors less their offsets, times the rows' weights."""
    sites = sites.scaled(rows.weights)
    return sites._replace(shift=sites.shift - sites.times(rows.offset))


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
    # Each step makes a matrix of terms by terms, so it reads about as many values.
    values_at_once = max(_VALUES_AT_ONCE, width**2 // 4)
    step = max(1, values_at_once // (width * max(size, num_features)))
    is_split = num_chunks > 2 * step and width**2 * _LEAST_ROWS_PER_TERM <= design.size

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

    pieces = split_range(num_tasks) if is_split else [range(num_tasks)]
    rest = sum(in_threads(add, pieces))
    return Gram(_split(task), np.vstack([task.sum(axis=0), rest]), rows.weights.sum())


def _split(task: Array | Floats) -> TaskGram:
    return TaskGram(task[:, :, : task.shape[1]], task[:, :, task.shape[1] :])
