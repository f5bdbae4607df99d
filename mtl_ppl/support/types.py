"""Type aliases that every package uses."""

from typing import Any, TypeVar

import jax
import numpy as np

# For a field that holds a JAX array inside compiled code, and a NumPy array in a finished fit.
AnyArray = jax.Array | np.ndarray
# For a function that computes in JAX or in NumPy, and returns the kind of array that it was given.
ArrayT = TypeVar("ArrayT", jax.Array, np.ndarray)
# Arrays by the name of their site. Some are traced, some are NumPy's, and some plain numbers.
Values = dict[str, Any]
