"""What SVI needs from a guide, which is the distribution that approximates the posterior."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial
from jaxtyping import PyTree

from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.sampling.target import Density

# The number of importance weights from which Pareto k is estimated.
NUM_WEIGHTS = 1000


class Parameters(NamedTuple):
    """A guide's parameters, or anything else that is divided as they are."""

    shared: PyTree  # updated at every step
    local: PyTree  # updated with their batch of tasks; the first axis is the batch


class MeanAndSd(NamedTuple):
    """The marginal moments of some unknowns under a guide."""

    mean: Floats
    sd: Floats


class GuideDraws(NamedTuple):
    """The draws that a fit keeps, and the importance weights by which its guide is judged."""

    positions: Floats
    log_weights: Floats | None  # at other draws


class Guide(ABC):
    """A parametric family of approximations to a target density."""

    start: Parameters
    loss: Partial
    """Estimates -ELBO from the shared parameters, one batch's local ones, its number and a key."""
    num_batches: int = 1
    target: Density
    """The density in whose coordinates `positions` draws."""

    @abstractmethod
    def moments(self, parameters: Parameters) -> list[MeanAndSd]:
        """Return the moments of each group of unknowns, from which convergence is judged."""

    @abstractmethod
    def positions(self, parameters: Parameters, number: int, rng: np.random.Generator) -> Floats:
        """Return this many draws from the guide, as positions of the target."""

    @abstractmethod
    def log_weights(self, parameters: Parameters, rng: np.random.Generator) -> Floats | None:
        """Return the log ratio of posterior to guide at new draws, if the guide has a density."""

    def sample(self, parameters: Parameters, number: int, rng: np.random.Generator) -> GuideDraws:
        """Return this many draws from the approximate posterior."""
        positions = self.positions(parameters, number, rng)
        return GuideDraws(positions, self.log_weights(parameters, rng))
