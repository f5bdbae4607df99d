"""Full Bayes by NumPyro's No-U-Turn sampler."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from functools import partial
from threading import Event
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.util import ParamInfo

from mtl_ppl.engines.base import Engine, GramProblem
from mtl_ppl.engines.em.restarts import has_local_optima
from mtl_ppl.engines.sampling.diagnostics import judge_chains
from mtl_ppl.engines.sampling.target import DRAWS_PER_CALL, Density, draws_at
from mtl_ppl.engines.sampling.whitening import targets_of
from mtl_ppl.posteriors.base import in_double, random_keys
from mtl_ppl.posteriors.outcome import Outcome, Run
from mtl_ppl.posteriors.sampled.posterior import SampledPosterior
from mtl_ppl.runtime.compiled import Executable, jit
from mtl_ppl.runtime.options import compiler_options
from mtl_ppl.runtime.threads import num_threads
from mtl_ppl.support.messages import progress_bar, require_whole
from mtl_ppl.support.types import Values


class _Attempt(NamedTuple):
    """The settings of one run of all the chains."""

    target_accept: float
    most_divergent: float  # the fraction of divergent draws above which the run is abandoned


class _Chains(NamedTuple):
    """The kept draws of a run, or of a stretch of one chain."""

    stats: Values  # the sampler's statistics, under ArviZ's names
    draws: PyTree  # of `Density.draw`, chain after chain


_MAX_TREE_DEPTH = 10
# These are tried in turn, unless the user sets `target_accept`.
_ATTEMPTS = (_Attempt(0.8, 0.0025), _Attempt(0.95, 0.01), _Attempt(0.99, 1.0))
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
        targets, em_posterior = targets_of(problem, seed, progress, self.chains)
        targets = [target._replace(unordered=True) for target in targets]
        stats, (sample, shared) = self.explore(targets, np.random.default_rng(seed), progress)
        posterior = SampledPosterior.of(em_posterior, sample, shared, self.chains, seed)
        chains = posterior.chains()
        judged = {name: chains[name] for name in ("coef", *posterior.quantities)}
        multimodal = has_local_optima(em_posterior.joint)
        return Run(posterior, outcome_of_chains(judged, stats, multimodal))

    def explore(
        self, targets: Sequence[Density], rng: np.random.Generator, progress: bool | None
    ) -> tuple[Values, PyTree]:
        """Run the chains, at the first acceptance rate that gives few enough divergences.

        The chains take the targets in turn. Returns the sampler's statistics, each of shape
        (chains, draws), and the results of `Density.draw`, chain after chain.
        """
        attempts = [_Attempt(float(self.target_accept), 1.0)] if self.target_accept else _ATTEMPTS
        for attempt in attempts:
            if (chains := self._run_chains(targets, attempt, rng, progress)) is not None:
                return chains
        raise AssertionError("The last attempt accepts any number of divergences.")

    def _run_chains(
        self,
        targets: Sequence[Density],
        attempt: _Attempt,
        rng: np.random.Generator,
        progress: bool | None,
    ) -> _Chains | None:
        """Run each chain in a thread. Return None as soon as too many draws have diverged."""
        num_steps = self.warmup + self.draws
        # The starts are more spread out than the posterior, so that R-hat can show poor mixing.
        starts = rng.uniform(-2, 2, (self.chains, targets[0].size))
        keys = random_keys(rng, self.chains, 1 + self.draws)
        states = [
            _first_state(self.warmup, start, key)
            for start, key in zip(starts, keys[:, 0], strict=True)
        ]
        positions_shape = jax.ShapeDtypeStruct((DRAWS_PER_CALL, starts.shape[1]), starts.dtype)
        keys_shape = jax.ShapeDtypeStruct((DRAWS_PER_CALL, 2), keys.dtype)
        options = compiler_options(one_thread=self.chains >= num_threads())
        # All tracing is here, so that the chains' threads never wait for the lock on NumPyro.
        advance = _advance.executable(
            self.warmup, attempt.target_accept, targets[0], states[0], 0, options=options
        )
        draw = draws_at.executable(targets[0], positions_shape, keys_shape, options=options)

        divergences: list[int] = []  # every chain appends its counts
        stopped = Event()

        def too_many_diverged() -> bool:
            return sum(divergences) > attempt.most_divergent * self.num_draws

        def run_chain(chain: int) -> list[_Chains]:
            target = targets[chain % len(targets)]
            state = states[chain]
            pieces = []
            # No call spans the end of the warm-up.
            edges = [*range(0, self.warmup, DRAWS_PER_CALL)]
            edges += range(self.warmup, num_steps, DRAWS_PER_CALL)
            for done, count in zip(edges, np.diff([*edges, num_steps]).tolist(), strict=True):
                if stopped.is_set() or too_many_diverged():
                    return []
                state, stats = in_double(advance, attempt.target_accept, target, state, count)
                if done >= self.warmup:
                    divergences.append(stats["diverging"].sum())
                    draw_keys = np.resize(keys[chain, 1 + done - self.warmup :], keys_shape.shape)
                    draws = in_double(draw, target, stats.pop("position"), draw_keys)
                    pieces.append(jax.tree.map(lambda x, end=count: x[:end], _Chains(stats, draws)))
                bar.update(count)
            return pieces

        with (
            ThreadPoolExecutor(max(2, min(self.chains, os.cpu_count() or 1))) as pool,
            progress_bar("NUTS", self.chains * num_steps, progress) as bar,
        ):
            try:
                list(pool.map(Executable.compile, (advance, draw)))
                chains = pool.map(run_chain, range(self.chains))
                pieces = [piece for chain in chains for piece in chain]
            finally:
                # Without this, an interrupt would wait for the chains to finish.
                stopped.set()
        if too_many_diverged():
            return None
        joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *pieces)
        stats = {name: values.reshape(self.chains, -1) for name, values in joined.stats.items()}
        return _Chains(stats, joined.draws)


def outcome_of_chains(chains: Values, stats: Values, multimodal: bool) -> Outcome:
    """Diagnose a run, given its draws and the statistics that `NUTS.explore` returned."""
    verdict = judge_chains(chains, stats["diverging"], multimodal)
    return Outcome(
        stop_reason=verdict.stop_reason,
        history=stats["lp"].mean(axis=0),
        sample_stats=stats,
        warnings=verdict.warnings,
        diagnostics=verdict.diagnostics,
    )


def _kernel(
    warmup: int,
    target_accept: float,
    potential_energy: Callable[[Array], Array],
    position: Array,
    key: Array,
) -> tuple[Callable[[HMCState], HMCState], HMCState]:
    """Return NumPyro's transition function and first state.

    The state is given a huge energy and a zero gradient in place of the true ones, so that making
    it does not compile the density. The first transition is then a random step that is always
    accepted.
    """
    initialise, transition = hmc(potential_energy, algo="NUTS")
    state = initialise(
        ParamInfo(position, jnp.full((), 1e100, position.dtype), jnp.zeros_like(position)),
        warmup,
        step_size=0.5,
        target_accept_prob=target_accept,
        trajectory_length=None,
        max_tree_depth=_MAX_TREE_DEPTH,
        rng_key=key,
    )
    return transition, state


@partial(jit, static_argnames="warmup")
def _first_state(warmup: int, position: Array, key: Array) -> HMCState:
    # The state depends on neither the acceptance rate nor the density, so any will do.
    _, state = _kernel(warmup, 0.8, jnp.sum, position, key)
    return state


@partial(jit, static_argnames="warmup")
def _advance(
    warmup: int, target_accept: float, target: Density, state: HMCState, count: int
) -> tuple[HMCState, Values]:
    """Take `count` steps, at most `DRAWS_PER_CALL`, and record each position and its statistics.

    The data are arguments, so one compilation serves every fit of the same shape.
    """
    transition, _ = _kernel(
        warmup, target_accept, lambda z: -target.log_density(z), state.z, state.rng_key
    )

    def record(state: HMCState) -> Values:
        stats = {name: getattr(state, field) for name, field in _STATISTICS.items()}
        step_size = state.adapt_state.step_size
        return {"position": state.z, "lp": -state.potential_energy, "step_size": step_size, **stats}

    def step(index: Array, carry: tuple[HMCState, Values]) -> tuple[HMCState, Values]:
        state, records = carry
        state = transition(state)
        return state, jax.tree.map(lambda old, new: old.at[index].set(new), records, record(state))

    empty = jax.tree.map(lambda x: jnp.zeros((DRAWS_PER_CALL, *x.shape), x.dtype), record(state))
    return jax.lax.fori_loop(0, count, step, (state, empty))
