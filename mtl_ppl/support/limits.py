"""The memory limit, and the checks that refuse work that would exceed it."""

from typing import NamedTuple

from mtl_ppl.support.messages import counted

MEMORY_LIMIT_GB = 16

_FEWER_VARYING = (
    "Each task would hold a matrix of terms by terms. Let fewer terms vary, or use a model "
    'that holds none: Noisy("diagonal"), SharedComponent(), Subspace(rank) or another prior '
    "in docs/wide.md, with Gaussian(), Bernoulli(), Binomial(), Poisson() or Categorical(), "
    "under EM() or MAP(), and with priors= for its scales alone."
)
FEWER_COMMON = (
    "Every common term, such as a level of a factor, is a dense column. Merge the rare levels, "
    "drop some common terms, or make the factor with the most levels the task."
)


class _Copies(NamedTuple):
    """About how many arrays of each kind the gram solver has in memory at its peak."""

    design: int  # rows by terms
    column: int  # a value for each row
    varying: int  # tasks by varying terms by varying terms, for each component
    cross: int  # tasks by varying terms by common terms
    cross_per_component: int
    square: int  # terms by terms


# `inference/peak_memory.py` compares these with measurements. An exact likelihood reduces the rows
# to Gram matrices once. The others rebuild them at every step, and EM extrapolates from the last 8.
_EXACT = _Copies(design=2, column=8, varying=12, cross=3, cross_per_component=3, square=18)
_INEXACT = _Copies(design=7, column=30, varying=36, cross=2, cross_per_component=34, square=42)
# The further copies of the design that standard errors take under sampling weights.
_SANDWICH_DESIGNS = 6
# The copies of each draw of a coefficient that a sampler makes.
_DRAWS_OF_VARYING, _DRAWS_OF_COMMON = 4, 10
# With the shared quantities fixed, a matrix of terms by terms is made once and not iterated.
_SQUARES_TO_ADAPT = 3


def require_memory(num_values: float, what: str, advice: str) -> None:
    """Raise if this many float64 values would exceed the memory limit.

    The message starts with `what`, which names the work, and ends with `advice`.
    """
    if (gigabytes := num_values * 8 / 1e9) > MEMORY_LIMIT_GB:
        raise ValueError(
            f"{what} would need about {gigabytes:,.0f} GB of memory, and the limit is "
            f"{MEMORY_LIMIT_GB} GB. {advice}"
        )


class FitSize(NamedTuple):
    """The sizes that decide how much memory the gram solver takes."""

    num_tasks: int
    num_varying: int
    num_common: int
    exact: bool = True  # whether the likelihood is
    num_rows: int = 0
    shares_design: bool = False  # whether every task has the same rows of the design
    components: int = 1
    num_linear: int = 0  # the length of the linear block, if it is known
    num_draws: int = 0
    has_sampling_weights: bool = False

    @property
    def values_to_fit(self) -> int:
        """The number of float64 values at the peak of a fit, with the data."""
        width = max(self._num_terms, self.num_linear) + 1
        per_draw = _DRAWS_OF_VARYING * (self.num_tasks + self.num_varying) * self.num_varying
        per_draw += _DRAWS_OF_COMMON * self.num_common
        sandwich = _SANDWICH_DESIGNS * self.num_rows * width if self.has_sampling_weights else 0
        shared = self._copies.square * width**2
        return self._values_of_data + shared + sandwich + self.num_draws * per_draw

    @property
    def values_to_adapt(self) -> int:
        """The same for inferring these tasks from these rows, given the shared quantities."""
        # Unlike a fit, this rounds the number of rows up, and takes all the tasks at once.
        return 3 * self._values_of_data // 2 + _SQUARES_TO_ADAPT * self._num_terms**2

    def require_room_to_fit(self) -> None:
        self._require_room(self.values_to_fit)

    def require_room_to_adapt(self) -> None:
        self._require_room(self.values_to_adapt)

    @property
    def _copies(self) -> _Copies:
        return _EXACT if self.exact else _INEXACT

    @property
    def _num_terms(self) -> int:
        return self.num_varying + self.num_common

    @property
    def _values_of_rows(self) -> int:
        design_rows = self.num_rows // self.num_tasks if self.shares_design else self.num_rows
        design = self._copies.design * design_rows * self._num_terms
        return design + self._copies.column * self.num_rows

    @property
    def _values_of_data(self) -> int:
        """The values in the rows, and in the tasks' matrices."""
        copies = self._copies
        varying = self.components * copies.varying * (self.num_varying + 1)
        cross = (copies.cross + self.components * copies.cross_per_component) * self.num_common
        return self._values_of_rows + self.num_tasks * self.num_varying * (varying + cross)

    def _require_room(self, num_values: int) -> None:
        terms, advice = counted(self.num_varying, "varying term"), _FEWER_VARYING
        if self.num_common > self.num_varying:
            terms, advice = f"{terms} and {counted(self.num_common, 'common term')}", FEWER_COMMON
        what = f"Fitting {counted(self.num_tasks, 'task')} with {terms}"
        if 2 * self._values_of_rows > num_values:
            what += f" to {counted(self.num_rows, 'row')}"
            advice = f"Most of that is copies of the rows, so fit fewer of them. {advice}"
        require_memory(num_values, what, advice)
