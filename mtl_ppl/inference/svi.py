"""Approximate full Bayes by stochastic variational inference."""

from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
from jax import Array

from mtl_ppl.inference.engine import Engine, Outcome, Problem, Run, StopReason
from mtl_ppl.inference.target import Target, draws_at
from mtl_ppl.inference.whitening import targets_of
from mtl_ppl.messages import progress_bar, require_whole
from mtl_ppl.posteriors.base import in_double, random_keys
from mtl_ppl.posteriors.sampled import SampledPosterior

_NUM_DRAWS = 2000
_ROUND = 500
_MAX_STEPS = 20_000
# How far, in posterior standard deviations, a converged guide's average moves between rounds.
_SETTLED = 0.15
_ADAM = optax.adam(0.01)


class _Guide(NamedTuple):
    """Independent normals in the target's coordinates, which carry EM's correlations."""

    mean: Any
    log_sd: Any


@dataclass(frozen=True)
class SVI(Engine):
    """Variational Bayes: fit a normal distribution to the posterior of every unknown.

    Unlike `EM` it carries the uncertainty of the variances, and it is quicker than `NUTS` on
    large data. It understates the skew of a variance that few tasks inform.

    Args:
        steps: The number of gradient steps. None runs until the guide stops moving.
        optimizer: An optax optimiser; by default Adam with a step of 0.01. It works in units of
            posterior standard deviations, so the step need not depend on the data.
    """

    steps: int | None = None
    _: KW_ONLY
    optimizer: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.steps is not None:
            require_whole("steps", self.steps, 1)
        if not isinstance(self.optimizer, optax.GradientTransformation | None):
            raise TypeError(
                "optimizer must be an optax optimiser such as optax.adam(0.01), "
                f"not {type(self.optimizer).__name__}."
            )

    @property
    def _num_draws(self) -> int:
        return _NUM_DRAWS

    def _run(self, problem: Problem, seed: int, progress: bool | None) -> Run:
        (target,), mode = targets_of(problem, seed, progress)
        rng = np.random.default_rng(seed)
        guide, history, settled = self._optimise(target, rng, progress)
        # Antithetic pairs take the Monte Carlo error out of the means.
        noise = rng.standard_normal((_NUM_DRAWS // 2, target.size))
        noise = rng.permutation(np.vstack([noise, -noise]))
        positions = guide.mean + np.exp(guide.log_sd) * noise
        warning = "SVI did not converge: its guide was still moving. Give it more steps."
        outcome = Outcome(
            StopReason.CONVERGED if settled else StopReason.STEP_LIMIT,
            history,
            warnings=() if settled else (warning,),
        )
        return Run(
            SampledPosterior.of(
                mode, *in_double(draws_at, target, positions, random_keys(rng, _NUM_DRAWS)), 1, seed
            ),
            outcome,
        )

    def _optimise(
        self, target: Target, rng: np.random.Generator, progress: bool | None
    ) -> tuple[_Guide, Any, bool]:
        """Return the guide averaged over the last round, the ELBO estimates, and if it settled."""
        optimizer, total = self.optimizer or _ADAM, self.steps or _MAX_STEPS
        average = _Guide(np.zeros(target.size), np.zeros(target.size))
        state, history, settled = (average, optimizer.init(average)), [], False
        rounds = np.array_split(np.arange(total), min(total, max(2, -(-total // _ROUND))))
        with progress_bar("SVI", self.steps, progress) as bar:
            for index, count in enumerate(map(len, rounds)):
                state, new, elbo = _advance(optimizer, target, state, random_keys(rng), count)
                new, elbo = _Guide(*map(np.asarray, new)), np.asarray(elbo)[:count]
                if not (np.isfinite(new).all() and np.isfinite(elbo).all()):
                    raise FloatingPointError("SVI diverged. Give its optimizer a smaller step.")
                moved = np.maximum(
                    np.abs(new.mean - average.mean) / np.exp(new.log_sd),
                    np.abs(new.log_sd - average.log_sd),
                )
                settled = index > 0 and count >= _ROUND / 5 and np.quantile(moved, 0.95) < _SETTLED
                average = new
                history.append(elbo)
                bar.update(count)
                if settled and self.steps is None:
                    break
        return average, np.concatenate(history), bool(settled)


@partial(jax.jit, static_argnames="optimizer")
def _advance(optimizer: Any, target: Target, state: Any, key: Array, count: int) -> Any:
    """Take `count` steps; return the state, the average guide and the ELBO estimates."""

    def loss(guide: _Guide, noise: Array) -> Array:
        position = guide.mean + jnp.exp(guide.log_sd) * noise
        # Dropping the score term (Roeder et al. 2017) leaves no noise where the guide is exact.
        mean, log_sd = jax.lax.stop_gradient(guide)
        return dist.Normal(mean, jnp.exp(log_sd)).log_prob(position).sum() - target.log_density(
            position
        )

    def step(index: Array, carry: Any) -> Any:
        (guide, optimizer_state), average, elbo = carry
        noise = jax.random.normal(jax.random.fold_in(key, index), guide.mean.shape)
        value, gradient = jax.value_and_grad(loss)(guide, noise)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state, guide)
        guide = optax.apply_updates(guide, updates)
        average = jax.tree.map(lambda total, new: total + new / count, average, guide)
        return (guide, optimizer_state), average, elbo.at[index].set(-value)

    start = state, jax.tree.map(jnp.zeros_like, state[0]), jnp.zeros(_ROUND)
    return jax.lax.fori_loop(0, count, step, start)
