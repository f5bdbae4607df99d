"""Sources that follow a Markov chain over the tasks: a Kalman smoother in information form.

In the chain's order, sₖ = aₖ sₖ₋₁ + √qₖ εₖ with standard normal innovations ε. A backward pass
finds the potential exp(gᵀs - ½ sᵀ P s) that the rows of task k and of all later tasks put on sₖ. A
forward pass then gives the posterior. The only inverse is M = (I + q P)⁻¹, so tasks with no rows,
and tasks at the same time, need no special case. Time and memory are linear in the number of tasks.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from mtl_ppl.families.sources import SourcePosterior, Sources, standard_log_density, times_potential
from mtl_ppl.kernels.linalg import (
    diagonal,
    inverse_root,
    invert,
    multiply,
    outer,
    scaled,
    transform,
)
from mtl_ppl.support.types import AnyArray


class _Filtered(NamedTuple):
    """The matrices of the backward pass, in the chain's order."""

    P: Float[Array, "tasks sources sources"]
    M: Float[Array, "tasks sources sources"]
    log_det: Float[Array, " tasks"]  # of I + q P


class _Path(NamedTuple):
    """The result of a forward pass, in the chain's order."""

    sources: Float[Array, "tasks sources"]
    innovations: Float[Array, "tasks sources"]
    feedback: Float[Array, "tasks sources sources"]  # -∂εₖ / ∂sₖ₋₁ under the posterior


class _Smoothed(NamedTuple):
    """The log normalising constant, and what its derivative needs, in the chain's order."""

    log_integral: Array
    factors: _Filtered
    Mg: Float[Array, "tasks sources 1"]
    mean: Float[Array, "tasks sources"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chain(Sources):
    """A Gauss-Markov chain. `decay` and `step` are in the chain's order."""

    order: Int[Array, " tasks"]  # the task at each position in the chain
    decay: Float[Array, " tasks"]  # a
    step: Float[Array, " tasks"]  # √q
    unit: AnyArray | float = 1.0  # what the sources are multiplied by when they are reported

    coupled = True

    @classmethod
    def random_walk(cls, time: Array) -> "Chain":
        """Return Brownian motion that is zero at time zero, and runs both ways from there."""
        order = jnp.lexsort((jnp.abs(time), time < 0))
        time = jnp.asarray(time)[order]
        previous = _previous(time)
        continues = previous * time > 0
        return cls(order, continues.astype(float), jnp.sqrt(jnp.abs(time - continues * previous)))

    @classmethod
    def reverting(cls, time: Array, timescale: Array) -> "Chain":
        """Return a stationary Ornstein-Uhlenbeck process of unit variance."""
        order = jnp.argsort(time)
        gap = jnp.diff(jnp.asarray(time)[order]) / timescale
        step = jnp.sqrt(-jnp.expm1(-2 * jnp.maximum(gap, 1e-30)))
        return cls(order, jnp.append(0.0, jnp.exp(-gap)), jnp.append(1.0, step))

    def reported(self, sources: Array) -> Array:
        return sources * self.unit

    def factorise(self, A: Array, state: None) -> _Filtered:
        def backward(later: Array, task: tuple[Array, Array, Array]) -> tuple[Array, _Filtered]:
            curvature, a, q = task
            P = curvature + later
            (M,), (log_det,) = invert((jnp.eye(len(P)) + q * P)[None])
            message = a**2 * multiply(M, P)
            return (message + message.T) / 2, _Filtered(P, M, log_det)

        tasks = A[self.order], self.decay, self.step**2
        _, factors = lax.scan(backward, jnp.zeros_like(A[0]), tasks, reverse=True)
        return factors

    def _backward(self, factors: _Filtered, columns: Array) -> Array:
        """Return M g in the chain's order, with each column in the place of h."""

        def backward(later: Array, task: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            h, a, M = task
            Mg = multiply(M, h + later)
            return a * Mg, Mg

        tasks = columns[self.order], self.decay, factors.M
        _, Mg = lax.scan(backward, jnp.zeros_like(columns[0]), tasks, reverse=True)
        return Mg

    def _forward(self, factors: _Filtered, inputs: Array) -> Array:
        """Return the solution of sₖ = a M sₖ₋₁ + √q inputsₖ."""

        def forward(earlier: Array, task: tuple[Array, Array]) -> tuple[Array, Array]:
            transition, offset = task
            sources = multiply(transition, earlier) + offset
            return sources, sources

        tasks = scaled(self.decay, factors.M), scaled(self.step, inputs)
        _, sources = lax.scan(forward, jnp.zeros_like(inputs[0]), tasks)
        return sources

    def _in_task_order(self, values: Array) -> Array:
        return jnp.zeros_like(values).at[self.order].set(values, unique_indices=True)

    def solve(self, factors: _Filtered, columns: Array) -> Array:
        inputs = scaled(self.step, self._backward(factors, columns))
        return self._in_task_order(self._forward(factors, inputs))

    def _path(self, factors: _Filtered, h: Array, noise: Array) -> _Path:
        """Return the path with this noise added to its innovations. Zero noise gives the mean."""
        inputs = scaled(self.step, self._backward(factors, h[:, :, None])[:, :, 0]) + noise
        sources = self._forward(factors, inputs[:, :, None])[:, :, 0]
        feedback = scaled(self.step * self.decay, multiply(factors.M, factors.P))
        return _Path(sources, inputs - transform(feedback, _previous(sources)), feedback)

    def mean_innovations(self, factors: _Filtered, h: Array) -> Array:
        return self._in_task_order(self._path(factors, h, jnp.zeros_like(h)).innovations)

    def _covariances(self, factors: _Filtered) -> Array:
        """Return each task's posterior covariance, in the chain's order."""

        def forward(earlier: Array, task: tuple[Array, Array]) -> tuple[Array, Array]:
            transition, noise_cov = task
            cov = multiply(multiply(transition, earlier), transition.T) + noise_cov
            return cov, cov

        tasks = scaled(self.decay, factors.M), scaled(self.step**2, factors.M)
        _, cov = lax.scan(forward, jnp.zeros_like(factors.M[0]), tasks)
        return cov

    def source_posterior(self, factors: _Filtered, h: Array) -> SourcePosterior:
        cov = self._covariances(factors)
        path = self._path(factors, h, jnp.zeros_like(h))
        # The independent draws are the innovations, so this is E[ε εᵀ].
        score_moment = factors.M + multiply(
            multiply(path.feedback, _previous(cov)), path.feedback.mT
        )
        score_moment += outer(path.innovations, path.innovations)
        divergence = (diagonal(score_moment).sum(axis=1) - h.shape[1] + factors.log_det) / 2
        return SourcePosterior(
            mean=self._in_task_order(path.sources),
            cov=self._in_task_order(cov),
            divergence=self._in_task_order(divergence),
            score_moment=score_moment,
        )

    def given_other_tasks(
        self, A: Array, h: Array, since: tuple[Array, Array] | None
    ) -> tuple[Array, Array] | None:
        if since is None:
            return super().given_other_tasks(A, h, None)

        def kalman_step(
            earlier: tuple[Array, Array], task: tuple[Array, Array, Array, Array]
        ) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
            mean, cov = earlier
            a, q, curvature, slope = task
            mean = a * mean
            cov = a**2 * cov + q * jnp.eye(len(cov))
            return times_potential(mean, cov, curvature, slope), (mean, cov)

        later_A, later_h = since
        tasks = self.decay, self.step**2, (A + later_A)[self.order], (h + later_h)[self.order]
        start = jnp.zeros_like(h[0]), jnp.zeros_like(A[0])
        _, forecasts = lax.scan(kalman_step, start, tasks)
        return jax.tree.map(self._in_task_order, forecasts)

    def unwhiten(
        self, A: Array, h: Array, state: None, standard_normal: Array
    ) -> tuple[Array, Array]:
        factors = self.factorise(A, None)
        root = inverse_root(jnp.eye(A.shape[-1]) + scaled(self.step**2, factors.P))
        path = self._path(factors, h, transform(root, standard_normal[self.order]))
        log_density = standard_log_density(path.innovations) - factors.log_det / 2
        return self._in_task_order(path.sources), self._in_task_order(log_density)

    def log_normaliser(self, A: Array, h: Array, state: None, standard_normal: Array) -> Array:
        """Return the log normalising constant Z, divided equally among the tasks."""
        return jnp.full(len(h), _log_integral(self, A, h) / len(h))

    def from_innovations(self, innovations: Array) -> Array:
        def forward(earlier: Array, task: tuple[Array, Array]) -> tuple[Array, Array]:
            a, increment = task
            sources = a * earlier + increment
            return sources, sources

        increments = scaled(self.step, innovations[self.order])
        _, sources = lax.scan(forward, jnp.zeros_like(increments[0]), (self.decay, increments))
        return self._in_task_order(sources)


def _smooth(chain: Chain, A: Array, h: Array) -> _Smoothed:
    factors = chain.factorise(A, None)
    Mg = chain._backward(factors, h[:, :, None])
    mean = chain._forward(factors, scaled(chain.step, Mg))[:, :, 0]
    log_integral = ((h[chain.order] * mean).sum() - factors.log_det.sum()) / 2
    return _Smoothed(log_integral, factors, Mg, mean)


@jax.custom_jvp
def _log_integral(chain: Chain, A: Array, h: Array) -> Array:
    return _smooth(chain, A, h).log_integral


@_log_integral.defjvp
def _log_integral_jvp(
    primals: tuple[Chain, Array, Array], tangents: tuple[Chain, Array, Array]
) -> tuple[Array, Array]:
    """Differentiate log Z by posterior moments, so that a sampler need not differentiate the scans.

    `slope` is the posterior mean of M (g - a P sₖ₋₁), the derivative in the prior mean of sₖ.
    """
    chain, A, h = primals
    d_chain, dA, dh = tangents
    smoothed = _smooth(chain, A, h)
    factors, mean = smoothed.factors, smoothed.mean
    cov = chain._covariances(factors)
    MP = multiply(factors.M, factors.P)
    change = (dh[chain.order] * mean).sum()
    change -= (dA[chain.order] * (cov + outer(mean, mean))).sum() / 2

    aMP = scaled(chain.decay, MP)
    slope = smoothed.Mg[:, :, 0] - transform(aMP, _previous(mean))
    aMP_cov = multiply(aMP, _previous(cov))
    in_decay = (slope * _previous(mean)).sum(axis=1) - diagonal(aMP_cov).sum(axis=1)
    twice_in_q = (slope**2 - diagonal(MP)).sum(axis=1) + (aMP_cov * aMP).sum(axis=(1, 2))
    change += d_chain.decay @ in_decay + d_chain.step @ (chain.step * twice_in_q)
    return smoothed.log_integral, change


def _previous(values: Array) -> Array:
    """Return the values of the task before each one in the chain, and zero for the first."""
    return jnp.concatenate([jnp.zeros_like(values[:1]), values[:-1]])
