"""The generic family: a Gaussian structure given some values per task, z, with any density.

z holds a prior's local sites in unconstrained space, or the coefficients themselves if their law
is of no known family. Each task has a variational posterior z = m + R ε, with standard normal ε,
and the coefficients are integrated out exactly given z. Expectations over ε use one fixed set of
points, so the bound is a smooth function that EM can climb, and the same seed is not needed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.families.base import Draw, EStepInputs, Family, FamilyTraits, TaskPosterior
from mtl_ppl.families.sources import ComponentState
from mtl_ppl.families.structure import Structure
from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.linalg import invert, multiply, outer, transform
from mtl_ppl.kernels.potential import Moments, Potential
from mtl_ppl.support.deferred import stats

_FEWEST_POINTS = 32
_STEPS = (1.0, 0.3, 0.05)
# A step widens q by at most the inverse root of this.
_LEAST_CURVATURE = 0.1


class Conditioned(NamedTuple):
    """The prior at one value of z."""

    structure: Structure
    log_density: Float[Array, " tasks"]
    local: dict[str, Array]


class LocalGaussian(NamedTuple):
    mean: Float[Any, "tasks size"]
    root: Float[Any, "tasks size size"]


@cache
def even_points(size: int, fewest: int = _FEWEST_POINTS) -> Floats:
    """Return evenly spread points in opposite pairs, with exactly a unit covariance."""
    if size == 1:
        half = 0.5 + (np.arange(fewest // 2)[:, None] + 0.5) / fewest
    else:
        power = int(np.ceil(np.log2(max(fewest, 2 * size))))
        half = stats.qmc.Sobol(size, rng=0).random_base2(power)
    points = special.ndtri(np.vstack([half, 1 - half]))
    variances, axes = np.linalg.eigh(points.T @ points / len(points))
    return points @ (axes / np.sqrt(variances)) @ axes.T


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Conditional(Family):
    mean: Float[Array, "*tasks features"]  # at z = 0; it only shows how linear sites move θ
    at_value: Callable[[Array], Conditioned] = field(metadata={"static": True})
    size: int = field(metadata={"static": True})
    inner_width: int = field(metadata={"static": True})
    coupled: bool = field(metadata={"static": True})

    @property
    def traits(self) -> FamilyTraits:
        return FamilyTraits(
            False, self.coupled, False, not self.coupled, True, len(even_points(self.size))
        )

    def start(self, num_tasks: int) -> LocalGaussian:
        root = jnp.broadcast_to(0.3 * jnp.eye(self.size), (num_tasks, self.size, self.size))
        return LocalGaussian(jnp.zeros((num_tasks, self.size)), root)

    def _white(self, num_tasks: int) -> Any:
        points = even_points(self.size)
        if not self.coupled:
            return points[:, None]
        # With the same points, tasks that enter one another's density would move in lockstep.
        order = np.tile(np.arange(len(points))[:, None], num_tasks)
        return points[np.random.default_rng(0).permuted(order, axis=0)]

    def _given(self, z: Array, at: EStepInputs) -> TaskPosterior:
        structure, log_density, local = self.at_value(z)
        at = at._replace(setting=ComponentState())
        posterior = structure.posterior(structure.absorb(at), at)
        divergence = posterior.divergence - log_density
        return TaskPosterior(posterior.moments, divergence, local | posterior.local)

    def _values(self, guess: LocalGaussian) -> Array:
        return guess.mean + transform(guess.root, self._white(len(guess.mean)))

    def _entropy(self, guess: LocalGaussian) -> Array:
        return lapack.log_determinant(guess.root) + self.size * np.log(2 * np.pi * np.e) / 2

    def absorb(self, at: EStepInputs) -> None:
        return None

    def posterior(self, absorbed: None, at: EStepInputs) -> TaskPosterior:
        guess = at.setting.state
        each = jax.vmap(lambda z: self._given(z, at))(self._values(guess))
        (mean, cov, _), divergence, local, *_ = jax.tree.map(lambda x: x.mean(axis=0), each)
        scatter = each.moments.mean - mean
        moments = Moments(mean, cov + outer(scatter, scatter).mean(axis=0), at.common)
        return TaskPosterior(moments, divergence - self._entropy(guess), local)

    def improve(
        self, absorbed: None, at: EStepInputs, posterior: TaskPosterior, tangent: Potential
    ) -> LocalGaussian:
        """Take the longest natural-gradient step that does not lower a task's bound."""

        def worth(own: TaskPosterior) -> Array:
            return tangent.expected_gain(own.moments) - own.divergence

        def worth_at(z: Array) -> Array:
            return worth(self._given(z, at))

        guess = at.setting.state
        standard_normal = self._white(len(guess.mean))
        gradients = jax.vmap(jax.grad(lambda z: worth_at(z).sum()))(self._values(guess))
        gradients = transform(guess.root.mT, gradients)
        curvature = -outer(gradients, standard_normal).mean(axis=0)
        curvatures, axes = lapack.eigh((curvature + curvature.mT) / 2)
        curvatures = jnp.maximum(curvatures, _LEAST_CURVATURE)
        move = transform(axes, transform(axes.mT, gradients.mean(axis=0)) / curvatures)

        def moved(step: Array) -> LocalGaussian:
            stretch = multiply(axes * curvatures[:, None] ** (-step[..., None] / 2), axes.mT)
            mean = guess.mean + step * transform(guess.root, move)
            return LocalGaussian(mean, multiply(guess.root, stretch))

        def bound_at(step: Array) -> Array:
            trial = moved(step[None, None])
            return jax.vmap(worth_at)(self._values(trial)).mean(axis=0) + self._entropy(trial)

        now, steps = worth(posterior), jnp.array(_STEPS)
        gains = jax.lax.map(bound_at, steps) - now + 1e-10 * (1 + jnp.abs(now))
        holds = (gains.sum(axis=1, keepdims=True) if self.coupled else gains) >= 0
        return moved(jnp.where(holds, steps[:, None], _STEPS[-1] / 10).max(axis=0)[:, None])

    def widths(self, setting: ComponentState) -> tuple[int, int]:
        return self.size + self.inner_width, self.size

    def _at_white(self, guess: LocalGaussian, standard_normal: Array) -> Conditioned:
        structure, log_density, local = self.at_value(
            guess.mean + transform(guess.root, standard_normal)
        )
        # A sampler repeats this at every step, where `slogdet` would take most of the time.
        log_jacobian = invert(multiply(guess.root, guess.root.mT))[1] / 2
        return Conditioned(structure, log_density + log_jacobian, local)

    def draw(self, at: EStepInputs, standard_normal: Array) -> Draw:
        own, rest = jnp.split(standard_normal, [self.size], axis=1)
        structure, log_density, local = self._at_white(at.setting.state, own)
        inner = structure.draw(at._replace(setting=ComponentState()), rest)
        return Draw(inner.coef, log_density + inner.log_density, local | inner.local)

    def log_normaliser(self, at: EStepInputs, standard_normal: Array) -> Array:
        structure, log_density, _ = self._at_white(at.setting.state, standard_normal)
        return log_density + structure.log_normaliser(
            at._replace(setting=ComponentState()), standard_normal[:, :0]
        )
