"""The default law of a covariance between tasks, D Σ₀ D, and its M-step.

D holds one learned scale for the intercept and one for the slopes. The shape Σ₀ is drawn toward
the identity as if by ν extra tasks, so few tasks get a nearly isotropic covariance and many get
the one that they show.
"""

from dataclasses import dataclass
from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import PowerTransform

from mtl_ppl.data.columns import Floats
from mtl_ppl.families.expansion import FactorPrior, Loadings, refit_factor
from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.linalg import diagonal, from_diagonal
from mtl_ppl.priors.base import Values
from mtl_ppl.priors.parts.covariance_shape import ShapeCholesky
from mtl_ppl.priors.parts.scales import Scales
from mtl_ppl.priors.space import Space
from mtl_ppl.support.messages import require_choice

CovarianceForm = Literal["full", "diagonal", "isotropic"]

SITES = ("intercept_scale", "slope_scale", "covariance_shape")


def require_form(form: CovarianceForm) -> None:
    require_choice("covariance", form, get_args(CovarianceForm))


@dataclass(frozen=True)
class Covariance:
    space: Space
    asked: CovarianceForm

    @property
    def _scales(self) -> Scales:
        return Scales.of(self.space)

    @property
    def _form(self) -> CovarianceForm:
        """The simplest form that can express the same covariances."""
        size = self.space.num_features
        if len(self._scales.masks) == size and (self.asked == "diagonal" or size == 1):
            return "isotropic"
        return self.asked

    @property
    def _strength(self) -> float:
        """ν = 2d + 3, where d is the size of the inverse Wishart's blocks."""
        return 3.0 + 2 * (self.space.num_features if self.asked == "full" else 1)

    def sample(
        self, name: str = "covariance", batch: tuple[int, ...] = (), per: Array | float = 1.0
    ) -> Array:
        """Return the Cholesky factor in standard units, or a batch of them."""
        return self.space._factor(lambda: self._sample_factor(batch), name, batch, per)

    def _sample_factor(self, batch: tuple[int, ...]) -> Array:
        size, nu = self.space.num_features, self._strength
        D = self._scales.per_feature(self._scales.sample(batch))
        match self._form:
            case "full":
                distribution = ShapeCholesky(nu, nu, size)
                return D[..., None] * numpyro.sample(
                    "covariance_shape", distribution.expand(batch).to_event(len(batch))
                )
            case "diagonal":
                precision = (
                    dist.Gamma(nu / 2, nu / 2).expand([*batch, size]).to_event(len(batch) + 1)
                )
                distribution = dist.TransformedDistribution(precision, PowerTransform(-0.5))
                D *= numpyro.sample("covariance_shape", distribution)
        return from_diagonal(D)

    def initial_values(self, spread: Floats) -> Values:
        relative = self._scales.relative(spread)
        shapes = {"full": np.diag(relative), "diagonal": relative}
        shape = {"covariance_shape": shapes[self._form]} if self._form in shapes else {}
        return self._scales.initial_values(spread) | shape

    def m_step(self, values: Values, loadings: Loadings, hyperprior: bool) -> Values:
        """Update those of the values that are this covariance's, if any are."""
        if not (values := {name: values[name] for name in SITES if name in values}):
            return {}
        scales, form, stretch, L = self._scales, self._form, loadings.stretch(), loadings.factor
        if form == "isotropic":
            return scales.m_step(values, stretch, hyperprior)

        D, count = scales.per_feature(values), stretch.count
        if not hyperprior:
            # Without its prior, D is redundant and stays where it started.
            if form == "full":
                return values | {"covariance_shape": refit_factor(loadings, L) / D[:, None]}
            return values | {
                "covariance_shape": jnp.sqrt(stretch.scatter / count) * jnp.abs(stretch.best()) / D
                + 1e-50
            }

        # Conditional maxima in turn: D and then L given the sources, Σ₀ given D, and D given Σ.
        nu, a = self._strength, scales.best_stretch(values, stretch, hyperprior)
        D, L = a * D, a[:, None] * L
        if form == "full":
            root = refit_factor(loadings, L, _shape_penalty(nu, D, L))
            scatter = count * root @ root.T
        else:
            scatter = jnp.diag(stretch.scatter * a**2)
        cov = (nu * jnp.diag(D**2) + scatter) / (nu + count)
        values = scales.fit_to_precision(diagonal(lapack.inverse(cov)), nu)
        shape = lapack.cholesky(cov) / scales.per_feature(values)[:, None]
        return values | {"covariance_shape": shape if form == "full" else diagonal(shape)}


def _shape_penalty(nu: float, D: Array, L: Array) -> FactorPrior:
    """Return the shape's log prior as a function of any factor of Σ, for steps near L."""

    def log_density(factor: Array) -> Array:
        shape = factor / D[:, None]
        return -nu * (lapack.log_determinant(shape) + (lapack.inverse(shape) ** 2).sum() / 2)

    inverse = lapack.inverse(L)
    return FactorPrior(log_density, 2 * nu * inverse.T @ inverse)
