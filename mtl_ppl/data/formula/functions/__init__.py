"""The one table of what an expression may do, for a typed formula and for a saved one alike.

A method's name starts with a dot, and its owner is its first argument.
"""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches

from mtl_ppl.data.formula.functions import (
    arithmetic,
    bases,
    categories,
    constants,
    conversions,
    dates,
    logic,
    summaries,
    text,
)
from mtl_ppl.data.formula.functions.base import Function, shown

FUNCTIONS: Mapping[str, Function] = {
    **arithmetic.FUNCTIONS,
    **bases.FUNCTIONS,
    **categories.FUNCTIONS,
    **constants.FUNCTIONS,
    **conversions.FUNCTIONS,
    **dates.FUNCTIONS,
    **logic.FUNCTIONS,
    **summaries.FUNCTIONS,
    **text.FUNCTIONS,
}

_AS_A_COLUMN = "Compute it as a column, in the training data and in new data."
# What is known to read other rows, by the last word of its name, with the advice for each.
_READS_OTHER_ROWS = {
    name: advice
    for names, advice in {
        "lag lead shift diff ediff1d pct_change gradient roll rolling expanding ewm rollmean "
        "convolve filter cumsum cumprod cummax cummin cummean cumcount accumulate ffill bfill "
        "interpolate unwrap rev flip head tail first last iloc loc iat at take index seq_along "
        "seq_len row_number rep repeat tile duplicated dot matmul reduce": _AS_A_COLUMN,
        "rank dense_rank min_rank percent_rank cume_dist ntile ecdf order sort sorted sort_values "
        "argsort argmax argmin idxmax idxmin searchsorted": (
            f"{_AS_A_COLUMN} For groups of equal size, write qcut(x, 4)."
        ),
        "ave groupby transform agg aggregate tapply by table value_counts bincount resid "
        "residuals": _AS_A_COLUMN,
        "len length nrow NROW n size shape count nunique n_distinct nlevels any all": (
            "Write the number itself. For the length of text, write nchar(x)."
        ),
        "unique levels categories factorize match": (
            "To number a factor's levels, write as.numeric(factor(x))."
        ),
    }.items()
    for name in names.split()
}
_ADVICE = {
    **dict.fromkeys(
        ["s", "te", "ti", "rcs", "pspline", "lo"], "For a smooth curve, write ns(x, df=4)."
    ),
    **dict.fromkeys(["case_when", "switch"], "Write one ifelse() inside another."),
    **dict.fromkeys(
        ["diag", "us", "ar1"],
        "Write the bar in parentheses alone, and choose a prior for its terms.",
    ),
    "offset": "Add offset() to the formula on its own, with '+'.",
    "ln": "The natural logarithm is log().",
}


def look_up(name: str) -> Function:
    """Return the function of this name, or raise an error that says why there is none."""
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    if advice := _READS_OTHER_ROWS.get(name.rpartition(".")[2]):
        raise ValueError(
            f"{shown(name)} depends on other rows, so it would change at prediction. {advice}"
        )
    alike = (known for known in FUNCTIONS if known.startswith(".") == name.startswith("."))
    advice = _ADVICE.get(name) or suggestion(name, alike).strip() or _AS_A_COLUMN
    raise ValueError(f"{shown(name)} is not among the functions that a formula can use. {advice}")


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a question that offers the nearest known name, if one is near."""
    by_folded = {each.casefold(): each for each in known}
    nearest = get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.65)
    return f"Did you mean {by_folded[nearest[0]]!r}? " if nearest else ""
