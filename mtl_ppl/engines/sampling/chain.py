"""One chain: its warm-up, and its steps after that."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.sampling.kernel import Kernel, Point
from mtl_ppl.engines.sampling.metric import Metric
from mtl_ppl.engines.sampling.target import DRAWS_PER_CALL, joined
from mtl_ppl.engines.sampling.transition import Plan, Record, StepSize
from mtl_ppl.posteriors.base import random_keys
from mtl_ppl.support.types import Values

# The fractions of the warm-up at which the metric is learned. The rest tunes the step size alone.
_WINDOW_ENDS = (0.04, 0.1, 0.22, 0.46, 0.85)
_EARLIEST_END = 20  # in steps; fewer say too little of the metric
# Until the metric is roughly right, which takes so many windows, long trajectories are wasted.
_ROUGH_WINDOWS, _ROUGH_DEPTH = 3, 6
# In coordinates that suit the posterior at all, steps are ten times as long as this, or more.
_STUCK_STEP_SIZE = 0.003
_FIRST_STEP_SIZE = 0.5
_JUMPS_PER_STEP = 3

# `transition.advance`, compiled, with NumPy results.
Advance = Callable[[Kernel, Metric, StepSize, Point, Plan, np.ndarray], tuple[StepSize, Record]]


class Tuning(NamedTuple):
    """How a chain moves around one mode."""

    kernel: Kernel
    metric: Metric
    step_size: StepSize
    centre: Floats  # of the coordinates that NUTS moves


class Steps(NamedTuple):
    """Steps of a chain, along a first axis."""

    points: Point
    modes: np.ndarray  # which kernel's coordinates each point is in
    stats: Values


class Chain:
    """A chain that one thread runs.

    Args:
        kernel: The kernel that it warms up with.
        number: Its place among the chains.
        rng: A generator that no other chain has.
        advance: Takes its steps.
        report: Is told how many steps it has taken, and may raise to stop it.
    """

    def __init__(
        self,
        kernel: Kernel,
        number: int,
        rng: np.random.Generator,
        advance: Advance,
        report: Callable[[int], None],
    ) -> None:
        self._rng, self._moving = rng, kernel.moving
        self._advance, self._report = advance, report
        self._first_labels = kernel.first_labels(number, rng)
        self._start(kernel)
        # The sites for which EM's mode proved a poor start, or None if it did not.
        self.poor_sites: list[str] | None = None
        self.recent = jax.tree.map(lambda x: x[None], self.point)  # the warm-up's last points
        self._own = self.tuning  # and its tuning then

    def _start(self, kernel: Kernel) -> None:
        density = kernel.density
        # The starts are more spread out than the posterior, so that R-hat can show poor mixing.
        self.point = Point(self._rng.uniform(-2, 2, density.size), self._first_labels)
        metric = Metric.identity(len(self._moving), int((self._moving < density.num_shared).sum()))
        step_size, centre = StepSize.around(_FIRST_STEP_SIZE), np.zeros(len(self._moving))
        self.tunings, self.mode = [Tuning(kernel, metric, step_size, centre)], 0

    @property
    def tuning(self) -> Tuning:
        return self.tunings[self.mode]

    def arguments(self, tuning: Tuning, point: Point, plan: Plan) -> tuple[PyTree, ...]:
        """Return the arguments of `advance`."""
        return tuning.kernel, tuning.metric, tuning.step_size, point, plan, random_keys(self._rng)

    def _run(self, count: int, target_accept: float = 0.0, is_rough: bool = False) -> Record:
        pieces = []
        for done in range(0, count, DRAWS_PER_CALL):
            plan = Plan(min(DRAWS_PER_CALL, count - done), target_accept)
            if is_rough:
                plan = plan._replace(depth=_ROUGH_DEPTH, may_halve=False)
            step_size, records = self._advance(*self.arguments(self.tuning, self.point, plan))
            pieces.append(jax.tree.map(lambda x, end=plan.num_steps: x[:end], records))
            self.point = jax.tree.map(lambda x: x[-1], pieces[-1].point)
            if target_accept:
                self.tunings = [self.tuning._replace(step_size=step_size)]
            self._report(plan.num_steps)
        return joined(pieces)

    def warm_up(self, count: int, target_accept: float) -> None:
        """Learn the metric and the step size. A stuck chain starts once more, without EM."""
        ends = [round(fraction * count) for fraction in _WINDOW_ENDS]
        edges = [0, *(end for end in ends if end >= _EARLIEST_END)]
        for index, (start, end) in enumerate(pairwise(edges), 1):
            records = self._run(end - start, target_accept, is_rough=index <= _ROUGH_WINDOWS)
            if self._restarts(records, is_late=index >= _ROUGH_WINDOWS):
                return self.warm_up(count, target_accept)
            positions = np.asarray(records.point.position)[:, self._moving]
            metric = self.tuning.metric.adapted(positions, np.asarray(records.gradient))
            self.tunings = [self.tuning._replace(metric=metric, centre=positions.mean(axis=0))]
            self._search_step_size_again()
        self._tune_step_size(count - edges[-1], target_accept)
        return None

    def _restarts(self, records: Record, is_late: bool) -> bool:
        is_stuck = is_late and self.tuning.step_size.size < _STUCK_STEP_SIZE
        if np.isfinite(records.stats["lp"][-1]) and not is_stuck:
            return False
        kernel, gradient = self.tuning.kernel, records.gradient[-1]
        if self.poor_sites is not None or (unwhitened := kernel.unwhitened()) is None:
            return False
        # The sites at fault are those along which the density is steepest.
        steepest = np.asarray(self.tuning.metric.unwhiten(gradient, np))
        self.poor_sites = kernel.sites_along(steepest)
        self._start(unwhitened)
        return True

    def _search_step_size_again(self) -> None:
        step_size = StepSize.around(max(self.tuning.step_size.size, _STUCK_STEP_SIZE / 100))
        self.tunings = [self.tuning._replace(step_size=step_size)]

    def _tune_step_size(self, count: int, target_accept: float) -> None:
        self.recent = self._run(count, target_accept).point
        self._own = self.tuning

    def retune(self, count: int, target_accept: float) -> None:
        """Go back to where the warm-up ended, so that no mode is lost, and tune to another aim."""
        self.tunings, self.mode = [self._own], 0
        self.point = jax.tree.map(lambda x: x[-1], self.recent)
        self._search_step_size_again()
        self._tune_step_size(count, target_accept)

    def sample(self, count: int) -> Steps:
        """Take steps with the tuning held. If there are several modes, jumps come between them."""
        pieces = []
        for length in [count] if len(self.tunings) == 1 else [1] * count:
            records = self._run(length)
            pieces.append(Steps(records.point, np.full(length, self.mode), records.stats))
            if len(self.tunings) > 1:
                self._jump(records.stats["lp"][-1])
        return joined(pieces)

    def _jump(self, log_density: float) -> None:
        """Offer the chain the same place relative to another mode, by the Metropolis rule.

        Every kernel has the same density in its own coordinates, so the time that a chain spends
        in each mode is that mode's probability.
        """
        for _ in range(_JUMPS_PER_STEP):
            other = (self.mode + self._rng.integers(1, len(self.tunings))) % len(self.tunings)
            here, there = self.tuning, self.tunings[other]
            count = int((self._moving < here.kernel.density.num_shared).sum())
            places, position = self._moving[:count], np.array(self.point.position)
            offset = position[places] - here.centre[:count]
            offset, log_jacobian = here.metric.carried(offset, there.metric)
            position[places] = there.centre[:count] + offset
            point = self.point._replace(position=position)
            _, record = self._advance(*self.arguments(there, point, Plan(1, depth=0)))
            if record.stats["lp"][0] + log_jacobian - log_density > -self._rng.exponential():
                self.point, self.mode, log_density = point, int(other), record.stats["lp"][0]
