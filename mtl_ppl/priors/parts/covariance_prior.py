"""The default prior of a covariance between tasks, D Σ₀ D, and its M-step.

D holds one learned scale for the intercept and one for the slopes. The shape Σ₀ is drawn toward
the identity as if by ν extra tasks, so few tasks get a nearly isotropic covariance and many get
the one that they show.

Values are keyed here by the sites' plain names, without any prefix.
"""

from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import PowerTransform
from scipy import linalg

from mtl_ppl.data.columns import Floats
from mtl_ppl.families.expansion import FactorPrior, Loadings, refit_factor
from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.linalg import diagonal
from mtl_ppl.priors.parts.covariance_shape import ShapeCholesky
from mtl_ppl.priors.parts.scale_steps import Scales
from mtl_ppl.support.types import Values

CovarianceForm = Literal["full", "diagonal", "isotropic"]

_SHAPE = "covariance_shape"
# Under maximum likelihood a variance may vanish, and its scale is then kept above this.
_LEAST_SCALE = 1e-60


@dataclass(frozen=True)
class CovariancePrior:
    asked: CovarianceForm
    num_features: int
    intercept: int | None
    intercept_sd: float | None  # if the intercept's scale is not learned

    @property
    def _scales(self) -> Scales:
        return Scales.of(self.num_features, self.intercept, self.intercept_sd)

    @property
    def form(self) -> CovarianceForm:
        """The simplest form that can express the same covariances."""
        size = self.num_features
        if len(self._scales.masks) == size and (self.asked == "diagonal" or size == 1):
            return "isotropic"
        return self.asked

    @property
    def _strength(self) -> float:
        """ν = 2d + 3, where d is the size of the inverse Wishart matrix: all the terms, or one."""
        return 3.0 + 2 * (self.num_features if self.asked == "full" else 1)

    @property
    def names(self) -> tuple[str, ...]:
        scales = tuple(self._scales.masks)
        return scales if self.form == "isotropic" else (*scales, _SHAPE)

    def distributions(self, batch: tuple[int, ...]) -> dict[str, dist.Distribution]:
        """Return the prior of each site, for so many covariances."""
        size, nu = self.num_features, self._strength
        scale = dist.HalfNormal(1.0).expand(batch).to_event(len(batch))
        priors = dict.fromkeys(self._scales.masks, scale)
        if self.form == "full":
            priors[_SHAPE] = ShapeCholesky(nu, nu, size).expand(batch).to_event(len(batch))
        elif self.form == "diagonal":
            precision = dist.Gamma(nu / 2, nu / 2).expand([*batch, size]).to_event(len(batch) + 1)
            priors[_SHAPE] = dist.TransformedDistribution(precision, PowerTransform(-0.5))
        return priors

    def factor(self, values: Values) -> Array:
        """Return the Cholesky factor, in NumPy if the values are. They may have leading axes."""
        D = self._scales.per_feature(values)
        if self.form == "full":
            return D[..., None] * values[_SHAPE]
        if self.form == "diagonal":
            D = D * values[_SHAPE]
        return D[..., None] * np.eye(self.num_features)

    def sites_of(self, factor: Floats, fixed: Values) -> Values:
        """Return the likeliest sites that give one Cholesky factor, given any that are fixed."""
        scales, size = self._scales, self.num_features
        if self.form == "isotropic" or _SHAPE in fixed:
            shape = np.asarray(fixed.get(_SHAPE, 1.0))
            D = np.diagonal(factor) / (np.diagonal(shape) if shape.ndim == 2 else shape)
            return {name: D[mask.argmax()] for name, mask in scales.masks.items()} | fixed
        floor = np.diag(np.maximum(_LEAST_SCALE - np.diagonal(factor), 0))
        with np.errstate(over="ignore"):
            inverse = linalg.solve_triangular(factor + floor, np.eye(size), lower=True)
            precision = np.minimum((inverse**2).sum(axis=0), _LEAST_SCALE**-2)
        values = scales.fit_to_precision(precision, self._strength) | fixed
        shape = factor / scales.per_feature(values)[:, None]
        return values | {_SHAPE: shape if self.form == "full" else np.diagonal(shape)}

    def initial_values(self, spread: Floats) -> Values:
        values, relative = self._scales.initial_values(spread), self._scales.relative(spread)
        if self.form != "isotropic":
            values[_SHAPE] = np.diag(relative) if self.form == "full" else relative
        return values

    def m_step(self, values: Values, loadings: Loadings, hyperprior: bool) -> Values:
        """Return better values of one covariance's sites."""
        scales, form = self._scales, self.form
        stretch, L = loadings.stretch(), loadings.factor
        if form == "isotropic":
            return scales.m_step(values, stretch, hyperprior)

        D, count = scales.per_feature(values), stretch.count
        if not hyperprior:
            # Without its prior, D is redundant and stays where it started.
            if form == "full":
                return values | {_SHAPE: refit_factor(loadings, L) / D[:, None]}
            return values | {
                _SHAPE: jnp.sqrt(stretch.scatter / count) * jnp.abs(stretch.best()) / D + 1e-50
            }

        # Conditional maxima in turn: D and then L given the sources, Σ₀ given D, and D given Σ.
        nu, a = self._strength, scales.best_stretch(values, stretch, hyperprior)
        D, L = a * D, a[:, None] * L
        if form == "full":
            root = refit_factor(loadings, L, _shape_prior(nu, D, L))
            scatter = count * root @ root.T
        else:
            scatter = jnp.diag(stretch.scatter * a**2)
        cov = (nu * jnp.diag(D**2) + scatter) / (nu + count)
        values = scales.fit_to_precision(diagonal(lapack.inverse(cov)), nu)
        shape = lapack.cholesky(cov) / scales.per_feature(values)[:, None]
        return values | {_SHAPE: shape if form == "full" else diagonal(shape)}


def _shape_prior(nu: float, D: Array, L: Array) -> FactorPrior:
    """Return the shape's log prior as a function of any factor of Σ, for steps near L."""

    def log_density(factor: Array) -> Array:
        shape = factor / D[:, None]
        return -nu * (lapack.log_determinant(shape) + (lapack.inverse(shape) ** 2).sum() / 2)

    inverse = lapack.inverse(L)
    return FactorPrior(log_density, 2 * nu * inverse.T @ inverse)
