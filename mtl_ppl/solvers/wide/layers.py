"""Describe a prior for the wide solver: θₖ = mean + basis · sₖ + eₖ, with independent entries.

The three layers are the mean, the basis, and the tasks' own deviations eₖ. Every entry of a layer
is normal given its variance, scale² · ρ. A layer has one learned scale, and its `LayerPrior` says
how the relative variances ρ are set.
"""

from dataclasses import dataclass
from enum import Enum, auto

from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.zoo import independent
from mtl_ppl.priors.zoo.independent import Independent
from mtl_ppl.priors.zoo.noisy import Noisy
from mtl_ppl.priors.zoo.pooled import Pooled
from mtl_ppl.priors.zoo.relevant_dimensions import RelevantDimensions
from mtl_ppl.priors.zoo.shared_component import SharedComponent
from mtl_ppl.priors.zoo.sparse_basis import SparseBasis
from mtl_ppl.priors.zoo.sparse_sources import SparseSources
from mtl_ppl.priors.zoo.subspace import Subspace


class LayerPrior(Enum):
    """The distribution of a layer's entries."""

    NORMAL = auto()  # ρ = 1
    LAPLACE = auto()  # each entry's ρ is set to shrink it as a Laplace distribution would
    VARIED = auto()  # a ρ per feature, with an inverse gamma prior


@dataclass(frozen=True)
class Layers:
    """The prior of each layer's slopes, or None if the model lacks that layer."""

    mean: LayerPrior | None = None
    own: LayerPrior | None = None
    basis: LayerPrior | None = None
    rank: int = 0
    exponent: float = 2.0  # of the sources, whose density is exp(-|s / a|^exponent)
    intercept_sd: float | None = None  # the intercepts' fixed prior sd, if they share nothing


def layers_of(prior: Prior) -> Layers | None:
    """Return the layers of a prior, or None if it is not one that the wide solver knows."""
    normal, varied, laplace = LayerPrior.NORMAL, LayerPrior.VARIED, LayerPrior.LAPLACE
    match prior:
        case Independent():
            return Layers(own=normal, intercept_sd=independent.INTERCEPT_SD)
        case Pooled():
            return Layers(mean=normal)
        case Noisy(covariance="isotropic"):
            return Layers(mean=normal, own=normal)
        case Noisy(covariance="diagonal"):
            return Layers(mean=normal, own=varied)
        case SharedComponent(base=base, own=own):
            return Layers(mean=LayerPrior[base.upper()], own=LayerPrior[own.upper()])
        case RelevantDimensions():
            return Layers(own=varied)
        case SparseBasis(rank=rank):
            return Layers(mean=normal, own=varied, basis=laplace, rank=rank)
        case SparseSources(rank=rank):
            return Layers(mean=normal, own=varied, basis=normal, rank=rank, exponent=1.0)
        case Subspace(rank=rank, exponent=exponent) if exponent is not None:
            exponent = float(exponent)
            return Layers(mean=normal, own=varied, basis=normal, rank=rank, exponent=exponent)
    return None
