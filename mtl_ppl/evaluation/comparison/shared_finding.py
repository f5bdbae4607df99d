"""Whether two fits agree on their shared quantities.

These are often scales, whose posteriors are skewed and may have no variance, and of which EM
reports the mode where a sampler reports the mean. So they are judged by the quantiles of draws.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.evaluation.comparison.marginals import (
    LARGE_SHIFT,
    LEVEL,
    STANDARD_ERRORS,
    standard_error,
    without_rounding,
)
from mtl_ppl.support.messages import listing

# How many times as wide as the other fit's an interval may be.
_LARGE_RATIO = 2.0
# Where both fits hold a point, it may move by this fraction of the quantity's largest entry.
_POINT_TOLERANCE = 0.1
_MOST_NAMED = 4


class Judged(NamedTuple):
    """The entries of one quantity, with their `robust_summary` in each fit."""

    names: list[str]
    a: Floats
    b: Floats


def robust_summary(draws: Floats) -> Floats:
    """Return the median, a standard deviation and the median's Monte Carlo error, on a first axis.

    The standard deviation is that of the normal whose central interval is as wide.
    """
    low, median, high = np.quantile(draws, [(1 - LEVEL) / 2, 0.5, (1 + LEVEL) / 2], axis=0)
    sd = without_rounding(high - low, median) / (2 * special.ndtri((1 + LEVEL) / 2))
    # The error of the fraction below the median, over the normal's density there.
    error = standard_error(1.0 * (draws < median)) * sd * np.sqrt(2 * np.pi)
    return np.stack([median, sd, error])


@dataclass(frozen=True)
class SharedFinding:
    """Which shared quantities differ between the fits. It prints as a paragraph."""

    num_quantities: int
    shifted: list[str]  # each with its two medians, the furthest apart first
    resized: list[str]  # those of the others whose intervals differ in width

    @classmethod
    def of(cls, quantities: Sequence[Judged]) -> "SharedFinding":
        names = [name for quantity in quantities for name in quantity.names]
        median_a, sd_a, error_a = np.hstack([quantity.a for quantity in quantities])
        median_b, sd_b, error_b = np.hstack([quantity.b for quantity in quantities])
        allowed = np.hstack([_allowed_gap(quantity) for quantity in quantities])
        gap = np.abs(median_a - median_b) - STANDARD_ERRORS * np.hypot(error_a, error_b)
        is_shifted = gap > allowed
        narrower, wider = np.sort([sd_a, sd_b], axis=0)
        is_resized = (narrower > 0) & (wider > _LARGE_RATIO * narrower) & ~is_shifted
        (places,) = np.nonzero(is_shifted)
        return cls(
            num_quantities=len(names),
            shifted=[
                f"{names[i]} ({median_a[i]:.3g} in a, {median_b[i]:.3g} in b)"
                for i in places[np.argsort(allowed[places] / gap[places])]
            ],
            resized=[names[i] for i in np.flatnonzero(is_resized)],
        )

    @property
    def agrees(self) -> bool:
        return not (self.shifted or self.resized)

    def __str__(self) -> str:
        count = f"{self.num_quantities:,}"
        if self.agrees:
            return f"Shared quantities: no median is far apart, of {count}."
        sentences = ["Shared quantities:"]
        if self.shifted:
            sentences.append(
                f"medians that are far apart: {len(self.shifted):,} of {count}, led by "
                f"{', '.join(self.shifted[:_MOST_NAMED])}."
            )
        if self.resized:
            sentences.append(
                f"{'One' if self.shifted else 'one'} fit's intervals are over {_LARGE_RATIO:g} "
                f"times as wide as the other's for {listing(self.resized, _MOST_NAMED)}."
            )
        return " ".join(sentences)


def _allowed_gap(quantity: Judged) -> Floats:
    """Return how far apart the medians may be, by b's spread, or else a's, or else their size."""
    (median_a, sd_a, _), (median_b, sd_b, _) = quantity.a, quantity.b
    sd, size = np.where(sd_b > 0, sd_b, sd_a), np.abs([median_a, median_b]).max(initial=0)
    return np.where(sd > 0, LARGE_SHIFT * sd, _POINT_TOLERANCE * size)
