"""Tasks that use the same few features (thesis 3.2.7)."""

from dataclasses import dataclass

import numpyro.distributions as dist

from mtl_ppl.priors import parts
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.space import Space


@dataclass(frozen=True)
class RelevantDimensions(Prior):
    """Each feature matters to all tasks or to none: θₖ[f] ~ Normal(0, relevance[f]).

    This is automatic relevance determination across tasks (Zhang 2006, 3.2.7). The slopes have
    no common mean, so tasks may use a feature in opposite ways; if they use it alike, prefer
    `Noisy("diagonal")`. The intercept scatters around a learned level.
    """

    @property
    def learns_slopes(self) -> bool:
        return False

    def __call__(self, space: Space) -> dist.Distribution:
        mean = parts.level(space)
        sd = parts.scales(space, name="relevance")
        return space.from_standard(dist.Normal(mean, sd).to_event(1))
