"""Sources that follow a Markov chain over the tasks: a Kalman smoother in information form.

In the chain's order, sₖ = aₖ sₖ₋₁ + √qₖ εₖ with standard normal innovations ε. A backward pass
gathers what a task and all later ones say of sₖ, exp(gᵀs - ½ sᵀ P s). A forward pass then gives
the posterior. Only M = (I + q P)⁻¹ is ever inverted, so tasks with no rows, and gaps of zero,
need no special case. Time and memory are linear in the tasks.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from mtl_ppl.families.sources import SourcePosterior, Sources, absorbed, standard_log_density
from mtl_ppl.kernels.linalg import (
    diagonal,
    inverse_root,
    invert,
    multiply,
    outer,
    scaled,
    transform,
)


class _Filtered(NamedTuple):
    """The backward pass, in the chain's order."""

    P: Float[Array, "tasks sources sources"]
    M: Float[Array, "tasks sources sources"]
    log_det: Float[Array, " tasks"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chain(Sources):
    order: Int[Array, " tasks"]
    decay: Float[Array, " tasks"]  # a
    step: Float[Array, " tasks"]  # √q
    unit: Array | float = 1.0  # what the sources are multiplied by when they are reported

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
        def back(later: Array, task: tuple[Array, Array, Array]) -> tuple[Array, _Filtered]:
            own, a, q = task
            P = own + later
            (M,), (log_det,) = invert((jnp.eye(len(P)) + q * P)[None])
            passed = a**2 * multiply(M, P)
            return (passed + passed.T) / 2, _Filtered(P, M, log_det)

        tasks = A[self.order], self.decay, self.step**2
        return lax.scan(back, jnp.zeros_like(A[0]), tasks, reverse=True)[1]

    def _gather(self, factors: _Filtered, columns: Array) -> Array:
        """Return M g for each task."""

        def back(later: Array, task: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            own, a, M = task
            gathered = multiply(M, own + later)
            return a * gathered, gathered

        tasks = columns[self.order], self.decay, factors.M
        return lax.scan(back, jnp.zeros_like(columns[0]), tasks, reverse=True)[1]

    def _advance(self, factors: _Filtered, pushes: Array) -> Array:
        """Return sₖ = a M sₖ₋₁ + √q pushₖ."""

        def forward(earlier: Array, task: tuple[Array, Array]) -> tuple[Array, Array]:
            return (multiply(task[0], earlier) + task[1],) * 2

        tasks = scaled(self.decay, factors.M), scaled(self.step, pushes)
        return lax.scan(forward, jnp.zeros_like(pushes[0]), tasks)[1]

    def _as_given(self, values: Array) -> Array:
        return jnp.zeros_like(values).at[self.order].set(values, unique_indices=True)

    def solve(self, factors: _Filtered, columns: Array) -> Array:
        pushes = scaled(self.step, self._gather(factors, columns))
        return self._as_given(self._advance(factors, pushes))

    def _path(self, factors: _Filtered, h: Array, noise: Array) -> tuple[Array, Array, Array]:
        """Return the sources, their innovations, and how each innovation follows sₖ₋₁."""
        pushes = scaled(self.step, self._gather(factors, h[:, :, None])[:, :, 0]) + noise
        sources = self._advance(factors, pushes[:, :, None])[:, :, 0]
        recoil = scaled(self.step * self.decay, multiply(factors.M, factors.P))
        return sources, pushes - transform(recoil, _previous(sources)), recoil

    def mean_innovations(self, factors: _Filtered, h: Array) -> Array:
        return self._as_given(self._path(factors, h, jnp.zeros_like(h))[1])

    def _covariances(self, factors: _Filtered) -> Array:
        def forward(earlier: Array, task: tuple[Array, Array]) -> tuple[Array, Array]:
            return (multiply(multiply(task[0], earlier), task[0].T) + task[1],) * 2

        tasks = scaled(self.decay, factors.M), scaled(self.step**2, factors.M)
        return lax.scan(forward, jnp.zeros_like(factors.M[0]), tasks)[1]

    def source_posterior(self, factors: _Filtered, h: Array) -> SourcePosterior:
        M, cov = factors.M, self._covariances(factors)
        mean, innovations, recoil = self._path(factors, h, jnp.zeros_like(h))
        strain = M + multiply(multiply(recoil, _previous(cov)), recoil.mT)
        strain += outer(innovations, innovations)
        divergence = (diagonal(strain).sum(axis=1) - h.shape[1] + factors.log_det) / 2
        mean, cov, divergence = map(self._as_given, (mean, cov, divergence))
        return SourcePosterior(mean, cov, divergence, strain)

    def alone(self, A: Array, h: Array, since: tuple[Array, Array] | None) -> Any:
        if since is None:
            return super().alone(A, h, None)

        def forward(earlier: tuple[Array, Array], task: tuple[Array, ...]) -> Any:
            (mean, cov), (a, q, *potential) = earlier, task
            forecast = a * mean, a**2 * cov + q * jnp.eye(len(cov))
            return absorbed(*forecast, *potential), forecast

        tasks = self.decay, self.step**2, (A + since[0])[self.order], (h + since[1])[self.order]
        forecasts = lax.scan(forward, (jnp.zeros_like(h[0]), jnp.zeros_like(A[0])), tasks)[1]
        return tuple(map(self._as_given, forecasts))

    def unwhiten(
        self, A: Array, h: Array, state: None, standard_normal: Array
    ) -> tuple[Array, Array]:
        factors = self.factorise(A, None)
        root = inverse_root(jnp.eye(A.shape[-1]) + scaled(self.step**2, factors.P))
        sources, innovations, _ = self._path(
            factors, h, transform(root, standard_normal[self.order])
        )
        log_density = standard_log_density(innovations) - factors.log_det / 2
        return self._as_given(sources), self._as_given(log_density)

    def log_normaliser(self, A: Array, h: Array, state: None, standard_normal: Array) -> Array:
        """Return log Z, shared out equally among the tasks."""
        return jnp.full(len(h), _log_integral(self, A, h) / len(h))

    def from_innovations(self, innovations: Array) -> Array:
        def forward(earlier: Array, task: tuple[Array, Array]) -> tuple[Array, Array]:
            return (task[0] * earlier + task[1],) * 2

        tasks = self.decay, scaled(self.step, innovations[self.order])
        return self._as_given(lax.scan(forward, jnp.zeros_like(tasks[1][0]), tasks)[1])


def _smooth(chain: Chain, A: Array, h: Array) -> tuple[Array, _Filtered, Array, Array]:
    """Return log Z, and for its derivative the backward pass, M g and the posterior mean."""
    factors = chain.factorise(A, None)
    gathered = chain._gather(factors, h[:, :, None])
    mean = chain._advance(factors, scaled(chain.step, gathered))[:, :, 0]
    return ((h[chain.order] * mean).sum() - factors.log_det.sum()) / 2, factors, gathered, mean


@jax.custom_jvp
def _log_integral(chain: Chain, A: Array, h: Array) -> Array:
    return _smooth(chain, A, h)[0]


@_log_integral.defjvp
def _log_integral_jvp(primals: Any, tangents: Any) -> Any:
    """The derivatives are posterior moments, which spares a sampler differentiating the scans.

    Symbol: λ = M (g - a P sₖ₋₁) is the slope of log Z in the prior mean of sₖ.
    """
    chain, (moved, dA, dh) = primals[0], tangents
    value, factors, gathered, mean = _smooth(*primals)
    cov, MP = chain._covariances(factors), multiply(factors.M, factors.P)
    change = (dh[chain.order] * mean).sum() - (
        dA[chain.order] * (cov + outer(mean, mean))
    ).sum() / 2

    recoil = scaled(chain.decay, MP)
    slope, spread = (
        gathered[:, :, 0] - transform(recoil, _previous(mean)),
        multiply(recoil, _previous(cov)),
    )
    with_previous = (slope * _previous(mean)).sum(axis=1) - diagonal(spread).sum(axis=1)
    excess = (slope**2 - diagonal(MP)).sum(axis=1) + (spread * recoil).sum(axis=(1, 2))
    change += moved.decay @ with_previous + moved.step @ (chain.step * excess)
    return value, change


def _previous(values: Array) -> Array:
    return jnp.concatenate([jnp.zeros_like(values[:1]), values[:-1]])
