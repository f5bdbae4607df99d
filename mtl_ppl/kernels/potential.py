"""The point where likelihoods and priors meet: a Gaussian potential on the coefficients."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from mtl_ppl.runtime.marks import PerTask


class BlockMoments(NamedTuple):
    """What the uncertainty of the linear block adds to the moments of the coefficients."""

    cov: Float[Array, "tasks features features"]
    with_common: Float[Array, "tasks features common"]
    common_cov: Float[Array, "common common"]
    # What those add to the expectation of vᵀ G v, for the Gram matrix G that gave the posterior.
    # The term in `common_cov` is left out. This is much quicker to find than `cov` is.
    # It is only the sum over tasks, unless they choose among components.
    misfit: Float[Array, " *tasks"]


class Moments(NamedTuple):
    """The mean and covariance of each task's coefficients, and the common coefficients.

    They are those at the linear block's estimate. While EM integrates the block out, `block` has
    the rest of the covariance.
    """

    mean: Float[Array, "tasks features"]
    cov: Float[Array, "#tasks features features"]
    common: Float[Array, " common"]
    block: BlockMoments | None = None


class TaskGram(NamedTuple):
    """The rows of each task's Gram matrix that belong to its own coefficients."""

    square: Float[Any, "tasks features features"]  # XᵀX
    cross: Float[Any, "tasks features others"]  # Xᵀ[Z, y]


class Gram(NamedTuple):
    """A summary of the rows: the weighted Gram matrix Gₖ of each task's [X, Z, y].

    X has the varying terms and Z the common ones. Under a likelihood that is not Gaussian, the
    weights and y come from the rows' Gaussian sites. The entries that do not involve X are needed
    only in the sum over tasks, `total`. `count` is the total weight of the rows.

    With the shared quantities fixed, `total` only adds a constant to the log potential. It is as
    large as the square of the number of terms, so it is then left out, as None.
    """

    tasks: TaskGram
    total: Float[Any, "columns columns"]
    count: Float[Any, ""]

    @property
    def marked(self) -> PyTree:
        """This, with the arrays per task marked. They must have a first axis of components."""
        return Gram._make([PerTask(self.tasks), self.total, self.count])

    def without_total(self) -> "Gram":
        return self._replace(total=None)


class Potential(NamedTuple):
    """exp(constant - ½ scale Σₖ vₖᵀ Gₖ vₖ), over vₖ = [θₖ, β, -1].

    θₖ is a task's coefficients and β the common ones, so the curvature in θₖ is
    Jₖ = scale · XᵀX. The scale is kept apart because multiplying it in would copy every matrix.
    """

    gram: Gram
    scale: Any = 1.0
    constant: Any = 0.0

    def slope(self, centre: Array, common: Array) -> Float[Array, "tasks features"]:
        """Return each task's gradient of the log potential, at one centre or one per task."""
        square, cross = self.gram.tasks.square, self.gram.tasks.cross
        product = square @ centre if centre.ndim == 1 else jnp.einsum("kfg,kg->kf", square, centre)
        return -self.scale * (product + cross @ jnp.append(common, -1.0))

    def log_at_zero(self, common: Array) -> Array:
        """Return the log potential with every task at θ = 0."""
        if self.gram.total is None:
            return self.constant
        point = jnp.append(common, -1.0)
        rest = self.gram.total[-len(point) :, -len(point) :]
        return self.constant - self.scale / 2 * point @ rest @ point

    def gain(self, centre: Array, common: Array) -> Float[Array, " tasks"]:
        """Return what each task adds to the log potential by moving from θ = 0 to the centre."""
        return (self.slope(centre / 2, common) * centre).sum(axis=1)

    def trace(self, moments: Moments) -> Float[Array, " tasks"]:
        """Return the trace of each task's XᵀX times its coefficients' covariance."""
        return (self.gram.tasks.square * moments.cov).sum(axis=(1, 2))

    def expected_gain(self, moments: Moments) -> Float[Array, " tasks"]:
        """Return the expectation of `gain`."""
        trace = self.trace(moments)
        if (block := moments.block) is not None and self.gram.total is None:
            # After a fit, these are only some of the rows that gave the posterior.
            square, cross = self.gram.tasks.square, self.gram.tasks.cross[:, :, :-1]
            trace += (square * block.cov).sum(axis=(1, 2))
            trace += 2 * (cross * block.with_common).sum(axis=(1, 2))
        elif block is not None and block.misfit.ndim:
            trace += block.misfit
        return self.gain(moments.mean, moments.common) - self.scale / 2 * trace
