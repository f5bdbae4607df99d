"""What SVI needs from a guide (the approximating distribution), and its default guide."""

from abc import ABC, abstractmethod
from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.tree_util import Partial
from jaxtyping import PyTree

from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.sampling import importance
from mtl_ppl.engines.sampling.batches import Batches
from mtl_ppl.engines.sampling.target import Density, Target
from mtl_ppl.families.sources import standard_log_density
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import AnyArray, ArrayT

# With more shared values than this, the guide keeps the correlations that EM's curvature implies.
_MOST_CORRELATED = 200
# The number of importance weights from which Pareto k is estimated.
NUM_WEIGHTS = 1000
# The normal is kept for the shared coordinates if this fraction of its draws is effective.
_GOOD_EFFICIENCY = 0.8
# It is also kept for more tasks, shared values or coordinates in all than these. Importance
# sampling reads every task at each draw, and its weights grow more uneven with each dimension.
_MOST_TASKS, _MOST_SHARED, _MOST_COORDINATES = 100, 40, 1000
# The number of draws that are resampled, and the fewest effective ones that will do.
_NUM_CANDIDATES, _FEWEST_EFFECTIVE = 10_000, 400
# The number of draws of the shared coordinates that are weighed at one draw of the tasks'.
_GROUP_SIZE = 500


class Parameters(NamedTuple):
    """A guide's parameters, or anything else that is divided as they are."""

    shared: PyTree  # updated at every step
    local: PyTree  # updated with their batch of tasks; the first axis is the batch


class MeanAndSd(NamedTuple):
    """The marginal moments of some unknowns under a guide."""

    mean: Floats
    sd: Floats


class GuideDraws(NamedTuple):
    """The draws that a fit keeps, and the importance weights by which its guide is judged."""

    positions: Floats
    log_weights: Floats | None  # at other draws


class Guide(ABC):
    """A parametric family of approximations to a target density."""

    start: Parameters
    loss: Partial
    """Estimates -ELBO from the shared parameters, one batch's local ones, its number and a key."""
    num_batches: int = 1
    target: Density
    """The density in whose coordinates `positions` draws."""

    @abstractmethod
    def moments(self, parameters: Parameters) -> list[MeanAndSd]:
        """Return the moments of each group of unknowns, from which convergence is judged."""

    @abstractmethod
    def positions(self, parameters: Parameters, number: int, rng: np.random.Generator) -> Floats:
        """Return this many draws from the guide, as positions of the target."""

    @abstractmethod
    def log_weights(self, parameters: Parameters, rng: np.random.Generator) -> Floats | None:
        """Return the log ratio of posterior to guide at new draws, if the guide has a density."""

    def sample(self, parameters: Parameters, number: int, rng: np.random.Generator) -> GuideDraws:
        """Return this many draws from the approximate posterior."""
        positions = self.positions(parameters, number, rng)
        return GuideDraws(positions, self.log_weights(parameters, rng))


class _Normal(NamedTuple):
    """The distribution of mean + sd ∘ L ε, for a standard normal ε and a unit triangular L.

    The methods that take `xp`, which is `numpy` or `jax.numpy`, also run outside compiled code.
    """

    mean: AnyArray
    log_sd: AnyArray
    lower: AnyArray | None = None  # L's lower triangle times the root of its size; None for L = I

    def factor(self, xp: ModuleType = jnp) -> AnyArray:
        return xp.eye(len(self.mean)) + xp.tril(self.lower, -1) / max(len(self.mean), 1) ** 0.5

    def from_noise(self, noise: ArrayT, xp: ModuleType = jnp) -> ArrayT:
        correlated = noise if self.lower is None else noise @ self.factor(xp).T
        return self.mean + xp.exp(self.log_sd) * correlated

    def log_density(self, value: Array) -> Array:
        noise = (value - self.mean) * jnp.exp(-self.log_sd)
        if self.lower is not None:
            noise = solve_triangular(self.factor(), noise, lower=True, unit_diagonal=True)
        return standard_log_density(noise) - self.log_sd.sum(axis=-1)


class StructuredGuide(Guide):
    """A multivariate normal for the shared coordinates, and independent normals for the tasks'.

    The target's coordinates supply the rest of the dependence: what is Gaussian is integrated out,
    and each task's coefficients follow the shared sites with the correlations that its rows imply.

    With few tasks the shared coordinates are far from normal, since the scales are skewed and the
    means spread with them. They are then drawn by importance sampling, which starts at the normal.
    """

    def __init__(self, target: Density, batches: Batches | None) -> None:
        self.target = target
        self._tasks = np.arange(target.num_tasks)[None]
        if batches is not None:
            self._tasks = np.asarray(batches.tasks)
            self.num_batches = len(batches.tasks)
        size = target.num_shared
        lower = np.zeros((size, size)) if 1 < size <= _MOST_CORRELATED else None
        local_shape = (*self._tasks.shape, target.width)
        self.start = Parameters(
            shared=_Normal(np.zeros(size), np.zeros(size), lower),
            local=_Normal(np.zeros(local_shape), np.zeros(local_shape)),
        )
        self.loss = Partial(_loss, target, batches)

    def _in_task_order(self, local: _Normal) -> _Normal:
        """Undo the shuffling of the tasks into batches, and drop the padding."""
        order = np.argsort(self._tasks.ravel()[: self.target.num_tasks])
        return jax.tree.map(lambda x: np.concatenate(x)[order], local)

    def moments(self, parameters: Parameters) -> list[MeanAndSd]:
        shared, local = parameters.shared, parameters.local
        row_norms = 1.0 if shared.lower is None else np.linalg.norm(shared.factor(np), axis=1)
        return [
            MeanAndSd(shared.mean, row_norms * np.exp(shared.log_sd)),
            MeanAndSd(local.mean, np.exp(local.log_sd)),
        ]

    def positions(self, parameters: Parameters, number: int, rng: np.random.Generator) -> Floats:
        local = jax.tree.map(np.ravel, self._in_task_order(parameters.local))
        # Antithetic pairs take the Monte Carlo error out of the means.
        noise = rng.standard_normal((number // 2, self.target.size))
        positions = rng.permutation(np.vstack([noise, -noise]))
        num_shared = self.target.num_shared
        shared = positions[:, :num_shared]
        per_task = positions[:, num_shared : num_shared + local.mean.size]
        shared[:] = parameters.shared.from_noise(shared, np)
        per_task[:] = local.from_noise(per_task, np)
        return positions

    def log_weights(self, parameters: Parameters, rng: np.random.Generator) -> Floats:
        """Return weights for the shared coordinates alone, with the tasks' fixed at one draw.

        In weights for all the unknowns, the tasks' tiny errors add up, so that any guide would
        fail given enough tasks.
        """
        noise = rng.standard_normal((NUM_WEIGHTS, self.target.num_shared))
        return self._at_one_draw_of_tasks(parameters, noise, rng) + (noise**2).sum(axis=1) / 2

    def sample(self, parameters: Parameters, number: int, rng: np.random.Generator) -> GuideDraws:
        """Return the normal's draws, with the shared coordinates resampled if that is better."""
        positions = self.positions(parameters, number, rng)
        log_weights = self.log_weights(parameters, rng)
        size = self.target.num_shared
        is_small = (
            self.target.num_tasks <= _MOST_TASKS
            and size <= _MOST_SHARED
            and self.target.size <= _MOST_COORDINATES
        )
        efficiency = importance.effective_number(importance.normalised(log_weights)) / NUM_WEIGHTS
        if efficiency >= _GOOD_EFFICIENCY or not is_small:
            return GuideDraws(positions, log_weights)

        weigh = partial(self._weigh_in_groups, parameters, rng)
        proposal = importance.fit_proposal(weigh, size, rng)
        candidates, weights = importance.weighted_draws(proposal, weigh, _NUM_CANDIDATES, rng)
        if importance.effective_number(weights) < _FEWEST_EFFECTIVE:
            return GuideDraws(positions, log_weights)
        chosen = candidates[importance.resample(weights, number, rng)]
        positions[:, :size] = parameters.shared.from_noise(chosen, np)
        noise = proposal.sample(NUM_WEIGHTS, rng)
        log_densities = self._at_one_draw_of_tasks(parameters, noise, rng)
        return GuideDraws(positions, log_densities - proposal.log_density(noise))

    def _weigh_in_groups(
        self, parameters: Parameters, rng: np.random.Generator, noise: Floats, log_proposal: Floats
    ) -> Floats:
        """Return log weights for the shared coordinates' posterior given the tasks', on average.

        The average is over the guide's draws for the tasks, one for each group. It is the marginal
        posterior if that part of the guide is exact, as it is if the tasks have no coordinates.
        """
        groups = noise.reshape(-1, _GROUP_SIZE, noise.shape[1])
        # Antithetic pairs cancel the shift that a draw for the tasks gives the shared coordinates.
        half = rng.standard_normal((len(groups) // 2, self.target.num_tasks, self.target.width))
        pairs = zip(groups, np.concatenate([half, -half]), strict=True)
        log_densities = np.array([self._log_posterior(parameters, *pair) for pair in pairs])
        log_weights = log_densities - log_proposal.reshape(log_densities.shape)
        with np.errstate(divide="ignore"):
            if not half.size:
                return np.log(importance.normalised(log_weights.ravel()))
            return np.log(importance.normalised(log_weights).ravel())

    def _at_one_draw_of_tasks(
        self, parameters: Parameters, noise: Floats, rng: np.random.Generator
    ) -> Floats:
        task_noise = rng.standard_normal((self.target.num_tasks, self.target.width))
        groups = np.split(noise, len(noise) // _GROUP_SIZE)
        return np.concatenate([self._log_posterior(parameters, own, task_noise) for own in groups])

    def _log_posterior(self, parameters: Parameters, noise: Floats, task_noise: Floats) -> Floats:
        """Return the target's log density where the normals take each row of `noise`."""
        shared = parameters.shared.from_noise(noise, np)
        per_task = self._in_task_order(parameters.local).from_noise(task_noise, np)
        return np.asarray(_log_densities(self.target, shared, per_task))


def _loss(
    target: Density,
    batches: Batches | None,
    shared: _Normal,
    local: _Normal,
    batch: Array,
    key: Array,
) -> Array:
    """Estimate -ELBO from one draw of the default guide."""
    noise = jax.random.normal(key, (shared.mean.size + local.mean.size,))
    shared_draw = shared.from_noise(noise[: shared.mean.size])
    local_draw = local.from_noise(noise[shared.mean.size :].reshape(local.mean.shape))
    # Dropping the score term (Roeder et al. 2017) leaves no noise where the guide is exact.
    shared, local = jax.lax.stop_gradient((shared, local))
    if batches is None:
        shared_term, task_terms = target.terms(shared_draw, local_draw)
        tasks_elbo = (task_terms - local.log_density(local_draw)).sum()
    else:
        assert isinstance(target, Target)
        shared_term, task_terms = batches.terms(target, batch, shared_draw, local_draw)
        log_ratios = task_terms - batches.present[batch] * local.log_density(local_draw)
        tasks_elbo = len(batches.tasks) * log_ratios.sum()
    return shared.log_density(shared_draw) - shared_term - tasks_elbo


@jit
def _log_densities(target: Density, shared: Array, per_task: Array) -> Array:
    """Return the log density at each row of `shared`."""
    return jax.lax.map(lambda row: sum(map(jnp.sum, target.terms(row, per_task))), shared)
