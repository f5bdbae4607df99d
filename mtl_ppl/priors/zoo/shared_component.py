"""Tasks that are one base task plus a part of their own (thesis 3.2.6)."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import numpyro.distributions as dist

from mtl_ppl.families.distributions import LatentStructure
from mtl_ppl.families.elementwise import Elementwise
from mtl_ppl.families.expansion import Loadings
from mtl_ppl.priors.base import ComponentsByPath, Prior, Rng, Values, only
from mtl_ppl.priors.parts.covariance import Covariance
from mtl_ppl.priors.sites import COEFFICIENT_SD
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.support.messages import require_choice

LawName = Literal["normal", "laplace"]

# Each law at a standard deviation.
_LAWS = {
    "normal": lambda sd: dist.Normal(0.0, sd),
    "laplace": lambda sd: dist.Laplace(0.0, sd / 2**0.5),
}


@dataclass(frozen=True)
class SharedComponent(Prior):
    """Each task is a base plus its own part: θₖ = mean + eₖ, with independent entries in both.

    It needs only two learned scales, so it suits many features (Zhang 2006, 3.2.6). In standard
    units the base's slopes have variance 1 / F, the size at which they would explain the response.

    Args:
        base: The law of the base's entries. "laplace" expects most of them to be near zero.
        own: The law of each task's own entries. "laplace" expects a task to depart from the base
            in a few features.
    """

    base: LawName = "normal"
    own: LawName = "normal"

    def __post_init__(self) -> None:
        require_choice("base", self.base, tuple(_LAWS))
        require_choice("own", self.own, tuple(_LAWS))

    def __call__(self, space: Space) -> dist.Distribution:
        is_intercept = np.arange(space.num_features) == space.intercept
        mean = space._mean(
            _LAWS[self.base](np.where(is_intercept, COEFFICIENT_SD, space.num_features**-0.5))
        )
        factor = Covariance(space, "isotropic").sample()
        if self.own == "normal":
            return space.from_standard(dist.MultivariateNormal(mean, scale_tril=factor))
        return space.from_standard(LatentStructure(mean, factor, Elementwise(_LAWS[self.own](1.0))))

    def _initial_values(self, space: Space, warm_start: WarmStart, rng: Rng) -> Values:
        return Covariance(space, "isotropic").initial_values(warm_start.spread)

    def _m_step(
        self, space: Space, values: Values, parts: ComponentsByPath, hyperprior: bool
    ) -> Values:
        loadings = Loadings.of_noise if self.own == "normal" else Loadings.of_sources
        return Covariance(space, "isotropic").m_step(values, loadings(only(parts)), hyperprior)
