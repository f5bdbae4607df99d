"""The prior of a covariance's shape when the formula's bars make it block-diagonal.

The standard deviations have the prior that they would have in one bar, and each block's
correlations that of a full covariance of its size. A bar's terms need not be neighbours: the
Cholesky factor has its zeros wherever the covariance does.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform, biject_to

from mtl_ppl.data.table import Bars, in_one_bar
from mtl_ppl.kernels.correlation import LogCovariance, correlation_factor
from mtl_ppl.priors.parts.covariance_shape import (
    CholeskyFactors,
    CorrelationLaw,
    below_diagonal,
    symmetric,
)
from mtl_ppl.priors.parts.ratio_prior import RatioLaw, RatioPrior


def _correlated(bars: Bars) -> Bars:
    return tuple(bar for bar in bars if len(bar) > 1)


def _joined(bars: Bars, sds: Array, correlations: list[Array]) -> Array:
    """Return the whole factor, given that of the correlations in each bar of several terms."""
    size = sds.shape[-1]
    factor = np.diag(in_one_bar(bars).sum(axis=1) == 1).astype(float)
    for bar, block in zip(_correlated(bars), correlations, strict=True):
        rows = np.eye(size)[list(bar)]
        factor = factor + rows.T @ block @ rows
    return sds[..., None] * jnp.asarray(factor)


def _blocks(bars: Bars, factor: Array) -> list[LogCovariance]:
    return [LogCovariance.of(factor[np.ix_(bar, bar)]) for bar in _correlated(bars)]


class _BlockShapes(CholeskyFactors):
    def __init__(self, bars: Bars) -> None:
        self.bars = bars

    def __call__(self, value: Array) -> Array:
        is_apart = ((value == 0) | in_one_bar(self.bars)).all(axis=(-2, -1))
        return super().__call__(value) & is_apart

    def tree_flatten(self) -> tuple[tuple[()], tuple[tuple[()], dict[str, object]]]:
        return (), ((), {"bars": self.bars})


class _FromBlockCoordinates(Transform):
    """Builds the factor from each block's entries of log R, and the log standard deviations."""

    domain = constraints.real_vector

    def __init__(self, bars: Bars) -> None:
        self.bars = bars

    @property
    def codomain(self) -> constraints.Constraint:
        return _BlockShapes(self.bars)

    @property
    def _size(self) -> int:
        return sum(map(len, self.bars))

    @property
    def _entries(self) -> list[int]:
        """The number of correlations in each block that has any."""
        return [len(bar) * (len(bar) - 1) // 2 for bar in _correlated(self.bars)]

    def __call__(self, x: Array) -> Array:
        def of_one(x: Array) -> Array:
            *entries, log_sds = jnp.split(x, np.cumsum(self._entries))
            blocks = map(symmetric, entries, map(len, _correlated(self.bars)))
            return _joined(self.bars, jnp.exp(log_sds), list(map(correlation_factor, blocks)))

        return jnp.vectorize(of_one, signature="(k)->(n,n)")(x)

    def _inverse(self, y: Array) -> Array:
        def of_one(factor: Array) -> Array:
            entries = [below_diagonal(block.coordinates) for block in _blocks(self.bars, factor)]
            return jnp.concatenate([*entries, jnp.log(jnp.linalg.norm(factor, axis=1))])

        return jnp.vectorize(of_one, signature="(n,n)->(k)")(y)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        return jnp.zeros(y.shape[:-2])

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], self._size, self._size)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], sum(self._entries) + self._size)

    def tree_flatten(self) -> tuple[tuple[()], tuple[tuple[()], dict[str, object]]]:
        return (), ((), {"bars": self.bars})


biject_to.register(_BlockShapes, lambda support: _FromBlockCoordinates(support.bars))


class BlockShapePrior(dist.Distribution):
    """A `ShapePrior` with no correlation between bars. Its density too is that of coordinates."""

    pytree_data_fields = ("law",)
    pytree_aux_fields = ("bars",)

    def __init__(self, law: RatioLaw, bars: Bars) -> None:
        self.law, self.bars = law, bars
        super().__init__(event_shape=2 * law.alone.shape, validate_args=False)

    @constraints.dependent_property(is_discrete=False, event_dim=2)
    def support(self) -> constraints.Constraint:
        return _BlockShapes(self.bars)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        laws = [CorrelationLaw(len(bar)) for bar in _correlated(self.bars)]
        of_sds, *keys = jax.random.split(key, 1 + len(laws))
        blocks = [law.sample(own, sample_shape) for law, own in zip(laws, keys, strict=True)]
        return _joined(self.bars, RatioPrior(self.law).sample(of_sds, sample_shape), blocks)

    def log_prob(self, value: Array) -> Array:
        def of_one(factor: Array) -> Array:
            sds = jnp.linalg.norm(factor, axis=1)
            total = RatioPrior(self.law).log_prob(sds) + jnp.log(sds).sum()
            for block in _blocks(self.bars, factor):
                total += CorrelationLaw(len(block.coordinates)).log_density(block)
            return total

        return jnp.vectorize(of_one, signature="(n,n)->()")(value)
