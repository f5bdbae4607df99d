"""EM's objective as a function of the shared sites outside the linear block.

At each value of them the linear block is solved for, and the variational state settles. That takes
the iteration which the fit has already compiled, with its M-steps ignored.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from mtl_ppl.core.analysis import FreeSite, analyse
from mtl_ppl.core.blocks import Blocks
from mtl_ppl.core.e_step import VariationalState
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.em import objective
from mtl_ppl.engines.em.objective import widths_name
from mtl_ppl.engines.em.plan import Plan
from mtl_ppl.engines.em.step import EMExtras, Iterated, iterate
from mtl_ppl.optimize.curvature import FIRST_STEP, Derivatives, differences, step_along
from mtl_ppl.optimize.fixed_point import SplitState, Step, ascend
from mtl_ppl.optimize.stopping import NotFiniteError
from mtl_ppl.runtime.marks import marks_of
from mtl_ppl.support.types import Values

_MAX_STEPS = 15
# In nats. How far the variational state settles where derivatives are taken.
_FINE = 1e-7


class Settled(NamedTuple):
    """The model at one value of the sites, with everything else at its best."""

    objective: float
    values: Values  # of all the shared sites
    widths: Values  # see `Iterated`
    state: VariationalState


class Profile:
    """Evaluates the objective around its mode. A point is the sites' unconstrained vector."""

    def __init__(self, plan: Plan, blocks: Blocks, sites: tuple[FreeSite, ...], mode: Settled):
        self.plan, self.blocks, self.sites, self.mode = plan, blocks, sites, mode
        self.centre = np.asarray(objective.to_point(sites, blocks.joint, mode.values))
        self.mode = self.at(self.centre, _FINE / 100)

    def values_at(self, point: Floats) -> Values:
        """Return the sites' values."""
        moved = objective.to_values(self.sites, self.blocks.joint, point)
        return {name: np.asarray(value) for name, value in moved.items()}

    def at(self, point: Floats, tolerance: float) -> Settled:
        """Settle the rest, to so many nats. The objective is -inf where it cannot be computed."""
        mode, step_from = self.mode, self._iteration(point)
        state = SplitState(mode.widths, mode.state)
        if not jax.tree.leaves(state):
            step = step_from(state)
        else:
            is_local = marks_of(jax.tree.structure((mode.widths, mode.state.marked)))
            processes = self.blocks.sweep.processes
            try:
                ascent = ascend(
                    step_from, state, _MAX_STEPS, tolerance, processes=processes, is_local=is_local
                )
            except NotFiniteError:
                return mode._replace(objective=-np.inf)
            state, step = ascent.state, ascent.step
        if not np.isfinite(step.objective):
            return mode._replace(objective=-np.inf)
        return Settled(float(step.objective), step.extras.values, state.shared, state.variational)

    def _iteration(self, point: Floats) -> Callable[[SplitState], Step[EMExtras]]:
        """Return a step of the widths and the variational state, with the sites at this point."""
        plan, values = self.plan, self.mode.values | self.values_at(point)
        iterated = {name: values[name] for name in plan.by_prior + plan.by_likelihood}
        others = {*iterated, *map(widths_name, self.mode.widths), *(x.name for x in plan.solved)}
        held = {name: value for name, value in values.items() if name not in others}

        def step_from(state: SplitState) -> Step[EMExtras]:
            given = Iterated(iterated, state.shared), state.variational.marked, None
            step = self.blocks.run(iterate, plan, held, False, *given)
            proposal = step.proposal._replace(shared=step.proposal.shared.widths)
            return step._replace(proposal=proposal)

        return step_from

    def linear_block(self, values: Values) -> Floats:
        """Return the sites of the linear block as one vector."""
        names = analyse(self.blocks.joint).names("linear")
        return np.concatenate([np.zeros(0), *(np.ravel(values[name]) for name in names)])

    def derivatives_by_values(self, further: Callable[[Settled], Floats]) -> Derivatives:
        """Return the objective's second derivatives, followed by the first of `further`.

        This takes an evaluation for every ordered pair of coordinates, but compiles nothing.
        """
        size, top = len(self.centre), self.mode.objective
        steps, ends = zip(*map(self._ends, np.eye(size)), strict=True)
        moves = np.diag(steps)
        falls = np.diag([2 * top - below.objective - above.objective for below, above in ends])
        for i, j in itertools.combinations(range(size), 2):
            both = 2 * top
            for side, sign in enumerate((-1, 1)):
                # The state follows linearly, and the objective is flat in it, so one step will do.
                known = [
                    SplitState(x.widths, x.state) for x in (ends[i][side], ends[j][side], self.mode)
                ]
                state = jax.tree.map(lambda first, second, mode: first + second - mode, *known)
                point = self.centre + sign * (moves[i] + moves[j])
                both -= float(self._iteration(point)(state).objective)
            falls[i, j] = falls[j, i] = (both - falls[i, i] - falls[j, j]) / 2
        second = -np.nan_to_num(falls, posinf=0.0, neginf=0.0) / np.outer(steps, steps)
        first = [(further(above) - further(below)) / 2 for below, above in ends]
        return Derivatives(
            np.hstack([second, np.array(first) / np.c_[list(steps)]]), np.array(steps)
        )

    def _ends(self, axis: Floats) -> tuple[float, list[Settled]]:
        """Return a small step along an axis, and the model that far below and above the mode."""
        ends: list[Settled] = []

        def fall_at(step: float) -> float:
            ends[:] = [self.at(self.centre + side * step * axis, _FINE) for side in (-1, 1)]
            return sum(self.mode.objective - end.objective for end in ends)

        return step_along(fall_at), ends

    def derivatives_by_gradient(
        self, further: Callable[[Settled], Floats], central: bool, first_step: float = FIRST_STEP
    ) -> Derivatives:
        """Return `derivatives_by_values` from one evaluation for each coordinate, or two."""

        def gradient_and_further(point: Floats) -> Floats:
            settled = self.at(point, _FINE)
            return np.append(self.gradient(point, settled), further(settled))

        at_centre = None if central else gradient_and_further(self.centre)
        return differences(gradient_and_further, self.centre, at_centre, first_step)

    def gradient(self, point: Floats, settled: Settled) -> Floats:
        """Return the objective's gradient at a point, given the model that has settled there."""
        plan = self.plan
        return objective.gradient(
            self.sites,
            plan.hyperprior,
            plan.bound,
            self.blocks,
            settled.values,
            settled.state,
            reml=plan.reml,
        )(point)
