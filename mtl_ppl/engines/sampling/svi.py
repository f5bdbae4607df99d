"""Approximate full Bayes by stochastic variational inference."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import PyTree

from mtl_ppl.core.analysis import analyse
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.base import Engine, GramProblem
from mtl_ppl.engines.sampling.batches import Batches
from mtl_ppl.engines.sampling.default_guide import StructuredGuide, is_small
from mtl_ppl.engines.sampling.diagnostics import judge_guide
from mtl_ppl.engines.sampling.guides import Guide, MeanAndSd, Parameters
from mtl_ppl.engines.sampling.numpyro_guides import wrap_guide
from mtl_ppl.engines.sampling.nuts import NUTS
from mtl_ppl.engines.sampling.target import Density, draw_all
from mtl_ppl.engines.sampling.whitening import targets_of
from mtl_ppl.posteriors.base import in_double, random_keys
from mtl_ppl.posteriors.outcome import Outcome, Run
from mtl_ppl.posteriors.sampled.posterior import SampledPosterior
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.deferred import optax
from mtl_ppl.support.messages import progress_bar, require_whole

_NUM_DRAWS = 2000
# A round is one call of the compiled loop. Convergence is checked between rounds.
_STEPS_PER_ROUND = 500
_MAX_STEPS = 20_000
# A guide has converged if its moments change by less than this many of its standard deviations.
_TOLERANCE = 0.1


class _State(NamedTuple):
    """What one gradient step passes to the next."""

    parameters: Parameters
    optimizer_state: Parameters


@dataclass(frozen=True)
class SVI(Engine):
    """Variational Bayes: fit a simple distribution, the guide, to the posterior of every unknown.

    Unlike `EM` it carries the uncertainty of the variances, and it is quicker than `NUTS` on
    large data. The fit warns if the guide has not converged, or if Pareto k shows it to be a poor
    approximation. With default settings and small data it runs `NUTS()` in place of that warning,
    and the printed fit says so.

    Args:
        steps: The number of gradient steps. None runs until the guide stops moving.
        batch_size: The number of tasks that each step reads. None reads all.
        optimizer: An optax optimiser; by default Adam with a step of 0.01. It works in units of
            posterior standard deviations, so the step need not depend on the data.
        guide: By default, one normal distribution for the shared sites, which each task then
            follows. On small data, importance sampling corrects that normal where it fits badly. A
            NumPyro autoguide's class, or a function from a model to an autoguide, is applied to
            the posterior in the same units. Any other guide is one for the plain `model(tasks)`,
            and is called with the tasks.
    """

    steps: int | None = None
    batch_size: int | None = None
    optimizer: "optax.GradientTransformation | None" = None
    guide: Callable[..., object] | None = None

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
                f"{problem.joint.prior} makes the tasks depend on one another, so they cannot be "
                "read in batches. Leave out batch_size."
            )
        (target,), em_posterior = targets_of(problem, seed, progress)
        rng = np.random.default_rng(seed)
        guide: Guide
        if self.guide is None:
            guide = StructuredGuide(
                target, Batches.of(target, int(size), rng) if is_batched else None
            )
        else:
            guide = wrap_guide(self.guide, problem, target, rng)
        (sample, shared), outcome = self.approximate(guide, rng, progress)
        if outcome.warnings and self.may_give_way(target):
            return in_place_of_guide(NUTS().run(problem, seed, progress))
        return Run(SampledPosterior.of(em_posterior, sample, shared, 1, seed), outcome)

    def may_give_way(self, target: Density) -> bool:
        """Whether NUTS may replace a poor guide, since it is quick and the user set nothing."""
        return self == SVI() and is_small(target)

    def approximate(
        self, guide: Guide, rng: np.random.Generator, progress: bool | None
    ) -> tuple[PyTree, Outcome]:
        """Fit the guide, and return `Density.draw` at its draws, and how the run went."""
        parameters, history, converged = self._optimise(guide, rng, progress)
        positions, log_weights = guide.sample(parameters, _NUM_DRAWS, rng)
        draws = draw_all(guide.target, positions, rng)
        verdict = judge_guide(converged, log_weights)
        return draws, Outcome(
            verdict.stop_reason, history, warnings=verdict.warnings, diagnostics=verdict.diagnostics
        )

    def _optimise(
        self, guide: Guide, rng: np.random.Generator, progress: bool | None
    ) -> tuple[Parameters, Floats, bool]:
        """Return the fitted parameters, each step's ELBO estimate, and whether the guide converged.

        The parameters are averaged over the last third of the rounds, and compared with their
        average over the third before. Noisier steps thus run longer, and more of them are averaged.
        """
        optimizer = self.optimizer or _adam()
        num_steps = self.steps or _MAX_STEPS
        state = _State(guide.start, _first_optimizer_state(optimizer, guide.start))
        # Each epoch visits every batch once, in a new order.
        epochs = np.tile(np.arange(guide.num_batches), (-(-num_steps // guide.num_batches), 1))
        schedule = rng.permuted(epochs, axis=1).ravel()[:num_steps]
        num_rounds = min(num_steps, max(2, -(-num_steps // _STEPS_PER_ROUND)))
        averages, history = [], []
        converged = False
        with progress_bar("SVI", self.steps, progress) as bar:
            for batches in np.array_split(schedule, num_rounds):
                count = len(batches)
                padded = np.resize(batches, _STEPS_PER_ROUND)
                state, average, elbo = in_double(
                    _advance, optimizer, guide.loss, state, padded, count, random_keys(rng)
                )
                if not all(np.isfinite(x).all() for x in jax.tree.leaves((average, elbo))):
                    raise FloatingPointError("SVI diverged. Give its optimizer a smaller step.")
                averages.append(average)
                history.append(elbo[:count])
                bar.update(count)
                window = max(1, len(averages) // 3)
                fitted = _mean(averages[-window:])
                # In a very short round the guide moves little, whether or not it has converged.
                if len(averages) > 1 and count >= _STEPS_PER_ROUND / 5:
                    earlier = _mean(averages[-2 * window : -window])
                    converged = all(map(_is_near, guide.moments(fitted), guide.moments(earlier)))
                if converged and self.steps is None:
                    break
        return fitted, np.concatenate(history), converged


def in_place_of_guide(run: Run) -> Run:
    """Return a run of NUTS, with a word on why it ran."""
    sampler = f"{run.outcome.sampler}; run because SVI's guide fits badly"
    return run._replace(outcome=replace(run.outcome, sampler=sampler))


def _mean(averages: list[Parameters]) -> Parameters:
    return jax.tree.map(lambda *leaves: sum(leaves) / len(leaves), *averages)


def _is_near(new: MeanAndSd, old: MeanAndSd) -> bool:
    """Whether the moments of at least 95% of the unknowns changed by less than the tolerance."""
    change = np.maximum(np.abs(new.mean - old.mean), np.abs(new.sd - old.sd))
    # A point mass has no standard deviation to measure the change in.
    unit = np.where(new.sd > 1e-12 * np.abs(new.mean), new.sd, 0.1)
    return bool(np.count_nonzero(change > _TOLERANCE * unit) <= 0.05 * change.size)


@partial(jit, static_argnames="optimizer")
def _first_optimizer_state(
    optimizer: "optax.GradientTransformation", start: Parameters
) -> Parameters:
    """Give each batch an optimiser state of its own, so that a step updates only one batch's."""
    local = start.local and jax.vmap(optimizer.init)(start.local)
    return Parameters(optimizer.init(start.shared), local)


@partial(jit, static_argnames="optimizer")
def _advance(
    optimizer: "optax.GradientTransformation",
    loss: Partial,
    state: _State,
    batches: Array,
    count: int,
    key: Array,
) -> tuple[_State, Parameters, Array]:
    """Take a step on each of the first `count` batches.

    Returns the last state, the average of the parameters, and each step's estimate of the ELBO.
    """
    update = optax.with_extra_args_support(optimizer).update

    def descend(
        params: PyTree,
        optimizer_state: PyTree,
        gradient: PyTree,
        value: Array,
        value_fn: Callable[[PyTree], Array],
    ) -> tuple[PyTree, PyTree]:
        if not any(x.size for x in jax.tree.leaves(params)):
            return params, optimizer_state
        # Optimisers with a line search need the extra arguments, and the others ignore them.
        change, optimizer_state = update(
            gradient, optimizer_state, params, grad=gradient, value=value, value_fn=value_fn
        )
        return optax.apply_updates(params, change), optimizer_state

    def step(
        index: Array, carry: tuple[_State, Parameters, Array]
    ) -> tuple[_State, Parameters, Array]:
        state, total, elbo = carry
        batch = batches[index]
        batch_loss = partial(loss, batch=batch, key=jax.random.fold_in(key, index))
        shared = state.parameters.shared
        all_batches = state.parameters.local, state.optimizer_state.local
        local, local_state = jax.tree.map(lambda x: x[batch], all_batches)

        value, gradients = jax.value_and_grad(batch_loss, (0, 1))(shared, local)
        shared_gradient, local_gradient = gradients
        new_shared, shared_state = descend(
            shared,
            state.optimizer_state.shared,
            shared_gradient,
            value,
            lambda trial: batch_loss(trial, local),
        )
        new_local, local_state = descend(
            local, local_state, local_gradient, value, partial(batch_loss, shared)
        )

        all_local, all_local_states = jax.tree.map(
            lambda old, new: old.at[batch].set(new), all_batches, (new_local, local_state)
        )
        total = Parameters(
            shared=jax.tree.map(jnp.add, total.shared, new_shared),
            local=jax.tree.map(lambda old, new: old.at[batch].add(new), total.local, new_local),
        )
        state = _State(
            parameters=Parameters(new_shared, all_local),
            optimizer_state=Parameters(shared_state, all_local_states),
        )
        return state, total, elbo.at[index].set(-value)

    def average_over_visits(total: Array, last: Array) -> Array:
        """Average each batch's parameters. A batch that was not visited keeps its last ones."""
        visits = jnp.zeros(len(last)).at[batches].add(jnp.arange(_STEPS_PER_ROUND) < count)
        visits = visits[:, None, None]
        return jnp.where(visits > 0, total / jnp.maximum(visits, 1), last)

    start = state, jax.tree.map(jnp.zeros_like, state.parameters), jnp.zeros(_STEPS_PER_ROUND)
    state, total, elbo = jax.lax.fori_loop(0, count, step, start)
    average = Parameters(
        shared=jax.tree.map(lambda x: x / count, total.shared),
        local=jax.tree.map(average_over_visits, total.local, state.parameters.local),
    )
    return state, average, elbo


@cache
def _adam() -> "optax.GradientTransformation":
    """Return the default optimiser. Compiled code is cached under it, so all fits share one."""
    return optax.adam(0.01)
