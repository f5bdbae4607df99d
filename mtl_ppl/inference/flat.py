"""The shared sites as one unconstrained vector, and the objective as a function of it."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtl_ppl.data.columns import Floats
from mtl_ppl.joint import FreeSite, Joint
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.prior import Values


def flatten(unconstrained: Values, sites: tuple[FreeSite, ...]) -> Array:
    """Join the sites' values into a vector, with zeros for those not given."""
    parts = [jnp.ravel(unconstrained.get(site.name, jnp.zeros(site.shape))) for site in sites]
    return jnp.concatenate([jnp.zeros(0), *parts])


def unflatten(point: Array | Floats, sites: tuple[FreeSite, ...]) -> Values:
    """Cut a vector into the sites' values."""
    values, start = {}, 0
    for site in sites:
        end = start + math.prod(site.shape)
        values[site.name], start = point[start:end].reshape(site.shape), end
    return values


@partial(jax.jit, static_argnames="sites")
def to_point(sites: tuple[FreeSite, ...], joint: Joint, values: Values) -> Array:
    """Return the vector of these sites; a value outside its support becomes zero."""
    point = flatten(joint.evaluate(values).unconstrained, sites)
    return jnp.where(jnp.isfinite(point), point, 0.0)


@partial(jax.jit, static_argnames="sites")
def to_values(sites: tuple[FreeSite, ...], joint: Joint, point: Array) -> Values:
    """Return the constrained values of these sites."""
    values = joint.evaluate({}, unflatten(point, sites)).values
    return {site.name: values[site.name] for site in sites}


@partial(jax.jit, static_argnames=("sites", "hyperprior"))
def collapsed_gradient(
    sites: tuple[FreeSite, ...],
    hyperprior: bool,
    joint: Joint,
    values: Values,
    gram: Gram,
    point: Array,
) -> Array:
    """Return the gradient in these sites of the log density with θ integrated against `gram`.

    Where `gram` holds converged variational sites, this is the gradient of the bound too.
    """

    def objective(point: Array) -> Array:
        evaluation = joint.evaluate(values, unflatten(point, sites))
        family, common, params = evaluation.shared
        log_evidence = family.log_normaliser(joint.likelihood.potential(gram, params), common)
        return log_evidence + evaluation.log_prior if hyperprior else log_evidence

    return jax.grad(objective)(point)


def curvature_root(gradient: Callable[[Floats], Array | Floats], point: Floats) -> Floats:
    """Return R with R Rᵀ the inverse of the absolute Hessian, by differences of the gradient.

    A replaced site is in the data's units, so each coordinate searches for its own step: one
    that is a small fraction of its posterior standard deviation.
    """
    hessian, steps = np.zeros((len(point), len(point))), np.full(len(point), 0.01)
    for index, axis in enumerate(np.eye(len(point))):
        step = steps[index]
        for _ in range(12):
            below, above = (np.asarray(gradient(point + s * axis)) for s in (-step, step))
            if not (np.isfinite(below).all() and np.isfinite(above).all()):
                step /= 30
                continue
            hessian[index], steps[index] = (below - above) / (2 * step), step
            drop = abs(hessian[index, index]) * step**2
            if 1e-5 < drop < 1 or drop == 0:
                break
            step *= np.clip(np.sqrt(0.01 / drop), 1e-3, 1e3)
    diagonal = np.abs(np.diagonal(hessian))
    scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, steps**-2))
    curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2 * scale * scale[:, None])
    return scale[:, None] * axes / np.sqrt(np.maximum(np.abs(curvatures), 1e-8))
