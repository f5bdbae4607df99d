"""A finite mixture's weights, under a flat Dirichlet prior."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from mtl_ppl.priors.base import Values
from mtl_ppl.priors.space import Space


def sample_weights(space: Space, number: int) -> Array:
    if number == 1:
        return space._sites.report("weights", jnp.ones(1), ("cluster",))
    return numpyro.sample("weights", dist.Dirichlet(np.ones(number)), infer={"dims": ("cluster",)})


def even_weights(number: int) -> Values:
    return {"weights": np.full(number, 1 / number)} if number > 1 else {}


def best_weights(values: Values, counts: Array, hyperprior: bool) -> Values:
    """Return the update, if the weights are among the values. The Jacobian adds a task to each."""
    counts = counts + (1.0 if hyperprior else 1e-12)
    return {"weights": counts / counts.sum()} if "weights" in values else {}
