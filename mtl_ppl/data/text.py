"""Detect text columns that would be coded as categories but are probably mistakes."""

import unicodedata

import pandas as pd

from mtl_ppl.support.messages import listing, warn

# A column is refused if this many of its values, and half of them, look like quantities.
_MIN_MATCHES = 10
# A column with this many levels draws a warning.
_MANY_LEVELS = 100
# Numbers such as -1,5 or 1e-3.
_NUMBER = r"[-+−]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?"
# Ways to write a missing value, such as "-" or "n/a".
_MISSING = r"\W*|\W*(?:n/?a|n\.a\.|nan|null|missing)\W*"
# Amounts such as $1,200.50, (12), eur 3 or 12.5 kg, and times such as 2024-03, 1/3/24, 12:30 or
# 3 mar 2024. A range such as 18-24 matches neither, since it is a likely category.
_AMOUNT = r"(?:[a-z]{3} )?\W*\d[\d.,'’\s]*\D{0,8}"
_TIME = r"(?:\d{4}[-/]\d\d?\b|\d\d?([-/.])\d\d?\1\d\d|\d\d?:\d\d|[\w .,-]*\b(?:19|20)\d\d$).*"


def check_categories(column: pd.Series, name: str) -> None:
    """Raise if a column looks like numbers or dates, and warn if its levels look like typos."""
    distinct = pd.Series(column.unique(), dtype=object)
    advice = f"Convert it to numbers, or write factor({name}) if its values are categories."
    if pd.api.types.infer_dtype(distinct).startswith(("date", "time", "period", "complex")):
        raise ValueError(f"{name!r} holds values such as {distinct[0]}. {advice}")
    text = distinct.map(lambda value: str(value).strip().casefold()).astype(object)
    is_number = text.str.fullmatch(_NUMBER)
    is_missing = text.str.fullmatch(_MISSING)
    threshold = max(_MIN_MATCHES, len(distinct) / 2)
    for what, matches, is_conclusive in [
        ("numbers", is_number, (is_number | is_missing).all() and is_number.any()),
        ("dates or times", text.str.fullmatch(_TIME) & ~is_number, False),
        ("numbers", is_number | text.str.fullmatch(_AMOUNT), False),
    ]:
        if is_conclusive or matches.sum() >= threshold:
            example = listing(distinct[~matches][:2].tolist() + distinct[matches][:2].tolist())
            raise ValueError(f"{name!r} holds {what} as text, such as {example}. {advice}")
    if len(distinct) >= _MANY_LEVELS:
        warn(
            f"{name!r} is text with {len(distinct):,} different values, such as "
            f"{listing(distinct[:2])}, and each gets a coefficient. {advice}"
        )
    warn_of_lookalikes(pd.Index(distinct), f"values of {name!r}", "categories")


def warn_of_lookalikes(
    values: pd.Index, what: str = "task labels", fitted_as: str = "tasks"
) -> None:
    """Warn if two values differ only in how they were typed, or if one is blank."""
    if values.inferred_type != "string":
        return
    normalised = pd.Index(map(_normalised, values), dtype=object)
    if normalised.has_duplicates:
        pair = values[normalised == normalised[normalised.duplicated()][0]][:2]
        warn(
            f"The {what} {listing(pair)} differ only in case, spaces, a final stop or their "
            f"Unicode form. They are fitted as different {fitted_as}."
        )
    if (normalised == "").any():
        warn(
            f"One of the {what} is blank, and is fitted as one of the {fitted_as}. If it means "
            "that the value is missing, replace it with None."
        )


def _normalised(text: str) -> str:
    """Return the text without differences of case, outer spaces and stops, or Unicode form."""
    if not (text.isascii() and text.isprintable()):
        text = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", text)))
    return text.strip(" .").casefold()
