"""Tasks that each mix a few of many basis tasks (thesis 3.2.5 and chapter 5)."""

from dataclasses import dataclass

import numpyro.distributions as dist

from mtl_ppl.priors import parts
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.space import Space
from mtl_ppl.support.messages import require_whole


@dataclass(frozen=True)
class SparseSources(Prior):
    """Each task uses few of the basis tasks: θₖ = basis · sₖ + mean + eₖ, with Laplace sₖ.

    This is the thesis's latent independent component analysis (Zhang 2006, 3.2.5). Unlike
    `Subspace`, it identifies the basis tasks themselves, up to order and sign.

    Args:
        rank: The number of basis tasks, which may be more than the varying terms.
    """

    rank: int

    def __post_init__(self) -> None:
        require_whole("rank", self.rank, 1)

    def __call__(self, space: Space) -> dist.Distribution:
        mean = parts.mean(space)
        basis = parts.basis(space, self.rank)
        noise = parts.covariance(space, "diagonal")
        sources = dist.Laplace(0.0, 0.5**0.5)  # of unit variance
        return space.from_standard(parts.LatentStructure(mean, basis, sources, noise))
