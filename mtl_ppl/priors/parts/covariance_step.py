"""The M-step of a full covariance under its prior.

It makes both moves of `families.expansion` at once. The factor L becomes L (I + E) (I + S)^½, where
E refits L with the posterior of the standardised deviations u held, and S refits the covariance of
u. To first order Σ becomes L (I + X) Lᵀ, with X = E + Eᵀ + S.

A Gauss-Newton step gives the direction. It takes every task to have the average curvature, so its
cost does not depend on their number. The step is then halved until it raises EM's bound, which is
computed exactly.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mtl_ppl.families.expansion import Loadings
from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.correlation import LogCovariance
from mtl_ppl.kernels.linalg import diagonal, from_diagonal, triangulate
from mtl_ppl.priors.parts.covariance_shape import CorrelationLaw, symmetric
from mtl_ppl.priors.parts.scale_steps import PooledBound

_MOST_CONJUGATE_STEPS, _CONJUGATE_TOLERANCE = 30, 1e-3
_SHORTEST_STEP = 1e-3
# Added to the information in every direction, so that the prior alone decides where there is none.
_LEAST_INFORMATION = 1e-6
# Of the bound, for each task and term.
_ROUNDING = 1e-14


class _Trial(NamedTuple):
    length: Array  # of the next step to try
    factor: Array
    is_better: Array


def improved_factor(loadings: Loadings, of_sds: PooledBound) -> Array:
    """Return a Cholesky factor that is no worse, given a bound on the prior of its rows' norms."""
    size, count = len(loadings.factor), loadings.count + _LEAST_INFORMATION
    identity, of_rows = jnp.eye(size), loadings.curvature_map()
    slope = loadings.target - of_rows(loadings.factor)

    # Rotate u, so that the rows' information about it is diagonal.
    information, V = lapack.eigh(loadings.factor.T @ loadings.total_square @ loadings.factor)
    information = jnp.abs(information) * diagonal(loadings.mean_second()).mean()
    information = information[:, None] + _LEAST_INFORMATION
    L = loadings.factor @ V
    scatter = V.T @ loadings.scatter @ V + _LEAST_INFORMATION * identity

    # The two moves without a prior. A slope Y of the prior in X adds 2 Y over their information.
    E, S = L.T @ slope @ V / information, scatter / count - identity
    free = E + E.T + S
    curvature = 0.5 / (1 / information + 1 / information.T + 1 / count)
    here, linearised = jax.linearize(lambda X: LogCovariance.of(L + L @ X / 2), 0 * identity)
    law = CorrelationLaw(size)

    def log_prior(covariance: LogCovariance) -> Array:
        change = diagonal(covariance.coordinates - here.coordinates)
        return law.log_density(covariance) + of_sds.gain(change)

    def slope_in_X(slope: LogCovariance) -> Array:
        (result,) = jax.linear_transpose(linearised, identity)(slope)
        return (result + result.T) / 2

    def coordinates_of(X: Array) -> Array:
        return linearised(X).coordinates

    def whole_curvature(X: Array) -> Array:
        change = coordinates_of(X)
        slope = symmetric(halves, size) * change
        slope += from_diagonal(of_sds.curvature_map(diagonal(change)))
        (result,) = jax.linear_transpose(coordinates_of, identity)(slope)
        return curvature * X + (result + result.T) / 2

    halves = law.curvatures(here) / 2  # since each entry is in the matrix twice
    prior_here, prior_slope = jax.value_and_grad(log_prior)(here)
    X = _conjugate_gradient(
        whole_curvature,
        curvature * free + slope_in_X(prior_slope),
        curvature + jnp.exp(jnp.log(halves).mean()),
    )
    twice_Y = 2 * curvature * (X - free)
    change, S = L @ (E + twice_Y / information), S + twice_Y / count
    linear, quadratic = jnp.vdot(change @ V.T, slope), jnp.vdot(change @ V.T, of_rows(change @ V.T))

    def attempt(trial: _Trial) -> _Trial:
        t = trial.length
        root = lapack.cholesky(identity + t * S)
        inverse, factor = lapack.inverse_lower(root), (L + t * change) @ root
        gain = t * linear - t**2 / 2 * quadratic + log_prior(LogCovariance.of(factor)) - prior_here
        gain -= count * jnp.log(diagonal(root)).sum()
        gain -= jnp.vdot(inverse.T @ inverse - identity, scatter) / 2
        is_better = gain > -_ROUNDING * size * (count + size**2)
        return _Trial(t / 2, jnp.where(is_better, factor, L), is_better)

    last = lax.while_loop(
        lambda trial: ~trial.is_better & (trial.length > _SHORTEST_STEP),
        attempt,
        _Trial(jnp.ones(()), L, jnp.array(False)),
    )
    return triangulate(last.factor)


class _Conjugate(NamedTuple):
    steps: Array
    solution: Array
    residual: Array
    direction: Array
    norm: Array  # of the residual, squared and preconditioned


def _conjugate_gradient(apply: Callable[[Array], Array], right: Array, typical: Array) -> Array:
    """Solve apply(X) = right, where `apply` is roughly a multiplication by `typical`.

    JAX's `cg` would compile `apply` twice, and add its transpose to what is traced.
    """

    def advance(state: _Conjugate) -> _Conjugate:
        image = apply(state.direction)
        step = state.norm / (state.direction * image).sum()
        solution, residual = state.solution + step * state.direction, state.residual - step * image
        norm = (residual**2 / typical).sum()
        direction = residual / typical + norm / state.norm * state.direction
        return _Conjugate(state.steps + 1, solution, residual, direction, norm)

    def is_unsolved(state: _Conjugate) -> Array:
        is_far = state.norm > _CONJUGATE_TOLERANCE**2 * first.norm
        return is_far & (state.steps < _MOST_CONJUGATE_STEPS)

    first = _Conjugate(jnp.array(0), 0 * right, right, right / typical, (right**2 / typical).sum())
    return lax.while_loop(is_unsolved, advance, first).solution
