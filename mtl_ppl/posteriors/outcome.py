"""What every engine returns."""

from dataclasses import dataclass, field
from typing import NamedTuple

from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.base import Posterior
from mtl_ppl.priors.base import Values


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
    posterior: Posterior
    outcome: Outcome
