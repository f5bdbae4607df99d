"""Tasks that follow one another in time (thesis 3.2.9)."""

from dataclasses import dataclass

import numpyro.distributions as dist

from mtl_ppl.priors import parts
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.zoo.checks import require_terms_for
from mtl_ppl.support.messages import require_flag, require_whole


@dataclass(frozen=True)
class Evolving(Prior):
    """One task that drifts: θ(t + gap) = θ(t) + Normal(0, gap · drift), from θ = mean at first.

    The task labels are the times: numbers, dates (counted in days) or ordered categories (one
    apart). `coef` is smoothed over the whole chain, and unseen times are interpolated or
    forecast (Zhang 2006, 3.2.9).

    Args:
        rank: If given, only so many sources drift, each with unit variance per unit of time:
            θ(t) = basis · s(t) + mean + e.
        reverting: Whether the chain returns to `mean`. It is then stationary, and times a `gap`
            apart have the correlation exp(-gap / timescale).
    """

    rank: int | None = None
    reverting: bool = False

    def __post_init__(self) -> None:
        if self.rank is not None:
            require_whole("rank", self.rank, 1)
        require_flag("reverting", self.reverting)

    def __call__(self, space: Space) -> dist.Distribution:
        mean, drifts = parts.mean(space), not self.reverting
        walk = parts.random_walk(space) if drifts else parts.reverting_walk(space)
        if self.rank is None:
            name = "drift" if drifts else "covariance"
            scale_tril = parts.covariance(space, per_time=drifts, name=name)
            return space.from_standard(parts.LatentStructure(mean, scale_tril, walk, name=None))
        basis = parts.basis(space, self.rank, per_time=drifts)
        noise = parts.covariance(space, "diagonal")
        return space.from_standard(parts.LatentStructure(mean, basis, walk, noise))

    @property
    def reads_time(self) -> bool:
        return True

    def check(self, space: Space) -> None:
        require_terms_for(self.rank, space.num_features)
