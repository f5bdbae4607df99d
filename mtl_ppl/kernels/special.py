"""Special functions that serve both compiled code and prediction in NumPy."""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from mtl_ppl.support.types import AnyArray

# From here on, Stirling's series is more accurate than a difference of log-gamma functions.
_LARGE = 1e3


def backend(*arrays: object) -> tuple[ModuleType, ModuleType]:
    """Return JAX's `numpy` and `special` if an argument is JAX's, or else NumPy and SciPy's."""
    if any(isinstance(array, jax.Array) for array in arrays):
        return jnp, jax.scipy.special
    return np, scipy.special


def log_rising_ratio(a: AnyArray | float, n: AnyArray | float) -> Any:
    """Return log(Γ(a + n) / (Γ(a) aⁿ)), which goes smoothly to 0 as a grows.

    A negative binomial nears the Poisson, and a Student t the normal, in that limit.
    """
    xp, special = backend(a, n)
    small = xp.where(a < _LARGE, a, 1.0)
    large = xp.where(a < _LARGE, _LARGE, a)
    direct = special.gammaln(small + n) - special.gammaln(small) - n * xp.log(small)
    series = (large + n - 0.5) * xp.log1p(n / large) - n - n / (12 * large * (large + n))
    return xp.where(a < _LARGE, direct, series)
