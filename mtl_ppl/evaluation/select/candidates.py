"""The zoo's priors that `select` tries, and the order in which it tries their sizes."""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpyro.distributions as dist

from mtl_ppl.priors import parts
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.zoo.clusters import Clusters
from mtl_ppl.priors.zoo.duplicated import Duplicated
from mtl_ppl.priors.zoo.evolving import Evolving
from mtl_ppl.priors.zoo.independent import Independent
from mtl_ppl.priors.zoo.noisy import Noisy
from mtl_ppl.priors.zoo.pooled import Pooled
from mtl_ppl.priors.zoo.relevant_dimensions import RelevantDimensions
from mtl_ppl.priors.zoo.shared_component import SharedComponent
from mtl_ppl.priors.zoo.sparse_basis import SparseBasis
from mtl_ppl.priors.zoo.sparse_sources import SparseSources
from mtl_ppl.priors.zoo.subspace import Subspace

BASELINES = Independent(), Pooled()
_SIZES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32)
_TASKS_PER_CLUSTER = 4
_MOST_ATOMS = 32


class Candidate(NamedTuple):
    prior: Prior
    parameters: int  # how many numbers it learns that tasks share
    stand_in: Prior | None = None  # that the folds fit in its place


class Judge(Protocol):
    def enter(self, candidate: Candidate) -> None:
        """Cross-validate a candidate."""

    def lead(self, candidate: Candidate, rival: Candidate) -> float:
        """Return by how many standard errors the first is ahead: -inf if it failed."""


class Scope(NamedTuple):
    """What limits the search."""

    num_tasks: int
    num_features: int
    wide: bool
    timed: bool


@dataclass(frozen=True)
class _FewAtoms(Duplicated):
    """Tasks that all differ would ask for an atom each, and for most of the search's time."""

    def __call__(self, space: Space) -> dist.Distribution:
        mean, spread = parts.mean(space), parts.covariance(space, "diagonal")
        process = parts.dirichlet_process(space, mean, spread, max_truncation=_MOST_ATOMS)
        return space.from_standard(process)


def search(judge: Judge, scope: Scope) -> None:
    """Try each scenario, and larger sizes of it for as long as each gains a standard error."""
    K, F = scope.num_tasks, scope.num_features
    full = F + F * (F + 1) // 2  # a mean and a covariance

    def enter(prior: Prior, parameters: int, stand_in: Prior | None = None) -> Candidate:
        judge.enter(candidate := Candidate(prior, parameters, stand_in))
        return candidate

    def grow(enter_size: Callable[[int], Candidate], sizes: list[int], rival: Candidate) -> Any:
        """Return the best size and its candidate. A first size far behind the rival ends it."""
        best = None
        for size in sizes:
            if judge.lead(candidate := enter_size(size), rival) <= (1 if best else -1):
                break
            best, rival = size, candidate
        return best, rival

    def factored(kind: Any, rank: int) -> Candidate:
        return enter(kind(rank), (2 + rank) * F)

    def clusters(tied: bool, n: int) -> Candidate:
        return enter(Clusters(n, tied=tied), n - 1 + (full + (n - 1) * F if tied else n * full))

    for baseline, parameters in zip(BASELINES, (2, F), strict=True):
        enter(baseline, parameters)
    enter(RelevantDimensions(), F + 1)
    enter(SharedComponent(own="laplace"), F + 2)
    if F > 1:
        ranks = [rank for rank in _SIZES if rank < min(F, K)]
        rank, subspace = grow(partial(factored, Subspace), ranks, enter(Noisy("diagonal"), 2 * F))
        factored(SparseBasis, rank or 1)
        # Sparse sources can tell apart more directions than there are terms.
        ranks = [size for size in _SIZES if (rank or 1) <= size < min(2 * F + 1, K)]
        grow(partial(factored, SparseSources), ranks, subspace)
    if scope.wide:
        return

    noisy = enter(Noisy(), full)
    numbers = [n for n in _SIZES[1:] if n <= max(2, K // _TASKS_PER_CLUSTER)]
    if number := grow(partial(clusters, False), numbers, noisy)[0]:
        grow(partial(clusters, True), [n for n in numbers if n >= number], noisy)
    enter(Duplicated(), 2 * F + Duplicated.truncation * (F + 1), _FewAtoms())
    if scope.timed:
        enter(Evolving(), full)
        enter(Evolving(reverting=True), full + 1)


def name_of(prior: Any) -> str:
    """Return a prior as it would be typed."""
    settings = [
        repr(value) if own.default is MISSING else f"{own.name}={value!r}"
        for own in fields(prior)
        if (value := getattr(prior, own.name)) != own.default
    ]
    return f"{type(prior).__name__}({', '.join(settings)})"
