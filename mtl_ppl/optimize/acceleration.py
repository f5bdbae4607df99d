"""Two ways to speed up a fixed-point iteration x ← f(x), from its recent steps.

The residual at a point is f(x) - x. A plain step moves by the residual times a damping factor,
which is at most 1.
"""

from typing import Protocol

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.runtime.processes import ProcessGroup

# The number of recent steps that Anderson's method keeps.
MEMORY = 8

_RIDGE = 1e-10
_MAX_MOMENTUM = 0.85


class Accelerator(Protocol):
    """Chooses the next move from the residual and from the moves that were accepted before."""

    def record(self, move: Floats, change_of_residual: Floats) -> None:
        """Learn from a move that was accepted."""

    def retreat(self, move: Floats, change_of_residual: Floats) -> bool:
        """Learn from a move that was rejected, and return whether the next will differ."""

    def direction(self, residual: Floats, damping: Floats | float) -> Floats: ...


class Anderson:
    """Anderson acceleration: fits a linear model to recent residuals, and moves to its zero.

    In a process group, each process holds its own segment of every vector.
    """

    def __init__(self, size: int, processes: ProcessGroup = ProcessGroup()) -> None:
        self.count = 0
        self._processes = processes
        # Each pair of rows is scaled so that the change in the residual has length 1.
        self._moves, self._changes = np.zeros((2, MEMORY, size))
        self._products = np.zeros((MEMORY, MEMORY))  # the inner products of the changes

    def record(self, move: Floats, change_of_residual: Floats) -> None:
        slot, used = self.count % MEMORY, min(self.count, MEMORY)
        with np.errstate(over="ignore", invalid="ignore"):
            square = _dot(change_of_residual[None], change_of_residual)[0]
            products = _dot(self._changes[:used], change_of_residual)
            square, products = self._processes.sum((square, products))
        if 0 < (length := np.sqrt(square)) < np.inf:
            self._moves[slot] = move / length
            self._changes[slot] = change_of_residual / length
            self._products[slot, :used] = self._products[:used, slot] = products / length
            self._products[slot, slot] = 1.0
            self.count += 1

    def retreat(self, move: Floats, change_of_residual: Floats) -> bool:
        was_extrapolated, self.count = self.count > 0, 0
        return was_extrapolated

    def direction(self, residual: Floats, damping: Floats | float) -> Floats:
        if not (used := min(self.count, MEMORY)):
            return damping * residual
        moves, changes = self._moves[:used], self._changes[:used]
        weights = np.linalg.solve(
            self._products[:used, :used] + _RIDGE * np.eye(used),
            self._processes.sum(_dot(changes, residual)),
        )
        return damping * (residual - _dot(changes.T, weights)) - _dot(moves.T, weights)


class Momentum:
    """Adds a growing fraction of the last move to each plain step.

    Prefer it where the iteration passes many saddle points. Anderson's method moves toward the
    nearest fixed point even if that is a saddle, whereas momentum speeds up the escape from one.
    """

    def __init__(self, size: int, processes: ProcessGroup = ProcessGroup()) -> None:
        self.count = 0
        self._last_move = np.zeros(size)

    def record(self, move: Floats, change_of_residual: Floats) -> None:
        self._last_move = move
        self.count += 1

    def retreat(self, move: Floats, change_of_residual: Floats) -> bool:
        was_extrapolated, self.count = self.count > 0, 0
        return was_extrapolated

    def direction(self, residual: Floats, damping: Floats | float) -> Floats:
        if not self.count:
            return damping * residual
        momentum = min(self.count / (self.count + 3), _MAX_MOMENTUM)
        return damping * residual + momentum * self._last_move


def _dot(matrix: Floats, vector: np.ndarray) -> Floats:
    """Multiply without BLAS, whose threads would keep spinning while the next step needs cores."""
    return np.einsum("ij,j->i", matrix, vector)
