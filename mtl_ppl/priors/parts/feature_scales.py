"""A standard deviation between tasks for each term, with no pooling among the terms."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from mtl_ppl.families.slots import Placement, Role
from mtl_ppl.kernels.scales import scale_mode
from mtl_ppl.priors.part import ComponentsByPath, MStep, Part
from mtl_ppl.priors.parts.factor import first_spread, pooled_loadings, scales_sources
from mtl_ppl.priors.parts.scale_steps import best_along
from mtl_ppl.priors.sites import Quantity, full_name, parameter_name
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.support.types import Values

_SITE = "feature_scale"


def scales(space: Space, *, name: str = "variance") -> Array:
    """Sample a standard deviation between tasks for each varying term, each HalfNormal(1).

    It is the `scale` of an elementwise distribution, such as `dist.Normal` or `dist.StudentT`.
    Unlike a diagonal `covariance`, it lets one term's variance go to zero whatever the others do.

    Args:
        space: The prior's argument.
        name: The name of the squares in `fit.shared` and in `priors=`. An intercept's is the
            variance of the prediction where the columns are at their centres.
    """
    sites, gain = space._sites, space._units.gain
    site = sites.ingredient_prefix(name, [_SITE]) + _SITE
    quantity = Quantity(
        dims=("feature",),
        shape=gain.shape,
        support=constraints.independent(constraints.nonnegative, 1),
        to_data=lambda sd: (sd * gain) ** 2,
        to_standard=lambda variance: jnp.sqrt(variance) / gain,
    )
    value = sites.quantity(
        name,
        quantity,
        lambda: numpyro.sample(site, dist.HalfNormal(1.0).expand(gain.shape).to_event(1)),
    )
    sites.parts[FeatureScales(full_name(site), parameter_name(full_name(name)))] = value
    return value


@dataclass(frozen=True)
class FeatureScales(Part):
    site: str
    parameter: str

    @property
    def sites(self) -> tuple[str, ...]:
        return (self.site,)

    def start(
        self, placement: Placement, warm_start: WarmStart, rng: np.random.Generator | None
    ) -> Values:
        spread = first_spread(placement, warm_start)
        return {self.site: spread / np.sqrt(len(spread))}

    def has_closed_form(self, placement: Placement) -> bool:
        if placement.role is Role.SOURCE_SCALES:
            return scales_sources(placement)
        return placement.role is Role.NOISE_SCALES

    def m_step(
        self, values: Values, components: ComponentsByPath, placement: Placement, hyperprior: bool
    ) -> MStep:
        stretch, sd = pooled_loadings(components, placement).stretch(), values[self.site]

        def along(feature: Array, factors: Array) -> Array:
            mask = jax.nn.one_hot(feature, len(sd), dtype=sd.dtype)
            return best_along(stretch, factors, mask, sd[feature], hyperprior)

        factors = jax.lax.fori_loop(0, len(sd), along, jnp.ones_like(sd))
        scatter = stretch.scatter * factors**2 + 1e-100
        return MStep({self.site: scale_mode(scatter, stretch.count, hyperprior)}, components)

    def to_parameters(self, values: Values) -> Values:
        return {self.parameter: values[self.site]}

    def to_sites(self, known: Values) -> Values:
        return {self.site: known[self.parameter]}
