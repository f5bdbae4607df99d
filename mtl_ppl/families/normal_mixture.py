"""Sources that are normal given some local values z, which are summed over a grid of nodes.

Given z, the sources are s = location(z) + scale(z) · u with a standard normal u. If z is
continuous, the location is zero, and only the E-step uses the nodes: a draw takes z from anywhere,
with the prior's own density.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from mtl_ppl.families.block_uncertainty import BlockUncertainty
from mtl_ppl.families.sources import (
    ComponentState,
    SourceDraw,
    SourcePosterior,
    Sources,
    Standard,
)
from mtl_ppl.kernels.linalg import outer

# A curvature that changes the log density by less than this, over the prior's range, is none.
_NO_INFORMATION = 1e-7


class NormalGiven(NamedTuple):
    """The sources' distribution given z. A last axis of length 1 stands for all the sources."""

    coordinates: Float[Array, "*nodes #tasks size"]  # z, in unconstrained space
    log_density: Float[Array, "*nodes #tasks size"]  # of z; at the nodes, their log weights
    location: Float[Array, "*nodes #tasks #sources"]
    scale: Float[Array, "*nodes #tasks size"]
    local: dict[str, Array]  # the values of the local sites, with the same leading axes


@dataclass(frozen=True)
class NormalMixture(Sources):
    """What `ScaleMixture` and `Termwise` have in common."""

    nodes: NormalGiven
    # The distribution at any z. It is None if z is discrete, so that there are only the nodes.
    between: Callable[[Array], NormalGiven] | None = field(metadata={"static": True})

    exact = False
    copies = 8

    @property
    def centred(self) -> bool:
        return True

    @abstractmethod
    def node_weights(self, A: Array, state: PyTree) -> Float[Array, "nodes tasks size"]:
        """Return the posterior probabilities of the nodes that the variational state stands for."""

    def weights_of_draws(self, A: Array, h: Array, state: PyTree) -> Array:
        """Return the `node_weights` around which z is drawn."""
        return self.node_weights(A, state)

    @abstractmethod
    def posterior_given(
        self, factors: PyTree, h: Array, of_h: Array | None, block: BlockUncertainty | None
    ) -> SourcePosterior:
        """Return `posterior_under_block`, or with no block `source_posterior`."""

    def source_posterior(self, factors: PyTree, h: Array) -> SourcePosterior:
        return self.posterior_given(factors, h, None, None)

    def posterior_under_block(
        self, factors: PyTree, A: Array, h: Array, of_h: Array, block: BlockUncertainty
    ) -> SourcePosterior:
        return self.posterior_given(factors, h, of_h, block)

    def tempered(self, variance: Array, curvature: Array) -> Array:
        """Return the posterior variance, or a normal's that suits the prior if there are no rows.

        The variance of a heavy-tailed prior is infinite, or says little of where most tasks are.
        The fourth power of the scale's mean root is close to the variance of the nearest normal.
        """
        if self.between is None:
            return variance
        weights = jnp.exp(self.nodes.log_density)
        typical = (weights * jnp.sqrt(jnp.abs(self.nodes.scale))).sum(axis=0) ** 4
        return jnp.where(curvature * variance < _NO_INFORMATION, typical, variance)

    def local_means(self, weights: Float[Array, "nodes tasks size"]) -> dict[str, Array]:
        """Return the average of each local site over the nodes."""

        def average(values: Array) -> Array:
            if len(values) == 1:  # it does not depend on z
                return jnp.broadcast_to(values[0], (weights.shape[1], *values.shape[2:]))
            own = weights[:, :, 0] if values.ndim == 2 else weights
            return (jnp.expand_dims(own, range(own.ndim, values.ndim)) * values).sum(axis=0)

        return {name: average(values) for name, values in self.nodes.local.items()}

    def width(self, rank: int, component_state: ComponentState) -> int:
        return self.non_gaussian_width(rank) + rank

    def non_gaussian_width(self, rank: int) -> int:
        return self.nodes.coordinates.shape[-1]

    def unwhiten(
        self, A: Array, h: Array, state: PyTree, standard_normal: Array
    ) -> tuple[Array, Array]:
        drawn = self.draw(A, h, state, standard_normal)
        return drawn.sources, drawn.log_density

    def draw(self, A: Array, h: Array, state: PyTree, standard_normal: Array) -> SourceDraw:
        """Draw z from a normal with the nodes' posterior moments, and then the sources given z."""
        assert self.between is not None
        grid, weights = self.nodes.coordinates, self.weights_of_draws(A, h, state)
        for_z, for_u = jnp.split(standard_normal, [grid.shape[-1]], axis=1)
        mean = (weights * grid).sum(axis=0)
        sd = jnp.sqrt((weights * (grid - mean) ** 2).sum(axis=0) + (grid[1] - grid[0]) ** 2 / 12)
        given = self.between(mean + sd * for_z)
        scale = jnp.broadcast_to(given.scale, h.shape)
        u, log_density = Standard().unwhiten(A * outer(scale, scale), scale * h, None, for_u)
        log_density += (given.log_density + jnp.log(sd)).sum(axis=1)
        return SourceDraw(scale * u, log_density, given.local)
