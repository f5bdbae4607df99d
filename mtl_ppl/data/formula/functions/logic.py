"""Comparisons, logic and choices. As in R, a comparison with a missing value is missing."""

import operator
from collections.abc import Callable, Hashable
from functools import reduce

import numpy as np

from mtl_ppl.data.formula.functions.base import Function, RowWise, named
from mtl_ppl.data.formula.functions.dates import comparable_times
from mtl_ppl.data.formula.values import (
    Column,
    Kind,
    Labels,
    Numbers,
    Times,
    Vector,
    as_labels,
    as_numbers,
    as_text,
    column_of,
    common_kind,
    holds_times,
)
from mtl_ppl.data.labels import Indices

Comparison = Callable[[Column, Column], Numbers]


def _comparison(test: Callable[..., np.ndarray]) -> Comparison:
    def compare(left: Column, right: Column) -> Numbers:
        missing = left.missing | right.missing
        if isinstance(left, Numbers) and isinstance(right, Numbers):
            return Numbers.logical(test(left.values, right.values), missing)
        if holds_times(left) or holds_times(right):
            return Numbers.logical(test(*comparable_times(left, right)), missing)
        if test not in (operator.eq, operator.ne):
            for side in (left, right):
                if isinstance(side, Labels) and side.ordered and side.levels:
                    ranks = (as_labels(each).positions(side.levels) for each in (left, right))
                    return Numbers.logical(test(*ranks), missing)
            if isinstance(left, Numbers) or isinstance(right, Numbers):
                return compare(as_numbers(left), as_numbers(right))
        return Numbers.logical(test(*_text_ranks(as_labels(left), as_labels(right))), missing)

    return compare


def _text_ranks(*sides: Labels) -> list[np.ndarray]:
    """Return numbers that compare as the labels' text does."""
    texts = sorted({as_text(label) for side in sides for label in side.distinct})
    rank = {text: position for position, text in enumerate(texts)}
    return [side.measured(lambda label: rank[as_text(label)]).values for side in sides]


COMPARISONS = {
    "==": _comparison(operator.eq),
    "!=": _comparison(operator.ne),
    "<": _comparison(operator.lt),
    "<=": _comparison(operator.le),
    ">": _comparison(operator.gt),
    ">=": _comparison(operator.ge),
}


def _all(*tests: Numbers) -> Numbers:
    is_false = reduce(operator.or_, (test.values == 0 for test in tests))
    is_unknown = reduce(operator.or_, (test.missing for test in tests))
    return Numbers.logical(~is_false, is_unknown & ~is_false)


def _any(*tests: Numbers) -> Numbers:
    return _not(_all(*map(_not, tests)))


def _not(x: Numbers) -> Numbers:
    return Numbers.logical(x.values == 0, x.missing)


def _xor(x: Numbers, y: Numbers) -> Numbers:
    return Numbers.logical((x.values == 0) != (y.values == 0), x.missing | y.missing)


def _ifelse(test: Numbers, yes: Column, no: Column) -> Column:
    chosen = test.values != 0
    if isinstance(yes, Numbers) and isinstance(no, Numbers):
        values = np.where(test.missing, np.nan, np.where(chosen, yes.values, no.values))
        return Numbers(values, common_kind(yes, no))
    if isinstance(yes, Times) or isinstance(no, Times):
        first, second = comparable_times(yes, no)
        return Times(first.where(chosen, second).where(~test.missing))
    labels = np.where(chosen, as_labels(yes).values, as_labels(no).values)
    labels[test.missing] = None
    return Labels.of(labels)


def _where(condition: Numbers, x: Column, y: Column) -> Column:
    """NumPy's `where`, for which a comparison with NaN is false."""
    return _ifelse(Numbers(np.nan_to_num(condition.values)), x, y)


def _kept_where(x: Column, cond: Numbers, other: Column) -> Column:
    return _where(cond, x, other)


def _replaced_where(x: Column, cond: Numbers, other: Column) -> Column:
    return _where(cond, other, x)


def _python_and(left: Numbers, right: Column) -> Column:
    return _ifelse(left, right, left)


def _python_or(left: Numbers, right: Column) -> Column:
    return _ifelse(left, left, right)


def _is_in(x: Column, values: Vector | dict[Hashable, Hashable]) -> Numbers:
    listed = column_of(tuple(values))
    if isinstance(x, Numbers) and isinstance(listed, Numbers):
        return Numbers.logical(np.isin(x.values, listed.values))
    if holds_times(x):
        times, wanted = comparable_times(x, listed)
        return Numbers.logical(times.isin(wanted))
    texts = set(map(as_text, values))
    found = as_labels(x).measured(lambda label: as_text(label) in texts)
    return Numbers.logical(found.values == 1)


def _between(x: Column, left: Column, right: Column, inclusive: str = "both") -> Numbers:
    operators = {"both": "<= <=", "neither": "< <", "left": "<= <", "right": "< <="}
    if inclusive not in operators:
        raise ValueError("inclusive must be 'both', 'neither', 'left' or 'right'.")
    lower, upper = operators[inclusive].split()
    return _all(COMPARISONS[lower](left, x), COMPARISONS[upper](x, right))


def _is_missing(x: Column) -> Numbers:
    return Numbers.logical(x.missing)


def _is_present(x: Column) -> Numbers:
    return Numbers.logical(~x.missing)


def _is_finite(x: Numbers) -> Numbers:
    return Numbers.logical(np.isfinite(x.values))


def _filled(x: Column, value: Column) -> Column:
    return _ifelse(_is_missing(x), value, x)


def _coalesce(*columns: Column) -> Column:
    return reduce(_filled, columns)


def _nan_to_num(
    x: Numbers, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Numbers:
    return Numbers(np.nan_to_num(x.values, nan=nan, posinf=posinf, neginf=neginf))


def _key_positions(x: Column, mapping: dict[Hashable, Hashable]) -> Indices:
    """Return the position of each row's value among the keys, or -1."""
    position = {key: index for index, key in enumerate(mapping)}
    found = as_labels(x).measured(lambda label: position.get(label, -1))
    return np.nan_to_num(found.values, nan=-1).astype(np.intp)


def _get(mapping: dict[Hashable, Hashable], key: Column, default: Hashable = None) -> Column:
    results = column_of([*mapping.values(), default]).take(_key_positions(key, mapping))
    return Labels.of(results.values) if isinstance(results, Labels) else results


def _map(x: Column, arg: dict[Hashable, Hashable]) -> Column:
    return _get(arg, x)


def _replace(
    x: Column, to_replace: Vector | dict[Hashable, Hashable], value: Vector = ()
) -> Column:
    if isinstance(to_replace, tuple):
        replacements = value * len(to_replace) if len(value) == 1 else value
        to_replace = dict(zip(to_replace, replacements, strict=True))
    is_listed = Numbers.logical(_key_positions(x, to_replace) >= 0)
    return _ifelse(is_listed, _get(to_replace, x), x)


def _as_logical(x: Column) -> Numbers:
    if isinstance(x, Numbers):
        return Numbers.logical(x.values != 0, x.missing)
    truth = {"TRUE": 1.0, "T": 1.0, "FALSE": 0.0, "F": 0.0}
    return as_labels(x).measured(lambda each: truth.get(str(each).upper(), np.nan), Kind.LOGICAL)


FUNCTIONS: dict[str, Function] = {
    **named("== .eq", RowWise(COMPARISONS["=="])),
    **named("!= .ne", RowWise(COMPARISONS["!="])),
    **named("< .lt", RowWise(COMPARISONS["<"])),
    **named("<= .le", RowWise(COMPARISONS["<="])),
    **named("> .gt", RowWise(COMPARISONS[">"])),
    **named(">= .ge", RowWise(COMPARISONS[">="])),
    **named("& &&", RowWise(_all)),
    **named("| ||", RowWise(_any)),
    **named("! ~ not", RowWise(_not)),
    "and": RowWise(_python_and),
    "or": RowWise(_python_or),
    "xor": RowWise(_xor),
    **named("ifelse if_else", RowWise(_ifelse)),
    "np.where": RowWise(_where),
    ".where": RowWise(_kept_where),
    **named(".mask replace", RowWise(_replaced_where)),
    **named("%in% is.element .isin np.isin", RowWise(_is_in)),
    **named("between .between", RowWise(_between)),
    **named(
        "is.na is.nan np.isnan pd.isna .isna .isnull", RowWise(_is_missing, reads_missing=True)
    ),
    **named("pd.notna .notna .notnull", RowWise(_is_present, reads_missing=True)),
    **named("is.finite np.isfinite", RowWise(_is_finite, reads_missing=True)),
    **named("replace_na .fillna", RowWise(_filled, reads_missing=True)),
    "coalesce": RowWise(_coalesce, reads_missing=True),
    "np.nan_to_num": RowWise(_nan_to_num, reads_missing=True),
    ".get": RowWise(_get),
    ".map": RowWise(_map),
    ".replace": RowWise(_replace),
    "as.logical": RowWise(_as_logical),
}
