"""What every engine returns."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from mtl_ppl.data.columns import Floats
from mtl_ppl.posteriors.base import Findings
from mtl_ppl.priors.base import Values


class StopReason(StrEnum):
    CONVERGED = "converged"
    STEP_LIMIT = "step limit reached"
    STALLED = "no step raised the objective"
    POOR_MIXING = "chains did not mix"
    SEVERAL_MODES = "chains found different modes"
    DIVERGENCES = "divergent transitions"
    FEW_EFFECTIVE_DRAWS = "too few effective draws"


@dataclass(frozen=True, eq=False)
class Outcome:
    """How a run went."""

    stop_reason: StopReason
    history: Floats
    log_evidence: float | None = None
    sample_stats: Values = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    diagnostics: dict[str, float] = field(default_factory=dict)  # by the names that users see


class Run(NamedTuple):
    posterior: Findings
    outcome: Outcome
