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


class Gram(NamedTuple):
    """The potential exp(-½ Σₖ vₖᵀ Gₖ vₖ) over vₖ = [θₖ, β, -1].

    θₖ is a task's coefficients and β the common ones. For least squares, Gₖ is the Gram matrix
    of the task's [X, Z, y]. `task` holds the rows of each Gₖ that belong to θₖ; the rest is
    needed only in the sum, `total`. `count` is the total weight of the rows.
    """

    task: Float[Any, "tasks features columns"]
    total: Float[Any, "columns columns"]
    count: Float[Any, ""]

    @property
    def precision(self) -> Float[Array, "tasks features features"]:
        """The curvature J in each task's coefficients."""
        return self.task[:, :, : self.task.shape[1]]

    def slope(self, centre: Array, common: Array) -> Float[Array, "tasks features"]:
        """Return each task's gradient of the log potential at θ = centre."""
        return -self.task @ _stack(centre, common)

    def log_at(self, centre: Array, common: Array) -> Array:
        """Return the log potential with every task at θ = centre."""
        point = _stack(centre, common)
        return -0.5 * point @ self.total @ point

    def expected_log(self, moments: Moments) -> Array:
        """Return the expectation of the log potential."""
        mean, cov, common = moments
        origin = jnp.zeros(mean.shape[1])
        second = cov + mean[:, :, None] * mean[:, None, :]
        linear = (self.slope(origin, common) * mean).sum()
        return self.log_at(origin, common) + linear - 0.5 * (self.precision * second).sum()


def _stack(centre: Array, common: Array) -> Array:
    return jnp.concatenate([centre, common, -jnp.ones(1)])
