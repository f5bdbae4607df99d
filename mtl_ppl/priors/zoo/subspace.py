"""Tasks that lie near a linear subspace (thesis 3.2.4)."""

from dataclasses import dataclass
from numbers import Real

import numpy as np
import numpyro
import numpyro.distributions as dist

from mtl_ppl.priors import parts
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.zoo.checks import require_terms_for
from mtl_ppl.support.messages import require_whole


@dataclass(frozen=True)
class Subspace(Prior):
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
        mean = parts.mean(space)
        basis = parts.basis(space, self.rank)
        noise = parts.covariance(space, "diagonal")
        exponent = self.exponent or numpyro.sample("exponent", dist.Uniform(0.7, 4.0))
        sources = dist.Normal() if self.exponent == 2 else parts.GeneralisedNormal(exponent)
        return space.from_standard(parts.LatentStructure(mean, basis, sources, noise))

    def check(self, space: Space) -> None:
        if self.exponent == 2:
            require_terms_for(self.rank, space.num_features)
