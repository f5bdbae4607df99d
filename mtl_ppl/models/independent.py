"""Tasks that share nothing but the strength of their regularisation (thesis 3.2.1)."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpyro.distributions as dist

from mtl_ppl.data.columns import Floats
from mtl_ppl.families.expansion import Stretch
from mtl_ppl.families.gaussian import TaskPosterior
from mtl_ppl.kernels.potential import Potential
from mtl_ppl.models.scales import Scales
from mtl_ppl.prior import Prior, Values
from mtl_ppl.space import Space

# Wide enough to leave each task's level to its own rows, yet finite if its labels all agree.
_INTERCEPT_SD = 2.5


@dataclass(frozen=True)
class Independent(Prior):
    """Unrelated tasks: each slope ~ Normal(0, slope_scale), and a wide prior on the intercept.

    This is a ridge regression per task with one learned penalty (Zhang 2006, 3.2.1), the
    baseline that sharing has to beat. `Pooled` is the other.
    """

    has_fixed_scale = True

    def __call__(self, space: Space) -> dist.Distribution:
        scales = Scales.of(space, with_intercept=False)
        factor = space.shared_factor(
            "covariance", lambda: jnp.diag(scales.per_feature(scales.sample(), _INTERCEPT_SD))
        )
        zero = jnp.zeros(space.num_features)
        return space.from_standard(dist.MultivariateNormal(zero, scale_tril=factor))

    def initial_values(self, space: Space, spread: Floats) -> Values:
        return Scales.of(space, with_intercept=False).initial_values(spread)

    def m_step(
        self,
        space: Space,
        values: Values,
        posterior: TaskPosterior,
        potential: Potential,
        hyperprior: bool,
    ) -> Values:
        scales = Scales.of(space, with_intercept=False)
        return scales.m_step(values, Stretch.of(posterior, potential), space.num_tasks, hyperprior)
