"""Tasks that are one task plus Gaussian noise (thesis 3.2.2)."""

from dataclasses import dataclass

import numpyro.distributions as dist

from mtl_ppl.priors import parts
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.parts.covariance_prior import CovarianceForm
from mtl_ppl.priors.parts.covariances import require_form
from mtl_ppl.priors.space import Space


@dataclass(frozen=True)
class Noisy(Prior):
    """Each task is the same task plus noise: θₖ ~ Normal(mean, covariance).

    This is the mixed model of lme4, and the prior to try first (Zhang 2006, 3.2.2). The
    covariance is drawn toward an isotropic one of learned size, so few tasks get nearly that,
    and many get the one that they show.

    Args:
        covariance: "full" learns correlations between coefficients, "diagonal" a variance for
            each, and "isotropic" one variance for the intercept and one for all slopes.
    """

    covariance: CovarianceForm = "full"

    def __post_init__(self) -> None:
        require_form(self.covariance)

    def __call__(self, space: Space) -> dist.Distribution:
        mean = parts.mean(space)
        scale_tril = parts.covariance(space, self.covariance)
        return space.from_standard(dist.MultivariateNormal(mean, scale_tril=scale_tril))
