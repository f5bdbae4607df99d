"""When an iteration or a sampler stops, and why it did."""

from enum import StrEnum

_LARGEST_MEAN_WEIGHT = 20


class StopReason(StrEnum):
    CONVERGED = "converged"
    STEP_LIMIT = "step limit reached"
    STALLED = "no step raised the objective"
    DEGENERATE = "the mode is degenerate"
    UNSOLVED = "a linear system could not be solved"
    POOR_MIXING = "chains did not mix"
    SEVERAL_MODES = "chains found different modes"
    DIVERGENCES = "divergent transitions"
    FEW_EFFECTIVE_DRAWS = "too few effective draws"


class NotFiniteError(FloatingPointError):
    """The objective is not finite. A caller that knows the model adds the likely causes."""


def rows_for_tolerance(total_weight: float, num_rows: int) -> float:
    """Return the number by which a tolerance in nats per row is multiplied.

    Huge frequency weights say no more about how tasks differ than moderate ones do, so they must
    not loosen the tolerance further.
    """
    return min(float(total_weight), float(_LARGEST_MEAN_WEIGHT * num_rows))
