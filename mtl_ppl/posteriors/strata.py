"""The tasks' posteriors, averaged over the uncertain shared quantities.

Under EM that average is a weighted sum over a few hundred values of them, the nodes. It is too
long to keep. So nodes that give a similar spread are merged into a stratum, which has their joint
mean and covariance, and the few strata together keep the heavy tails.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.units import Units
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.posteriors.marginals import Common, TaskMarginals
from mtl_ppl.support.types import AnyArray

# Keeps the moments of a component defined where it has no responsibility at any node.
_LEAST_RESPONSIBILITY = 1e-200


class Stratum(NamedTuple):
    """The posterior given some range of the shared quantities, and the probability of that."""

    log_weight: float
    tasks: TaskMarginals
    common: Common
    params: PyTree  # the likelihood's, per component of `tasks`

    def of_tasks(self, chosen: Indices) -> "Stratum":
        return self._replace(tasks=jax.tree.map(lambda x: x[:, chosen], self.tasks))


class _Sums(NamedTuple):
    """Weighted sums over nodes. Means are measured from those of one node, against rounding."""

    weight: Float[np.ndarray, ""]
    responsibilities: Float[np.ndarray, "components tasks"]
    mean: Float[np.ndarray, "components tasks features"]
    second: Float[np.ndarray, "components tasks features features"]
    with_common: Float[np.ndarray, "components tasks features common"]
    common_of_task: Float[np.ndarray, "components tasks common"]
    local_stats: Float[np.ndarray, "components tasks statistics"]
    excess_cov: Float[np.ndarray, "components tasks features features"] | None
    common: Float[np.ndarray, " common"]
    common_second: Float[np.ndarray, "common common"]
    params: PyTree

    @classmethod
    def of(cls, nodes: Stratum, mean: AnyArray, common: AnyArray) -> "_Sums":
        tasks, weights = nodes.tasks, np.exp(nodes.log_weight)
        assert tasks.cov is not None
        assert tasks.with_common is not None
        shares = np.exp(np.asarray(tasks.log_responsibilities)) + _LEAST_RESPONSIBILITY
        shares *= weights[:, None, None]
        moved, common_moved = tasks.mean - mean, nodes.common.mean[:, 0] - common

        def total(values: AnyArray) -> Floats:
            return np.einsum("nck,nck...->ck...", shares, values)

        roots = np.concatenate([nodes.common.root, common_moved[:, :, None]], axis=2)
        return cls(
            weight=weights.sum(),
            responsibilities=shares.sum(axis=0),
            mean=total(moved),
            second=total(tasks.cov + moved[..., None] * moved[..., None, :]),
            with_common=total(
                tasks.with_common + moved[..., None] * common_moved[:, None, None, None]
            ),
            common_of_task=np.tensordot(shares, common_moved, (0, 0)),
            local_stats=total(np.asarray(tasks.local_stats)),
            excess_cov=None if tasks.excess_cov is None else total(tasks.excess_cov),
            common=weights @ common_moved,
            common_second=np.tensordot(weights, roots @ roots.mT, 1),
            params=jax.tree.map(lambda x: np.tensordot(weights, x, 1), nodes.params),
        )


def merged(batches: Iterable[Stratum]) -> Stratum:
    """Return one stratum with the moments of many. Each batch has a leading axis of nodes."""
    rest = iter(batches)
    first = next(rest)
    origin = first.tasks.mean[0], first.common.mean[0, 0]
    sums = _Sums.of(first, *origin)
    for batch in rest:
        sums = jax.tree.map(operator.add, sums, _Sums.of(batch, *origin))

    shares = sums.responsibilities[..., None]
    moved, common_moved = sums.mean / shares, sums.common / sums.weight
    of_task = sums.common_of_task / shares
    tasks = TaskMarginals(
        log_responsibilities=np.log(sums.responsibilities / sums.weight),
        mean=origin[0] + moved,
        cov=sums.second / shares[..., None] - moved[..., None] * moved[..., None, :],
        with_common=sums.with_common / shares[..., None] - moved[..., None] * of_task[..., None, :],
        local_stats=sums.local_stats / shares,
        local={},
        excess_cov=None if sums.excess_cov is None else sums.excess_cov / shares[..., None],
    )
    common_cov = sums.common_second / sums.weight - np.outer(common_moved, common_moved)
    return Stratum(
        log_weight=float(np.log(sums.weight)),
        tasks=tasks,
        common=Common((origin[1] + common_moved)[None], root_of(common_cov)),
        params=jax.tree.map(lambda x: x / sums.weight, sums.params),
    )


def root_of(covariance: Float[np.ndarray, "n n"]) -> Float[np.ndarray, "n n"]:
    """Return R with R Rᵀ equal to a covariance, which may be singular or badly scaled."""
    sd = np.sqrt(np.maximum(np.diagonal(covariance), np.finfo(float).tiny))
    variances, axes = np.linalg.eigh(covariance / sd / sd[:, None])
    return sd[:, None] * axes * np.sqrt(np.maximum(variances, 0))


def predictor_of(strata: Sequence[Stratum], design: Floats, task: Indices) -> NormalMixture:
    """Return the distribution of each row's predictor, with the strata's components in turn."""
    each = [stratum.tasks.predictor(stratum.common, design, task) for stratum in strata]
    pairs = zip(each, strata, strict=True)
    return NormalMixture(
        mean=np.concatenate([eta.mean for eta in each]),
        variance=np.concatenate([eta.variance for eta in each]),
        log_weights=np.concatenate([eta.log_weights + own.log_weight for eta, own in pairs]),
    )


def coef_error(strata: Sequence[Stratum], estimate: Floats, units: Units) -> Floats:
    """Return the root mean squared distance of the coefficients from an estimate of them."""
    total = np.zeros_like(estimate)
    for stratum in strata:
        own = stratum.tasks.coef(stratum.common, units)
        total += np.exp(stratum.log_weight) * (own.sd**2 + (own.mean - estimate) ** 2)
    return np.sqrt(total)


def split_evenly(
    features: Float[np.ndarray, "nodes features"], weights: Floats, spread: float, most: int
) -> Indices:
    """Return each node's stratum, halving strata until no feature has a larger sd than `spread`."""
    labels = np.zeros(len(weights), int)
    for new in range(1, most):
        members = weights * (labels == np.arange(new)[:, None])
        shares = members.sum(axis=1, keepdims=True)
        deviations = features - (members @ features / shares)[labels]
        scatter = members @ deviations**2
        scatter *= scatter > shares * spread**2
        if not scatter.any():
            break
        stratum, feature = np.unravel_index(scatter.argmax(), scatter.shape)
        labels[(labels == stratum) & (deviations[:, feature] > 0)] = new
    return labels
