"""The one way in which the library compiles a function."""

import jax

jit = jax.jit
