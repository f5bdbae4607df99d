"""Tasks that repeat one another: a Dirichlet process (thesis 3.2.8)."""

from dataclasses import KW_ONLY, dataclass, field

import numpyro.distributions as dist

from mtl_ppl.priors import parts
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.zoo.checks import require_terms_for
from mtl_ppl.support.messages import require_whole


@dataclass(frozen=True)
class Duplicated(Prior):
    """Each task repeats one of an unknown number of distinct ones: θₖ ~ Σ weights[c] · δ(atoms[c]).

    This is a Dirichlet process by stick breaking (Zhang 2006, 3.2.8). The atoms are normal
    around `mean`, and the `concentration` is learned. `fit.local` has each task's `membership`.
    If similar tasks are not identical, give a rank, or see `Clusters`.

    Args:
        rank: If given, the process is on so many sources, and tasks differ by noise too:
            θₖ = basis · sₖ + mean + eₖ.
        truncation: The number of sticks to begin with. It doubles while the last is in use.
    """

    rank: int | None = None
    _: KW_ONLY
    truncation: int = field(default=16, repr=False)

    def __post_init__(self) -> None:
        if self.rank is not None:
            require_whole("rank", self.rank, 1)
        require_whole("truncation", self.truncation, 2)

    def __call__(self, space: Space) -> dist.Distribution:
        mean = parts.mean(space)
        spread = parts.covariance(space, "diagonal")
        if self.rank is None:
            basis, noise = spread, None
        else:
            basis, noise = parts.basis(space, self.rank), spread
        process = parts.dirichlet_process(space, mean, basis, noise, truncation=self.truncation)
        return space.from_standard(process)

    def check(self, space: Space) -> None:
        require_terms_for(self.rank, space.num_features)
