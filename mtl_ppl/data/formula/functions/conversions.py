"""Conversions between numbers, text and factors."""

import math
from collections.abc import Hashable

import numpy as np

from mtl_ppl.data.formula.functions.base import Function, Learned, RowWise, Settings, named
from mtl_ppl.data.formula.functions.dates import in_units
from mtl_ppl.data.formula.values import (
    Column,
    Kind,
    Labels,
    Numbers,
    Vector,
    as_labels,
    as_python_text,
    as_times,
    holds_times,
)
from mtl_ppl.support.messages import listing


def _parsed(label: Hashable) -> float:
    try:
        return float(label)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return math.nan


def _learn_numeric(x: Column, units: str = "days") -> Settings:
    """R reads the digits of text and numbers a factor's levels, but its factors arrive as text."""
    if not isinstance(x, Labels) or holds_times(x):
        return {"units": units}
    if x.levels is None:
        words = [label for label in x.distinct if math.isnan(_parsed(label))]
        if not words:
            return {}
        if len(words) < len(x.distinct):
            raise ValueError(
                f"Some of the values are numbers, and others, such as {listing(words[:3])}, are "
                "not. Convert the column first, or write as.numeric(factor(x)) for level numbers."
            )
    return {"levels": x.all_levels()}


def _numeric(x: Column, levels: Vector | None = None, units: str = "days") -> Numbers:
    if levels is not None:
        return Numbers(_codes(as_labels(x), levels).values + 1, Kind.WHOLE)
    if holds_times(x):
        return in_units(as_times(x), units)
    return Numbers(x.values) if isinstance(x, Numbers) else as_labels(x).measured(_parsed)


def _integer(x: Column, levels: Vector | None = None, units: str = "days") -> Numbers:
    return Numbers(np.trunc(_numeric(x, levels, units).values), Kind.WHOLE)


def _learn_codes(x: Labels) -> Settings:
    return {"levels": x.all_levels()}


def _codes(x: Labels, levels: Vector) -> Numbers:
    return Numbers(np.where(x.missing, np.nan, x.positions(levels)), Kind.WHOLE)


def _astype(x: Column, dtype: str) -> Column:
    name = dtype.lower()
    if name in ("str", "string"):
        return as_python_text(x)
    if name in ("category", "object"):
        return as_labels(x)
    if name.startswith("datetime64"):
        return as_times(x)
    if holds_times(x):
        raise ValueError("To turn dates into numbers, write as.numeric(x), which counts days.")
    if name in ("bool", "boolean"):
        return as_labels(x).measured(bool, Kind.LOGICAL)
    if name.startswith(("int", "uint")):
        return _integer(x)
    if name.startswith("float"):
        return Numbers(_numeric(x).values.astype(name).astype(float))
    raise ValueError(f"astype() takes int, float, bool, str or 'category', not {dtype!r}.")


def _cast(dtype: str) -> Function:
    def cast(x: Column) -> Column:
        return _astype(x, dtype)

    return RowWise(cast)


FUNCTIONS: dict[str, Function] = {
    **named("as.numeric as.double", Learned(_learn_numeric, _numeric)),
    "as.integer": Learned(_learn_numeric, _integer),
    ".cat.codes": Learned(_learn_codes, _codes),
    ".astype": RowWise(_astype),
    **{name: _cast(name) for name in ("int", "float", "bool", "str")},
    **{f"np.{name}": _cast(name) for name in ("int32", "int64", "float32", "float64")},
    "pd.to_numeric": _cast("float"),
}
