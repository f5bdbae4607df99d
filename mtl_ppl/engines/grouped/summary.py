"""Summarise the posterior at one value of the shared sites, and join such summaries."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree
from scipy import sparse

from mtl_ppl.core.analysis import analyse, flatten, unflatten
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.parameters import parameters_of
from mtl_ppl.core.population import averages_a_sample, component_means
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.grouped.task_prior import Tilted
from mtl_ppl.posteriors.base import in_double
from mtl_ppl.posteriors.marginals import Estimate
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.solvers.grouped.components import Components, coef_estimates, spans_of
from mtl_ppl.solvers.grouped.covariance import Covariance, Stage
from mtl_ppl.solvers.grouped.effects import block_diagonal
from mtl_ppl.solvers.grouped.objective import Point
from mtl_ppl.solvers.grouped.priors import compact
from mtl_ppl.support.types import AnyArray, Values

# The nodes' covariances are kept if together they have no more values than this.
_MOST_KEPT = 4_000_000


class Node(NamedTuple):
    """One of `Components`, with no first axis."""

    mean: Floats
    covariance: Covariance
    values: tuple[Values, ...]
    params: PyTree
    local_stats: Floats
    coef: list[Estimate]
    population: Estimate


def site_values_at(at: Point) -> list[Values]:
    """Return every factor's free sites."""
    objective, block = at.objective, at.solution.block.mean
    pairs = zip(objective.priors, objective.split(at.point), strict=True)
    return [prior.values_at(point, block) for prior, point in pairs]


def node_at(at: Point, tilted: Tilted | None) -> Node:
    """Return the posterior at a point. `tilted` is given if the tasks have surrogates."""
    joints, values = [prior.joint for prior in at.objective.priors], site_values_at(at)
    node = node_of_effects(at, tilted, tuple(map(parameters_of, joints, values)))
    shares = np.ones(1) if tilted is None else tilted.shares
    hyperprior = at.objective.priors[0].hyperprior
    return node._replace(population=_population(joints, node, values[0], shares, hyperprior))


def node_of_effects(at: Point, tilted: Tilted | None, values: tuple[Values, ...]) -> Node:
    """Return `node_at` with these learned quantities, and with no population."""
    joints, solution = [prior.joint for prior in at.objective.priors], at.solution
    mean, covariance = solution.coefficients, solution.covariance()
    if tilted is not None:
        covariance = with_doubt_of_components(covariance, np.asarray(tilted.between))
    local_stats = at.settled.fit.local_stats
    return Node(
        mean=mean,
        covariance=covariance,
        values=values,
        params=at.moments[0].params,
        local_stats=np.zeros((joints[0].num_tasks, 0)) if local_stats is None else local_stats,
        coef=coef_estimates(joints, mean, covariance),
        population=Estimate(np.zeros(0), np.zeros(0)),
    )


def with_doubt_of_components(covariance: Covariance, between: Floats) -> Covariance:
    """Add to each task an independent error, for not knowing which component it is in."""
    if not between.any():
        return covariance
    variances, axes = np.linalg.eigh(between)
    root = block_diagonal(axes * np.sqrt(np.maximum(variances, 0))[:, None])
    stage = Stage(0, root, sparse.csr_array((root.shape[0], covariance.num_effects)))
    given, (of_tasks, *others) = covariance.given, covariance.by_level
    return covariance._replace(
        given=given._replace(stages=(stage, *given.stages)), by_level=(of_tasks + between, *others)
    )


def _population(
    joints: Sequence[Joint], node: Node, values: Values, shares: AnyArray, hyperprior: bool
) -> Estimate:
    """Return the average varying coefficients and the common ones; see `core.population`."""
    joint, (of_tasks, *_, of_common) = joints[0], spans_of(joints)
    count, size, width = joint.num_tasks, len(joint.terms.varying), len(node.covariance.loadings)
    entries = sparse.eye_array(width, format="csr")
    if analyse(joint).learns_average:
        average, jacobian, scatter = in_double(_average, hyperprior, compact(joint), values, shares)
        rows = sparse.csr_array(jacobian) @ entries[of_common.stop :]
    else:
        coef = node.mean[of_tasks].reshape(count, size)
        average, scatter = coef.mean(axis=0), np.zeros((size, size))
        rows = (
            sparse.kron(np.full((1, count), 1 / count), sparse.eye_array(size)) @ entries[of_tasks]
        )
        if averages_a_sample(analyse(joint), joint.prior):
            scatter = node.covariance.by_level[0].mean(axis=0) + np.cov(coef.T, bias=True)
    units = joint.units.coefficients
    convert = units.differences().to_population(np.eye(len(joint.terms.names))).T
    rows = sparse.csr_array(convert) @ sparse.vstack([rows, entries[of_common]], format="csr")
    variance = node.covariance.variance(rows)
    variance += ((convert[:, :size] @ scatter) * convert[:, :size]).sum(axis=1) / count
    return Estimate(
        units.to_population(np.append(average, node.mean[of_common])), np.sqrt(variance)
    )


@partial(jit, static_argnames="hyperprior")
def _average(
    hyperprior: bool, joint: Joint, values: Values, shares: Float[Array, " components"]
) -> tuple[Array, Array, Array]:
    """Return the prior's mean, its Jacobian in the linear block, and its components' scatter."""
    sites = analyse(joint).sites("linear")

    def average(block: Array) -> tuple[Array, Array]:
        means = component_means(joint, values | unflatten(block, sites), hyperprior)
        return shares @ means, means

    jacobian, means = jax.jacrev(average, has_aux=True)(flatten(values, sites))
    apart = means - shares @ means
    return shares @ means, jacobian, jnp.einsum("c,cf,cg->fg", shares, apart, apart)


def joined(nodes: Iterable[Node], weights: Floats, centre: Node | None = None) -> Components:
    """Return the mixture of these nodes.

    Its standard deviations are distances from `centre`'s estimates, or else from its own means.
    """
    kept: list[Node] = []
    covariances: list[Covariance] = []
    for node in nodes:
        if not covariances or len(weights) * node.covariance.num_values <= _MOST_KEPT:
            covariances.append(node.covariance)
        kept.append(node._replace(covariance=covariances[0]))
    if centre is not None and len(covariances) < len(kept):
        covariances = [centre.covariance]

    def pooled(estimates: Sequence[Estimate], around: Estimate | None) -> Estimate:
        means, sds = map(np.stack, zip(*estimates, strict=True))
        mean = np.tensordot(weights, means, 1) if around is None else around.mean
        return Estimate(mean, np.sqrt(np.tensordot(weights, sds**2 + (means - mean) ** 2, 1)))

    def stacked(trees: Sequence[PyTree]) -> PyTree:
        return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)

    return Components(
        log_weights=np.log(weights),
        mean=np.stack([own.mean for own in kept]),
        covariances=tuple(covariances),
        values=stacked([own.values for own in kept]),
        params=stacked([own.params for own in kept]),
        local_stats=np.stack([own.local_stats for own in kept]),
        coef=tuple(
            pooled([own.coef[index] for own in kept], centre and centre.coef[index])
            for index in range(len(kept[0].coef))
        ),
        population=pooled([own.population for own in kept], centre and centre.population),
    )
