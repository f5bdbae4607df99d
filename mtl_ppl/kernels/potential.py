"""The point where likelihoods and priors meet: a Gaussian potential on the coefficients."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float


class Moments(NamedTuple):
    """A Gaussian belief about each task's coefficients, and the common coefficients."""

    mean: Float[Array, "tasks features"]
    cov: Float[Array, "tasks features features"]
    common: Float[Array, " common"]


class TaskGram(NamedTuple):
    """The rows of each task's Gram matrix that belong to its own coefficients."""

    square: Float[Any, "tasks features features"]  # XᵀX
    cross: Float[Any, "tasks features others"]  # Xᵀ[Z, y]


class Gram(NamedTuple):
    """What the rows say, as the Gram matrices Gₖ of each task's [X, Z, y], or their like.

    The part without X is needed only in the sum over tasks, `total`. `count` is the total weight
    of the rows.
    """

    tasks: TaskGram
    total: Float[Any, "columns columns"]
    count: Float[Any, ""]


class Potential(NamedTuple):
    """exp(constant - ½ scale Σₖ vₖᵀ Gₖ vₖ), over vₖ = [θₖ, β, -1].

    θₖ is a task's coefficients and β the common ones, so the curvature in θₖ is
    Jₖ = scale · XᵀX. The scale is kept apart because multiplying it in would copy every matrix.
    """

    gram: Gram
    scale: Any = 1.0
    constant: Any = 0.0

    def slope(self, centre: Array, common: Array) -> Float[Array, "tasks features"]:
        """Return each task's gradient of the log potential at θ = centre."""
        square, cross = self.gram.tasks
        return -self.scale * (square @ centre + cross @ jnp.append(common, -1.0))

    def log_at(self, centre: Array, common: Array) -> Array:
        """Return the log potential with every task at θ = centre."""
        point = jnp.concatenate([centre, common, -jnp.ones(1)])
        return self.constant - self.scale / 2 * point @ self.gram.total @ point

    def expected_log(self, moments: Moments) -> Array:
        """Return the expectation of the log potential."""
        (square, cross), (mean, cov, common) = self.gram.tasks, moments
        linear = cross @ jnp.append(common, -1.0) + jnp.einsum("kfg,kg->kf", square, mean) / 2
        varying = (linear * mean).sum() + jnp.vdot(square, cov) / 2
        return self.log_at(jnp.zeros(mean.shape[1]), common) - self.scale * varying
