"""What a component of the prior is told of the linear block's uncertainty.

The block moves a component through a few coordinates a: those of its mean, and then the common
coefficients. They have a normal posterior of covariance Ω. Every posterior mean within a task is
linear in a, so the block adds to the covariance of any two of them.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from mtl_ppl.kernels.linalg import multiply
from mtl_ppl.kernels.potential import TaskGram


class Variation(NamedTuple):
    """How a vector for each task varies with the block."""

    derivative: Float[Array, "#tasks n coordinates"]
    with_block: Float[
        Array, "#tasks n coordinates"
    ]  # its covariance with a: the derivative times Ω

    @property
    def cov(self) -> Float[Array, "#tasks n n"]:
        return multiply(self.derivative, self.with_block.mT)

    def trace_with(self, derivative: Float[Array, "#tasks n coordinates"]) -> Array:
        """Return the trace of each task's covariance with a vector that has this derivative."""
        return (self.with_block * derivative).sum(axis=(1, 2))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BlockUncertainty:
    """The posterior of one component's coordinates."""

    # The derivative of each task's prior mean in the coordinates of the mean. It is None if the
    # tasks have one mean, which is then those coordinates.
    of_mean: Float[Array, "tasks features of_mean"] | None
    cov: Float[Array, "coordinates coordinates"]  # Ω
    common_cov: Float[Array, "common common"]  # the last rows and columns of Ω
    # Whether tasks choose among components, and so need what the block costs each of them. The sum
    # of those costs is much quicker to find.
    by_task: bool = field(metadata={"static": True})

    def variation(self, derivative: Float[Array, "#tasks n coordinates"]) -> Variation:
        return Variation(derivative, derivative @ self.cov)

    def with_common(self, variation: Variation) -> Float[Array, "#tasks n common"]:
        """Return a vector's covariance with the common coefficients."""
        return variation.with_block[:, :, len(self.cov) - len(self.common_cov) :]

    def mean_derivative(self, num_features: int) -> Float[Array, "#tasks features coordinates"]:
        """Return the derivative of each task's prior mean in all the coordinates."""
        if self.of_mean is None:
            return jnp.eye(num_features, len(self.cov))[None]
        return jnp.pad(self.of_mean, ((0, 0), (0, 0), (0, len(self.common_cov))))

    def columns(self, gram: TaskGram) -> Float[Array, "tasks features coordinates"]:
        """Return how much the slope of the log potential falls along each coordinate.

        The slope is taken at the prior mean, and the potential's scale is left out.
        """
        of_mean = gram.square if self.of_mean is None else multiply(gram.square, self.of_mean)
        if not len(self.common_cov):
            return of_mean
        return jnp.concatenate([of_mean, gram.cross[:, :, :-1]], axis=2)
