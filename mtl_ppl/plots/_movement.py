"""Find the term whose coefficient moves most with time."""

from collections.abc import Sequence

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.plots._estimates import ROUNDING, coef_sd, in_standard_units
from mtl_ppl.plots._factor import Factor


def most_moving_term(factor: Factor, units: Sequence[Indices]) -> int:
    """Return a term's position, given each unit's tasks in the order of time.

    A term's movement is the product of three numbers. They are its variance around each unit's own
    mean, in standard units; the share of that which exceeds the posterior's uncertainty; and its
    correlation between neighbouring times, less what noise could give.
    """
    sizes, tasks = np.array([len(own) for own in units]), np.concatenate(units)
    unit, coef = np.repeat(np.arange(len(sizes)), sizes), factor.coef_mean[tasks]
    moves = coef - (np.add.reduceat(coef, sizes.cumsum() - sizes) / sizes[:, None])[unit]
    (steps,) = np.nonzero(np.diff(unit) == 0)
    if not len(steps):
        return 0

    variance = (moves**2).mean(axis=0)
    size = (in_standard_units(factor, moves) ** 2).mean(axis=0)
    # In standard units the intercept is the level at the columns' means, which a slope moves too.
    # It counts only as far as the intercept that is drawn moves as well.
    intercepts = list(factor.joint.terms.intercepts)
    as_drawn = variance[intercepts] / factor.joint.units.response**2
    size[intercepts] = np.minimum(size[intercepts], as_drawn)
    size = np.where(size > ROUNDING**2, size, 0.0)
    size *= _share(variance, variance + (coef_sd(factor) ** 2).mean(axis=0))

    correlation = _share((moves[steps] * moves[steps + 1]).sum(axis=0), len(tasks) * variance)
    # Taking out each unit's mean gives noise a negative correlation.
    of_noise = -(1 - 1 / sizes).sum() / len(steps)
    lasting = size * (correlation - of_noise - 2 / np.sqrt(len(steps)))
    return int(np.argmax(lasting if lasting.max() > 0 else size * (1 + correlation)))


def _share(part: Floats, whole: Floats) -> Floats:
    return np.divide(part, whole, out=np.zeros_like(part), where=whole > 0)
