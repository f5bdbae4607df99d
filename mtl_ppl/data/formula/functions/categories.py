"""Factors. Their levels are learned, so that a row has the same code in any frame."""

import hashlib
from collections.abc import Hashable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from mtl_ppl.data.formula.contrasts import SCHEMES, Contrast
from mtl_ppl.data.formula.functions.base import Function, Learned, RowWise, Settings, named
from mtl_ppl.data.formula.functions.constants import custom_contrast
from mtl_ppl.data.formula.functions.summaries import present
from mtl_ppl.data.formula.functions.text import paste
from mtl_ppl.data.formula.values import (
    Basis,
    Column,
    Kind,
    Labels,
    Numbers,
    Vector,
    as_python_text,
    as_text,
)
from mtl_ppl.support.messages import listing

GivenContrast = Contrast | str | Vector | dict[Hashable, Hashable] | None


def _factor(
    x: Labels,
    levels: Vector | None = None,
    labels: Vector | None = None,
    ordered: bool = False,
    scheme: str = "treatment",
    options: dict[str, object] | None = None,
    spans_intercept: bool = True,
    keeps_unused: bool = False,
) -> Labels:
    if labels is not None and levels is not None:
        x.positions(levels)
        x = x.relabelled(dict(zip(levels, labels, strict=True)).get)
        levels = tuple(dict.fromkeys(labels))
    contrast = Contrast(scheme, options or {}, spans_intercept, keeps_unused)
    return replace(x, levels=levels, ordered=ordered, contrast=contrast)


def _own_level(x: Labels, level: Hashable) -> Hashable:
    """Return the label that a typed level means. As in R, "3" stands for 3."""
    if level in x.distinct:
        return level
    return next((label for label in x.distinct if as_text(label) == as_text(level)), level)


def _levels(x: Labels, given: Vector | None) -> Vector:
    if given is None:
        return x.used_levels()
    levels = tuple(_own_level(x, level) for level in given)
    if len(set(levels)) < len(levels):
        raise ValueError(f"levels= repeats a level: {listing(given)}.")
    if absent := set(x.distinct).difference(levels):
        raise ValueError(
            f"levels= lacks {listing(sorted(absent, key=str))}. List every level, or remove the "
            "rows that have the others."
        )
    return levels


def _reference(x: Labels, levels: Vector, level: Hashable) -> Hashable:
    if (own := _own_level(x, level)) not in levels:
        raise ValueError(f"The reference {level!r} is not among the levels, {listing(levels)}.")
    return own


def _level_at(levels: Vector, position: object) -> Hashable:
    if not isinstance(position, int) or not 1 <= position <= len(levels):
        raise ValueError(
            f"A number is the position of a level, from 1 to {len(levels)}, not {position!r}. "
            "To give a level by its name, put it in quotes."
        )
    return levels[position - 1]


def _contrast_settings(x: Labels, levels: Vector, given: GivenContrast) -> Settings:
    if isinstance(given, str):
        if given.removeprefix("contr.") not in SCHEMES:
            raise ValueError(
                f"{given!r} is not a kind of contrasts. To make it the reference level, write "
                f"relevel(f, {given!r}) or C(f, contr.treatment({given!r}))."
            )
        given = Contrast(given.removeprefix("contr."))
    elif isinstance(given, tuple | dict):
        given = custom_contrast(given)
    contrast = given or Contrast()
    options = dict(contrast.options)
    if "position" in options:
        options["base"] = _level_at(levels, options.pop("position"))
    elif "base" in options:
        options["base"] = _reference(x, levels, options["base"])
    if contrast.scheme == "custom" and contrast.matrix(levels, True).shape[0] != len(levels):
        raise ValueError(f"The contrasts need a row for each of the levels, {listing(levels)}.")
    return {"scheme": contrast.scheme, "options": options}


def _learn_c(
    x: Labels,
    contrasts: GivenContrast = None,
    *,
    levels: Vector | None = None,
    base: int | None = None,
    spans_intercept: bool = True,
) -> Settings:
    found = _levels(x, levels)
    if base is not None:
        if _contrast_settings(x, found, contrasts)["scheme"] != "treatment":
            raise ValueError("base= is only for contr.treatment.")
        contrasts = Contrast(options={"position": base})
    return _contrast_settings(x, found, contrasts) | {
        "levels": found,
        "ordered": x.ordered,
        "spans_intercept": spans_intercept,
        "keeps_unused": True,
    }


def _learn_factor(
    x: Labels,
    levels: Vector | Contrast | None = None,
    labels: Vector | None = None,
    *,
    ordered: bool = False,
    contrasts: GivenContrast = None,
) -> Settings:
    if isinstance(levels, Contrast):  # the second argument of C()
        levels, contrasts = None, levels
    found = _levels(x, levels)
    if labels is not None and len(labels) == 1 < len(found):
        labels = tuple(f"{labels[0]}{number}" for number in range(1, len(found) + 1))
    if labels is not None and len(labels) != len(found):
        raise ValueError(f"labels= needs one label for each of the levels, {listing(found)}.")
    settings: Settings = {"levels": found, "labels": labels, "ordered": ordered or x.ordered}
    if contrasts is None:
        return settings | {"scheme": "poly" if ordered else "treatment"}
    return settings | _contrast_settings(x, labels or found, contrasts) | {"keeps_unused": True}


def _learn_ordered(
    x: Labels, levels: Vector | None = None, labels: Vector | None = None
) -> Settings:
    return _learn_factor(x, levels, labels, ordered=True)


def _learn_as_factor(x: Labels) -> Settings:
    return {"levels": x.all_levels(), "ordered": x.ordered}


def _learn_relevel(x: Labels, ref: Hashable) -> Settings:
    levels = x.all_levels()
    is_position = isinstance(ref, int) and not isinstance(ref, bool)
    first = _level_at(levels, ref) if is_position else _reference(x, levels, ref)
    return {"levels": (first, *(level for level in levels if level != first))}


def _learn_interaction(
    *factors: Labels, drop: bool = True, sep: str = ".", lex_order: bool = False
) -> Settings:
    """`drop` has no effect, since only the combinations that occur are levels."""
    joined = paste(*factors, sep=sep)
    rows = ~joined.missing
    positions = np.array([factor.positions(factor.all_levels())[rows] for factor in factors])
    _, firsts = np.unique(positions if lex_order else positions[::-1], axis=1, return_index=True)
    if len(firsts) != len(joined.distinct):
        raise ValueError(f"Different combinations get one name with sep={sep!r}. Pass another.")
    return {"levels": tuple(joined.values[rows][firsts]), "sep": sep}


def _interaction(*factors: Labels, levels: Vector, sep: str) -> Labels:
    return replace(paste(*factors, sep=sep), levels=levels)


def _learn_dummy(x: Labels, levelstokeep: Vector | None = None) -> Settings:
    levels = x.used_levels()
    if levelstokeep is None:
        return {"levels": levels, "kept": levels[1:]}
    return {"levels": levels, "kept": tuple(_reference(x, levels, one) for one in levelstokeep)}


def _dummy(x: Labels, levels: Vector, kept: Vector) -> Numbers | Basis:
    """lme4's `dummy`."""
    matches = x.positions(levels)[:, None] == [levels.index(level) for level in kept]
    values = np.where(x.missing[:, None], np.nan, matches)
    return Numbers(values[:, 0]) if len(kept) == 1 else Basis(values, kept)


def _hashed(x: Column, levels: int) -> Labels:
    def bucket(text: str) -> int:
        return int(hashlib.md5(text.encode(), usedforsecurity=False).hexdigest(), 16) % levels

    buckets = as_python_text(x).relabelled(bucket)
    return _factor(buckets, tuple(range(levels)), spans_intercept=False, keeps_unused=True)


def _interval_names(breaks: list[float], digits: int, right: bool, closed: bool) -> Vector:
    """Return R's names, with as many digits as it takes to tell the breaks apart."""
    for shown in range(digits, 18):
        ends = [f"{value + 0.0:.{shown}g}".replace("inf", "Inf") for value in breaks]
        if len(set(ends)) == len(ends):
            break
    names = [f"({low},{high}]" if right else f"[{low},{high})" for low, high in pairwise(ends)]
    if closed and right:
        names[0] = f"[{names[0][1:]}"
    elif closed:
        names[-1] = f"{names[-1][:-1]}]"
    return tuple(names)


def _learn_cut(
    x: Numbers,
    breaks: int | Vector,
    labels: bool | Vector | None = None,
    include_lowest: bool = False,
    right: bool = True,
    dig_lab: int = 3,
    ordered_result: bool = False,
) -> Settings:
    if isinstance(breaks, int):
        low, high = present(x).min(), present(x).max()
        if breaks < 2 or low == high:
            raise ValueError("It needs two or more intervals, and values that differ.")
        edges = np.linspace(low, high, breaks + 1).tolist()
        edges[0], edges[-1] = low - (high - low) / 1000, high + (high - low) / 1000
    else:
        edges = np.sort(np.array(breaks, float)).tolist()
    if len(edges) < 2 or len(set(edges)) < len(edges):
        raise ValueError(f"The breaks must be two or more different numbers: {listing(edges)}.")
    if labels is None or labels is True:
        labels = _interval_names(edges, dig_lab, right, include_lowest)
    if labels is not False and len(labels) != len(edges) - 1:
        raise ValueError(f"labels= needs one label for each of the {len(edges) - 1} intervals.")
    return {
        "breaks": _open_ended(edges) if isinstance(breaks, int) else tuple(edges),
        "labels": labels or None,
        "include_lowest": include_lowest,
        "right": right,
        "ordered": ordered_result,
    }


def _open_ended(breaks: Vector | list[float]) -> Vector:
    """Return breaks whose outer intervals also take new values beyond the training range."""
    return (-np.inf, *breaks[1:-1], np.inf)


def _learn_pandas_cut(
    x: Numbers,
    bins: int | Vector,
    right: bool = True,
    labels: bool | Vector | None = None,
    *,
    include_lowest: bool = False,
) -> Settings:
    return _learn_cut(x, bins, labels, include_lowest, right) | {"first": 0}


def _learn_qcut(x: Numbers, q: int | Vector, labels: bool | Vector | None = None) -> Settings:
    shares = np.linspace(0, 1, q + 1) if isinstance(q, int) else np.sort(np.array(q, float))
    edges = np.quantile(present(x), shares).tolist()
    settings = _learn_pandas_cut(x, tuple(edges), labels=labels, include_lowest=True)
    return settings | {"breaks": _open_ended(edges)} if np.ptp(shares) == 1 else settings


def _cut(
    x: Numbers,
    breaks: Vector,
    labels: Vector | None,
    include_lowest: bool,
    right: bool,
    ordered: bool,
    first: int = 1,
) -> Column:
    edges = np.array(breaks, float)
    intervals = np.searchsorted(edges, x.values, "left" if right else "right") - 1.0
    if include_lowest:
        intervals[x.values == edges[0 if right else -1]] = 0 if right else len(edges) - 2
    intervals[(intervals < 0) | (intervals > len(edges) - 2)] = np.nan
    if labels is None:
        return Numbers(intervals + first, Kind.WHOLE)
    named_rows = Labels.of(intervals).relabelled(lambda interval: labels[int(interval)])
    scheme = "poly" if ordered else "treatment"
    return _factor(named_rows, tuple(dict.fromkeys(labels)), ordered=ordered, scheme=scheme)


FUNCTIONS: dict[str, Function] = {
    "C": Learned(_learn_c, _factor),
    **named("factor droplevels", Learned(_learn_factor, _factor)),
    **named("ordered as.ordered", Learned(_learn_ordered, _factor)),
    "as.factor": Learned(_learn_as_factor, _factor),
    "relevel": Learned(_learn_relevel, _factor),
    "interaction": Learned(_learn_interaction, _interaction),
    "dummy": Learned(_learn_dummy, _dummy),
    "hashed": RowWise(_hashed),
    "cut": Learned(_learn_cut, _cut, gives_missing=True),
    "pd.cut": Learned(_learn_pandas_cut, _cut, gives_missing=True),
    **named("qcut pd.qcut", Learned(_learn_qcut, _cut, gives_missing=True)),
}
