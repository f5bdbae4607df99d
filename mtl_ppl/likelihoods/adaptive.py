"""What a task's rows add to the evidence when its posterior is not taken to be normal.

The variational bound supposes a normal posterior, and is loose for a few binary rows or small
counts under a wide prior. `kernels.tilted_quadrature` closes the gap, and needs only the
posterior's mean and covariance. So the result replaces the expected log-likelihood under every
prior, its derivatives are Gaussian sites too, and EM climbs one objective.

With few varying terms, the rule covers all of a task's coefficients at once. With more it covers
each row's predictor alone, which has the fixed points of expectation propagation.

Symbols: X and Z are a task's varying and common columns, θ and β their coefficients, and B the
regression of Z on X. A change in β moves the task's posterior as a change of B β in θ would, so the
gap is a function of θ + B β.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.kernels.linalg import congruence, diagonal, invert, multiply, outer
from mtl_ppl.kernels.potential import Moments, TaskGram
from mtl_ppl.kernels.quadrature import LEAST_VARIANCE, without_least_variance
from mtl_ppl.kernels.rows import (
    RowSites,
    predictor,
    predictor_variance,
    sum_by_task,
    task_gram_of_sites,
)
from mtl_ppl.kernels.tilted_quadrature import MOST_DIMENSIONS, root_and_inverse, rule_of, tilted
from mtl_ppl.likelihoods.base import BaseLikelihood, Expectation
from mtl_ppl.likelihoods.rowwise import RowWise, fill_unused

# The name of this method, and of the bound that it improves, wherever a `bound` is asked for.
ADAPTIVE, NORMAL = "adaptive", "quadrature"

# B leaves out directions that have less than about this share of a task's information.
_RIDGE = 1e-3
_TINY = 1e-30
_NO_VARIANCE = 1e-6


class TaskSites(NamedTuple):
    """A Gaussian site for each task, exp(-½ dᵀ precision d), where d = θ + others · [β, -1]."""

    precision: Float[Array, "tasks features features"]
    others: Float[Array, "tasks features others"]

    @classmethod
    def of(cls, precision: Array, regression: Array, moments: Moments) -> "TaskSites":
        """Return the sites on θ + B β that are centred on its mean."""
        centre = moments.mean + regression @ moments.common
        return cls(precision, jnp.dstack([regression, centre]))


def expect_rows_of(
    likelihood: BaseLikelihood,
    rows: ChunkedRows,
    params: PyTree,
    moments: Moments,
    bound: str,
    earlier: Array,
) -> tuple[Expectation, TaskSites | None]:
    """Return `likelihood.expect` by any method, and the sites that its rows' own do not cover."""
    if bound != ADAPTIVE:
        return likelihood.expect(rows, params, moments, bound, earlier), None
    assert isinstance(likelihood, RowWise)
    mean, variance = (
        predictor(rows, moments.mean, moments.common),
        predictor_variance(rows, moments),
    )
    mean, variance, y, trials = fill_unused(rows, mean, variance, rows.y, rows.trials)
    observed = _Rows(likelihood, params, rows._replace(y=y, trials=trials), *moments.mean.shape)
    if observed.num_features > MOST_DIMENSIONS:
        return Expectation(*_by_row(observed, mean, variance), earlier), None
    values, sites, task_sites = _by_task(observed, mean, variance, moments)
    return Expectation(values, sites, earlier), task_sites


class _Rows(NamedTuple):
    """Some rows and their likelihood."""

    likelihood: RowWise
    params: PyTree
    rows: ChunkedRows
    num_tasks: int
    num_features: int

    def normal(self, mean: Array, variance: Array) -> tuple[Array, RowSites]:
        """Return each row's expected log-likelihood under a normal predictor, and its site."""
        rows = self.rows
        return self.likelihood.expect_rows(mean, variance, rows.y, self.params, rows.trials, NORMAL)

    def at_nodes(self, eta: Float[Array, "chunks slots nodes"]) -> tuple[Array, Array]:
        """Return the log densities at these predictors, and their slopes."""
        log_density = partial(
            self.likelihood.log_density, y=self.rows.y, params=self.params, trials=self.rows.trials
        )
        return jax.jvp(jax.vmap(log_density, -1, -1), (eta,), (jnp.ones_like(eta),))

    def total(self, values: Float[Array, "chunks slots ..."]) -> Float[Array, "tasks ..."]:
        """Return the weighted sum over each task's rows."""
        weights = jnp.expand_dims(self.rows.weights, range(2, values.ndim))
        chunks = (weights * values).sum(axis=1)
        return jax.ops.segment_sum(chunks, self.rows.task, self.num_tasks, indices_are_sorted=True)

    def gram(self, sites: RowSites) -> TaskGram:
        return task_gram_of_sites(self.rows, sites, self.num_tasks, self.num_features)


def _by_row(observed: _Rows, mean: Array, variance: Array) -> tuple[Array, RowSites]:
    rule = rule_of(1)
    nodes, sd = rule.nodes[:, 0], jnp.sqrt(variance + LEAST_VARIANCE)
    log_densities, slopes = observed.at_nodes(mean[..., None] + sd[..., None] * nodes)
    values, weights = tilted(log_densities.reshape(mean.size, -1), rule)
    slopes *= weights.reshape(slopes.shape)
    precision = -(slopes @ nodes) / sd
    values = without_least_variance(values.reshape(mean.shape), precision)
    sites = RowSites(precision, slopes.sum(axis=-1) + precision * mean)
    return sum_by_task(observed.rows, values, observed.num_tasks), sites


class _TiltedTasks(NamedTuple):
    """The rule over all of each task's coefficients. R is the root that places its nodes."""

    values: Float[Array, " tasks"]
    eta: Float[Array, "chunks slots nodes"]
    weights: Float[Array, "chunks 1 nodes"]
    slopes: Float[Array, "chunks slots nodes"]  # of the log densities, times those weights
    loadings: Float[Array, "chunks slots features"]  # X R
    cov: Float[Array, "tasks features features"]
    inverse_root: Float[Array, "tasks features features"]

    @classmethod
    def of(cls, observed: _Rows, mean: Array, cov: Array) -> "_TiltedTasks":
        rows, size = observed.rows, observed.num_features
        rule = rule_of(size)
        cov = jnp.broadcast_to(cov, (observed.num_tasks, size, size))
        root, inverse = root_and_inverse(cov)
        loadings = rows.design[..., :size] @ root[rows.task]
        eta = mean[..., None] + sum(loadings[..., i, None] * rule.nodes[:, i] for i in range(size))
        log_densities, slopes = observed.at_nodes(eta)
        values, weights = tilted(observed.total(log_densities), rule)
        weights = weights[rows.task, None]
        return cls(values, eta, weights, weights * slopes, loadings, cov, inverse)

    def row_precision(self, observed: _Rows) -> Float[Array, "chunks slots"]:
        """Return the posterior mean of each row's curvature."""
        ones = jnp.ones_like(self.eta)
        _, bends = jax.jvp(lambda eta: observed.at_nodes(eta)[1], (self.eta,), (ones,))
        return -(self.weights * bends).sum(axis=-1)

    def beyond(self, observed: _Rows, precision: Array) -> tuple[Array, Array]:
        """Return the values, and the precision that each task has beyond these of its rows.

        Together they are -2 times the derivative of the value in the task's covariance.
        """
        size = observed.num_features
        by_loading = self.slopes @ rule_of(size).nodes + precision[..., None] * self.loadings
        # The derivative in a triangular root gives the lower triangle of the whitened precision.
        lower = -observed.total(outer(self.loadings, by_loading)) * np.tri(size)
        rest = congruence(lower + lower.mT * (1 - np.eye(size)), self.inverse_root)
        # Among directions with no variance it moves no estimate, and magnifies the rule's error.
        _, inverse = root_and_inverse(self.cov + _NO_VARIANCE * np.eye(size))
        rest -= congruence(rest, _NO_VARIANCE * multiply(inverse.mT, inverse))
        lengths = (observed.rows.design[..., :size] ** 2).sum(axis=-1)
        trace = diagonal(rest).sum(axis=1) + observed.total(precision * lengths)
        return without_least_variance(self.values, trace), rest


def _by_task(
    observed: _Rows, mean: Array, variance: Array, moments: Moments
) -> tuple[Array, RowSites, TaskSites]:
    """Return each task's value, and the sites that match its derivatives."""
    block = moments.block
    if block is not None and len(moments.common):
        return _with_uncertain_common(observed, mean, variance, moments)
    tasks = _TiltedTasks.of(observed, mean, moments.cov + (0 if block is None else block.cov))
    precision = tasks.row_precision(observed)
    values, rest = tasks.beyond(observed, precision)
    sites = RowSites(precision, tasks.slopes.sum(axis=-1) + precision * mean)
    return values, sites, TaskSites.of(rest, _regression(observed.gram(sites)), moments)


def _with_uncertain_common(
    observed: _Rows, mean: Array, variance: Array, moments: Moments
) -> tuple[Array, RowSites, TaskSites]:
    """Return `_by_task` while EM integrates the linear block out.

    The rule covers θ + B β. The rest of each row's variance counts as it does in the normal bound.
    """
    rows, block = observed.rows, moments.block
    assert block is not None

    def shifted_cov(mean: Array, variance: Array) -> tuple[Array, PyTree]:
        values, sites = observed.normal(mean, variance)
        regression = _regression(observed.gram(sites))
        half = multiply(block.with_common + regression @ block.common_cov / 2, regression.mT)
        return moments.cov + block.cov + half + half.mT, (values, sites, regression)

    cov, pull_back, others = jax.vjp(shifted_cov, mean, variance, has_aux=True)
    whole, sites, regression = others
    covered_variance = predictor_variance(rows, Moments(moments.mean, cov, moments.common))
    covered, covered_sites = observed.normal(mean, *fill_unused(rows, covered_variance))
    tasks = _TiltedTasks.of(observed, mean, cov)
    values, rest = tasks.beyond(observed, covered_sites.precision)
    slope = sites.shift - covered_sites.shift - (sites.precision - covered_sites.precision) * mean
    slope += tasks.slopes.sum(axis=-1)

    # B depends on the rows' means and variances too, through their precisions.
    weights = jnp.where(rows.weights > 0, rows.weights, 1.0)
    by_mean, by_variance = pull_back(-rest / 2)
    precision = sites.precision - 2 * by_variance / weights
    sites = RowSites(precision, slope + by_mean / weights + precision * mean)
    return values + observed.total(whole - covered), sites, TaskSites.of(rest, regression, moments)


def _regression(gram: TaskGram) -> Float[Array, "tasks features common"]:
    """Return B, given the Gram matrices of the rows' sites."""
    cross = gram.cross[:, :, :-1]
    if not cross.size:
        return cross
    ridge = _RIDGE * diagonal(gram.square).mean(axis=1)[:, None, None] + _TINY
    inverse, _ = invert(gram.square + ridge * np.eye(cross.shape[1]))
    # The second term takes back nearly all that the ridge did to the other directions.
    first = multiply(inverse, cross)
    return first + ridge * multiply(inverse, first)
