"""Tasks that are one task plus Gaussian noise (thesis 3.2.2)."""

from dataclasses import dataclass
from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import PowerTransform

from mtl_ppl.data.columns import Floats
from mtl_ppl.families.expansion import Penalty, Stretch, refit_factor
from mtl_ppl.families.gaussian import TaskPosterior
from mtl_ppl.kernels.potential import Potential
from mtl_ppl.messages import listing
from mtl_ppl.models.scales import Scales
from mtl_ppl.models.shape import ShapeCholesky
from mtl_ppl.prior import Prior, Values
from mtl_ppl.space import Space

Covariance = Literal["full", "diagonal", "isotropic"]


@dataclass(frozen=True)
class Noisy(Prior):
    """Each task is the same task plus noise: θₖ ~ Normal(mean, covariance).

    This is the mixed model of lme4, and the prior to try first (Zhang 2006, 3.2.2). In standard
    units the covariance is D Σ₀ D. D holds one learned scale for the intercept and one for the
    slopes. The shape Σ₀ is drawn toward the identity as if by ν extra tasks, so few tasks get a
    nearly isotropic covariance and many get the one that they show.

    Args:
        covariance: "full" learns correlations between coefficients, "diagonal" a variance for
            each, and "isotropic" only the two scales.
    """

    covariance: Covariance = "full"

    def __post_init__(self) -> None:
        if self.covariance not in get_args(Covariance):
            choices = listing(get_args(Covariance))
            raise ValueError(f"covariance must be one of {choices}, not {self.covariance!r}.")

    def __call__(self, space: Space) -> dist.Distribution:
        mean = space.shared_coefficients("mean")
        factor = space.shared_factor("covariance", lambda: self._sample_factor(space))
        return space.from_standard(dist.MultivariateNormal(mean, scale_tril=factor))

    def _sample_factor(self, space: Space) -> Array:
        scales, size, nu = Scales.of(space), space.num_features, self._strength(space)
        D = scales.per_feature(scales.sample())
        match self._form(space):
            case "full":
                law = ShapeCholesky(nu, scale_tril=np.sqrt(nu) * np.eye(size))
                return D[:, None] * numpyro.sample("shape", law)
            case "diagonal":
                precision = dist.Gamma(nu / 2, nu / 2).expand([size]).to_event(1)
                law = dist.TransformedDistribution(precision, PowerTransform(-0.5))
                return jnp.diag(D * numpyro.sample("shape", law))
        return jnp.diag(D)

    def _form(self, space: Space) -> Covariance:
        """Return the simplest form that can express the same covariances."""
        one_scale_each = len(Scales.of(space).masks) == space.num_features
        if one_scale_each and (self.covariance == "diagonal" or space.num_features == 1):
            return "isotropic"
        return self.covariance

    def _strength(self, space: Space) -> float:
        """Return ν = 2d + 3, where d is the size of the inverse Wishart's blocks."""
        return 3.0 + 2 * (space.num_features if self.covariance == "full" else 1)

    def initial_values(self, space: Space, spread: Floats) -> Values:
        scales = Scales.of(space)
        values = scales.initial_values(spread)
        relative = scales.relative(spread)
        shapes = {"full": np.diag(relative), "diagonal": relative}
        form = self._form(space)
        return values | ({"shape": shapes[form]} if form in shapes else {})

    def m_step(
        self,
        space: Space,
        values: Values,
        posterior: TaskPosterior,
        potential: Potential,
        hyperprior: bool,
    ) -> Values:
        scales, form, num_tasks = Scales.of(space), self._form(space), space.num_tasks
        stretch, D = Stretch.of(posterior, potential), scales.per_feature(values)
        if form == "isotropic":
            return scales.m_step(values, stretch, num_tasks, hyperprior)

        L = posterior.prior.factor
        if not hyperprior:
            # Without its prior, D is redundant and stays where it started.
            if form == "full":
                return values | {"shape": refit_factor(posterior, potential, L) / D[:, None]}
            variances = stretch.scatter * stretch.best() ** 2 / num_tasks
            return values | {"shape": jnp.sqrt(variances) / D + 1e-50}

        # Conditional maxima in turn: D and then L given the sources, Σ₀ given D, and D given Σ.
        nu, a = self._strength(space), scales.best_stretch(values, stretch, hyperprior)
        D, L = a * D, a[:, None] * L
        if form == "full":
            root = refit_factor(posterior, potential, L, _shape_penalty(nu, D, L))
            scatter = num_tasks * root @ root.T
        else:
            scatter = jnp.diag(stretch.scatter * a**2)
        cov = (nu * jnp.diag(D**2) + scatter) / (nu + num_tasks)
        values = scales.fit_to_precision(jnp.diagonal(jnp.linalg.inv(cov)), nu)
        shape = jnp.linalg.cholesky(cov) / scales.per_feature(values)[:, None]
        return values | {"shape": shape if form == "full" else jnp.diagonal(shape)}


def _shape_penalty(nu: float, D: Array, L: Array) -> Penalty:
    """Return the shape's log prior as a function of any factor of Σ, for steps near L."""

    def log_density(factor: Array) -> Array:
        shape = factor / D[:, None]
        return -nu * (jnp.linalg.slogdet(shape)[1] + (jnp.linalg.inv(shape) ** 2).sum() / 2)

    inverse = jnp.linalg.inv(L)
    return Penalty(log_density, 2 * nu * inverse.T @ inverse)
