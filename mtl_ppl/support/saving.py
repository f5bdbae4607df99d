"""What `save(rows=)` means, for fits, topic fits and detectors alike."""

from mtl_ppl.support.messages import require_flag

# A summary of fewer rows than this gives them away.
FEWEST_ROWS = 3


def require_rows_argument(rows: object) -> None:
    """Raise unless the argument is True, False or None."""
    if rows is not None:
        require_flag("rows", rows)


def must_choose(reason: str, without_rows: str) -> ValueError:
    """Return the error for a default save that would either give rows away or lose something."""
    return ValueError(
        f"{reason} Pass rows=True to save everything, in a file as private as the data, or "
        f"rows=False to {without_rows}."
    )
