"""What an EM fit keeps until its uncertainty is asked for, and how much work that may take.

Work is counted from the sizes alone, so that results do not depend on the machine. A unit of it
takes roughly a second of one core.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax

from mtl_ppl.core.analysis import FreeSite, analyse, size_of
from mtl_ppl.core.blocks import Blocks
from mtl_ppl.core.e_step import ObservedData, VariationalState
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.base import GramProblem
from mtl_ppl.engines.em.plan import Plan, make_plan, unidentified
from mtl_ppl.engines.em.profile import Profile, Settled
from mtl_ppl.engines.em.restarts import Mode
from mtl_ppl.engines.em.run import EMSettings
from mtl_ppl.likelihoods.adaptive import extra_nodes
from mtl_ppl.optimize.curvature import Derivatives
from mtl_ppl.posteriors.last_e_step import Settings, Summary, summary_at
from mtl_ppl.runtime.processes import ProcessGroup

# A refinement is made if it needs less than the first of these. The largest sites are held at their
# mode for as long as the curvature would need more than the second.
_AFFORDABLE, _MOST_WORK = 5.0, 60.0
_OVERHEAD, _COMPILING = 1e-3, 3.0  # of a call, and of the gradient
_MOST_COORDINATES = 3000


class Postponed(NamedTuple):
    """What a fit keeps until its uncertainty is asked for."""

    joint: Joint
    observed: ObservedData
    processes: ProcessGroup
    plan: Plan
    mode: Settled
    sites: tuple[FreeSite, ...]  # to integrate over
    widening: Floats | None  # for sampling weights; see `summary_at`
    work: float  # of one evaluation of the objective
    sample: Callable[[], ObservedData] | None  # of the tasks, if it can give the curvature

    @classmethod
    def of(
        cls, problem: GramProblem, mode: Mode, settings: EMSettings, widening: Floats | None
    ) -> "Postponed":
        problem = problem._replace(joint=mode.joint)
        analysis, work = analyse(mode.joint), _work_of(problem, mode, settings.bound)
        apart = {
            *analysis.names("integrated"),
            *analysis.names("linear"),
            *analysis.names("parameter"),
            *mode.scales.held,
        }
        apart |= unidentified(problem, settings.hyperprior).keys()
        sites = tuple(site for site in analysis.free if site.name not in apart)
        while size_of(sites) > min(_MOST_COORDINATES, _MOST_WORK / work):
            largest = max(sites, key=lambda site: size_of((site,)))
            if size_of((largest,)) == 1:
                break
            sites = tuple(site for site in sites if site != largest)
        ascent, is_closed_form = mode.ascent, not jax.tree.leaves(mode.state)
        return cls(
            joint=mode.joint,
            observed=problem.observed,
            processes=problem.processes,
            plan=make_plan(settings.hyperprior, settings.bound, problem, settings.reml),
            mode=Settled(mode.objective, mode.values, ascent.state.shared.widths, mode.state),
            sites=sites,
            widening=widening,
            work=work,
            sample=problem.sample if analysis.exchangeable and is_closed_form else None,
        )

    def profile(self) -> Profile:
        blocks = Blocks.of(self.joint, self.observed, self.processes)
        return Profile(self.plan, blocks, self.sites, self.mode)

    def of_sample(self) -> "Postponed | None":
        """Return the same for a weighted sample of the tasks, if they are many enough for one."""
        if self.sample is None:
            return None
        observed = self.sample()
        assert observed.present is not None
        joint = self.joint.of_block(observed.present.shape[1])
        return self._replace(joint=joint, observed=observed, sample=None)

    def summary(self, profile: Profile, settled: Settled, root: Floats | None = None) -> Summary:
        settings = Settings(self.plan.hyperprior, self.plan.bound)
        return summary_at(
            profile.blocks, settings, settled.values, settled.state, self.widening, root
        )

    def derivatives(
        self, profile: Profile, further: Callable[[Settled], Floats], central: bool
    ) -> Derivatives:
        """Take the derivatives by the quicker way, counting the time to compile a gradient."""
        size = len(profile.centre)
        if size**2 * (self.work / _steps_to_settle(self.mode.state) + _OVERHEAD) <= _COMPILING:
            return profile.derivatives_by_values(further)
        return profile.derivatives_by_gradient(further, central)

    def affords(self, evaluations: int) -> bool:
        return evaluations * self.work <= _AFFORDABLE


def _work_of(problem: GramProblem, mode: Mode, bound: str) -> float:
    joint, analysis = problem.joint, analyse(problem.joint)
    F, Z = len(joint.terms.varying), len(joint.terms.common)
    operations = joint.num_tasks * F * (2 * F**2 + 40 * F + 4 * Z * (F + Z))
    if problem.rows is not None:
        operations += problem.rows.y.size * (300 + 20 * extra_nodes(bound, F) + 2 * (F + Z) ** 2)
    in_all = problem.processes.sum(float(operations)) * analysis.copies
    steps = _steps_to_settle(mode.state)
    return 1e-9 * steps * float(in_all + size_of(analysis.sites("linear")) ** 3 + 1e5)


def _steps_to_settle(state: VariationalState) -> int:
    return 4 if jax.tree.leaves(state) else 1
