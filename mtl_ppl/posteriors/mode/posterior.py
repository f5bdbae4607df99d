"""MAP's posterior: a point for every task that has rows, and the prior for any other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.e_step import (
    Factorisation,
    ObservedData,
    SufficientStats,
    VariationalState,
    expect,
)
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.parameters import parameters_of
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.posteriors.base import EMEstimate, GramPosterior, in_double, is_drawn
from mtl_ppl.posteriors.joint_draws import JointDraws, SharedDraws, TasksToDraw, batches, repeated
from mtl_ppl.posteriors.marginals import Common, Estimate, TaskMarginals
from mtl_ppl.posteriors.mode.coordinates import Assignment, with_known_atoms
from mtl_ppl.posteriors.mode.newton import ModeEstimate, ModeProblem, Smoothing
from mtl_ppl.posteriors.mode.task_modes import TaskModeSolver
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.messages import warn
from mtl_ppl.support.types import AnyArray, Values

BOUND = "quadrature"

# The relative rounding error of converting a coefficient from standard units.
_ROUNDING = 1e-15


@dataclass(frozen=True, eq=False)
class PointPosterior(GramPosterior):
    """The posterior of a MAP fit by the gram solver.

    Every component of `tasks` holds the mode, and the task's own component has responsibility 1.
    """

    vacant: Floats  # marks the components that no fitted task is in

    @classmethod
    def at(cls, joint: Joint, assignment: Assignment, mode: ModeEstimate) -> "PointPosterior":
        """Return the posterior at a joint mode, with the tasks assigned to these components."""
        with jax.enable_x64(True):
            analysis = analyse(joint)
        average = mode.coef.mean(axis=0)
        if mode.means is not None:
            average = assignment.chosen.mean(axis=1) @ mode.means
        population = joint.units.coefficients.to_population(np.concatenate([average, mode.common]))
        return cls(
            joint=joint,
            em_estimate=EMEstimate(
                analysis=analysis.traits,
                values=parameters_of(joint, mode.values),
                bound=BOUND,
                atom_sites=None,
            ),
            sufficient_stats=mode.sufficient_stats,
            tasks=_marginals(assignment, mode),
            common=Common(mode.common[None], np.zeros((len(mode.common), 0))),
            params=repeated(analysis.components, mode.params),
            population=Estimate(population, np.zeros_like(population)),
            reported=mode.reported,
            vacant=assignment.vacant,
        )

    @property
    def coef(self) -> Estimate:
        """The modes, with the rounding error of converting units removed where it would show.

        A Laplace prior puts some coefficients exactly at zero, or at a shared quantity such as the
        mean. Those that are within rounding error of such a value are set to it.
        """
        units = self.joint.units.varying(self.common.mean[0])
        standard = np.asarray(self.tasks.mean[0])
        coef = units.to_data(standard)
        magnitudes = np.abs(standard * units.gain)
        moved = abs(units.level) + units.total(magnitudes, np.abs(units.centre))
        magnitudes += units.spread(moved, units.pivot)
        for kink in (*self.reported.values(), np.zeros(coef.shape[1])):
            if kink.shape == coef.shape[1:]:
                coef = np.where(np.abs(coef - kink) <= _ROUNDING * magnitudes, kink, coef)
        return Estimate(units.between_classes(coef), np.zeros_like(coef))

    def draws(self, number: int, rng: np.random.Generator) -> Values:
        local = {name: value for name, value in self.local.items() if is_drawn(name)}
        point = {"coef": self.coef.mean, **local, **self.reported}
        return {name: repeated(number, value) for name, value in point.items()}

    @property
    def is_point(self) -> bool:
        return True

    def draw_shared(self, number: int, rng: np.random.Generator) -> SharedDraws:
        population = self.joint.units.coefficients.to_standard(self.population.mean)
        point = SharedDraws(self.reported, population, self._params, np.intp(0))  # type: ignore[arg-type]
        return repeated(number, point)

    def draw_tasks(
        self, tasks: TasksToDraw, number: int, rng: np.random.Generator
    ) -> Iterator[tuple[JointDraws, Values]]:
        """Known tasks stay at their modes. Each new one is drawn on its own."""
        joint, is_known = tasks.joint, tasks.source >= 0
        modes = np.zeros((joint.num_tasks, len(joint.terms.varying)))
        stats = np.zeros((joint.num_tasks, joint.likelihood.local_stats_size))
        modes[is_known] = self.tasks.mean[0, tasks.source[is_known]]
        stats[is_known] = self.tasks.local_stats[0, tasks.source[is_known]]
        point = JointDraws((modes,), np.asarray(self.common.mean[0]), self._params, stats)
        new = None
        if not is_known.all():
            new = self.predict_tasks(joint, tasks.observed, tasks.state, np.flatnonzero(~is_known))
        for batch in batches(number, modes.size * modes.shape[1]):
            count = batch.stop - batch.start
            drawn = repeated(count, point)
            if new is not None:
                drawn = drawn._replace(effects=(drawn.effects[0].copy(),))
                drawn.effects[0][:, ~is_known] = new.draw(count, rng)
            yield drawn, self.shared_draws(count, rng)

    @property
    def _params(self) -> PyTree:
        return jax.tree.map(itemgetter(0), self.params)

    def infer(
        self, joint: Joint, observed: ObservedData, state: VariationalState, names: Sequence[str]
    ) -> tuple[SufficientStats, TaskMarginals]:
        chosen = np.ones((1, joint.num_tasks))
        if self.analysis.components > 1:
            log_responsibilities = self._expect(joint, observed, state).log_responsibilities
            assert log_responsibilities is not None
            chosen = likeliest(log_responsibilities)
        assignment = Assignment(chosen, self.vacant)
        with jax.enable_x64(True):
            peaks = TaskModeSolver(
                (), ModeProblem(joint, self.em_estimate.values, observed, assignment)
            )
            peak, blurs = peaks.first(np.zeros(0))
            for blur in blurs:
                peak = peaks.maximise(np.zeros(0), peak.x, Smoothing(blur=blur))
        if not peak.converged:
            warn("Finding the tasks' modes from their new rows did not converge.")
        mode = peak.newton_state.estimate
        return mode.sufficient_stats, _marginals(assignment, mode)

    def predict_tasks(
        self, joint: Joint, observed: ObservedData, state: VariationalState, chosen: Indices
    ) -> TaskMarginals:
        return jax.tree.map(lambda x: x[:, chosen], self._expect(joint, observed, state))

    def _expect(
        self, joint: Joint, observed: ObservedData, state: VariationalState
    ) -> TaskMarginals:
        return in_double(_expect, joint, self.em_estimate.values, self.vacant, observed, state)


def likeliest(responsibilities: AnyArray) -> Floats:
    """Return, one-hot, the component with the largest responsibility for each task."""
    return np.eye(len(responsibilities))[:, np.argmax(responsibilities, axis=0)]


def _marginals(assignment: Assignment, mode: ModeEstimate) -> TaskMarginals:
    num_components = len(assignment.chosen)
    return TaskMarginals(
        log_responsibilities=np.where(assignment.chosen > 0, 0.0, -np.inf),
        mean=repeated(num_components, mode.coef),
        cov=None,
        with_common=None,
        local_stats=repeated(num_components, mode.sufficient_stats.local_stats[0]),
        local={name: value[None] for name, value in mode.local.items()},
    )


@jit
def _expect(
    joint: Joint, values: Values, vacant: Array, observed: ObservedData, state: VariationalState
) -> TaskMarginals:
    """Return the tasks' posteriors given the shared sites, by EM's E-step."""
    shared = joint.shared_at(values)
    shared = shared._replace(mixture=with_known_atoms(shared.mixture, vacant))
    factorisation = Factorisation.of(joint, shared, observed, state)
    result = expect(joint, shared, observed, factorisation, BOUND)
    return TaskMarginals(
        log_responsibilities=result.log_responsibilities,
        mean=result.moments.mean,
        cov=result.moments.cov,
        with_common=None,
        local_stats=result.local_stats,
        local={},
    )
