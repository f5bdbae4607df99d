"""What a prior is told about the tasks."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform

from mtl_ppl.data.units import CoefficientMap
from mtl_ppl.sites import Sites


class ToDataUnits(Transform):
    """A `CoefficientMap` as a NumPyro transform. The engines look through it."""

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


@dataclass(frozen=True)
class Space:
    """The coefficients that a prior has to describe."""

    num_tasks: int
    features: tuple[Hashable, ...]
    intercept: int | None
    _units: CoefficientMap
    _sites: Sites

    @property
    def num_features(self) -> int:
        return len(self.features)

    def from_standard(self, distribution: dist.Distribution) -> dist.Distribution:
        """Return a distribution written for centred and scaled data, in the data's units."""
        return dist.TransformedDistribution(distribution, ToDataUnits(self._units))

    def shared_coefficients(self, name: str) -> Array:
        """Sample one coefficient per feature, in standard units, and report it as `name`."""
        return self._sites.coefficients(name, "feature", self._units)

    def shared_factor(self, name: str, default: Callable[[], Array]) -> Array:
        """Sample a Cholesky factor in standard units, and report its covariance as `name`."""
        return self._sites.covariance_factor(name, self._units, default)
