"""Run EM from one start.

The sites that have closed-form updates are iterated to convergence. If there are other sites, that
iteration runs inside a quasi-Newton search over them.
"""

from collections.abc import Callable
from copy import copy
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree
from tqdm.auto import tqdm

from mtl_ppl.core.analysis import ModelAnalysis, analyse
from mtl_ppl.core.blocks import Blocks
from mtl_ppl.core.e_step import VariationalState
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.base import GramProblem
from mtl_ppl.engines.em.objective import gradient, to_point, to_values
from mtl_ppl.engines.em.plan import Plan, unidentified
from mtl_ppl.engines.em.search import EMAscent, search
from mtl_ppl.engines.em.starts import default_quantities
from mtl_ppl.engines.em.step import EMExtras, Iterated, iterate
from mtl_ppl.optimize.fixed_point import ROUNDING, Ascent, SplitState, Step, ascend
from mtl_ppl.optimize.stopping import rows_for_tolerance
from mtl_ppl.runtime.marks import marks_of
from mtl_ppl.support.types import AnyArray, Values

# The least tolerance for a prior in the generic family. Its steps converge more slowly, and its
# numerical integration is far less exact than this.
GENERIC_TOLERANCE = 1e-8
# The error of a block's sum in float32, relative to the size of its terms.
_SINGLE_ROUNDING = 3e-8

Extras = TypeVar("Extras")
# Starts compiling what will follow EM, given the shapes of the values and of the state.
Precompile = Callable[[Blocks, Values, VariationalState], None]


class EMSettings(NamedTuple):
    hyperprior: bool
    bound: str
    max_steps: int
    tolerance: float  # in nats per row
    exact_zeros: bool = False  # whether Laplace sites are to end exactly on their kinks
    dtype: str = "float64"  # of the work on each task
    precompile: Precompile | None = None
    reml: bool = False


class EMPoint(NamedTuple):
    """Everything that EM moves."""

    searched: Floats  # the sites with no closed-form update, as one unconstrained vector
    iterated: Iterated
    state: VariationalState


class EMResult(NamedTuple):
    """Where a run of EM stopped, and how it got there."""

    point: EMPoint
    ascent: EMAscent

    @classmethod
    def of(cls, searched: Floats, ascent: EMAscent) -> "EMResult":
        """Return the result of an iteration in which the searched sites had these values."""
        return cls(EMPoint(searched, ascent.state.shared, ascent.state.variational), ascent)

    @property
    def objective(self) -> float:
        return self.ascent.history[-1]

    @property
    def responsibilities(self) -> Floats:
        return np.asarray(self.ascent.step.extras.responsibilities)


class EMRunner:
    """Holds the data on the device, so that restarts share it and one compilation."""

    def __init__(self, plan: Plan, problem: GramProblem, bar: tqdm, settings: EMSettings) -> None:
        self.plan = plan
        self.problem = problem
        self.analysis: ModelAnalysis = analyse(problem.joint)
        self.blocks = Blocks.of(problem.joint, problem.observed, problem.processes, settings.dtype)
        self.joint = self.blocks.joint  # of one block of tasks
        self._bar = bar
        num_rows = int(problem.processes.sum(problem.num_rows))
        self._num_rows = rows_for_tolerance(float(problem.gram.count), num_rows)
        self._precompile = settings.precompile
        self._unidentified = unidentified(problem, plan.hyperprior)

    def with_bound(self, bound: str) -> "EMRunner":
        """Return a runner that integrates in another way. The two can exchange points."""
        other = copy(self)
        other.plan, other._precompile = self.plan._replace(bound=bound), None
        return other

    def point(self, starts: Values, state: VariationalState, key: AnyArray) -> EMPoint:
        """Return the point with these values, and a default for each site that has none."""
        plan = self.plan
        starts = starts | self.problem.likelihood_start
        searched = np.zeros(0)
        if plan.searched:
            defaults = default_quantities(self.joint, starts, key)
            searched = np.asarray(to_point(plan.searched, self.joint, defaults))
        kinked = [site for site in plan.solved if site.kinked and plan.hyperprior]
        widths = {site.name: np.ones(site.shape) for site in kinked}
        values = {name: starts[name] for name in plan.by_prior + plan.by_likelihood}
        return EMPoint(searched, Iterated(values, widths), state)

    def tolerance(self, settings: EMSettings) -> float:
        """Return the gain in nats that counts as none."""
        least = GENERIC_TOLERANCE if self.analysis.generic else 0.0
        return max(settings.tolerance, least) * self._num_rows

    def maximise(
        self, start: EMPoint, settings: EMSettings, hold_responsibilities: bool = False
    ) -> EMResult:
        """Maximise the objective over all the shared sites and the variational state."""
        plan = self.plan
        if not plan.searched:
            return EMResult.of(start.searched, self.iterate(start, settings, hold_responsibilities))

        def run_em(searched: Floats, earlier: EMAscent | None, slack: float) -> EMAscent:
            first = start if earlier is None else EMResult.of(searched, earlier).point
            return self.iterate(first, settings, hold_responsibilities, slack)

        def gradient_after(ascent: EMAscent) -> Callable[[Floats], Floats]:
            return gradient(
                plan.searched,
                plan.hyperprior,
                plan.bound,
                blocks=self.blocks,
                values=ascent.step.extras.values,
                state=ascent.state.variational,
                hold_responsibilities=hold_responsibilities,
                reml=plan.reml,
            )

        searched, ascent = search(
            run_em, gradient_after, start.searched, settings.max_steps, self.tolerance(settings)
        )
        return EMResult.of(searched, ascent)

    def held_at(self, point: EMPoint) -> Values:
        """Return the values of the sites that the iteration does not move."""
        if not self.plan.searched:
            return self._unidentified
        return self._unidentified | to_values(self.plan.searched, self.joint, point.searched)

    def iterate(
        self,
        start: EMPoint,
        settings: EMSettings,
        hold_responsibilities: bool = False,
        slack: float = 0.0,
    ) -> EMAscent:
        """Run EM with the searched sites held. A `slack`, in nats, loosens the tolerance."""
        plan, held = self.plan, self.held_at(start)
        if self._precompile is not None:
            shapes = self.blocks.prepare(
                iterate, plan, held, hold_responsibilities, start.iterated, start.state.marked
            )
            self._precompile(self.blocks, shapes.extras.values, start.state)
            self._precompile = None

        def step_from(state: SplitState) -> Step[EMExtras]:
            step = self.blocks.run(
                iterate, plan, held, hold_responsibilities, state.shared, state.variational.marked
            )
            if self._bar.n == 0:
                self._bar.unpause()  # so that the time spent compiling does not bring up the bar
            self._bar.update()
            return step

        tolerance = max(self.tolerance(settings), slack)
        return self.ascend(step_from, (start.iterated, start.state), settings.max_steps, tolerance)

    def ascend(
        self,
        step_from: Callable[[SplitState], Step[Extras]],
        start: tuple[PyTree, VariationalState],
        max_steps: int,
        tolerance: float,
    ) -> Ascent[Extras]:
        """Run any iteration over the blocks, in their process group and to their precision."""
        coarser = _SINGLE_ROUNDING / ROUNDING if self.blocks.is_float32 else 1.0

        def with_rounding(state: SplitState) -> Step[Extras]:
            step = step_from(state)
            return step._replace(rounding=coarser * step.rounding)

        shared, variational = start
        is_local = marks_of(jax.tree.structure((shared, variational.marked)))
        processes = self.problem.processes
        return ascend(
            with_rounding, start, max_steps, tolerance, processes=processes, is_local=is_local
        )
