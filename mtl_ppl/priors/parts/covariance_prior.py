"""The default prior of a covariance between tasks, D Σ₀ D, and its M-step.

D holds one learned scale for the intercept and one for the slopes. The shape Σ₀ is drawn toward the
identity by a prior with heavy tails. So weak data give a nearly isotropic covariance, and clear
data can still put a variance near zero or a correlation near one.

Values are keyed here by the sites' plain names, without any prefix.
"""

from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Bars
from mtl_ppl.data.units import MOST_NARROW
from mtl_ppl.families.expansion import Loadings, Stretch, refit_factor
from mtl_ppl.priors.parts.covariance_blocks import BlockShapePrior
from mtl_ppl.priors.parts.covariance_shape import ShapePrior
from mtl_ppl.priors.parts.covariance_step import improved_factor
from mtl_ppl.priors.parts.ratio_prior import RatioLaw, RatioPrior
from mtl_ppl.priors.parts.scale_prior import ScalePrior
from mtl_ppl.priors.parts.scale_steps import Laws, Scales, stretch_each
from mtl_ppl.support.concurrency import cached_property
from mtl_ppl.support.types import AnyArray, Values

CovarianceForm = Literal["full", "diagonal", "isotropic"]

SHAPE = "covariance_shape"
# Of a diagonal covariance of many terms. The data say little of most, so their df is not learned.
# This value serves text, where a few words carry each task, and does little harm to dense features.
# Beside free correlations it would overfit, so a full covariance always learns its df.
VARIANCE_DF = 2.0
# Under maximum likelihood a variance may vanish, and its scale is then kept above this.
_LEAST_SCALE = 1e-60


@dataclass(frozen=True)
class CovariancePrior:
    asked: CovarianceForm
    num_features: int
    intercepts: tuple[int, ...]
    intercept_sd: float | None  # if the intercept's scale is not learned
    bars: Bars = ()  # the blocks of a full covariance, if it has several

    @cached_property
    def scales(self) -> Scales:
        return Scales.of(self.num_features, self.intercepts, self.intercept_sd)

    @property
    def form(self) -> CovarianceForm:
        """The simplest form that can express the same covariances."""
        size = self.num_features
        if len(self.scales.masks) == size and (self.asked == "diagonal" or size == 1):
            return "isotropic"
        return self.asked

    @property
    def names(self) -> tuple[str, ...]:
        scales = tuple(self.scales.masks)
        return scales if self.form == "isotropic" else (*scales, SHAPE)

    def ratio_law(self, df: AnyArray | None = None) -> RatioLaw:
        """Return the law of the terms' standard deviations over their scales, given any df."""
        if df is None and (self.num_features <= MOST_NARROW or self.asked == "full"):
            return RatioLaw.learned(self.scales.alone)
        return RatioLaw(self.scales.alone, np.array([VARIANCE_DF]) if df is None else df[None])

    def distributions(
        self, batch: tuple[int, ...], slope_unit: AnyArray, df: AnyArray | None
    ) -> dict[str, dist.Distribution]:
        """Return the prior of each site, for so many covariances."""
        laws = self.scales.laws(slope_unit)
        priors: dict[str, dist.Distribution] = {name: ScalePrior(laws[name]) for name in laws}
        if self.form == "full":
            law = self.ratio_law(df)
            priors[SHAPE] = BlockShapePrior(law, self.bars) if self.bars else ShapePrior(law)
        elif self.form == "diagonal":
            priors[SHAPE] = RatioPrior(self.ratio_law(df))
        return {name: own.expand(batch).to_event(len(batch)) for name, own in priors.items()}

    def deviations(self, values: Values) -> Any:
        """Return the standard deviations of a form that is not full, without making its matrix."""
        D = self.scales.per_feature(values)
        return D * values[SHAPE] if self.form == "diagonal" else D

    def factor(self, values: Values) -> Array:
        """Return the Cholesky factor, in NumPy if the values are. They may have leading axes."""
        if self.form == "full":
            return self.scales.per_feature(values)[..., None] * values[SHAPE]
        sd = self.deviations(values)
        return sd[..., None] * sd.__array_namespace__().eye(self.num_features)

    def sites_of(self, factor: Floats, fixed: Values) -> Values:
        """Return the likeliest sites that give one Cholesky factor, given any that are fixed."""
        scales = self.scales
        if self.form == "isotropic" or SHAPE in fixed:
            shape = np.asarray(fixed.get(SHAPE, 1.0))
            D = np.diagonal(factor) / (np.diagonal(shape) if shape.ndim == 2 else shape)
            return {name: D[mask.argmax()] for name, mask in scales.masks.items()} | fixed
        values = self.scales_of(np.linalg.norm(factor, axis=1)) | fixed
        shape = factor / scales.per_feature(values)[:, None]
        return values | {SHAPE: shape if self.form == "full" else np.diagonal(shape)}

    def scales_of(self, sd: Floats) -> Values:
        """Return the likeliest scales, given the terms' standard deviations."""
        # The slopes' unit differs from 1 only with many of them, and they then outweigh its prior.
        laws = self.scales.laws(slope_unit=1.0)
        return self.scales.likeliest(np.maximum(sd, _LEAST_SCALE), laws, self.ratio_law())

    def initial_values(self, spread: Floats) -> Values:
        values, relative = self.scales.initial_values(spread), self.scales.relative(spread)
        if self.form != "isotropic":
            values[SHAPE] = np.diag(relative) if self.form == "full" else relative
        return values

    def m_step(
        self, values: Values, loadings: Loadings, hyperprior: bool, slope_unit: AnyArray
    ) -> Values:
        """Return better values of one covariance's sites."""
        laws = self.scales.laws(slope_unit) if hyperprior else None
        if self.form == "isotropic":
            return self.scales.m_step(values, loadings.stretch(), laws)
        if laws is None:
            return values | {SHAPE: self._likelier_shape(values, loadings)}
        if self.form == "diagonal":
            return self._diagonal_step(values, loadings.stretch(), laws)
        return self._full_step(values, loadings, laws)

    def _likelier_shape(self, values: Values, loadings: Loadings) -> Array:
        """Without its prior, D is redundant and stays where it started."""
        D = self.scales.per_feature(values)
        if self.form == "full":
            return refit_factor(loadings) / D[:, None]
        stretch = loadings.stretch()
        return jnp.sqrt(stretch.scatter / stretch.count) * jnp.abs(stretch.best()) / D + 1e-50

    def _diagonal_step(self, values: Values, stretch: Stretch, laws: Laws) -> Values:
        """Improve D and Σ₀ given the sources, then Σ₀ given the deviations, then D given Σ."""
        scales, law = self.scales, self.ratio_law().touching(values[SHAPE])
        of_scales = scales.best_stretch(values, stretch, laws)
        a = stretch_each(stretch, of_scales, values[SHAPE], law)
        D, shape = of_scales * scales.per_feature(values), a / of_scales * values[SHAPE]
        sd = D * law.improved(shape, stretch.scatter * (a / D) ** 2, stretch.count)
        values = {name: D[mask.argmax()] for name, mask in scales.masks.items()}
        values = scales.moved(values, scales.bound(values, sd, laws, self.ratio_law()), 0 * sd)
        return values | {SHAPE: sd / scales.per_feature(values)}

    def _full_step(self, values: Values, loadings: Loadings, laws: Laws) -> Values:
        scales, sd = self.scales, jnp.linalg.norm(loadings.factor, axis=1)
        of_sds = scales.bound(values, sd, laws, self.ratio_law())
        factor = improved_factor(loadings, of_sds)
        values = scales.moved(values, of_sds, jnp.log(jnp.linalg.norm(factor, axis=1) / sd))
        return values | {SHAPE: factor / scales.per_feature(values)[:, None]}
