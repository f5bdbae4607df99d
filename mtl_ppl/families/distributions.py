"""NumPyro distributions and transforms that the zoo returns, and the engines look through."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform

from mtl_ppl.data.units import CoefficientMap
from mtl_ppl.families.atoms import Atom
from mtl_ppl.families.sources import Sources, Standard
from mtl_ppl.kernels.linalg import transform


class ToDataUnits(Transform):
    """A `CoefficientMap` as a NumPyro transform."""

    domain = codomain = constraints.real_vector

    def __init__(self, units: CoefficientMap) -> None:
        self.units = units

    def __call__(self, x: Array) -> Array:
        return self.units.to_data(x)

    def _inverse(self, y: Array) -> Array:
        return self.units.to_standard(y)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: Any = None) -> Array:
        return jnp.full(x.shape[:-1], jnp.log(self.units.gain).sum())

    def tree_flatten(self) -> Any:
        return (self.units,), (("units",), {})


class LatentStructure(dist.Distribution):
    """θ = basis · s + mean + e, where e is normal with the Cholesky factor `noise`, or absent.

    A fit lists s in `local` under the name `shown_as`, multiplied by any `unit`.
    """

    support = constraints.real_vector
    pytree_data_fields = ("loc", "basis", "sources", "noise", "unit")
    pytree_aux_fields = ("shown_as",)

    def __init__(
        self,
        mean: Array,
        basis: Array,
        sources: Sources,
        noise: Array | None = None,
        shown_as: str | None = None,
        unit: Any = None,
    ) -> None:
        self.loc, self.basis, self.shown_as = mean, basis, shown_as
        self.sources, self.unit = sources, unit
        self.noise = jnp.zeros((len(basis), 0)) if noise is None else noise
        batch = self.sources.value.shape[:-1] if isinstance(self.sources, Atom) else ()
        tasks = (len(jax.tree.leaves(self.sources)[0]),) if self.sources.coupled else ()
        if tasks:
            self.support = constraints.independent(constraints.real, 2)
        super().__init__(batch, (*tasks, len(basis)))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        own, other = jax.random.split(key)
        shape = self.shape(sample_shape)[:-1]
        innovations = self.sources.innovation(self.basis.shape[1]).sample(own, shape)
        make = self.sources.from_innovations
        if self.sources.coupled:
            make = jnp.vectorize(make, signature="(k,r)->(k,r)")
        noise = transform(self.noise, jax.random.normal(other, (*shape, self.noise.shape[1])))
        return transform(self.basis, make(innovations)) + self.loc + noise

    def log_prob(self, value: Array) -> Array:
        if not isinstance(self.sources, Standard):
            raise TypeError(
                "This prior has no density in closed form, since its sources are latent. Return "
                "it as it is, shifted or scaled by an AffineTransform, or in a mixture."
            )
        covariance = self.basis @ self.basis.T + self.noise @ self.noise.T
        return dist.MultivariateNormal(self.loc, covariance).log_prob(value)


class GeneralisedNormal(dist.Distribution):
    """The density proportional to exp(-|s / a|^exponent), with a set to give unit variance."""

    support = constraints.real
    arg_constraints = {"exponent": constraints.positive}  # noqa: RUF012 (NumPyro's convention)

    def __init__(self, exponent: Any) -> None:
        self.exponent = exponent
        super().__init__()

    @property
    def _log_scale(self) -> Array:
        return (gammaln(1 / self.exponent) - gammaln(3 / self.exponent)) / 2

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        draws = jax.random.generalized_normal(key, self.exponent, sample_shape)
        return jnp.exp(self._log_scale) * draws

    def log_prob(self, value: Array) -> Array:
        normaliser = jnp.log(2.0) + gammaln(1 + 1 / self.exponent) + self._log_scale
        size = jnp.maximum(jnp.abs(value), 1e-30) / jnp.exp(self._log_scale)
        return -(size**self.exponent) - normaliser
