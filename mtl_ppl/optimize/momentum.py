"""Acceleration of a fixed-point iteration that passes many saddles."""

from mtl_ppl.data.columns import Floats
from mtl_ppl.runtime.processes import ProcessGroup

_MOST = 0.85


class Momentum:
    """Adds a growing share of the last move, and stands in for `Anderson`.

    Anderson's method heads for the nearest fixed point, though that be a saddle. Momentum speeds
    the way out of one.
    """

    def __init__(self, size: int, processes: ProcessGroup) -> None:
        self.count = 0

    def record(self, move: Floats, change_of_residual: Floats) -> None:
        self._move, self.count = move, self.count + 1

    def direction(self, residual: Floats, mixing: Floats | float) -> Floats:
        if not self.count:
            return mixing * residual
        return mixing * residual + min(self.count / (self.count + 3), _MOST) * self._move
