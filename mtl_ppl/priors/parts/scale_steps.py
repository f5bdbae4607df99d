"""Learned scales, one for the intercept and one for all slopes, and their M-steps.

Each is HalfNormal(1) in standard units. The intercept has its own because tasks usually differ
far more in level than in slope.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from mtl_ppl.data.columns import Floats
from mtl_ppl.families.expansion import Stretch
from mtl_ppl.kernels.scales import positive_root, scale_mode
from mtl_ppl.support.types import AnyArray, Values

_TINY = 1e-100


@dataclass(frozen=True)
class Scales:
    """For each scale's site, a 0/1 mask of the features that it governs."""

    masks: dict[str, Floats]
    fixed: Floats  # the scale of each feature that has no site, and 0 for the others

    @classmethod
    def of(cls, num_features: int, intercept: int | None, intercept_sd: float | None) -> "Scales":
        is_intercept = (np.arange(num_features) == intercept).astype(float)
        masks = {"slope_scale": 1 - is_intercept}
        if intercept_sd is None:
            masks = {"intercept_scale": is_intercept} | masks
        fixed = is_intercept * (intercept_sd or 0.0)
        return cls({name: mask for name, mask in masks.items() if mask.any()}, fixed)

    def per_feature(self, values: Values) -> Any:
        """Return each feature's scale, in NumPy if the values are. They may have leading axes."""
        result = self.fixed
        for name, mask in self.masks.items():
            result = result + values[name][..., None] * mask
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
        a = jnp.ones(len(self.fixed))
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

    def fit_to_precision(self, precision_diagonal: AnyArray, strength: float) -> Values:
        """Return the best scales D for a given Σ = D Σ₀ D, where Σ₀ is inverse Wishart."""
        return {
            name: ((strength * mask.sum() + 1) / (strength * mask @ precision_diagonal + 1)) ** 0.5
            for name, mask in self.masks.items()
        }


def best_along(stretch: Stretch, a: Array, mask: AnyArray, scale: Array, hyperprior: bool) -> Array:
    """Return the factors `a`, with the best one for the masked features, which have this scale."""
    slope = (stretch.slope - stretch.curvature @ (a * (1 - mask))) @ mask
    curvature = stretch.curvature @ mask @ mask
    if hyperprior:
        return jnp.where(mask, positive_root(curvature + scale**2, -slope, 1.0), a)
    return jnp.where(mask, (slope + _TINY) / (curvature + _TINY), a)
