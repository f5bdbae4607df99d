"""What every engine takes, and the interface of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Number
from typing import NamedTuple

import jax
import numpy as np

from mtl_ppl.core.e_step import ObservedData
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.problem import ModelCall
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.engines import checks
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.posteriors.outcome import Run
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.support.limits import FitSize
from mtl_ppl.support.types import Values


class SurveyDesign(NamedTuple):
    """What sampling weights add to a problem."""

    rows: ChunkedRows  # with their weights within the tasks
    task_weights: Floats  # they add up to the effective number of tasks
    unweighted_gram: Gram  # whose totals, unlike the problem's, do not weight the tasks


class GramProblem(NamedTuple):
    """A problem with each task's rows summarised by a Gram matrix."""

    joint: Joint
    gram: Gram
    rows: ChunkedRows | None  # None if the Gram form is exact
    num_rows: int
    spread: Floats  # a size of each coefficient that would explain the response
    likelihood_start: Values
    call: ModelCall
    size: FitSize
    processes: ProcessGroup = ProcessGroup()
    init: Values | None = None  # an earlier fit's shared sites, to start from
    design: SurveyDesign | None = None
    sample: Callable[[], ObservedData] | None = None  # of the tasks, if they are very many

    @property
    def observed(self) -> ObservedData:
        present = None if self.design is None else self.design.task_weights[None]
        if self.rows is not None:
            return ObservedData(None, self.rows, present=present)
        gram = jax.tree.map(lambda part: np.asarray(part)[None], self.gram)
        return ObservedData(gram, present=present)

    @property
    def unweighted(self) -> "GramProblem":
        """The problem with the same weight for every task. The rows keep theirs."""
        if self.design is None:
            return self
        return self._replace(gram=self.design.unweighted_gram, design=None)

    def require_room(self) -> None:
        """Refuse a problem whose model has grown too large to fit in memory."""
        checks.with_model(self.size, self.joint).require_room_to_fit()


@dataclass(frozen=True)
class Engine(ABC):
    """A way to fit a model. Subclasses are frozen dataclasses of settings."""

    @abstractmethod
    def run(self, problem: GramProblem, seed: int, progress: bool | None) -> Run:
        """Fit the problem with the Gram solver. The caller has switched float64 on."""

    @property
    def name(self) -> str:
        """The engine as it would be typed, with the settings that differ from the defaults."""
        settings = {f.name: f.default for f in fields(self) if f.repr}
        changed = [
            f"{name}={value if isinstance(value, Number) else _short(value)}"
            for name, default in settings.items()
            if (value := getattr(self, name)) != default
        ]
        return f"{type(self).__name__}({', '.join(changed)})"

    @property
    def num_draws(self) -> int:
        """How many draws of every coefficient the fit will keep."""
        return 0

    @property
    def integrates_tasks(self) -> bool:
        """Whether it averages over each task's unknowns, and does not seek their mode."""
        return True

    @property
    def distributes(self) -> bool:
        """Whether `run` works with several processes."""
        return False

    @property
    def uses_hyperprior(self) -> bool:
        """Whether the shared quantities keep their priors, unlike under maximum likelihood."""
        return True


def _short(setting: object) -> str:
    return repr(setting) if isinstance(setting, str) else getattr(setting, "__name__", "...")
