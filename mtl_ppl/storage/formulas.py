"""The checks that `schema/fit.py` makes of a saved formula."""

from mtl_ppl.storage.tables import Document
from mtl_ppl.storage.user_code import UserCode


def require_trusted(section: Document, formula: str | None) -> None:
    UserCode(None, None, {}, formula).check_formula(section)


def warn_if_untrusted(section: Document) -> None:
    """Every formula can be loaded."""
