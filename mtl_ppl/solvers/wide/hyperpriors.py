"""The wide solver's priors for its scales, and the scales' starting values.

They differ from the gram solver's. The mean has a learned scale, and the prior of a slope scale
narrows as the rows get longer, so that the predictors stay of a plausible size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from numpy.typing import ArrayLike

from mtl_ppl.core.problem import Problem
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Mask
from mtl_ppl.posteriors.base import in_double
from mtl_ppl.priors.sites import COEFFICIENT_SD
from mtl_ppl.solvers.wide.layers import Layers

DF = "variance_df"
# The lower limit of noise_sd, over the response's sd. Repeated rows drive the noise to zero, where
# rounding error would dominate.
_MIN_NOISE = 1e-3
# The lower limit of any other scale, over its starting value.
_MIN_SCALE = 1e-12


def scale_names(layers: Layers, has_intercept: bool, has_noise: bool) -> list[str]:
    """Return the names of the scales that this model has under the wide solver."""
    present = {
        "mean_scale": layers.mean,
        "slope_scale": layers.own,
        "intercept_scale": layers.own and has_intercept and layers.intercept_sd is None,
        "noise_sd": has_noise,
    }
    return [name for name, flag in present.items() if flag]


class Scale(NamedTuple):
    """The prior of a scale's logarithm, and the bounds on that logarithm."""

    log_density: Callable[[float], float]
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Hyperpriors:
    """The starting values and priors of a model's scales, all in standard units."""

    starts: dict[str, float]  # of every scale, learned or fixed
    learned: dict[str, Scale]  # the scales that `priors=` does not fix
    reference: float  # the scale of the slope scales' half-normal prior
    norm: float  # the root mean square length of the design's rows, over the slope columns
    flat: bool  # whether the priors are switched off, as by `hyperprior=False`
    df: float | None  # of the variances per feature, if the user fixed it

    @classmethod
    def of(cls, problem: Problem, layers: Layers, slopes: Mask, flat: bool) -> "Hyperpriors":
        joint = problem.joint
        observations = problem.observations
        squared_lengths = (observations.design**2 @ slopes.astype(float))[observations.row]
        norm = np.sqrt(np.average(squared_lengths, weights=observations.weights)) or 1.0
        has_noise = joint.likelihood.exact
        unit = float(joint.units.response)
        response_sd = float(problem.natural.response) / unit
        reference = (1.0 if has_noise else COEFFICIENT_SD) / norm if problem.standardized else 1.0
        initial = response_sd * (0.5 if has_noise else 2.0)
        noise_scale = float(joint.units.noise) / unit
        largest_noise = float(problem.natural.noise) / unit
        defaults = {
            "mean_scale": (initial / norm, partial(_log_half_normal, reference)),
            "slope_scale": (initial / norm, partial(_log_half_normal, reference)),
            "intercept_scale": (initial / 2, partial(_log_half_normal, 1.0)),
            "noise_sd": (largest_noise / 2, partial(_log_half_normal, noise_scale)),
        }
        starts, learned = {}, {}
        for name in scale_names(layers, joint.terms.varying_intercept is not None, has_noise):
            start, log_density = defaults[name]
            bounds = np.array([0.0, np.inf])
            override = joint.overrides.get(name)
            site_unit = unit if name == "noise_sd" else 1.0
            if isinstance(override, dist.Distribution):
                log_density = partial(_log_override, override, site_unit)
                bounds = _bounds(name, override) / site_unit
            elif override is not None:
                starts[name] = _positive(name, override) / site_unit
                continue
            floor = _MIN_NOISE * largest_noise if name == "noise_sd" else _MIN_SCALE * start
            bounds = np.maximum(bounds, floor)
            low, high = np.log(bounds)
            learned[name] = Scale((lambda _: 0.0) if flat else log_density, low, high)
            starts[name] = np.clip(start, *bounds)
        df = _positive(DF, joint.overrides[DF]) if DF in joint.overrides else None
        return cls(starts, learned, reference=reference, norm=norm, flat=flat, df=df)

    def of_loadings(self, size: float) -> tuple[float, float]:
        """Return what the prior of the loadings' size adds to their signal and their information.

        `size` is the variance that the basis gives a coefficient. Its square root has the same
        half-normal prior as a slope scale. See `LocalStats` for the two quantities.
        """
        return (0.0, 0.0) if self.flat else (1.0, size / self.reference**2)


def _positive(name: str, override: ArrayLike | dist.Distribution) -> float:
    if not isinstance(override, dist.Distribution):
        value = np.asarray(override)
        if value.ndim == 0 and value > 0:
            return float(value)
    raise ValueError(f"The value of {name!r} in priors= must be one positive number.")


def _log_half_normal(scale: float, log_value: float) -> float:
    """Return the log density of the logarithm of a half-normal variable, up to a constant."""
    return log_value - (np.exp(log_value) / scale) ** 2 / 2


def _log_override(distribution: dist.Distribution, site_unit: float, log_value: float) -> float:
    """Return the log density of a log scale, under a user's prior that is in the data's units."""
    return float(in_double(distribution.log_prob, site_unit * np.exp(log_value))) + log_value


def _bounds(name: str, distribution: dist.Distribution) -> Floats:
    """Return bounds just inside the ends of the distribution's support."""
    low = getattr(distribution.support, "lower_bound", -1.0)
    high = getattr(distribution.support, "upper_bound", np.inf)
    if distribution.shape() or low < 0:
        raise ValueError(
            f"The distribution of {name!r} in priors= must be over one positive number, such as "
            "HalfNormal(1)."
        )
    return np.array([low * (1 + 1e-9), high * (1 - 1e-9)])
