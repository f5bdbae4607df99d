"""Refusals that several of the zoo's priors make."""

from mtl_ppl.support.messages import counted


def require_tasks_for(clusters: int, num_tasks: int) -> None:
    if clusters > num_tasks:
        raise ValueError(
            f"{clusters} clusters are more than the {counted(num_tasks, 'task')}. Ask for "
            "fewer, or let Duplicated() find their number."
        )


def require_terms_for(rank: int | None, num_features: int) -> None:
    """Refuse more normal sources than terms, under a normal basis."""
    if rank is not None and rank > num_features:
        raise ValueError(
            f"The rank is {rank}, but the tasks have only {counted(num_features, 'varying term')}, "
            "so the extra sources would add nothing. Lower the rank, or use SparseSources."
        )
