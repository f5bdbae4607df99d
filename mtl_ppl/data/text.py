"""Text that would be taken for categories, but is probably something else."""

import unicodedata

import pandas as pd

from mtl_ppl.support.messages import listing, warn

_MANY, _TOO_MANY = 10, 100
# Such as -1,5 or 1e-3.
_NUMBER = r"[-+−]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?"
_GAP = r"\W*|\W*(?:n/?a|n\.a\.|nan|null|missing)\W*"
# Such as $1,200.50, (12), eur 3 or 12.5 kg; then 2024-03, 1/3/24, 12:30 or 3 mar 2024. A range
# such as 18-24 is none of them.
_AMOUNT = r"(?:[a-z]{3} )?\W*\d[\d.,'’\s]*\D{0,8}"
_TIME = r"(?:\d{4}[-/]\d\d?\b|\d\d?([-/.])\d\d?\1\d\d|\d\d?:\d\d|[\w .,-]*\b(?:19|20)\d\d$).*"


def check_categories(column: pd.Series, name: str) -> None:
    """Refuse a column that looks like a quantity, and warn if its levels look like mistakes."""
    distinct = pd.Series(column.unique(), dtype=object)
    advice = f"Convert it to numbers, or write factor({name}) if its values are categories."
    if pd.api.types.infer_dtype(distinct).startswith(("date", "time", "period", "complex")):
        raise ValueError(f"{name!r} holds values such as {distinct[0]}. {advice}")
    text = distinct.map(lambda value: str(value).strip().casefold()).astype(object)
    number, gap = text.str.fullmatch(_NUMBER), text.str.fullmatch(_GAP)
    many = max(_MANY, len(distinct) / 2)
    for what, alike, enough in [
        ("numbers", number, (number | gap).all() and number.any()),
        ("dates or times", text.str.fullmatch(_TIME) & ~number, False),
        ("numbers", number | text.str.fullmatch(_AMOUNT), False),
    ]:
        if enough or alike.sum() >= many:
            example = listing(distinct[~alike][:2].tolist() + distinct[alike][:2].tolist())
            raise ValueError(f"{name!r} holds {what} as text, such as {example}. {advice}")
    if len(distinct) >= _TOO_MANY:
        warn(
            f"{name!r} is text with {len(distinct):,} different values, such as "
            f"{listing(distinct[:2])}, and each gets a coefficient. {advice}"
        )
    warn_of_lookalikes(pd.Index(distinct), f"values of {name!r}", "categories")


def warn_of_lookalikes(values: pd.Index, what: str = "task labels", each: str = "tasks") -> None:
    """Warn if two values differ only in how they were typed, or if one is blank."""
    if values.inferred_type != "string":
        return
    folded = pd.Index(map(_folded, values), dtype=object)
    if folded.has_duplicates:
        pair = values[folded == folded[folded.duplicated()][0]][:2]
        warn(
            f"The {what} {listing(pair)} differ only in case, spaces, a final stop or their "
            f"Unicode form. They are fitted as different {each}."
        )
    if (folded == "").any():
        warn(
            f"One of the {what} is blank, and is fitted as one of the {each}. If it means that "
            "the value is missing, replace it with None."
        )


def _folded(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        text = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", text)))
    return text.strip(" .").casefold()
