"""Anderson acceleration of a fixed-point iteration."""

from typing import Any

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.runtime.processes import ProcessGroup

MEMORY = 8


class Anderson:
    """Extrapolates from recent steps to where the iteration would stand still."""

    def __init__(self, size: int, processes: ProcessGroup = ProcessGroup()) -> None:
        """Each process of a team holds a part of every vector."""
        self.moves, self.changes = np.zeros((2, MEMORY, size))
        self.products = np.zeros((MEMORY, MEMORY))
        self.count, self.processes = 0, processes

    def record(self, move: Floats, change_of_residual: Floats) -> None:
        slot, used = self.count % MEMORY, min(self.count, MEMORY)
        with np.errstate(over="ignore", invalid="ignore"):
            square = _dot(change_of_residual[None], change_of_residual)[0]
            square, products = self.processes.sum(
                (square, _dot(self.changes[:used], change_of_residual))
            )
        if 0 < (size := np.sqrt(square)) < np.inf:
            self.moves[slot], self.changes[slot] = move / size, change_of_residual / size
            self.products[slot, :used] = self.products[:used, slot] = products / size
            self.products[slot, slot] = 1.0
            self.count += 1

    def direction(self, residual: Floats, mixing: Floats | float) -> Floats:
        if not (used := min(self.count, MEMORY)):
            return mixing * residual
        moves, changes = self.moves[:used], self.changes[:used]
        weights = np.linalg.solve(
            self.products[:used, :used] + 1e-10 * np.eye(used),
            self.processes.sum(_dot(changes, residual)),
        )
        return mixing * (residual - _dot(changes.T, weights)) - _dot(moves.T, weights)


def _dot(matrix: Floats, vector: Any) -> Any:
    """Not by BLAS, whose threads would go on spinning while the next step needs the cores."""
    return np.einsum("ij,j->i", matrix, vector)
