"""What every engine takes and returns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from enum import StrEnum
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import Rows
from mtl_ppl.joint import Joint
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.posteriors.base import Posterior
from mtl_ppl.prior import Values


class StopReason(StrEnum):
    CONVERGED = "converged"
    STEP_LIMIT = "step limit reached"
    STALLED = "no step raised the objective"
    POOR_MIXING = "chains did not mix"
    DIVERGENCES = "divergent transitions"


class Problem(NamedTuple):
    """A model and its data, ready for an engine."""

    joint: Joint
    gram: Gram
    rows: Rows | None  # None if the Gram form is exact
    num_rows: int
    prior_start: Values
    likelihood_start: Values


@dataclass(frozen=True, eq=False)
class Run:
    """The outcome of an engine."""

    posterior: Posterior
    gram: Gram
    stop_reason: StopReason
    history: Floats
    log_evidence: float | None = None
    sample_stats: Values = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Engine(ABC):
    """A way to fit a model. Subclasses are frozen dataclasses of settings."""

    @abstractmethod
    def _run(self, problem: Problem, seed: int, progress: bool | None) -> Run:
        """Fit the problem. The caller has switched float64 on."""

    @property
    def _name(self) -> str:
        """The engine as it would be typed, with the settings that differ from the defaults."""
        settings = {f.name: f.default for f in fields(self) if f.repr}
        changed = [f"{n}={v!r}" for n, old in settings.items() if (v := getattr(self, n)) != old]
        return f"{type(self).__name__}({', '.join(changed)})"

    @property
    def _num_draws(self) -> int:
        """How many draws of every coefficient the fit will keep."""
        return 0

    @property
    def _uses_hyperprior(self) -> bool:
        return True

    @property
    def _bound(self) -> str:
        """How the sites of an inexact likelihood are fitted."""
        return "quadrature"


def random_keys(rng: np.random.Generator, *shape: int) -> Any:
    """Return JAX keys as a NumPy array, which takes no compilation to make or to split."""
    return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)


def require_whole(name: str, value: Any, least: int) -> None:
    """Refuse a setting that is not a whole number of at least `least`."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
