"""Change the kept tasks' sufficient statistics, so that they do not show what a file leaves out.

Predictions use the tasks' posteriors, which stay as they are. `adapt` and `draws` use these.
"""

import hashlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.kernels.potential import TaskGram
from mtl_ppl.posteriors.base import GramPosterior
from mtl_ppl.posteriors.marginals import TaskMarginals

_TOLERANCE = 1e-8
_MAX_STEPS = 1000


def with_hidden_totals(posterior: GramPosterior, num_rows: int, dummies: Indices) -> GramPosterior:
    """Move each task's rows a little, so that the columns' totals move as if by one more row.

    The fitted columns add up to zero in standard units. So if a file has one row more or less than
    was fitted, the tasks' sums would give that row. The responses move along each task's fitted
    line, which keeps its posterior mean. The varying `dummies` stay as they are.
    """
    square, cross = map(np.asarray, posterior.sufficient_stats.tasks)
    constant, size = list(posterior.joint.terms.varying_constant), square.shape[-1]
    if not constant:
        return posterior
    sums = np.concatenate([square, cross[..., :-1]], axis=3)[:, :, constant].sum(axis=2)
    weights = sums[..., constant].sum(axis=2)
    # The seed is repeatable, and cannot be found from the file.
    digest = hashlib.sha256(np.ascontiguousarray(cross).tobytes()).digest()
    moves = np.random.default_rng(list(digest)).standard_normal(sums.shape[1:])
    moves *= weights[0].sum() / max(num_rows, 1) / (np.linalg.norm(weights[0]) or 1.0)
    moves[:, dummies] = moves[:, constant] = 0.0
    moved_sums = sums + weights[..., None] * moves
    change = (
        moves[:, :size, None] * moved_sums[:, :, None] + sums[..., :size, None] * moves[:, None]
    )

    mean = posterior.tasks.overall_mean
    common = np.tile(np.mean(posterior.common.mean, axis=0), (len(mean), 1))
    response = change @ np.hstack([mean, common])[:, :, None]
    cross = cross + np.concatenate([change[..., size:], response], axis=3)
    return _with_gram(posterior, TaskGram(square + change[..., :size], cross))


def with_means_explained(
    posterior: GramPosterior, infer: Callable[[GramPosterior], TaskMarginals]
) -> GramPosterior:
    """Change Xᵀy so that the tasks' own statistics give their posterior means.

    In a chain, a task's mean owes something to its neighbours. What the stored statistics leave
    unexplained would be the response of a neighbour that was left out.
    """
    gram = posterior.sufficient_stats.tasks
    start = infer(posterior)
    assert start.cov is not None
    shape, precision = start.mean.shape, np.linalg.pinv(start.cov, hermitian=True)

    def shifted(change: Floats) -> GramPosterior:
        cross = np.array(gram.cross)
        cross[..., -1] += change.reshape(shape)
        return _with_gram(posterior, gram._replace(cross=cross))

    def effect_on_means(change: Floats) -> Floats:
        size = np.linalg.norm(change) or 1.0  # the effect is linear, and a small one would round
        return size * np.ravel(infer(shifted(change / size)).mean - start.mean)

    def precondition(means: Floats) -> Floats:
        return np.ravel(precision @ means.reshape(*shape, 1))

    square = (start.mean.size,) * 2
    change, _ = cg(
        LinearOperator(square, effect_on_means, dtype=float),
        np.ravel(posterior.tasks.mean - start.mean),
        rtol=_TOLERANCE,
        maxiter=_MAX_STEPS,
        M=LinearOperator(square, precondition, dtype=float),
    )
    return shifted(change)


def _with_gram(posterior: GramPosterior, gram: TaskGram) -> GramPosterior:
    return replace(posterior, sufficient_stats=posterior.sufficient_stats._replace(tasks=gram))
