"""The zoo's priors that `select` tries, and the order in which it tries their sizes."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpyro.distributions as dist

from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.model import Model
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

_SIZES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32)
_MIN_TASKS_PER_CLUSTER = 4
_MAX_ATOMS = 32
# With this, slopes do not vary to speak of, and only the intercept does.
_SAME_SLOPES = {"slope_scale": 1e-4}


class Setting(NamedTuple):
    """What all the candidates' models have in common."""

    likelihood: BaseLikelihood
    groups: Mapping[str, Prior]  # the priors of further grouping factors

    def model(self, prior: Prior, priors: Mapping[str, float] | None = None) -> Model:
        return Model(prior, self.likelihood, priors, groups=self.groups)


class Candidate(NamedTuple):
    """A prior that `select` may choose."""

    prior: Prior
    num_parameters: int  # how many shared values it learns
    fold_prior: Prior | None = None  # a cheaper version of it, which the folds fit instead
    slopes_vary: bool = True
    # Whether it is too plain to explain an outlying row away, and so can serve as the reference.
    is_baseline: bool = False
    is_costly: bool = False  # whether its folds take so long that it is dropped if far behind

    @property
    def name(self) -> str:
        return name_of(self.prior) if self.slopes_vary else "varying intercepts"

    def model(self, setting: Setting, *, for_folds: bool = False) -> Model:
        prior = (self.fold_prior or self.prior) if for_folds else self.prior
        return setting.model(prior, None if self.slopes_vary else _SAME_SLOPES)


class Scorer(Protocol):
    """What the search reports its candidates to, and asks about their scores."""

    def score(self, candidate: Candidate) -> None:
        """Cross-validate a candidate, and record the result."""

    def advantage(self, candidate: Candidate, rival: Candidate) -> float:
        """Return by how many standard errors the candidate beats the rival: -inf if it failed."""


class SearchLimits(NamedTuple):
    """The facts about the data that decide which priors and sizes are tried."""

    num_tasks: int
    num_features: int
    intercept_varies: bool
    is_wide: bool
    labels_are_times: bool


class _BestSize(NamedTuple):
    """Where a search over one prior's sizes ended."""

    size: int | None  # None if even the first size was far behind the rival
    candidate: Candidate  # of that size, or else the rival


@dataclass(frozen=True)
class _FewAtoms(Duplicated):
    """`Duplicated` with a limit on its number of atoms.

    Without the limit, tasks that all differ would get an atom each, and this one candidate would
    take most of the search's time.
    """

    def __call__(self, space: Space) -> dist.Distribution:
        mean, spread = parts.mean(space), parts.covariance(space, "diagonal")
        process = parts.dirichlet_process(space, mean, spread, max_truncation=_MAX_ATOMS)
        return space.from_standard(process)


def search(scorer: Scorer, limits: SearchLimits) -> None:
    """Score each of the zoo's priors, at larger sizes for as long as each gains a standard error.

    Symbols: K = number of tasks, F = number of features.
    """
    K, F = limits.num_tasks, limits.num_features
    gaussian_parameters = F + F * (F + 1) // 2  # a mean and a full covariance

    def score(prior: Prior, num_parameters: int) -> Candidate:
        scorer.score(candidate := Candidate(prior, num_parameters))
        return candidate

    def score_costly(
        prior: Prior, num_parameters: int, fold_prior: Prior | None = None
    ) -> Candidate:
        scorer.score(candidate := Candidate(prior, num_parameters, fold_prior, is_costly=True))
        return candidate

    def score_low_rank(prior_of_rank: Callable[[int], Prior], rank: int) -> Candidate:
        return score_costly(prior_of_rank(rank), (2 + rank) * F)

    def score_clusters(count: int, tied: bool) -> Candidate:
        num_weights = count - 1
        of_clusters = gaussian_parameters + (count - 1) * F if tied else count * gaussian_parameters
        return score_costly(Clusters(count, tied=tied), num_weights + of_clusters)

    scorer.score(Candidate(Independent(), 2, is_baseline=True))
    scorer.score(Candidate(Pooled(), F, is_baseline=True))
    if F > 1 and limits.intercept_varies and not limits.is_wide:
        scorer.score(Candidate(Noisy("isotropic"), F + 1, slopes_vary=False, is_baseline=True))
    noisy = None if limits.is_wide else score(Noisy(), gaussian_parameters)
    score(RelevantDimensions(), F + 1)
    score(SharedComponent(own="laplace"), F + 2)
    if F > 1:
        diagonal = score(Noisy("diagonal"), 2 * F)
        ranks = [rank for rank in _SIZES if rank < min(F, K)]
        subspace = _grow(scorer, partial(score_low_rank, Subspace), ranks, diagonal)
        best_rank = subspace.size or 1
        score_low_rank(SparseBasis, best_rank)
        # Sparse sources can tell apart more directions than there are terms.
        ranks = [rank for rank in _SIZES if best_rank <= rank < min(2 * F + 1, K)]
        _grow(scorer, partial(score_low_rank, SparseSources), ranks, subspace.candidate)
    if noisy is None:
        return

    counts = [count for count in _SIZES if 2 <= count <= max(2, K // _MIN_TASKS_PER_CLUSTER)]
    untied = _grow(scorer, partial(score_clusters, tied=False), counts, noisy)
    if untied.size:
        counts = [count for count in counts if count >= untied.size]
        _grow(scorer, partial(score_clusters, tied=True), counts, noisy)
    score_costly(Duplicated(), 2 * F + Duplicated.truncation * (F + 1), _FewAtoms())
    if limits.labels_are_times:
        score(Evolving(), gaussian_parameters)
        score(Evolving(reverting=True), gaussian_parameters + 1)


def _grow(
    scorer: Scorer, score_size: Callable[[int], Candidate], sizes: list[int], rival: Candidate
) -> _BestSize:
    """Score the sizes in turn, until one fails to beat the last by a standard error.

    The first size need only be less than a standard error behind the rival.
    """
    best = _BestSize(None, rival)
    for size in sizes:
        candidate = score_size(size)
        needed = 1 if best.size else -1
        if scorer.advantage(candidate, best.candidate) <= needed:
            break
        best = _BestSize(size, candidate)
    return best


def name_of(prior: Prior) -> str:
    """Return one of the zoo's priors as a user would type it, without its default arguments."""
    assert is_dataclass(prior)
    arguments = [
        repr(value) if field.default is MISSING else f"{field.name}={value!r}"
        for field in fields(prior)
        if (value := getattr(prior, field.name)) != field.default
    ]
    return f"{type(prior).__name__}({', '.join(arguments)})"
