"""The constant that makes EM's restricted objective the restricted log-likelihood of lme4."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from mtl_ppl.core.analysis import FreeSite, flatten, unflatten
from mtl_ppl.core.joint import Joint
from mtl_ppl.kernels.linalg import log_volume
from mtl_ppl.priors.sites import parameter_name
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import Values


@partial(jit, static_argnames="sites")
def log_jacobian(sites: tuple[FreeSite, ...], joint: Joint, values: Values) -> Array:
    """Return the log Jacobian from these linear sites to the coefficients that a fit reports.

    REML integrates the coefficients out under a density of 1, so its value depends on their units.
    EM works in standard units, and lme4 in the data's.
    """

    def in_data_units(point: Array) -> Array:
        evaluation = joint.evaluate(values, unflatten(point, sites))
        shown = evaluation.values | evaluation.reported
        shown |= {parameter_name(name): value for name, value in evaluation.reported.items()}
        return jnp.concatenate([jnp.zeros(0), *(shown[site.name].ravel() for site in sites)])

    return log_volume(jax.jacfwd(in_data_units)(flatten(values, sites)).T)
