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

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.kernels.linalg import congruence, diagonal, multiply, outer
from mtl_ppl.kernels.potential import Moments, TaskGram
from mtl_ppl.kernels.quadrature import LEAST_VARIANCE, without_least_variance
from mtl_ppl.kernels.rows import (
    RowSites,
    predictor,
    predictor_variance,
    task_gram_of_sites,
)
from mtl_ppl.kernels.tilted_quadrature import (
    MOST_DIMENSIONS,
    inverse_of,
    root_and_inverse,
    rule_of,
    tilted,
)
from mtl_ppl.likelihoods.base import BaseLikelihood, Expectation
from mtl_ppl.likelihoods.rowwise import RowWise, fill_unused

# The name of this method, and of the bound that it improves, wherever a `bound` is asked for.
ADAPTIVE, NORMAL = "adaptive", "quadrature"

# B leaves out directions that have less than about this share of a task's information.
_RIDGE = 1e-3
_TINY = 1e-30
_NEGLIGIBLE = 1e-6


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
    # `adapt` may bring larger choice sets than the pairs that were fitted.
    if bound != ADAPTIVE or rows.rivals is not None:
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


def extra_nodes(bound: str, num_features: int) -> int:
    """Return at how many nodes this method evaluates each row, besides the normal bound's."""
    if bound != ADAPTIVE:
        return 0
    return len(rule_of(num_features if num_features <= MOST_DIMENSIONS else 1).nodes)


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

    def log_density(self, eta: Array) -> Array:
        return self.likelihood.log_density(eta, self.rows.y, self.params, self.rows.trials)

    def total(self, values: Float[Array, "chunks slots ..."]) -> Float[Array, "tasks ..."]:
        """Return the weighted sum over each task's rows."""
        weights = jnp.expand_dims(self.rows.weights, range(2, values.ndim))
        chunks = (weights * values).sum(axis=1)
        return jax.ops.segment_sum(chunks, self.rows.task, self.num_tasks, indices_are_sorted=True)

    def gram(self, sites: RowSites) -> TaskGram:
        return task_gram_of_sites(self.rows, sites, self.num_tasks, self.num_features)


class _Averages(NamedTuple):
    """Posterior means of the derivatives of each row's log density."""

    slope: Float[Array, "chunks slots"]
    precision: Float[Array, "chunks slots"]  # minus the second derivative
    by_loading: list[Float[Array, "chunks slots"]]  # the slope times each entry of ε


def _integrate(
    observed: _Rows,
    mean: Array,
    loadings: Sequence[Array],
    gather: Callable[[Array], Array],
    spread: Callable[[Array], Array],
) -> tuple[Array, _Averages]:
    """Apply the rule to the predictors mean + loadings · ε, and return each posterior's value.

    `gather` adds up the rows of each posterior, and `spread` gives its value to each of them. The
    nodes are taken one at a time, so that no array has a value for every row at every node.
    """
    rule = rule_of(len(loadings))

    def predictors(node: Array) -> Array:
        return mean + sum(loading * node[i] for i, loading in enumerate(loadings))

    def slope_at(eta: Array) -> Array:
        return jax.jvp(observed.log_density, (eta,), (jnp.ones_like(eta),))[1]

    def add(sums: _Averages, at_node: tuple[Array, Array]) -> tuple[_Averages, None]:
        node, weights = at_node[0], spread(at_node[1])
        slope, bend = jax.jvp(slope_at, (predictors(node),), (jnp.ones_like(mean),))
        slope *= weights
        terms = _Averages(slope, -weights * bend, [slope * entry for entry in node])
        return jax.tree.map(jnp.add, sums, terms), None

    at_node = jax.checkpoint(lambda node: gather(observed.log_density(predictors(node))))
    values, weights = tilted(jax.lax.map(at_node, rule.nodes).T, rule)
    zero = jnp.zeros_like(mean)
    first = _Averages(zero, zero, [zero] * len(loadings))
    return values, jax.lax.scan(add, first, (jnp.asarray(rule.nodes), weights.T))[0]


def _by_row(observed: _Rows, mean: Array, variance: Array) -> tuple[Array, RowSites]:
    sd = jnp.sqrt(variance + LEAST_VARIANCE)
    values, averages = _integrate(observed, mean, [sd], jnp.ravel, lambda x: x.reshape(sd.shape))
    precision = -averages.by_loading[0] / sd
    values = without_least_variance(values.reshape(sd.shape), precision)
    return observed.total(values), RowSites(precision, averages.slope + precision * mean)


def _tilted_tasks(
    observed: _Rows, mean: Array, cov: Array, precision: Array | None = None
) -> tuple[Array, RowSites, Array]:
    """Return each task's value, its rows' sites, and the precision that it has beyond those.

    In all, that makes -2 times the value's derivative in `cov`. The rows' `precision` is by default
    the posterior mean of their curvature.
    """
    rows, size = observed.rows, observed.num_features
    cov = jnp.broadcast_to(cov, (observed.num_tasks, size, size))
    x = jnp.broadcast_to(rows.design[..., :size], (*mean.shape, size))
    # Variance that no row sees is left out, or EM would move it to gain from the rule's error.
    unseen = _null_space(observed.total(outer(x, x)), _TINY)
    seen = jnp.eye(size) - multiply(unseen, unseen)
    cov = congruence(cov, seen)

    root, inverse = root_and_inverse(cov)
    loadings = x @ root[rows.task]
    values, averages = _integrate(
        observed, mean, jnp.unstack(loadings, axis=-1), observed.total, lambda x: x[rows.task, None]
    )
    precision = averages.precision if precision is None else precision
    by_loading = jnp.stack(averages.by_loading, axis=-1) + precision[..., None] * loadings
    # The derivative in a triangular root gives the lower triangle of the whitened precision.
    lower = -observed.total(outer(loadings, by_loading)) * np.tri(size)
    rest = congruence(lower + lower.mT * (1 - np.eye(size)), inverse)
    # Among directions with no variance it moves no estimate, and magnifies the rule's error.
    rest = congruence(rest - congruence(rest, _null_space(cov, 1.0)), seen)
    return values, RowSites(precision, averages.slope + precision * mean), rest


def _null_space(matrices: Array, least_trace: float) -> Array:
    """Return a smooth projection on the directions that have almost none of each matrix's trace."""
    negligible = _NEGLIGIBLE * (diagonal(matrices).sum(axis=1) + least_trace)
    return inverse_of(jnp.eye(matrices.shape[-1]) + matrices / negligible[:, None, None])


def _by_task(
    observed: _Rows, mean: Array, variance: Array, moments: Moments
) -> tuple[Array, RowSites, TaskSites]:
    """Return each task's value, and the sites that match its derivatives."""
    block = moments.block
    if block is not None and len(moments.common):
        return _with_uncertain_common(observed, mean, variance, moments)
    cov = moments.cov if block is None else moments.cov + block.cov
    values, sites, rest = _tilted_tasks(observed, mean, cov)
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
    whole, whole_sites, regression = others
    covered_variance = predictor_variance(rows, Moments(moments.mean, cov, moments.common))
    covered, covered_sites = observed.normal(mean, *fill_unused(rows, covered_variance))
    values, sites, rest = _tilted_tasks(observed, mean, cov, covered_sites.precision)

    # B depends on the rows' means and variances too, through their precisions.
    weights = jnp.where(rows.weights > 0, rows.weights, 1.0)
    by_mean, by_variance = (slope / weights for slope in pull_back(-rest / 2))
    sites = RowSites(
        whole_sites.precision - 2 * by_variance,
        whole_sites.shift - covered_sites.shift + sites.shift + by_mean - 2 * by_variance * mean,
    )
    return values + observed.total(whole - covered), sites, TaskSites.of(rest, regression, moments)


def _regression(gram: TaskGram) -> Float[Array, "tasks features common"]:
    """Return B, given the Gram matrices of the rows' sites."""
    cross = gram.cross[:, :, :-1]
    if not cross.size:
        return cross
    ridge = _RIDGE * diagonal(gram.square).mean(axis=1)[:, None, None] + _TINY
    inverse = inverse_of(gram.square + ridge * np.eye(cross.shape[1]))
    # The second term takes back nearly all that the ridge did to the other directions.
    first = multiply(inverse, cross)
    return first + ridge * multiply(inverse, first)
