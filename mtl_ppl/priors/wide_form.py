"""A prior as wide data needs it: θₖ = mean + basis · sₖ + eₖ, with independent entries in each.

Every entry is normal given its variance, scale² · ρ. A layer has one learned scale, and its law
says what the relative variances ρ are.
"""

from dataclasses import dataclass
from enum import Enum, auto


class Law(Enum):
    NORMAL = auto()  # ρ = 1
    LAPLACE = auto()  # ρ stands in for a Laplace law, entry by entry
    VARIED = auto()  # a ρ per feature, with an inverse gamma prior


@dataclass(frozen=True)
class Layers:
    """The law of each layer's slopes, or None if it has none."""

    mean: Law | None = None
    own: Law | None = None
    basis: Law | None = None
    rank: int = 0
    exponent: float = 2.0  # of the sources, whose density is exp(-|s / a|^exponent)
    intercept_sd: float | None = None  # if the intercepts are unrelated, and this wide
