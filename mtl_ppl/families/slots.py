"""The places in a prior's distribution for which EM may have a closed-form step."""

from enum import Enum, auto
from typing import NamedTuple

from jax import Array

from mtl_ppl.families.mixture import Path


class Role(Enum):
    """What an array is in θ = Λ s + μ + L u, or in a mixture of those."""

    NOISE = auto()  # L
    NOISE_SCALES = auto()  # the diagonal of L
    BASIS = auto()  # Λ
    SOURCE_SCALES = auto()  # the diagonal of Λ
    WEIGHTS = auto()  # of a mixture's components


class Placement(NamedTuple):
    """Where an array is in the distribution that a prior returns."""

    role: Role | None = None  # None if it has none of those, or has it in other units
    path: Path = ()  # to the mixture, if the role is its weights
    stack: tuple[Path, ...] = ()  # the paths to the components, if the role is a matrix of theirs
    has_noise: bool = False
    has_sources: bool = False
    normal_sources: bool = True
    symmetric_sources: bool = True


class Slot(NamedTuple):
    """A parameter of a distribution, as the prior gave it, and its place."""

    value: Array
    placement: Placement
