"""Change the kept tasks' sufficient statistics, so that they do not show what a file leaves out.

Predictions use the tasks' posteriors, which stay as they are. `adapt` and `draws` use these.
"""

import hashlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from mtl_ppl.data.columns import Floats
from mtl_ppl.posteriors.base import GramPosterior
from mtl_ppl.posteriors.marginals import TaskMarginals

_TOLERANCE = 1e-8
_MAX_STEPS = 1000


def with_hidden_totals(posterior: GramPosterior, num_rows: int) -> GramPosterior:
    """Move each task's common columns a little, so that in all they move as if by one more row.

    The fitted columns add up to zero in standard units. So if a file has all the rows but one, the
    tasks' sums would add up to minus that row. The response moves too, by what the common
    coefficients predict, and so the tasks' posterior means are unchanged.
    """
    gram = posterior.sufficient_stats.tasks
    common = np.mean(posterior.common.mean, axis=0)
    constant = list(posterior.joint.terms.varying_constant)
    sums = np.asarray(gram.square)[..., constant].sum(axis=3)
    weights = sums[0][:, constant].sum(axis=1)
    # The seed is repeatable, and cannot be found from the file.
    digest = hashlib.sha256(np.ascontiguousarray(gram.cross).tobytes()).digest()
    noise = np.random.default_rng(list(digest)).standard_normal((len(weights), len(common)))
    moves = noise * weights.sum() / max(num_rows, 1) / np.sqrt(max(len(weights), 1))
    moves /= np.where(weights > 0, weights, np.inf)[:, None]
    moves = np.column_stack([moves, moves @ common])
    return _with_cross(posterior, gram.cross + sums[..., None] * moves[:, None])


def with_means_explained(
    posterior: GramPosterior, infer: Callable[[GramPosterior], TaskMarginals]
) -> GramPosterior:
    """Change Xᵀy so that the tasks' own statistics give their posterior means.

    In a chain, a task's mean owes something to its neighbours. What the stored statistics leave
    unexplained would be the response of a neighbour that was left out.
    """
    cross = np.asarray(posterior.sufficient_stats.tasks.cross)
    start = infer(posterior)
    assert start.cov is not None
    shape, precision = start.mean.shape, np.linalg.pinv(start.cov, hermitian=True)

    def shifted(change: Floats) -> GramPosterior:
        response = cross[..., -1:] + change.reshape(*shape, 1)
        return _with_cross(posterior, np.concatenate([cross[..., :-1], response], axis=3))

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


def _with_cross(posterior: GramPosterior, cross: Floats) -> GramPosterior:
    stats = posterior.sufficient_stats
    return replace(
        posterior, sufficient_stats=stats._replace(tasks=stats.tasks._replace(cross=cross))
    )
