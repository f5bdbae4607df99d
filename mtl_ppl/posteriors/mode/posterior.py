"""MAP's posterior: a point for every task that has rows, and the prior for any other."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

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
from mtl_ppl.posteriors.marginals import Common, Estimate, TaskMarginals
from mtl_ppl.posteriors.mode.coordinates import Assignment, with_known_atoms
from mtl_ppl.posteriors.mode.newton import ModeEstimate, ModeProblem, Smoothing
from mtl_ppl.posteriors.mode.task_modes import Peaks
from mtl_ppl.priors.base import Values
from mtl_ppl.support.messages import warn

BOUND = "quadrature"

_ROUNDING = 1e-15


@dataclass(frozen=True, eq=False)
class PointPosterior(GramPosterior):
    """Every component of `tasks` holds the point, and the task's own has all the share."""

    vacant: Floats

    @classmethod
    def at(cls, joint: Joint, choice: Assignment, found: ModeEstimate) -> "PointPosterior":
        with jax.enable_x64(True):
            analysis = analyse(joint)
        average = found.coef.mean(axis=0)
        if found.means is not None:
            average = choice.chosen.mean(axis=1) @ found.means
        terms = joint.units.coefficients.to_data(np.concatenate([average, found.common]))
        return cls(
            joint,
            EMEstimate(analysis.traits, parameters_of(joint, found.values), BOUND, None),
            found.sufficient_stats,
            _marginals(choice, found),
            Common(found.common[None], np.zeros((len(found.common), 0))),
            jax.tree.map(partial(_repeated, analysis.components), found.params),
            Estimate(terms, np.zeros_like(terms)),
            found.reported,
            choice.vacant,
        )

    @property
    def coef(self) -> Estimate:
        """A coefficient on a kink equals it, even if the way through standard units rounded it."""
        units = self.joint.units.varying(self.common.mean[0])
        coef, sizes = units.to_data(self.tasks.mean[0]), np.abs(self.tasks.mean[0] * units.gain)
        sizes += units.pivot * (abs(units.level) + sizes @ np.abs(units.centre))[:, None]
        for kink in (*self.reported.values(), np.zeros(coef.shape[1])):
            if kink.shape == coef.shape[1:]:
                coef = np.where(np.abs(coef - kink) <= _ROUNDING * sizes, kink, coef)
        return Estimate(coef, np.zeros_like(coef))

    def draws(self, number: int, rng: np.random.Generator) -> Values:
        local = {name: value for name, value in self.local.items() if is_drawn(name)}
        point = {"coef": self.coef.mean, **local, **self.reported}
        return {name: _repeated(number, value) for name, value in point.items()}

    def infer(
        self, joint: Joint, observed: ObservedData, state: VariationalState, names: Sequence[str]
    ) -> tuple[SufficientStats, TaskMarginals]:
        chosen = np.ones((1, joint.num_tasks))
        if self.analysis.components > 1:
            chosen = likeliest(self._expect(joint, observed, state).log_responsibilities)
        choice = Assignment(chosen, self.vacant)
        with jax.enable_x64(True):
            peaks = Peaks((), ModeProblem(joint, self.em_estimate.values, observed, choice))
            peak, blurs = peaks.first(np.zeros(0))
            for blur in blurs:
                peak = peaks.climb(np.zeros(0), peak.x, Smoothing(blur=blur))
        if not peak.converged:
            warn("Finding the tasks' modes from their new rows did not converge.")
        return peak.newton_state.found.sufficient_stats, _marginals(choice, peak.newton_state.found)

    def predict_tasks(
        self, joint: Joint, observed: ObservedData, state: VariationalState, chosen: Indices
    ) -> TaskMarginals:
        return jax.tree.map(lambda part: part[:, chosen], self._expect(joint, observed, state))

    def _expect(
        self, joint: Joint, observed: ObservedData, state: VariationalState
    ) -> TaskMarginals:
        return in_double(_expect, joint, self.em_estimate.values, self.vacant, observed, state)


def likeliest(responsibilities: Any) -> Floats:
    """Return a 1 for each task's component of the largest share, and 0 for the others."""
    return np.eye(len(responsibilities))[:, np.argmax(responsibilities, axis=0)]


def _repeated(count: int, value: Any) -> Floats:
    return np.broadcast_to(value, (count, *np.shape(value)))


def _marginals(choice: Assignment, found: ModeEstimate) -> TaskMarginals:
    log_responsibilities = np.where(choice.chosen > 0, 0.0, -np.inf)
    coef, local_stats = (
        _repeated(len(log_responsibilities), x)
        for x in (found.coef, found.sufficient_stats.local_stats[0])
    )
    local = {name: value[None] for name, value in found.local.items()}
    return TaskMarginals(log_responsibilities, coef, None, None, local_stats, local)


@jax.jit
def _expect(
    joint: Joint, values: Values, vacant: Any, observed: ObservedData, state: VariationalState
) -> TaskMarginals:
    """Return the tasks' posteriors given the shared sites, as EM has them."""
    shared = joint.shared_at(values)
    shared = shared._replace(mixture=with_known_atoms(shared.mixture, vacant))
    expected = expect(
        joint, shared, observed, Factorisation.of(joint, shared, observed, state), BOUND
    )
    mean, cov, _ = expected.moments
    return TaskMarginals(expected.log_responsibilities, mean, cov, None, expected.local_stats, {})
