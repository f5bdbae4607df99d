"""Summaries of a column, which are computed once from the training rows.

All of them skip missing values, so R's `na.rm` is accepted and has no effect.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.formula.functions.base import Function, Summary, named
from mtl_ppl.data.formula.values import (
    Column,
    Fixed,
    Numbers,
    Vector,
    as_numbers,
    as_times,
    holds_times,
)

# NumPy's names for R's types of quantile, 1 to 9.
_QUANTILE_TYPES = (
    *("inverted_cdf", "averaged_inverted_cdf", "closest_observation", "interpolated_inverted_cdf"),
    *("hazen", "weibull", "linear", "median_unbiased", "normal_unbiased"),
)


def present(x: Numbers, least: int = 1) -> Floats:
    """Return the values that are not missing."""
    values = x.values[~x.missing]
    if len(values) < least:
        raise ValueError(f"It needs {least} or more values that are not NaN or missing.")
    return values


def _location(method: str) -> Callable[..., Fixed]:
    """Return a summary that dates have too."""

    def location(x: Column, na_rm: bool = True) -> Fixed:
        if holds_times(x):
            return getattr(pd.Series(as_times(x).values), method)()
        return float(getattr(np, method)(present(as_numbers(x))))

    return location


def _extreme(method: str, choose: Callable[..., Fixed]) -> Function:
    def extreme(*columns: Column, na_rm: bool = True) -> Fixed:
        return choose(map(_location(method), columns))

    return Summary(extreme)


def _mean(x: Column, trim: float = 0.0, na_rm: bool = True) -> Fixed:
    if not trim:
        return _location("mean")(x)
    values = np.sort(present(as_numbers(x)))
    dropped = min(int(len(values) * trim), (len(values) - 1) // 2)
    return float(values[dropped : len(values) - dropped].mean())


def _weighted_mean(x: Numbers, w: Numbers, na_rm: bool = True) -> float:
    known = ~(x.missing | w.missing)
    return float(np.average(x.values[known], weights=w.values[known]))


def _spread(function: Callable[..., float], default_ddof: int) -> Function:
    def spread(x: Numbers, na_rm: bool = True, *, ddof: int = default_ddof) -> float:
        return float(function(present(x, ddof + 1), ddof=ddof))

    return Summary(spread)


def _quantiles(x: Numbers, probabilities: float | Vector, method: str) -> Fixed:
    result = np.quantile(present(x), np.array(probabilities, float), method=method)  # type: ignore[call-overload]
    return tuple(result.tolist()) if result.ndim else float(result)


def _r_quantile(
    x: Numbers,
    probs: float | Vector = (0.0, 0.25, 0.5, 0.75, 1.0),
    na_rm: bool = True,
    names: bool = False,
    type: int = 7,
) -> Fixed:
    if type not in range(1, 10):
        raise ValueError(f"type must be from 1 to 9, not {type}.")
    return _quantiles(x, probs, _QUANTILE_TYPES[type - 1])


def _pandas_quantile(x: Numbers, q: float | Vector = 0.5, interpolation: str = "linear") -> Fixed:
    return _quantiles(x, q, interpolation)


def _numpy_quantile(a: Numbers, q: float | Vector, *, method: str = "linear") -> Fixed:
    return _quantiles(a, q, method)


def _percentile(a: Numbers, q: float | Vector, *, method: str = "linear") -> Fixed:
    return _quantiles(a, (np.array(q, float) / 100).tolist(), method)


def _range(x: Numbers, *, na_rm: bool = True) -> Vector:
    return float(present(x).min()), float(present(x).max())


def _width(x: Numbers, *, na_rm: bool = True) -> float:
    return float(np.ptp(present(x)))


def _sum(x: Numbers, *, na_rm: bool = True) -> float:
    return float(present(x).sum())


def _interquartile_range(x: Numbers, na_rm: bool = True) -> float:
    return float(np.ptp(np.quantile(present(x), [0.25, 0.75])))


def _mad(x: Numbers, *, constant: float = 1.4826, na_rm: bool = True) -> float:
    values = present(x)
    return constant * float(np.median(np.abs(values - np.median(values))))


FUNCTIONS: dict[str, Function] = {
    "mean": Summary(_mean),
    **named(".mean np.mean np.nanmean np.average", Summary(_location("mean"))),
    **named("median .median np.median np.nanmedian", Summary(_location("median"))),
    "min": _extreme("min", min),
    "max": _extreme("max", max),
    **named(".min np.min np.amin np.nanmin", Summary(_location("min"))),
    **named(".max np.max np.amax np.nanmax", Summary(_location("max"))),
    **named("sum .sum np.sum np.nansum", Summary(_sum)),
    **named("sd .std", _spread(np.std, 1)),
    **named("var .var", _spread(np.var, 1)),
    **named("np.std np.nanstd", _spread(np.std, 0)),
    **named("np.var np.nanvar", _spread(np.var, 0)),
    **named("np.quantile np.nanquantile", Summary(_numpy_quantile)),
    **named("np.percentile np.nanpercentile", Summary(_percentile)),
    "quantile": Summary(_r_quantile),
    ".quantile": Summary(_pandas_quantile),
    "weighted.mean": Summary(_weighted_mean),
    "range": Summary(_range),
    "np.ptp": Summary(_width),
    "IQR": Summary(_interquartile_range),
    "mad": Summary(_mad),
}
