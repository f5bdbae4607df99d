"""The log probability of a choice, and its expectation under normal predictors.

Symbols: η are a set's predictors, with mean m and covariance V. Its rivals have the utilities
u = offset + Q η, and the chosen alternative has 0. So g(η) = -log(1 + Σ exp u), and p are the
rivals' probabilities.

The expectation is a sum over fixed points m + B ε, since quadratic bounds on g are too loose
(Depraetere and Vandebroek 2017). With a root of V for B, the sum's derivatives would blow up where
V is singular, as it is whenever a variance between tasks is near zero. So V is split as B Bᵀ + C,
where B = V (V + τ I)^-½ is smooth in V. The remainder C is less than τ I, and a second-order
expansion of g at each point covers it.

Inside, the sets are on the last axis, where a CPU's vector instructions work.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from mtl_ppl.data.comparisons import Rivals
from mtl_ppl.kernels.linalg import inverse_root, multiply
from mtl_ppl.kernels.points import two_spheres
from mtl_ppl.kernels.rows import RowSites

_TAU = 0.5


class _Sets(NamedTuple):
    """`Rivals`, with all the pieces on the last axis."""

    loadings: Float[Array, "rivals predictors pieces"]
    offset: Float[Array, "rivals pieces"]
    of_piece: Int[Array, " pieces"] | None  # the number of its set; None if each is a set

    @classmethod
    def of(cls, rivals: Rivals, weights: Array) -> "_Sets":
        of_piece = None
        if rivals.continues is not None:
            # The chunks that pad a block repeat a real one, with no weight.
            is_used = weights.reshape(rivals.continues.size, -1)[:, 0] > 0
            is_first = ~((jnp.ravel(rivals.continues) > 0) & is_used)
            of_piece = jnp.maximum(jnp.cumsum(is_first) - 1, 0)
        return cls(_pieces_last(rivals.loadings), _pieces_last(rivals.offset), of_piece)

    def over_set(self, values: Array, reduce: Callable[..., Array] = jax.ops.segment_sum) -> Array:
        """Give each piece the sum, or another reduction, of the values of its set's pieces."""
        if self.of_piece is None:
            return values
        of_sets = reduce(values.T, self.of_piece, len(self.of_piece), indices_are_sorted=True)
        return of_sets[self.of_piece].T

    def share(self, values: Float[Array, " pieces"], like: Array) -> Float[Array, "chunks slots"]:
        """Divide each set's value among its slots, in the shape of `like`."""
        size = self.loadings.shape[1]
        values /= size * self.over_set(jnp.ones_like(values))
        return jnp.broadcast_to(values[:, None], (len(values), size)).reshape(like.shape)

    def utilities(self, eta: Float[Array, "chunks slots"]) -> Float[Array, "rivals pieces"]:
        return self.offset + (self.loadings * eta.reshape(-1, self.loadings.shape[1]).T).sum(axis=1)

    def softmax(self, utilities: Array) -> tuple[Array, Array]:
        """Return g and p."""
        top = lax.stop_gradient(jnp.maximum(utilities.max(axis=0), 0.0))
        top = self.over_set(top, jax.ops.segment_max)
        terms = jnp.exp(utilities - top)
        total = jnp.exp(-top) + self.over_set(terms.sum(axis=0))
        return -top - jnp.log(total), terms / total


def _pieces_last(values: Array) -> Array:
    return jnp.moveaxis(jnp.reshape(values, (-1, *values.shape[2:])), 0, -1)


def log_softmax(
    rivals: Rivals, weights: Float[Array, "chunks slots"], eta: Float[Array, "chunks slots"]
) -> Float[Array, "chunks slots"]:
    """Return g of each set, divided evenly among its slots."""
    sets = _Sets.of(rivals, weights)
    return sets.share(sets.softmax(sets.utilities(eta))[0], eta)


def expected_log_softmax(
    rivals: Rivals,
    weights: Float[Array, "chunks slots"],
    mean: Float[Array, "chunks slots"],
    cov: Float[Array, "chunks slots predictors"],
) -> tuple[Float[Array, "chunks slots"], RowSites]:
    """Return f(m, V) = E[g] as `log_softmax` returns g, and the sites that match its derivatives.

    The precision is -2 ∂f/∂V, and the shift is ∂f/∂m + precision · m.
    """
    values, slope, precision = _with_derivatives(_Sets.of(rivals, weights), mean, cov)
    # With these the values have their first derivatives, and no loop is differentiated again.
    held_mean, held_cov, values, held_slope, held_precision = lax.stop_gradient(
        (mean, cov, values, slope, precision)
    )
    values += held_slope * (mean - held_mean) - (held_precision * (cov - held_cov)).sum(axis=2) / 2
    sites = RowSites(precision, slope)
    return values, sites._replace(shift=slope + sites.times(mean))


class _Sums(NamedTuple):
    """Weighted sums over the points."""

    value: Float[Array, " pieces"]
    slope: Float[Array, "rivals pieces"]  # of the value, in u
    by_point: Float[Array, "rivals predictors pieces"]  # the slope times ε
    probability: Float[Array, "rivals pieces"]
    square: Float[Array, "predictors predictors pieces"]  # of Qᵀ p


def _with_derivatives(sets: _Sets, mean: Array, cov: Array) -> tuple[Array, Array, Array]:
    Q, size = sets.loadings, cov.shape[-1]

    def split(V: Array) -> tuple[Array, Array]:
        B = multiply(V, inverse_root(V + _TAU * np.eye(size)))
        return jnp.moveaxis(B, 0, -1), jnp.moveaxis(V - multiply(B, B.mT), 0, -1)

    (B, C), pull_back = jax.vjp(split, cov.reshape(-1, size, size))
    centre, spread = sets.utilities(mean), (Q[:, :, None] * B).sum(axis=1)
    QC = (Q[:, :, None] * C).sum(axis=1)
    variances = (QC * Q).sum(axis=1)

    def terms_at(point: Array) -> _Sums:
        g, p = sets.softmax(centre + (spread * point[:, None]).sum(axis=1))
        own = (Q * p[:, None]).sum(axis=0)
        average = sets.over_set(own)
        # Under C, these are each utility's covariance with their average by p, and its variance.
        with_average = (QC * average).sum(axis=1)
        first, second = (sets.over_set((p * x).sum(axis=0)) for x in (variances, with_average))
        slope = -p * (1 + (variances - first) / 2 - (with_average - second))
        by_point = slope[:, None] * point[:, None]
        return _Sums(g - (first - second) / 2, slope, by_point, p, own[:, None] * average)

    def add(sums: _Sums, node: tuple[Array, Array]) -> tuple[_Sums, None]:
        point, weight = node
        return jax.tree.map(lambda total, term: total + weight * term, sums, terms_at(point)), None

    zeros = jax.tree.map(jnp.zeros_like, _Sums(centre[0], centre, Q, centre, C))
    sums, _ = lax.scan(add, zeros, tuple(x.astype(mean.dtype) for x in two_spheres(size)))

    def to_predictors(of_rivals: Array) -> Array:
        return (Q[:, :, None] * of_rivals[:, None]).sum(axis=0)

    curvature = to_predictors(sums.probability[:, None] * Q) - sums.square
    (by_cov,) = pull_back((to_predictors(sums.by_point), -curvature / 2))
    slope = (Q * sums.slope[:, None]).sum(axis=0).T.reshape(mean.shape)
    return sets.share(sums.value, mean), slope, -(by_cov + by_cov.mT).reshape(cov.shape)
