"""The size limit, and the refusal beyond it."""

MEMORY_LIMIT_GB = 16


def require_memory(cells: float, what: str, advice: str) -> None:
    """Refuse work that would hold more float64 values than the limit allows."""
    if (gigabytes := cells * 8 / 1e9) > MEMORY_LIMIT_GB:
        raise ValueError(
            f"{what} would need about {gigabytes:,.0f} GB of memory, and the limit is "
            f"{MEMORY_LIMIT_GB} GB. {advice}"
        )
