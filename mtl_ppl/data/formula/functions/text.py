"""Functions of text, as R and pandas spell them. Patterns are Python's regular expressions."""

import re
from collections.abc import Callable, Hashable
from functools import reduce

import numpy as np

from mtl_ppl.data.formula.functions.base import Function, RowWise, named
from mtl_ppl.data.formula.values import Column, Kind, Labels, Numbers, Vector, as_labels, as_text

_TO_TEXT = (
    "lower upper title capitalize casefold swapcase strip lstrip rstrip zfill removeprefix "
    "removesuffix"
)
_TO_TRUTH = "startswith endswith isdigit isalpha isalnum isnumeric islower isupper isspace"


def _texts(x: Labels) -> Labels:
    return x.relabelled(as_text)


def _python_method(name: str, kind: Kind | None = None) -> Function:
    """Return a method of `str`, whose result is text unless it has a kind of numbers."""

    def method(x: Labels, pattern: Hashable = None) -> Column:
        def result(text: str) -> float:
            return getattr(text, name)(*(() if pattern is None else (pattern,)))

        return _texts(x).relabelled(result) if kind is None else _texts(x).measured(result, kind)

    return RowWise(method)


def _length(x: Labels) -> Numbers:
    return x.measured(lambda each: len(_pieces(each)), Kind.WHOLE)


def _pieces(label: Hashable) -> str | Vector:
    """Return the characters of text, or the pieces that `split` made of it."""
    return label if isinstance(label, tuple) else as_text(label)


def _slice(
    x: Labels, start: int | None = None, stop: int | None = None, step: int | None = None
) -> Labels:
    return x.relabelled(lambda label: _pieces(label)[start:stop:step])


def _item(x: Labels, i: int) -> Labels:
    def item(label: Hashable) -> Hashable:
        pieces = _pieces(label)
        return pieces[i] if -len(pieces) <= i < len(pieces) else None

    return x.relabelled(item)


def _substring(x: Labels, start: int, stop: int | None = None) -> Labels:
    return _slice(x, max(start, 1) - 1, stop)


def _split(x: Labels, pat: str | None = None, n: int = -1) -> Labels:
    return _texts(x).relabelled(lambda text: tuple(text.split(pat, n)))


def _compiled(pattern: str, is_regex: bool = True, keeps_case: bool = True) -> re.Pattern[str]:
    if is_regex and "[:" in pattern:
        raise ValueError("Classes such as [:digit:] are not read. Write [0-9] or the like.")
    return re.compile(pattern if is_regex else re.escape(pattern), 0 if keeps_case else re.I)


def _matches(x: Labels, find: Callable[[str], object]) -> Numbers:
    return _texts(x).measured(lambda text: find(text) is not None, Kind.LOGICAL)


def _contains(
    x: Labels, pat: str, case: bool = True, *, na: Hashable = None, regex: bool = True
) -> Numbers:
    """`na` has no effect, since a row with a missing value is left out."""
    return _matches(x, _compiled(pat, regex, case).search)


def _match(x: Labels, pat: str, case: bool = True) -> Numbers:
    return _matches(x, _compiled(pat, keeps_case=case).match)


def _fullmatch(x: Labels, pat: str, case: bool = True) -> Numbers:
    return _matches(x, _compiled(pat, keeps_case=case).fullmatch)


def _grepl(pattern: str, x: Labels, ignore_case: bool = False, *, fixed: bool = False) -> Numbers:
    return _contains(x, pattern, not ignore_case, regex=not fixed)


def _is_part(part: str, x: Labels) -> Numbers:
    return x.measured(lambda label: part in _pieces(label), Kind.LOGICAL)


def _count(x: Labels, pat: str) -> Numbers:
    return _texts(x).measured(lambda text: len(_compiled(pat).findall(text)), Kind.WHOLE)


def _extract(x: Labels, pat: str, *, expand: bool = False) -> Labels:
    """`expand` has no effect, since only the first group is returned."""
    return _texts(x).relabelled(lambda text: (found := _compiled(pat).search(text)) and found[1])


def _replace(
    x: Labels, pat: str, repl: str, n: int = -1, *, case: bool = True, regex: bool = False
) -> Labels:
    pattern = _compiled(pat, regex, case)
    replacement = repl if regex else repl.replace("\\", r"\\")
    return _texts(x).relabelled(lambda text: pattern.sub(replacement, text, max(n, 0)))


def _substitution(count: int) -> Function:
    def substitute(
        pattern: str, replacement: str, x: Labels, ignore_case: bool = False, *, fixed: bool = False
    ) -> Labels:
        return _replace(x, pattern, replacement, count, case=not ignore_case, regex=not fixed)

    return RowWise(substitute)


def paste(*columns: Column, sep: str = " ") -> Labels:
    """Join the columns' text, row by row."""

    def join(left: Labels, right: Labels) -> Labels:
        width = len(right.distinct)
        pairs = np.where(left.missing | right.missing, np.nan, left.codes * width + right.codes)
        return Labels.of(pairs).relabelled(
            lambda pair: (
                f"{left.distinct[int(pair // width)]}{sep}{right.distinct[int(pair % width)]}"
            )
        )

    return reduce(join, (_texts(as_labels(column)) for column in columns))


def _paste0(*columns: Column) -> Labels:
    return paste(*columns, sep="")


def _concatenate(x: Labels, others: Labels, sep: str = "") -> Labels:
    return paste(x, others, sep=sep)


def _methods(names: str, kind: Kind | None = None) -> dict[str, Function]:
    return {
        prefix + name: _python_method(name, kind)
        for name in names.split()
        for prefix in (".str.", ".")
    }


# A name without ".str" is how a lambda spells it, as in `lambda s: s.lower()`.
FUNCTIONS: dict[str, Function] = {
    **_methods(_TO_TEXT),
    **_methods(_TO_TRUTH, Kind.LOGICAL),
    **_methods("find rfind", Kind.WHOLE),
    **named("nchar .str.len", RowWise(_length)),
    **named("substr substring", RowWise(_substring)),
    **named(".str.split .split", RowWise(_split)),
    ".str.slice": RowWise(_slice),
    ".str.get": RowWise(_item),
    ".str.contains": RowWise(_contains),
    ".str.match": RowWise(_match),
    ".str.fullmatch": RowWise(_fullmatch),
    ".str.count": RowWise(_count),
    ".str.extract": RowWise(_extract),
    ".str.replace": RowWise(_replace),
    ".str.cat": RowWise(_concatenate),
    "in": RowWise(_is_part),
    "as.character": RowWise(_texts),
    "tolower": _python_method("lower"),
    "toupper": _python_method("upper"),
    "trimws": _python_method("strip"),
    "startsWith": _python_method("startswith", Kind.LOGICAL),
    "endsWith": _python_method("endswith", Kind.LOGICAL),
    "grepl": RowWise(_grepl),
    "sub": _substitution(1),
    "gsub": _substitution(-1),
    "paste": RowWise(paste),
    "paste0": RowWise(_paste0),
}
