"""A standard deviation between tasks for each term."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro.distributions import constraints

from mtl_ppl.data.units import MOST_NARROW
from mtl_ppl.families.slots import Placement, Role
from mtl_ppl.priors.part import SLOPE_UNIT, ComponentsByPath, MStep, Part
from mtl_ppl.priors.parts.covariance_prior import SHAPE, CovariancePrior
from mtl_ppl.priors.parts.covariances import given_variance_df
from mtl_ppl.priors.parts.factor import first_spread, pooled_loadings, scales_sources
from mtl_ppl.priors.parts.scale_prior import ScaleLaw, ScalePrior
from mtl_ppl.priors.parts.scale_steps import stretch_each
from mtl_ppl.priors.sites import Quantity, full_name, parameter_name
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.support.types import AnyArray, Values

_SITE = "feature_scale"


def scales(space: Space, *, name: str = "variance") -> Array:
    """Sample a standard deviation between tasks for each varying term.

    It is the `scale` of an elementwise distribution, such as `dist.Normal` or `dist.StudentT`.
    Up to 100 terms have independent priors. More are drawn toward a learned `slope_scale`, as in a
    diagonal `covariance`, because the data then say little of most of them.

    Args:
        space: The prior's argument.
        name: The name of the squares in `fit.shared` and in `priors=`. An intercept's is the
            variance of the prediction where the columns are at their centres.
    """
    sites, gain = space._sites, space._units.gain
    pooled = None
    if space.num_features > MOST_NARROW:
        pooled = CovariancePrior("diagonal", space.num_features, space.intercepts, None)
    prefix = sites.ingredient_prefix(name, [*(pooled.scales.masks if pooled else ()), _SITE])
    df = given_variance_df(space, prefix) if pooled else None

    def sample() -> Array:
        law = ScaleLaw(np.ones(gain.shape))
        if pooled:
            laws = pooled.scales.laws(space.slope_unit)
            values = {site: numpyro.sample(prefix + site, ScalePrior(laws[site])) for site in laws}
            of_ratios = pooled.ratio_law(df)
            (only_df,) = of_ratios.dfs
            law = of_ratios.given(only_df)._replace(unit=pooled.scales.per_feature(values))
        return numpyro.sample(prefix + _SITE, ScalePrior(law).to_event(1))

    quantity = Quantity(
        dims=("feature",),
        shape=gain.shape,
        support=constraints.independent(constraints.nonnegative, 1),
        to_data=lambda sd: (sd * gain) ** 2,
        to_standard=lambda variance: jnp.sqrt(variance) / gain,
    )
    value = sites.quantity(name, quantity, sample)
    part = FeatureScales(
        prefix=full_name(name).removesuffix(name) + prefix,
        parameter=parameter_name(full_name(name)),
        pooled=pooled,
        has_default_df=df is None,
    )
    sites.parts[part] = value
    return value


@dataclass(frozen=True)
class FeatureScales(Part):
    prefix: str  # of its sites' names
    parameter: str
    pooled: CovariancePrior | None  # the same prior as a diagonal covariance's, if terms are many
    has_default_df: bool

    @property
    def site(self) -> str:
        return self.prefix + _SITE

    @property
    def _scale_names(self) -> tuple[str, ...]:
        return tuple(self.pooled.scales.masks) if self.pooled else ()

    @property
    def sites(self) -> tuple[str, ...]:
        return (*(self.prefix + name for name in self._scale_names), self.site)

    def _with_scales(self, sd: AnyArray, scales: Values) -> Values:
        return {self.prefix + name: scales[name] for name in self._scale_names} | {self.site: sd}

    def deviations(self, values: Values) -> Array:
        return values[self.site]

    def start(
        self, placement: Placement, warm_start: WarmStart, rng: np.random.Generator | None
    ) -> Values:
        spread = first_spread(placement, warm_start)
        if self.pooled is None:
            return {self.site: spread / np.sqrt(len(spread))}
        values = self.pooled.initial_values(spread)
        return self._with_scales(self.pooled.deviations(values), values)

    def has_closed_form(self, placement: Placement) -> bool:
        if placement.role is Role.SOURCE_SCALES:
            return self.has_default_df and scales_sources(placement)
        return self.has_default_df and placement.role is Role.NOISE_SCALES

    def m_step(
        self, values: Values, components: ComponentsByPath, placement: Placement, hyperprior: bool
    ) -> MStep:
        loadings, sd = pooled_loadings(components, placement), values[self.site]
        if self.pooled:
            own = {name: values[self.prefix + name] for name in self._scale_names}
            own[SHAPE] = sd / self.pooled.scales.per_feature(own)
            own = self.pooled.m_step(own, loadings, hyperprior, values[SLOPE_UNIT])
            return MStep(self._with_scales(self.pooled.deviations(own), own), components)
        stretch, law = loadings.stretch(), ScaleLaw() if hyperprior else None
        a = stretch_each(stretch, jnp.ones_like(sd), sd, law)
        scatter, count = stretch.scatter * a**2 + 1e-100, stretch.count
        sd = law.improved(a * sd, scatter, count) if law else jnp.sqrt(scatter / count)
        return MStep({self.site: sd}, components)

    def to_parameters(self, values: Values) -> Values:
        return {self.parameter: values[self.site]}

    def to_sites(self, known: Values) -> Values:
        sd = known[self.parameter]
        values = self._with_scales(sd, self.pooled.scales_of(sd) if self.pooled else {})
        return {name: known.get(name, value) for name, value in values.items()}
