"""Tasks that share nothing but the strength of their regularisation (thesis 3.2.1)."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpyro.distributions as dist

from mtl_ppl.priors import parts
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.space import Space

# Wide enough to leave each task's level to its own rows, yet finite if its labels all agree.
INTERCEPT_SD = 2.5


@dataclass(frozen=True)
class Independent(Prior):
    """Unrelated tasks: each slope ~ Normal(0, slope_scale), and a wide prior on the intercept.

    This is a ridge regression per task with one learned penalty (Zhang 2006, 3.2.1), the
    baseline that sharing has to beat. `Pooled` is the other.
    """

    @property
    def learns_slopes(self) -> bool:
        return False

    @property
    def intercept_sd(self) -> float:
        return INTERCEPT_SD

    def __call__(self, space: Space) -> dist.Distribution:
        zero = jnp.zeros(space.num_features)
        scale_tril = parts.covariance(space, "isotropic", intercept_sd=INTERCEPT_SD)
        return space.from_standard(dist.MultivariateNormal(zero, scale_tril=scale_tril))
