"""The zoo's priors that `select` tries, and the order in which it tries their sizes."""

from collections.abc import Callable, Iterable
from dataclasses import MISSING, fields
from functools import partial
from typing import Any, NamedTuple

from mtl_ppl.models.clusters import Clusters
from mtl_ppl.models.duplicated import Duplicated
from mtl_ppl.models.evolving import Evolving
from mtl_ppl.models.independent import Independent
from mtl_ppl.models.noisy import Noisy
from mtl_ppl.models.pooled import Pooled
from mtl_ppl.models.relevant_dimensions import RelevantDimensions
from mtl_ppl.models.shared_component import SharedComponent
from mtl_ppl.models.sparse_basis import SparseBasis
from mtl_ppl.models.sparse_sources import SparseSources
from mtl_ppl.models.subspace import Subspace
from mtl_ppl.prior import Prior

_SIZES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32)
_TASKS_PER_CLUSTER = 4

# From a prior, and how many numbers it learns that tasks share, to its score: -inf if it failed.
Attempt = Callable[[Prior, int], float]


class Scope(NamedTuple):
    """What limits the search."""

    num_tasks: int
    num_features: int
    wide: bool
    timed: bool


def search(attempt: Attempt, scope: Scope) -> None:
    """Try each scenario, and larger sizes of it for as long as the score rises."""
    K, F = scope.num_tasks, scope.num_features
    full = F + F * (F + 1) // 2  # a mean and a covariance

    def grow(make: Callable[[int], tuple[Prior, int]], sizes: Iterable[int], score: float) -> Any:
        best = None
        for size in sizes:
            if (new := attempt(*make(size))) <= score:
                break
            best, score = size, new
        return best, score

    def factored(kind: Any, rank: int) -> tuple[Prior, int]:
        return kind(rank), (2 + rank) * F

    def clusters(tied: bool, n: int) -> tuple[Prior, int]:
        return Clusters(n, tied=tied), n - 1 + (full + (n - 1) * F if tied else n * full)

    attempt(Independent(), 2)
    attempt(Pooled(), F)
    attempt(RelevantDimensions(), F + 1)
    attempt(SharedComponent(own="laplace"), F + 2)
    diagonal = attempt(Noisy("diagonal"), 2 * F) if F > 1 else -float("inf")
    if F > 1:
        ranks = [rank for rank in _SIZES if rank < min(F, K)]
        rank, gaussian = grow(partial(factored, Subspace), ranks, diagonal)
        rank = rank or 1
        attempt(*factored(SparseBasis, rank))
        # Sparse sources can tell apart more directions than there are terms.
        larger = [size for size in _SIZES if rank <= size < min(2 * F + 1, K)]
        grow(partial(factored, SparseSources), larger, gaussian)
    if scope.wide:
        return

    noisy = attempt(Noisy(), full)
    numbers = [n for n in _SIZES[1:] if n <= max(2, K // _TASKS_PER_CLUSTER)]
    number, untied = grow(partial(clusters, False), numbers, noisy)
    if number:
        grow(partial(clusters, True), [n for n in numbers if n >= number], min(noisy, untied))
    attempt(Duplicated(), 2 * F + Duplicated.truncation * (F + 1))
    if scope.timed:
        attempt(Evolving(), full)
        attempt(Evolving(reverting=True), full + 1)


def name_of(prior: Any) -> str:
    """Return a prior as it would be typed."""
    settings = [
        repr(value) if own.default is MISSING else f"{own.name}={value!r}"
        for own in fields(prior)
        if (value := getattr(prior, own.name)) != own.default
    ]
    return f"{type(prior).__name__}({', '.join(settings)})"
