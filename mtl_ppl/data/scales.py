"""The centre and scale of columns. They depend on the values, and never on how those are stored."""

from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.table import Mask
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.runtime.threads import in_threads

VALUES_AT_ONCE = 1 << 17

# A value is far beyond this many times the distance from the median that holds all but the
# `_RARE` share of the values. In a normal column that is ten standard deviations.
_FAR, _RARE = 6.0, 0.1
# Below this kurtosis no far value can matter, and no one value fills all but the `_RARE` share.
_ORDINARY_KURTOSIS = 6.0
# Columns share a unit if the sizes of their middle half lie within the first factor of each other.
# Even then, one that is further than the second from the median has a unit of its own.
_ALIKE, UNLIKE = 5.0, 20.0
# Fewer values than this cannot show that a column's unit is small.
_FEWEST_VALUES = 2.99


class Scales(NamedTuple):
    centre: Floats
    scale: Floats


class Moments(NamedTuple):
    """A summary of some columns, or of one."""

    mean: Floats
    sd: Floats  # exactly 0 for a constant column
    kurtosis: Floats
    low: Floats
    high: Floats
    has_two_values: Mask

    def spread(self, centred: Mask | bool) -> Scales:
        """Return the mean, or 0 where not `centred`, and the root mean square around that."""
        size = np.where(centred & (self.sd > 0), self.sd, np.hypot(self.sd, self.mean))
        return Scales(self.mean * centred, np.where(size > 0, size, 1.0))

    def scales(self, centred: Mask | bool) -> Scales:
        """Return the same, but with its range for a column of two values.

        A rare dummy has a tiny standard deviation, and scaling by that would inflate its prior.
        """
        centre, spread = self.spread(centred)
        size = np.where(centred, 0.0, np.maximum(np.abs(self.low), np.abs(self.high)))
        size = np.maximum(size, self.high - self.low)
        return Scales(centre, np.where(self.has_two_values, size, spread))


def is_constant(columns: Floats) -> Mask:
    """Whether each column's values differ by no more than their own rounding."""
    return _coincide(columns.min(axis=0), columns.max(axis=0))


def _coincide(low: Floats, high: Floats) -> Mask:
    return high - low <= 4 * np.spacing(np.maximum(np.abs(low), np.abs(high)))


def moments_of(columns: Floats, weights: Floats, processes: ProcessGroup) -> Moments:
    """Summarise the columns in two passes over batches of rows, across threads and processes."""
    if not weights.all():
        columns, weights = columns[weights > 0], weights[weights > 0]
    weights = weights / processes.sum(weights.sum())
    step = max(1, VALUES_AT_ONCE // max(columns.shape[1], 1))
    row_batches = [slice(start, start + step) for start in range(0, len(columns), step)]
    order: Literal["C", "F"] = "F" if step > columns.shape[1] else "C"

    def extremes_and_sum(rows: slice) -> list[Floats]:
        part = np.asarray(columns[rows], order=order)
        return [part.min(axis=0), part.max(axis=0), np.einsum("n,nf->f", weights[rows], part)]

    def combine(batches: Floats) -> Floats:
        lows, highs, sums = batches.swapaxes(0, 1)
        return np.array([lows.min(axis=0), highs.max(axis=0), sums.sum(axis=0)])

    low, high, mean = combine(
        processes.gather(combine(np.array(in_threads(extremes_and_sum, row_batches))))
    )
    varies = ~_coincide(low, high)
    mean = np.where(varies, mean, low)
    # Dividing by the peak keeps the powers from overflowing.
    peak = np.where(varies, np.maximum(high - mean, mean - low), np.inf)

    def powers_and_levels(rows: slice) -> list[Floats]:
        part = np.array(columns[rows], float, order=order)
        has_third_value = ((part != low) & (part != high)).any(axis=0)
        part -= mean
        part /= peak
        second = np.einsum("n,nf->f", weights[rows], np.square(part, out=part))
        fourth = np.einsum("n,nf->f", weights[rows], np.square(part, out=part))
        return [second, fourth, has_third_value]

    second, fourth, has_third_value = processes.sum(
        np.sum(in_threads(powers_and_levels, row_batches), axis=0)
    )
    sd = np.where(varies, peak, 0.0) * np.sqrt(second)
    kurtosis = fourth / np.where(second > 0, second, 1.0) ** 2
    return Moments(mean, sd, kurtosis, low, high, varies & (has_third_value == 0))


def centre_and_scale(
    columns: Floats,
    weights: Floats,
    centred: Mask | bool,
    processes: ProcessGroup = ProcessGroup(),
    plain_centre: bool = False,
) -> Scales:
    """Return each column's centre and scale, which a few far values do not decide.

    For a column that has none, and is not nearly all one value, they are `Moments.scales`. With
    `plain_centre`, the centre is the mean in any case.
    """
    moments = moments_of(columns, weights, processes)
    mean = moments.mean * centred
    for place in np.flatnonzero((moments.kurtosis > _ORDINARY_KURTOSIS) & ~moments.has_two_values):
        moments.mean[place], moments.sd[place] = _robust(columns[:, place], weights, processes)
    scales = moments.scales(centred)
    return scales._replace(centre=mean) if plain_centre else scales


def _robust(column: Floats, weights: Floats, processes: ProcessGroup) -> tuple[float, float]:
    """Return a mean and a standard deviation in which a far value counts the less the further."""
    median = quantile(column, weights, 0.5, processes)
    deviation = column - median
    # Leaving out the ties with the median keeps a column of mostly zeros from having only far ones.
    differs = deviation != 0
    fence = _FAR * quantile(np.abs(deviation[differs]), weights[differs], 1 - _RARE, processes)
    deviation /= fence
    nearness = 1 / np.maximum(np.abs(deviation), 1.0)
    near, deviation = weights * nearness**2, deviation * nearness
    total, of_differing, first, second = processes.sum(
        np.array(
            [near @ x for x in (nearness**2, nearness**2 * differs, nearness * deviation)]
            + [near @ deviation**2]
        )
    )
    mean = first / total
    # As the other values become rare, the scale goes to their own size, as that of a dummy does.
    least = (1 - of_differing / total / _RARE) * second / of_differing
    return median + fence * mean, fence * np.sqrt(max(second / total - mean**2, least))


def quantile(values: Floats, weights: Floats, share: float, processes: ProcessGroup) -> float:
    """Return the least value that has this share of the weight at or below it.

    The value is found a byte at a time, so that processes exchange only sums.
    """
    sign = np.uint64(1 << 63)
    bits = np.ascontiguousarray(values, dtype=float).view(np.uint64)
    keys = np.where(bits & sign, ~bits, bits | sign)  # in the order of the values
    # The margin keeps the rounding of the weights from deciding between two values.
    wanted, found = (share - 1e-9) * processes.sum(weights.sum()), np.uint64(0)
    for shift in np.arange(0, 64, 8, dtype=np.uint64)[::-1]:
        digits = (keys >> shift).astype(np.uint8)
        below = np.cumsum(processes.sum(np.bincount(digits, weights, 256)))
        digit = min(np.searchsorted(below, wanted), below.argmax())
        wanted -= below[digit - 1] if digit else 0.0
        found |= np.uint64(digit) << shift
        keys, weights = keys[digits == digit], weights[digits == digit]
    return float((found ^ sign if found & sign else ~found).view(float))


def mostly_zero(columns: Design, weights: Floats, processes: ProcessGroup) -> Mask:
    """Mark the columns that are zero in more than half of the rows."""
    filled, total = processes.sum((weights @ (columns != 0), weights.sum()))
    return filled < (0.5 - 1e-9) * total


def scales_in_one_unit(columns: Design, weights: Floats, processes: ProcessGroup) -> Floats:
    """Return one scale for columns that are mostly zeros: the size of their other values.

    The weights of words, such as TF-IDF, say which words matter, and a scale for each column would
    undo them. Only a column that is plainly in other units gets its own.
    """
    values = abs(sparse.csr_array(columns))
    values.eliminate_zeros()
    filled, total = weights @ (values != 0), weights @ values
    values.data = np.log(values.data)
    filled, total, log_total = processes.sum((filled, total, weights @ values))
    seen = filled > 0
    if not seen.any():
        return np.ones(len(seen))
    geometric, arithmetic = log_total[seen] / filled[seen], np.log(total[seen] / filled[seen])
    middle, is_known = np.median(geometric), filled[seen] >= _FEWEST_VALUES
    # One tiny value drags the geometric mean down, and one huge value the arithmetic mean up. A few
    # values may all be small by chance, and scaling by them would inflate the next one.
    own = np.clip(middle, geometric, np.where(is_known, arithmetic, np.inf))
    low, high = np.quantile(own[is_known], [0.25, 0.75]) if is_known.any() else (0.0, 0.0)
    shares = (np.abs(own - middle) < np.log(UNLIKE)) & (high - low < np.log(_ALIKE))
    sizes = np.full(len(seen), middle)
    sizes[seen] = np.where(shares, middle, own)
    return np.exp(sizes)
