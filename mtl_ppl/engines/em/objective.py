"""The shared sites as one unconstrained vector, and the objective as a function of it."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtl_ppl.core.analysis import FreeSite, analyse, flatten, unflatten
from mtl_ppl.core.blocks import Blocks
from mtl_ppl.core.e_step import Factorisation, ObservedData, VariationalState, expect
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.priors.base import Values
from mtl_ppl.runtime.marks import gradient_over_all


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


def gradient(
    sites: tuple[FreeSite, ...],
    hyperprior: bool,
    bound: str,
    blocks: Blocks,
    values: Values,
    state: VariationalState,
    hold_responsibilities: bool,
) -> Callable[[Floats], Floats]:
    """Return the gradient of EM's objective in these sites, with the variational state held."""
    given = values, blocks.sweep.hold_marked(state.marked), hold_responsibilities
    return partial(blocks.run, _gradient, (sites, hyperprior, bound), *given)


def _gradient(
    settings: tuple[tuple[FreeSite, ...], bool, str],
    joint: Joint,
    observed: ObservedData,
    values: Values,
    state: VariationalState,
    hold_responsibilities: bool,
    point: Array,
) -> Array:
    sites, hyperprior, bound = settings

    def objective(point: Array) -> Array:
        evaluation = joint.evaluate(values, unflatten(point, sites))
        factorisation = Factorisation.of(joint, evaluation.shared, observed, state)
        total = expect(
            joint, evaluation.shared, observed, factorisation, bound, hold_responsibilities
        ).log_evidence
        integrated = () if state.responsibilities is None else analyse(joint).names("integrated")
        return total + evaluation.log_prior(integrated) if hyperprior else total

    return gradient_over_all(objective, point)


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


def shortened(
    gradient: Callable[[Floats], Array | Floats], point: Floats, root: Floats, drop: float
) -> Floats:
    """Shorten each axis along which the objective falls by more than about `drop`.

    An axis may have no curvature at the mode and yet be steep, as where it touches a ring of
    equally good rotations.
    """
    root = root.copy()
    for axis in root.T:
        for _ in range(40):
            below, above = (np.asarray(gradient(point + side * axis)) for side in (-1, 1))
            if (below - above) @ axis / 4 <= drop:
                break
            axis /= 2
    return root
