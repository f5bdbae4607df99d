"""Quadrature over a posterior that is not normal, given only its mean and covariance.

Symbols: ε is a vector in the coordinates where that mean is 0 and that covariance is I. A
Gauss-Hermite rule has the nodes εⱼ and weights wⱼ, and ℓⱼ is the log-likelihood at a node.

A normal posterior has the expected log-likelihood Σ wⱼ ℓⱼ. Any other weights r with the same mean
and covariance have the same expectation of a normal prior's log density, and an entropy that is
less by KL(r ‖ w). So Σ rⱼ ℓⱼ - KL(r ‖ w) can take its place in the bound on the evidence. The best
weights are rⱼ ∝ wⱼ exp(ℓⱼ - λ · Tⱼ), where T lists ε and ε εᵀ - I, and λ minimises the logarithm of
their sum. When the mean and covariance maximise the bound too, r is the true posterior, and the
bound is the evidence as adaptive Gauss-Hermite quadrature gives it.
"""

from functools import cache
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float
from scipy import fft

from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.linalg import diagonal, invert, outer, transform

# For each dimension, the nodes per axis and the radius beyond which they are dropped. That leaves
# 36, 140, 365 and 417. A few binary rows under an sd of 4 then have errors in the log evidence of
# about 1e-6, 3e-4, 2e-3 and 3e-3.
_GRIDS = {1: (80, 6.5), 2: (16, 5.5), 3: (9, 4.8), 4: (5, 4.3)}
MOST_DIMENSIONS = max(_GRIDS)

# The search for λ starts from a quadratic fitted to ℓ within this radius, with this share of its
# curvature. All of it could put the weights on the outermost nodes, where ℓ flattens.
_CENTRAL_RADIUS, _FIRST_CURVATURE = 2.1, 0.8
# A step moves λ by at most 1, and binary rows need about two steps for each unit of the tasks' sd.
# Beyond an sd of about 18 the rule is too coarse to be worth following.
_MOST_STEPS = 36
_BACKTRACKING = 0.3
# Below the first of these Newton decrements a full step is safe. Below the second it is the last.
_SAFE_DECREMENT, _LAST_DECREMENT = 1e-6, 1e-13
_RIDGE = 1e-12
_LARGEST_UNROLLED = 2
# The variance that is added before a root is taken: a share of the trace, and a constant.
_RELATIVE_JITTER, _LEAST_JITTER = 1e-10, 1e-14


class Rule(NamedTuple):
    """A Gauss-Hermite rule for a standard normal vector."""

    nodes: Float[np.ndarray, "nodes size"]
    log_weights: Float[np.ndarray, " nodes"]
    statistics: Float[np.ndarray, "nodes statistics"]  # T
    first_guess: Float[np.ndarray, "nodes statistics"]  # maps ℓ to a start for λ


@cache
def rule_of(size: int) -> Rule:
    """Return the rule in this many dimensions."""
    count, radius = _GRIDS[size]
    axis, axis_weights = np.polynomial.hermite_e.hermegauss(count)
    index = np.array(list(product(range(count), repeat=size)))
    index = index[np.linalg.norm(axis[index], axis=1) <= radius]
    weights = axis_weights[index].prod(axis=1)
    weights /= weights.sum()
    nodes = axis[index] / np.sqrt(weights @ axis[index] ** 2)
    i, j = np.tril_indices(size)
    statistics = np.hstack([nodes, nodes[:, i] * nodes[:, j] - (i == j)])

    is_central = np.linalg.norm(nodes, axis=1, keepdims=True) <= _CENTRAL_RADIUS
    fit = np.linalg.pinv(is_central * np.hstack([statistics, np.ones((len(nodes), 1))]))[:-1]
    fit[size:] *= _FIRST_CURVATURE
    return Rule(nodes, np.log(weights), statistics, is_central * fit.T)


def root_and_inverse(cov: Float[Array, "posteriors size size"]) -> tuple[Array, Array]:
    """Return a root R of each covariance, which places the nodes at R ε, and the inverse of R.

    The covariance may be singular. R is a Cholesky factor in turned axes. Such a factor swings
    quickly if one of its first axes has almost no variance, and the rule's small error with it.
    That often holds for one term, but seldom for a blend of all.
    """
    identity = np.eye(cov.shape[-1])
    axes = fft.dct(identity, norm="ortho", axis=0)  # as rows
    jitter = _RELATIVE_JITTER * diagonal(cov).sum(axis=1, keepdims=True) + _LEAST_JITTER
    rest = axes @ cov @ axes.T + jitter[..., None] * identity
    remainder = jnp.broadcast_to(axes, cov.shape)
    columns, inverse_rows = [], []
    for i in range(len(identity)):
        sd = jnp.sqrt(jnp.maximum(rest[:, i, i, None], jitter / 2))
        columns.append(sd * identity[i] + rest[:, i] * identity[i + 1 :].sum(axis=0) / sd)
        inverse_rows.append(remainder[:, i] / sd)
        rest -= outer(columns[-1], columns[-1])
        remainder -= outer(columns[-1], inverse_rows[-1])
    return axes.T @ jnp.stack(columns, axis=2), jnp.stack(inverse_rows, axis=1)


def inverse_of(matrices: Float[Array, "posteriors size size"]) -> Array:
    """Invert positive definite matrices. Beside the nodes, only the time to compile this counts."""
    if matrices.shape[-1] <= _LARGEST_UNROLLED:
        return invert(matrices)[0]
    root = lapack.inverse_cholesky(matrices)
    return root.mT @ root


class Tilted(NamedTuple):
    """The best weights r for each of several posteriors, and the value that they give."""

    values: Float[Array, " posteriors"]  # Σ r ℓ - KL(r ‖ w)
    weights: Float[Array, "posteriors nodes"]


def tilted(log_likelihood: Float[Array, "posteriors nodes"], rule: Rule) -> Tilted:
    """Return the best weights. They are a maximum, so the values' derivative in ℓ is the weights.

    A mean and covariance that are far from the posterior's may defeat the search. The weights are
    then w, whose value is lower, so EM is never drawn to such a point.
    """
    log_weights = _best_log_weights(lax.stop_gradient(log_likelihood), rule)
    weights = jnp.exp(log_weights)
    return Tilted((weights * (log_likelihood + (rule.log_weights - log_weights))).sum(1), weights)


class _Search(NamedTuple):
    """The state of Newton's method for λ."""

    point: Float[Array, "posteriors statistics"]
    value: Float[Array, " posteriors"]
    decrement: Float[Array, " posteriors"]  # twice the fall that a full step promises
    move: Float[Array, "posteriors statistics"]  # the next one to try


def _best_log_weights(log_likelihood: Array, rule: Rule) -> Array:
    """Return log r, by Newton's method with backtracking."""
    T = rule.statistics
    count, size = len(log_likelihood), T.shape[1]
    products = (T[:, :, None] * T[:, None]).reshape(len(T), -1)
    centred = log_likelihood - log_likelihood.max(axis=1, keepdims=True)

    def logits(point: Array) -> Array:
        return rule.log_weights + centred - point @ T.T

    def at(point: Array) -> _Search:
        terms = logits(point)
        largest = terms.max(axis=1)
        weights = jnp.exp(terms - largest[:, None])
        total = weights.sum(axis=1, keepdims=True)
        mean = weights @ T / total
        cov = (weights @ products / total).reshape(count, size, size) - outer(mean, mean)
        move = transform(inverse_of(cov + _RIDGE * np.eye(size)), mean)
        shortening = jnp.maximum(jnp.abs(move).max(axis=1, keepdims=True), 1.0)
        value = largest + jnp.log(total[:, 0])
        return _Search(point, value, jnp.abs((move * mean).sum(axis=1)), move / shortening)

    def step(carry: tuple[Array, _Search]) -> tuple[Array, _Search]:
        steps, search = carry
        trial = at(search.point + search.move)
        is_better = (trial.value < search.value) | (search.decrement < _SAFE_DECREMENT)
        shorter = search._replace(move=_BACKTRACKING * search.move)
        chosen = jax.tree.map(lambda new, old: jnp.where(is_better, new.T, old.T).T, trial, shorter)
        return steps + 1, chosen

    def goes_on(carry: tuple[Array, _Search]) -> Array:
        steps, search = carry
        return (steps < _MOST_STEPS) & (search.decrement > _LAST_DECREMENT).any()

    # The first step evaluates the start, so that the loop holds the only copy of `at`.
    guess, unknown = centred @ rule.first_guess, jnp.full(count, jnp.inf)
    start = _Search(guess, unknown, unknown, jnp.zeros_like(guess))
    _, search = lax.while_loop(goes_on, step, (jnp.zeros((), int), start))
    is_found = search.decrement[:, None] <= _LAST_DECREMENT
    best = jax.nn.log_softmax(logits(search.point + search.move), axis=1)
    return jnp.where(is_found, best, rule.log_weights)
