"""Tasks that fall into groups (thesis 3.2.3 and 7.2.1)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.transforms import ReshapeTransform

from mtl_ppl.data.columns import Floats
from mtl_ppl.families.expansion import Loadings
from mtl_ppl.families.mixture import over
from mtl_ppl.priors.base import ComponentsByPath, Prior, Rng, Values
from mtl_ppl.priors.parts.covariance import SITES, Covariance, CovarianceForm, require_form
from mtl_ppl.priors.parts.weights import best_weights, even_weights, sample_weights
from mtl_ppl.priors.sites import COEFFICIENT_SD
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.support.messages import counted, require_flag, require_whole

# Of a cluster's intercept around the clusters' centre, in standard units.
INTERCEPT_SD = 2.5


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
        weights = sample_weights(space, self.n)
        means = space._mean(self._law_of_means(space))
        factors = Covariance(space, self.covariance).sample(batch=self._batch)
        clusters = dist.MultivariateNormal(means, scale_tril=factors)
        return space.from_standard(dist.MixtureSameFamily(dist.Categorical(weights), clusters))

    def _law_of_means(self, space: Space) -> dist.Distribution:
        """Each is as wide as `Noisy`'s, but they scatter around one centre, which is left out.

        Otherwise a small cluster would fit its rare features to noise. Slopes of 1 / √F would
        explain the whole response, and the clusters' may differ from the centre's by twice that.
        """
        size = space.num_features
        own = np.where(np.arange(size) == space.intercept, INTERCEPT_SD, 2 / np.sqrt(size))
        return scattered_means(self.n, own, COEFFICIENT_SD)

    @property
    def _batch(self) -> tuple[int, ...]:
        return () if self.tied else (self.n,)

    def check(self, space: Space) -> None:
        require_tasks_for(self.n, space.num_tasks)

    def _initial_values(self, space: Space, warm_start: WarmStart, rng: Rng) -> Values:
        one = Covariance(space, self.covariance).initial_values(warm_start.spread)
        each = {name: np.broadcast_to(x, self._batch + np.shape(x)) for name, x in one.items()}
        return each | even_weights(self.n)

    def _closed_forms(self, names: Sequence[str]) -> list[Sequence[str]]:
        return [[name for name in names if name in SITES], ["weights"]]

    def _m_step(
        self, space: Space, values: Values, parts: ComponentsByPath, hyperprior: bool
    ) -> Values:
        (part,), covariance = parts.values(), Covariance(space, self.covariance)
        loadings = over(Loadings.of_noise, part)
        if self.tied:
            update = covariance.m_step(values, loadings.pooled(), hyperprior)
        else:
            own = {name: values[name] for name in SITES if name in values}
            update = over(partial(covariance.m_step, hyperprior=hyperprior), own, loadings)
        return update | best_weights(values, loadings.count, hyperprior)


def scattered_means(number: int, own: Floats, total: Floats | float) -> dist.Distribution:
    """Return the law of means with standard deviations `total`, and `own` around their centre."""
    centre = np.tile(np.diag(np.sqrt(total**2 - own**2)), (number, 1))
    variances = np.tile(own**2, number)
    flat = dist.LowRankMultivariateNormal(np.zeros_like(variances), centre, variances)
    return dist.TransformedDistribution(flat, ReshapeTransform((number, len(own)), flat.shape()))


def require_tasks_for(number: int, num_tasks: int) -> None:
    if number > num_tasks:
        raise ValueError(
            f"{number} clusters are more than the {counted(num_tasks, 'task')}. Ask for "
            "fewer, or let Duplicated() find their number."
        )
