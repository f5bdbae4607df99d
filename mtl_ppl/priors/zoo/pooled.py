"""Tasks that are all the same (thesis 3.2.1)."""

from dataclasses import dataclass

import numpyro.distributions as dist

from mtl_ppl.priors import parts
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.space import Space


@dataclass(frozen=True)
class Pooled(Prior):
    """Identical tasks: θₖ = mean.

    This is one regression on all rows (Zhang 2006, 3.2.1), the baseline that modelling the
    tasks' differences has to beat. `Independent` is the other.
    """

    def __call__(self, space: Space) -> dist.Distribution:
        return space.from_standard(dist.Delta(parts.mean(space), event_dim=1))
