"""What SVI needs from a guide, and its default one."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.tree_util import Partial

from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.sampling.batches import Batches
from mtl_ppl.engines.sampling.target import Density
from mtl_ppl.families.sources import standard_log_density

# Beyond so many shared values, their correlations are left as EM's curvature has them.
_MOST_CORRELATED = 200
NUM_WEIGHTS = 1000


class Parameters(NamedTuple):
    shared: Any
    local: Any  # leads with an axis of batches


class Guide(ABC):
    """A family of approximations to a target."""

    start: Parameters
    loss: Partial
    """Takes the shared parameters, one batch's own, its index and a key; estimates -ELBO."""
    num_batches: int = 1
    target: Density
    """Whose positions the guide draws."""

    @abstractmethod
    def moments(self, parameters: Parameters) -> list[tuple[Floats, Floats]]:
        """Return the means and standard deviations of each group of unknowns."""

    @abstractmethod
    def positions(self, parameters: Parameters, number: int, rng: np.random.Generator) -> Floats:
        """Return draws."""

    @abstractmethod
    def log_weights(self, parameters: Parameters, rng: np.random.Generator) -> Floats | None:
        """Return the log ratio of posterior to guide at fresh draws, if the guide has a density."""


class _Normal(NamedTuple):
    mean: Any
    log_sd: Any
    lower: Any = None  # of a unit triangular factor, times the root of its size

    def factor(self, xp: Any = jnp) -> Any:
        return xp.eye(len(self.mean)) + xp.tril(self.lower, -1) / max(len(self.mean), 1) ** 0.5

    def at(self, noise: Any, xp: Any = jnp) -> Any:
        mixed = noise if self.lower is None else noise @ self.factor(xp).T
        return self.mean + xp.exp(self.log_sd) * mixed

    def log_density(self, value: Array) -> Array:
        noise = (value - self.mean) * jnp.exp(-self.log_sd)
        if self.lower is not None:
            noise = solve_triangular(self.factor(), noise, lower=True, unit_diagonal=True)
        return standard_log_density(noise) - self.log_sd.sum(axis=-1)


class Structured(Guide):
    """One normal for the shared sites, and independent ones for the tasks' whitened values.

    The target's coordinates supply the rest: what is Gaussian is integrated out, and each task
    follows the shared sites with the correlations that its rows give it.
    """

    def __init__(self, target: Density, batches: Batches | None) -> None:
        size, num_tasks = target.num_shared, target.num_tasks
        self.target, self._tasks = target, np.arange(num_tasks)[None]
        if batches is not None:
            self._tasks, self.num_batches = np.asarray(batches.tasks), len(batches.tasks)
        lower = np.zeros((size, size)) if 1 < size <= _MOST_CORRELATED else None
        local = np.zeros((2, *self._tasks.shape, target.width))
        self.start = Parameters(_Normal(np.zeros(size), np.zeros(size), lower), _Normal(*local))
        self.loss = Partial(_loss, target, batches)

    def _by_task(self, local: _Normal) -> _Normal:
        num_tasks = self.target.num_tasks
        place = np.argsort(self._tasks.ravel()[:num_tasks])
        return jax.tree.map(lambda x: np.concatenate(x)[place], local)

    def moments(self, parameters: Parameters) -> list[tuple[Floats, Floats]]:
        shared, local = parameters
        spread = 1.0 if shared.lower is None else np.linalg.norm(shared.factor(np), axis=1)
        return [(shared.mean, spread * np.exp(shared.log_sd)), (local.mean, np.exp(local.log_sd))]

    def positions(self, parameters: Parameters, number: int, rng: np.random.Generator) -> Floats:
        local = jax.tree.map(np.ravel, self._by_task(parameters.local))
        # Antithetic pairs take the Monte Carlo error out of the means.
        noise = rng.standard_normal((number // 2, self.target.size))
        noise = rng.permutation(np.vstack([noise, -noise]))
        shared, standard_normal, _ = np.split(
            noise, np.cumsum([self.target.num_shared, local.mean.size]), 1
        )
        shared[:], standard_normal[:] = (
            parameters.shared.at(shared, np),
            local.at(standard_normal, np),
        )
        return noise

    def log_weights(self, parameters: Parameters, rng: np.random.Generator) -> Floats:
        """Weigh the shared sites, with the tasks' values held at one draw.

        Over all the unknowns the tasks' tiny errors add up, and any guide fails on enough tasks.
        """
        local = self._by_task(parameters.local)
        standard_normal = local.at(rng.standard_normal(local.mean.shape), np)
        noise = rng.standard_normal((NUM_WEIGHTS, self.target.num_shared))
        log_densities = _log_densities(
            self.target, parameters.shared.at(noise, np), standard_normal
        )
        return np.asarray(log_densities) + (noise**2).sum(axis=1) / 2


def _loss(
    target: Any,  # a `Target`, if there are batches
    batches: Batches | None,
    shared: _Normal,
    local: _Normal,
    index: Array,
    key: Array,
) -> Array:
    noise = jax.random.normal(key, (shared.mean.size + local.mean.size,))
    values = shared.at(noise[: shared.mean.size])
    standard_normal = local.at(noise[shared.mean.size :].reshape(local.mean.shape))
    # Dropping the score term (Roeder et al. 2017) leaves no noise where the guide is exact.
    shared, local = jax.lax.stop_gradient((shared, local))
    if batches is None:
        once, per_task = target.terms(values, standard_normal)
        gain = (per_task - local.log_density(standard_normal)).sum()
    else:
        once, per_task = batches.terms(target, index, values, standard_normal)
        gain = (
            len(batches.tasks)
            * (per_task - batches.real[index] * local.log_density(standard_normal)).sum()
        )
    return shared.log_density(values) - once - gain


@jax.jit
def _log_densities(target: Density, shared: Array, standard_normal: Array) -> Array:
    return jax.lax.map(lambda own: sum(map(jnp.sum, target.terms(own, standard_normal))), shared)
