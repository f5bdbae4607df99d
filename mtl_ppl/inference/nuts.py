"""Full Bayes by NumPyro's No-U-Turn sampler."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.infer
from jax import Array
from numpyro.diagnostics import split_gelman_rubin

from mtl_ppl.inference.engine import Engine, Outcome, Problem, Run, StopReason
from mtl_ppl.inference.target import Target
from mtl_ppl.messages import progress_bar, require_whole
from mtl_ppl.posteriors.base import random_keys
from mtl_ppl.prior import Values

_STEPS_PER_CALL = 25
_LARGEST_R_HAT = 1.05
_MOST_DIVERGENT = 0.01
# ArviZ's name for each statistic, and NumPyro's.
_STATISTICS = {
    "diverging": "diverging",
    "energy": "energy",
    "n_steps": "num_steps",
    "acceptance_rate": "accept_prob",
}


@dataclass(frozen=True)
class NUTS(Engine):
    """Full Bayes: sample the shared quantities and the coefficients from their exact posterior.

    Use it when tasks are few, or to check `EM`. Chains run in parallel threads. The fit warns
    if R-hat exceeds 1.05 or over 1% of transitions diverge.

    Args:
        chains: The number of chains.
        warmup: The steps per chain that tune the sampler and are then discarded.
        draws: The draws kept per chain.
        target_accept: The acceptance rate aimed at. Raise it if transitions diverge.
    """

    chains: int = 4
    warmup: int = 500
    draws: int = 500
    _: KW_ONLY
    target_accept: float = 0.9

    def __post_init__(self) -> None:
        require_whole("chains", self.chains, 1)
        require_whole("warmup", self.warmup, 1)
        require_whole("draws", self.draws, 4)
        if not 0 < self.target_accept < 1:
            raise ValueError(f"target_accept must lie between 0 and 1, not {self.target_accept!r}.")

    @property
    def _num_draws(self) -> int:
        return self.chains * self.draws

    def _run(self, problem: Problem, seed: int, progress: bool | None) -> Run:
        target, mode = Target.around_mode(problem, seed, progress)
        rng = np.random.default_rng(seed)
        keys = random_keys(rng, self.chains + 1)
        # Wider than the posterior, so that R-hat can tell chains that have not mixed.
        starts = rng.uniform(-2, 2, (self.chains, target.size))
        stats = self._sample(target, starts, keys[1:], progress)
        posterior = target.posterior(mode, stats.pop("position"), keys[0], seed)
        stop_reason, warnings = _diagnose(posterior.chains(), stats["diverging"])
        outcome = Outcome(
            stop_reason,
            stats["lp"].mean(axis=0),
            sample_stats=stats,
            warnings=warnings,
        )
        return Run(posterior, outcome)

    def _sample(self, target: Target, starts: Any, keys: Any, progress: bool | None) -> Values:
        settings, total = (self.warmup, self.target_accept), self.warmup + self.draws
        states = [_start(settings, target, *given) for given in zip(starts, keys, strict=True)]
        # NumPyro's handlers are not thread-safe, so trace once, here, before the threads run.
        advance = _advance.lower(settings, target, states[0], 0).compile()

        def run(state: Any, count: int) -> tuple[Any, Values]:
            with jax.enable_x64(True):  # the setting is per thread
                state, records = advance(target, state, count)
                return state, {name: np.asarray(value)[:count] for name, value in records.items()}

        kept = []
        with (
            ThreadPoolExecutor(min(self.chains, os.cpu_count() or 1)) as pool,
            progress_bar("NUTS", total, progress) as bar,
        ):
            for done in range(0, total, _STEPS_PER_CALL):
                count = min(_STEPS_PER_CALL, total - done)
                results = list(pool.map(partial(run, count=count), states))
                states = [state for state, _ in results]
                if done + count > self.warmup:
                    kept.append(jax.tree.map(lambda *x: np.stack(x), *(r for _, r in results)))
                bar.update(count)
        return jax.tree.map(lambda *x: np.concatenate(x, axis=1)[:, -self.draws :], *kept)


def _kernel(settings: tuple[int, float], target: Target, position: Array, key: Array) -> Any:
    warmup, target_accept = settings
    kernel = numpyro.infer.NUTS(
        potential_fn=lambda position: -target.log_density(position),
        step_size=0.5,
        target_accept_prob=target_accept,
    )
    return kernel, kernel.init(key, warmup, position)


@partial(jax.jit, static_argnames="settings")
def _start(settings: tuple[int, float], target: Target, position: Array, key: Array) -> Any:
    return _kernel(settings, target, position, key)[1]


@partial(jax.jit, static_argnames="settings")
def _advance(settings: tuple[int, float], target: Target, state: Any, count: int) -> Any:
    """Take `count` steps. With the data as arguments, one compilation serves every fit."""
    kernel, _ = _kernel(settings, target, state.z, state.rng_key)

    def record(state: Any) -> Values:
        stats = {name: getattr(state, field) for name, field in _STATISTICS.items()}
        step_size = state.adapt_state.step_size
        return {"position": state.z, "lp": -state.potential_energy, "step_size": step_size, **stats}

    def step(index: Array, carry: Any) -> Any:
        state = kernel.sample(carry[0], (), {})
        return state, jax.tree.map(lambda old, new: old.at[index].set(new), carry[1], record(state))

    empty = jax.tree.map(lambda x: jnp.zeros((_STEPS_PER_CALL, *x.shape), x.dtype), record(state))
    return jax.lax.fori_loop(0, count, step, (state, empty))


def _diagnose(chains: Values, diverging: Any) -> tuple[StopReason, tuple[str, ...]]:
    r_hat = 1.0
    for draws in chains.values():
        moving = np.ptp(draws, axis=(0, 1)) > 0
        with np.errstate(all="ignore"):
            r_hat = max(r_hat, split_gelman_rubin(draws[:, :, moving]).max(initial=1.0))
    mixed, share = r_hat <= _LARGEST_R_HAT, diverging.mean()
    if mixed and share <= _MOST_DIVERGENT:
        return StopReason.CONVERGED, ()
    message = (
        f"NUTS did not converge: the largest R-hat is {r_hat:.2f}, and {share:.1%} of transitions "
        "diverged. Raise warmup and draws for R-hat, and target_accept for divergences."
    )
    return StopReason.DIVERGENCES if mixed else StopReason.POOR_MIXING, (message,)
