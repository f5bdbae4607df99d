"""Tasks that are one task plus Gaussian noise (thesis 3.2.2)."""

from dataclasses import dataclass

import numpyro.distributions as dist

from mtl_ppl.families.expansion import Loadings
from mtl_ppl.priors.base import ComponentsByPath, Prior, Rng, Values, only
from mtl_ppl.priors.parts.covariance import Covariance, CovarianceForm, require_form
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart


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
        mean, factor = space._mean(), Covariance(space, self.covariance).sample()
        return space.from_standard(dist.MultivariateNormal(mean, scale_tril=factor))

    def _initial_values(self, space: Space, warm_start: WarmStart, rng: Rng) -> Values:
        return Covariance(space, self.covariance).initial_values(warm_start.spread)

    def _m_step(
        self, space: Space, values: Values, parts: ComponentsByPath, hyperprior: bool
    ) -> Values:
        loadings = Loadings.of_noise(only(parts))
        return Covariance(space, self.covariance).m_step(values, loadings, hyperprior)
