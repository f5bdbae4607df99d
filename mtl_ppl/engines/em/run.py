"""Climb from one start: EM for the sites with closed forms, inside a search over the others."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.blocks import Blocks
from mtl_ppl.core.e_step import VariationalState
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.base import GramProblem
from mtl_ppl.engines.em import objective as flat
from mtl_ppl.engines.em.plan import Plan, unidentified
from mtl_ppl.engines.em.search import Trial, search
from mtl_ppl.engines.em.starts import default_quantities
from mtl_ppl.engines.em.step import Iterated, iterate
from mtl_ppl.optimize.fixed_point import GENERIC_TOLERANCE, ROUNDING, Ascent, Step, ascend
from mtl_ppl.priors.base import Values
from mtl_ppl.runtime.marks import marks_of

# The error of a block's sum in float32, relative to the size of its terms.
_SINGLE_ROUNDING = 3e-8

# Starts compiling what will follow the climb, given the forms of the values and of the state.
Ahead = Callable[[Blocks, Values, VariationalState], None]


class EMSettings(NamedTuple):
    hyperprior: bool
    bound: str
    max_steps: int
    tolerance: float  # in nats per row
    exact_zeros: bool = False
    dtype: str = "float64"  # of the work on each task
    ahead: Ahead | None = None


class EMPoint(NamedTuple):
    """Somewhere to climb from."""

    searched: Floats
    iterated: Iterated
    state: VariationalState


class EMResult(NamedTuple):
    """Where a climb stopped."""

    point: EMPoint
    ascent: Ascent

    @property
    def objective(self) -> float:
        return self.ascent.history[-1]

    @property
    def responsibilities(self) -> Floats:
        return np.asarray(self.ascent.step.extras.responsibilities)


class EMRunner:
    """Holds the data on the device, so that restarts share it and one compilation."""

    def __init__(self, plan: Plan, problem: GramProblem, bar: tqdm, settings: EMSettings) -> None:
        self.plan, self.problem, self.bar = plan, problem, bar
        self.blocks = Blocks.of(problem.joint, problem.observed, problem.processes, settings.dtype)
        self.joint = self.blocks.joint
        self.ahead = settings.ahead
        self.analysis, self.fixed = analyse(problem.joint), unidentified(problem)

    def point(self, starts: Values, state: VariationalState, key: Any) -> EMPoint:
        """Return the point with these values, and a default for each site that has none."""
        plan, starts = self.plan, starts | self.problem.likelihood_start
        searched = np.zeros(0)
        if plan.searched:
            defaults = default_quantities(self.joint, starts, key)
            searched = np.asarray(flat.to_point(plan.searched, self.joint, defaults))
        kinked = [site for site in plan.solved if site.kinked and plan.hyperprior]
        values = {name: starts[name] for name in plan.by_prior + plan.by_likelihood}
        return EMPoint(
            searched, Iterated(values, {s.name: np.ones(s.shape) for s in kinked}), state
        )

    def tolerance(self, settings: EMSettings) -> float:
        """Return the gain in nats that counts as none."""
        least = GENERIC_TOLERANCE * self.analysis.generic
        return max(settings.tolerance, least) * self.problem.gram.count

    def iterate(
        self,
        start: EMPoint,
        settings: EMSettings,
        hold_responsibilities: bool = False,
        slack: float = 0.0,
    ) -> Ascent:
        """Run EM with the searched sites held."""
        plan, held = self.plan, self.fixed
        if plan.searched:
            held = held | flat.to_values(plan.searched, self.joint, start.searched)

        if self.ahead is not None:
            step = self.blocks.prepare(
                iterate, plan, held, hold_responsibilities, start[1], start[2].marked
            )
            self.ahead(self.blocks, step.extras.values, start.state)
            self.ahead = None

        def step_from(state: Any) -> Step:
            step = self.blocks.run(
                iterate, plan, held, hold_responsibilities, state[0], state[1].marked
            )
            if self.bar.n == 0:
                self.bar.unpause()  # compiling does not make a run long
            self.bar.update()
            return step

        tolerance = max(self.tolerance(settings), slack)
        return self.ascend(step_from, start[1:], settings.max_steps, tolerance)

    def ascend(
        self, step_from: Callable[[Any], Step], start: Any, max_steps: int, tolerance: float
    ) -> Ascent:
        """Run an iteration of the blocks, in their team and to their precision."""
        coarser = _SINGLE_ROUNDING / ROUNDING if self.blocks.is_single else 1.0

        def rounded(state: Any) -> Step:
            step = step_from(state)
            return step._replace(rounding=coarser * step.rounding)

        is_own = marks_of(jax.tree.structure((start[0], start[1].marked)))
        return ascend(
            rounded, start, max_steps, tolerance, processes=self.problem.processes, is_own=is_own
        )

    def climb(
        self, start: EMPoint, settings: EMSettings, hold_responsibilities: bool = False
    ) -> EMResult:
        plan, tolerance = self.plan, self.tolerance(settings)

        def visit(point: Floats, previous: Trial | None, slack: float = 0.0) -> Trial:
            first = EMPoint(point, *(previous.inner.state if previous else start[1:]))
            ascent = self.iterate(first, settings, hold_responsibilities, slack)
            held = self.blocks, ascent.step.extras.values, ascent.state[1], hold_responsibilities
            return Trial(
                point, ascent, flat.gradient(plan.searched, plan.hyperprior, plan.bound, *held)
            )

        if plan.searched:
            point, ascent, _ = search(
                visit, visit(start.searched, None), settings.max_steps, tolerance
            )
        else:
            point, ascent = start.searched, self.iterate(start, settings, hold_responsibilities)
        return EMResult(EMPoint(point, *ascent.state), ascent)
