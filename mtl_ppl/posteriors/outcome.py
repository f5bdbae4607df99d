"""What every engine returns: a posterior, and an account of how the run went."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.base import Posterior
from mtl_ppl.support.types import Values


@dataclass(frozen=True, eq=False)
class Outcome:
    """Why a run stopped, and its diagnostics."""

    stop_reason: StopReason
    history: Floats  # the objective, or the log density, at each step
    log_evidence: float | None = None
    sample_stats: Values = field(default_factory=dict)  # NUTS's, under ArviZ's names
    warnings: tuple[str, ...] = ()
    diagnostics: dict[str, float] = field(default_factory=dict)  # by the names that users see
    sampler: str = ""  # the kernel that NUTS ran, as users see it

    def shifted(self, constant: float) -> "Outcome":
        """Return the outcome with a constant added to the log evidence and the objective."""
        log_evidence = None if self.log_evidence is None else self.log_evidence + constant
        return replace(self, history=self.history + constant, log_evidence=log_evidence)


class Run(NamedTuple):
    """The result of running an engine."""

    posterior: Posterior
    outcome: Outcome
