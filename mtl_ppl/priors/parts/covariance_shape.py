"""The prior of a full covariance's shape Σ₀: its standard deviations, and its correlations R.

R is of one of two kinds, with equal probability, so the data decide how much it is shrunk:

- Sparse. The entries of log R off the diagonal are Student-t, close around zero. Correlations that
  could be noise are shrunk hard, and the tails let a clear one go free.
- Dense. R is the correlation matrix of an inverse Wishart with the fewest whole degrees of freedom.
  That costs little where many terms move together, which the first kind would resist.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import LowerCholeskyTransform, biject_to
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.correlation import LogCovariance, correlation_factor
from mtl_ppl.kernels.linalg import diagonal, triangulate
from mtl_ppl.priors.parts.ratio_prior import RatioLaw, RatioPrior

# Of the Student-t. With F terms its variance is 1 / F, at which it shrinks a small correlation as
# 4 F uncorrelated tasks would.
_DF = 3.0
# It is built from a grid of normal distributions: the widest, and the ratio between neighbours.
# With wider ones, samplers would reach matrices that are singular to rounding.
_LARGEST_SD, _SD_RATIO = 2.0, 1.5


@dataclass(frozen=True)
class CorrelationLaw:
    """The joint law of the entries of log R below the diagonal."""

    size: int

    @property
    def _sds(self) -> Floats:
        least = 0.25 / np.sqrt(self.size)
        return np.exp(np.arange(np.log(_LARGEST_SD), np.log(least), -np.log(_SD_RATIO)))

    @property
    def _log_weights(self) -> Floats:
        """Each normal distribution's log probability, by the gamma law of its precision."""
        precision, rate = self._sds**-2, (_DF - 2) / 2 / self.size
        return special.log_softmax(_DF / 2 * np.log(precision) - rate * precision)

    def _by_sd(self, covariance: LogCovariance) -> Array:
        """Return the joint log density of each entry (rows) and each normal distribution."""
        constants = self._log_weights - np.log(np.sqrt(2 * np.pi) * self._sds)
        return constants - below_diagonal(covariance.coordinates)[:, None] ** 2 / (2 * self._sds**2)

    def _sparse(self, covariance: LogCovariance) -> Array:
        return jax.nn.logsumexp(self._by_sd(covariance), axis=1).sum()

    def log_density(self, covariance: LogCovariance) -> Array:
        return jnp.logaddexp(self._sparse(covariance), covariance.wishart) - np.log(2)

    def curvatures(self, covariance: LogCovariance) -> Array:
        """Return roughly the curvature of minus the log density in each entry, erring high."""
        is_dense = jax.nn.sigmoid(covariance.wishart - self._sparse(covariance))
        if_sparse = jax.nn.softmax(self._by_sd(covariance)) @ self._sds**-2
        if_dense = (self.size - 1) / jnp.hypot(1.0, below_diagonal(covariance.coordinates))
        return if_sparse + is_dense * (if_dense - if_sparse)

    def sample(self, key: Array, batch: tuple[int, ...]) -> Array:
        """Return Cholesky factors of R."""
        size, edges = self.size, special.ndtri(np.exp(self._log_weights).cumsum()[:-1].clip(max=1))

        def from_normal(values: Array, choices: Array) -> Array:
            """Both are standard normal matrices, since each further kind of draw compiles anew."""
            sds = jnp.take(self._sds, (below_diagonal(choices)[:, None] > edges).sum(axis=1))
            sparse = correlation_factor(symmetric(sds * below_diagonal(values), size))
            dense = triangulate(lapack.inverse(values))
            dense /= jnp.linalg.norm(dense, axis=1, keepdims=True)
            return jnp.where(choices[0, 0] > 0, dense, sparse)

        normal = jax.random.normal(key, (2, *batch, size, size))
        return jnp.vectorize(from_normal, signature="(n,n),(n,n)->(n,n)")(*normal)


def below_diagonal(matrix: Array) -> Array:
    return matrix.ravel().take(np.flatnonzero(np.tri(len(matrix), k=-1)), mode="clip")


def symmetric(entries: Array, size: int) -> Array:
    """Undo `below_diagonal`, with zeros on the diagonal."""
    places = np.zeros((size, size), dtype=int)
    places[np.tril_indices(size, -1)] = 1 + np.arange(len(entries))
    return jnp.append(0.0, entries).take(places + places.T, mode="clip")


class CholeskyFactors(constraints.Constraint):
    """NumPyro's `lower_cholesky`, as a base for a constraint that has a bijection of its own."""

    event_dim = 2

    def __call__(self, value: Array) -> Array:
        return constraints.lower_cholesky(value)

    def feasible_like(self, prototype: Array) -> Array:
        return constraints.lower_cholesky.feasible_like(prototype)

    def tree_flatten(self) -> tuple[tuple[()], tuple[tuple[()], dict[str, object]]]:
        return (), ((), {})


class _Shapes(CholeskyFactors):
    pass


class _FromCoordinates(LowerCholeskyTransform):
    """Builds the factor from the entries of log R, followed by the log standard deviations."""

    codomain = _Shapes()

    def __call__(self, x: Array) -> Array:
        size = self.forward_shape(x.shape)[-1]

        def of_one(x: Array) -> Array:
            return jnp.exp(x[-size:, None]) * correlation_factor(symmetric(x[:-size], size))

        return jnp.vectorize(of_one, signature="(k)->(n,n)")(x)

    def _inverse(self, y: Array) -> Array:
        def of_one(factor: Array) -> Array:
            matrix = LogCovariance.of(factor).coordinates
            return jnp.append(below_diagonal(matrix), diagonal(matrix))

        return jnp.vectorize(of_one, signature="(n,n)->(k)")(y)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        return jnp.zeros(y.shape[:-2])


biject_to.register(_Shapes, lambda _: _FromCoordinates())


class ShapePrior(dist.Distribution):
    """The distribution of Σ₀'s Cholesky factor, given the law of its rows' norms.

    Volume among these factors is measured in their unconstrained coordinates: the entries of log R,
    and the log standard deviations. So `log_prob` is the density of those, and the bijection adds
    no Jacobian. One for the factor's own entries would cancel wherever it is used.
    """

    support = _Shapes()
    pytree_data_fields = ("law",)

    def __init__(self, law: RatioLaw) -> None:
        self.law = law
        super().__init__(event_shape=2 * law.alone.shape, validate_args=False)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        size, keys = self.event_shape[0], jax.random.split(key)
        sds = RatioPrior(self.law).sample(keys[0], sample_shape)
        return sds[..., None] * CorrelationLaw(size).sample(keys[1], sample_shape)

    def log_prob(self, value: Array) -> Array:
        def of_one(factor: Array) -> Array:
            covariance = LogCovariance.of(factor)
            log_sds = diagonal(covariance.coordinates)
            of_log_sds = RatioPrior(self.law).log_prob(jnp.exp(log_sds)) + log_sds.sum()
            return CorrelationLaw(len(factor)).log_density(covariance) + of_log_sds

        return jnp.vectorize(of_one, signature="(n,n)->()")(value)
