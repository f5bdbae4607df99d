"""MAP's posterior: a point for every task that has rows, and the prior for any other."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from mtl_ppl.core.analysis import outline_of
from mtl_ppl.core.e_step import Absorption, Memory, Observed, State, expect
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.posteriors.base import Anchor, Posterior, in_double, is_drawn
from mtl_ppl.posteriors.marginals import Beliefs, Common, Estimate
from mtl_ppl.posteriors.mode.coordinates import Choice, with_known_atoms
from mtl_ppl.posteriors.mode.newton import Found, Lens, Scene
from mtl_ppl.posteriors.mode.task_modes import Peaks
from mtl_ppl.priors.base import Values
from mtl_ppl.support.messages import warn

BOUND = "quadrature"

_ROUNDING = 1e-15


@dataclass(frozen=True, eq=False)
class PointPosterior(Posterior):
    """Every component of `tasks` holds the point, and the task's own has all the share."""

    vacant: Floats

    @classmethod
    def at(cls, joint: Joint, choice: Choice, found: Found) -> "PointPosterior":
        with jax.enable_x64(True):
            outline = outline_of(joint)
        average = found.coef.mean(axis=0)
        if found.means is not None:
            average = choice.chosen.mean(axis=1) @ found.means
        terms = joint.units.coefficients.to_data(np.concatenate([average, found.common]))
        return cls(
            joint,
            Anchor(outline, found.values, BOUND, None),
            found.memory,
            _beliefs(choice, found),
            Common(found.common[None], np.zeros((len(found.common), 0))),
            jax.tree.map(partial(_repeated, outline.components), found.params),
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
        self, joint: Joint, observed: Observed, state: State, names: Sequence[str]
    ) -> tuple[Memory, Beliefs]:
        chosen = np.ones((1, joint.num_tasks))
        if self.outline.components > 1:
            chosen = likeliest(self._expect(joint, observed, state).log_shares)
        choice = Choice(chosen, self.vacant)
        with jax.enable_x64(True):
            peaks = Peaks((), Scene(joint, self.anchor.values, observed, choice))
            peak, blurs = peaks.first(np.zeros(0))
            for blur in blurs:
                peak = peaks.climb(np.zeros(0), peak.x, Lens(blur=blur))
        if not peak.converged:
            warn("Finding the tasks' modes from their new rows did not converge.")
        return peak.survey.found.memory, _beliefs(choice, peak.survey.found)

    def foresee(self, joint: Joint, observed: Observed, state: State, chosen: Indices) -> Beliefs:
        return jax.tree.map(lambda part: part[:, chosen], self._expect(joint, observed, state))

    def _expect(self, joint: Joint, observed: Observed, state: State) -> Beliefs:
        return in_double(_expect, joint, self.anchor.values, self.vacant, observed, state)


def likeliest(shares: Any) -> Floats:
    """Return a 1 for each task's component of the largest share, and 0 for the others."""
    return np.eye(len(shares))[:, np.argmax(shares, axis=0)]


def _repeated(count: int, value: Any) -> Floats:
    return np.broadcast_to(value, (count, *np.shape(value)))


def _beliefs(choice: Choice, found: Found) -> Beliefs:
    log_shares = np.where(choice.chosen > 0, 0.0, -np.inf)
    coef, tally = (_repeated(len(log_shares), x) for x in (found.coef, found.memory.tally[0]))
    local = {name: value[None] for name, value in found.local.items()}
    return Beliefs(log_shares, coef, None, None, tally, local)


@jax.jit
def _expect(joint: Joint, values: Values, vacant: Any, observed: Observed, state: State) -> Beliefs:
    """Return the tasks' posteriors given the shared sites, as EM has them."""
    shared = joint.shared_at(values)
    shared = shared._replace(blend=with_known_atoms(shared.blend, vacant))
    expected = expect(joint, shared, observed, Absorption.of(joint, shared, observed, state), BOUND)
    mean, cov, _ = expected.moments
    return Beliefs(expected.log_shares, mean, cov, None, expected.tally, {})
