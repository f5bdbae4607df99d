"""Shared sites: how users replace them, and how they are reported in the data's units."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from mtl_ppl.data.units import CoefficientMap
from mtl_ppl.kernels.linalg import semidefinite_cholesky

# The prior standard deviation of an average or common coefficient, in standard units.
COEFFICIENT_SD = 5.0

Dims = tuple[str, ...]


class _Covariance(constraints.Constraint):
    """Positive semidefinite up to rounding, as a maximum-likelihood estimate may be."""

    event_dim = 2

    def __call__(self, value: Array) -> Array:
        symmetric = jnp.allclose(value, value.T, atol=0)
        return symmetric & jnp.isfinite(semidefinite_cholesky(value)).all()

    def tree_flatten(self) -> Any:
        return (), ((), {})


class Quantity(NamedTuple):
    """A shared quantity that users see, and may replace, in the data's units."""

    dims: Dims
    shape: tuple[int, ...]
    support: constraints.Constraint
    to_data: Callable[[Array], Array]
    to_standard: Callable[[Array], Array]
    linear: bool


class Sites(Messenger):
    """A NumPyro handler that swaps in the user's distributions and fixed values.

    A site's `infer` dictionary may name its `dims`, and mark it as `linear`: it moves only the
    tasks' average or the common coefficients, so EM solves for it and reports its uncertainty.
    """

    def __init__(self, overrides: Mapping[str, Any]) -> None:
        super().__init__()
        self.overrides = overrides
        self.dims: dict[str, Dims] = {}  # every site that can be replaced
        self.ingredients: set[str] = set()  # sites in standard units, which are not reported
        self.supports: dict[str, constraints.Constraint] = {}  # what each override must respect

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "sample" or msg["is_observed"]:
            return
        name, default = msg["name"], msg["fn"]
        unnamed = tuple(f"{name}_dim_{axis}" for axis in range(len(default.shape())))
        self.dims[name] = msg["infer"].get("dims", unnamed)
        if name not in self.overrides:
            return
        self.supports[name] = default.support
        override = self.overrides[name]
        if isinstance(override, dist.Distribution):
            _require_shape(name, override.shape(), default.shape(), override.event_dim == 0)
            batch = default.shape()[: len(default.shape()) - override.event_dim]
            msg["fn"] = override.expand(batch).to_event(len(batch))
        else:
            _require_shape(name, jnp.shape(override), default.shape(), True)
            msg.update(type="deterministic", value=jnp.broadcast_to(override, default.shape()))

    def quantity(self, name: str, kind: Quantity, default: Callable[[], Array]) -> Array:
        """Return a quantity in standard units, and record it under `name` in the data's.

        `default` samples its ingredients. It is not called if the user replaced the quantity.
        Going only from standard units to the data's avoids an ill-conditioned round trip.
        """
        if name in self.overrides:
            stand_in = dist.ImproperUniform(kind.support, (), kind.shape)
            infer = {"dims": kind.dims, "linear": kind.linear}
            return kind.to_standard(numpyro.sample(name, stand_in, infer=infer))
        before = set(self.dims)
        value = default()
        self.ingredients |= set(self.dims) - before
        self.dims[name] = kind.dims
        numpyro.deterministic(name, kind.to_data(value))
        return value

    def coefficients(self, name: str, dim: str, units: CoefficientMap) -> Array:
        """Return coefficients that all tasks share, under a wide normal prior."""
        shape = (len(units.gain),)
        law = dist.Normal(0.0, COEFFICIENT_SD).expand(shape).to_event(1)
        infer = {"dims": (dim,), "linear": True}
        kind = Quantity(
            (dim,), shape, constraints.real_vector, units.to_data, units.to_standard, linear=True
        )
        return self.quantity(name, kind, lambda: numpyro.sample(f"{name}_std", law, infer=infer))

    def covariance_factor(
        self, name: str, units: CoefficientMap, default: Callable[[], Array]
    ) -> Array:
        """Return the Cholesky factor of a covariance between tasks."""

        def to_data(factor: Array) -> Array:
            factor = units.matrix @ factor
            return factor @ factor.T

        def to_standard(covariance: Array) -> Array:
            inverse = units.inverse_matrix
            return semidefinite_cholesky(inverse @ covariance @ inverse.T)

        shape = (len(units.gain),) * 2
        kind = Quantity(("feature", "feature_2"), shape, _Covariance(), to_data, to_standard, False)
        return self.quantity(name, kind, default)


def _require_shape(
    name: str, given: tuple[int, ...], needed: tuple[int, ...], elementwise: bool
) -> None:
    # A scalar is repeated along a vector, but for a matrix it could mean c or c·I.
    repeatable = given == () and elementwise and (len(needed) == 1 or set(needed) == {1})
    if given != needed and not repeatable:
        raise ValueError(f"The site {name!r} has shape {needed}, but was given shape {given}.")
