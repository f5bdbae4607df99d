"""The values that a discrete local site can take."""

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from mtl_ppl.families.distributions import core_of


def states_of(distribution: dist.Distribution) -> range:
    """Return the values of each entry. There are none unless they are finitely many and fixed."""
    core = core_of(distribution)
    if core.support is constraints.boolean:
        return range(2)
    if not isinstance(core.support, constraints.integer_interval):
        return range(0)
    ends = [core.support.lower_bound, core.support.upper_bound]
    if not all(
        isinstance(end, int | np.integer | np.ndarray) and np.size(end) == 1 for end in ends
    ):
        return range(0)
    low, high = (int(np.ravel(end)[0]) for end in ends)
    return range(low, high + 1)
