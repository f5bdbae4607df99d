"""Learned scales, one for the intercept and one for all slopes, and their M-steps.

The intercept has its own because tasks usually differ far more in level than in slope.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtl_ppl.data.columns import Floats
from mtl_ppl.families.expansion import Stretch
from mtl_ppl.kernels.scales import positive_root
from mtl_ppl.priors.parts.ratio_prior import RatioLaw
from mtl_ppl.priors.parts.scale_prior import ScaleLaw
from mtl_ppl.support.deferred import optimize
from mtl_ppl.support.types import AnyArray, Values

_TINY = 1e-100

# The law of each scale, under its site's name.
Laws = dict[str, ScaleLaw]


class PooledBound(NamedTuple):
    """A quadratic lower bound on the log prior of standard deviations that are drawn toward scales.

    It is a function of the change in their logarithms, with the scales moved to their best.
    """

    masks: Floats  # scales by features
    slope: Array  # with the scales at their best for no change
    weights: Array  # each feature's curvature, with the scales held
    totals: Array  # each scale's curvature, with the features held
    first_move: Array  # of the log scales, to their best for no change

    def following(self, change: Array) -> Array:
        """Return how much further each log scale moves with this change."""
        return (self.weights * change) @ self.masks.T / self.totals

    def curvature_map(self, change: Array) -> Array:
        return self.weights * (change - self.following(change) @ self.masks)

    def gain(self, change: Array) -> Array:
        return change @ (self.slope - self.curvature_map(change) / 2)


@dataclass(frozen=True)
class Scales:
    """For each scale's site, a 0/1 mask of the features that it governs."""

    masks: dict[str, Floats]
    fixed: Floats  # the scale of each feature that has no site, and 0 for the others

    @classmethod
    def of(cls, size: int, intercepts: tuple[int, ...], intercept_sd: float | None) -> "Scales":
        is_intercept = np.isin(np.arange(size), intercepts).astype(float)
        masks = {"slope_scale": 1 - is_intercept}
        if intercept_sd is None:
            masks = {"intercept_scale": is_intercept} | masks
        fixed = is_intercept * (intercept_sd or 0.0)
        return cls({name: mask for name, mask in masks.items() if mask.any()}, fixed)

    def laws(self, slope_unit: AnyArray | float) -> Laws:
        return {name: ScaleLaw(slope_unit if name == "slope_scale" else 1.0) for name in self.masks}

    @property
    def alone(self) -> Floats:
        """1 for each feature that has a scale to itself, and 0 for the others."""
        return sum((mask for mask in self.masks.values() if mask.sum() == 1), 0 * self.fixed)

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

    def best_stretch(self, values: Values, stretch: Stretch, laws: Laws | None) -> Array:
        """Return the factor on each feature after stretching each scale in turn."""
        a = jnp.ones(len(self.fixed))
        for name, mask in self.masks.items():
            low, pull = (laws[name].low, laws[name].pull(values[name])) if laws else (None, 0.0)
            a = _best_along(stretch, a, mask, low, pull)
        return a

    def m_step(self, values: Values, stretch: Stretch, laws: Laws | None) -> Values:
        """Update scales that are themselves the features' standard deviations."""
        a = self.best_stretch(values, stretch, laws)
        scatter, update = stretch.scatter * a**2, {}
        for name, mask in self.masks.items():
            squares, count = scatter @ mask + _TINY, stretch.count * mask.sum()
            if laws:
                update[name] = laws[name].improved(values[name] * a[mask.argmax()], squares, count)
            else:
                update[name] = jnp.sqrt(squares / count)
        return update

    def bound(self, values: Values, sd: Array, laws: Laws, of_ratios: RatioLaw) -> PooledBound:
        """Return the bound that touches here, given the law of each `sd` over its scale."""
        masks, ratio = np.array(list(self.masks.values())), sd / self.per_feature(values)
        law = of_ratios.touching(ratio)
        slope, weights = law.slope(ratio), law.curvature(ratio)
        own_slopes = jnp.array([laws[name].slope(values[name]) for name in self.masks])
        own_weights = jnp.array([laws[name].curvature(values[name]) for name in self.masks])
        totals = own_weights + masks @ weights
        move = (own_slopes - masks @ slope) / totals
        return PooledBound(masks, slope + weights * (move @ masks), weights, totals, move)

    def moved(self, values: Values, bound: PooledBound, change: Array) -> Values:
        """Return the scales that are best by the bound, after this change in each log sd."""
        factors = jnp.exp(bound.first_move + bound.following(change))
        return {name: values[name] * factors[place] for place, name in enumerate(self.masks)}

    def likeliest(self, sd: Floats, laws: Laws, of_ratios: RatioLaw) -> Values:
        """Return the mode of the scales, given standard deviations that are drawn toward them."""

        def slope(log_scale: float, name: str) -> float:
            scale = np.exp(log_scale)
            of_terms = of_ratios.touching(sd / scale).slope(sd / scale)
            return float(laws[name].slope(scale) - self.masks[name] @ of_terms)

        ends = np.log(sd.min(initial=1.0)) - 3, np.log(sd.max()) + 3
        return {name: np.exp(optimize.brentq(slope, *ends, args=name)) for name in self.masks}


def stretch_each(stretch: Stretch, a: Array, scale: Array, law: ScaleLaw | None) -> Array:
    """Return the factors `a` after each feature's in turn has been improved.

    `scale` is the quantity of each feature that has this law, and that stretching from `a`
    multiplies.
    """
    pull = law.pull(scale) / a**2 if law else jnp.zeros_like(a)

    def along(feature: Array, factors: Array) -> Array:
        mask = jax.nn.one_hot(feature, len(a), dtype=a.dtype)
        low = (law.low * mask).sum() if law else None
        return _best_along(stretch, factors, mask, low, pull[feature])

    return jax.lax.fori_loop(0, len(a), along, a)


def _best_along(
    stretch: Stretch, a: Array, mask: AnyArray, low: AnyArray | float | None, pull: AnyArray | float
) -> Array:
    """Return the factors `a`, with the best one for the masked features.

    Its log prior is low · log a - ½ pull · a², and it has none if `low` is None.
    """
    slope = (stretch.slope - stretch.curvature @ (a * (1 - mask))) @ mask
    curvature = stretch.curvature @ mask @ mask
    if low is None:
        return jnp.where(mask, (slope + _TINY) / (curvature + _TINY), a)
    return jnp.where(mask, positive_root(curvature + pull, -slope, low), a)
