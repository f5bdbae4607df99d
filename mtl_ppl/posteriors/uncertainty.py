"""What an EM fit knows of the uncertainty of the shared quantities outside the linear block."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.posteriors.strata import Stratum
from mtl_ppl.support.types import Values


class Nodes(NamedTuple):
    """Weighted values of the shared quantities. The linear block is at its mean given the rest."""

    values: Values  # with a leading axis of nodes; see `core.parameters`
    weights: Floats  # they add up to 1
    stratum: Indices

    def resampled(self, number: int, rng: np.random.Generator) -> Indices:
        """Return so many nodes in random order, each as often as its weight asks for."""
        levels = (rng.permutation(number) + rng.random()) / number
        return np.searchsorted(np.cumsum(self.weights)[:-1], levels)


class SharedUncertainty(NamedTuple):
    nodes: Nodes  # to average over
    draws: Nodes | None  # to draw from, if the nodes are too few for that
    roots: Float[np.ndarray, "strata linear linear"]  # of the linear block's covariance at a node
    strata: list[Stratum]  # of the fitted tasks
