"""Checks that an offset is on the scale of the linear predictor.

An exposure that is given without its logarithm is the usual mistake. It makes the fit overflow, or
gives coefficients that mean nothing.
"""

import numpy as np
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Table
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.likelihoods.counts import Counts
from mtl_ppl.support.messages import warn

# The linear predictor would have to vary by this much to undo the offset. No real data needs the
# first. The second is enough if the logarithm of the offset also explains the counts far better.
_IMPOSSIBLE_RANGE, _UNLIKELY_RANGE = 100.0, 25.0
# The logarithm of the largest float, and that of an exposure too large to be real.
_LARGEST_LOG, _LARGEST_LOG_EXPOSURE = 709.0, 100.0
# Whole numbers that span less than this may well be meant as logarithms.
_LEAST_SUSPECT_RANGE = 4.0


def require_link_scale(likelihood: BaseLikelihood, table: Table, y: Floats) -> None:
    """Refuse an offset that cannot be on the scale of a log or logit link."""
    offset = table.offset
    if not offset.any():
        return
    if likelihood.is_logistic:
        failed = y < (1 if table.trials is None else table.trials)
        needed = offset[failed].max(initial=-np.inf) - offset[y > 0].min(initial=np.inf)
        if needed > _IMPOSSIBLE_RANGE and not _is_a_term(table):
            raise ValueError(
                f"{likelihood} adds the offset to the log odds, but it {_runs(offset)}, which "
                "makes some of the responses impossible. Give it in log odds. A number of trials "
                "is not an offset: use Binomial() with cbind(successes, failures) or trials=."
            )
    elif isinstance(likelihood, Counts) and (seen := y > 0).any():
        # A count of zero shows only that its rate is low.
        needed = (np.log(y[seen]) - offset[seen]).max() - (np.log1p(y) - offset).min()
        is_impossible = needed > _IMPOSSIBLE_RANGE or np.abs(offset[seen]).max() > _LARGEST_LOG
        is_unlikely = needed > _UNLIKELY_RANGE or offset.max() > _LARGEST_LOG_EXPOSURE
        is_wrong = is_impossible or (is_unlikely and _lacks_its_log(offset, y))
        if is_wrong and not _is_a_term(table):
            raise ValueError(_on_log_scale(likelihood, offset, "which cannot suit these counts"))


def warn_of_exposures(likelihood: BaseLikelihood, table: Table, y: Floats) -> None:
    """Warn of an offset that can be fitted, but looks like an exposure without its logarithm."""
    offset = table.offset
    if not isinstance(likelihood, Counts) or likelihood.is_logistic:
        return
    is_suspect = np.ptp(offset) >= _LEAST_SUSPECT_RANGE and (offset % 1 == 0).all()
    if is_suspect and _lacks_its_log(offset, y) and not _is_a_term(table):
        warn(_on_log_scale(likelihood, offset, "and its logarithm fits the counts far better"))


def _on_log_scale(likelihood: BaseLikelihood, offset: Floats, evidence: str) -> str:
    return (
        f"{likelihood} takes the offset on the log scale, but it {_runs(offset)}, {evidence}. For "
        "an exposure n, write offset(log(n)) in a formula, or pass offset=np.log(n)."
    )


def _runs(offset: Floats) -> str:
    low, high = offset.min(), offset.max()
    return f"is {low:.4g}" if low == high else f"runs from {low:.4g} to {high:.4g}"


def _lacks_its_log(offset: Floats, y: Floats) -> bool:
    """Whether the counts are far nearer to being proportional to the offset than to exp(offset)."""
    seen = y > 0
    if offset.min() < 0 or not seen.any() or offset[seen].min() == 0:
        return False
    shares = y[seen] / y.sum()
    deviance_as_given = shares @ (np.log(shares) - special.log_softmax(offset)[seen])
    deviance_with_log = shares @ np.log(shares * offset.sum() / offset[seen])
    return bool(deviance_with_log < deviance_as_given / 2)


def _is_a_term(table: Table) -> bool:
    """Whether the offset is a multiple of a term, whose coefficient it then merely shifts."""
    if np.ptp(table.offset) == 0:
        return False
    design = table.design if table.row is None else table.design[table.row]
    direction = table.offset / np.abs(table.offset).max()
    direction /= np.linalg.norm(direction)
    squared_lengths = (design**2).sum(axis=0)
    return bool(((direction @ design) ** 2 > (1 - 1e-12) * squared_lengths).any())
