"""EM's objective as a function of the shared sites outside the linear block.

At each value of them the linear block is solved for, and the variational state settles. That takes
the iteration which the fit has already compiled, with its M-steps ignored.
"""

from typing import NamedTuple

import jax
import numpy as np

from mtl_ppl.core.analysis import FreeSite, analyse
from mtl_ppl.core.blocks import Blocks
from mtl_ppl.core.e_step import VariationalState
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.em import objective
from mtl_ppl.engines.em.plan import Plan
from mtl_ppl.engines.em.step import EMExtras, Iterated, iterate
from mtl_ppl.optimize.fixed_point import SplitState, Step, ascend
from mtl_ppl.optimize.stopping import NotFiniteError
from mtl_ppl.runtime.marks import marks_of
from mtl_ppl.support.types import Values

_MAX_STEPS = 15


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
        self.mode = self.at(self.centre, tolerance=0.0)

    def values_at(self, point: Floats) -> Values:
        """Return all the shared sites, with the linear block still at the mode."""
        moved = objective.to_values(self.sites, self.blocks.joint, point)
        return self.mode.values | {name: np.asarray(value) for name, value in moved.items()}

    def at(self, point: Floats, tolerance: float) -> Settled:
        """Settle the rest, to so many nats. The objective is -inf where it cannot be computed."""
        plan, mode, values = self.plan, self.mode, self.values_at(point)
        iterated = {name: values[name] for name in plan.by_prior + plan.by_likelihood}
        others = iterated.keys() | {site.name for site in plan.solved}
        held = {name: value for name, value in values.items() if name not in others}

        def step_from(state: SplitState) -> Step[EMExtras]:
            given = Iterated(iterated, state.shared), state.variational.marked
            step = self.blocks.run(iterate, plan, held, False, *given)
            return step._replace(
                proposal=step.proposal._replace(shared=step.proposal.shared.widths)
            )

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

    def gradient(self, point: Floats, settled: Settled) -> Floats:
        """Return the objective's gradient, given what `at` returned for this point."""
        if not np.isfinite(settled.objective):
            return np.full(len(point), np.nan)
        plan, values, state = self.plan, settled.values, settled.state
        at_state = objective.gradient(
            self.sites, plan.hyperprior, plan.bound, self.blocks, values, state, False
        )
        return at_state(point)

    def linear_block(self, values: Values) -> Floats:
        """Return the sites of the linear block as one vector."""
        names = analyse(self.blocks.joint).names("linear")
        return np.concatenate([np.zeros(0), *(np.ravel(values[name]) for name in names)])
