"""Tasks that mix basis tasks, each of which uses few features (thesis 3.2.5 and chapter 5)."""

from dataclasses import dataclass

import numpyro.distributions as dist

from mtl_ppl.data.units import MOST_NARROW
from mtl_ppl.priors import parts
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.space import Space
from mtl_ppl.support.messages import require_whole


@dataclass(frozen=True)
class SparseBasis(Prior):
    """Each basis task uses few features: θₖ = basis · sₖ + mean + eₖ, with a Laplace basis.

    The sources are standard normal (Zhang 2006, 3.2.5). Of all the bases that span the tasks'
    subspace, EM finds the one that is easiest to read, and some of its entries are exactly zero.

    Args:
        rank: The number of basis tasks.
    """

    rank: int

    def __post_init__(self) -> None:
        require_whole("rank", self.rank, 1)

    def __call__(self, space: Space) -> dist.Distribution:
        # Entries of this size would, all together, about explain the response.
        is_wide = space.num_features > MOST_NARROW
        entry = dist.Laplace(0.0, (self.rank * (1 if is_wide else space.num_features)) ** -0.5)
        mean = parts.mean(space)
        basis = parts.basis(space, self.rank, entry, in_slope_units=is_wide)
        noise = parts.covariance(space, "diagonal")
        return space.from_standard(parts.LatentStructure(mean, basis, dist.Normal(), noise))
