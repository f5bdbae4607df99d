"""Why an iteration or a sampler stopped."""

from enum import StrEnum


class StopReason(StrEnum):
    CONVERGED = "converged"
    STEP_LIMIT = "step limit reached"
    STALLED = "no step raised the objective"
    POOR_MIXING = "chains did not mix"
    SEVERAL_MODES = "chains found different modes"
    DIVERGENCES = "divergent transitions"
    FEW_EFFECTIVE_DRAWS = "too few effective draws"
