"""Approximate full Bayes by stochastic variational inference."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from mtl_ppl.core.analysis import analyse
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.base import Engine, GramProblem
from mtl_ppl.engines.sampling.batches import Batches
from mtl_ppl.engines.sampling.diagnostics import judge_guide
from mtl_ppl.engines.sampling.guides import Guide, Parameters, Structured
from mtl_ppl.engines.sampling.numpyro_guides import adopt
from mtl_ppl.engines.sampling.target import draw_all
from mtl_ppl.engines.sampling.whitening import targets_of
from mtl_ppl.posteriors.base import in_double, random_keys
from mtl_ppl.posteriors.outcome import Outcome, Run
from mtl_ppl.posteriors.sampled.posterior import SampledPosterior
from mtl_ppl.support.deferred import optax
from mtl_ppl.support.messages import progress_bar, require_whole

_NUM_DRAWS = 2000
_ROUND = 500
_MAX_STEPS = 20_000
# How far, in its own standard deviations, a converged guide's average moves between windows.
_SETTLED = 0.1


@dataclass(frozen=True)
class SVI(Engine):
    """Variational Bayes: fit a simple distribution, the guide, to the posterior of every unknown.

    Unlike `EM` it carries the uncertainty of the variances, and it is quicker than `NUTS` on
    large data. The default guide understates the skew of a variance that few tasks inform. The
    fit warns if the guide has not settled, or if its Pareto k says that it is a poor likeness.

    Args:
        steps: The number of gradient steps. None runs until the guide stops moving.
        batch_size: The number of tasks that each step reads. None reads all.
        optimizer: An optax optimiser; by default Adam with a step of 0.01. It works in units of
            posterior standard deviations, so the step need not depend on the data.
        guide: By default, one normal distribution for the shared sites, which each task then
            follows. A NumPyro autoguide's class, or a function from a model to an autoguide, is
            applied to the posterior in the same units. Any other guide is one for the plain
            `model(tasks)`, and is called with the tasks.
    """

    steps: int | None = None
    batch_size: int | None = None
    optimizer: Any = None
    guide: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size"):
            if getattr(self, name) is not None:
                require_whole(name, getattr(self, name), 1)
        if not isinstance(self.optimizer, optax.GradientTransformation | None):
            raise TypeError(
                "optimizer must be an optax optimiser such as optax.adam(0.01), "
                f"not {type(self.optimizer).__name__}."
            )
        if not (self.guide is None or callable(self.guide)):
            raise TypeError(
                "guide must be a NumPyro guide, or an autoguide's class such as AutoNormal, "
                f"not {type(self.guide).__name__}."
            )
        if self.guide is not None and self.batch_size is not None:
            raise ValueError(
                "batch_size needs the default guide, since a NumPyro guide draws every task at "
                "once. Leave out one of them."
            )

    @property
    def num_draws(self) -> int:
        return _NUM_DRAWS

    def run(self, problem: GramProblem, seed: int, progress: bool | None) -> Run:
        size = min(self.batch_size or np.inf, problem.joint.num_tasks)
        is_batched = size < problem.joint.num_tasks
        if is_batched and analyse(problem.joint).coupled:
            raise ValueError(
                f"{problem.joint.prior} ties the tasks to one another, so they cannot be read in "
                "batches. Leave out batch_size."
            )
        (target,), mode = targets_of(problem, seed, progress)
        rng = np.random.default_rng(seed)
        guide: Guide
        if self.guide is None:
            guide = Structured(target, Batches.of(target, int(size), rng) if is_batched else None)
        else:
            guide = adopt(self.guide, problem, target, rng)
        (sample, shared), outcome = self.approximate(guide, rng, progress)
        return Run(SampledPosterior.of(mode, sample, shared, 1, seed), outcome)

    def approximate(
        self, guide: Guide, rng: np.random.Generator, progress: bool | None
    ) -> tuple[Any, Outcome]:
        """Fit the guide, and return draws of its target."""
        fitted, history, settled = self._optimise(guide, rng, progress)
        drawn = draw_all(guide.target, guide.positions(fitted, _NUM_DRAWS, rng), rng)
        stop_reason, warnings, figures = judge_guide(settled, guide.log_weights(fitted, rng))
        return drawn, Outcome(stop_reason, history, warnings=warnings, diagnostics=figures)

    def _optimise(
        self, guide: Guide, rng: np.random.Generator, progress: bool | None
    ) -> tuple[Parameters, Floats, bool]:
        """Return the average parameters of the last window, the ELBO estimates, and if it settled.

        A window is the last third of the rounds, so the noisier the steps, the more are averaged.
        """
        optimizer, total = self.optimizer or _adam(), self.steps or _MAX_STEPS
        state = guide.start, _initialise(optimizer, guide.start)
        passes = np.tile(np.arange(guide.num_batches), (-(-total // guide.num_batches), 1))
        visits = rng.permuted(passes, axis=1).ravel()[:total]
        averages, history, settled = [], [], False
        with progress_bar("SVI", self.steps, progress) as bar:
            for batches in np.array_split(visits, min(total, max(2, -(-total // _ROUND)))):
                given = np.resize(batches, _ROUND), len(batches), random_keys(rng)
                state, average, elbo = in_double(_advance, optimizer, guide.loss, state, *given)
                if not all(np.isfinite(x).all() for x in jax.tree.leaves((average, elbo))):
                    raise FloatingPointError("SVI diverged. Give its optimizer a smaller step.")
                averages.append(average)
                history.append(elbo[: len(batches)])
                bar.update(len(batches))
                window = max(1, len(averages) // 3)
                fitted = _mean(averages[-window:])
                if len(averages) > 1 and len(batches) >= _ROUND / 5:
                    earlier = _mean(averages[-2 * window : -window])
                    settled = all(map(_is_near, guide.moments(fitted), guide.moments(earlier)))
                if settled and self.steps is None:
                    break
        return fitted, np.concatenate(history), settled


def _mean(averages: list[Parameters]) -> Parameters:
    return jax.tree.map(lambda *each: sum(each) / len(each), *averages)


def _is_near(new: tuple[Floats, Floats], old: tuple[Floats, Floats]) -> bool:
    """Whether the means and standard deviations of nineteen in twenty unknowns have settled."""
    moved = np.abs(np.subtract(new, old)).max(axis=0)
    # A guide that is a point has no spread to be judged by.
    unit = np.where(new[1] > 1e-12 * np.abs(new[0]), new[1], 0.1)
    return np.count_nonzero(moved > _SETTLED * unit) <= 0.05 * moved.size


@partial(jax.jit, static_argnames="optimizer")
def _initialise(optimizer: Any, start: Parameters) -> Parameters:
    """Give each batch an optimiser's state of its own, so that a step touches no other's."""
    local = start.local and jax.vmap(optimizer.init)(start.local)
    return Parameters(optimizer.init(start.shared), local)


@partial(jax.jit, static_argnames="optimizer")
def _advance(
    optimizer: Any, loss: Partial, state: Any, batches: Array, count: int, key: Array
) -> Any:
    """Take `count` steps; return the state, the average parameters and the ELBO estimates."""
    update = optax.with_extra_args_support(optimizer).update

    def descend(own: Any, sufficient_stats: Any, gradient: Any, **extras: Any) -> Any:
        if not any(x.size for x in jax.tree.leaves(own)):
            return own, sufficient_stats
        change, sufficient_stats = update(gradient, sufficient_stats, own, grad=gradient, **extras)
        return optax.apply_updates(own, change), sufficient_stats

    def step(index: Array, carry: Any) -> Any:
        ((shared, local), sufficient_stats), total, elbo = carry
        batch = batches[index]
        estimate = partial(loss, index=batch, key=jax.random.fold_in(key, index))
        own, own_memory = jax.tree.map(lambda x: x[batch], (local, sufficient_stats.local))
        value, gradients = jax.value_and_grad(estimate, (0, 1))(shared, own)
        in_shared = {"value": value, "value_fn": lambda other: estimate(other, own)}
        in_own = {"value": value, "value_fn": partial(estimate, shared)}
        shared, shared_memory = descend(shared, sufficient_stats.shared, gradients[0], **in_shared)
        own, own_memory = descend(own, own_memory, gradients[1], **in_own)
        local, local_memory = jax.tree.map(
            lambda old, new: old.at[batch].set(new),
            (local, sufficient_stats.local),
            (own, own_memory),
        )
        total = Parameters(
            jax.tree.map(jnp.add, total.shared, shared),
            jax.tree.map(lambda old, new: old.at[batch].add(new), total.local, own),
        )
        state = Parameters(shared, local), Parameters(shared_memory, local_memory)
        return state, total, elbo.at[index].set(-value)

    def average(total: Array, last: Array) -> Array:
        visits = jnp.zeros(len(last)).at[batches].add(jnp.arange(_ROUND) < count)[:, None, None]
        return jnp.where(visits > 0, total / jnp.maximum(visits, 1), last)

    start = state, jax.tree.map(jnp.zeros_like, state[0]), jnp.zeros(_ROUND)
    state, total, elbo = jax.lax.fori_loop(0, count, step, start)
    shared = jax.tree.map(lambda x: x / count, total.shared)
    return state, Parameters(shared, jax.tree.map(average, total.local, state[0].local)), elbo


@cache
def _adam() -> Any:
    """Return one object for all fits, because compiled code is cached under it."""
    return optax.adam(0.01)
