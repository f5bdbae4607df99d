"""Multiply by the inverse Hessian of limited-memory BFGS, by the two-loop recursion."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from mtl_ppl.data.columns import Floats


class Pair(NamedTuple):
    """A step and the change in the gradient of what is minimised, at some of the variables."""

    where: np.ndarray | slice  # their indices, or the slice of all
    step: Floats
    change: Floats
    product: float

    def add(self, target: Floats, factor: float, values: Floats) -> None:
        """Add a multiple of `values` to those variables of `target`, in place."""
        if isinstance(self.where, slice):
            blas.daxpy(values, target, a=factor)
        else:
            target[self.where] += factor * values


def multiply_in_place(
    vector: Floats, pairs: Sequence[Pair], diagonal: Floats, multiple: float = 1.0
) -> Floats:
    """Multiply by a multiple of a diagonal matrix, as corrected by these pairs, oldest first."""
    weights = []
    for pair in reversed(pairs):
        weights.append(pair.step @ vector[pair.where] / pair.product)
        pair.add(vector, -weights[-1], pair.change)
    vector *= diagonal
    vector *= multiple
    for pair, weight in zip(pairs, reversed(weights), strict=True):
        pair.add(vector, weight - pair.change @ vector[pair.where] / pair.product, pair.step)
    return vector
