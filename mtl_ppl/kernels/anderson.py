"""Anderson acceleration of a fixed-point iteration."""

import numpy as np

from mtl_ppl.data.columns import Floats

MEMORY = 8


class Anderson:
    """Extrapolates from recent steps to where the iteration would stand still."""

    def __init__(self, size: int) -> None:
        self.moves, self.changes = np.zeros((2, MEMORY, size))
        self.products = np.zeros((MEMORY, MEMORY))
        self.count = 0

    def record(self, move: Floats, change_of_residual: Floats) -> None:
        with np.errstate(over="ignore"):
            slot, size = self.count % MEMORY, np.linalg.norm(change_of_residual)
        if 0 < size < np.inf:
            self.moves[slot], self.changes[slot] = move / size, change_of_residual / size
            self.products[slot] = self.products[:, slot] = self.changes @ self.changes[slot]
            self.count += 1

    def direction(self, residual: Floats, mixing: Floats | float) -> Floats:
        used = min(self.count, MEMORY)
        moves, changes = self.moves[:used], self.changes[:used]
        weights = np.linalg.solve(
            self.products[:used, :used] + 1e-10 * np.eye(used), changes @ residual
        )
        return mixing * (residual - weights @ changes) - weights @ moves
