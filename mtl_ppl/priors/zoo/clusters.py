"""Tasks that fall into groups (thesis 3.2.3 and 7.2.1)."""

from dataclasses import dataclass

import numpyro.distributions as dist

from mtl_ppl.priors import parts
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.parts.covariance_prior import CovarianceForm
from mtl_ppl.priors.parts.covariances import require_form
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.zoo.checks import require_tasks_for
from mtl_ppl.support.messages import require_flag, require_whole


@dataclass(frozen=True)
class Clusters(Prior):
    """Each task is in one of `n` groups: θₖ ~ Σ weights[c] · Normal(mean[c], covariance[c]).

    This is θ = Λ s + e with s an indicator (Zhang 2006, 3.2.3 and 7.2.1). `fit.local` has each
    task's `membership`. EM tries several starts. If the tasks of a group are identical, or the
    number of groups is unknown, see `Duplicated`.

    Args:
        n: The number of clusters. Those that the data do not need end up empty.
        covariance: The form of each cluster's covariance, as in `Noisy`.
        tied: Whether all clusters have the same covariance, which suits small ones.
    """

    n: int
    covariance: CovarianceForm = "full"
    tied: bool = False

    def __post_init__(self) -> None:
        require_whole("n", self.n, 1)
        require_form(self.covariance)
        require_flag("tied", self.tied)

    def __call__(self, space: Space) -> dist.Distribution:
        weights = parts.weights(space, self.n)
        means = parts.mean(space, clusters=self.n)
        scale_tril = parts.covariance(
            space, self.covariance, clusters=None if self.tied else self.n
        )
        clusters = dist.MultivariateNormal(means, scale_tril=scale_tril)
        return space.from_standard(dist.MixtureSameFamily(dist.Categorical(weights), clusters))

    @property
    def has_alike_components(self) -> bool:
        return True

    def check(self, space: Space) -> None:
        require_tasks_for(self.n, space.num_tasks)
