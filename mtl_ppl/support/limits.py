"""The memory limit, and the checks that refuse work that would exceed it."""

from mtl_ppl.support.messages import counted

MEMORY_LIMIT_GB = 16
# Roughly how many Gram matrices per task are in memory at once. An exact likelihood reduces the
# rows to one Gram matrix per task at the start. The others rebuild it at every step.
_GRAM_COPIES_EXACT = 12
_GRAM_COPIES_ITERATIVE = 36


def require_memory(num_values: float, what: str, advice: str) -> None:
    """Raise if this many float64 values would exceed the memory limit.

    The message starts with `what`, which names the work, and ends with `advice`.
    """
    if (gigabytes := num_values * 8 / 1e9) > MEMORY_LIMIT_GB:
        raise ValueError(
            f"{what} would need about {gigabytes:,.0f} GB of memory, and the limit is "
            f"{MEMORY_LIMIT_GB} GB. {advice}"
        )


def require_room_to_fit(
    num_tasks: int, num_features: int, num_terms: int, rows_held: int, components: int = 1
) -> None:
    """Raise if the gram solver's matrices, one per task and component, would exceed the limit.

    `rows_held` is the number of rows that stay in memory, which is 0 for an exact likelihood.
    """
    width = num_terms + 1
    copies = _GRAM_COPIES_EXACT if rows_held == 0 else _GRAM_COPIES_ITERATIVE
    num_values = copies * (num_tasks * num_features * width + width**2)
    require_memory(
        components * (num_values + rows_held * (4 * width + 60)),
        f"Fitting {counted(num_tasks, 'task')} with {counted(num_features, 'varying term')}",
        "Each task would hold a matrix of terms by terms. Let fewer terms vary, or use a model "
        'that holds none: Noisy("diagonal"), SharedComponent(), Subspace(rank) or another prior '
        "in docs/wide.md, with Gaussian(), Bernoulli(), Binomial() or Poisson(), under EM() or "
        "MAP(), and with priors= for its scales alone.",
    )
