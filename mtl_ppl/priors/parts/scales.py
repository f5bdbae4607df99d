"""Learned scales, one for the intercept and one for all slopes, and their M-steps.

Each is HalfNormal(1) in standard units. The intercept has its own because tasks usually differ
far more in level than in slope.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from mtl_ppl.data.columns import Floats
from mtl_ppl.families.expansion import Stretch
from mtl_ppl.kernels.scales import positive_root, scale_mode
from mtl_ppl.priors.base import Values
from mtl_ppl.priors.space import Space

_TINY = 1e-100


@dataclass(frozen=True)
class Scales:
    """For each scale's site, a 0/1 mask of the features that it governs."""

    masks: dict[str, Floats]
    num_features: int

    @classmethod
    def of(cls, space: Space, with_intercept: bool = True) -> "Scales":
        intercept = (np.arange(space.num_features) == space.intercept).astype(float)
        masks = {"intercept_scale": intercept * with_intercept, "slope_scale": 1 - intercept}
        return cls({name: mask for name, mask in masks.items() if mask.any()}, space.num_features)

    def sample(self, batch: tuple[int, ...] = ()) -> Values:
        distribution = dist.HalfNormal(1.0).expand(batch).to_event(len(batch))
        return {name: numpyro.sample(name, distribution) for name in self.masks}

    def per_feature(self, values: Values, otherwise: float = 1.0) -> Array:
        result = jnp.full(self.num_features, otherwise)
        for name, mask in self.masks.items():
            result = jnp.where(mask, jnp.asarray(values[name])[..., None], result)
        return result

    def initial_values(self, spread: Floats) -> Values:
        """Start wide, since EM leaves a small variance slowly: each scale explains the response."""
        return {
            name: np.exp(np.log(spread) @ mask / mask.sum()) / np.sqrt(mask.sum())
            for name, mask in self.masks.items()
        }

    def relative(self, spread: Floats) -> Floats:
        """Return each feature's spread over the geometric mean of those that share its scale."""
        logs = np.log(spread)
        return np.exp(logs - sum(m * (logs @ m) / m.sum() for m in self.masks.values()))

    def best_stretch(self, values: Values, stretch: Stretch, hyperprior: bool) -> Array:
        """Return the factor on each feature after stretching each scale in turn."""
        a = jnp.ones(self.num_features)
        for name, mask in self.masks.items():
            a = best_along(stretch, a, mask, values[name], hyperprior)
        return a

    def m_step(self, values: Values, stretch: Stretch, hyperprior: bool) -> Values:
        """Update scales that are themselves the features' standard deviations."""
        scatter = stretch.scatter * self.best_stretch(values, stretch, hyperprior) ** 2
        return {
            name: scale_mode(scatter @ mask + _TINY, stretch.count * mask.sum(), hyperprior)
            for name, mask in self.masks.items()
        }

    def fit_to_precision(self, precision_diagonal: Array, strength: float) -> Values:
        """Return the best scales D for a given Σ = D Σ₀ D, where Σ₀ is inverse Wishart."""
        return {
            name: jnp.sqrt((strength * mask.sum() + 1) / (strength * mask @ precision_diagonal + 1))
            for name, mask in self.masks.items()
        }


def best_along(stretch: Stretch, a: Array, mask: Any, scale: Array, hyperprior: bool) -> Array:
    """Return the factors `a`, with the best one for the masked features, which have this scale."""
    slope = (stretch.slope - stretch.curvature @ (a * (1 - mask))) @ mask
    curvature = stretch.curvature @ mask @ mask
    if hyperprior:
        return jnp.where(mask, positive_root(curvature + scale**2, -slope, 1.0), a)
    return jnp.where(mask, (slope + _TINY) / (curvature + _TINY), a)
