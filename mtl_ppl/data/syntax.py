"""Split an lme4-style formula into pieces that formulaic can read, which have no bar."""

import re
from typing import NamedTuple

_QUOTED = re.compile(r"`[^`]*`|'[^']*'|\"[^\"]*\"")
_NAME = re.compile(r"`([^`]+)`|((?:[^\W\d]|\.)[\w.]*)")
_EXAMPLE = "'y ~ x + (x | task)'"


class ParsedFormula(NamedTuple):
    """The pieces of `response ~ outer + offset(...) + (varying | groups)`, as text.

    For `cbind(successes, failures)`, the response is the successes.
    """

    response: str | None
    failures: str | None
    outer: str
    varying: str
    groups: tuple[str, ...]
    offsets: tuple[str, ...]


def parse(formula: str) -> ParsedFormula:
    """Split a formula into its pieces. The error for unsupported syntax says what to write."""
    if not isinstance(formula, str):
        raise TypeError(f"The formula must be a string such as {_EXAMPLE}, not {type(formula)}.")
    sides = _split(" ".join(formula.splitlines()), "~")
    if len(sides) != 2:
        raise ValueError(f"A formula needs exactly one '~', as in {_EXAMPLE}; got {formula!r}.")
    left, right = sides
    if len(_split(right, "|")) > 1:
        raise ValueError(f"Put the bar inside parentheses, as in {_EXAMPLE}; got {formula!r}.")

    outer, bars, offsets = [], [], []
    # Writing "a - b" as "a + - b" leaves one separator, and formulaic reads both alike.
    for term in filter(None, _split(" + - ".join(_split(right, "-")), "+")):
        if (inside := _enclosed(term, "")) is not None and len(_split(inside, "|")) > 1:
            bars.append(inside)
        elif (inside := _enclosed(term, "offset")) is not None:
            offsets.append(inside)
        elif term == ".":
            raise ValueError("'.' for all other columns is not supported. List the terms.")
        else:
            outer.append(term)
    if len(bars) != 1:
        raise ValueError(
            f"A formula needs exactly one bar term, but {formula!r} has {len(bars)}. Put every "
            "varying term in one bar, as in '(x1 + x2 | task)'. Write a second grouping as a "
            "common term, 'factor(group)', or make each pair a task, '(x | a:b)'."
        )
    varying, groups = _parse_bar(bars[0])
    response, failures = _parse_response(left)
    return ParsedFormula(
        response=response,
        failures=failures,
        outer=" + ".join(outer) or "1",
        varying=varying,
        groups=groups,
        offsets=tuple(offsets),
    )


def _parse_response(left: str) -> tuple[str | None, str | None]:
    """Return the response, and the failures if the left side is a cbind()."""
    if (inside := _enclosed(left, "cbind")) is None:
        return left or None, None
    parts = _split(inside, ",")
    if len(parts) != 2 or not all(parts):
        raise ValueError(
            f"Cannot read {left!r}: write cbind(successes, failures), as in 'cbind(y, n - y)'. "
            "For several responses, use Tasks.from_multioutput."
        )
    successes, failures = parts
    return successes, failures


def _parse_bar(bar: str) -> tuple[str, tuple[str, ...]]:
    """Return the varying terms and the grouping columns of `varying | groups`."""
    varying, *rest = _split(bar, "|")
    if len(rest) == 2 and not rest[0]:
        raise ValueError(
            f"'||' is not supported. Write '({varying} | {rest[1]})' and use "
            'Noisy(covariance="diagonal") for uncorrelated coefficients.'
        )
    if len(rest) > 1 or not varying:
        raise ValueError(f"Cannot read '({bar})'. Write the bar term as in {_EXAMPLE}.")
    if len(nested := _split(rest[0], "/")) > 1:
        raise ValueError(
            f"Nested groups, '{rest[0]}', are not supported. Write "
            f"'({varying} | {':'.join(nested)})' to make each combination a task."
        )
    groups = [column_name(_enclosed(part, "factor") or part) for part in _split(rest[0], ":")]
    if None in groups:
        raise ValueError(
            f"After the bar, write the task column's name or 'a:b', not {rest[0]!r}. "
            "Put an unusual name in `backticks`."
        )
    return varying, tuple(filter(None, groups))


def column_name(text: str) -> str | None:
    """Return the column that the text names, or None if it is an expression."""
    match = _NAME.fullmatch(text)
    return match and (match[1] or match[2])


def names_in(expression: str) -> list[str]:
    """Return the names in a Python expression that could be columns."""
    pattern = r"`([^`]+)`|'[^']*'|\"[^\"]*\"|(?<![\w.])([^\W\d]\w*)\b(?!\s*(?:\(|=[^=]))"
    return [quoted or plain for quoted, plain in re.findall(pattern, expression) if quoted or plain]


def _mask_nested(text: str) -> str:
    """Replace whatever is quoted or inside brackets by underscores, keeping the text's length."""
    depth = 0
    result = []
    for character in _QUOTED.sub(lambda match: "_" * len(match[0]), text):
        depth -= character in ")]}"
        if depth < 0:
            break
        result.append("_" if depth else character)
        depth += character in "([{"
    if depth:
        raise ValueError(f"The brackets in {text!r} do not match.")
    return "".join(result)


def _split(text: str, separator: str) -> list[str]:
    """Split the text at each separator that is outside all quotes and brackets."""
    cuts = [i for i, character in enumerate(_mask_nested(text)) if character == separator]
    return [text[a + 1 : b].strip() for a, b in zip([-1, *cuts], [*cuts, len(text)], strict=True)]


def _enclosed(term: str, function: str) -> str | None:
    """Return x if the term is `function(x)`."""
    match = re.fullmatch(rf"{function}\s*\((_*)\)", _mask_nested(term))
    return term[match.start(1) : match.end(1)].strip() if match else None
