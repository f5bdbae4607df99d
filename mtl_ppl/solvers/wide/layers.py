"""The structure that the wide solver needs of a prior: θₖ = mean + basis · sₖ + eₖ.

The three layers are the mean, the basis, and the tasks' own deviations eₖ. Given the scales, the
entries of a layer are independent, and normal or Laplace.
"""

from dataclasses import dataclass
from enum import Enum, auto


class LayerPrior(Enum):
    """The distribution of a layer's entries."""

    NORMAL = auto()  # with one variance for all slopes
    VARIED = auto()  # normal, with a variance for each
    LAPLACE = auto()


@dataclass(frozen=True)
class Layers:
    """The prior of each layer, or None if the model lacks it."""

    mean: LayerPrior | None = None
    own: LayerPrior | None = None
    basis: LayerPrior | None = None
    rank: int = 0
    exponent: float = 2.0  # of the sources, whose density is exp(-|s / a|^exponent)
