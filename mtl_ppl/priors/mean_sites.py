"""The sites of a prior that say where the tasks' coefficients lie, such as `mean`.

A term that is only in the bar varies around zero. `core.zero_mean` shifts the prior to make it so,
but knows the shift only once the prior has returned. These sites are therefore recorded last.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro.primitives import Messenger

from mtl_ppl.support.types import Values

# The name under which `priors=` gives the one mean of all tasks.
MEAN = "mean"
_ROUNDING = 1e-10


class MeanSites(Messenger):
    """A NumPyro handler that keeps these sites out of the trace until `report` is called."""

    def __init__(self, zero_mean: tuple[int, ...]) -> None:
        super().__init__()
        self.zero_mean = zero_mean  # the positions of the terms that vary around zero
        self.names: set[str] = set()  # of the sites; they hold coefficients in the data's units
        self.means: Values = {}  # those that the parts returned, in standard units
        self.in_standard_units = False  # whether the prior used `space.from_standard`
        self._computed: Values = {}
        self._sampled: Values = {}  # from a distribution that `priors=` gave

    def process_message(self, msg: dict[str, Any]) -> None:
        if self._holds(msg) and msg["type"] == "deterministic":
            msg["stop"] = True

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if not self._holds(msg):
            return
        value = msg["value"]
        if msg["type"] == "sample" and msg["name"] == MEAN and value.ndim == 1:
            # In standard units, a slope that the user gave would be part of the intercept too.
            value = msg["value"] = value * ~np.isin(np.arange(len(value)), self.zero_mean)
        (self._sampled if msg["type"] == "sample" else self._computed)[msg["name"]] = value

    def _holds(self, msg: dict[str, Any]) -> bool:
        return bool(self.zero_mean) and msg.get("name") in self.names

    def report(self, shift: Array, of_common: Array) -> Values:
        """Record the computed sites with their shifts added, and return the sampled ones so."""

        def shifted(values: Values) -> Values:
            return {
                name: _sum(value, of_common if name == "common" else shift)
                for name, value in values.items()
            }

        for name, value in shifted(self._computed).items():
            numpyro.deterministic(name, value)
        return shifted(self._sampled)


def _sum(value: Array, shift: Array) -> Array:
    """Add the two, and give exactly zero where they cancel up to rounding."""
    total = value + shift
    return jnp.where(jnp.abs(total) < _ROUNDING * jnp.abs(shift), 0.0, total)
