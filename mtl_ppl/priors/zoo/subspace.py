"""Tasks that lie near a linear subspace (thesis 3.2.4)."""

from dataclasses import dataclass
from numbers import Real

import numpy as np
import numpyro
import numpyro.distributions as dist

from mtl_ppl.families.distributions import GeneralisedNormal, LatentStructure
from mtl_ppl.families.elementwise import Elementwise
from mtl_ppl.families.sources import Standard
from mtl_ppl.priors.parts.covariance import Covariance
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.zoo.factored import Factored
from mtl_ppl.support.messages import require_whole


@dataclass(frozen=True)
class Subspace(Factored):
    """Tasks lie near a subspace: θₖ = basis · sₖ + mean + eₖ, with p(s) ∝ exp(-|s / a|^exponent).

    The sources have unit variance, and the noise a diagonal covariance (Zhang 2006, 3.2.4). With
    the exponent 2 this is factor analysis, and only the basis's span is identified. It pays most
    when the terms are many beside the tasks' rows.

    Args:
        rank: The subspace's dimension.
        exponent: 2 gives normal sources and 1 Laplace ones. None learns it, between 0.7 and 4.
    """

    rank: int
    exponent: float | None = 2.0

    def __post_init__(self) -> None:
        require_whole("rank", self.rank, 1)
        exponent = self.exponent
        if not (exponent is None or (isinstance(exponent, Real) and 0 < exponent < np.inf)):
            raise ValueError(f"exponent must be a positive number or None, not {exponent!r}.")

    def __call__(self, space: Space) -> dist.Distribution:
        mean, basis = space._mean(), self._sample_basis(space)
        noise = Covariance(space, "diagonal").sample()
        exponent = self.exponent or numpyro.sample("exponent", dist.Uniform(0.7, 4.0))
        sources = Standard() if self.exponent == 2 else Elementwise(GeneralisedNormal(exponent))
        return space.from_standard(LatentStructure(mean, basis, sources, noise, "sources"))

    @property
    def _gaussian_sources(self) -> bool:
        return self.exponent == 2
