"""The log probability of a choice, and its expectation under normal predictors.

Symbols: η are a set's predictors, with mean m and covariance V. Its rivals have the utilities
u = offset + Q η, and the chosen alternative has 0. So g(η) = -log(1 + Σ exp u), and p are the
rivals' probabilities.

The expectation is a sum over fixed points m + B ε, since quadratic bounds on g are too loose
(Depraetere and Vandebroek). With a root of V for B, the sum's derivatives would blow up where
V is singular, as it is whenever a variance between tasks is near zero. So V is split as B Bᵀ + C,
where B is a series in (V + τ I)^-½ that is smooth in V. The remainder C is less than τ I, and a
second-order expansion of g at each point covers it.

E[g] is a choice's term in the bound that a normal posterior gives. With few choices and many terms
that bound is loose, and puts the sds between tasks 5 to 15% too low. What a skewed posterior would
add is, to leading order, a sixth of the mean square by which the gradient of g in ε departs from a
linear function. That is added too, inside a logarithm that makes it follow the exact gap of
`tilted_quadrature` as V grows. It is also kept below half of -E[g]. Otherwise a choice that is
nearly certain, but has a huge V, could be given a probability over 1.

Inside, the sets are on the last axis, where a CPU's vector instructions work.
"""

from collections.abc import Callable
from functools import partial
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
_SATURATION = 0.4
_MOST_GAP, _TINY = 0.5, 1e-10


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
    """Return f(m, V), which is E[g] and the gap, and the sites that match its derivatives.

    The values are divided as in `log_softmax`. The precision is -2 ∂f/∂V, and the shift is
    ∂f/∂m + precision · m.
    """
    sets, size = _Sets.of(rivals, weights), cov.shape[-1]
    values, pull_back = jax.vjp(partial(_expected, sets), mean, cov.reshape(-1, size, size))
    slope, by_cov = pull_back(jnp.ones_like(values))
    precision = -(by_cov + by_cov.mT).reshape(cov.shape)
    # With these the values have their first derivatives, and the loop is not differentiated again.
    held_mean, held_cov, values, held_slope, held_precision = lax.stop_gradient(
        (mean, cov, values, slope, precision)
    )
    values += held_slope * (mean - held_mean) - (held_precision * (cov - held_cov)).sum(axis=2) / 2
    sites = RowSites(precision, slope)
    return values, sites._replace(shift=slope + sites.times(mean))


class _Averages(NamedTuple):
    """Averages over the points. The gradient of -g is z = Qᵀ p."""

    value: Float[Array, " pieces"]
    probability: Float[Array, "rivals pieces"]
    square: Float[Array, "predictors predictors pieces"]  # z zᵀ
    by_point: Float[Array, "predictors predictors pieces"]  # z εᵀ


def _expected(sets: _Sets, mean: Array, V: Float[Array, "pieces n n"]) -> Array:
    size = V.shape[-1]
    root = inverse_root(V + _TAU * np.eye(size))
    B = multiply(
        multiply(V, root), jnp.eye(size, dtype=V.dtype) + _TAU / 2 * multiply(root.mT, root)
    )
    Q, B, V = sets.loadings, jnp.moveaxis(B, 0, -1), jnp.moveaxis(V, 0, -1)
    centre, spread = sets.utilities(mean), _product(Q, B)

    @jax.checkpoint
    def terms_at(point: Array) -> _Averages:
        g, p = sets.softmax(centre + (spread * point[:, None]).sum(axis=1))
        z = sets.over_set((Q * p[:, None]).sum(axis=0))
        return _Averages(g, p, z[:, None] * z, z[:, None] * point[:, None])

    def add(sums: _Averages, node: tuple[Array, Array]) -> tuple[_Averages, None]:
        point, weight = node
        return jax.tree.map(lambda total, term: total + weight * term, sums, terms_at(point)), None

    zeros = jax.tree.map(jnp.zeros_like, _Averages(centre[0], centre, V, V))
    points, weights = (jnp.asarray(x, mean.dtype) for x in two_spheres(size))
    averages, _ = lax.scan(add, zeros, (points, weights))

    weighted = averages.probability[:, None] * Q
    z = sets.over_set(weighted.sum(axis=0))
    curvature = sets.over_set(_product(weighted.swapaxes(0, 1), Q)) - averages.square
    residual = averages.square - z[:, None] * z
    residual -= _product(averages.by_point, averages.by_point.swapaxes(0, 1))
    covered = _product(B, B.swapaxes(0, 1))
    remainder = (curvature * (V - covered)).sum(axis=(0, 1)) / 2
    roughness = jnp.maximum((residual * covered).sum(axis=(0, 1)), 0.0)
    gap = _SATURATION / 6 * jnp.log1p(roughness / _SATURATION)
    loss = remainder - averages.value
    most = _MOST_GAP * loss + _TINY
    return sets.share(gap * most / jnp.hypot(gap, most) - loss, mean)


def _product(left: Array, right: Array) -> Array:
    """Multiply each piece's matrices."""
    return (left[:, :, None] * right).sum(axis=1)
