"""Named constants, and the functions that build lists and contrasts."""

import math
from collections.abc import Hashable

import numpy as np

from mtl_ppl.data.formula.contrasts import Contrast
from mtl_ppl.data.formula.functions.base import Function, RowWise, named
from mtl_ppl.data.formula.values import Fixed, Vector

_LONGEST_SEQUENCE = 1_000_000

# A column of the same name hides one of these, except where only a constant may stand.
CONSTANTS: dict[str, Fixed] = {
    **dict.fromkeys(["TRUE", "T", "True"], True),
    **dict.fromkeys(["FALSE", "F", "False"], False),
    **dict.fromkeys(["NULL", "None"], None),
    **dict.fromkeys(["NA", "NA_real_", "NA_integer_", "NA_character_", "NaN", "np.nan"], math.nan),
    **dict.fromkeys(["Inf", "np.inf"], math.inf),
    **dict.fromkeys(["pi", "np.pi"], math.pi),
    "np.e": math.e,
    "np.euler_gamma": np.euler_gamma,
}
_CONTRASTS = {
    "treatment": "contr.treatment Treatment treatment",
    "SAS": "contr.SAS SAS",
    "sum": "contr.sum Sum sum",
    "helmert": "contr.helmert Helmert helmert",
    "diff": "contr.diff contr.sdif Diff",
    "poly": "contr.poly Poly poly",
}
# These are known only where a constant must stand, as in astype(int) and C(f, sum).
SETTINGS: dict[str, Fixed] = {
    **CONSTANTS,
    **{name: name for name in ("int", "float", "bool", "str", "object")},
    **{f"np.{name}": name for name in ("int8", "int16", "int32", "int64", "float32", "float64")},
    **{name: Contrast(scheme) for scheme, names in _CONTRASTS.items() for name in names.split()},
}


def _combine(*items: Vector) -> Vector:
    return sum(items, ())


def _list(*items: object) -> Vector:
    return items


def _dictionary(keys: Vector, values: Vector) -> dict[Hashable, Hashable]:
    return dict(zip(keys, values, strict=True))


def _steps(start: float, step: float, count: float) -> Vector:
    if not 0 <= count <= _LONGEST_SEQUENCE:
        raise ValueError(f"A sequence may have from 0 to {_LONGEST_SEQUENCE:,} values.")
    return tuple(start + step * index for index in range(int(count)))


def _colon(start: int | float, stop: int | float) -> Vector:
    return _steps(start, 1 if stop >= start else -1, abs(stop - start) + 1 + 1e-10)


def _sequence(
    from_: int | float | None = None,
    to: int | float | None = None,
    by: int | float | None = None,
    length_out: int | None = None,
) -> Vector:
    if length_out is not None:
        step = 1 if by is None else by
        if to is None:
            return _steps(1 if from_ is None else from_, step, length_out)
        if from_ is None:
            return _steps(to, -step, length_out)[::-1]
        if by is not None:
            raise ValueError("seq() takes at most three of from, to, by and length.out.")
        return _linspace(from_, to, length_out)
    if to is None and by is None:
        from_, to = 1, from_
    from_, to = 1 if from_ is None else from_, 1 if to is None else to
    if by is None:
        return _colon(from_, to)
    values = _steps(from_, by, (to - from_) / by + 1 + 1e-10)
    return tuple(to if (value - to) * by > 0 else value for value in values)  # type: ignore[operator]


def _arange(start: int | float, stop: int | float | None = None, step: int | float = 1) -> Vector:
    start, stop = (0, start) if stop is None else (start, stop)
    return _steps(start, step, max(math.ceil((stop - start) / step), 0))


def _linspace(start: float, stop: float, num: int = 50) -> Vector:
    return (start,) if num == 1 else (*_steps(start, (stop - start) / (num - 1), num - 1), stop)


def _treatment(reference: Hashable = None, base: Hashable = None) -> Contrast:
    """Python names the reference level. R gives the number of levels and the base's position."""
    if reference is not None and base is not None:
        return Contrast(options={"position": base})
    level = base if reference is None else reference
    return Contrast(options={} if level is None else {"base": level})


def _last_as_reference(base: Hashable = None) -> Contrast:
    return Contrast("SAS", {} if base is None else {"base": base})


def _sum_to_zero(n: int | None = None) -> Contrast:
    return Contrast("sum")


def _helmert(reverse: int = True, scale: bool = False) -> Contrast:
    """R's argument, the number of levels, counts as True, which gives R's matrix."""
    return Contrast("helmert", {"reverse": bool(reverse), "scale": scale})


def _differences(backward: int = True) -> Contrast:
    return Contrast("diff", {"backward": bool(backward)})


def _polynomial(scores: int | Vector | None = None) -> Contrast:
    return Contrast("poly", {"scores": scores} if isinstance(scores, tuple) else {})


def custom_contrast(
    contrasts: Vector | dict[Hashable, Hashable], names: Vector | None = None
) -> Contrast:
    """Return contrasts from a row for each level, or from a dictionary of columns."""
    return Contrast("custom", {"contrasts": contrasts, "names": names})


FUNCTIONS: dict[str, Function] = {
    "c": RowWise(_combine),
    "[]": RowWise(_list),
    "{}": RowWise(_dictionary),
    ":": RowWise(_colon),
    "seq": RowWise(_sequence),
    "np.arange": RowWise(_arange),
    "np.linspace": RowWise(_linspace),
    **named("contr.treatment Treatment", RowWise(_treatment)),
    **named("contr.sum Sum", RowWise(_sum_to_zero)),
    **named("contr.helmert Helmert", RowWise(_helmert)),
    **named("contr.diff contr.sdif Diff", RowWise(_differences)),
    **named("contr.poly Poly", RowWise(_polynomial)),
    "contr.SAS": RowWise(_last_as_reference),
    "contr.custom": RowWise(custom_contrast),
}
