"""Several chains in parallel threads, and the draws that they keep."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from threading import Event
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import PyTree
from tqdm.auto import tqdm

from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.sampling.chain import Chain, Steps
from mtl_ppl.engines.sampling.kernel import Kernel, Point
from mtl_ppl.engines.sampling.target import DRAWS_PER_CALL, joined
from mtl_ppl.engines.sampling.transition import (
    Plan,
    Record,
    StepSize,
    advance,
    draws_at,
    task_terms_at,
)
from mtl_ppl.posteriors.base import in_double, random_keys
from mtl_ppl.runtime.executable import Executable
from mtl_ppl.runtime.options import CompilerSettings
from mtl_ppl.runtime.threads import num_threads
from mtl_ppl.support.types import Values

Item = TypeVar("Item")
Result = TypeVar("Result")

# Two chains are in different modes if some task's log density differs by so many of its sds.
_DISTINCT = 2.5


class Chains:
    """The chains of one run, which take the kernels in turn.

    Each keeps the same number of points however long it runs, by keeping only every second, every
    fourth and so on. So a longer run takes no more memory.
    """

    def __init__(
        self, kernels: Sequence[Kernel], count: int, rng: np.random.Generator, bar: tqdm
    ) -> None:
        self._rng, self._bar, self._stopped = rng, bar, Event()
        self._may_differ = len(kernels) > 1
        self._chains = [
            Chain(kernels[number % len(kernels)], number, own, self._advance, self._report)
            for number, own in enumerate(rng.spawn(count))
        ]
        self._kept: list[Steps] = []  # for each chain; its `stats` are of every step
        self.thinning = 1

        # All tracing is here, so that the chains' threads never wait for the lock on NumPyro.
        first = self._chains[0]
        compiler = CompilerSettings(one_thread=count >= num_threads())
        arguments = first.arguments(first.tuning, first.point, Plan(0))
        self._compiled = advance.executable(*arguments, compiler=compiler)
        keys = random_keys(rng, DRAWS_PER_CALL)
        self._draw = draws_at.executable(kernels[0], _batch(first.recent), keys, compiler=compiler)
        self._in_threads(Executable.compile, (self._compiled, self._draw))

    def _advance(self, *arguments: PyTree) -> tuple[StepSize, Record]:
        return in_double(self._compiled, *arguments)

    def _report(self, count: int) -> None:
        if self._stopped.is_set():
            raise CancelledError
        self._bar.update(count)

    def _in_threads(
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        def in_float64(item: Item) -> Result:
            with jax.enable_x64(True):  # which is a setting of each thread
                return function(item)

        with ThreadPoolExecutor(max(2, min(len(self._chains), os.cpu_count() or 1))) as pool:
            try:
                return list(pool.map(in_float64, items))
            except BaseException:
                self._stopped.set()  # or an interrupt would wait for the chains to finish
                raise

    def _expect(self, count: int) -> None:
        self._bar.total = self._bar.n + count * len(self._chains)

    @property
    def num_modes(self) -> int:
        return len(self._chains[0].tunings)

    @property
    def poor_sites(self) -> list[str] | None:
        """The sites for which EM's mode proved a poor start, or None if no chain was stuck."""
        found = [own.poor_sites for own in self._chains if own.poor_sites is not None]
        return list(dict.fromkeys(name for own in found for name in own)) if found else None

    def warm_up(self, count: int, target_accept: float) -> None:
        self._in_threads(lambda chain: chain.warm_up(count, target_accept), self._chains)
        self._share_modes()

    def retune(self, count: int, target_accept: float) -> None:
        """Drop the points so far, and tune the step sizes to another acceptance rate."""
        self._expect(count)
        self._kept, self.thinning = [], 1
        self._in_threads(lambda chain: chain.retune(count, target_accept), self._chains)
        self._share_modes()

    def _share_modes(self) -> None:
        """Give each chain the tunings of those that warmed up in other modes, to jump to.

        Each mode must be there once, or it would count double. Modes that differ only in their
        labels or signs give the tasks the same log densities, and are the same mode.
        """
        if not self._may_differ:
            return
        terms = [
            in_double(task_terms_at, chain.tuning.kernel, _batch(chain.recent))
            for chain in self._chains
        ]
        leaders: list[int] = []
        modes = []
        for number, own in enumerate(terms):
            same = [mode for mode, one in enumerate(leaders) if not _differ(own, terms[one])]
            modes.append(same[0] if same else len(leaders))
            leaders += [] if same else [number]
        tunings = [self._chains[number].tuning for number in leaders]
        for chain, mode in zip(self._chains, modes, strict=True):
            chain.tunings = [*tunings[:mode], chain.tuning, *tunings[mode + 1 :]]
            chain.mode = mode

    def sample(self, count: int) -> None:
        """Keep the next `count` points of each chain."""
        self._expect(count)
        self._kept = self._in_threads(lambda chain: chain.sample(count), self._chains)

    def double(self) -> None:
        """Run as long again, and keep every other one of the points."""
        count, thinning = len(self._kept[0].modes), self.thinning
        self._expect(count * thinning)

        def doubled(chain_and_kept: tuple[Chain, Steps]) -> Steps:
            chain, kept = chain_and_kept
            pieces = [kept]
            for done in range(0, count, DRAWS_PER_CALL):
                steps = chain.sample(min(DRAWS_PER_CALL, count - done) * thinning)
                pieces.append(_thinned(steps, thinning))
            return _thinned(joined(pieces), 2)

        self._kept = self._in_threads(doubled, zip(self._chains, self._kept, strict=True))
        self.thinning *= 2

    @property
    def stats(self) -> Values:
        """The statistics of every step since the warm-up, each of shape (chains, steps)."""
        return jax.tree.map(lambda *each: np.stack(each), *(own.stats for own in self._kept))

    def draws(self) -> PyTree:
        """Return the results of `Density.draw` at the kept points, chain after chain."""

        def of_chain(task: tuple[Chain, Steps, np.random.Generator]) -> PyTree:
            chain, kept, rng = task
            pieces = []
            for mode, tuning in enumerate(chain.tunings):
                (places,) = np.nonzero(kept.modes == mode)
                for start in range(0, len(places), DRAWS_PER_CALL):
                    own = places[start : start + DRAWS_PER_CALL]
                    points = _batch(jax.tree.map(lambda x, own=own: x[own], kept.points))
                    keys = random_keys(rng, DRAWS_PER_CALL)
                    drawn = in_double(self._draw, tuning.kernel, points, keys)
                    pieces.append(jax.tree.map(lambda x, own=own: x[: len(own)], drawn))
            order = np.argsort(np.argsort(kept.modes, kind="stable"))
            return jax.tree.map(lambda x: x[order], joined(pieces))

        rngs = self._rng.spawn(len(self._chains))
        return joined(self._in_threads(of_chain, zip(self._chains, self._kept, rngs, strict=True)))


def _thinned(steps: Steps, thinning: int) -> Steps:
    """Keep the last of every so many points, and the statistics of all."""
    points, modes = jax.tree.map(
        lambda x: x[thinning - 1 :: thinning].copy(), (steps.points, steps.modes)
    )
    return Steps(points, modes, steps.stats)


def _batch(points: Point) -> Point:
    """Return `DRAWS_PER_CALL` points: these and repeats of them, or an even selection."""
    count = len(points.position)
    chosen = np.arange(DRAWS_PER_CALL) * max(1, count // DRAWS_PER_CALL) % count
    return jax.tree.map(lambda x: x[chosen], points)


def _differ(a: Floats, b: Floats) -> bool:
    """Whether two chains' log densities, draws by tasks, are those of different modes."""
    sd = np.sqrt((a.var(axis=0) + b.var(axis=0)) / 2)
    return bool((np.abs(a.mean(axis=0) - b.mean(axis=0)) > _DISTINCT * sd + 1e-9).any())
