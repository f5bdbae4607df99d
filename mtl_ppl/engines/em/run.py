"""Run EM from one start."""

from collections.abc import Callable
from copy import copy
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree
from tqdm.auto import tqdm

from mtl_ppl.core.analysis import ModelAnalysis, analyse, size_of
from mtl_ppl.core.blocks import Blocks
from mtl_ppl.core.e_step import VariationalState
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.base import GramProblem
from mtl_ppl.engines.em.plan import Plan, unidentified
from mtl_ppl.engines.em.scoring import ascend_by_scoring, scored_part
from mtl_ppl.engines.em.search import Searched, first_curvature, penalty_rates
from mtl_ppl.engines.em.starts import searched_start
from mtl_ppl.engines.em.step import EMExtras, Iterated, inform, iterate
from mtl_ppl.optimize.fixed_point import ROUNDING, Ascent, SplitState, Step, ascend
from mtl_ppl.optimize.secant import Search
from mtl_ppl.optimize.stopping import StopReason, rows_for_tolerance
from mtl_ppl.priors.parts.covariances import Covariance
from mtl_ppl.runtime.marks import marks_of
from mtl_ppl.support.types import AnyArray, Values

# The least tolerance for a prior in the generic family. Its steps converge more slowly, and its
# numerical integration is far less exact than this.
GENERIC_TOLERANCE = 1e-8
# In nats. A parameter with no prior gains half a nat from noise alone, and a network may go on
# gaining so for thousands of steps.
_PLATEAU_PER_PARAMETER = 0.01
# The error of a block's sum in float32, relative to the size of its terms.
_SINGLE_ROUNDING = 3e-8

Extras = TypeVar("Extras")
EMAscent = Ascent[EMExtras]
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

    searched: Searched  # the sites with no closed-form update
    iterated: Iterated
    state: VariationalState


class EMResult(NamedTuple):
    """Where a run of EM stopped, and how it got there."""

    point: EMPoint
    ascent: EMAscent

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
        self.held = unidentified(problem, plan.hyperprior)
        self.is_held = np.zeros(size_of(plan.searched), bool)

    def holding(self, is_held: np.ndarray) -> "EMRunner":
        """Return a runner that leaves these coordinates of the searched sites where they start."""
        other = copy(self)
        other.is_held = is_held
        return other

    def with_bound(self, bound: str) -> "EMRunner":
        """Return a runner that integrates in another way. The two can exchange points."""
        other = copy(self)
        other.plan, other._precompile = self.plan._replace(bound=bound), None
        return other

    def point(self, starts: Values, state: VariationalState, key: AnyArray) -> EMPoint:
        """Return the point with these values, and a default for each site that has none."""
        plan = self.plan
        starts = starts | self.problem.likelihood_start
        searched = searched_start(plan.searched, self.joint, starts, key)
        kinked = [site for site in plan.solved if site.kinked and plan.hyperprior]
        widths = {site.name: np.ones(site.shape) for site in kinked}
        values = {name: starts[name] for name in plan.by_prior + plan.by_likelihood}
        return EMPoint(searched, Iterated(values, widths), state)

    def tolerance(self, settings: EMSettings) -> float:
        """Return the gain in nats that counts as none."""
        least = GENERIC_TOLERANCE if self.analysis.generic else 0.0
        return max(settings.tolerance, least) * self._num_rows

    def maximise(
        self,
        start: EMPoint,
        settings: EMSettings,
        hold_responsibilities: bool = False,
        penalty: float = 1.0,
    ) -> EMResult:
        """Maximise the objective over all the shared sites and the variational state.

        The Laplace priors of any searched sites count with the weight `penalty`.
        """
        part = None if self.blocks.is_float32 else scored_part(self.plan, self.problem)
        if part is None:
            return self._by_em(start, settings, hold_responsibilities, penalty)
        scored = self._by_scoring(part, start, settings)
        if scored.ascent.stop_reason != StopReason.STALLED:
            return scored
        earlier = scored.ascent.history[:-1]
        settings = settings._replace(max_steps=settings.max_steps - len(earlier))
        point, ascent = self._by_em(scored.point, settings, hold_responsibilities, penalty)
        return EMResult(point, ascent._replace(history=earlier + ascent.history))

    def _by_scoring(self, part: Covariance, start: EMPoint, settings: EMSettings) -> EMResult:
        def step_at(values: Values) -> Step[EMExtras]:
            step = self._run(inform, self.held | values, start.state.marked)
            # All the processes use the first one's numbers, so that they make the same decisions.
            return self.problem.processes.broadcast(step)

        values, tolerance = start.iterated.values, self.tolerance(settings)
        self._start_compiling(inform, start.state, self.held | values, start.state.marked)
        ascent = ascend_by_scoring(step_at, part, values, settings.max_steps, tolerance)
        point = start._replace(iterated=start.iterated._replace(values=ascent.state.shared))
        return EMResult(point, ascent._replace(state=SplitState(point.iterated, point.state)))

    def _run(self, function: Callable[..., Step[EMExtras]], *arguments: PyTree) -> Step[EMExtras]:
        step = self.blocks.run(function, self.plan, *arguments)
        if self._bar.n == 0:
            self._bar.unpause()  # so that the time spent compiling does not bring up the bar
        self._bar.update()
        return step

    def _start_compiling(
        self, function: Callable[..., Step[EMExtras]], state: VariationalState, *arguments: PyTree
    ) -> None:
        """Have the step, and then what will follow EM, compile at the same time."""
        if self._precompile is not None:
            shapes = self.blocks.prepare(function, self.plan, *arguments)
            self._precompile(self.blocks, shapes.extras.values, state)
            self._precompile = None

    def _by_em(
        self, start: EMPoint, settings: EMSettings, hold_responsibilities: bool, penalty: float
    ) -> EMResult:
        plan, units = self.plan, start.searched.units
        rates = plan.hyperprior * penalty_rates(plan.searched) * units

        def arguments(state: SplitState) -> tuple[PyTree, ...]:
            searched = None if state.searched is None else units * state.searched
            return (
                self.held,
                hold_responsibilities,
                state.shared,
                state.variational.marked,
                searched,
            )

        def step_from(state: SplitState) -> Step[EMExtras]:
            step = self._run(iterate, *arguments(state))
            if state.searched is None:
                return step
            gradient = np.where(self.is_held, 0.0, units * step.proposal.searched)
            return step._replace(
                objective=step.objective + (1 - penalty) * rates @ np.abs(state.searched),
                proposal=step.proposal._replace(searched=gradient),
            )

        def gradient_at(point: Floats) -> Floats:
            return step_from(first._replace(searched=point)).proposal.searched

        point = start.searched.point / units
        first = SplitState(start.iterated, start.state, point if plan.searched else None)
        self._start_compiling(iterate, start.state, *arguments(first))
        search = None
        if plan.searched:
            curvature = first_curvature(gradient_at, point, plan.searched)
            plateau = _PLATEAU_PER_PARAMETER * size_of(self.analysis.sites("parameter"))
            search = Search(point, curvature, penalty * rates, plateau)
        tolerance = self.tolerance(settings)
        ascent = self.ascend(
            step_from, (start.iterated, start.state), settings.max_steps, tolerance, search
        )
        end = ascent.state
        searched = start.searched if end.searched is None else Searched(units * end.searched, units)
        return EMResult(EMPoint(searched, end.shared, end.variational), ascent)

    def ascend(
        self,
        step_from: Callable[[SplitState], Step[Extras]],
        start: tuple[PyTree, VariationalState],
        max_steps: int,
        tolerance: float,
        search: Search | None = None,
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
            with_rounding,
            start,
            max_steps,
            tolerance,
            processes=processes,
            is_local=is_local,
            search=search,
        )
