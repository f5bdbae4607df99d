"""Full Bayes by NumPyro's No-U-Turn sampler."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from functools import partial
from threading import Event
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.hmc import hmc
from numpyro.infer.util import ParamInfo

from mtl_ppl.engines.base import Engine, GramProblem
from mtl_ppl.engines.em.restarts import has_local_optima
from mtl_ppl.engines.sampling.diagnostics import judge_chains
from mtl_ppl.engines.sampling.target import CHUNK, Density, draws_at
from mtl_ppl.engines.sampling.whitening import targets_of
from mtl_ppl.posteriors.base import in_double, random_keys
from mtl_ppl.posteriors.outcome import Outcome, Run
from mtl_ppl.posteriors.sampled.posterior import SampledPosterior
from mtl_ppl.priors.base import Values
from mtl_ppl.runtime.options import compiler_options
from mtl_ppl.runtime.threads import num_threads
from mtl_ppl.support.messages import progress_bar, require_whole

_DEEPEST = 10
# Acceptance rates to aim at in turn, each with the share of divergences that ends the search.
_LADDER = ((0.8, 0.0025), (0.95, 0.01), (0.99, 1.0))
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

    Use it when tasks are few, or to check `EM`. Chains run in parallel threads, and cluster
    labels and factors are aligned across the draws. The fit warns if R-hat exceeds 1.05, an
    effective sample size is under 100, or over 1% of transitions diverge.

    Args:
        chains: The number of chains.
        warmup: The steps per chain that tune the sampler and are then discarded.
        draws: The draws kept per chain.
        target_accept: The acceptance rate aimed at. By default it is 0.8, and if transitions
            diverge the run is repeated at 0.95 and then 0.99, with shorter steps.
    """

    chains: int = 4
    warmup: int = 500
    draws: int = 500
    _: KW_ONLY
    target_accept: float | None = None

    def __post_init__(self) -> None:
        require_whole("chains", self.chains, 1)
        require_whole("warmup", self.warmup, 1)
        require_whole("draws", self.draws, 4)
        if self.target_accept is not None and not 0 < self.target_accept < 1:
            raise ValueError(f"target_accept must lie between 0 and 1, not {self.target_accept!r}.")

    @property
    def num_draws(self) -> int:
        return self.chains * self.draws

    def run(self, problem: GramProblem, seed: int, progress: bool | None) -> Run:
        targets, mode = targets_of(problem, seed, progress, self.chains)
        targets = [target._replace(unordered=True) for target in targets]
        stats, (sample, shared) = self.explore(targets, np.random.default_rng(seed), progress)
        posterior = SampledPosterior.of(mode, sample, shared, self.chains, seed)
        chains = posterior.chains()
        judged = {name: chains[name] for name in ("coef", *posterior.quantities)}
        return Run(posterior, outcome_of_chains(judged, stats, has_local_optima(mode.joint)))

    def explore(
        self, targets: Sequence[Density], rng: np.random.Generator, progress: bool | None
    ) -> tuple[Values, Any]:
        """Return `_sample` at the first acceptance rate that gives few enough divergences."""
        for accept, tolerated in [(self.target_accept, 1.0)] if self.target_accept else _LADDER:
            if run := self._sample(targets, float(accept), tolerated, rng, progress):
                break
        return run

    def _sample(
        self,
        targets: Sequence[Density],
        accept: float,
        tolerated: float,
        rng: np.random.Generator,
        progress: bool | None,
    ) -> Any:
        """Return the statistics, chains by draws, and the draws, chain after chain.

        Returns None as soon as more than the tolerated share of all the draws have diverged.
        """
        total = self.warmup + self.draws
        divergences: list[int] = []
        # Wider than the posterior, so that R-hat can tell chains that have not mixed.
        starts = rng.uniform(-2, 2, (self.chains, targets[0].size))
        keys, stopped = random_keys(rng, self.chains, 1 + self.draws), Event()
        states = [_start(self.warmup, *given) for given in zip(starts, keys[:, 0], strict=True)]
        # NumPyro's handlers are not thread-safe, so all tracing is here, before the threads run.
        positions = jax.ShapeDtypeStruct((CHUNK, starts.shape[1]), starts.dtype)
        some_keys = jax.ShapeDtypeStruct((CHUNK, 2), keys.dtype)
        lowered = [
            _advance.lower(self.warmup, accept, targets[0], states[0], 0),
            draws_at.lower(targets[0], positions, some_keys),
        ]

        options = compiler_options(one_thread=self.chains >= num_threads())

        def run(chain: int, advance: Callable[..., Any], draw: Callable[..., Any]) -> Any:
            target, state, frozen_sites = targets[chain % len(targets)], states[chain], []
            edges = [*range(0, self.warmup, CHUNK)]
            edges += range(self.warmup, total, CHUNK)
            for done, count in zip(edges, np.diff([*edges, total]).tolist(), strict=True):
                if stopped.is_set() or sum(divergences) > tolerated * self.num_draws:
                    return []
                state, stats = in_double(advance, accept, target, state, count)
                if done >= self.warmup:
                    divergences.append(stats["diverging"].sum())
                    own = np.resize(keys[chain, 1 + done - self.warmup :], some_keys.shape)
                    drawn = in_double(draw, target, stats.pop("position"), own)
                    frozen_sites.append(jax.tree.map(lambda x, end=count: x[:end], (stats, drawn)))
                bar.update(count)
            return frozen_sites

        with (
            ThreadPoolExecutor(max(2, min(self.chains, os.cpu_count() or 1))) as pool,
            progress_bar("NUTS", self.chains * total, progress) as bar,
        ):
            try:
                advance, draw = pool.map(lambda program: program.compile(options), lowered)
                chains = pool.map(partial(run, advance=advance, draw=draw), range(self.chains))
                pieces = [piece for chain in chains for piece in chain]
            finally:
                stopped.set()  # or an interrupt would wait for the chains to finish
        if sum(divergences) > tolerated * self.num_draws:
            return None
        stats, drawn = jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)
        return {name: x.reshape(self.chains, -1) for name, x in stats.items()}, drawn


def outcome_of_chains(chains: Values, stats: Values, multimodal: bool) -> Outcome:
    stop_reason, warnings, figures = judge_chains(chains, stats["diverging"], multimodal)
    return Outcome(stop_reason, stats["lp"].mean(axis=0), None, stats, warnings, figures)


def _kernel(
    warmup: int, accept: float, potential: Callable[[Array], Array], position: Array, key: Array
) -> tuple[Any, Any]:
    """Return NumPyro's transition and first state.

    The state claims an energy that every point beats, and no slope. The first transition is thus
    a random step that is always taken, and starting needs no compilation of the density.
    """
    initialise, transition = hmc(potential, algo="NUTS")
    state = initialise(
        ParamInfo(position, jnp.full((), 1e100, position.dtype), jnp.zeros_like(position)),
        warmup,
        step_size=0.5,
        target_accept_prob=accept,
        trajectory_length=None,
        max_tree_depth=_DEEPEST,
        rng_key=key,
    )
    return transition, state


@partial(jax.jit, static_argnames="warmup")
def _start(warmup: int, position: Array, key: Array) -> Any:
    return _kernel(warmup, 0.8, jnp.sum, position, key)[1]


@partial(jax.jit, static_argnames="warmup")
def _advance(warmup: int, accept: float, target: Density, state: Any, count: int) -> Any:
    """Take `count` steps. With the data as arguments, one compilation serves every fit."""
    transition, _ = _kernel(
        warmup, accept, lambda at: -target.log_density(at), state.z, state.rng_key
    )

    def record(state: Any) -> Values:
        stats = {name: getattr(state, field) for name, field in _STATISTICS.items()}
        step_size = state.adapt_state.step_size
        return {"position": state.z, "lp": -state.potential_energy, "step_size": step_size, **stats}

    def step(index: Array, carry: Any) -> Any:
        state = transition(carry[0])
        return state, jax.tree.map(lambda old, new: old.at[index].set(new), carry[1], record(state))

    empty = jax.tree.map(lambda x: jnp.zeros((CHUNK, *x.shape), x.dtype), record(state))
    return jax.lax.fori_loop(0, count, step, (state, empty))
