"""Type aliases that every package uses."""

import jax
import numpy as np

# For a field that holds a JAX array inside compiled code, and a NumPy array in a finished fit.
AnyArray = jax.Array | np.ndarray
