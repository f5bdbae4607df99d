"""The size limit, and the refusal beyond it."""

from mtl_ppl.support.messages import counted

MEMORY_LIMIT_GB = 16
# Roughly how many Gram matrices per task are alive at once, if the likelihood is exact or not.
_GRAM_COPIES = {True: 12, False: 36}


def require_memory(cells: float, what: str, advice: str) -> None:
    """Refuse work that would hold more float64 values than the limit allows."""
    if (gigabytes := cells * 8 / 1e9) > MEMORY_LIMIT_GB:
        raise ValueError(
            f"{what} would need about {gigabytes:,.0f} GB of memory, and the limit is "
            f"{MEMORY_LIMIT_GB} GB. {advice}"
        )


def require_room_to_fit(
    num_tasks: int, num_features: int, num_terms: int, rows_held: int, components: int = 1
) -> None:
    """Refuse a fit whose matrices per task and component would not fit in memory."""
    width = num_terms + 1
    cells = _GRAM_COPIES[rows_held == 0] * (num_tasks * num_features * width + width**2)
    require_memory(
        components * (cells + rows_held * (4 * width + 60)),
        f"Fitting {counted(num_tasks, 'task')} with {counted(num_features, 'varying term')}",
        "Each task would hold a matrix of terms by terms. Let fewer terms vary, or use a model "
        'that holds none: Noisy("diagonal"), SharedComponent(), Subspace(rank) or another prior '
        "in docs/wide.md, with Gaussian(), Bernoulli(), Binomial() or Poisson(), under EM() or "
        "MAP(), and with priors= for its scales alone.",
    )
