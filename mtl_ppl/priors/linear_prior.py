"""The default prior of the common coefficients and the mean: one normal distribution of them all.

It is a prior on the predictor. Every combination of the columns whose root mean square is 1 has a
coefficient of Normal(0, 5), so it is as wide for correlated columns as for any others.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float
from scipy import linalg

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Mask
from mtl_ppl.data.whitening import Directions, StandardColumns
from mtl_ppl.priors.sites import COEFFICIENT_SD
from mtl_ppl.support.types import AnyArray

# Varying columns are nearly collinear along an eigenvalue of their correlations below the first
# of these. Below the second they are exactly so.
_COLLINEAR, _NULL = 0.02, 1e-12
# Columns that are merely correlated have variance inflation factors below this.
_USUAL_INFLATION = 10.0


class MeanPrior(NamedTuple):
    """The distribution of the mean given the common coefficients, in standard units."""

    on_common: Float[AnyArray, "varying common"]  # its centre is this times those
    scale_tril: Float[AnyArray, "varying varying"]
    # What must be added to differences of size 1 for them to move the predictor in every direction.
    collinear: Float[AnyArray, "varying varying"]
    # What each of some independent coefficients must be multiplied by for the same. It is 1 unless
    # the other columns nearly make up that one.
    inflation: Float[AnyArray, " varying"]


class LinearPrior(NamedTuple):
    """The prior as that of the common coefficients, and then that of the mean given those."""

    common: Float[AnyArray, "common common"]  # the Cholesky factor of their covariance
    mean: MeanPrior | None  # None if the varying terms are many, or are kernel features


def common_distribution(prior: LinearPrior | None, size: int) -> dist.Distribution:
    """Return the distribution of the common coefficients."""
    if prior is None:
        return dist.Normal(0.0, COEFFICIENT_SD).expand([size])
    return dist.MultivariateNormal(np.zeros(size), scale_tril=prior.common, validate_args=False)


def linear_prior(
    root: Floats, gram: Floats, varying: Sequence[int], size: int | None
) -> LinearPrior:
    """Return the prior whose covariance, over 5², has this root.

    Args:
        root: Its rows are the common terms, and then those in `varying`.
        gram: The mean products of those columns.
        varying: The positions of the varying terms that have a mean. Others are independent.
        size: The number of varying terms, or None for a prior of the common terms alone.
    """
    lower = linalg.qr(root.T, mode="r")[0].T
    lower *= COEFFICIENT_SD * np.sign(np.diagonal(lower))
    split = len(lower) - len(varying)
    common = lower[:split, :split].copy()
    if size is None:
        return LinearPrior(common, None)
    mean = MeanPrior(
        np.zeros((size, split)),
        COEFFICIENT_SD * np.eye(size),
        np.zeros((size, size)),
        np.ones(size),
    )
    own = np.ix_(varying, varying)
    cross = lower[split:, :split]
    mean.on_common[list(varying)] = linalg.solve_triangular(common, cross.T, "T", lower=True).T
    mean.scale_tril[own] = lower[split:, split:]
    mean.collinear[own] = _collinear(gram[split:, split:])
    variance_inflation = (root[split:] ** 2).sum(axis=1) * np.diagonal(gram)[split:]
    mean.inflation[list(varying)] = np.sqrt(np.maximum(variance_inflation / _USUAL_INFLATION, 1))
    return LinearPrior(common, mean)


def _collinear(gram: Floats) -> Floats:
    """Return the nearly collinear directions, each the longer the less it moves the predictor."""
    sizes = np.sqrt(np.diagonal(gram))
    sizes = np.where(sizes > 0, sizes, 1.0)
    squares, vectors = np.linalg.eigh(gram / sizes / sizes[:, None])
    squares = np.where(squares > _NULL, np.minimum(squares, _COLLINEAR), _COLLINEAR)
    directions = vectors / sizes[:, None]
    return directions / np.linalg.norm(directions, axis=0) * np.sqrt(_COLLINEAR / squares - 1)


def narrowed(
    columns: StandardColumns, weights: Floats, directions: Directions, held: Mask
) -> Directions:
    """Narrow the prior in the directions in which none of the `held` rows varies.

    Under a link, a level whose counts are all zero has only the prior to say how low its rate is.
    Whitening gives a rare level a huge standard deviation, so here each row counts by its leverage
    instead, which gives every such level's predictor Normal(0, 5).
    """
    if not (unheld := columns.unseen(directions, held & (weights > 0))).size:
        return directions
    free = directions @ unheld
    leverage = weights * columns.squared_lengths(free)
    total, count = columns.processes.sum(np.array([leverage.sum(), weights.sum()]))
    squares, vectors = np.linalg.eigh(columns.gram(leverage, free) * total / count)
    shrink = 1 - np.maximum(squares, 1.0) ** -0.5
    return directions - (free @ vectors * shrink) @ (unheld @ vectors).T
