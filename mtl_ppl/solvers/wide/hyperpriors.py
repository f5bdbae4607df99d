"""The priors of the scales, on wide data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist

from mtl_ppl.core.problem import Problem
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Mask
from mtl_ppl.posteriors.base import in_double
from mtl_ppl.priors.sites import COEFFICIENT_SD
from mtl_ppl.solvers.wide.layers import Layers

DF = "variance_df"
# Relative to the response's spread. Repeated rows take the noise to zero, and then rounding wins.
_LEAST_NOISE = 1e-3
# Of any other scale, relative to its start.
_LEAST = 1e-12


def scale_names(layers: Layers, has_intercept: bool, has_noise: bool) -> list[str]:
    """Return the scales that a wide model has."""
    present = {
        "mean_scale": layers.mean,
        "slope_scale": layers.own,
        "intercept_scale": layers.own and has_intercept and layers.intercept_sd is None,
        "noise_sd": has_noise,
    }
    return [name for name, flag in present.items() if flag]


class Scale(NamedTuple):
    """The prior of a scale's logarithm."""

    log_density: Callable[[float], float]
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Hyperpriors:
    """Everything is in standard units."""

    starts: dict[str, float]
    learned: dict[str, Scale]
    reference: float  # a slope scale that would explain the response
    norm: float  # the root mean square length of the rows' slopes
    flat: bool
    df: float | None  # of the variances per feature, if the user fixed it

    @classmethod
    def of(cls, problem: Problem, layers: Layers, slopes: Mask, flat: bool) -> "Hyperpriors":
        joint, cells = problem.joint, problem.cells
        lengths = (cells.design**2 @ slopes.astype(float))[cells.row]
        norm = np.sqrt(np.average(lengths, weights=cells.weights)) or 1.0
        has_noise, unit = joint.likelihood.exact, float(joint.units.response)
        spread = float(problem.natural.response) / unit
        reference = (1.0 if has_noise else COEFFICIENT_SD) / norm if problem.standardized else 1.0
        first = spread * (0.5 if has_noise else 2.0)
        defaults = {
            "mean_scale": (first / norm, partial(_log_half_normal, reference)),
            "slope_scale": (first / norm, partial(_log_half_normal, reference)),
            "intercept_scale": (first / 2, partial(_log_half_normal, 1.0)),
            "noise_sd": (first, partial(_log_half_normal, 1.0)),
        }
        starts, learned = {}, {}
        for name in scale_names(layers, joint.terms.varying_intercept is not None, has_noise):
            (start, log_density), bounds = defaults[name], np.array([0.0, np.inf])
            given, per = joint.overrides.get(name), unit if name == "noise_sd" else 1.0
            if isinstance(given, dist.Distribution):
                log_density, bounds = partial(_log_given, given, per), _bounds(name, given) / per
            elif given is not None:
                starts[name] = _positive(name, given) / per
                continue
            bounds = np.maximum(
                bounds, _LEAST_NOISE * spread if name == "noise_sd" else _LEAST * start
            )
            learned[name] = Scale((lambda _: 0.0) if flat else log_density, *np.log(bounds))
            starts[name] = np.clip(start, *bounds)
        df = _positive(DF, joint.overrides[DF]) if DF in joint.overrides else None
        return cls(starts, learned, reference, norm, flat, df)

    def of_loadings(self, size: float) -> tuple[float, float]:
        """Return the signal and information that a prior like the slope scale's adds."""
        return (0.0, 0.0) if self.flat else (1.0, size / self.reference**2)


def _positive(name: str, given: Any) -> float:
    if isinstance(given, dist.Distribution) or np.ndim(given) or not given > 0:
        raise ValueError(f"What was given for {name!r} must be one positive number.")
    return float(given)


def _log_half_normal(scale: float, log_value: float) -> float:
    return log_value - (np.exp(log_value) / scale) ** 2 / 2


def _log_given(distribution: dist.Distribution, per: float, log_value: float) -> float:
    return float(in_double(distribution.log_prob, per * np.exp(log_value))) + log_value


def _bounds(name: str, distribution: dist.Distribution) -> Floats:
    """Return the ends of the law's support, drawn in a little."""
    low, high = (
        getattr(distribution.support, "lower_bound", -1.0),
        getattr(distribution.support, "upper_bound", np.inf),
    )
    if distribution.shape() or low < 0:
        raise ValueError(f"The distribution given for {name!r} must be of one positive number.")
    return np.array([low * (1 + 1e-9), high * (1 - 1e-9)])
