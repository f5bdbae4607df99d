"""Tasks that are one base task plus a part of their own (thesis 3.2.6)."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import numpyro.distributions as dist

from mtl_ppl.priors import parts
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.parts.mean_scale import is_shrunk, shrunk_prior
from mtl_ppl.priors.parts.means import inflation
from mtl_ppl.priors.sites import COEFFICIENT_SD
from mtl_ppl.priors.space import Space
from mtl_ppl.support.messages import require_choice

Tails = Literal["normal", "laplace"]

# Each distribution, given its standard deviation.
_WITH_SD = {
    "normal": lambda sd: dist.Normal(0.0, sd),
    "laplace": lambda sd: dist.Laplace(0.0, sd / 2**0.5),
}


@dataclass(frozen=True)
class SharedComponent(Prior):
    """Each task is a base plus its own part: θₖ = mean + eₖ, with independent entries in both.

    It needs only a few learned scales, so it suits many features (Zhang 2006, 3.2.6). With many
    terms, the base's slopes have the learned standard deviation `mean_scale`. With few, a normal
    base has the wide prior of any mean. A Laplace one's slopes have variance 1 / F in standard
    units, the size at which they would explain the response, or more if they are nearly collinear.

    Args:
        base: The distribution of the base's entries. "laplace" expects most to be near zero.
        own: The distribution of each task's own entries. "laplace" expects a task to depart from
            the base in a few features.
    """

    base: Tails = "normal"
    own: Tails = "normal"

    def __post_init__(self) -> None:
        require_choice("base", self.base, tuple(_WITH_SD))
        require_choice("own", self.own, tuple(_WITH_SD))

    def __call__(self, space: Space) -> dist.Distribution:
        mean = parts.mean(space, self._of_base(space))
        scale_tril = parts.covariance(space, "isotropic")
        if self.own == "normal":
            return space.from_standard(dist.MultivariateNormal(mean, scale_tril=scale_tril))
        own = _WITH_SD[self.own](1.0)
        return space.from_standard(parts.LatentStructure(mean, scale_tril, own, name=None))

    def _of_base(self, space: Space) -> dist.Distribution | None:
        """Return the base's distribution, or None for the default of any mean."""
        if self.base == "normal":
            return None
        if is_shrunk(space):
            return shrunk_prior(space, with_sd=_WITH_SD[self.base])
        is_intercept = np.isin(np.arange(space.num_features), space.intercepts)
        sd = np.where(is_intercept, COEFFICIENT_SD, space.num_features**-0.5)
        return _WITH_SD[self.base](sd * inflation(space))
