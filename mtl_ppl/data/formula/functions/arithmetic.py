"""Arithmetic, R's mathematical functions and NumPy's elementwise ones. All work in float64."""

from collections.abc import Callable
from functools import reduce

import numpy as np
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.formula.functions.base import Function, RowWise, named
from mtl_ppl.data.formula.functions.dates import comparable_times, in_units
from mtl_ppl.data.formula.functions.logic import COMPARISONS
from mtl_ppl.data.formula.functions.text import paste
from mtl_ppl.data.formula.values import (
    Basis,
    Column,
    Kind,
    Labels,
    Numbers,
    Times,
    Vector,
    as_numbers,
    common_kind,
)

_TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
# Functions of one number, under R's names.
_CURVES: dict[str, Callable[[Floats], Floats]] = {
    **{name: getattr(np, name) for name in ("sqrt", "exp", "exp2", "expm1", "floor", "trunc")},
    **{name: getattr(np, name) for name in ("log2", "log10", "log1p", "sign", *_TRIGONOMETRIC)},
    **{f"a{name}": getattr(np, f"arc{name}") for name in _TRIGONOMETRIC},
    **dict.fromkeys(["qlogis", "logit"], special.logit),
    **dict.fromkeys(["plogis", "expit"], special.expit),
    "exp10": special.exp10,
    "ceiling": np.ceil,
    "sinpi": lambda x: np.sin(np.pi * x),
    "cospi": lambda x: np.cos(np.pi * x),
    "pnorm": special.ndtr,
    "qnorm": special.ndtri,
    "gamma": special.gamma,
    "lgamma": special.gammaln,
    "digamma": special.digamma,
    "factorial": lambda x: special.gamma(x + 1),
    "lfactorial": lambda x: special.gammaln(x + 1),
    **{f"np.{name}": getattr(np, name) for name in ("sinc", "zeros_like", "ones_like")},
    "np.fix": np.trunc,
}


def _curve(function: Callable[[Floats], Floats]) -> Function:
    def curve(x: Numbers) -> Numbers:
        return Numbers(function(x.values))

    return RowWise(curve)


def _counted(function: Callable[..., Floats], *operands: Numbers) -> Numbers:
    """Apply a function that takes whole numbers to whole numbers. TRUE counts as 1."""
    kind = Kind.REAL if common_kind(*operands) is Kind.REAL else Kind.WHOLE
    return Numbers(function(*(operand.values for operand in operands)), kind)


def _operator(function: np.ufunc) -> Function:
    def operate(x: Numbers, other: Numbers) -> Numbers:
        return _counted(function, x, other)

    return RowWise(operate)


def _add(*operands: Column) -> Column:
    if all(isinstance(operand, Labels) for operand in operands):
        return paste(*operands, sep="")
    return _counted(lambda *values: reduce(np.add, values), *map(as_numbers, operands))


def _subtract(x: Column, other: Column) -> Column:
    if not isinstance(x, Numbers) and not isinstance(other, Numbers):
        later, earlier = comparable_times(x, other)
        return Times(later - earlier)
    return _counted(np.subtract, as_numbers(x), as_numbers(other))


def _divide(x: Column, other: Column) -> Numbers:
    if isinstance(x, Times) and isinstance(other, Times):
        x, other = in_units(x), in_units(other)
    return Numbers(as_numbers(x).values / as_numbers(other).values)


def _power(x: Numbers, other: Numbers) -> Numbers:
    if common_kind(x, other) is Kind.LOGICAL:
        raise ValueError("'^' is a power, as in R. For 'one but not both', write xor(a, b).")
    return _counted(np.power, x, other)


def _negative(x: Numbers) -> Numbers:
    return _counted(np.negative, x)


def _absolute(x: Numbers) -> Numbers:
    return _counted(np.abs, x)


def _identity(x: Column | Basis) -> Column | Basis:
    return x


def _log(x: Numbers, base: Numbers | None = None) -> Numbers:
    if base is None:
        return Numbers(np.log(x.values))
    # As in R, the usual bases are exact, so that floor(log(1000, 10)) is 3.
    exact = [np.log2(x.values), np.log10(x.values)]
    general = np.log(x.values) / np.log(base.values)
    return Numbers(np.select([base.values == 2, base.values == 10], exact, general))


def _round(x: Numbers, digits: int = 0, *, decimals: int = 0, ndigits: int = 0) -> Numbers:
    return Numbers(x.values.round(digits or decimals or ndigits), x.kind)


def _signif(x: Numbers, digits: int = 6) -> Numbers:
    return Numbers(np.array([float(f"{value:.{max(digits, 1)}g}") for value in x.values]))


def _extreme(function: np.ufunc) -> Function:
    def extreme(*operands: Numbers) -> Numbers:
        return _counted(lambda *values: reduce(function, values), *operands)

    return RowWise(extreme)


def _clip(x: Numbers, lower: Numbers | None = None, upper: Numbers | None = None) -> Numbers:
    x = x if lower is None else _counted(np.maximum, x, lower)
    return x if upper is None else _counted(np.minimum, x, upper)


def _numpy_clip(
    a: Numbers,
    a_min: Numbers | None = None,
    a_max: Numbers | None = None,
    *,
    min: Numbers | None = None,
    max: Numbers | None = None,
) -> Numbers:
    return _clip(_clip(a, a_min, a_max), min, max)


def _is_close(a: Numbers, b: Numbers, rtol: float = 1e-5, atol: float = 1e-8) -> Numbers:
    return Numbers.logical(np.isclose(a.values, b.values, rtol, atol), a.missing | b.missing)


def _interpolate(
    x: Numbers, xp: Vector, fp: Vector, left: float | None = None, right: float | None = None
) -> Numbers:
    return Numbers(np.interp(x.values, np.array(xp, float), np.array(fp, float), left, right))


def _digitize(x: Numbers, bins: Vector, right: bool = False) -> Numbers:
    positions = np.digitize(x.values, np.array(bins, float), right)
    return Numbers(np.where(x.missing, np.nan, positions), Kind.WHOLE)


def _find_interval(x: Numbers, vec: Vector, rightmost_closed: bool = False) -> Numbers:
    closes = rightmost_closed & np.isin(x.values, np.array(vec[-1:], float))
    return Numbers(_digitize(x, vec).values - closes, Kind.WHOLE)


def _polynomial(p: Vector, x: Numbers) -> Numbers:
    return Numbers(np.polyval(np.array(p, float), x.values))


# What NumPy's functions mean for text and dates.
_BEYOND_NUMBERS: dict[np.ufunc, Callable[..., Column]] = {
    np.add: _add,
    np.subtract: _subtract,
    np.divide: _divide,
    np.equal: COMPARISONS["=="],
    np.not_equal: COMPARISONS["!="],
    np.less: COMPARISONS["<"],
    np.less_equal: COMPARISONS["<="],
    np.greater: COMPARISONS[">"],
    np.greater_equal: COMPARISONS[">="],
}


def _ufunc(ufunc: np.ufunc) -> Function:
    def has_loop(argument: str, result: str = "") -> bool:
        return any(loop.startswith(f"{argument * ufunc.nin}->{result}") for loop in ufunc.types)

    def elementwise(*operands: Column) -> Column:
        if len(operands) != ufunc.nin:
            raise ValueError(
                f"np.{ufunc.__name__}() takes {ufunc.nin}, not {len(operands)} values."
            )
        if ufunc in _BEYOND_NUMBERS and not all(isinstance(x, Numbers) for x in operands):
            return _BEYOND_NUMBERS[ufunc](*operands)
        numbers = list(map(as_numbers, operands))
        kind = common_kind(*numbers)
        dtype: type = float if has_loop("d") else np.int64
        if kind is Kind.LOGICAL and has_loop("?", "?"):
            dtype = bool
        arrays: list[np.ndarray] = [each.values.astype(dtype) for each in numbers]
        result = ufunc(*arrays)
        if result.dtype == bool:
            kind = Kind.LOGICAL
        else:
            kind = Kind.WHOLE if kind is not Kind.REAL and has_loop("q", "q") else Kind.REAL
        if dtype is not float:
            is_changed = [new != old.values for new, old in zip(arrays, numbers, strict=True)]
            result = np.where(np.any(is_changed, axis=0), np.nan, result)
        return Numbers(result.astype(float, copy=False), kind)

    return RowWise(elementwise)


FUNCTIONS: dict[str, Function] = {
    **{
        f"np.{name}": _ufunc(value)
        for name, value in vars(np).items()
        if isinstance(value, np.ufunc) and value.signature is None and value.nout == 1
    },
    **{name: _curve(function) for name, function in _CURVES.items()},
    **named("+ .add", RowWise(_add)),
    **named("- .sub .subtract", RowWise(_subtract)),
    **named("* .mul .multiply", _operator(np.multiply)),
    **named("/ .div .divide .truediv", RowWise(_divide)),
    **named("^ pow .pow", RowWise(_power)),
    **named("%% .mod", _operator(np.mod)),
    **named("%/% .floordiv", _operator(np.floor_divide)),
    "unary -": RowWise(_negative),
    **named("abs .abs", RowWise(_absolute)),
    **named("log logb", RowWise(_log)),
    **named("round .round np.round np.around", RowWise(_round)),
    **named(".values .to_numpy .copy I as.vector drop unname", RowWise(_identity)),
    **named("np.array np.asarray list tuple", RowWise(_identity)),
    "np.digitize": RowWise(_digitize),
    "findInterval": RowWise(_find_interval),
    "atan2": _ufunc(np.arctan2),
    "signif": RowWise(_signif),
    "pmax": _extreme(np.maximum),
    "pmin": _extreme(np.minimum),
    ".clip": RowWise(_clip),
    "np.clip": RowWise(_numpy_clip),
    "np.isclose": RowWise(_is_close),
    "np.interp": RowWise(_interpolate),
    "np.polyval": RowWise(_polynomial),
}
