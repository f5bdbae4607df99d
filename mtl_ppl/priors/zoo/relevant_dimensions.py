"""Tasks that use the same few features (thesis 3.2.7)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from mtl_ppl.families.expansion import Loadings
from mtl_ppl.kernels.scales import scale_mode
from mtl_ppl.priors.base import ComponentsByPath, Prior, Rng, Values, only
from mtl_ppl.priors.parts.scales import best_along
from mtl_ppl.priors.sites import COEFFICIENT_SD
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart


@dataclass(frozen=True)
class RelevantDimensions(Prior):
    """Each feature matters to all tasks or to none: θₖ[f] ~ Normal(0, relevance[f]).

    This is automatic relevance determination across tasks (Zhang 2006, 3.2.7). The slopes have
    no common mean, so tasks may use a feature in opposite ways; if they use it alike, prefer
    `Noisy("diagonal")`. The intercept scatters around a learned level.
    """

    def __call__(self, space: Space) -> dist.Distribution:
        mean, size = jnp.zeros(space.num_features), space.num_features
        if space.intercept is not None:
            marks = {"linear": True, "hidden": True}
            level = numpyro.sample("level", dist.Normal(0.0, COEFFICIENT_SD), infer=marks)
            mean = mean.at[space.intercept].set(level)
        distribution = dist.HalfNormal(1.0).expand([size]).to_event(1)
        sd = space._variances("relevance", lambda: numpyro.sample("feature_scale", distribution))
        return space.from_standard(dist.Normal(mean, sd).to_event(1))

    def _initial_values(self, space: Space, warm_start: WarmStart, rng: Rng) -> Values:
        return {"feature_scale": warm_start.spread / np.sqrt(space.num_features)}

    def _m_step(
        self, space: Space, values: Values, parts: ComponentsByPath, hyperprior: bool
    ) -> Values:
        stretch, sd = (
            Loadings.of_noise(only(parts)).stretch(),
            values["feature_scale"],
        )

        def along(feature: Array, a: Array) -> Array:
            mask = jax.nn.one_hot(feature, len(sd), dtype=sd.dtype)
            return best_along(stretch, a, mask, sd[feature], hyperprior)

        a = jax.lax.fori_loop(0, len(sd), along, jnp.ones_like(sd))
        scatter = stretch.scatter * a**2 + 1e-100
        return {"feature_scale": scale_mode(scatter, stretch.count, hyperprior)}
