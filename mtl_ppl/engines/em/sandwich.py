"""The standard errors of a fit with sampling weights.

EM maximises a pseudo-likelihood, in which a row has its weight within its task, and a task has a
weight v in every sum over tasks. The curvature B of that objective in the linear block is not the
variance M of its gradient, so the covariance is the sandwich B⁻¹ M B⁻¹. Here the linear block is in
the coordinates in which B is the identity.

M adds up a variance for each task, which adds up one for each row. The model gives both, but is
wrong if the weights are related to the response, and the residuals give both, but with noise. So
the model's is used for the part of a weight that all have, and the residuals' for the excess. With
equal weights, the result is the unweighted fit's. If a few heavy rows or tasks decide M, the
covariance is widened to that of a t distribution with Satterthwaite's degrees of freedom.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree
from scipy import sparse

from mtl_ppl.core.analysis import analyse, flatten
from mtl_ppl.core.e_step import Factorisation, SufficientStats, VariationalState, expect
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.linear_block import Directions, Linearised
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.engines.base import SurveyDesign
from mtl_ppl.families.base import EStepInputs, Family
from mtl_ppl.families.mixture import over
from mtl_ppl.kernels.potential import Moments
from mtl_ppl.kernels.rows import predictor, predictor_variance
from mtl_ppl.likelihoods.adaptive import TaskSites, expect_rows_of
from mtl_ppl.posteriors.base import in_double
from mtl_ppl.posteriors.gaussian import GaussianPosterior
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.support.types import AnyArray, Values

# A task that decides a coefficient alone has no residual to show its variance.
_MOST_LEVERAGE = 0.95
_LEAST_VARIANCE = 1e-2


class _Derivatives(NamedTuple):
    """The fit's derivatives: of each row's log-likelihood, and of the tasks in the linear block."""

    slope: Float[AnyArray, "components chunks slots"]  # in the predictor, for a row of weight 1
    curvature: Float[AnyArray, "components chunks slots"]
    variance: Float[AnyArray, "components chunks slots"]  # of the predictor, given the block
    of_prior_mean: Float[AnyArray, "components tasks features linear"]
    of_posterior_mean: Float[AnyArray, "components tasks features linear"]
    of_common: Float[AnyArray, "common linear"]
    task_sites: TaskSites | None  # per component: the curvature that belongs to no one row


class _ComponentRows(NamedTuple):
    """The rows under one component of the prior, weighted by their tasks' responsibilities."""

    slope: Float[np.ndarray, " rows"]
    curvature: Float[np.ndarray, " rows"]
    modelled_variance: Float[np.ndarray, " rows"]  # these two add up to the slope's variance
    observed_variance: Float[np.ndarray, " rows"]
    direct: Float[np.ndarray, "rows linear"]  # the predictor's gradient under the prior
    total: Float[np.ndarray, "rows linear"]  # the same, when the task's posterior follows


def sandwich_factor(
    posterior: GaussianPosterior, design: SurveyDesign, processes: ProcessGroup
) -> Float[np.ndarray, "linear linear"]:
    """Return the matrix by which the root of the linear block's covariance is to be multiplied."""
    estimate, rows, v = posterior.em_estimate, design.rows, design.task_weights
    derivatives = in_double(
        _derivatives,
        estimate.bound,
        posterior.joint,
        estimate.values,
        posterior.root,
        posterior.sufficient_stats,
        rows,
    )
    responsibilities = posterior.tasks.responsibilities
    task = np.repeat(rows.task, rows.weights.shape[1])
    by_task = sparse.csr_array(
        (np.ones(len(task)), (task, np.arange(len(task)))), (len(v), len(task))
    )
    weights = v[task] * rows.weights.ravel()
    least = processes.gather(weights[weights > 0].min()).min()
    excess = 1 - (least / np.maximum(weights, least)) ** 2
    each_component = partial(_component_rows, derivatives, rows, responsibilities, excess)

    num_tasks, total_weight = processes.sum(np.array([len(v), v.sum()]))
    modelled = np.minimum(v, total_weight / num_tasks) ** 2  # the model's share of v²
    size = len(posterior.root)
    change, scores = np.zeros((size, size)), np.zeros((len(v), size))  # M is B + change
    for own in each_component():
        scores += by_task @ (own.slope[:, None] * own.direct)
        change += own.direct.T @ (((modelled - v)[task] * own.curvature)[:, None] * own.total)
        surplus = modelled[task] * (own.modelled_variance + own.observed_variance - own.curvature)
        change += own.total.T @ (surplus[:, None] * own.total)

    change += _curvature_of_task_sites(derivatives, responsibilities * (modelled - v))

    # A task draws the estimate toward itself, which shrinks its score. This undoes that.
    leverage = np.zeros(len(v))
    for own in each_component():
        direct, total = ((x * scores[task]).sum(axis=1) for x in (own.direct, own.total))
        leverage += v * (by_task @ (own.curvature * direct * total))
    leverage /= (scores**2).sum(axis=1) + 1e-300
    scores /= 1 - np.clip(leverage, 0, _MOST_LEVERAGE)[:, None]
    change += scores.T @ ((v**2 - modelled)[:, None] * scores)

    change = processes.sum(change)
    variances, axes = np.linalg.eigh(np.eye(size) + (change + change.T) / 2)
    variances = np.maximum(variances, _LEAST_VARIANCE)

    # These are the residuals' contributions to each variance. That of a squared normal residual is
    # two thirds of the mean of its square.
    of_rows = sum(
        own.observed_variance[:, None] * (own.total @ axes) ** 2 for own in each_component()
    )
    of_tasks = (v**2 - modelled)[:, None] * (scores @ axes) ** 2
    squares = ((modelled[task, None] * of_rows) ** 2).sum(axis=0) + (of_tasks**2).sum(axis=0)
    relative_noise = 2 / 3 * processes.sum(squares) / variances**2
    return (axes * np.sqrt(variances * (1 + np.minimum(relative_noise, 1)))) @ axes.T


def _curvature_of_task_sites(derivatives: _Derivatives, weights: Floats) -> Floats | float:
    """Return the weighted sum of what the tasks' own sites add to B."""
    if (sites := derivatives.task_sites) is None:
        return 0.0
    through_common = sites.others[..., :-1] @ derivatives.of_common
    direct = weights[..., None, None] * (derivatives.of_prior_mean + through_common)
    total = sites.precision @ (derivatives.of_posterior_mean + through_common)
    return np.tensordot(direct, total, ((0, 1, 2), (0, 1, 2)))


def _component_rows(
    derivatives: _Derivatives, rows: ChunkedRows, responsibilities: Floats, excess: Floats
) -> Iterator[_ComponentRows]:
    """Yield each component's rows. `excess` is the residual's share in a row's variance."""
    num_features, weights = derivatives.of_prior_mean.shape[2], rows.weights.ravel()

    def gradient(design: Floats, of_mean: AnyArray) -> Floats:
        varying, common = np.split(design, [num_features], axis=2)
        in_all = varying @ of_mean[rows.task] + common @ derivatives.of_common
        return in_all.reshape(len(weights), -1)

    for index, of_tasks in enumerate(responsibilities):
        share = weights * np.repeat(of_tasks[rows.task], rows.weights.shape[1])
        of_rows = derivatives.slope, derivatives.curvature, derivatives.variance
        design, *uncoupled = _uncoupled(rows, *(np.asarray(x[index]) for x in of_rows))
        slope, curvature, variance = map(np.ravel, uncoupled)
        total = gradient(design, derivatives.of_posterior_mean[index])
        variance = variance + (total**2).sum(axis=1)
        # A row draws its predictor toward itself, by more if it is heavy. This undoes that.
        observed = np.maximum(slope**2 + (2 * weights - 1) * curvature**2 * variance, 0)
        yield _ComponentRows(
            slope=share * slope,
            curvature=share * curvature,
            modelled_variance=share * weights * (1 - excess) * curvature,
            observed_variance=share * weights * excess * observed,
            direct=gradient(design, derivatives.of_prior_mean[index]),
            total=total,
        )


def _uncoupled(
    rows: ChunkedRows, slope: Floats, curvature: Floats, variance: Floats
) -> tuple[Floats, Floats, Floats, Floats]:
    """Return the design and these, with any choice's predictors turned to be like separate rows."""
    if rows.rivals is None:
        return rows.design, slope, curvature, variance
    size = rows.num_predictors
    curvature, axes = np.linalg.eigh(curvature.reshape(-1, size, size))
    design = axes.mT @ rows.design.reshape(len(axes), size, -1)
    slope = np.einsum("np,npq->nq", slope.reshape(-1, size), axes)
    variance = (variance.reshape(axes.shape) @ axes * axes).sum(axis=1)
    return design.reshape(rows.design.shape), slope, curvature, variance


@partial(jit, static_argnames="bound")
def _derivatives(
    bound: str, joint: Joint, values: Values, root: Array, stats: SufficientStats, rows: ChunkedRows
) -> _Derivatives:
    sites = analyse(joint).sites("linear")
    linearised = Linearised.at(joint, values, sites, flatten(values, sites), None)
    shared, observed = linearised.shared, stats.observed()
    state = VariationalState(None, None, stats.families)
    factorisation = Factorisation.of(joint, shared, observed, state)
    moments = expect(joint, shared, observed, factorisation, bound).moments
    of_common = linearised.of_common @ root

    def of_means(
        directions: Directions, family: Family, absorbed: PyTree, inputs: EStepInputs
    ) -> tuple[Array, Array]:
        sensitivity = directions.sensitivity(family, absorbed, inputs)
        loading = directions.jacobian @ root
        of_posterior = sensitivity.to_coordinates @ loading + sensitivity.to_common @ of_common
        # The prior's mean moves further, by as much as the task's own rows hold it back.
        cross = inputs.potential.gram.tasks.cross[:, :, :-1]
        pull = directions.columns(inputs) @ loading + cross @ of_common
        held_back = inputs.potential.scale * family.covary(absorbed, inputs, pull)
        return of_posterior + held_back, of_posterior

    def of_rows(moments: Moments) -> tuple[Array, Array, Array, TaskSites | None]:
        no_rows = jnp.zeros((joint.num_tasks, joint.likelihood.local_stats_size))
        expected, task_sites = expect_rows_of(
            joint.likelihood, rows, shared.params, moments, bound, no_rows
        )
        row_sites = expected.sites
        assert row_sites is not None
        slope = row_sites.shift - row_sites.times(predictor(rows, moments.mean, moments.common))
        return slope, row_sites.precision, predictor_variance(rows, moments), task_sites

    of_prior_mean, of_posterior_mean = shared.mixture.join(linearised.map(factorisation, of_means))
    slope, curvature, variance, task_sites = over(of_rows, moments)
    return _Derivatives(
        slope=slope,
        curvature=curvature,
        variance=variance,
        of_prior_mean=of_prior_mean,
        of_posterior_mean=of_posterior_mean,
        of_common=of_common,
        task_sites=task_sites,
    )
