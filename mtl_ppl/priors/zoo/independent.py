"""Tasks that share nothing but the strength of their regularisation (thesis 3.2.1)."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpyro.distributions as dist

from mtl_ppl.families.expansion import Loadings
from mtl_ppl.priors.base import ComponentsByPath, Prior, Rng, Values, only
from mtl_ppl.priors.parts.scales import Scales
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart

# Wide enough to leave each task's level to its own rows, yet finite if its labels all agree.
INTERCEPT_SD = 2.5


@dataclass(frozen=True)
class Independent(Prior):
    """Unrelated tasks: each slope ~ Normal(0, slope_scale), and a wide prior on the intercept.

    This is a ridge regression per task with one learned penalty (Zhang 2006, 3.2.1), the
    baseline that sharing has to beat. `Pooled` is the other.
    """

    def __call__(self, space: Space) -> dist.Distribution:
        scales = Scales.of(space, with_intercept=False)
        factor = space._factor(lambda: jnp.diag(scales.per_feature(scales.sample(), INTERCEPT_SD)))
        zero = jnp.zeros(space.num_features)
        return space.from_standard(dist.MultivariateNormal(zero, scale_tril=factor))

    @property
    def has_fixed_scale(self) -> bool:
        return True

    def _initial_values(self, space: Space, warm_start: WarmStart, rng: Rng) -> Values:
        return Scales.of(space, with_intercept=False).initial_values(warm_start.spread)

    def _m_step(
        self, space: Space, values: Values, parts: ComponentsByPath, hyperprior: bool
    ) -> Values:
        stretch = Loadings.of_noise(only(parts)).stretch()
        return Scales.of(space, with_intercept=False).m_step(values, stretch, hyperprior)
